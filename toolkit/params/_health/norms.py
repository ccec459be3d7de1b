"""The norm of each of a model's gradients, left on its device.

A monitor takes these once or twice in every step, and on a GPU each Python call that it makes for a parameter delays
the step. So the work is done on whole lists, in comprehensions and in torch's calls for many tensors.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from toolkit._backends.torch.autograd import by_device_and_dtype, norms_of
from toolkit.params._health.values import local_values

_WIDENED_BY_TORCH = (torch.float32, torch.float16, torch.bfloat16)  # those whose norms `norms_of` can take
_TINY = 1024  # elements; on a CPU, copying this many takes less time than starting a reduction


class Norms(NamedTuple):
    """The norms of some gradients on this rank, all on one device."""

    indices: NDArray[np.int64]  # of their parameters
    sizes: NDArray[np.int64]
    values: Tensor


def measure_norms(gradients: list[Tensor | None], sizes: NDArray[np.int64]) -> list[Norms]:
    """The norms of the gradients that are not None, in float32, without waiting for any device."""
    present = [gradient for gradient in gradients if gradient is not None]
    if not present:
        return []
    indices = np.arange(len(gradients))
    if len(present) < len(gradients):
        indices = indices[[gradient is not None for gradient in gradients]]
    if set(map(type, present)) != {Tensor} or {gradient.layout for gradient in present} != {torch.strided}:
        present = [local_values(gradient) for gradient in present]

    measured = []
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for alike, positions in by_device_and_dtype(present):
            places = indices[positions]
            for members, values in _norms_of_alike(alike):
                chosen = places[members]
                measured.append(Norms(chosen, sizes[chosen], values))
    return measured


def norm_of(values: Tensor) -> Tensor:
    """The norm as a float32. Not by a dot product, which a FLOP counter would take for the model's work."""
    norm: Tensor = torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))
    return norm.float()


def _norms_of_alike(tensors: list[Tensor]) -> Iterator[tuple[list[int] | slice, Tensor]]:
    """For tensors of one device and dtype, yield groups of positions in `tensors`, each with their norms."""
    if tensors[0].dtype not in _WIDENED_BY_TORCH:
        yield slice(None), torch.stack([norm_of(local_values(tensor)) for tensor in tensors])
    elif not tensors[0].is_cpu:
        yield slice(None), torch.stack(norms_of(tensors))
    else:
        by_shape = defaultdict(list)
        for position, tensor in enumerate(tensors):
            by_shape[tensor.shape].append(position)
        for shape, positions in by_shape.items():
            yield positions, _norms_on_cpu([tensors[position] for position in positions], shape)


def _norms_on_cpu(tensors: list[Tensor], shape: torch.Size) -> Tensor:
    """On a CPU `norms_of` is a loop that runs on one thread. Norms of rows take one call, and run on all threads."""
    if shape.numel() <= _TINY:
        rows = torch.stack(tensors).reshape(len(tensors), shape.numel())
    elif len(shape) > 1:
        inner = tuple(range(1, len(shape)))
        rows = torch.stack([torch.linalg.vector_norm(tensor, dim=inner, dtype=torch.float32) for tensor in tensors])
    else:
        return torch.stack(norms_of(tensors))
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32)
    return norms
