"""Timing contenders side by side, so that a busy machine slows them alike."""

import contextlib
import ctypes
import gc
import random
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from toolkit._base.text import Table, format_bytes

Call = Callable[[], object]


def seconds_of(function: Callable[..., object], *args: object) -> float:
    """By the wall clock. The processor's clock adds up torch's threads, which spin while Python runs."""
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def median_times(calls: list[Call], repeat: int) -> list[float]:
    """The median seconds that each call took, over `repeat` rounds after one to warm up.

    Each round has another order, since a call leaves the caches and the heap better or worse for the next.
    """
    gc.collect()
    order, times = random.Random(0), [[] for _ in calls]
    for _ in range(repeat + 1):
        for index in order.sample(range(len(calls)), len(calls)):
            times[index].append(seconds_of(calls[index]))
    return [statistics.median(each[1:]) for each in times]


def peak_memory(call: Call) -> int | None:
    """How far this process's resident memory rises during the call, in bytes. Linux only."""

    def status(key: str) -> int:
        return 1024 * int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    gc.collect()
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)  # or the call reuses freed pages unseen
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    except OSError:
        return None
    before = status("VmRSS")
    call()
    return max(0, status("VmHWM") - before)


def format_seconds(seconds: float) -> str:
    value, unit = (
        (seconds, "s") if seconds >= 1 else (seconds * 1e3, "ms") if seconds >= 1e-3 else (seconds * 1e6, "µs")
    )
    return f"{value:.3g} {unit}"


def race(title: str, contenders: Mapping[str, Call], *, repeat: int = 9, goal: float | None = None) -> None:
    """Print each contender's time and peak memory. Ours comes first; `goal` is its speed-up over the second."""
    times = median_times(list(contenders.values()), repeat)
    rows = []
    for (name, call), seconds in zip(contenders.items(), times, strict=True):
        memory = peak_memory(call)
        rows.append([name, format_seconds(seconds), f"{seconds / times[0]:.2f}×", format_bytes(memory or 0)])
    verdict = [] if goal is None else [f"goal {goal:.3g}×: {'met' if times[1] / times[0] >= goal else 'NOT MET'}"]
    print(Table(["", "time", "against ours", "peak memory"], rows, "<>>>", [title], verdict).text(), end="\n\n")


def growth(title: str, prepare: Callable[[int], Call], size: int, *, repeat: int = 9) -> None:
    """Print how the time of `prepare(n)()` grows from `size` to ten times that."""
    small, large = median_times([prepare(size), prepare(10 * size)], repeat)
    print(f"{title}: {size:,} → {10 * size:,} takes {large / small:.1f}× as long", end=" ")
    print(f"({format_seconds(small)} → {format_seconds(large)})", end="\n\n")
