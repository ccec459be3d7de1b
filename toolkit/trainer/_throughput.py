"""Throughput and utilisation in a Trainer's logs."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from transformers import TrainerControl, TrainerState, TrainingArguments

from toolkit._base.arguments import check_integer, check_number
from toolkit._base.patches import patched
from toolkit.flops import ThroughputMeter
from toolkit.trainer._callback import WatchingCallback


class ThroughputCallback(WatchingCallback):
    """Adds the figures of a `toolkit.flops.Throughput`, such as `mfu`, to each log of the training loss.

    >>> callback = ThroughputCallback(peak=312e12)  # then callback.attach(trainer)

    The figures are those of this rank's device over the last `window` optimizer steps. They leave out the first
    step, evaluation and saving. They come from `ThroughputMeter.for_model`, which counts what really runs.

    Args:
        peak: The device's FLOP/s. By default it is looked up for the run's precision; on an unknown device, `mfu`
            and `hfu` are left out.
        window: How many optimizer steps the figures cover.

    Raises:
        ValueError: `peak` or `window` is not above zero.
    """

    def __init__(self, *, peak: float | None = None, window: int = 20) -> None:
        super().__init__()
        self._peak = None if peak is None else check_number("peak", peak)
        self._window = check_integer("window", window)
        self._meter: ThroughputMeter | None = None
        self._has_paused = False
        self._patches = contextlib.ExitStack()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if not self._attached and args.report_to:
            self._warn(
                state,
                f"the reporters ({', '.join(args.report_to)}) run before ThroughputCallback and will miss its figures; "
                "use ThroughputCallback().attach(trainer) instead of callbacks=",
            )
        if _shares_device_with_vllm(args):
            self._warn(state, "hfu is left out: vLLM generates on this device, with kernels whose work cannot be seen")
        self._begin_run()
        model, ranks = kwargs["model"], _autotp_size(args)
        self._meter = ThroughputMeter.for_model(model, peak=self._peak, window=self._window, shared_by=ranks)
        if self._trainer is not None:  # no event comes before a step's batches are fetched
            fetch = functools.partial(self._fetch, self._trainer.get_batch_samples)
            self._patches.enter_context(patched(self._trainer, "get_batch_samples", fetch))

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self._meter is not None:
            self._meter.step()

    def _note_pause(self, *args: object, **kwargs: object) -> None:
        """The Trainer tells of these only afterwards, so their time is dropped when it turns to the data again."""
        self._has_paused = True

    def _end_pause(self, *args: object, **kwargs: object) -> None:
        if self._meter is not None and self._has_paused:
            self._meter.discard()
        self._has_paused = False

    on_evaluate = on_predict = on_save = _note_pause
    on_epoch_begin = on_step_begin = _end_pause

    def _fetch(self, fetch: Callable[..., object], *args: object, **kwargs: object) -> object:
        self._end_pause()
        return fetch(*args, **kwargs)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        if self._meter is None or "loss" not in logs:
            return
        figures = self._meter.read().to_log()
        if _shares_device_with_vllm(args):
            figures.pop("hfu", None)
        self._add_to_log(figures, state, logs)

    def close(self) -> None:
        self._patches.close()
        if self._meter is not None:
            self._meter.close()
        self._meter = self._trainer = None


def _shares_device_with_vllm(args: TrainingArguments) -> bool:
    """As trl's online trainers say it. In their other mode, vLLM is a server with devices of its own."""
    return bool(getattr(args, "use_vllm", False)) and getattr(args, "vllm_mode", None) == "colocate"


def _autotp_size(args: TrainingArguments) -> int | None:
    """DeepSpeed's tensor parallelism is the one kind that the meter cannot read from the model."""
    config = getattr(getattr(args, "deepspeed_plugin", None), "deepspeed_config", None) or {}
    return config.get("tensor_parallel", {}).get("autotp_size") or None
