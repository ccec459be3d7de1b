"""Noticing experts that run on tokens which were not routed to them. This file imports torch.

Some code runs every expert on every token and multiplies most results by zero, as transformers' Llama 4 does; some
pads each expert's tokens to one capacity. Either way all experts work on the same number of rows, which can be read
from their FLOPs. Only the share of that work which the router asked for is the model's.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from torch import Tensor
from torch.nn import Module, ModuleDict, ModuleList

from toolkit._backends.torch.dispatch import tree_leaves
from toolkit._backends.torch.kernels import next_node_number, nodes_behind, number_of
from toolkit._base.imports import is_dtensor
from toolkit._inventory import Entry, experts_in, inventory

ALL = Fraction(1)
_SHARE = "toolkit.routed_share"  # a key in the metadata of autograd's nodes


@dataclass(eq=False)
class Mixture:
    block: Module  # is given each token once, and calls the experts
    experts: list[Module]  # one for each expert, or one for all of them
    visited_share: Fraction

    @functools.cached_property
    def _matrices(self) -> list[tuple[int, ...]]:
        entries = inventory(ModuleList(self.experts)).parameters
        # Stacked experts have stacked biases, which have two dimensions too.
        return [_shape_here(entry) for entry in entries if len(entry.shape) > 1 and "bias" not in entry.name]

    def routed_share(self, block_inputs: Any, flops: int) -> Fraction:
        """The share of the `flops` that the experts ran in one call of the block which was for routed tokens."""
        features = next((value for value in tree_leaves(block_inputs) if isinstance(value, Tensor)), None)
        if features is None or not any(features.shape[-1:] in (shape[-1:], shape[-2:-1]) for shape in self._matrices):
            return ALL  # the block's input is not what the experts take, so it does not give the number of tokens
        routed_rows = features.shape[:-1].numel() * self.visited_share
        rows, remainder = divmod(flops, 2 * sum(map(math.prod, self._matrices)))
        return routed_rows / rows if rows > routed_rows and not remainder else ALL


def mixtures_in(model: Module) -> list[Mixture]:
    mixtures = []
    for block, experts, share in experts_in(model):
        if share < ALL:
            mixtures.append(Mixture(block, _called_as_experts(experts), share))
    return mixtures


def _called_as_experts(experts: Any) -> list[Module]:
    if isinstance(experts, ModuleList | ModuleDict):
        return list(experts.children())
    # peft wraps stacked experts in a module that merges the adapters into them, which is no work on tokens.
    return [experts.get_base_layer() if hasattr(experts, "get_base_layer") else experts]


def mark_backward(block_output: Any, node_numbers: Iterable[range], share: Fraction) -> None:
    """Leave `share` on the nodes that the experts' calls made, for `share_of_node` to find in the backward pass."""
    numbers = {number for made in node_numbers for number in made}
    for node in nodes_behind(tree_leaves(block_output), first_number=min(numbers, default=next_node_number())):
        if number_of(node) in numbers:
            node.metadata[_SHARE] = share


def share_of_node(node: Any) -> Fraction:
    share: Fraction = node.metadata.get(_SHARE, ALL)
    return share


def _shape_here(entry: Entry) -> tuple[int, ...]:
    """The shape of a matrix. Where tensor parallelism splits every expert, that of this rank's part."""
    if is_dtensor(entry.tensor) and len(entry.shape) == 3:
        return entry.shape[0], *entry.local_weight.shape[1:]
    return entry.shape
