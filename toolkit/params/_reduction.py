"""The norm, minimum and maximum of many tensors on one rank, in few calls and without waiting for the device.

A call per tensor is slow when there are thousands, and one call on a huge tensor misses the CPU's cache and loses
precision. So the tensors are regrouped into blocks, in which each row belongs to one tensor. Small tensors of one shape
are stacked into a block. On a CPU a large tensor is split into several blocks of one row.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray
    from torch import Tensor

Indexed = tuple[int, "Tensor"]

# Elements reduced at once on a CPU: few enough to stay in cache, to bound casts, and to keep float32 sums accurate.
_BLOCK = 1 << 19
# Tensors up to this size are stacked, since a call for each would cost more than the copy.
_SMALL = 1 << 13


class Reduced(NamedTuple):
    """The results for the rows on one device."""

    owners: list[int]  # the index of each row's tensor
    values: Tensor  # of shape (3, len(owners)): the norms, the minima and the maxima


def reduce_all(tensors: Iterable[Indexed], precision: torch.dtype, seen: NDArray[np.float64]) -> list[Reduced]:
    """Reduce tensors, summing their squares in `precision`, and write the size of each into `seen`."""
    import torch

    owners: dict[torch.device, list[int]] = defaultdict(list)
    results: dict[torch.device, list[Tensor]] = defaultdict(list)
    is_exact = precision is torch.float64
    for indices, block in _blocks(tensors, seen, cut_on_any_device=is_exact):
        if is_exact:
            block = block.cpu()  # some devices, such as Apple's, have no float64
        owners[block.device] += indices
        results[block.device].append(_reduce(block, precision))
    return [Reduced(owners[device], torch.cat(results[device], dim=1)) for device in owners]


def _blocks(
    tensors: Iterable[Indexed], seen: NDArray[np.float64], cut_on_any_device: bool
) -> Iterator[tuple[list[int], Tensor]]:
    """Yield the index of each row's tensor, and the block."""
    import torch

    small: dict[object, dict[int, Tensor]] = {}
    for index, tensor in tensors:
        # Most small tensors are like an earlier one, and need no more than this look-up.
        kind = tensor.shape, tensor.dtype, tensor.device, tensor.layout
        if (alike := small.get(kind)) is not None:
            alike[index] = tensor
        elif tensor.is_meta:
            continue
        elif 0 < tensor.numel() <= _SMALL and tensor.layout is torch.strided and not tensor.is_complex():
            small[kind] = {index: tensor}
        else:
            seen[index] = tensor.numel()
            for values in _real_values(tensor):
                parts = _slices(values) if values.is_cpu or cut_on_any_device else [values]
                yield from (([index], part.unsqueeze(0)) for part in parts)
    for alike in small.values():
        owners, members = list(alike), list(alike.values())
        seen[owners] = members[0].numel()
        rows = _BLOCK // members[0].numel()
        for start in range(0, len(owners), rows):
            yield owners[start : start + rows], torch.stack(members[start : start + rows])


def _real_values(tensor: Tensor) -> list[Tensor]:
    """Dense, real tensors, none of them empty, with the same norm and extremes as `tensor`."""
    import torch

    parts = [tensor]
    if tensor.layout is not torch.strided:
        values = tensor.to_sparse_coo().coalesce().values()
        implicit_zeros = tensor.numel() - values.numel()
        parts = [values, values.new_zeros(min(1, implicit_zeros))]  # one zero does for all, in the extremes
    if tensor.is_complex():
        parts = [torch.view_as_real(part.resolve_conj()) for part in parts]
    return [part for part in parts if part.numel()]


def _slices(tensor: Tensor) -> Sequence[Tensor]:
    """Views of about a block each."""
    slices: Sequence[Tensor]
    if tensor.is_contiguous():
        slices = tensor.view(-1).split(_BLOCK)
    else:  # flattening would copy it all, so it is cut between its rows
        slices = tensor.split(max(1, _BLOCK * len(tensor) // tensor.numel()))
    return slices


def _reduce(block: Tensor, precision: torch.dtype) -> Tensor:
    """The norms, minima and maxima of the block's rows, as three rows."""
    import torch

    if block.dtype is torch.float64:
        precision = block.dtype
    elif block.is_cpu or block.element_size() == 1 or not block.is_floating_point():
        # Only 16-bit floats on an accelerator need no cast: there the norm widens them as it reads.
        block = block.to(precision).contiguous()
    if len(block) > 1:
        rows = block.reshape(len(block), -1)
        return torch.stack([torch.linalg.vector_norm(rows, dim=1, dtype=precision), rows.amin(1), rows.amax(1)])
    low, high = torch.aminmax(block)  # first, as it is the quicker to bring the block into the cache
    if block.is_cpu:  # where torch's norm runs on one thread, and its dot product on all
        flat = block.reshape(-1)
        norm = torch.dot(flat, flat).sqrt()
    else:
        norm = torch.linalg.vector_norm(block, dtype=precision)
    return torch.stack([norm, low, high]).unsqueeze(1)
