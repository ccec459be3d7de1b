"""The base of the callbacks.

Lightning is published twice, as `lightning.pytorch` and as `pytorch_lightning`, with classes that are unrelated to
Python. A user may have both, so the base derives from the `Callback` of each that is installed.
"""

import importlib
import importlib.util
from collections.abc import Mapping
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
    from pytorch_lightning import LightningModule
else:
    Callback = type("Callback", _installed_bases(), {"__module__": __name__})


def log_figures(module: "LightningModule", figures: Mapping[str, float]) -> None:
    # Lightning would copy a plain number to the device, and wait for that.
    tensors = {name: torch.tensor(float(value), device="cpu") for name, value in figures.items()}
    module.log_dict(tensors, on_step=True, on_epoch=False, batch_size=1)
