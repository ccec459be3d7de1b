"""When Lightning logs, under which step, and when it has clipped.

Run on Lightning 2.6.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from toolkit._base.patches import patched

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer
    from torch.optim import Optimizer


def step_to_log(trainer: Trainer) -> int | None:
    """The step under which the loggers get the figures of this batch, or None. `LearningRateMonitor` asks so too."""
    is_due = trainer._logger_connector.should_update_logs and not trainer.fit_loop._should_accumulate()
    return trainer.fit_loop.epoch_loop._batches_that_stepped if is_due else None


@contextlib.contextmanager
def after_clipping(trainer: Trainer, function: Callable[[Optimizer], None]) -> Iterator[None]:
    """A block in which `function` is called between clipping and each optimizer step, where Lightning has no hook."""
    plugin = trainer.precision_plugin
    clip = plugin._clip_gradients

    def clip_and_call(model: LightningModule, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        clip(model, optimizer, *args, **kwargs)
        function(optimizer)

    with patched(plugin, "_clip_gradients", clip_and_call):
        yield
