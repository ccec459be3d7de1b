"""The true peak of a block of code."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from toolkit._backends.torch.profiler import cpu_allocations, is_profiling
from toolkit._base.text import format_bytes

if TYPE_CHECKING:
    import torch


class MeasuredMemory:
    """What `measure_memory` found, once its block has ended.

    >>> import torch
    >>> with measure_memory("cpu") as measured:
    ...     _ = torch.empty(2**20, dtype=torch.uint8)
    >>> print(measured)
    peak of 1.0 MiB on cpu
    """

    def __init__(self, device: str) -> None:
        self.device = device
        self.reserved: int | None = None
        """On a GPU, the most that torch's allocator held, slack included."""
        self._peak: int | None = None

    @property
    def peak(self) -> int:
        """The most bytes that tensors took at once."""
        if self._peak is None:
            raise RuntimeError("the peak is not known until the block ends; read it after the `with` statement")
        return self._peak

    def to_dict(self) -> dict[str, str | int | None]:
        return {"device": self.device, "peak": self.peak, "reserved": self.reserved}

    def __repr__(self) -> str:
        if self._peak is None:
            return f"measuring on {self.device}"
        reserved = "" if self.reserved is None else f" ({format_bytes(self.reserved)} reserved)"
        return f"peak of {format_bytes(self._peak)}{reserved} on {self.device}"

    def record(self, peak: int, reserved: int | None = None) -> None:
        """Raise the figures to these. It is for `measure_memory` to call."""
        self._peak = max(peak, self._peak or 0)
        if reserved is not None:
            self.reserved = max(reserved, self.reserved or 0)


@contextlib.contextmanager
def measure_memory(device: str | int | torch.device | None = None) -> Iterator[MeasuredMemory]:
    """Measure the peak memory of tensors in a block.

    >>> import torch
    >>> with measure_memory("cpu") as measured:
    ...     total = (torch.ones(1000) + torch.ones(1000)).sum()
    >>> measured.peak
    12000

    On a GPU, tensors from before the block count too, and torch's own peak statistics are reset. On a CPU, only what
    this thread allocates in the block counts, so build the model inside it; torch's profiler is on meanwhile.

    Args:
        device: "cpu" or a CUDA device; by default the current GPU, or the CPU if there is none.

    Returns:
        A context manager. Its value has `.peak` once the block has ended, even by an error.

    Raises:
        ValueError: The device is of another kind, or is not on this machine.
        RuntimeError: On a CPU, torch's profiler is in use already.
    """
    resolved = _resolved(device)
    measured = MeasuredMemory(str(resolved))
    with _on_cpu(measured) if resolved.type == "cpu" else _on_cuda(measured):
        yield measured


def _resolved(device: str | int | torch.device | None) -> torch.device:
    import torch

    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    name = f"cuda:{device}" if isinstance(device, int) else str(device)
    if name.partition(":")[0] == "cpu":
        return torch.device("cpu")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name == "cuda" and gpus:
        name = gpus[torch.cuda.current_device()]
    if name not in gpus:
        raise ValueError(f"device is {name!r}; on this machine memory can be measured on {', '.join(['cpu', *gpus])}")
    return torch.device(name)


@contextlib.contextmanager
def _on_cpu(measured: MeasuredMemory) -> Iterator[None]:
    from torch.autograd.profiler import profile

    if is_profiling():
        raise RuntimeError("torch's profiler is in use, perhaps by another measure_memory; end that block first")
    profiler = profile(profile_memory=True)
    try:
        with profiler:
            yield
    finally:
        sizes: dict[int, int] = {}
        held = peak = 0
        for _, address, size in sorted(cpu_allocations(profiler)):
            # The profiler also reports the freeing of what an earlier block allocated, which was never counted here.
            held -= sizes.pop(address, 0)
            if size > 0:
                sizes[address] = size
                held += size
                peak = max(peak, held)
        measured.record(peak)


_open_on_cuda: list[MeasuredMemory] = []


@contextlib.contextmanager
def _on_cuda(measured: MeasuredMemory) -> Iterator[None]:
    import torch

    device = measured.device

    def read_peaks() -> tuple[int, int]:
        return torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)

    torch.cuda.init()
    # A device has one peak counter, so blocks that are still open are given its value before it is reset.
    for other in _open_on_cuda:
        if other.device == device:
            other.record(*read_peaks())
    torch.cuda.reset_peak_memory_stats(device)
    _open_on_cuda.append(measured)
    try:
        yield
    finally:
        _open_on_cuda.remove(measured)
        measured.record(*read_peaks())
