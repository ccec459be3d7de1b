"""Measuring each step's gradients: all of them as the backward pass leaves them, and a sample as the optimizer will.

Clipping comes between the two, and hides what a monitor wants to know: it spreads one NaN to every gradient, and cuts
every spike to the same size. But it treats all gradients alike, so a sample shows what it did. All are read a second
time only if the first reading or the sample looks wrong, or if some gradient was changed and others were not. The
measurements stay on the device until `read`, which fetches them in one transfer.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.amp import GradScaler
from torch.distributed import ProcessGroup
from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from toolkit._backends import deepspeed
from toolkit._backends.torch import dtensor, fsdp
from toolkit._backends.torch.amp import has_unscaled
from toolkit._backends.torch.autograd import after_backward, backward_pass_id, version_of
from toolkit._inventory import Entry, inventory
from toolkit.errors import UnsupportedModelError
from toolkit.params._health.changes import ModuleSnapshot
from toolkit.params._health.norms import Norms, measure_norms, norm_of
from toolkit.params._health.values import local_values
from toolkit.params._statistics import device_of, gradient_of

_FLOAT32_MAX = torch.finfo(torch.float32).max
# All of a step's figures go into one table, for one all-reduce and one transfer. It has a column for each parameter,
# and rows for the squared norms before and after clipping, and for the number of elements that were seen.
_BEFORE, _AFTER, _SEEN = range(3)
# The figures of the whole step take cells in three further columns.
_LOSS_SUM, _LOSS_COUNT, _BACKWARD_COUNT, _SAMPLED = (0, -3), (0, -2), (0, -1), (1, -1)
_SAMPLE_TENSORS, _SAMPLE_ELEMENTS = 8, 1024


class Reading(NamedTuple):
    """One step over all ranks. The arrays have an element for each of `names`."""

    names: list[str]
    before: NDArray[np.float64]  # the squared norms before clipping, without the loss scale
    after: NDArray[np.float64]  # zero, finite or not as the gradients are now
    loss: float | None  # summed over ranks and batches, so good only for telling whether it is finite or zero
    reached: NDArray[np.bool_]  # whether it has a gradient at all
    ran_backward: bool
    is_sampled: bool  # `after` is only that of a sample

    @property
    def has_gradients(self) -> bool:
        return bool(self.reached.any())


class Probe:
    """Measures `.grad` when a backward pass ends, for any run in which it is complete by then."""

    def __init__(self, model: Module, scaler: GradScaler | None) -> None:
        self._model = model
        self._scaler = scaler
        self._handles: list[RemovableHandle] = []
        self._pass_id = -1
        self._ran_backward = False
        self._is_due = False
        self._before: list[Norms] = []
        self._marks: list[tuple[int, int]] = []  # each gradient's identity and version, as it was measured
        self._samples = 0
        self.backward_passes = 0
        self.attach()

    @property
    def skips_overflows(self) -> bool:
        return self._scaler is not None and self._scaler.is_enabled()

    def attach(self) -> None:
        """Hook the parameters that the model has now."""
        self.detach()
        shards = dtensor.shards_of_gathered(self._model)
        self.entries = []
        for entry in inventory(self._model).parameters:
            if id(entry.tensor) in shards:
                entry.tensor = shards[id(entry.tensor)]
                entry.shard = dtensor.DTensorShard(entry.tensor)
            if isinstance(entry.tensor, Tensor) and (entry.trainable or not entry.packed):
                self.entries.append(entry)
        self._names = [entry.name for entry in self.entries]
        self._sizes = np.array([entry.numel for entry in self.entries], np.int64)
        self.is_sharded = any(entry.shard for entry in self.entries)
        # FSDP exchanges a module's parameters all the time, and a sharded model can gain none anyway.
        self._snapshot = ModuleSnapshot([] if self.is_sharded else self._model.modules())
        self._hook()

    def detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def read(self, losses: Sequence[Tensor], group: ProcessGroup | None) -> Reading:
        """Finish the step's measurements and forget them. A collective over `group`, if given."""
        before, after, is_sampled = self._finish()
        ran_backward = self._ran_backward
        self._before = []
        self._ran_backward = False
        reading = self._fetch(before, after, losses, group, ran_backward, is_sampled)
        if reading.is_sampled and not all(0 < part.sum() < _FLOAT32_MAX for part in (reading.before, reading.after)):
            return self._fetch(before, self._measure(), losses, group, ran_backward, False)
        return reading

    def _fetch(
        self,
        before: list[Norms],
        after: list[Norms],
        losses: Sequence[Tensor],
        group: ProcessGroup | None,
        ran_backward: bool,
        is_sampled: bool,
    ) -> Reading:
        on_device = [norms.values for norms in after] or losses
        device = on_device[0].device if on_device else torch.device("cpu")
        counts = np.zeros((3, len(self.entries) + 3), np.float32)
        for norms in before:
            np.add.at(counts[_SEEN], norms.indices, norms.sizes.astype(np.float32))
        counts[_LOSS_COUNT] = len(losses)
        counts[_BACKWARD_COUNT] = ran_backward
        counts[_SAMPLED] = is_sampled
        table = _to_device(torch.from_numpy(counts), device)
        for row, measured in (_BEFORE, before), (_AFTER, after):
            if measured:
                indices, _, values = _joined(measured, device)
                table[row].index_add_(0, _to_device(torch.from_numpy(indices), device), values.square())
        for loss in losses:
            table[_LOSS_SUM].add_(_to_device(local_values(loss).float().sum(), device))
        if group is not None:
            table = table.to(device_of(group))
            torch.distributed.all_reduce(table, group=group)
        totals = table.cpu().numpy().astype(np.float64)

        squares_before, squares_after, seen = totals[:, :-3]
        # Ranks that hold the same elements have each added them, which shows in how many elements were seen.
        copies = np.maximum(seen / np.maximum(self._sizes, 1), 1)
        return Reading(
            names=self._names,
            before=squares_before / copies,
            after=squares_after,
            loss=float(totals[_LOSS_SUM]) if totals[_LOSS_COUNT] else None,
            reached=seen > 0,
            ran_backward=bool(totals[_BACKWARD_COUNT]),
            is_sampled=bool(totals[_SAMPLED]),
        )

    def _hook(self) -> None:
        leaves = {id(leaf): leaf for leaf in map(_leaf_of, self.entries)}
        for leaf in leaves.values():
            is_trainable = leaf.requires_grad
            if not leaf.is_leaf or torch.nn.parameter.is_lazy(leaf) or not (is_trainable or _can_be_unfrozen(leaf)):
                continue
            # A frozen parameter is hooked too, since a later step may train nothing else. torch takes a hook only
            # while the parameter is trainable, and keeps it afterwards.
            leaf.requires_grad = True
            self._handles.append(leaf.register_post_accumulate_grad_hook(self._on_gradient))
            leaf.requires_grad = is_trainable

    def _on_gradient(self, parameter: Tensor) -> None:
        pass_id = backward_pass_id()
        if pass_id != self._pass_id:
            self._pass_id = pass_id
            self._ran_backward = True
            self._is_due = True
            if pass_id >= 0:
                after_backward(self._on_backward_end)

    def _on_backward_end(self) -> None:
        if not self._is_due:  # under reentrant checkpointing, each inner pass has asked for this call
            return
        self._is_due = False
        self.backward_passes += 1
        if self._snapshot.has_changed():
            self.attach()
        # FSDP1 refuses while it accumulates, and will reduce the gradients in a later pass.
        with contextlib.suppress(UnsupportedModelError):
            self._before = self._unscaled(self._measure())
            self._marks = self._marks_now()

    def _finish(self) -> tuple[list[Norms], list[Norms], bool]:
        """The norms before and after clipping, and whether the second are those of a sample."""
        if not self._ran_backward:
            self.attach()  # other parameters may have taken the place of all the hooked ones
        if self._before and not self.is_sharded and self._were_changed_alike():
            return self._before, self._measure_sample(), True
        after = self._measure()
        is_scaled = self._scaler is not None and not has_unscaled(self._scaler)
        return self._before or (self._unscaled(after) if is_scaled else after), after, False

    def _marks_now(self) -> list[tuple[int, int]]:
        gradients = [] if self.is_sharded else [entry.tensor.grad for entry in self.entries]
        return [(id(gradient), version_of(gradient)) for gradient in gradients if gradient is not None]

    def _were_changed_alike(self) -> bool:
        now = self._marks_now()
        if [key for key, _ in now] != [key for key, _ in self._marks]:
            return False
        return len({new - old for (_, new), (_, old) in zip(now, self._marks, strict=True)}) == 1

    def _measure_sample(self) -> list[Norms]:
        """Some elements of some gradients, others in each step. A write through `.data` changes no version."""
        self._samples += 1
        present = np.concatenate([norms.indices for norms in self._before])
        stride = -(-len(present) // _SAMPLE_TENSORS)
        indices = present[self._samples % stride :: stride]
        parts = [local_values(self.entries[index].tensor.grad).flatten()[:_SAMPLE_ELEMENTS] for index in indices]
        norm = norm_of(torch.cat([part.to(parts[0].device, torch.float32) for part in parts]))
        return [Norms(indices[:1], indices[:1] * 0, norm[None])]

    def _measure(self) -> list[Norms]:
        if not self.is_sharded:
            return measure_norms([entry.tensor.grad for entry in self.entries], self._sizes)
        gradients = [gradient_of(entry) for entry in self.entries]
        return measure_norms(gradients, np.array([0 if part is None else part.numel() for part in gradients]))

    def _unscaled(self, measured: list[Norms]) -> list[Norms]:
        if self._scaler is None:
            return measured
        unscaled = []
        for indices, sizes, values in measured:
            scale = self._scaler.scale(values.new_ones(()))  # `get_scale` would wait for the device
            unscaled.append(Norms(indices, sizes, values / scale))
        return unscaled


class DeepSpeedProbe(Probe):
    """Measures each gradient as autograd hands it over, since DeepSpeed then takes it away, and may step at once.

    These are the gradients of one batch on one rank, so a step's norm is their root mean square.
    """

    def __init__(self, model: Module, optimizer: object) -> None:
        self._optimizer = optimizer
        self._arrivals: list[tuple[int, int, Tensor, Tensor]] = []  # an entry's index, its size, norm and peak
        self._scale = 1.0
        super().__init__(model, scaler=None)

    @property
    def skips_overflows(self) -> bool:
        return deepspeed.scales_loss(self._optimizer)

    def _hook(self) -> None:
        for index, entry in enumerate(self.entries):
            if entry.trainable:
                self._handles.append(entry.tensor.register_hook(functools.partial(self._on_arrival, index)))

    def _on_arrival(self, index: int, gradient: Tensor | None) -> None:
        if gradient is None or not gradient.numel():
            return
        if not self._ran_backward:
            self._ran_backward = True
            self._scale = deepspeed.current_scale(self._optimizer)  # the step may change it before `read`
        values = local_values(gradient)
        # The peak tells an infinite element from a norm that only overflowed.
        peak = torch.linalg.vector_norm(values, torch.inf)
        self._arrivals.append((index, gradient.numel(), norm_of(values), peak))

    def _finish(self) -> tuple[list[Norms], list[Norms], bool]:
        arrivals, self._arrivals = self._arrivals, []
        if not arrivals:
            return [], [], False
        numbers, counts, norms, peaks = zip(*arrivals, strict=True)
        indices, sizes = np.array(numbers), np.array(counts)
        before = Norms(indices, sizes, torch.stack(norms) / self._scale)
        stacked = torch.stack(peaks).float()
        after = Norms(indices, sizes, stacked.sign() + stacked * 0)  # 0, 1 or NaN, whose squares cannot overflow
        return [before], [after], False


def _leaf_of(entry: Entry) -> Tensor:
    """The tensor into which autograd adds the entry's gradient."""
    leaf: Tensor = entry.shard.flat if isinstance(entry.shard, fsdp.FlatShard) else entry.tensor
    return leaf


def _can_be_unfrozen(leaf: Tensor) -> bool:
    return type(leaf) is torch.nn.Parameter and leaf.is_floating_point() and not leaf.is_inference()


def _joined(measured: list[Norms], device: torch.device) -> Norms:
    """All the norms as one part, on `device`."""
    indices, sizes, values = zip(*measured, strict=True)
    return Norms(np.concatenate(indices), np.concatenate(sizes), torch.cat([part.to(device) for part in values]))


def _to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy on `device`. CUDA need not be waited for, since it takes its own copy of the host's memory at once."""
    return tensor.to(device, non_blocking=device.type == "cuda")
