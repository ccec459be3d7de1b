"""Rates over the last few steps, timed where the work happens.

A GPU runs behind the host, so the host's clock would time only the queueing of work, and waiting for the GPU would
slow the run. Instead, each start and stop records an event on the device, and a step counts once its events are past.
"""

from __future__ import annotations

import contextlib
import sys
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self

from toolkit._base.results import Result
from toolkit._base.text import format_bytes

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Throughput(Result):
    """One device's rates over the last few steps. Each is None until it is known.

    >>> print(Throughput(3200.0, 1.47e14, 0.472, 0.627))
    3,200 tokens/s, 147 TFLOP/s, MFU 47.2%, HFU 62.7%
    """

    tokens_per_second: float | None = None
    flops_per_second: float | None = None
    """Model FLOPs: recomputation is left out."""
    mfu: float | None = None
    hfu: float | None = None
    """As `mfu`, with all that ran counted: recomputation, passes without gradients, other models."""
    real_tokens_per_second: float | None = None
    """Tokens that are not padding."""
    trained_tokens_per_second: float | None = None
    """Tokens that have a label."""
    waiting: float | None = None
    """The share of the step in which the model waits for data."""
    peak_memory: int | None = None
    """On a GPU, the most bytes that torch has allocated since its own counter was last reset."""
    _unit: str = field(default="tokens", repr=False, compare=False)

    def to_log(self) -> dict[str, float]:
        """The figures that are known, by name, for a logger."""
        return {name: value for name, value in vars(self).items() if value is not None and name != "_unit"}

    def __str__(self) -> str:
        figures = []
        if self.tokens_per_second is not None:
            figures.append(
                f"{self.tokens_per_second:{',.0f' if self.tokens_per_second >= 10 else '.2g'}} {self._unit}/s"
            )
        if self.real_tokens_per_second is not None:
            figures.append(f"{self.real_tokens_per_second:,.0f} real")
        if self.trained_tokens_per_second is not None:
            figures.append(f"{self.trained_tokens_per_second:,.0f} trained")
        if self.flops_per_second is not None:
            unit, prefix = (1e12, "T") if self.flops_per_second >= 1e12 else (1e9, "G")
            figures.append(f"{self.flops_per_second / unit:.4g} {prefix}FLOP/s")
        if self.mfu is not None:
            figures.append(f"MFU {self.mfu:.1%}")
        if self.hfu is not None:
            figures.append(f"HFU {self.hfu:.1%}")
        if self.waiting is not None:
            figures.append(f"waits {self.waiting:.0%}")
        if self.peak_memory is not None:
            figures.append(f"peak {format_bytes(self.peak_memory)}")
        return ", ".join(figures) or "warming up"


class Event(Protocol):
    """A CUDA event."""

    def query(self) -> bool: ...
    def elapsed_time(self, end: Self) -> float: ...


class _HostEvent:
    """An event for work that is done by the time the call returns."""

    def __init__(self) -> None:
        self.moment = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: _HostEvent) -> float:
        return 1000 * (end.moment - self.moment)


def event_now(device: torch.device | None = None) -> Event:
    """An event that happens when a device, by default the current one, has done all that is queued. It never waits."""
    torch = sys.modules.get("torch")
    if torch is None or (device is not None and device.type == "cpu"):
        return _HostEvent()
    for name in ("cuda", "xpu"):
        backend = getattr(torch, name)
        if backend.is_initialized() if device is None else device.type == name:
            event = backend.Event(enable_timing=True)
            if device is None:
                event.record()
            else:
                event.record(backend.current_stream(device))
            return event  # type: ignore[no-any-return]
    if sys.platform == "darwin" and torch.backends.mps.is_available():
        torch.mps.synchronize()
    return _HostEvent()


class _Span(NamedTuple):
    start: Event
    end: Event


class Work(NamedTuple):
    """What one device did in a step. A figure is None if it could not be counted."""

    tokens: float | None
    model_flops: float | None
    hardware_flops: float | None
    real_tokens: float | None = None
    trained_tokens: float | None = None
    # The size of a step that was not counted and could not be forecast is under `without_cost`, and its FLOPs are 0.
    with_cost: float | None = 0
    without_cost: float | None = 0

    @property
    def revises(self) -> bool:
        return False

    def is_ready(self) -> bool:
        return True

    def result(self) -> Work:
        return self


