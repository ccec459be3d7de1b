"""Linear layers that take the memory of bitsandbytes' ones, and need neither that package nor a GPU.

They follow bitsandbytes/autograd/_functions.py, with the defaults of transformers' `BitsAndBytesConfig`. A variable
that is never read, such as `_unpacked`, holds the scratch memory of a kernel for as long as that kernel would.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from toolkit._base.imports import is_instance, transformers_in
from toolkit.memory._cuda import autocast
from toolkit.memory._setup import Quantize

_NF4_BLOCK = 64  # weights that share one float32 scale; in int8, a row shares one
_SCALE_BYTES = 4


def quantisable_layers(model: Module) -> list[Module]:
    """The layers that transformers would quantise: the plain linear ones, apart from the head."""
    kept = set()
    inner = next(transformers_in(model), None)
    if inner is not None:
        *_, last_parameter = inner.parameters()
        head: Any = inner.get_output_embeddings()
        kept = {last_parameter, *(head.parameters() if isinstance(head, Module) else ())}
    layers = []
    for module in model.modules():
        is_linear = type(module) is torch.nn.Linear or _is_conv1d(module)
        if is_linear and kept.isdisjoint(module.parameters()):
            layers.append(module)
    return layers


def _is_conv1d(module: Module) -> bool:
    """GPT-2's linear layer, whose weight is transposed."""
    return is_instance(module, "transformers.pytorch_utils", "Conv1D")


def _out_features(layer: Any) -> int:
    return int(layer.weight.shape[1 if _is_conv1d(layer) else 0])


def packed_bytes(layer: Any, scheme: Quantize) -> int:
    count: int = layer.weight.numel()
    if scheme == "nf4":
        return math.ceil(count / 2) + _SCALE_BYTES * math.ceil(count / _NF4_BLOCK)
    return count + _SCALE_BYTES * _out_features(layer)


def run_as_quantised(layer: Module, scheme: Quantize) -> None:
    vars(layer)["forward"] = _QuantisedForward(_out_features(layer), layer.weight.numel(), scheme)  # type: ignore[operator]


@functools.cache
class _QuantisedForward:
    """One object serves all layers of a size, so that they are seen to be alike."""

    def __init__(self, out_features: int, weights: int, scheme: Quantize) -> None:
        self.out_features = out_features
        self.weights = weights
        self.scheme = scheme

    def __call__(self, input: Tensor) -> Tensor:
        output: Tensor = _QuantisedMatmul.apply(autocast(input) if self.scheme == "nf4" else input, self)
        return output.to(input.dtype)


class _QuantisedMatmul(torch.autograd.Function):
    """Keeps no copy of the weight: each pass unpacks it for a moment."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, layer: Any) -> Tensor:
        ctx.layer = layer
        ctx.input_shape = input.shape
        shape = (*input.shape[:-1], layer.out_features)
        if layer.scheme == "nf4":
            _unpacked = input.new_empty(layer.weights)
        else:
            # bitsandbytes keeps the input as an attribute, which checkpointing does not free.
            ctx.kept = input.detach() if ctx.needs_input_grad[0] else None
            _codes = input.new_empty(input.shape, dtype=torch.int8)
            _sums = input.new_empty(shape, dtype=torch.int32)
        return input.new_empty(shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        _unpacked = gradient.new_empty(ctx.layer.weights)
        return gradient.new_empty(ctx.input_shape), None
