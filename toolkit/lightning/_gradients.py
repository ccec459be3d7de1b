"""`GradientMonitor` for Lightning."""

from __future__ import annotations

import contextlib
import functools
import inspect
from typing import TYPE_CHECKING

import torch

from toolkit._backends.lightning import after_clipping, step_to_log
from toolkit._base.arguments import check_factor, check_integer
from toolkit.lightning._callback import WatchingCallback, log_figures
from toolkit.params import GradientMonitor

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer


class GradientCallback(WatchingCallback):
    """Stops at a NaN or infinite gradient and names its cause; warns of spikes, and of weights that do not learn.

    >>> callback = GradientCallback()  # then Trainer(callbacks=[callback])

    Every rank raises `NonFiniteGradientError`, before the optimizer steps. Steps that loss scaling skips are no faults.
    The figures of `GradientMonitor.to_log` go to the loggers every `log_every_n_steps`.

    Args:
        spike: How many times its recent median a gradient norm must be for a `TrainingWarning`.
        patience: How many steps in a row must change nothing for a `TrainingWarning`.

    Raises:
        TypeError: An argument is not a number.
        ValueError: `spike` is not above 1, or `patience` is below 1.
    """

    def __init__(self, *, spike: float = 10.0, patience: int = 20) -> None:
        self._spike = check_factor("spike", spike)
        self._patience = check_integer("patience", patience)
        # One for each optimizer: the norms of a generator's steps say nothing of a discriminator's.
        self._monitors: list[GradientMonitor] = []
        self._hooks = contextlib.ExitStack()
        self._is_in_closure = False
        self._is_checked = False  # whether Lightning has announced the optimizer step that is under way
        self._loss: torch.Tensor | None = None  # summed over the batches of the step

    def __getstate__(self) -> dict[str, object]:
        """A copy that is made during a run watches nothing."""
        return vars(self) | {"_monitors": [], "_hooks": contextlib.ExitStack(), "_loss": None}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close()
        model = pl_module if trainer.strategy.model is None else trainer.strategy.model
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        make = functools.partial(GradientMonitor, model, scaler=scaler, spike=self._spike, patience=self._patience)
        self._monitors = [
            make(optimizer=own, other_optimizers=[other for other in trainer.optimizers if other is not own])
            for own in trainer.optimizers
        ]
        # The module's own hooks run after those of callbacks, and may repair the gradients, or spoil them.
        self._hooks.enter_context(after_clipping(trainer, functools.partial(self._before_step, trainer)))
        for optimizer in () if pl_module.automatic_optimization else trainer.optimizers:
            hook = functools.partial(self._before_plain_step, trainer)
            self._hooks.enter_context(optimizer.register_step_pre_hook(hook))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        # Under manual optimization `training_step` steps the optimizers, so it must never be run a second time.
        if pl_module.automatic_optimization:
            for monitor in self._monitors:
                monitor.remember(functools.partial(_compute_loss, trainer, pl_module), batch, batch_idx)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        self._loss = loss.detach() if self._loss is None else self._loss + loss.detach()

    def _before_step(self, trainer: Trainer, optimizer: torch.optim.Optimizer) -> None:
        self._check(trainer, optimizer)
        self._is_checked = not self._is_in_closure

    def _before_plain_step(
        self, trainer: Trainer, optimizer: torch.optim.Optimizer, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> None:
        """Lightning sees nothing of a step under `use_pl_optimizer=False`. Its own steps come with a closure."""
        self._is_in_closure = kwargs.get("closure") is not None
        if not (self._is_in_closure or self._is_checked):
            self._check(trainer, optimizer)
        self._is_checked = False

    def _check(self, trainer: Trainer, optimizer: torch.optim.Optimizer) -> None:
        loss, self._loss = self._loss, None
        number = trainer.optimizers.index(optimizer) if optimizer in trainer.optimizers else 0
        self._monitors[number].check(loss, step=trainer.global_step + 1 if trainer.global_step else None)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        if (step := step_to_log(trainer)) is not None:
            for number, monitor in enumerate(self._monitors):
                prefix = f"optimizer_{number}/" if len(self._monitors) > 1 else ""
                log_figures(trainer, {prefix + name: value for name, value in monitor.to_log().items()}, step)

    def _close(self) -> None:
        self._loss = None
        self._hooks.close()
        while self._monitors:
            self._monitors.pop().close()


def _compute_loss(trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> object:
    parameters = inspect.signature(pl_module.training_step).parameters.values()
    takes_index = len(parameters) > 1 or any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
    with trainer.precision_plugin.train_step_context():
        return pl_module.training_step(batch, batch_idx) if takes_index else pl_module.training_step(batch)
