"""Mamba's scan, in a time that does not grow with the length.

transformers' reference scan is a Python loop over positions. Its FLOPs and its memory depend only on the number of
tokens, so the same function is given the same tokens as many short sequences, and loops a few dozen times at most.
"""

import functools
from collections.abc import Iterable
from types import ModuleType

import torch
from torch import Tensor

from toolkit._backends.torch.autograd import Context
from toolkit._backends.torch.dispatch import Function
from toolkit._tracing.isolation.switches import Replacement, original_of

_SCAN = "mamba_selective_scan"
_MOST_STEPS = 32


def scan_replacements(files: Iterable[ModuleType]) -> list[Replacement]:
    return [(file, _SCAN, functools.partial(_scan, original_of(file, _SCAN))) for file in files if _SCAN in vars(file)]


def _scan(original: Function, states: Tensor, *args: object, **kwargs: object) -> object:
    batch, width, length = states.shape
    steps = max(count for count in range(1, _MOST_STEPS + 1) if length % count == 0)

    def shortened(value: object) -> object:
        if isinstance(value, Tensor) and value.ndim == 3:  # (batch, channels, length)
            return _Reshaped.apply(value, (batch * length // steps, value.shape[1], steps))
        return value

    result = original(*map(shortened, (states, *args)), **{name: shortened(value) for name, value in kwargs.items()})
    if isinstance(result, Tensor):
        return _Reshaped.apply(result, (batch, width, length))
    return _Reshaped.apply(result[0], (batch, width, length)), result[1][:batch]


class _Reshaped(torch.autograd.Function):
    """The same memory under another shape, whatever its strides. Only a tensor without values allows that."""

    @staticmethod
    def forward(ctx: Context, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        ctx.shape = tensor.shape
        return tensor.as_strided(shape, [0] * len(shape))

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.as_strided(ctx.shape, [0] * len(ctx.shape)), None
