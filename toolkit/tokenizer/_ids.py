"""Reading token ids from tensors, arrays and lists."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from toolkit._base.imports import is_tensor

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor
    from transformers import PreTrainedTokenizerBase

# What users pass: a tensor on any device, an array, or lists of ids or of those, which may be ragged.
IdsLike: TypeAlias = "Tensor | NDArray[np.generic] | Sequence[IdsLike] | int"
Row: TypeAlias = "NDArray[np.int64]"
Nested: TypeAlias = "Row | list[Nested]"
Texts: TypeAlias = "str | list[Texts]"

IGNORED = -100  # the label that torch's cross-entropy leaves out


def read_ids(ids: Any, what: str = "ids", *, is_mask: bool = False) -> Nested:
    """One sequence as an int64 array, or a batch as a list of what its items give. The arrays may be views.

    `what` is the argument's name, for errors. With `is_mask`, booleans count as 0 and 1.
    """
    import numpy as np

    mixed_depths = f"{what} mix single ids with sequences; expected one sequence, or a list of them"
    is_filled_list = isinstance(ids, list | tuple) and len(ids) > 0
    if is_filled_list and not _is_scalar(ids[0]):
        if any(map(_is_scalar, ids)):
            raise TypeError(mixed_depths)
        return [read_ids(item, what, is_mask=is_mask) for item in ids]
    if is_tensor(ids):
        _check_integers(ids, what, is_mask)  # first, so that logits passed by mistake are not copied off the device
        ids = ids.detach().cpu().numpy()
    elif is_filled_list and is_tensor(ids[0]):
        ids = [item.item() if is_tensor(item) else item for item in ids]
    elif not isinstance(ids, Sequence | np.ndarray | numbers.Number) or isinstance(ids, str | bytes):
        hint = "; pass its .sequences" if hasattr(ids, "sequences") else ""
        raise TypeError(f"expected {what} as a tensor, an array or a list, got {type(ids).__name__}{hint}")
    try:
        array = np.asarray(ids)
    except ValueError:
        raise TypeError(mixed_depths) from None
    if array.dtype == object and isinstance(ids, np.ndarray):  # how numpy holds a ragged batch
        return read_ids(array.tolist(), what, is_mask=is_mask)
    _check_integers(array, what, is_mask)
    return _as_nested(np.atleast_1d(array.astype(np.int64, copy=False)))


def _check_integers(values: Tensor | NDArray[np.generic], what: str, is_mask: bool) -> None:
    is_integer = "int" in str(values.dtype) or (is_mask and "bool" in str(values.dtype))
    if not is_integer and 0 not in values.shape:
        hint = "; if these are logits, take .argmax(-1) first" if "float" in str(values.dtype) else ""
        raise TypeError(f"expected integer {what}, got {values.dtype} of shape {list(values.shape)}{hint}")


def rows_of(nested: Nested) -> Iterator[Row]:
    if isinstance(nested, list):
        for item in nested:
            yield from rows_of(item)
    else:
        yield nested


def shaped_like(nested: Nested, texts: Iterator[str]) -> Texts:
    """The nesting of `nested`, with the next of `texts` in the place of each row."""
    if isinstance(nested, list):
        return [shaped_like(item, texts) for item in nested]
    return next(texts)


def special_ids(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """Chat markers are often special in the vocabulary alone, and so missing from `all_special_ids`."""
    added = getattr(tokenizer, "added_tokens_decoder", {})
    marked = {token_id for token_id, token in added.items() if token.special}
    return marked.union(tokenizer.all_special_ids)


def without(row: Row, ids: Collection[int]) -> Row:
    import numpy as np

    if not ids or not row.size or row.max() < min(ids):  # special tokens mostly come last, and `isin` is slow to start
        return row
    return row[~np.isin(row, list(ids))]


def _is_scalar(value: object) -> bool:
    return not isinstance(value, list | tuple | range) and getattr(value, "ndim", 0) == 0


def _as_nested(array: Row) -> Nested:
    return array if array.ndim == 1 else [_as_nested(item) for item in array]
