"""Byte counts, as people write and read them."""

import re

from moorage.errors import InputError

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as "256MiB" or "1.5 GB"."""
    match = _SIZE.fullmatch(str(size))
    if match is None:
        raise InputError(f"{size!r} is not a size. Give bytes, or text such as '256MiB'.")
    number, prefix, binary = match.groups(default="")
    unit: int = (1024 if binary else 1000) ** _POWERS[prefix.lower()]
    return int(float(number) * unit) if "." in number else int(number) * unit


def format_size(size: int) -> str:
    for power, unit in ((3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size >= 1024**power:
            number = f"{size / 1024**power:.2f}".rstrip("0").rstrip(".")
            return f"{number} {unit}"
    return f"{size} B"


def round_up(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment
