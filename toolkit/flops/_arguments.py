"""Reading the `seq_len` that users pass."""

from collections.abc import Iterable
from typing import Any

from toolkit._base.arguments import check_integer


def document_lengths(seq_len: Any) -> list[int]:
    """One length, or those of the documents in a packed batch."""
    value = seq_len.tolist() if hasattr(seq_len, "tolist") else seq_len
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        return [check_integer("seq_len", value)]
    lengths = [check_integer("a length in seq_len", length) for length in value]
    if not lengths:
        raise ValueError("seq_len is empty; expected a length, or a list of document lengths")
    return lengths
