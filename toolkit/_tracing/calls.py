"""The arguments of one call to a model."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from toolkit._backends.torch.dispatch import tree_leaves


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def as_call(inputs: Any) -> Call:
    """The call that a user means by a tensor, a tuple of arguments or a dict of keyword arguments."""
    if isinstance(inputs, Call):
        return inputs
    if isinstance(inputs, Mapping):
        return Call((), dict(inputs))
    return Call(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {})


def token_call(model: Module, length: int, batch_size: int = 1) -> Call:
    """Made-up sequences of `length` token ids, passed in the way that `model` takes them."""
    ids = torch.ones(batch_size, length, dtype=torch.long)
    config = getattr(model, "config", None)
    if not hasattr(config, "model_type"):
        return Call((ids,), {})
    batch = {"input_ids": ids}
    # Without a mask, models look for padding among the ids, and warn if they find any.
    if "attention_mask" in inspect.signature(type(model).forward).parameters:
        batch["attention_mask"] = torch.ones_like(ids)
    if getattr(config, "is_encoder_decoder", False):
        batch["decoder_input_ids"] = ids
        end_of_text = getattr(config, "eos_token_id", None)
        if isinstance(end_of_text, int):
            ids[:, -1] = end_of_text  # the classification heads of BART and T5 read the state at this token
    return Call((), batch)


def count_tokens(call: Call) -> int:
    """The token positions in a batch, padding included; or, if it holds no text, its examples."""
    embeddings = call.kwargs.get("inputs_embeds")
    if isinstance(embeddings, Tensor):
        return embeddings.shape[:-1].numel()
    # Masks and labels are integers too, and would be taken for token ids if they came first.
    named = [value for name, value in call.kwargs.items() if "mask" not in name and "label" not in name]
    arguments = [call.kwargs.get("input_ids"), *call.args, *named]
    first = next((value for value in tree_leaves(arguments) if isinstance(value, Tensor)), None)
    if first is None or not first.ndim:
        return 1
    holds_ids = first.dtype in (torch.int32, torch.int64)
    if first.ndim == 3 and first.shape[0] <= 4 and not holds_ids:
        # Detectors take a list of CHW images, because their sizes differ.
        for value in arguments:
            if isinstance(value, list | tuple) and value and value[0] is first:
                return len(value)
    return max(1, first.numel() if holds_ids else len(first))
