"""The labels of a made-up batch, and the loss that never holds all the logits."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from toolkit._base.imports import transformers_class, transformers_in
from toolkit._tracing.calls import Call, token_call
from toolkit._tracing.runner import call_model
from toolkit.memory._cuda import autocast


def training_call(model: Module, seq_len: int, batch_size: int) -> Call:
    """Sequences with no padding, and the labels that the model's head takes."""
    inner = next(transformers_in(model), None)
    # peft's wrapper shows the config of the model inside, and takes the same arguments. A user's own may not.
    if inner is None or getattr(model, "config", None) is not inner.config:
        return token_call(model, seq_len, batch_size)
    call = token_call(inner, seq_len, batch_size)
    return Call(call.args, call.kwargs | _labels(inner, call.kwargs["input_ids"]))


def _labels(model: Any, ids: Tensor) -> dict[str, Tensor]:
    parameters = inspect.signature(type(model).forward).parameters
    one_each = torch.zeros(len(ids), dtype=torch.long)
    if "start_positions" in parameters:
        return {"start_positions": one_each, "end_positions": one_each}
    if "labels" not in parameters:
        return {}
    name = (transformers_class(model) or type(model)).__name__
    if name.endswith("ForSequenceClassification"):
        if model.config.problem_type == "multi_label_classification":
            return {"labels": torch.zeros(len(ids), model.config.num_labels)}
        return {"labels": one_each.float() if model.config.num_labels == 1 else one_each}
    labels = {"labels": torch.zeros_like(ids)}
    if "next_sentence_label" in parameters:
        labels["next_sentence_label"] = one_each
    return labels


def output_head(model: Module) -> Module | None:
    """The linear layer that makes a language model's logits."""
    inner = next(transformers_in(model), None)
    head = None if inner is None else inner.get_output_embeddings()
    return head if isinstance(getattr(head, "weight", None), Tensor) else None


def chunked_loss(model: Module, call: Call) -> dict[str, Tensor]:
    """Run the model with its head on one position only, and take the loss from the head's whole input."""
    head: Any = output_head(model)
    states = []

    def intercept(_: Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
        states.append(args[0])
        return (args[0][..., :1, :],)

    unlabelled = {name: value for name, value in call.kwargs.items() if name != "labels"}
    with head.register_forward_pre_hook(intercept):
        call_model(model, Call(call.args, unlabelled))
    return {"loss": _ChunkedLoss.apply(states.pop(), head.weight)}


class _ChunkedLoss(torch.autograd.Function):
    """As liger_kernel/ops/fused_linear_cross_entropy.py, which works out both gradients in the forward pass."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor) -> Tensor:
        vocabulary, width = weight.shape
        tokens = states.numel() // width
        # A chunk of logits is about as large as the hidden states, rounded up to a power of two.
        rows = math.ceil(tokens / math.ceil(vocabulary / width))
        rows = min(tokens, 1 << (rows - 1).bit_length())
        _, trains_weight = ctx.needs_input_grad
        ctx.save_for_backward(torch.empty_like(states), torch.empty_like(weight) if trains_weight else None)
        cast_weight = autocast(weight)
        _logits = cast_weight.new_empty(rows, vocabulary)  # never read: it only takes its memory
        return states.new_empty((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(ctx.saved_tensors)
