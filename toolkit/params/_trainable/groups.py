"""Parameter groups for an optimizer: which parameters get weight decay, and at which rate each one learns."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from toolkit._backends.torch import dtensor, fsdp
from toolkit._base.arguments import check_number
from toolkit._base.warnings import warn_at_caller
from toolkit._inventory import Inventory, inventory
from toolkit._names.misfit import folded
from toolkit.errors import UnsupportedModelError
from toolkit.params._trainable.decay import exempt_from_decay
from toolkit.params._trainable.matching import NameIndex

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module


def parameter_groups(
    model: Module, *, weight_decay: float, no_decay: str | Iterable[str] = (), lr: Mapping[str, float] | None = None
) -> list[dict[str, Any]]:
    """Groups for an optimizer, with no weight decay on biases and norms. Each trainable tensor is in one group.

    >>> import torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 2, bias=False))
    >>> groups = parameter_groups(model, weight_decay=0.1, lr={"2": 1e-2})
    >>> [(len(group["params"]), group["weight_decay"], group.get("lr")) for group in groups]
    [(1, 0.1, None), (3, 0.0, None), (1, 0.1, 0.01)]
    >>> optimizer = torch.optim.AdamW(groups, lr=1e-3)

    Args:
        model: The outermost module, after freezing and sharding. Safe on one rank alone.
        weight_decay: The decay of all but biases, norms, other vectors, and what the model itself exempts.
        no_decay: Patterns, as for `freeze`, of more parameters to exempt.
        lr: Learning rates by pattern. Where one pattern lies within another, the narrower wins. Parameters that
            match none take the optimizer's rate.

    Returns:
        The groups that are not empty: first those at the optimizer's rate, and then those of each pattern in `lr` in
        alphabetical order, each time with decay and then without. Within a group, parameters are in the model's order.

    Raises:
        TypeError: `model` is not a module, a pattern is not a string, or a rate is not a number.
        ValueError: Nothing is trainable, a pattern matches nothing, or two patterns overlap with different rates.
        UnsupportedModelError: A layer is lazy, or FSDP1 has flattened parameters that need different settings.
    """
    weight_decay = check_number("weight_decay", weight_decay, allow_zero=True)
    if not isinstance(lr, Mapping | None):
        raise TypeError(f"lr is {lr!r}; expected rates by pattern. Give the default rate to the optimizer")
    rates = {pattern: check_number(f"lr[{pattern!r}]", rate, allow_zero=True) for pattern, rate in (lr or {}).items()}
    no_decay = [no_decay] if isinstance(no_decay, str) else list(no_decay)
    found = inventory(model)
    trained = [position for position, kind in enumerate(found.kinds) if kind.trainable and kind.tied_to is None]
    _check_trainable(found, trained)

    # A tied parameter has a position for each of its names, and the first stands for them all.
    tied = {kind: position for position, kind in enumerate(found.kinds) if kind.tensor is not None}
    firsts = {position: tied[kind.original] for kind, position in tied.items()}
    index = NameIndex(found.names if no_decay or rates else [])

    def parameters_at(positions: Iterable[int]) -> set[int]:
        return {firsts.get(position, position) for position in positions}

    exempt = parameters_at([*exempt_from_decay(found), *(index.find(no_decay) if no_decay else ())])
    matches = {pattern: parameters_at(index.find([pattern])) for pattern in rates}
    pattern_of = _narrowest_patterns(matches, rates, found)

    shards = dtensor.shards_of_gathered(model)
    members: dict[tuple[str | None, bool], list[Tensor]] = defaultdict(list)
    settings: dict[int, tuple[float | None, float]] = {}
    for position in trained:
        tensor, pattern, is_exempt = found.tensors[position], pattern_of.get(position), position in exempt
        setting = (None if pattern is None else rates[pattern], 0.0 if is_exempt else weight_decay)
        if id(tensor) not in settings:
            members[pattern, is_exempt].append(shards.get(id(tensor), tensor))
        if settings.setdefault(id(tensor), setting) != setting:
            raise UnsupportedModelError(
                f"FSDP has flattened {found.names[position]} into one tensor with parameters that need another weight "
                "decay or learning rate; wrap the model with use_orig_params=True"
            )
    return [
        {"params": members[pattern, is_exempt], "weight_decay": 0.0 if is_exempt else weight_decay}
        | ({} if pattern is None else {"lr": rates[pattern]})
        for pattern in (None, *sorted(rates))  # a saved optimizer knows its groups only by their order
        for is_exempt in (False, True)
        if (pattern, is_exempt) in members
    ]


def _check_trainable(found: Inventory, trained: list[int]) -> None:
    from torch.nn.parameter import is_lazy

    if not trained:
        raise ValueError("the model has no trainable parameters; unfreeze some first")
    unknown = [found.kinds[position] for position in trained if found.kinds[position].unknown]
    shapeless = [entry.name for entry in unknown if is_lazy(entry.tensor) or fsdp.is_flattened(entry.tensor)]
    if shapeless:
        raise UnsupportedModelError(
            f"the shapes of {folded(shapeless)} are unknown, so weights cannot be told from biases; "
            "run a lazy model forward once, and under FSDP pass the outermost wrapper"
        )


def _narrowest_patterns(
    matches: Mapping[str, set[int]], rates: Mapping[str, float], found: Inventory
) -> dict[int, str]:
    """The pattern that sets the rate of each parameter. The order of the patterns never decides a rate."""
    chosen: dict[int, str] = {}
    for pattern in sorted(matches, key=lambda pattern: (len(matches[pattern]), pattern)):
        trained = [position for position in sorted(matches[pattern]) if found.kinds[position].trainable]
        if not trained:
            warn_at_caller(f"lr has {pattern!r}, but all that it matches is frozen, and so in no group")
        rivals = {chosen[position] for position in trained if position in chosen}
        for rival in sorted(rivals):
            if rates[rival] != rates[pattern] and not matches[rival] < matches[pattern]:
                shared = [found.names[position] for position in trained if chosen.get(position) == rival]
                raise ValueError(
                    f"lr gives {folded(shared)} two rates, by {rival!r} and by {pattern!r}, and neither pattern lies "
                    "within the other. Remove one, or add a narrower pattern for the parameters that they share"
                )
        chosen |= {position: pattern for position in trained if position not in chosen}
    return chosen
