"""Printing the trainable names as patterns."""

from __future__ import annotations

from typing import TYPE_CHECKING

from toolkit._base.text import print_lines, printable
from toolkit._inventory import inventory
from toolkit._names.patterns import fold
from toolkit.distributed import get_rank
from toolkit.params._sources import unknown_notice

if TYPE_CHECKING:
    from torch.nn import Module


def pretty_print_trainable_parameters(model: Module) -> None:
    """Print the trainable names, with repeated blocks folded into patterns, on rank 0.

    >>> import torch
    >>> model = torch.nn.Sequential(*[torch.nn.Linear(2, 2) for _ in range(6)])
    >>> model[3].bias.requires_grad = False
    >>> pretty_print_trainable_parameters(model)
    [0-5].weight
    [0-2,4-5].bias

    Args:
        model: A module, however wrapped.

    Raises:
        TypeError: `model` is not a module.
    """
    found = inventory(model)
    if get_rank() == 0:
        patterns = fold(entry.name for entry in found.parameters if entry.trainable)
        lines = [printable(pattern) for pattern in patterns] or ["no trainable parameters"]
        print_lines([*lines, *unknown_notice(found.unknown)])
