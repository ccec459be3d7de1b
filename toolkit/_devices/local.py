"""The device that this process runs on: its name, and for a CPU its measured rate."""

from __future__ import annotations

import functools
import os
import time
from typing import TYPE_CHECKING

from toolkit.errors import UnknownDeviceError

if TYPE_CHECKING:
    import torch

_SECONDS_FOR_EACH_SIZE = 0.1  # of the matmuls that measure a CPU


def device_name(device: str | int | torch.device | None) -> str:
    """The driver's name for a torch device, by default the current one. Any other text is a name already."""
    if device is None:
        device = _current_device_type()
    text = f"cuda:{device}" if isinstance(device, int) else str(device).strip()
    device_type, _, index = text.lower().partition(":")
    if device_type == "cpu":
        return "cpu"
    if device_type == "xla":
        raise UnknownDeviceError(
            f"cannot tell which chip is behind {text!r}; name it, such as 'TPU v5e', or pass peak= in FLOP/s"
        )
    if device_type not in ("cuda", "xpu"):
        return text
    import torch

    backend = getattr(torch, device_type)
    is_valid_index = not index or (index.isdigit() and int(index) < backend.device_count())
    if not (backend.is_available() and is_valid_index):
        raise UnknownDeviceError(f"this machine has no device {text!r}; name a device, or pass peak= in FLOP/s")
    return str(backend.get_device_name(int(index) if index else None))


def _current_device_type() -> str:
    import torch

    return next((name for name in ("cuda", "xpu", "mps") if getattr(torch, name).is_available()), "cpu")


@functools.cache
def measured_cpu_rate(dtype: str) -> float:
    """The best rate of square matmuls, which other programs on the machine do not lower."""
    import torch

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(torch.get_num_threads(), cores)
    best = 0.0
    with torch.autocast("cpu", enabled=False):
        for size in (256, 512, 1024, 2048):
            matrix = torch.full((size, size), 1 / size, dtype=getattr(torch, dtype), device="cpu")
            durations: list[float] = []
            started = time.process_time()
            # Time on the cores leaves out the time for which other programs had them.
            while (busy := (time.process_time() - started) / threads) < _SECONDS_FOR_EACH_SIZE:
                start = time.perf_counter()
                torch.mm(matrix, matrix.T)
                durations.append(time.perf_counter() - start)
            best = max(best, 2 * size**3 / min(*durations, busy / len(durations)))
            if len(durations) < 3:  # the next size would take eight times as long
                break
    return best
