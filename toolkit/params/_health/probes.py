"""Measuring each step's gradients, as the backward pass leaves them and as the optimizer will get them.

Clipping comes between the two, and hides what a monitor wants to know: it spreads one NaN to every gradient, and cuts
every spike to the same size. But it writes to every gradient equally often, and scales all by one factor, so a sample
shows what it did. All are read a second time only after any other edit, or if something looks wrong. Where the monitor
itself clips, nothing comes between: it reads them once, and needs no hooks.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.distributed import ProcessGroup
from torch.nn import Module
from torch.optim import Optimizer

from toolkit._backends import deepspeed
from toolkit._backends.torch import dtensor, fsdp
from toolkit._backends.torch.amp import has_unscaled, unscaled_parameters
from toolkit._backends.torch.autograd import version_of
from toolkit._inventory import Entry, inventory
from toolkit.errors import UnsupportedModelError
from toolkit.params._health.changes import ModuleSnapshot
from toolkit.params._health.edits import with_edits
from toolkit.params._health.norms import NO_NORMS, NormReader, Norms, norm_of
from toolkit.params._health.passes import BackwardHooks
from toolkit.params._health.reading import Measured, Reading, to_device
from toolkit.params._health.values import local_values
from toolkit.params._statistics import gradient_of

_SAMPLE_TENSORS, _SAMPLE_ELEMENTS = 4, 1 << 14  # at most, but for the first two tensors
_ROUNDING = 1.02  # of a norm after clipping in bfloat16

Gradients = list[Tensor | None]


class Marks(NamedTuple):
    """The id and the version of each gradient, which show whether it is replaced or written to."""

    ids: list[int]
    versions: list[int]  # of those that are not None

    @classmethod
    def of(cls, gradients: Gradients) -> Marks:
        return cls(list(map(id, gradients)), [version_of(gradient) for gradient in gradients if gradient is not None])

    def writes_to_each_since(self, earlier: Marks) -> int | None:
        """None unless they are the same tensors, and all were written to equally often."""
        counts = set(map(operator.sub, self.versions, earlier.versions)) if self.ids == earlier.ids else set()
        return counts.pop() if len(counts) == 1 else None

    def writes_since(self, earlier: Marks) -> list[float]:
        """For each gradient. Infinity stands for one that was replaced."""
        pairs = zip(self._pairs(), earlier._pairs(), strict=True)
        return [new[1] - old[1] if new[0] == old[0] else math.inf for new, old in pairs]

    def _pairs(self) -> list[tuple[int, int]]:
        versions = iter(self.versions)
        return [(key, 0 if key == id(None) else next(versions)) for key in self.ids]


class Probe:
    """Measures `.grad` when a backward pass ends, for any run in which it is complete by then."""

    def __init__(
        self, model: Module, scaler: GradScaler | None, optimizer: Optimizer | None, others: Sequence[Optimizer]
    ) -> None:
        self.hooks = BackwardHooks(self._on_backward_end)
        self.reads_late = False  # the monitor clips, so it reads only when it is asked to
        self._model = model
        self._scaler = scaler
        self._own = [] if optimizer is None else [optimizer]
        self._others = others
        self._accelerate_state = getattr(optimizer, "gradient_state", None)
        self._before = NO_NORMS
        self._marks = Marks([], [])  # of the gradients, as they were measured
        self._writes: int | None = None  # to each gradient, from then to the last check, if all had as many
        self._harmless_writes = 0  # a number of them that is known to mean no edit, or clipping alone
        self.attach()

    @property
    def skips_overflows(self) -> bool:
        return self._scaler is not None and self._scaler.is_enabled()

    def attach(self) -> None:
        """Hook the parameters that the model has now."""
        self.detach()
        shards = dtensor.shards_of_gathered(self._model)
        self._left_out = _held_by(self._others) - _held_by(self._own)
        self.entries = []
        for entry in inventory(self._model).parameters:
            if id(entry.tensor) in shards:
                entry.tensor = shards[id(entry.tensor)]
                entry.shard = dtensor.DTensorShard(entry.tensor)
            if not self._left_out.isdisjoint([id(entry.tensor), id(_leaf_of(entry))]):
                continue
            if isinstance(entry.tensor, Tensor) and (entry.trainable or not entry.packed):
                self.entries.append(entry)
        self._names = [entry.name for entry in self.entries]
        self._tensors = [entry.tensor for entry in self.entries]
        self._is_lazy = any(map(torch.nn.parameter.is_lazy, self._tensors))
        self._sizes = np.array([max(entry.numel, 1) for entry in self.entries], np.int64)
        self.is_sharded = any(entry.shard for entry in self.entries)
        # FSDP exchanges a module's parameters all the time, and a sharded model can gain none anyway.
        self._snapshot = ModuleSnapshot([] if self.is_sharded else self._model.modules(), [*self._own, *self._others])
        self._prepare_readers([])
        self._hook()

    def detach(self) -> None:
        self.hooks.detach()

    def close(self) -> None:
        self.detach()

    def read(self, losses: Sequence[Tensor], group: ProcessGroup | None) -> Reading:
        """Finish the step's measurements and forget them. A collective over `group`, if given."""
        reading = Reading(self._finish(is_quick=True), [], group)
        if not reading.is_healthy:
            reading = Reading(self._finish(is_quick=False), losses, group)
        self.hooks.has_run, self._before = False, NO_NORMS
        return reading

    def clip(self, norm: float, max_norm: float) -> None:
        parameters, foreach = self._tensors, None
        if self.is_sharded:  # `foreach` refuses a mix of sharded and plain gradients
            parameters, foreach = [each for each in self._model.parameters() if id(each) not in self._left_out], False
        torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, torch.tensor(norm, device="cpu"), foreach)

    def _hook(self) -> None:
        self.hooks.attach(map(_leaf_of, self.entries))

    def _on_backward_end(self) -> None:
        self._before = NO_NORMS
        if self._accelerate_state is not None and not self._accelerate_state.sync_gradients:
            return  # a later pass will end the step
        # FSDP1 refuses while it accumulates, and will reduce the gradients in a later pass.
        with contextlib.suppress(UnsupportedModelError):
            gradients = self._latest_gradients()
            if not self.reads_late:
                self._before = self._unscaled(self._measure(gradients))
                self._marks = Marks.of(gradients)

    def _finish(self, is_quick: bool) -> Measured:
        if self.reads_late and not self.is_sharded:
            gradients = self._latest_gradients()
            self.detach()
        else:
            if not self.hooks.has_run:
                self.attach()  # other parameters may have taken the place of all the hooked ones
            gradients = self._gradients()
        self._writes = None
        if self._before is NO_NORMS or self.reads_late:
            after = self._measure(gradients)
            before = self._unscaled_by_now(after)
        else:
            marks = Marks.of(gradients)
            self._writes = None if self.is_sharded else marks.writes_to_each_since(self._marks)
            if is_quick and self._writes is not None:
                before, after = self._before, self._sample(gradients, self._writes != self._harmless_writes)
            else:
                after = self._measure(gradients)
                writes = [math.inf] * len(gradients) if self.is_sharded else marks.writes_since(self._marks)
                before = with_edits(self._before, self._unscaled_by_now(after), writes)
        return Measured(self._names, self._sizes, before, after, self.hooks.has_run, is_quick)

    def _sample(self, gradients: Gradients, was_written: bool) -> Norms:
        """NaN unless it has shrunk by one factor. That makes every rank read all again, and needs no wait for a GPU."""
        sample = self._sample_reader.read(gradients)
        if not was_written:
            return sample
        places = (self._before.indices == sample.indices[:, None]).argmax(1)
        earlier = self._before.values[to_device(places, self._before.values.device)].to(sample.values.device)
        low, high = (self._unscaled_by_now(sample).values / earlier).aminmax()
        return sample._replace(values=sample.values.where(high <= _ROUNDING * low.clamp(max=1), math.nan))

    def _latest_gradients(self) -> Gradients:
        """Those of the parameters that the model has now."""
        if self._is_lazy or self._snapshot.has_changed():
            self.attach()
        return self._gradients()

    def _gradients(self) -> Gradients:
        if self.is_sharded:
            return list(map(gradient_of, self.entries))
        return [tensor.grad for tensor in self._tensors]

    def _prepare_readers_if_needed(self, gradients: Gradients) -> None:
        if [gradient is not None for gradient in gradients] != self._is_present:
            self._prepare_readers(gradients)

    def _prepare_readers(self, gradients: Gradients) -> None:
        """The sample is the smallest gradients. It is needed because a write through `.data` changes no version."""
        self._is_present = [gradient is not None for gradient in gradients]
        sizes = {index: gradient.numel() for index, gradient in enumerate(gradients) if gradient is not None}
        if not self.is_sharded:  # a parameter may have been resized in place
            self._sizes[list(sizes)] = [max(size, 1) for size in sizes.values()]
        smallest = sorted(filter(sizes.__getitem__, sizes), key=sizes.__getitem__)[:_SAMPLE_TENSORS]
        self._reader = NormReader(gradients, list(sizes))
        sample = smallest[:2] + [index for index in smallest[2:] if sizes[index] <= _SAMPLE_ELEMENTS]
        self._sample_reader = NormReader(gradients, sample)

    def _measure(self, gradients: Gradients) -> Norms:
        self._prepare_readers_if_needed(gradients)
        with contextlib.suppress(RuntimeError):  # some have been resized, cast or moved, or have become sparse
            return self._reader.read(gradients)
        self._prepare_readers(gradients)
        return self._reader.read(gradients)

    def _unscaled(self, norms: Norms) -> Norms:
        if self._scaler is None or norms is NO_NORMS or not self._scaler.is_enabled():
            return norms
        scale = self._scaler.scale(norms.values.new_ones(()))  # `get_scale` would wait for the device
        return norms._replace(values=norms.values / scale)

    def _unscaled_by_now(self, norms: Norms) -> Norms:
        """`unscale_` may have been called already, and for only some of the optimizers."""
        if self._scaler is None or not has_unscaled(self._scaler):
            return self._unscaled(norms)
        done = unscaled_parameters(self._scaler) if self.skips_overflows and not self.is_sharded else None
        if done is None:
            return norms
        is_done = np.array([id(tensor) in done for tensor in self._tensors], bool)[norms.indices]
        values = norms.values.where(to_device(is_done, norms.values.device), self._unscaled(norms).values)
        return norms._replace(values=values)


