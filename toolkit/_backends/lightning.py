"""When Lightning logs, under which step, when it fetches a batch, and when it has clipped.

Run on Lightning 2.6.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from toolkit._base.patches import patched

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer
    from torch.optim import Optimizer


def step_to_log(trainer: Trainer) -> int | None:
    """The step under which the loggers get the figures of this batch, or None. `LearningRateMonitor` asks so too."""
    is_due = trainer._logger_connector.should_update_logs and not trainer.fit_loop._should_accumulate()
    return trainer.fit_loop.epoch_loop._batches_that_stepped if is_due else None


def before_fetching(trainer: Trainer, function: Callable[[], None]) -> AbstractContextManager[None]:
    """A block in which `function` is called before each training batch is taken from the loader."""
    loop = trainer.fit_loop.epoch_loop
    return patched(loop, "advance", functools.partial(_call_and_advance, function, loop.advance))


def _call_and_advance(function: Callable[[], None], advance: Callable[..., None], *args: object) -> None:
    function()
    advance(*args)


def after_clipping(trainer: Trainer, function: Callable[[Optimizer], None]) -> AbstractContextManager[None]:
    """A block in which `function` is called last before each optimizer step: after all hooks, and any clipping."""
    plugin = trainer.precision_plugin
    return patched(plugin, "_clip_gradients", functools.partial(_clip_and_call, plugin._clip_gradients, function))


def _clip_and_call(
    clip: Callable[..., None],
    function: Callable[[Optimizer], None],
    model: LightningModule,
    optimizer: Optimizer,
    *args: object,
    **kwargs: object,
) -> None:
    clip(model, optimizer, *args, **kwargs)
    function(optimizer)
