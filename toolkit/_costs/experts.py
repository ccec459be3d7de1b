"""Finding the work that an MoE spends on tokens which were not routed to an expert: its surplus.

Some code runs every expert on every token and multiplies most results by zero, as transformers' Llama 4 does; some
pads each expert's tokens to one capacity. Either way all experts work on the same number of rows, which can be read
from their FLOPs. Only the share of that work which the router asked for is the model's.
"""

import functools
import math
from dataclasses import dataclass
from fractions import Fraction

from torch import Tensor
from torch.nn import Module, ModuleDict, ModuleList

from toolkit._base.imports import is_dtensor
from toolkit._inventory import Entry, experts_in, inventory

ALL = Fraction(1)


@dataclass(eq=False)
class MoE:
    block: Module  # is given each token once, and calls the experts
    experts: list[Module]  # one for each expert, or one for all of them
    visited_share: Fraction
    has_surplus: bool | None = None  # None until a training call has been counted

    @functools.cached_property
    def _matrices(self) -> list[tuple[int, ...]]:
        entries = inventory(ModuleList(self.experts)).parameters
        # Stacked experts have stacked biases, which have two dimensions too.
        return [_local_shape(entry) for entry in entries if len(entry.shape) > 1 and "bias" not in entry.name]

    def routed_share(self, features: Tensor, flops: int) -> Fraction:
        """The share of the experts' `flops`, in one call of the block on `features`, that was for routed tokens."""
        if not any(features.shape[-1:] in (shape[-1:], shape[-2:-1]) for shape in self._matrices):
            return ALL  # the block's input is not what the experts take, so it does not give the number of tokens
        routed_rows = features.shape[:-1].numel() * self.visited_share
        rows, remainder = divmod(flops, 2 * sum(map(math.prod, self._matrices)))
        return routed_rows / rows if rows > routed_rows and not remainder else ALL


def moes_in(model: Module) -> list[MoE]:
    found = {experts: (block, share) for block, experts, share in experts_in(model) if share < ALL}
    return [MoE(block, _called_as_experts(experts), share) for experts, (block, share) in found.items()]


def _called_as_experts(experts: Module) -> list[Module]:
    if isinstance(experts, ModuleList | ModuleDict):
        return list(experts.children())
    # peft wraps stacked experts in a module that merges the adapters into them, which is no work on tokens.
    return [getattr(experts, "get_base_layer", lambda: experts)()]


def _local_shape(entry: Entry) -> tuple[int, ...]:
    """The shape of a matrix. Where tensor parallelism splits every expert, that of this rank's part."""
    if is_dtensor(entry.tensor) and len(entry.shape) == 3:
        return entry.shape[0], *entry.local_weight.shape[1:]
    return entry.shape
