"""Measuring each step's gradients: all of them as the backward pass leaves them, and a sample as the optimizer will.

Clipping comes between the two, and hides what a monitor wants to know: it spreads one NaN to every gradient, and cuts
every spike to the same size. But it treats all gradients alike, so a sample shows what it did. All are read a second
time only if the first reading or the sample looks wrong, or if some gradient was changed and others were not. Where
the monitor itself clips, nothing comes between, and it reads them once.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.distributed import ProcessGroup
from torch.nn import Module
from torch.optim import Optimizer

from toolkit._backends import deepspeed
from toolkit._backends.torch import dtensor, fsdp
from toolkit._backends.torch.amp import has_unscaled
from toolkit._backends.torch.autograd import version_of
from toolkit._inventory import Entry, inventory
from toolkit.errors import UnsupportedModelError
from toolkit.params._health.changes import ModuleSnapshot
from toolkit.params._health.norms import NO_NORMS, NormReader, Norms, norm_of
from toolkit.params._health.passes import BackwardHooks
from toolkit.params._health.reading import Measured, Reading
from toolkit.params._health.values import local_values
from toolkit.params._statistics import gradient_of

_SAMPLE_TENSORS, _SAMPLE_ELEMENTS = 4, 1 << 14  # at most, but for the first tensor

_Gradients = list[Tensor | None]


class Probe:
    """Measures `.grad` when a backward pass ends, for any run in which it is complete by then."""

    def __init__(self, model: Module, scaler: GradScaler | None, optimizer: Optimizer | None) -> None:
        self.hooks = BackwardHooks(self._on_backward_end)
        self.reads_late = False  # the monitor clips, so it reads only when it is asked to
        self._model = model
        self._scaler = scaler
        self._optimizer = optimizer
        self._accelerate_state = getattr(optimizer, "gradient_state", None)
        self._before = NO_NORMS
        self._ids: list[int] = []  # of the gradients, as they were measured
        self._versions: list[int] = []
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
        self._tensors = [entry.tensor for entry in self.entries]
        self._is_lazy = any(map(torch.nn.parameter.is_lazy, self._tensors))
        self._sizes = np.array([max(entry.numel, 1) for entry in self.entries], np.int64)
        self.is_sharded = any(entry.shard for entry in self.entries)
        # FSDP exchanges a module's parameters all the time, and a sharded model can gain none anyway.
        self._snapshot = ModuleSnapshot([] if self.is_sharded else self._model.modules(), self._optimizer)
        self._prepare_readers([])
        self._hook()

    def detach(self) -> None:
        self.hooks.detach()

    def read(self, losses: Sequence[Tensor], group: ProcessGroup | None) -> Reading:
        """Finish the step's measurements and forget them. A collective over `group`, if given."""
        before, after, is_quick = self._finish()
        measured = Measured(self._names, self._sizes, before, after, self.hooks.has_run, is_quick)
        self.hooks.has_run, self._before = False, NO_NORMS
        reading = Reading(measured, [] if is_quick else losses, group)
        if reading.is_quick and not reading.is_healthy:
            return Reading(measured._replace(after=self._measure(self._gradients()), is_quick=False), losses, group)
        return reading

    def clip(self, norm: float, max_norm: float) -> None:
        # `foreach` refuses a mix of sharded and plain gradients.
        parameters, foreach = (self._model.parameters(), False) if self.is_sharded else (self._tensors, None)
        torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, torch.tensor(norm, device="cpu"), foreach)

    def _hook(self) -> None:
        self.hooks.keeps_all |= self.is_sharded
        self.hooks.attach(map(_leaf_of, self.entries))

    def _on_backward_end(self) -> None:
        self._before = NO_NORMS
        if self._accelerate_state is not None and not self._accelerate_state.sync_gradients:
            return  # a later pass will end the step
        # FSDP1 refuses while it accumulates, and will reduce the gradients in a later pass.
        with contextlib.suppress(UnsupportedModelError):
            gradients = self._gradients()
            if self._is_lazy or self._snapshot.has_changed(self._are_usual(gradients)):
                self.attach()
                gradients = self._gradients()
            if not self.reads_late:
                self._before = self._unscaled(self._measure(gradients))
                self._ids, self._versions = list(map(id, gradients)), self._versions_of(gradients)

    def _finish(self) -> tuple[Norms, Norms, bool]:
        """The norms before and after clipping, and whether a fault calls for a second reading."""
        has_before = self._before is not NO_NORMS and not self.reads_late
        gradients = self._gradients()
        if has_before and not self.is_sharded and self._were_changed_alike(gradients):
            return self._before, self._sample_reader.read(gradients), True
        if not self.reads_late:
            self.hooks.restore()
        if not self.hooks.has_run:
            self.attach()  # other parameters may have taken the place of all the hooked ones
            gradients = self._gradients()
        after = self._measure(gradients)
        is_scaled = self._scaler is not None and not has_unscaled(self._scaler)
        before = self._before if has_before else self._unscaled(after) if is_scaled else after
        return before, after, self.reads_late

    def _gradients(self) -> _Gradients:
        if self.is_sharded:
            return list(map(gradient_of, self.entries))
        return [tensor.grad for tensor in self._tensors]

    def _are_usual(self, gradients: _Gradients) -> bool:
        return [gradient is not None for gradient in gradients] == self._is_present

    def _versions_of(self, gradients: _Gradients) -> list[int]:
        return list(map(version_of, itertools.compress(gradients, self._is_present)))  # type: ignore[arg-type]

    def _were_changed_alike(self, gradients: _Gradients) -> bool:
        is_same = list(map(id, gradients)) == self._ids
        return is_same and len(set(map(operator.sub, self._versions_of(gradients), self._versions))) == 1

    def _prepare_readers(self, gradients: _Gradients) -> None:
        """The sample is the smallest gradients. It is needed because a write through `.data` changes no version."""
        self._is_present = [gradient is not None for gradient in gradients]
        sizes = {index: gradient.numel() for index, gradient in enumerate(gradients) if gradient is not None}
        if not self.is_sharded:  # a parameter may have been resized in place
            self._sizes[list(sizes)] = [max(size, 1) for size in sizes.values()]
        smallest = sorted(filter(sizes.__getitem__, sizes), key=sizes.__getitem__)[:_SAMPLE_TENSORS]
        self._reader = NormReader(gradients, list(sizes))
        sample = smallest[:1] + [index for index in smallest[1:] if sizes[index] <= _SAMPLE_ELEMENTS]
        self._sample_reader = NormReader(gradients, sample)

    def _measure(self, gradients: _Gradients) -> Norms:
        if self._are_usual(gradients):
            with contextlib.suppress(RuntimeError):  # some have been resized, cast or moved, or have become sparse
                return self._reader.read(gradients)
        self._prepare_readers(gradients)
        return self._reader.read(gradients)

    def _unscaled(self, norms: Norms) -> Norms:
        if self._scaler is None or norms is NO_NORMS or not self._scaler.is_enabled():
            return norms
        scale = self._scaler.scale(norms.values.new_ones(()))  # `get_scale` would wait for the device
        return norms._replace(values=norms.values / scale)


