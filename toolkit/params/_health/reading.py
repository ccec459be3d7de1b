"""Bringing a step's norms to the host and summing them over ranks, with one wait for the device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed import ProcessGroup

from toolkit.params._health.norms import Norms, joined
from toolkit.params._health.values import local_values
from toolkit.params._statistics import device_of

_LARGEST_NORM = math.sqrt(torch.finfo(torch.float32).max)  # clipping sums the squares in float32


class Measured(NamedTuple):
    """One step on this rank."""

    names: list[str]
    sizes: NDArray[np.int64]  # of the whole parameters, and at least 1
    before: Norms  # before clipping, and without the loss scale
    after: Norms  # zero, finite or not as the gradients are now
    ran_backward: bool
    is_quick: bool  # the loss is left out, and `after` may be that of a sample


class Reading:
    """One step over all ranks. Making it is a collective over `group`, if given.

    The arrays have an element for each of `names`. A healthy step on one rank needs none, so they are made on demand.
    """

    def __init__(self, measured: Measured, losses: Sequence[Tensor], group: ProcessGroup | None) -> None:
        self.names, self._sizes, self._before, self._after, self.ran_backward, self.is_quick = measured
        self.tensors = len(self._before.indices)  # that have a gradient on this rank
        self._losses = len(losses)
        roots = [local_values(loss).float().sum().abs().sqrt()[None] for loss in losses]  # to be squared with the norms
        values = joined([self._before.values, self._after.values, *roots])
        has_loss = bool(losses)
        if group is None:
            self._values = values.tolist()
        else:
            flags = [has_loss, self.ran_backward, self.is_quick]
            table = to_device(np.concatenate([self._new_table(), flags], dtype=np.float32), values.device)
            table = table.index_add_(0, to_device(self._cells(), values.device), values.square()).to(device_of(group))
            torch.distributed.all_reduce(table, group=group)
            self._table, totals = np.split(table.cpu().numpy().astype(np.float64), [-len(flags)])
            has_loss, self.ran_backward, self.is_quick = map(bool, totals)

        # Good only for telling whether it is finite or zero.
        self.loss = float(self._table[-1]) if has_loss else None
        if group is None and self.is_quick and not has_loss:
            split = len(self._before.indices)
            self.norm, self.norm_after = math.hypot(*self._values[:split]), math.hypot(*self._values[split:])
        else:
            self.norm, self.norm_after = math.sqrt(self.before.sum()), math.sqrt(self.after.sum())

    @property
    def overflows(self) -> bool:
        return self.norm > _LARGEST_NORM

    @property
    def is_healthy(self) -> bool:
        return 0 < self.norm < _LARGEST_NORM and 0 < self.norm_after < _LARGEST_NORM

    @cached_property
    def before(self) -> NDArray[np.float64]:
        """The squared norms. Ranks that hold the same elements have each added them, which shows in their count."""
        return np.divide(self._row(1), np.maximum(self._row(0) / self._sizes, 1))

    @property
    def after(self) -> NDArray[np.float64]:
        return self._row(2)

    @property
    def reached(self) -> NDArray[np.bool_]:
        """Whether each has a gradient at all."""
        return self._row(0) > 0

    @cached_property
    def _table(self) -> NDArray[np.float64]:
        table = self._new_table()
        return table + np.bincount(self._cells(), np.square(self._values), len(table))

    def _new_table(self) -> NDArray[np.float64]:
        """Three rows, end to end: the elements that were seen, and room for `before` and `after`. Then the loss."""
        return np.bincount(self._before.indices, self._before.sizes, 3 * len(self.names) + 1).astype(np.float64)

    def _cells(self) -> NDArray[np.int64]:
        """Where in the table each value's square is added."""
        count = len(self.names)
        losses = np.full(self._losses, 3 * count)
        return np.concatenate([self._before.indices + count, self._after.indices + 2 * count, losses])

    def _row(self, number: int) -> NDArray[np.float64]:
        return self._table[number * len(self.names) : (number + 1) * len(self.names)]


def to_device(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """A copy on `device`. CUDA need not be waited for, since it takes its own copy of the host's memory at once."""
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")
