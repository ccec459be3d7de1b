"""The share of a step in which the device has nothing to do, because the next batch has not come.

A wait begins when a backward pass, an optimizer step or the whole step ends, and lasts until a batch is recorded or the
next matmul runs, in whichever model. Both ends are events on the device, so a host that loads while the device is still
busy does not count.

Matmuls are seen only in the steps that are counted. If those show that each wait ends in a call of the watched model,
as is usual, the other steps are timed too.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterable
from typing import Literal

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from toolkit._backends.torch.autograd import after_backward, running_node
from toolkit.flops._window import Event, event_now

_State = Literal["waiting", "working", "off"]

_MOST_WAITING = 1 / 3
_SHORTEST_WAIT = 0.02  # seconds. A trainer's own bookkeeping takes a few milliseconds.
_FEWEST_STEPS, _MOST_STEPS = 8, 400  # over which a run is judged
_FREE_STALLS = 3  # the longest waits, as for a save or the start of the workers


class Waiting:
    def __init__(self, window: int) -> None:
        self.device: torch.device | None = None
        self.state: _State = "off"
        self.share: float | None = None
        self._window: deque[tuple[float, float]] = deque(maxlen=window)  # seconds of waiting, and of working
        self._history: deque[tuple[float, float]] = deque(maxlen=_MOST_STEPS)
        self._marks: list[tuple[Event, _State]] = []
        self._unfinished: deque[list[tuple[Event, _State]]] = deque()
        self._needs_matmuls = False
        self._passes = 0
        self._accumulates = True  # a step's only backward pass is followed by the optimizer, and not by a wait

    def watch_optimizers(self, undo: contextlib.ExitStack) -> None:
        undo.enter_context(register_optimizer_step_post_hook(self._begin_wait))

    def wait_after_backward(self, parameter: torch.Tensor) -> None:
        self._passes += 1
        if self._accumulates and self.state != "off" and running_node() is not None:
            after_backward(self._begin_wait)

    def begin_step(self, *, sees_matmuls: bool) -> None:
        self._accumulates, self._passes = self._passes != 1, 0
        self._needs_matmuls &= not sees_matmuls
        if not self._needs_matmuls:
            self.enter("waiting")

    def end_wait(self, *, by_matmul: bool) -> None:
        if self.state == "waiting":
            self._needs_matmuls |= by_matmul
            self.enter("working")

    def enter(self, state: _State) -> None:
        if state != self.state:
            self.state = state
            self._marks.append((event_now(self.device), state))

    def _begin_wait(self, *_: object) -> None:
        """If a wait had begun already, that was too early: the time since has gone into work without matmuls."""
        if self.state != "off" and not torch.compiler.is_compiling():
            if self.state == "waiting":
                self._marks[-1], self.state = (self._marks[-1][0], "working"), "working"
            self.enter("waiting")

    def end_step(self, *, has_compiled: bool) -> None:
        self._begin_wait()
        self.enter("off")
        marks, self._marks = self._marks, []
        # Compiling would pass for a wait. The events are of two types if the accelerator was first used in the step.
        if marks and not has_compiled and type(marks[0][0]) is type(marks[-1][0]):
            self._unfinished.append(marks)
        while self._unfinished and self._unfinished[0][-1][0].query():
            seconds = {"waiting": 0.0, "working": 0.0, "off": 0.0}
            for (start, state), (end, _) in itertools.pairwise(self._unfinished.popleft()):
                seconds[state] += start.elapsed_time(end) / 1000
            self._add_step(seconds["waiting"], seconds["working"])

    def restart(self) -> None:
        self._marks = [(event_now(self.device), "waiting")] if self.state != "off" else []
        self.state = "waiting" if self._marks else "off"

    def starved_share(self) -> float | None:
        """The share of a longer time than the window, if the run waits too much: steadily, or in stalls that recur."""
        if self.share is None or self.share <= _MOST_WAITING or len(self._history) < _FEWEST_STEPS:
            return None
        waits, work = zip(*self._history, strict=True)
        usual = sum(sorted(waits)[:-_FREE_STALLS])
        is_starved = usual > max(_MOST_WAITING * (usual + sum(work)), _SHORTEST_WAIT * len(waits))
        return _share_of(self._history) if is_starved else None

    def _add_step(self, waiting: float, working: float) -> None:
        self._history.append((waiting, working))
        self._window.append((waiting, working))
        self.share = _share_of(self._window)


def _share_of(steps: Iterable[tuple[float, float]]) -> float | None:
    waiting, working = map(sum, zip(*steps, strict=True))
    return waiting / (waiting + working) if waiting + working else None