class DeepSpeedProbe(Probe):
    """Measures each gradient as autograd hands it over, since DeepSpeed then takes it away, and may step at once.

    These are the gradients of one batch on one rank, so a step's norm is their root mean square.
    """

    def __init__(self, model: Module, optimizer: object) -> None:
        self._zero_optimizer = optimizer
        self._handles = contextlib.ExitStack()
        self._arrivals: list[tuple[int, int, Tensor, Tensor]] = []  # an entry's index, its size, norm and peak
        self._scale = 1.0
        super().__init__(model, scaler=None, optimizer=None)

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

    def _finish(self) -> tuple[Norms, Norms, bool]:
        arrivals, self._arrivals = self._arrivals, []
        if not arrivals:
            return NO_NORMS, NO_NORMS, False
        numbers, counts, norms, peaks = zip(*arrivals, strict=True)
        indices, sizes = np.array(numbers), np.array(counts)
        before = Norms(indices, sizes, torch.stack(norms) / self._scale)
        stacked = torch.stack(peaks).float()
        after = Norms(indices, sizes, stacked.sign() + stacked * 0)  # 0, 1 or NaN, whose squares cannot overflow
        return before, after, False


def _leaf_of(entry: Entry) -> Tensor:
    """The tensor into which autograd adds the entry's gradient."""
    leaf: Tensor = entry.shard.flat if isinstance(entry.shard, fsdp.FlatShard) else entry.tensor
    return leaf
