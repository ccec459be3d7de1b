"""Linear layers that take the memory of bitsandbytes' ones, and need neither that package nor a GPU.

They follow bitsandbytes/autograd/_functions.py, with the defaults of transformers' `BitsAndBytesConfig`.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module

from toolkit._backends.torch.autograd import Context
from toolkit._base.imports import is_instance, transformers_in
from toolkit._runs.spec import Quantize
from toolkit._tracing.kernels.operators import autocast, operator

_NF4_BLOCK = 64  # weights that share one float32 scale; in int8, a row shares one
_SCALE_BYTES = 4


def quantisable_layers(model: Module) -> list[Linear]:
    """The layers that transformers would quantise: the plain linear ones, apart from the head."""
    kept = set()
    inner = next(transformers_in(model), None)
    if inner is not None:
        *_, last_parameter = inner.parameters()
        head = inner.get_output_embeddings()
        kept = {last_parameter, *(head.parameters() if isinstance(head, Module) else ())}
    layers: list[Any] = []
    for module in model.modules():
        is_linear = type(module) is torch.nn.Linear or _is_conv1d(module)
        if is_linear and kept.isdisjoint(module.parameters()):
            layers.append(module)
    return layers


def _is_conv1d(module: Module) -> bool:
    """GPT-2's linear layer, whose weight is transposed."""
    return is_instance(module, "transformers.pytorch_utils", "Conv1D")


def _out_features(layer: Linear) -> int:
    return layer.weight.shape[1 if _is_conv1d(layer) else 0]


def packed_bytes(layer: Linear, scheme: Quantize, *, is_double: bool) -> int:
    """With `is_double`, nf4's scales are quantised too, to a byte each."""
    count = layer.weight.numel()
    if scheme == "nf4":
        scales = math.ceil(count / _NF4_BLOCK)
        return math.ceil(count / 2) + (
            scales + _SCALE_BYTES * math.ceil(scales / 256) if is_double else _SCALE_BYTES * scales
        )
    return count + _SCALE_BYTES * _out_features(layer)


def run_as_quantised(layer: Linear, scheme: Quantize) -> None:
    vars(layer)["forward"] = functools.partial(_forward, out_features=_out_features(layer), scheme=scheme)


def _forward(input: Tensor, *, out_features: int, scheme: Quantize) -> Tensor:
    output: Tensor = _QuantisedLinear.apply(autocast(input) if scheme == "nf4" else input, out_features, scheme)
    return output.to(input.dtype)


@operator("quantised_linear")
def _forward_kernel(input: Tensor, out_features: int, scheme: str) -> list[Tensor]:
    """The scratch memory, and then the output. nf4 unpacks the weight; int8 quantises the input, and sums in int32."""
    shape = (*input.shape[:-1], out_features)
    if scheme == "nf4":
        return [input.new_empty(out_features, input.shape[-1]), input.new_empty(shape)]
    codes, sums = input.new_empty(input.shape, dtype=torch.int8), input.new_empty(shape, dtype=torch.int32)
    return [codes, sums, input.new_empty(shape)]


@operator("quantised_linear_backward")
def _backward_kernel(gradient: Tensor, in_features: int) -> tuple[Tensor, Tensor]:
    """The unpacked weight, and the input's gradient."""
    return gradient.new_empty(gradient.shape[-1], in_features), gradient.new_empty(*gradient.shape[:-1], in_features)


class _QuantisedLinear(torch.autograd.Function):
    """Keeps no copy of the weight: each pass unpacks it for a moment."""

    @staticmethod
    def forward(ctx: Context, input: Tensor, out_features: int, scheme: Quantize) -> Tensor:
        ctx.in_features = input.shape[-1]
        if scheme == "int8" and ctx.needs_input_grad[0]:
            ctx.kept = input.detach()  # bitsandbytes keeps the input as an attribute, which checkpointing does not free
        return _forward_kernel(input, out_features, scheme)[-1]

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _backward_kernel(gradient, ctx.in_features)[-1], None, None
