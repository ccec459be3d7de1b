"""The usual transformer initialisation."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from toolkit._backends.deepspeed import gathered
from toolkit._base.arguments import check_number
from toolkit._base.imports import is_dtensor
from toolkit._inventory import inventory
from toolkit.errors import UnsupportedModelError

if TYPE_CHECKING:
    from torch.nn import Module


def initializer_builder(std: float) -> Callable[[Module], None]:
    """A function for `model.apply`: normal(0, std) Linear and Embedding weights, and zero Linear biases.

    >>> import torch
    >>> model = torch.nn.Linear(3, 2).apply(initializer_builder(0.02))
    >>> model.bias.tolist()
    [0.0, 0.0]

    Args:
        std: The standard deviation of the weights.

    Returns:
        The function. It keeps an Embedding's padding row at zero, also when a head is tied to it, and raises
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
        if not isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            return
        entries = {entry.name: entry for entry in inventory(module).entries}
        stored = entries.get("weight")
        if stored is None or stored.packed or stored.unknown:
            raise UnsupportedModelError(
                f"the weight of this {type(module).__name__} is quantised, lazy or computed from other tensors; "
                "initialise the model before quantising, pruning or parametrizing it, and after its first forward"
            )
        weight = module.weight
        bias = getattr(module, "bias", None)
        if getattr(module, "padding_idx", None) is not None:
            padding_rows[weight] = module.padding_idx
        with gathered([weight, bias]), torch.no_grad():
            weight.normal_(0, std)
            if bias is not None:
                bias.zero_()
            if weight in padding_rows:
                _zero_row(weight, padding_rows[weight])

    return initialise


def _zero_row(weight: Any, row: int) -> None:
    import torch

    # Indexing a sharded DTensor gives a copy, so assigning to the row would be lost. A mask works on both kinds.
    mask = (torch.arange(len(weight), device=weight.device) == row).unsqueeze(1)
    if is_dtensor(weight):
        mask = type(weight).from_local(mask, weight.device_mesh)
    weight.mul_(~mask)  # torch 2.6 cannot shard masked_fill_
