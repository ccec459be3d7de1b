"""The norm of each of a model's gradients, in one read, left on the device.

On a GPU that is `_foreach_norm`, which takes a few kernels in all. On a CPU the read is bound by memory, so a BLAS dot
product is no faster than torch's norm (in bfloat16 it is 20 times slower), and a FLOP counter would take it for the
model's work. What can be saved is the calls. After a backward pass the caches hold none of their code, and each
kind of call takes tens of microseconds. So how to read each gradient is decided once, and not in every step.
"""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from toolkit._backends.torch.autograd import norms_of
from toolkit.params._health.values import local_values

_WIDENED_BY_TORCH = (torch.float32, torch.float16, torch.bfloat16)  # those whose norms `norms_of` can take
_SMALL = 1 << 12  # elements; on a CPU, copying this many takes less time than starting a reduction
_WORTH_A_STACK = 16  # small tensors of one shape
_LARGE = 1 << 18  # elements; on a CPU, the norm of more would lose precision, and leave the other threads idle

_Method = Callable[[list[Tensor]], Tensor]


class Norms(NamedTuple):
    """The norms of some gradients on this rank."""

    indices: NDArray[np.int64]  # of their parameters
    sizes: NDArray[np.int64]
    values: Tensor  # in float32


NO_NORMS = Norms(np.zeros(0, np.int64), np.zeros(0, np.int64), torch.from_numpy(np.zeros(0, np.float32)))


class NormReader:
    """Reads the gradients at `indices`, in lists of gradients that are like this one."""

    def __init__(self, gradients: Sequence[Tensor | None], indices: Sequence[int]) -> None:
        chosen: dict[int, Tensor] = {index: gradients[index] for index in indices}  # type: ignore[misc]
        shapes = Counter(gradient.shape for gradient in chosen.values())
        groups = defaultdict(list)
        for index, gradient in chosen.items():
            method = _method_for(gradient, shapes[gradient.shape])
            groups[method, gradient.device, gradient.dtype, method is _stacked and gradient.shape].append(index)
        self._groups = [(method, members) for (method, *_), members in groups.items()]
        order = [index for members in groups.values() for index in members]
        self._indices = np.array(order, np.int64)
        self._sizes = np.array([chosen[index].numel() for index in order], np.int64)

    def read(self, gradients: Sequence[Tensor | None]) -> Norms:
        if not self._groups:
            return NO_NORMS
        values = joined([method([gradients[index] for index in members]) for method, members in self._groups])  # type: ignore[misc]
        return Norms(self._indices, self._sizes, values.detach() if values.requires_grad else values)


def joined(parts: list[Tensor]) -> Tensor:
    """The vectors as one, on the device of the first that is not `NO_NORMS`'s."""
    parts = [part for part in parts if part is not NO_NORMS.values] or parts
    device = parts[0].device
    return torch.cat([part if part.device == device else part.to(device) for part in parts]) if parts[1:] else parts[0]


def norm_of(values: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))
    return norm.float()


def without_autocast() -> contextlib.AbstractContextManager[object]:
    """On a CPU, `stack` refuses float16 under bfloat16's autocast."""
    return torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else contextlib.nullcontext()


def _method_for(gradient: Tensor, alike: int) -> _Method:
    if type(gradient) is not Tensor or gradient.layout is not torch.strided or gradient.dtype not in _WIDENED_BY_TORCH:
        return _one_by_one
    if gradient.is_cpu and 0 < gradient.numel() <= _SMALL and alike >= _WORTH_A_STACK:
        return _stacked
    is_large = gradient.numel() > (_SMALL if gradient.dtype is torch.bfloat16 else _LARGE)
    return _by_rows if gradient.is_cpu and is_large and gradient.ndim > 1 else _whole


def _one_by_one(tensors: list[Tensor]) -> Tensor:
    return torch.stack([norm_of(local_values(tensor)) for tensor in tensors])


def _whole(tensors: list[Tensor]) -> Tensor:
    return torch.stack(norms_of(tensors))


def _stacked(tensors: list[Tensor]) -> Tensor:
    with without_autocast():
        rows = torch.stack(tensors).reshape(len(tensors), -1)
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32)
    return norms


def _by_rows(tensors: list[Tensor]) -> Tensor:
    """A CPU widens a tensor by copying it. bfloat16 needs no copy: it is summed in float32, and has the same range."""
    dtype = torch.float32 if tensors[0].dtype is torch.float16 else None
    return _whole([torch.linalg.vector_norm(each, dim=tuple(range(1, each.ndim)), dtype=dtype) for each in tensors])
