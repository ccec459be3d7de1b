"""Throughput and utilisation in a training loop of one's own."""

from __future__ import annotations

import contextlib
import sys
import warnings
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

from toolkit._base.arguments import check_integer, check_number
from toolkit._base.imports import is_module
from toolkit._devices import device_name
from toolkit.errors import TrainingWarning, UnknownDeviceError
from toolkit.flops._count import FlopCount
from toolkit.flops._peaks import peak_flops
from toolkit.flops._window import Throughput, Window, Work

if TYPE_CHECKING:
    import torch
    from torch.nn import Module

    from toolkit.flops._watching.watcher import Watcher

_IMPOSSIBLE_MFU = (
    "MFU is {mfu:.0%}, which no device can reach. The likely causes: the peak ({peak:.3g} FLOP/s) is that of another "
    "device or precision, or is not in FLOP/s; the tokens or FLOPs are those of all devices and not of this one; or "
    "work was done while the meter was paused. Pass the right peak="
)
_STARVED = (
    "the model waits for data in {share:.0%} of its time. Give the DataLoader more workers, prepare the data "
    "beforehand, or look for slow code between one step and the next batch"
)
_CALLS_WITHOUT_A_STEP = 20
_COUNT_BY_HAND = "ThroughputMeter(flops) takes a count of your own, such as that of estimate_flops"


