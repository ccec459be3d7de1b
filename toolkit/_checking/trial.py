"""A small block of each parameter's gradient, and the optimizer's step on copies of those blocks.

A block has as many dimensions as its parameter, so that optimizers for matrices take it. The trial starts from an empty
state, at the learning rate after warm-up.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from toolkit._checking.data import is_finite
from toolkit._inventory import inventory
from toolkit._learning import peak_rate

_BLOCK = 32  # elements along each dimension


class Block(NamedTuple):
    weight: Tensor
    gradient: Tensor
    is_finite: bool  # the whole gradient
    is_zero: bool


class Group(NamedTuple):
    optimizer: Optimizer
    settings: Mapping[str, Any]
    names: list[str]


@contextlib.contextmanager
def sampling(model: Module) -> Iterator[dict[str, Block]]:
    """A block in which backward passes add to a sample of each parameter that they reach."""
    blocks: dict[str, Block] = {}

    def add(name: str, weight: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None and gradient.numel():
            gradient = gradient.to_dense()
            where = tuple(slice(None, None, -(-size // _BLOCK)) for size in gradient.shape)
            total = gradient[where] + (blocks[name].gradient if name in blocks else 0)
            blocks[name] = Block(weight.detach()[where], total, is_finite(gradient), not gradient.any())

    with contextlib.ExitStack() as undo:
        for entry in inventory(model).parameters:
            if entry.trainable:
                undo.enter_context(entry.tensor.register_hook(functools.partial(add, entry.name, entry.tensor)))
        yield blocks


def stepped(groups: list[Group], blocks: Mapping[str, Block]) -> Iterator[dict[str, Tensor]]:
    """The blocks' weights after each of any number of steps with the same gradients."""
    weights = {
        name: Parameter(blocks[name].weight.clone()) for group in groups for name in group.names if name in blocks
    }
    twins = []
    for optimizer, settings, names in groups:
        if held := [weights[name] for name in names if name in weights]:
            own = {key: value for key, value in settings.items() if key != "param_names"}
            own |= {"params": held, "lr": peak_rate(settings)}
            accepted = inspect.signature(type(optimizer)).parameters
            twins.append(
                type(optimizer)([own], **{key: value for key, value in optimizer.defaults.items() if key in accepted})
            )
            getattr(twins[-1], "train", lambda: None)()  # a schedule-free one has modes
    while True:
        for name, weight in weights.items():
            weight.grad = blocks[name].gradient.clone(memory_format=torch.preserve_format)
        for twin in twins:
            twin.step()
        yield {name: weight.detach().clone() for name, weight in weights.items()}
