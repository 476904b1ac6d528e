"""Sizes as people write them."""

import re
from fractions import Fraction

from kvfabric.base.errors import UsageError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgt])(i?))?(?:b|bytes?)?")


def parse_size(text: str) -> int:
    """Bytes in `4KiB`, `1.5 GB`, `512Mi` or `4096`. As in Kubernetes, only `i` means 1024."""
    match = _SIZE.fullmatch(text.strip().lower().replace("_", ""))
    if not match:
        raise UsageError(f"{text!r} is not a size. Write it like 4096, 32KiB or 2GB.")
    number, prefix, binary = match.groups()
    scale = (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1) if prefix else 1
    size = int(Fraction(number) * scale)
    if size <= 0:
        raise UsageError(f"the size {text!r} is less than one byte.")
    return size


def format_size(size: float) -> str:
    for unit, scale in (("TiB", GIB << 10), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size >= scale:
            return f"{size / scale:.1f}".removesuffix(".0") + f" {unit}"
    return f"{size:.0f} B"
