"""Sharing one read of the gradients with the loop's own `clip_grad_norm_`.

A read costs more than all the rest of the monitor, and most loops make one anyway, to clip. So the probe watches the
first step with its hooks while it also listens to `clip_grad_norm_`. If the loop clips all the gradients together, and
edits them neither before nor after, the hooks are removed and the norms come from the clipping. At the first step that
goes otherwise, the hooks return for good.

The gradients' version counters tell these cases apart: clipping adds the same number to each, and `unscale_` none.
"""

from __future__ import annotations

import contextlib
import operator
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
from toolkit._backends.torch.compiler import count_compilations
from toolkit._tracing.isolation.switches import original_of, replaced
from toolkit.params._health.norms import NO_NORMS, Norms, norm_of
from toolkit.params._health.probes import Marks, Probe
from toolkit.params._health.reading import Reading

_STEPS_BETWEEN_LOOKS = 16  # at the model's modules, while the clipping shows no new parameter
_LONGEST_TRIAL = 32  # steps
_AGREEMENT = 1e-4  # between torch's norm and ours. A CPU adds up a very large tensor less precisely than that.

_listeners: list[weakref.ref[SharingProbe]] = []


class SharingProbe(Probe):
    def __init__(
        self, model: Module, scaler: GradScaler | None, optimizer: Optimizer | None, others: Sequence[Optimizer]
    ) -> None:
        self._stage: Literal["trial", "sharing", "over"] = "trial"
        self._verdicts: list[bool] = []  # on each call of `clip_grad_norm_` in the trial's step
        self._reads = 0
        self._checked: Marks | None = None  # the gradients at the last check, unless the read is shared
        self._compilations = 0  # in the process, as the last backward pass ended
        self._thread = threading.current_thread()
        self._order: list[int] = []  # the entries in the order of the clipping, if that takes all that have a gradient
        self._blank = NO_NORMS  # with the indices and sizes of those
        self._listening = contextlib.ExitStack()
        super().__init__(model, scaler, optimizer, others)
        if not self.is_sharded:
            self._listen()

    @property
    def _is_listening(self) -> bool:
        return any(reference() is self for reference in _listeners)

    def close(self) -> None:
        self._stage = "over"
        self._listening.close()
        super().close()

    def read(self, losses: Sequence[Tensor], group: ProcessGroup | None) -> Reading:
        reading = super().read(losses, group)
        has_passed, self._verdicts = set(self._verdicts) == {True}, []
        self._reads += 1
        self._checked = Marks.of(self._gradients()) if self._is_listening and self._stage != "sharing" else None
        # A step proves nothing if it overflows, or if the sample of its gradients is zero, as in LoRA's first.
        is_conclusive = reading.is_healthy and (reading.is_quick or self._reads > _LONGEST_TRIAL)
        if self._stage == "sharing" and self._writes != self._harmless_writes:
            self._stop_sharing()
        elif self._stage == "trial" and is_conclusive:
            if has_passed and self._writes is not None and reading.is_quick:
                self._stage, self._harmless_writes = "sharing", self._writes
                self.detach()
            elif self._compilations != count_compilations():
                self._stage = "over"  # the clipping may be compiled, and would be again if we stopped listening
            else:
                self._stop_sharing()
        return reading

    def on_clip(self, clipped: list[Tensor], values: Tensor | None) -> None:
        """These gradients are about to be clipped. `values` are their norms, where those are known."""
        order, marks = self._order, self._marks_if_ours(clipped)
        if marks is None or marks == self._checked:  # clipping that follows a check says nothing of the next step
            return
        norms = None
        if values is not None and self._order:
            norms = self._unscaled_by_now(self._blank._replace(values=values.float()))
        is_unread = self._before is NO_NORMS  # also when the loop assigns the gradients itself, so that no hook runs
        writes = None if is_unread else marks.writes_to_each_since(self._marks)

        if self._stage == "trial":
            self._verdicts.append(norms is not None and (is_unread or (writes == 0 and self._agrees(norms, clipped))))
        is_clipped_already = bool(writes) and writes == self._harmless_writes
        if is_unread or (self._stage == "sharing" and not is_clipped_already):
            was_edited = self._order == order and not _differ_alike(marks.versions, self._marks.versions)
            self.hooks.has_run, self._marks = True, marks
            self._before = norms or self._unscaled_by_now(self._measure(self._gradients()))
            if self._stage == "sharing" and (norms is None or was_edited):
                self._stop_sharing()

    def _marks_if_ours(self, clipped: list[Tensor]) -> Marks | None:
        """Those of all our gradients, or None if another model's are being clipped."""
        marks = Marks.of(self._gradients())
        if self._is_as_before(clipped, marks):
            return marks
        # Our model may have new parameters. But a thread that trains another one must not look, while ours is in use.
        if threading.current_thread() is self._thread or _overlap(clipped, marks):
            marks = Marks.of(self._latest_gradients())
        if not _overlap(clipped, marks):
            return None
        self._learn_order(clipped, marks)
        return marks

    def _is_as_before(self, clipped: list[Tensor], marks: Marks) -> bool:
        """Whether these are all the gradients, in the known order. Then a new parameter is unlikely."""
        is_due = not self._reads % _STEPS_BETWEEN_LOOKS or self._snapshot.optimizers_have_changed()
        is_whole = len(self._order) == len(marks.versions) > 0
        return is_whole and not is_due and [marks.ids[index] for index in self._order] == list(map(id, clipped))

    def _learn_order(self, clipped: list[Tensor], marks: Marks) -> None:
        indices = {key: index for index, key in enumerate(marks.ids)}
        order = [indices[id(tensor)] for tensor in clipped if id(tensor) in indices]
        self._order = order if len(set(order)) == len(clipped) == len(marks.versions) else []
        self._prepare_readers_if_needed(self._gradients())
        self._blank = NO_NORMS._replace(indices=np.array(order, np.int64), sizes=self._sizes[order])

    def _agrees(self, norms: Norms, gradients: list[Tensor]) -> bool:
        tolerance = max(_AGREEMENT, torch.finfo(gradients[0].dtype).eps)
        return torch.allclose(norm_of(norms.values), norm_of(self._before.values), rtol=tolerance, atol=0)

    def _on_backward_end(self) -> None:
        self._compilations = count_compilations()
        self._verdicts = [verdict for verdict in self._verdicts if not verdict]  # only later clipping can be shared
        super()._on_backward_end()

    def _hook(self) -> None:
        self._order = []
        if self._stage != "sharing":
            super()._hook()

    def _listen(self) -> None:
        weakref.finalize(self, self._listening.close)  # a monitor that is dropped must not linger
        reference = weakref.ref(self)
        _listeners.append(reference)
        self._listening.callback(_listeners.remove, reference)
        replacements = [(*place, telling(original_of(*place), _tell_listeners)) for place in TOTAL_NORM]
        self._listening.enter_context(replaced(replacements, applies=lambda: True))

    def _stop_sharing(self) -> None:
        was_sharing, self._stage, self._harmless_writes = self._stage == "sharing", "over", 0
        if self.hooks.passes or self.reads_late:  # or else the clipping is all that tells when to read
            self._listening.close()
        if was_sharing:
            self._hook()


def _tell_listeners(tensors: list[Tensor], norms: Tensor | None) -> None:
    """Only the latest replacement runs, so it serves all the monitors."""
    for reference in _listeners.copy():
        if (probe := reference()) is not None:
            probe.on_clip(tensors, norms)


def _overlap(tensors: list[Tensor], marks: Marks) -> bool:
    return not set(marks.ids).isdisjoint(map(id, tensors))


def _differ_alike(versions: list[int], earlier: list[int]) -> bool:
    """More or fewer batches change all versions alike. An edit of some gradients does not."""
    return versions == earlier or len(set(map(operator.sub, versions, earlier))) == 1
