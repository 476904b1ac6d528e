"""Sizes as people write them."""

import re
from fractions import Fraction

from kvfabric.base.errors import UsageError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgt])(i?))?(?:b|bytes?)?")


def parse_size(text: str, least: int = 1) -> int:
    """Bytes in `4KiB`, `1.5 GB`, `512Mi` or `4096`. As in Kubernetes, only `i` means 1024."""
    match = _SIZE.fullmatch(text.strip().lower().replace("_", ""))
    if not match:
        raise UsageError(f"{text!r} is not a size. Write it like 4096, 32KiB or 2GB.")
    number, prefix, binary = match.groups()
    scale = (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1) if prefix else 1
    size = int(Fraction(number) * scale)
    if size < least:
        raise UsageError(f"the size {text!r} is less than one byte.")
    return size


def parse_bandwidth(text: str) -> float:
    """Bytes a second in `100Gbit`, `400 Mbps` or `12.5GB/s`."""
    amount, bits = re.subn(r"(?:[Bb]its?(?:/s)?|bps|b/s|(?<=[GMKk])b)$", "", text.strip())
    try:
        return parse_size(amount.removesuffix("/s")) / (8 if bits else 1)
    except UsageError:
        raise UsageError(f"{text!r} is not a speed. Write it like 100Gbit or 2GB/s.") from None


def parse_seconds(text: str) -> float:
    """Seconds in `90`, `30m`, `12h` or `7d`."""
    if not (match := re.fullmatch(r"(\d{1,12}(?:\.\d{1,12})?)\s*([smhd]?)", text.strip().lower())):
        raise UsageError(f"{text!r} is not a duration. Write it like 90s, 30m, 12h or 7d.")
    return float(match[1]) * {"m": 60, "h": 3600, "d": 86_400}.get(match[2], 1)


def format_size(size: float) -> str:
    for unit, scale in (("TiB", GIB << 10), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size >= scale:
            return f"{size / scale:.1f}".removesuffix(".0") + f" {unit}"
    return f"{size:.0f} B"
