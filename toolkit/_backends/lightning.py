"""When Lightning logs, and under which step. Its own `LearningRateMonitor` asks in the same way.

Run on Lightning 2.6.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


def step_to_log(trainer: Trainer) -> int | None:
    """The step under which the loggers get the figures of this batch, or None if they get none."""
    is_due = trainer._logger_connector.should_update_logs and not trainer.fit_loop._should_accumulate()
    return trainer.fit_loop.epoch_loop._batches_that_stepped if is_due else None
