"""Sizes in bytes, as people type them."""

import re
from fractions import Fraction

_SIZE = re.compile(r"(?P<number>\d+\.?\d*|\.\d+)\s*((?P<prefix>[kKmMgGtT])(?P<binary>[iI])?)?(?P<unit>[bB])?")


def parse_bytes(text: str) -> int | None:
    """The bytes in a size such as `"1.5GB"` or `"24 GiB"`, rounded down; None if it is no size.

    A capital prefix with a small b means bits. All in lower case means bytes, as on the Hub.
    """
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        return None
    number = Fraction(match["number"])  # exact: as floats, 4.35 * 100 is below 435
    prefix = match["prefix"]
    if not prefix:
        return int(number) if number.denominator == 1 else None
    base = 1024 if match["binary"] else 1000
    number *= base ** (1 + "KMGT".index(prefix.upper()))
    is_in_bits = prefix.isupper() and match["unit"] == "b"
    return int(number / 8 if is_in_bits else number)
