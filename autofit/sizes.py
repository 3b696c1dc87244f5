"""Byte counts, as users write and read them."""

from __future__ import annotations

import math
import numbers
import re

import humanfriendly

from .errors import UsageError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

# humanfriendly reads only a unit's first letter, and would take "6 gallons" or "6 Gbit" for gigabytes.
_SIZE = re.compile(r"\s*\d+(\.\d+)?\s*([kmgt](i?b)?|b|bytes)?\s*", re.IGNORECASE)


def parse_size(size: int | float | str) -> int:
    """Bytes, from a number or from text such as "6GiB" (powers of 1024) or "6GB" (powers of 1000)."""
    count = humanfriendly.parse_size(size) if isinstance(size, str) and _SIZE.fullmatch(size) else size
    if isinstance(count, bool) or not isinstance(count, numbers.Real) or not 1 <= float(count) < math.inf:
        raise UsageError(f'Cannot read {size!r} as a memory limit: give a number of bytes, or text such as "6GiB".')
    return int(float(count))


def format_size(count: float) -> str:
    return str(humanfriendly.format_size(max(0, round(count)), binary=True))


def format_limit(count: int) -> str:
    """As the user would give it, and never less than the count."""
    return f"{-(-count // MIB)}MiB"