class PendingWork(Protocol):
    """Work whose figures the device may not have delivered yet."""

    @property
    def revises(self) -> bool:
        """Whether this step's result has changed those of earlier steps."""

    def is_ready(self) -> bool: ...

    def result(self) -> Work:
        """First called in the order of the steps, and again if a later step revises it."""


class _Totals(NamedTuple):
    """Running totals up to a step."""

    seconds: float = 0.0
    amounts: tuple[float, ...] = (0.0,) * len(Work._fields)
    unknowns: tuple[int, ...] = (0,) * len(Work._fields)  # for each figure, the steps that lacked it

    def plus(self, work: Work, seconds: float) -> _Totals:
        amounts = tuple(total + (amount or 0) for total, amount in zip(self.amounts, work, strict=True))
        unknowns = tuple(steps + (amount is None) for steps, amount in zip(self.unknowns, work, strict=True))
        return _Totals(self.seconds + seconds, amounts, unknowns)


class Window:
    """A stopwatch that is started and stopped at will, and told after each step what that step did."""

    def __init__(self, size: int) -> None:
        self.device: torch.device | None = None  # the one that is timed; change it only while stopped
        self._started: Event | None = None
        self._spans: list[_Span] = []  # of the current step
        self._unfinished: deque[tuple[list[_Span], PendingWork]] = deque()  # the device may still be running these
        self._steps: deque[tuple[PendingWork, float]] = deque(maxlen=size)  # with their seconds
        # The window is the last less the first, so its size does not slow `read`.
        self._totals = deque([_Totals()], maxlen=size + 1)

    def start(self) -> None:
        self._started = event_now(self.device)

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        was_running = self._started is not None
        self._lap()
        self._started = None
        try:
            yield
        finally:
            if was_running:
                self.start()

    def discard(self) -> None:
        """Drop the time since the last step."""
        self._spans = []
        if self._started is not None:
            self.start()

    def step(self, work: PendingWork) -> None:
        """Credit this work to the time since the last step. With no such time, it is a warm-up and is left out."""
        self._lap()
        # If the accelerator was first used during the step, a span has a host event at one end and cannot be timed.
        if self._spans and all(type(start) is type(end) for start, end in self._spans):
            self._unfinished.append((self._spans, work))
        self._spans = []
        self._settle()

    def read(self) -> Work | None:
        """The work in a second, or None until a step has been timed."""
        self._settle()
        first, last = self._totals[0], self._totals[-1]
        seconds = last.seconds - first.seconds
        if seconds <= 0:
            return None
        figures = zip(first.amounts, last.amounts, first.unknowns, last.unknowns, strict=True)
        rates = Work(*[(new - old) / seconds if missed == missing else None for old, new, missed, missing in figures])
        if not rates.without_cost or rates.model_flops is None or rates.hardware_flops is None:
            return rates
        if not rates.with_cost:
            return rates._replace(model_flops=None, hardware_flops=None)
        scale = 1 + rates.without_cost / rates.with_cost  # until they are known, a token costs what the others did
        return rates._replace(model_flops=scale * rates.model_flops, hardware_flops=scale * rates.hardware_flops)

    def _lap(self) -> None:
        if self._started is not None:
            now = event_now(self.device)
            self._spans.append(_Span(self._started, now))
            self._started = now

    def _settle(self) -> None:
        """Total the steps that the device has finished."""
        while self._unfinished:
            spans, pending = self._unfinished[0]
            if not (spans[-1].end.query() and pending.is_ready()):
                return
            self._unfinished.popleft()
            seconds = sum(start.elapsed_time(end) for start, end in spans) / 1000
            self._totals.append(self._totals[-1].plus(pending.result(), seconds))
            self._steps.append((pending, seconds))
            if pending.revises:
                self._totals.clear()
                self._totals.append(_Totals())
                for step, seconds in self._steps:
                    self._totals.append(self._totals[-1].plus(step.result(), seconds))
