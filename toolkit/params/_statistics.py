"""The norm, minimum and maximum of many tensors, which may be spread over ranks.

Every rank reduces the elements that it holds into a table with a column for each tensor, and two all-reduces combine
the tables: a sum and a maximum. Counting the elements too shows how many ranks hold a copy of each, so replication
needs no knowledge of the back end.
"""

from __future__ import annotations

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from toolkit._base.imports import is_dtensor
from toolkit._inventory import Entry
from toolkit.errors import UnsupportedModelError
from toolkit.params._reduction import Indexed, reduce_all

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray
    from torch import Tensor
    from torch.distributed import ProcessGroup
    from torch.distributed.tensor import DTensor

Selector = Callable[[Entry], "Tensor | None"]

# The table's rows. The first two are summed over ranks. The minimum is negated to share a maximum with the last.
_SQUARES, _SEEN, _NEGATED_MIN, _MAX = range(4)


class Statistics(NamedTuple):
    norm: float
    min: float
    max: float


class ShardedTensors(NamedTuple):
    """Tensors that may be spread over ranks. The lists have an item for each."""

    names: list[str]
    sizes: list[int]  # of the whole tensors
    local_part: Callable[[int], Tensor | None]  # by index; a function, because a back end may make a copy of each

    def only(self, indices: list[int]) -> ShardedTensors:
        names = [self.names[index] for index in indices]
        sizes = [self.sizes[index] for index in indices]
        return ShardedTensors(names, sizes, lambda position: self.local_part(indices[position]))


class Columns(NamedTuple):
    """The `Statistics` of many tensors, with an element for each. Where none is present, the numbers mean nothing."""

    is_present: NDArray[np.bool_]
    norm: NDArray[np.float64]
    min: NDArray[np.float64]
    max: NDArray[np.float64]


def weight_of(entry: Entry) -> Tensor | None:
    return None if entry.packed or entry.unknown else entry.local_weight


def gradient_of(entry: Entry) -> Tensor | None:
    """This rank's part of the gradient, which a frozen parameter may have kept from before it was frozen."""
    return entry.shard.gradient() if entry.shard else getattr(entry.tensor, "grad", None)


def measure(entries: Sequence[Entry], select: Selector, group: ProcessGroup | None) -> list[Statistics | None]:
    """Statistics of `select(entry)`, or `None` where no rank has any of it. A collective over `group`, if given."""
    names = [entry.name for entry in entries]
    sizes = [entry.numel for entry in entries]
    tensors = ShardedTensors(names, sizes, lambda index: select(entries[index]))
    columns = [column.tolist() for column in measure_columns(tensors, group)]
    return [Statistics(*values) if is_present else None for is_present, *values in zip(*columns, strict=True)]


def measure_columns(tensors: ShardedTensors, group: ProcessGroup | None) -> Columns:
    """`measure`, with arrays for results, which is much faster for a model with many small tensors."""
    import numpy as np
    import torch

    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        columns = _measure(tensors, group, torch.float32)
        # Every rank has the same results, so all agree on whether to make this second collective.
        inexact = np.flatnonzero(_squares_leave_float32(columns))
        if len(inexact):
            exact = _measure(tensors.only(inexact.tolist()), group, torch.float64)
            for column, values in zip(columns, exact, strict=True):
                column[inexact] = values
    return columns


def _squares_leave_float32(columns: Columns) -> NDArray[np.bool_]:
    import numpy as np

    peaks = np.maximum(-columns.min, columns.max)
    underflowed = (peaks > 0) & (peaks < 1e-15)
    overflowed = (columns.norm == math.inf) & (peaks < math.inf)
    return np.asarray(underflowed | overflowed)


