"""The usual transformer initialisation."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from toolkit._backends.deepspeed import gathered, may_be_part
from toolkit._backends.torch.nn import own_parameters
from toolkit._base.arguments import check_number
from toolkit._base.imports import is_dtensor, is_instance
from toolkit._inventory import Entry, inventory
from toolkit.errors import UnsupportedModelError

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed.tensor import DTensor
    from torch.nn import Module


def initializer_builder(std: float) -> Callable[[Module], None]:
    """A function for `model.apply`: normal(0, std) weights and zero biases, in linear layers and embeddings.

    >>> import torch
    >>> model = torch.nn.Linear(3, 2).apply(initializer_builder(0.02))
    >>> model.bias.tolist()
    [0.0, 0.0]

    Args:
        std: The standard deviation of the weights.

    Returns:
        The function. It also covers GPT-2's `Conv1D`, `MultiheadAttention`, and an MoE's router and stacked experts.
        It keeps an Embedding's padding row at zero, also when a head is tied to it, and raises
        `UnsupportedModelError` for a quantised, lazy or computed weight. Under ZeRO-3 applying it is a collective.

    Raises:
        TypeError: `std` is not a number.
        ValueError: `std` is negative or not finite.
    """
    import torch
    from torch.utils.weak import WeakIdKeyDictionary

    std = check_number("std", std, allow_zero=True)
    padding_rows = WeakIdKeyDictionary()  # by weight, since a tied head is visited after its embedding

    def initialise(module: Module) -> None:
        keys = _keys_to_initialise(module)
        entries = {entry.name: entry for entry in inventory(module).entries} if keys else {}
        if any(key not in entries or not _holds_weights(entries[key]) for key in keys):
            raise UnsupportedModelError(
                f"the weight of this {type(module).__name__} is quantised, lazy or computed from other tensors; "
                "initialise the model before quantising, pruning or parametrizing it, and after its first forward"
            )
        tensors = {key: getattr(module, key) for key in keys}
        if keys and getattr(module, "padding_idx", None) is not None:
            padding_rows[module.weight] = module.padding_idx
        with gathered(tensors.values()), torch.no_grad():
            for key, tensor in tensors.items():
                if "bias" in key:
                    tensor.zero_()
                else:
                    tensor.normal_(0, std)
                if tensor in padding_rows:
                    _zero_row(tensor, padding_rows[tensor])

    return initialise


def _keys_to_initialise(module: Module) -> list[str]:
    """The names of a module's weights and biases, if it is an embedding or does the work of linear layers."""
    from torch import nn

    keys = [key for key, tensor in own_parameters(module).items() if tensor is not None]
    if isinstance(module, nn.Linear | nn.Embedding) or is_instance(module, "transformers.pytorch_utils", "Conv1D"):
        return ["weight", "bias"] if "bias" in keys else ["weight"]
    if isinstance(module, nn.MultiheadAttention):
        return [key for key in keys if "proj" in key]
    if not keys or not re.search(r"(Experts|ExpertGLU|Router|MoEGate|MoeGate)$", type(module).__name__):
        return []
    matrices = {entry.name for entry in inventory(module).entries if len(entry.shape) > 1}  # ZeRO-3 hides the shapes
    return [key for key in keys if key in matrices or key == "bias"]


def _holds_weights(entry: Entry) -> bool:
    return not entry.packed and (not entry.unknown or may_be_part(entry.tensor))


def _zero_row(weight: Tensor, row: int) -> None:
    import torch

    # Indexing a sharded DTensor gives a copy, so assigning to the row would be lost. A mask works on both kinds.
    mask = (torch.arange(len(weight), device=weight.device) == row).unsqueeze(1)
    if is_dtensor(weight):
        sharded = cast("DTensor", weight)
        mask = sharded.from_local(mask, sharded.device_mesh)
    weight.mul_(~mask)  # torch 2.6 cannot shard masked_fill_
