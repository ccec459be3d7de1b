"""Losses that never hold all the logits. The chunked one follows liger_kernel/ops/fused_linear_cross_entropy.py."""

import math

import torch
from torch import Tensor
from torch.nn import Linear, Module

from toolkit._backends.torch.autograd import Context
from toolkit._base.imports import transformers_in
from toolkit._tracing.calls import Call
from toolkit._tracing.kernels.operators import autocast, operator


def output_head(model: Module) -> Linear | None:
    """The linear layer that makes a language model's logits."""
    inner = next(transformers_in(model), None)
    head = None if inner is None else inner.get_output_embeddings()
    return head if isinstance(getattr(head, "weight", None), Tensor) else None


def chunked_loss(model: Module, head: Linear, call: Call) -> dict[str, Tensor]:
    """Run the model with its head on no position, and take the loss from the head's whole input."""
    states = []

    def intercept(_: Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
        states.append(args[0])
        return (args[0][..., :0, :],)

    with head.register_forward_pre_hook(intercept):
        model(*call.args, **{name: value for name, value in call.kwargs.items() if name != "labels"})
    return {"loss": _ChunkedLoss.apply(states.pop(), head.weight)}


@operator("added_matmul")
def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, as a GPU does it for 16-bit operands and a float32 sum: with no copy of any."""


@operator("chunked_loss")
def _forward_kernel(states: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """One chunk of logits, which is about as large as the hidden states, rounded up to a power of two; and the loss."""
    vocabulary, width = weight.shape
    tokens = states.numel() // width
    rows = math.ceil(tokens / math.ceil(vocabulary / width))
    rows = min(tokens, 1 << (rows - 1).bit_length())
    return weight.new_empty(rows, vocabulary), states.new_empty((), dtype=torch.float32)


@operator("chunked_loss_backward")
def _backward_kernel(states: Tensor, vocabulary: int, gradients: int) -> None:
    """Has the FLOPs of the gradients, and no memory: the real kernel has computed them already, in the forward pass."""


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, states: Tensor, weight: Tensor) -> Tensor:
        _, trains_weight = ctx.needs_input_grad
        ctx.vocabulary = len(weight)
        ctx.save_for_backward(torch.empty_like(states), torch.empty_like(weight) if trains_weight else None)
        _, loss = _forward_kernel(states, autocast(weight))
        return loss

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.saved_tensors
        _backward_kernel(gradients[0], ctx.vocabulary, sum(ctx.needs_input_grad))
        return gradients
