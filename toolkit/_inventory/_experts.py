"""The fraction of an MoE's experts that one token is routed to.

torch has no type for an MoE, so this goes by the names that transformers and the training frameworks agree on.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING

from toolkit._backends.torch.nn import own_children, own_parameters

if TYPE_CHECKING:
    from torch.nn import Module

_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts", "n_experts")
_PER_TOKEN_KEYS = ("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "n_activated_experts")
_CHOSEN_KEYS = (*_PER_TOKEN_KEYS, "top_k_experts", "moe_topk", "moe_top_k", "moe_k", "num_selected_experts")
# A config's own `top_k` is a sampling setting, so that name counts on modules only.
_CHOSEN_KEYS_OF_MODULES = ("top_k", "topk", *_CHOSEN_KEYS, "k")


def is_experts(key: str, module: Module) -> bool:
    kind = type(module).__name__
    is_named_so = kind.endswith("Experts") or (kind in ("ModuleList", "ModuleDict") and "expert" in key)
    return key == "experts" or (is_named_so and "shared" not in key)


def is_table_of_experts(module: Module, block: Module) -> bool:
    """An embedding with a row for each of its block's experts, as in Doge."""
    return vars(module).get("num_embeddings", 0) == vars(block).get("num_experts") != 0


def experts_in(module: Module, ancestors: Sequence[Module] = ()) -> Iterator[tuple[Module, Module, Fraction]]:
    """For each module of experts below `module`: the block that holds it, itself, and its `active_fraction`."""
    ancestors = [*ancestors, module]
    for key, child in own_children(module).items():
        if child is None or child in ancestors:
            continue
        if is_experts(key, child):
            yield module, child, active_fraction(child, ancestors)
        else:
            yield from experts_in(child, ancestors)


def active_fraction(experts: Module, ancestors: Sequence[Module]) -> Fraction:
    """Experts per token over experts; 1 where either cannot be found, as in a dense mixture."""
    import torch

    block = ancestors[-1]
    nearby = [experts, block, *block.children()]
    configs = [vars(module).get("config") for module in (experts, *reversed(ancestors))]
    chosen = _setting(nearby, _CHOSEN_KEYS_OF_MODULES) or _setting(configs, _CHOSEN_KEYS) or _in_router_name(nearby)
    if isinstance(experts, torch.nn.ModuleList | torch.nn.ModuleDict):
        # A child that holds nothing, such as a dropout kept in the same container, is no expert.
        count = len([child for child in experts.children() if own_children(child) or own_parameters(child)])
    else:
        count = _setting([*experts.modules(), *nearby, *configs], _COUNT_KEYS)
    return Fraction(chosen, count) if 0 < chosen < count else Fraction(1)


def _in_router_name(modules: Iterable[Module]) -> int:
    """The experts per token in a class name such as `NllbMoeTop2Router`, or 0. Some models say it nowhere else."""
    for module in modules:
        match = re.search(r"Top(?P<chosen>\d+)Router$", type(module).__name__)
        if match:
            return int(match["chosen"])
    return 0


def _setting(holders: Iterable[object], keys: Sequence[str]) -> int:
    """The first positive integer that a holder has under one of the keys, or 0."""
    for holder in holders:
        for key in keys:
            value = getattr(holder, key, None)
            if isinstance(value, int) and value > 0:
                return value
    return 0
