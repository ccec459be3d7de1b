"""Sizes, casts and mask values for dtypes: torch's, numpy's, or names such as `"bf16"`.

>>> dtype_byte_size("bf16")
2
"""

from __future__ import annotations

import functools
import re
from typing import TYPE_CHECKING, TypeAlias

from toolkit._base.dtype_names import dtype_name

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray

__all__ = ["convert_ndarray_dtype", "dtype_byte_size", "get_scale_by_dtype"]

DTypeLike: TypeAlias = "torch.dtype | np.dtype[np.generic] | type | str"

# Every family of dtypes. In each, the only group is the number of bits.
_FAMILIES = (
    r"bfloat(16)",
    r"float(16|32|64|128)",
    r"float([468])(?:_e\dm\d\w*)?",
    r"b?complex(32|64|128|256)",
    r"q?u?int([1-8]|16|32|64)(?:x\d)?",
    r"bits([1248]|16)(?:x\d)?",
)
_MASK_SCALES = {
    "float64": 1e6,
    "float32": 1e6,
    "bfloat16": 1e6,
    "float16": 1e4,
    "float8_e5m2": 1e4,
    "float8_e5m2fnuz": 1e4,
    "float8_e4m3fn": 448.0,  # the largest finite values of these two
    "float8_e4m3fnuz": 240.0,
}


def dtype_byte_size(dtype: DTypeLike) -> int:
    """The bytes that one stored element takes. Types narrower than a byte are stored in a whole one.

    >>> dtype_byte_size("bool"), dtype_byte_size("float8_e4m3fn"), dtype_byte_size("torch.int64")
    (1, 1, 8)

    Args:
        dtype: torch's, numpy's, or a name.

    Returns:
        The size in bytes, at least 1.

    Raises:
        ValueError: The dtype is unknown.
    """
    size = getattr(dtype, "itemsize", None)
    if isinstance(size, int):
        return size
    size = _size_by_name(dtype_name(dtype))
    if size is None:
        raise ValueError(f"unknown dtype {dtype!r}; expected a torch or numpy dtype, or a name such as 'bf16'")
    return size


@functools.lru_cache(maxsize=256)  # a checkpoint's reader asks several times for each tensor
def _size_by_name(name: str) -> int | None:
    for family in _FAMILIES:
        if match := re.fullmatch(family, name):
            return max(1, int(match[1]) // 8)
    return 1 if name == "bool" else None


def convert_ndarray_dtype(np_array: NDArray[np.generic], target_dtype: DTypeLike) -> NDArray[np.generic]:
    """A copy of the array in another dtype. numpy has no bfloat16, so a uint16 array stands for its bits.

    >>> import numpy as np
    >>> bits = convert_ndarray_dtype(np.array([1.0, 3.14159]), "bf16")
    >>> bits
    array([16256, 16457], dtype=uint16)
    >>> convert_ndarray_dtype(bits, "fp32").tolist()
    [1.0, 3.140625]

    Args:
        np_array: The array. uint16 is read as bfloat16, unless the target is an integer type, as for token ids.
        target_dtype: bfloat16, or any dtype that numpy has.

    Returns:
        A new array. bfloat16 is rounded as torch rounds it, and NaN stays NaN.

    Raises:
        TypeError: `np_array` is not a numpy array.
        ValueError: numpy has no such dtype, or it is an integer type that cannot hold one of the values.
    """
    import numpy as np

    if not isinstance(np_array, np.ndarray | np.generic):
        raise TypeError(f"expected a numpy array, got {type(np_array).__name__}; a tensor has .to(dtype)")
    array = np.asarray(np_array)
    target = dtype_name(target_dtype)
    if target != "bfloat16" and target not in np.sctypeDict:
        raise ValueError(f"numpy cannot hold {target_dtype!r}; expected bfloat16 or a dtype that numpy has")
    if target != "bfloat16" and np.dtype(target).kind in "iu":
        limits = np.iinfo(target)
        for extreme in (array.min().item(), array.max().item()) if array.size else ():
            if not limits.min - 1 < extreme < limits.max + 1:  # numpy would wrap it around
                raise ValueError(f"the array holds {extreme}, but {target} goes from {limits.min} to {limits.max}")
    elif array.dtype.name == "uint16":
        if target == "bfloat16":
            return array.astype(np.uint16)
        # A bfloat16 is the upper half of a float32.
        array = np.asarray(array.astype(np.uint32) << np.uint32(16)).view(np.float32)
    if target == "bfloat16":
        with np.errstate(over="ignore", invalid="ignore"):
            single = array.astype(np.float32)
            bits = single.view(np.uint32)
            nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        # Rounding could carry a NaN's payload into the exponent or the sign.
        return np.where(np.isnan(single), 0x7FC0, nearest_even).astype(np.uint16)
    return array.astype(target)


def get_scale_by_dtype(dtype: DTypeLike | None = None, return_positive: bool = True) -> float:
    """The magnitude for an additive attention mask, finite in `dtype`.

    >>> get_scale_by_dtype("fp16"), get_scale_by_dtype("bf16", return_positive=False)
    (10000.0, -1000000.0)

    Args:
        dtype: A floating-point dtype; by default torch's default dtype.
        return_positive: False gives the negative value, which is what the mask holds.

    Returns:
        1e6, or less for the dtypes whose range is too small for that.

    Raises:
        ValueError: The dtype cannot hold such a mask.
    """
    if dtype is None:
        import torch

        dtype = torch.get_default_dtype()
    scale = _MASK_SCALES.get(dtype_name(dtype))
    if scale is None:
        raise ValueError(f"{dtype!r} cannot hold an additive mask; expected one of {', '.join(_MASK_SCALES)}")
    return scale if return_positive else -scale
