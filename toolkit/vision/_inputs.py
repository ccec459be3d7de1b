"""Reading arguments that may be tensors, arrays or lists, and warning of likely mistakes in them."""

import enum
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Self, TypeGuard

import numpy as np

from toolkit._base.imports import is_tensor
from toolkit.vision._types import Array


class PendingWarnings:
    """Collects the warnings of one public call, and at its end issues the first on each topic from the user's line."""

    def __init__(self) -> None:
        self._messages: dict[str, str] = {}

    def add(self, topic: str, message: str) -> None:
        self._messages.setdefault(topic, message)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            for message in self._messages.values():
                warnings.warn(message, stacklevel=3)


def as_array(value: object, name: str) -> Array:
    """`value` as real numbers on the CPU, in a dtype that numpy computes with. It may share the caller's memory."""
    if is_tensor(value):
        if value.is_meta:
            raise ValueError(f"{name} is a tensor on the meta device, which holds no values")
        tensor = value.detach()
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense().cpu()
        if tensor.is_floating_point() and tensor.element_size() < 4:  # numpy has no bfloat16 or float8
            tensor = tensor.float()
        value = tensor.numpy(force=True)
    elif isinstance(value, list | tuple):
        value = [item if isinstance(item, int | float) else as_array(item, name) for item in value]
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"the rows of {name} differ in length") from None
    if array.dtype.kind in "biuf" and array.dtype != np.float16:
        return array
    if np.can_cast(array.dtype, np.float32):  # float16, and JAX's bfloat16 and float8
        return array.astype(np.float32)
    raise TypeError(f"{name} must hold real numbers; got {type(value).__name__} with dtype {array.dtype}")


def one_for_each(values: object, name: str, count: int, noun: str) -> list[object]:
    """`values` as a list of `count` Python values. A lone string or number is a list of one, and None is all None."""
    if values is None:
        return [None] * count
    if isinstance(values, Mapping | set | frozenset):
        raise TypeError(f"{name} must be in the order of the {noun}; got a {type(values).__name__}")
    is_row_or_column = getattr(values, "shape", None) in ((1, count), (count, 1))  # as in a batch of one
    values = to_builtin(values)
    if is_row_or_column and isinstance(values, list):
        values = [item for row in values for item in row]
    items = list(values) if is_collection(values) else [values]
    if len(items) != count:
        raise ValueError(f"got {len(items)} {name} for {count} {noun}; give one for each")
    return [item if type(item) in (str, int, float) else to_builtin(item) for item in items]


def to_builtin(value: object) -> Any:
    """Arrays as lists, their scalars as numbers, enums by name, and bytes (TensorFlow's and HDF5's strings) as text."""
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value, str) else value.name
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value.tolist() if hasattr(value, "tolist") else value


def is_collection(value: object) -> TypeGuard[Iterable[object]]:
    return isinstance(value, Iterable) and not isinstance(value, str)