def _measure(tensors: ShardedTensors, group: ProcessGroup | None, precision: torch.dtype) -> Columns:
    import numpy as np
    import torch

    seen = np.zeros(len(tensors.names))
    reduced = reduce_all(_local_tensors(tensors), precision, seen)
    device = device_of(group)
    table = _new_table(tensors.names, seen).to(device, non_blocking=True)
    for owners, values in reduced:
        norms, lows, highs = values.to(device).double()
        columns = torch.from_numpy(np.array(owners)).to(device, non_blocking=True)
        table[_SQUARES].index_add_(0, columns, norms.square())
        table[_NEGATED_MIN].scatter_reduce_(0, columns, -lows, "amax")
        table[_MAX].scatter_reduce_(0, columns, highs, "amax")
    if group is not None:
        torch.distributed.all_reduce(table[:_NEGATED_MIN], torch.distributed.ReduceOp.SUM, group)
        torch.distributed.all_reduce(table[_NEGATED_MIN:], torch.distributed.ReduceOp.MAX, group)

    totals = table.cpu().numpy()
    checksums = totals[:, -1]
    if -checksums[_NEGATED_MIN] != checksums[_MAX]:
        raise UnsupportedModelError(
            "the ranks hold different parameters; pass group= with the ranks of one pipeline stage"
        )
    return _columns(tensors.sizes, totals[:, :-1])


def _new_table(names: list[str], seen: NDArray[np.float64]) -> Tensor:
    """An extra column holds a checksum of the names: its minimum and maximum stay equal only if all ranks agree."""
    import torch

    checksum = zlib.crc32(" ".join(names).encode(errors="replace"))
    table = torch.zeros(4, len(names) + 1, dtype=torch.float64, device="cpu")
    table[_SEEN, :-1] = torch.from_numpy(seen)
    table[_NEGATED_MIN:] = -math.inf
    table[_NEGATED_MIN, -1] = -checksum
    table[_MAX, -1] = checksum
    return table


def _columns(sizes: list[int], totals: NDArray[np.float64]) -> Columns:
    import numpy as np

    squares, seen, negated_minima, maxima = totals
    copies = np.maximum(seen / np.maximum(sizes, 1), 1)
    is_nan = np.isnan(squares)  # a maximum over ranks may drop a NaN, but a sum cannot
    minima = np.where(is_nan, math.nan, -negated_minima)
    return Columns(seen > 0, np.sqrt(squares / copies), minima, np.where(is_nan, math.nan, maxima))


def _local_tensors(tensors: ShardedTensors) -> Iterator[Indexed]:
    """Yield each tensor's index and this rank's part of it."""
    from torch import Tensor

    partial_sums: dict[object, dict[int, DTensor]] = defaultdict(dict)
    parts: Iterator[Any] = map(tensors.local_part, range(len(tensors.names)))
    for index, tensor in enumerate(parts):
        if type(tensor) is Tensor or not (tensor is None or is_dtensor(tensor)):  # the first test saves most a call
            yield index, tensor
        elif tensor is not None and not tensor.is_meta:
            partial_sums[tensor.device_mesh, tensor.placements, tensor.dtype][index] = tensor
    for alike in partial_sums.values():
        yield from zip(alike, _all_reduced(list(alike.values())), strict=True)


def _all_reduced(partial_sums: list[DTensor]) -> Sequence[Tensor]:
    """The local parts of DTensors of one layout, flattened, and summed over ranks in a single all-reduce."""
    import torch
    from torch.distributed.tensor import DTensor, Replicate

    first = partial_sums[0]
    parts = [tensor.to_local().flatten() for tensor in partial_sums]
    # Calling the sharded dimensions replicated keeps `full_tensor` from gathering along them.
    placements = [placement if placement.is_partial() else Replicate() for placement in first.placements]
    summed = DTensor.from_local(torch.cat(parts), first.device_mesh, placements).full_tensor()
    return torch.split(summed, [len(part) for part in parts])


def device_of(group: ProcessGroup | None) -> str:
    """Where the group can reduce a tensor: the CPU if it can, else this rank's accelerator."""
    import torch

    if group is None:
        return "cpu"
    backends = torch.distributed.get_backend_config(group).split(",")  # such as "cpu:gloo,cuda:nccl"
    devices = [backend.partition(":")[0] for backend in backends]
    return "cpu" if "cpu" in devices else devices[0]
