"""File sizes as people type them."""

import numbers

from toolkit._base.sizes import parse_bytes


def convert_file_size_to_int(size: int | float | str) -> int:
    """The bytes in a size as people type it.

    >>> [convert_file_size_to_int(size) for size in ("1MiB", "5gb", "8Gb", 100)]
    [1048576, 5000000000, 1000000000, 100]

    Args:
        size: A number of bytes, or text such as `"1.5GB"` or `"5 GiB"`. A capital prefix with a small b means bits.
            All in lower case means bytes, as on the Hub.

    Returns:
        The bytes, rounded down.

    Raises:
        ValueError: The size is negative, a fraction of a byte, or in an unknown unit.
    """
    if isinstance(size, bool) or not isinstance(size, str | numbers.Real):
        raise TypeError(f"size is {size!r}; expected a number of bytes or a string such as '5GB'")
    count = parse_bytes(size) if isinstance(size, str) else size
    if count is None or not (count >= 0 and count % 1 == 0):
        raise ValueError(
            f"size is {size!r}; expected a whole number of bytes, or a number and a unit of K, M, G or T such as "
            "'1.5GB' or '200MiB', and nothing negative"
        )
    return int(count)
