"""The arguments of one call to a model."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from toolkit._backends.torch.dispatch import Args, Kwargs, tree_leaves


class Call(NamedTuple):
    args: Args
    kwargs: Kwargs


class Evaluation(NamedTuple):
    call: Call  # its largest batch
    batches: float  # how many of those the whole set makes


def as_call(inputs: object) -> Call:
    """The call that a user means by a tensor, a tuple of arguments or a dict of keyword arguments."""
    if isinstance(inputs, Call):
        return inputs
    if isinstance(inputs, Mapping):
        return Call((), dict(inputs))
    return Call(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {})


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
