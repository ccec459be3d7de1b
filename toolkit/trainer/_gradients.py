"""`GradientMonitor` for a Trainer."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from transformers import PrinterCallback, ProgressCallback, TrainerControl, TrainerState, TrainingArguments

from toolkit._backends.trl import has_equal_rewards
from toolkit._base.arguments import check_factor, check_integer
from toolkit._base.patches import patched
from toolkit.params import GradientMonitor
from toolkit.trainer._callback import WatchingCallback

_EQUAL_REWARDS = (
    "at step {}, all the answers to each prompt have got the same reward for {} steps. The advantages are zero, so "
    "only terms such as the KL penalty move the model. Check the reward function, and that the task is neither too "
    "hard nor too easy"
)


class GradientCallback(WatchingCallback):
    """Stops at a NaN or infinite gradient and names its cause; warns of spikes, and of weights that do not learn.

    >>> callback = GradientCallback()  # then callback.attach(trainer)

    Every rank raises `NonFiniteGradientError`, before the optimizer steps. Steps that loss scaling skips are no faults.

    The figures of `GradientMonitor.to_log` are added to each log of the training loss. The console shows only the
    total norm, and not the figures of each group of parameters.

    DeepSpeed steps inside its backward pass. There the error comes in the same step and before any checkpoint is
    saved, but after the update, which DeepSpeed skips only in some set-ups: do not trust the weights in memory.

    Args:
        spike: How many times its recent median a gradient norm must be for a `TrainingWarning`.
        patience: How many steps in a row must change nothing for a `TrainingWarning`.

    Raises:
        TypeError: An argument is not a number.
        ValueError: `spike` is not above 1, or `patience` is below 1.
    """

    def __init__(self, *, spike: float = 10.0, patience: int = 20) -> None:
        super().__init__()
        self._spike = check_factor("spike", spike)
        self._patience = check_integer("patience", patience)
        self._monitor: GradientMonitor | None = None  # during a run
        self._are_rewards_equal = False
        self._equal_steps = 0
        self._patches = contextlib.ExitStack()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._begin_run()
        # All callbacks are handed the same logs, so those that print them are wrapped until the run ends.
        for callback in self._trainer.callback_handler.callbacks if self._trainer else ():
            if isinstance(callback, (PrinterCallback, ProgressCallback)) and "on_log" not in vars(callback):
                on_log = functools.partial(_print_without_groups, callback.on_log)
                self._patches.enter_context(patched(callback, "on_log", on_log))
        self._monitor = self._new_monitor(kwargs)

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._monitor is None:  # the callback was added in the middle of the run
            self._monitor = self._new_monitor(kwargs)
        self._are_rewards_equal = has_equal_rewards(self._trainer, self._are_rewards_equal)
        norm = self._monitor.check(step=state.global_step + 1, in_median=not self._are_rewards_equal)
        # Without a KL term the gradients are then zero, which the monitor reports itself.
        self._equal_steps = self._equal_steps + 1 if norm and self._are_rewards_equal else 0
        if self._equal_steps == self._patience:
            self._warn(state, _EQUAL_REWARDS.format(state.global_step + 1, self._patience))

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self._monitor is not None and "loss" in kwargs["logs"]:
            self._add_to_log(self._monitor.to_log(), state, kwargs["logs"])

    def _new_monitor(self, run: dict[str, Any]) -> GradientMonitor:
        return GradientMonitor(run["model"], spike=self._spike, patience=self._patience, optimizer=run.get("optimizer"))

    def close(self) -> None:
        self._patches.close()
        if self._monitor is not None:
            self._monitor.close()
        self._monitor = self._trainer = None


def _print_without_groups(on_log: Callable[..., object], *args: object, logs: dict[str, Any], **kwargs: Any) -> object:
    shown = {name: value for name, value in logs.items() if not name.startswith(("grad_norm/", "update_ratio/"))}
    return on_log(*args, logs=logs if len(shown) == len(logs) else shown, **kwargs)
