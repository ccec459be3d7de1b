"""Sharing one read of the gradients with the loop's own `clip_grad_norm_`.

A read costs more than all the rest of the monitor, and most loops make one anyway, to clip. So the probe watches one
step with its hooks while it also listens to `clip_grad_norm_`. If the loop clips all the gradients just once, and edits
them neither before nor after, the hooks are removed and the norms come from the clipping. At the first step that goes
otherwise, the hooks return for good.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.distributed import ProcessGroup
from torch.nn import Module
from torch.optim import Optimizer

from toolkit._backends.torch.clipping import TOTAL_NORM, telling
from toolkit._tracing.isolation.switches import original_of, replaced
from toolkit.params._health.norms import NO_NORMS, Norms, norm_of
from toolkit.params._health.probes import Gradients, Marks, Probe
from toolkit.params._health.reading import Reading

_STEPS_BETWEEN_LOOKS = 16  # at the model's modules, while the clipping shows no new parameter
_AGREEMENT = 1e-4  # between torch's norm and ours. A CPU adds up a very large tensor less precisely than that.


class _Listeners(threading.local):
    def __init__(self) -> None:
        self.probes: list[weakref.ref[SharingProbe]] = []

    def tell(self, gradients: list[Tensor], norms: Tensor | None) -> None:
        for reference in self.probes.copy():
            if (probe := reference()) is not None:
                probe.on_clip(gradients, norms)


_listeners = _Listeners()  # only the latest replacement runs, so it tells them all


class SharingProbe(Probe):
    def __init__(
        self, model: Module, scaler: GradScaler | None, optimizer: Optimizer | None, others: Sequence[Optimizer]
    ) -> None:
        self._stage: Literal["new", "trial", "sharing", "over"] = "new"
        self._verdicts: list[bool] = []  # on each call of `clip_grad_norm_` in the trial's step
        self._reads = 0
        self._listening = contextlib.ExitStack()
        super().__init__(model, scaler, optimizer, others)

    def close(self) -> None:
        self._stage = "over"
        self._listening.close()
        super().close()

    def read(self, losses: Sequence[Tensor], group: ProcessGroup | None) -> Reading:
        reading = super().read(losses, group)
        has_passed, self._verdicts = set(self._verdicts) == {True}, []
        self._reads += 1
        if self._stage == "new" and self._writes is not None:
            self._begin_trial()
        elif self._stage == "trial" and reading.is_healthy:  # a step that overflows proves nothing
            if has_passed and self._writes is not None and reading.is_quick:
                self._stage, self._harmless_writes = "sharing", self._writes
                self.detach()
            else:
                self._stop_listening()
        elif self._stage == "sharing" and self._writes != self._harmless_writes:
            self._stop_listening()
        return reading

    def on_clip(self, clipped: list[Tensor], values: Tensor | None) -> None:
        """These gradients are about to be clipped. `values` are their norms, where those are known."""
        gradients = self._gradients()
        indices = _indices_of(clipped, gradients)
        if None in indices or self._snapshot.optimizers_have_changed() or not self._reads % _STEPS_BETWEEN_LOOKS:
            gradients = self._latest_gradients()
            indices = _indices_of(clipped, gradients)
        if indices.count(None) == len(indices):
            return  # they are another model's
        marks = Marks.of(gradients)
        writes = None if self._before is NO_NORMS else marks.writes_to_each_since(self._marks)
        is_whole = None not in indices and len(set(indices)) == len(indices) == len(marks.versions)
        norms = None
        if values is not None and is_whole:
            self._prepare_readers_if_needed(gradients)
            order = np.array(indices, np.int64)
            norms = self._unscaled_by_now(Norms(order, self._sizes[order], values.float()))

        if self._stage == "trial":
            is_unedited = writes == 0 or (writes == 1 and self.skips_overflows)  # `unscale_` may count as a write
            self._verdicts.append(is_unedited and norms is not None and self._agrees(norms, clipped[0].dtype))
            self._marks = marks if self._verdicts[-1] else self._marks
        elif not writes or writes != self._harmless_writes:  # or else they have been clipped already
            self.hooks.has_run, self._marks = True, marks
            self._before = norms or self._unscaled_by_now(self._measure(gradients))
            if norms is None:
                self._stop_listening()

    def _agrees(self, norms: Norms, dtype: torch.dtype) -> bool:
        tolerance = max(_AGREEMENT, torch.finfo(dtype).eps)
        return torch.allclose(norm_of(norms.values), norm_of(self._before.values), rtol=tolerance, atol=0)

    def _hook(self) -> None:
        if self._stage != "sharing":
            super()._hook()

    def _begin_trial(self) -> None:
        self._stage, reference = "trial", weakref.ref(self)
        weakref.finalize(self, self._listening.close)  # a monitor that is dropped must not linger
        _listeners.probes.append(reference)
        self._listening.callback(_listeners.probes.remove, reference)
        replacements = [(*place, telling(original_of(*place), _listeners.tell)) for place in TOTAL_NORM]
        self._listening.enter_context(replaced(replacements))

    def _stop_listening(self) -> None:
        was_sharing, self._stage, self._harmless_writes = self._stage == "sharing", "over", 0
        self._listening.close()
        if was_sharing:
            self._hook()


def _indices_of(tensors: list[Tensor], gradients: Gradients) -> list[int | None]:
    indices = dict(zip(map(id, gradients), range(len(gradients)), strict=True))
    return list(map(indices.get, map(id, tensors)))
