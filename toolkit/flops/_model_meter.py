"""The meter that `ThroughputMeter.for_model` returns. This file imports torch."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from torch.nn import Module

from toolkit._base.arguments import check_integer
from toolkit._base.imports import is_dtensor, transformers_in
from toolkit.errors import UnknownDeviceError
from toolkit.flops._meter import ThroughputMeter
from toolkit.flops._watching.peak import peak_of
from toolkit.flops._watching.watcher import Watcher
from toolkit.flops._window import Work

_COUNT_BY_HAND = "ThroughputMeter(flops) takes a count of your own, such as that of estimate_flops"
_UNKNOWN = Work(None, None, None)


class ModelMeter(ThroughputMeter):
    """Takes each step's work from a `Watcher`, and the peak from the first work that it sees."""

    def __init__(self, model: Module, *, peak: float | None, window: int, shared_by: int | None) -> None:
        super().__init__(1, peak=1 if peak is None else peak, window=window)
        self._seeks_peak = peak is None
        if self._seeks_peak:
            self._peak = None
        shared_by = _tensor_parallel_size(model) if shared_by is None else check_integer("shared_by", shared_by)
        self._watcher = Watcher(model, shared_by=shared_by, window=window)
        self._closing = weakref.finalize(self, self._watcher.close)  # a meter that is dropped unclosed must not linger

    def record(self, batch: object) -> None:
        self._watcher.record(batch)

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        with super().pause(), self._watcher.paused():
            yield

    def discard(self) -> None:
        super().discard()
        self._watcher.discard()

    def close(self) -> None:
        self._closing()

    def _credit(self, tokens: float | None) -> None:
        if tokens is not None:
            raise TypeError(f"tokens is {tokens!r}, but this meter counts them itself; call step() without them")
        if not self._closing.alive:
            raise ValueError("the meter is closed; make another with ThroughputMeter.for_model")
        watcher = self._watcher
        with super().pause():  # tracing, and measuring a CPU, are no training time
            try:
                self._window.step(watcher.end_step())
                watcher.begin_step()
            except Exception as error:  # no fault in counting may end the run
                watcher.problem = f"counting failed ({type(error).__name__}: {error})"
                watcher.discard()
                self._window.step(_UNKNOWN)
            if watcher.usual_flops:
                self._window.device = next(iter(watcher.usual_flops)).device
                if self._seeks_peak:
                    self._look_up_peak()
        if watcher.problem is not None:
            message = f"FLOP/s, MFU and HFU are left out: {watcher.problem}. {_COUNT_BY_HAND}"
            self._warn_once("flops", message, stacklevel=4)

    def _look_up_peak(self) -> None:
        self._seeks_peak = False
        try:
            with self._watcher.paused():  # a CPU is measured with matmuls
                self._peak = peak_of(self._watcher.usual_flops)
        except UnknownDeviceError as error:
            self._warn_once("peak", f"there will be no mfu or hfu: {error}", stacklevel=5)


def _tensor_parallel_size(model: Module) -> int:
    """Over how many ranks `model` says that its layers are split. Libraries name that dimension of the mesh."""
    sizes = [getattr(inner, "tp_size", None) or 1 for inner in transformers_in(model)]
    parameters: list[Any] = list(model.parameters())
    for mesh in {parameter.device_mesh for parameter in parameters if is_dtensor(parameter)}:
        for name, size in zip(mesh.mesh_dim_names or (), mesh.shape, strict=False):
            if name in ("tp", "tensor_parallel"):
                sizes.append(size)
    return int(max(sizes, default=1))
