"""Comparing the optimizers' parameters with the model's trainable ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, SupportsFloat

from toolkit._backends import deepspeed
from toolkit._backends.torch import dtensor
from toolkit._backends.wrappers import optimizer_layers
from toolkit._base.imports import default_group
from toolkit._base.results import Result, TabularResult
from toolkit._base.text import Table, abridge, counted
from toolkit._inventory import Inventory, inventory
from toolkit._names.patterns import fold

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module
    from torch.optim import Optimizer

_MOST_PATTERNS = 24  # printed for one group


@dataclass(frozen=True)
class OptimizerGroup(Result):
    """One of an optimizer's parameter groups. A setting that the optimizer does not have is `None`."""

    optimizer: str
    """The name of the optimizer's class."""
    lr: float | None
    weight_decay: float | None
    tensors: int
    """How many of the model's parameters the group holds."""
    parameters: int
    """Their total size, before sharding."""
    patterns: tuple[str, ...]
    """Their names, folded as `pretty_print_trainable_parameters` does."""


@dataclass(frozen=True, repr=False)
class OptimizerReport(TabularResult):
    """The optimizers' groups, and where they and the model disagree."""

    groups: tuple[OptimizerGroup, ...]
    missing: tuple[str, ...]
    """Trainable parameters that no optimizer holds, and that therefore never move."""
    frozen: tuple[str, ...]
    """Frozen parameters that an optimizer holds. It moves them for as long as they have a gradient."""
    foreign: int
    """How many tensors the optimizers hold that are not the model's."""
    repeated: tuple[str, ...]
    """Parameters that are held more than once, and so are stepped more than once."""

    @property
    def ok(self) -> bool:
        """Whether the optimizers hold each trainable parameter once, and nothing else."""
        return not (self.missing or self.frozen or self.foreign or self.repeated)

    def __repr__(self) -> str:
        counts = f"{len(self.missing)} missing, {len(self.frozen)} frozen, {self.foreign} foreign"
        return f"OptimizerReport(ok={self.ok}, {counted(len(self.groups), 'group')}, {counts})"

    def _table(self) -> Table:
        rows = []
        for number, group in enumerate(self.groups):
            first, *others = group.patterns[:_MOST_PATTERNS] or ["-"]
            if len(group.patterns) > _MOST_PATTERNS:
                others.append(f"and {len(group.patterns) - _MOST_PATTERNS:,} more, in .groups[{number}].patterns")
            settings = ["-" if value is None else f"{value:.4g}" for value in (group.lr, group.weight_decay)]
            rows.append([f"{number} {group.optimizer}", *settings, f"{group.parameters:,}", first])
            rows += [["", "", "", "", pattern] for pattern in others]
        return Table(["group", "lr", "weight decay", "parameters", "names"], rows, "<>>><", above=self._findings())

    def _findings(self) -> list[str]:
        faults = {
            "trainable, but in no optimizer": self.missing,
            "frozen, but in an optimizer": self.frozen,
            "held more than once": self.repeated,
        }
        lines = [f"{fault} ({len(names)}): {abridge(fold(names), 4)}" for fault, names in faults.items() if names]
        if self.foreign:
            lines.append(
                f"not the model's ({self.foreign}): if the model was resized, wrapped or sharded "
                "after the optimizer was made, make the optimizer again"
            )
        return lines or ["ok: every trainable parameter is held once, and nothing else is"]


def optimizer_report(model: Module, optimizer: Optimizer | Iterable[Optimizer]) -> OptimizerReport:
    """Check that the optimizer trains what the model says is trainable. Safe on one rank alone.

    >>> import torch
    >>> model = torch.nn.Linear(3, 2)
    >>> print(optimizer_report(model, torch.optim.AdamW([model.weight])))
    trainable, but in no optimizer (1): bias
    group       lr  weight decay  parameters  names
    0 AdamW  0.001          0.01           6  weight

    Args:
        model: The outermost module: under FSDP or DeepSpeed, the wrapper.
        optimizer: An optimizer, or a list or dict of them. Accelerate, Lightning or DeepSpeed may have wrapped them.

    Returns:
        The groups of all the optimizers in order, and the disagreements.

    Raises:
        TypeError: `model` is not a module, or `optimizer` is none of those.
    """
    found = inventory(model)
    names, kinds = found.names, found.kinds
    shards = dtensor.shards_of_gathered(model)
    parameters = [position for position, kind in enumerate(kinds) if kind.tied_to is None]
    positions_of: dict[int, tuple[int, ...]] = {}  # an FSDP1 flat parameter is the tensor of several
    for position in parameters:
        tensor = found.tensors[position]
        stepped = id(shards.get(id(tensor), tensor))
        positions_of[stepped] = (*positions_of.get(stepped, ()), position)

    groups = []
    times_held: Counter[int] = Counter()
    foreign = set()
    for kind, settings, tensors in _groups(model, optimizer):
        held = [position for key in map(id, tensors) for position in positions_of.get(key, ())]
        times_held.update(held)
        foreign |= set(map(id, tensors)).difference(positions_of)
        groups.append(_describe(kind, settings, found, list(dict.fromkeys(held))))
    return OptimizerReport(
        groups=tuple(groups),
        missing=tuple(names[at] for at in parameters if at not in times_held and kinds[at].trainable),
        frozen=tuple(names[at] for at in parameters if not kinds[at].trainable and at in times_held),
        foreign=len(foreign),
        repeated=tuple(names[at] for at in sorted(at for at, times in times_held.items() if times > 1)),
    )


def _groups(model: Module, given: object) -> Iterator[tuple[str, Mapping[str, SupportsFloat | None], list[Tensor]]]:
    """For each group, the name of its optimizer's class, its settings, and the tensors that it was given."""
    owner = deepspeed.optimizer_of(model) if default_group() is not None else None
    for optimizer in _as_list(given):
        layers = optimizer_layers(optimizer)
        innermost = layers[-1]
        if not hasattr(innermost, "param_groups"):
            raise TypeError(f"expected an optimizer, or a list or dict of them, got {type(optimizer).__name__}")
        if owner is not None and optimizer_layers(owner)[-1] is innermost:
            layers.append(owner)  # the user kept the optimizer that they gave to DeepSpeed, and not its wrapper
        originals = deepspeed.original_groups(layers)
        for number, group in enumerate(innermost.param_groups):
            tensors = group["params"] if originals is None else originals.get(number, [])
            yield type(innermost).__name__, group, tensors


def _as_list(given: object) -> list[object]:
    if isinstance(given, Mapping):
        return list(given.values())
    if isinstance(given, Iterable) and not hasattr(given, "param_groups"):
        return list(given)
    return [given]


def _describe(
    kind: str, settings: Mapping[str, SupportsFloat | None], found: Inventory, held: list[int]
) -> OptimizerGroup:
    lr = settings.get("lr")  # a tensor in a capturable optimizer, and None in Adafactor with relative steps
    weight_decay = settings.get("weight_decay")
    return OptimizerGroup(
        optimizer=kind,
        lr=None if lr is None else float(lr),
        weight_decay=None if weight_decay is None else float(weight_decay),
        tensors=len(held),
        parameters=sum([found.kinds[position].numel for position in held]),
        patterns=tuple(fold(map(found.names.__getitem__, held))),
    )
