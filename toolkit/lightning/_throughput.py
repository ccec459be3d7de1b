"""Throughput and utilisation in Lightning's loggers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from toolkit._backends.lightning import before_fetching, step_to_log
from toolkit._base.arguments import check_integer, check_number
from toolkit._base.patches import patched
from toolkit.flops import ThroughputMeter
from toolkit.lightning._callback import WatchingCallback, log_figures

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer


class ThroughputCallback(WatchingCallback):
    """Logs the figures of a `toolkit.flops.Throughput`, such as `mfu`, every `log_every_n_steps`.

    >>> callback = ThroughputCallback(peak=312e12)  # then Trainer(callbacks=[callback])

    The figures are those of this rank's device over the last `window` optimizer steps. They leave out the first
    step, validation and saving. They come from `ThroughputMeter.for_model`, which counts what really runs.

    Args:
        peak: The device's FLOP/s. By default it is looked up for the run's precision; on an unknown device, `mfu`
            and `hfu` are left out.
        window: How many optimizer steps the figures cover.

    Raises:
        ValueError: `peak` or `window` is not above zero.
    """

    def __init__(self, *, peak: float | None = None, window: int = 20) -> None:
        self._peak = None if peak is None else check_number("peak", peak)
        self._window = check_integer("window", window)
        self._meter: ThroughputMeter | None = None
        self._pause = contextlib.ExitStack()
        self._hooks = contextlib.ExitStack()
        self._last_step = 0
        self._has_stepped = self._has_backward = False

    def __getstate__(self) -> dict[str, object]:
        """A copy that is made during a run watches nothing."""
        return vars(self) | {"_meter": None, "_pause": contextlib.ExitStack(), "_hooks": contextlib.ExitStack()}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close()
        self._meter = ThroughputMeter.for_model(pl_module, peak=self._peak, window=self._window)
        self._last_step = trainer.global_step
        for optimizer in () if pl_module.automatic_optimization else trainer.optimizers:  # for use_pl_optimizer=False
            self._hooks.enter_context(optimizer.register_step_post_hook(self._note_step))
        # Lightning tells no callback of a save of the weights alone.
        save = functools.partial(self._save_in_a_pause, trainer.save_checkpoint)
        self._hooks.enter_context(patched(trainer, "save_checkpoint", save))
        self._hooks.enter_context(before_fetching(trainer, self._pause.close))

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pause.close()  # starting the loader's workers is training time

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        self._pause.close()
        if self._meter is not None:
            self._meter.record(batch)  # `training_step` need not call the module's `forward`

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: object) -> None:
        self._has_backward = True

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        if self._meter is not None and (trainer.global_step != self._last_step or self._has_stepped):
            is_skipped = pl_module.automatic_optimization and not self._has_backward  # `training_step` returned None
            self._last_step, self._has_stepped, self._has_backward = trainer.global_step, False, False
            if is_skipped:
                self._meter.discard()
            rates = self._meter.read() if is_skipped else self._meter.step()
            log_figures(trainer, rates.to_log(), step_to_log(trainer))

    def _save_in_a_pause(self, save: Callable[..., None], *args: object, **kwargs: object) -> None:
        self._pause_until_the_next_batch()
        save(*args, **kwargs)

    def _pause_until_the_next_batch(self, *args: object, **kwargs: object) -> None:
        if self._meter is not None:
            self._pause.enter_context(self._meter.pause())

    on_validation_start = _pause_until_the_next_batch

    def _close(self) -> None:
        if self._meter is not None:
            self._meter.close()
        self._pause.close()
        self._hooks.close()
        self._meter = None

    def _note_step(self, *_: object) -> None:
        self._has_stepped = True
