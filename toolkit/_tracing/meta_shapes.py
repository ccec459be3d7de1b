"""Making the meta device quick."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from toolkit._backends.torch.dispatch import TorchDispatchMode, writes_in_place


class RememberedShapes(TorchDispatchMode):
    """Works out the shape of each distinct operation on meta tensors once.

    Torch infers those shapes in Python, which is most of a trace's time, and every layer asks the same questions.
    """

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        self._layouts: dict[Hashable, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or writes_in_place(func) or types:  # `types` lists the tensor subclasses involved
            return func(*args, **kwargs)
        key = (func, _signature(args), *kwargs, _signature(tuple(kwargs.values())))
        if key in self._layouts:
            shape, strides, dtype = self._layouts[key]
            return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        result = func(*args, **kwargs)
        # The shape of a result can depend on the values of a real argument, such as a mask.
        if type(result) is Tensor and result.is_meta and result.layout is torch.strided and _all_meta(args):
            self._layouts[key] = result.shape, result.stride(), result.dtype
        return result


def _signature(value: Any) -> tuple[Any, ...]:
    """All that an argument can tell an operator about the shape of its result."""
    if isinstance(value, Tensor):
        strides = value.stride() if value.layout is torch.strided else None
        return value.shape, strides, value.dtype, value.is_meta
    if isinstance(value, list | tuple):
        return tuple([_signature(item) for item in value])
    return type(value), value


def _all_meta(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_all_meta, value))
    return not isinstance(value, Tensor) or value.is_meta or not value.ndim
