"""Sizes, speeds and durations as people write them."""

import re
from fractions import Fraction

from kvfabric.base.errors import UsageError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
HUGE_PAGE = 2 * MIB

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgt])(i?))?(?:b|bytes?)?")
_DURATION = re.compile(r"(\d{1,12}(?:\.\d{1,12})?)\s*([smhd]?)")
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}


def parse_size(text: str, least: int = 1) -> int:
    """Parse `4KiB`, `1.5 GB`, `512Mi` or `4096` as bytes. As in Kubernetes, only `i` means 1024."""
    match = _SIZE.fullmatch(text.strip().lower().replace("_", ""))
    if not match:
        raise UsageError(f"{text!r} is not a size. Write it like 4096, 32KiB or 2GB.")
    number, prefix, binary = match.groups()
    base = 1024 if binary else 1000
    power = "kmgt".index(prefix) + 1 if prefix else 0
    size = int(Fraction(number) * base**power)
    if size < least:
        raise UsageError(f"the size {text!r} is less than one byte.")
    return size


def parse_bandwidth(text: str) -> float:
    """Parse `100Gbit`, `400 Mbps` or `12.5GB/s` as bytes a second."""
    amount, bits = re.subn(r"(?:[Bb]its?(?:/s)?|bps|b/s|(?<=[GMKk])b)$", "", text.strip())
    try:
        return parse_size(amount.removesuffix("/s")) / (8 if bits else 1)
    except UsageError:
        raise UsageError(f"{text!r} is not a speed. Write it like 100Gbit or 2GB/s.") from None


def parse_seconds(text: str) -> float:
    """Parse `90`, `30m`, `12h` or `7d` as seconds."""
    match = _DURATION.fullmatch(text.strip().lower())
    if not match:
        raise UsageError(f"{text!r} is not a duration. Write it like 90s, 30m, 12h or 7d.")
    number, unit = match.groups()
    return float(number) * _SECONDS[unit]


def format_size(size: float) -> str:
    """Write a number of bytes in the largest binary unit that fits, such as `1.5 GiB`."""
    for unit, scale in (("TiB", GIB << 10), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size >= scale:
            return f"{size / scale:.1f}".removesuffix(".0") + f" {unit}"
    return f"{size:.0f} B"