class DeepSpeedProbe(Probe):
    """Measures each gradient as autograd hands it over, since DeepSpeed then takes it away, and may step at once.

    These are the gradients of one batch on one rank, so a step's norm is their root mean square.
    """

    def __init__(self, model: Module, optimizer: object) -> None:
        self._zero_optimizer = optimizer
        self._handles = contextlib.ExitStack()
        self._arrivals: list[tuple[int, int, Tensor, Tensor]] = []  # an entry's index, its size, norm and peak
        self._scale = 1.0
        super().__init__(model, scaler=None, optimizer=None, others=())

    @property
    def skips_overflows(self) -> bool:
        return deepspeed.scales_loss(self._zero_optimizer)

    def detach(self) -> None:
        self._handles.close()

    def _hook(self) -> None:
        for index, entry in enumerate(self.entries):
            if entry.trainable:
                self._handles.enter_context(entry.tensor.register_hook(functools.partial(self._on_arrival, index)))

    def _on_arrival(self, index: int, gradient: Tensor | None) -> None:
        if gradient is None or not gradient.numel():
            return
        if not self.hooks.has_run:
            self.hooks.has_run = True
            self._scale = deepspeed.current_scale(self._zero_optimizer)  # the step may change it before `read`
        values = local_values(gradient)
        # The peak tells an infinite element from a norm that only overflowed.
        peak = torch.linalg.vector_norm(values, torch.inf)
        self._arrivals.append((index, gradient.numel(), norm_of(values), peak))

    def read(self, losses: Sequence[Tensor], group: ProcessGroup | None) -> Reading:
        measured = Measured(self._names, self._sizes, *self._take_arrivals(), self.hooks.has_run, is_quick=False)
        self.hooks.has_run = False
        return Reading(measured, losses, group)

    def _take_arrivals(self) -> tuple[Norms, Norms]:
        arrivals, self._arrivals = self._arrivals, []
        if not arrivals:
            return NO_NORMS, NO_NORMS
        numbers, counts, norms, peaks = zip(*arrivals, strict=True)
        indices, sizes = np.array(numbers), np.array(counts)
        before = Norms(indices, sizes, torch.stack(norms) / self._scale)
        stacked = torch.stack(peaks).float()
        after = Norms(indices, sizes, stacked.sign() + stacked * 0)  # 0, 1 or NaN, whose squares cannot overflow
        return before, after


def _held_by(optimizers: Sequence[Optimizer]) -> set[int]:
    return {id(tensor) for optimizer in optimizers for group in optimizer.param_groups for tensor in group["params"]}


def _leaf_of(entry: Entry) -> Tensor:
    """The tensor into which autograd adds the entry's gradient."""
    leaf: Tensor = entry.shard.flat if isinstance(entry.shard, fsdp.FlatShard) else entry.tensor
    return leaf
