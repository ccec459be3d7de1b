"""Finding the tensors in a module's arguments or result, and the range of their values."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from toolkit._backends.torch.autograd import version_of
from toolkit._backends.torch.nn import components


class Range(NamedTuple):
    """The least and greatest element of a tensor. Both are NaN if any element is."""

    low: float
    high: float
    dtype: torch.dtype

    @property
    def is_finite(self) -> bool:
        return -math.inf < self.low and self.high < math.inf

    @property
    def has_nan_or_inf(self) -> bool:
        """Whether it holds NaN or +inf. With -inf alone it may be a mask, or scores to which one was applied."""
        return not self.high < math.inf

    @property
    def fault(self) -> str:
        if math.isnan(self.high):
            return "NaN"
        return "infinity" if self.high == math.inf else "-inf"

    @property
    def magnitude(self) -> float:
        """The largest absolute value, apart from what masks are filled with: -inf, or the dtype's least number."""
        is_masked = self.low <= torch.finfo(self.dtype).min
        magnitude = abs(self.high) if is_masked else max(-self.low, self.high)
        return abs(magnitude) if magnitude < torch.finfo(self.dtype).max else 0.0


def tensors_in(value: object, label: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each floating-point tensor in nested containers, with the nearest key above it, such as `"loss"`."""
    if isinstance(value, Tensor):
        if value.is_floating_point() or value.is_complex():
            yield label, value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item, label)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from tensors_in(item, str(key))
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from tensors_in(getattr(value, field.name, None), field.name)


def local_values(tensor: Tensor) -> Tensor:
    """A dense, real, plain tensor of the elements that this rank stores."""
    values = tensor.detach()
    if values.is_nested:
        values = values.values()
    elif values.layout is not torch.strided:
        values = values.to_sparse_coo().coalesce().values()
    elif type(values) is not Tensor:
        values = components(values)[0]
    if values.is_complex():
        return torch.view_as_real(values.resolve_conj())
    return values.float() if values.element_size() == 1 else values  # few operators take 8-bit floats


def range_of(tensor: Tensor) -> Range:
    """Read the tensor, and wait for its device."""
    values = local_values(tensor)
    if values.is_meta or not values.numel() or not values.is_floating_point():
        return Range(0.0, 0.0, torch.float32)
    if not values.is_contiguous():  # `aminmax` would copy it; in the order of its memory it usually needs no copy
        values = values.permute(sorted(range(values.ndim), key=values.stride, reverse=True))
    extremes = torch.aminmax(values)
    low, high = map(float, extremes) if values.is_cpu else torch.stack(extremes).tolist()
    return Range(low, high, values.dtype)


class RangeCache:
    """Reads a tensor once for each change to it, since one module's output is the next one's input."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Tensor], int, Range]] = {}

    def __call__(self, tensor: Tensor) -> Range:
        if tensor.is_inference():
            return range_of(tensor)
        version = version_of(tensor)
        if id(tensor) in self._known:
            reference, known_version, known = self._known[id(tensor)]
            if reference() is tensor and known_version == version:
                return known
        measured = range_of(tensor)
        self._known[id(tensor)] = weakref.ref(tensor), version, measured
        return measured
