"""The base of the callbacks.

Lightning is published twice, as `lightning.pytorch` and as `pytorch_lightning`, with classes that are unrelated to
Python. A user may have both, so the base derives from the `Callback` of each that is installed.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING

import torch

from toolkit.errors import MissingDependencyError

_MODULES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}  # by their top package


def _installed_bases() -> tuple[type, ...]:
    names = [module for package, module in _MODULES.items() if importlib.util.find_spec(package)]
    if not names:
        raise MissingDependencyError("toolkit.lightning needs Lightning 2: pip install lightning")
    return tuple(importlib.import_module(name).Callback for name in names)


if TYPE_CHECKING:
    from pytorch_lightning import Callback as Callback
    from pytorch_lightning import LightningModule, Trainer
else:
    Callback = type("Callback", _installed_bases(), {"__module__": __name__})


class WatchingCallback(Callback):
    """A callback that has hooks on the model during a run, and removes them however the run ends."""

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._close()

    def on_exception(self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException) -> None:
        self._close()

    def _close(self) -> None:
        raise NotImplementedError


def log_figures(trainer: "Trainer", figures: dict[str, float], step: int | None) -> None:
    """Put figures in `callback_metrics`, and with a `step` in the logs. `self.log` would take 0.5 ms for each."""
    values = torch.tensor(list(figures.values()), dtype=torch.float32, device="cpu").unbind()
    trainer.callback_metrics.update(zip(figures, values, strict=True))
    for logger in trainer.loggers if figures and step is not None else ():
        logger.log_metrics(figures, step=step)
