"""Naming the module that made a NaN."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NoReturn

from toolkit._base.imports import is_module
from toolkit.errors import NonFiniteError

if TYPE_CHECKING:
    from torch.nn import Module


def find_nonfinite(model: Module) -> AbstractContextManager[None]:
    """A block that stops at the first module to turn finite values into NaN or infinity, forward or backward.

    >>> import torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU(inplace=True))
    >>> with find_nonfinite(model):
    ...     model(torch.ones(2)).sum().backward()

    It waits for the device at each module and runs compiled code eagerly, so use it to look into a fault, and
    `GradientMonitor` to watch a run. Among ranks, only those that meet the fault raise.

    Args:
        model: A module, however wrapped.

    Returns:
        A context manager, which leaves no hook behind.

    Raises:
        TypeError: `model` is not a module, or is scripted as a whole.
        NonFiniteError: From the pass inside the block. Its `module` is the dotted name of the culprit in the bare
            model, `""` for the model itself and its loss, or `None` if the batch was bad already.
    """
    if not is_module(model):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    from toolkit.params._health.search import searching  # imports torch

    return searching(model, _raise)


def _raise(error: NonFiniteError) -> NoReturn:
    raise error