class ThroughputMeter:
    """Tokens/s, FLOP/s, MFU and HFU of this rank's device, over the last `window` steps.

    >>> meter = ThroughputMeter(6 * 7e9, peak=312e12)
    >>> print(meter.step(4096))  # the first step only starts the clock
    warming up
    >>> with meter.pause():
    ...     pass  # evaluate, save

    `ThroughputMeter.for_model(model)` finds the tokens and FLOPs for itself. Neither meter waits for a CUDA device:
    each queues events, and reports on the steps that have finished.

    Args:
        flops: A `FlopCount`, or forward and backward FLOPs per token, in which case HFU equals MFU.
        peak: The device's FLOP/s. By default, that of torch's current device: in bfloat16, or float32 on a CPU.
        window: How many steps the figures cover.

    Raises:
        ValueError: `flops`, `peak` or `window` is not above zero.
    """

    def __init__(self, flops: FlopCount | float, *, peak: float | None = None, window: int = 20) -> None:
        if isinstance(flops, FlopCount):
            self._model_flops = flops.per_token
            self._hardware_flops = flops.total / flops.tokens
        else:
            self._model_flops = self._hardware_flops = check_number("flops", flops)
        self._window = Window(check_integer("window", window))
        self._peak = _current_peak() if peak is None else check_number("peak", peak)
        self._is_warm = False
        self._warned: set[str] = set()
        self._watcher: Watcher | None = None
        self._stop_watching: weakref.finalize[[], ThroughputMeter] | None = None
        self._seeks_peak = False

    @classmethod
    def for_model(
        cls, model: Module, *, peak: float | None = None, window: int = 20, shared_by: int | None = None
    ) -> ThroughputMeter:
        """A meter that counts what really runs while `model` trains, whatever the shapes and values of its batches.

        >>> import torch
        >>> model = torch.nn.Linear(100, 10)
        >>> with ThroughputMeter.for_model(model, peak=1e12) as meter:
        ...     for _ in range(3):
        ...         model(torch.ones(4, 100)).sum().backward()
        ...         rates = meter.step()
        >>> round(rates.flops_per_second / rates.tokens_per_second)
        4000

        It changes nothing about the run, and what it cannot count it leaves as None, with a `TrainingWarning`.

        Args:
            model: The module being trained, bare or wrapped. Make the meter before a compiled model's first call.
            peak: The FLOP/s of one device. By default it is looked up for the device and dtype that the work runs in.
            window: How many steps the figures cover.
            shared_by: How many ranks are given the same batch, as under tensor parallelism. Each has its share of
                the tokens. By default, the model's `tp_size`, or the size of the "tp" dimension of its weights' mesh.

        Returns:
            The meter, which is a context manager. Until it is closed, it has hooks on the model.

        Raises:
            TypeError: `model` is not a module.
            ValueError: `peak`, `window` or `shared_by` is not above zero.
        """
        if not is_module(model):
            raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
        shared_by = None if shared_by is None else check_integer("shared_by", shared_by)
        meter = cls(1, peak=1 if peak is None else peak, window=window)
        meter._watch(model, seeks_peak=peak is None, shared_by=shared_by, window=window)
        return meter

    def step(self, tokens: float | None = None) -> Throughput:
        """Call after each optimizer step.

        Args:
            tokens: Those that this rank put through the step. A meter that watches a model takes none.

        Returns:
            The rates over the window.

        Raises:
            TypeError: `tokens` is missing, or was given to a meter that watches a model.
            ValueError: `tokens` is negative, or the meter is closed.
        """
        if self._watcher is None:
            tokens = check_number("tokens", tokens, allow_zero=True)
            self._window.step(Work(tokens, tokens * self._model_flops, tokens * self._hardware_flops))
        elif tokens is not None:
            raise TypeError(f"tokens is {tokens!r}, but this meter counts them itself; call step() without them")
        else:
            self._end_watched_step(self._watcher)
        if not self._is_warm:
            self._is_warm = True
            self._window.start()
        rates = self.read()
        if rates.mfu is not None and rates.mfu > 1:
            self._warn_once("mfu", _IMPOSSIBLE_MFU.format(mfu=rates.mfu, peak=self._peak))
        if (
            self._watcher is not None
            and "waiting" not in self._warned
            and (share := self._watcher.waiting.starved_share())
        ):
            self._warn_once("waiting", _STARVED.format(share=share))
        return rates

    def read(self) -> Throughput:
        """The rates now. They are newer than those of the last `step` if the device has since caught up."""
        rates = self._window.read()
        if rates is None:
            return Throughput()
        tokens, model, hardware, real, trained, *_ = rates
        mfu, hfu = (None if flops is None or self._peak is None else flops / self._peak for flops in (model, hardware))
        waiting = None if self._watcher is None else self._watcher.waiting.share
        unit = "examples" if self._watcher is not None and real is None else "tokens"
        return Throughput(tokens, model, mfu, hfu, real, trained, waiting, _peak_memory(self._window.device), unit)

    def record(self, batch: object) -> None:
        """Count the tokens of `batch` for this step, in a loop that may never call the watched model itself.

        If the model, or a child of it, is called with `input_ids=`, those calls are counted instead.

        Args:
            batch: A tensor, a tuple whose first tensor is the input, or a dict such as a transformers model takes.

        Raises:
            TypeError: The meter watches no model.
        """
        if self._watcher is None:
            raise TypeError("only a meter from ThroughputMeter.for_model reads batches; pass the tokens to step()")
        self._watcher.record(batch)

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        """Leave the time and the work in this block out of the figures."""
        with self._window.stopped(), contextlib.nullcontext() if self._watcher is None else self._watcher.paused():
            yield

    def discard(self) -> None:
        """Leave out the time and the work since the last step: for a pause that is known only once it is over."""
        self._window.discard()
        if self._watcher is not None:
            self._watcher.discard()

    def close(self) -> None:
        """Stop watching the model, if there is one, and remove the hooks."""
        if self._stop_watching is not None and self._watcher is not None:
            calls = self._watcher.calls.seen.with_the_tokens().count
            self._stop_watching()
            if not self._is_warm and calls >= _CALLS_WITHOUT_A_STEP:
                advice = "Step the optimizer; in a loop of your own, call the meter's step() after it"
                self._warn_once("step", f"the meter saw {calls:,} batches and no step. {advice}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _watch(self, model: Module, *, seeks_peak: bool, shared_by: int | None, window: int) -> None:
        from toolkit.flops._watching.watcher import Watcher

        if seeks_peak:  # it is looked up for the first work that is seen
            self._seeks_peak, self._peak = True, None
        self._watcher = Watcher(model, shared_by=shared_by, window=window, untimed=self._window.stopped)
        self._stop_watching = weakref.finalize(self, self._watcher.close)  # a meter that is dropped must not linger

    def _end_watched_step(self, watcher: Watcher) -> None:
        if not (self._stop_watching and self._stop_watching.alive):
            raise ValueError("the meter is closed; make another with ThroughputMeter.for_model")
        try:
            self._window.step(watcher.end_step())
            watcher.begin_step()
        except Exception as error:  # no fault in counting may end the run
            watcher.problem = f"counting failed ({type(error).__name__}: {error})"
            watcher.discard()
            self._window.step(Work(None, None, None))
        account = next(iter(watcher.usual_flops), None)
        if account is not None and account.device != self._window.device:
            with self._window.stopped():  # measuring a CPU is no training time
                self._window.device = watcher.waiting.device = account.device
                if self._seeks_peak:
                    self._look_up_peak(watcher)
        if watcher.problem is not None:
            message = f"FLOP/s, MFU and HFU are left out: {watcher.problem}. {_COUNT_BY_HAND}"
            self._warn_once("flops", message, stacklevel=4)

    def _look_up_peak(self, watcher: Watcher) -> None:
        from toolkit.flops._watching.peak import peak_of

        self._seeks_peak = False
        try:
            with watcher.paused():  # a CPU is measured with matmuls
                self._peak = peak_of(watcher.usual_flops)
        except UnknownDeviceError as error:
            self._warn_once("peak", f"there will be no mfu or hfu: {error}", stacklevel=5)

    def _warn_once(self, topic: str, message: str, stacklevel: int = 3) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, TrainingWarning, stacklevel=stacklevel)


def _peak_memory(device: torch.device | None) -> int | None:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    is_on_gpu = cuda is not None and cuda.is_initialized() and (device is None or device.type == "cuda")
    return cuda.max_memory_allocated(device) if cuda is not None and is_on_gpu else None


def _current_peak() -> float | None:
    if "torch" not in sys.modules:
        return None  # the training is not torch's, so neither is the device
    try:
        return peak_flops(dtype="float32" if device_name(None) == "cpu" else "bfloat16")
    except UnknownDeviceError as error:
        warnings.warn(f"MFU and HFU will be None: {error}", TrainingWarning, stacklevel=3)
        return None
