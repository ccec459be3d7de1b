"""The share of a step in which the device has nothing to do, because the next batch has not come.

A wait begins when a backward pass, an optimizer step or the whole step ends, and lasts until the next matmul, whichever
model runs it. Both ends are events on the device, so a host that loads while the device is still busy does not count.
"""

import itertools
from collections import deque
from typing import Literal

import torch

from toolkit.flops._window import Event, event_now

_State = Literal["waiting", "working", "off"]


class Waiting:
    def __init__(self, window: int) -> None:
        self.device: torch.device | None = None
        self.state: _State = "off"
        self.steps: deque[tuple[float, float]] = deque(maxlen=window)  # seconds: waited, and in all
        self._marks: list[tuple[Event, _State]] = []
        self._unfinished: deque[list[tuple[Event, _State]]] = deque()

    def enter(self, state: _State) -> None:
        if state != self.state:
            self.state = state
            self._marks.append((event_now(self.device), state))

    def begin_wait(self, *_: object) -> None:
        """If a wait had begun already, that was too early: the time since has gone into work without matmuls."""
        if self.state != "off" and not torch.compiler.is_compiling():
            if self.state == "waiting":
                self._marks[-1], self.state = (self._marks[-1][0], "working"), "working"
            self.enter("waiting")

    def end_step(self) -> None:
        self.begin_wait()
        self.enter("off")
        marks, self._marks = self._marks, []
        if len({type(event) for event, _ in marks}) == 1:
            self._unfinished.append(marks)
        while self._unfinished and self._unfinished[0][-1][0].query():
            pairs = itertools.pairwise(self._unfinished.popleft())
            spans = [(state, start.elapsed_time(end) / 1000) for (start, state), (end, _) in pairs if state != "off"]
            self.steps.append(
                (sum(span for state, span in spans if state == "waiting"), sum(span for _, span in spans))
            )

    def restart(self) -> None:
        self._marks = [(event_now(self.device), "waiting")] if self.state != "off" else []
        self.state = "waiting" if self._marks else "off"

    def share(self) -> float | None:
        seconds = sum(whole for _, whole in self.steps)
        return sum(waited for waited, _ in self.steps) / seconds if seconds else None
