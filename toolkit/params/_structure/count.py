"""The totals."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from toolkit._base.results import TabularResult
from toolkit._base.text import Table, abridge, format_bytes, print_lines
from toolkit._names.patterns import fold
from toolkit.distributed import get_rank
from toolkit.params._sources import (
    UNQUANTISED_NOTICE,
    ModelLike,
    built_if_config,
    described,
    inventory_of,
    unknown_notice,
)
from toolkit.params._structure.training_state import training_state_prefixes

if TYPE_CHECKING:
    from torch.nn import Module


@dataclass(frozen=True)
class ParameterCount(TabularResult):
    """A whole model's parameters, unsharded and unpacked, with tied ones counted once."""

    total: int
    trainable: int
    active: int
    """`total` less the experts that a token is not routed to. The embedding and any vision tower are in it."""
    bytes: int
    """The whole model's parameter storage, with quantisation scales."""
    local_bytes: int
    """This rank's share of `bytes`."""
    buffer_bytes: int
    by_dtype: dict[str, int]
    """Elements by the type that they are stored in, such as `"bfloat16"` or `"nf4"`, largest first."""
    unknown: tuple[str, ...]
    """Weights whose true size cannot be told, counted as stored: lazy, in an unknown format, or split over ranks."""
    training_state: tuple[tuple[str, int], ...] = ()
    """The name and size of each other group of tensors in a checkpoint, such as the optimizer's. None is counted."""
    dense_experts: tuple[str, ...] = ()
    """Modules of experts that are counted as fully active, because no `top_k` below their number was found."""
    before_quantisation: bool = False
    """Whether `bytes` and `by_dtype` leave out the `quantization_config` of the config that was counted."""

    @property
    def frozen(self) -> int:
        return self.total - self.trainable

    def _table(self) -> Table:
        counts = {"total": self.total, "trainable": self.trainable, "frozen": self.frozen}
        if self.active != self.total:
            counts["active per token"] = self.active
        for dtype, count in self.by_dtype.items():
            counts[f"in {dtype}"] = count
        rows = [[label, f"{count:,}", f"{count / (self.total or 1):.2%}"] for label, count in counts.items()]
        memory = f"memory: {format_bytes(self.bytes)}"
        if self.local_bytes != self.bytes:
            memory += f" ({format_bytes(self.local_bytes)} on this rank)"
        if self.buffer_bytes:
            memory += f", and {format_bytes(self.buffer_bytes)} of buffers"
        beside = [f"not counted: {elements:,} values of {group}" for group, elements in self.training_state]
        if self.before_quantisation:
            beside.append(UNQUANTISED_NOTICE)
        if self.dense_experts:
            beside.append(f"counted as fully active, since no top_k was found: {abridge(fold(self.dense_experts), 4)}")
        return Table(["", "parameters", "share"], rows, "<>>", below=[memory, *beside, *unknown_notice(self.unknown)])


def count_parameters(model: ModelLike) -> ParameterCount:
    """Count the parameters of a module, a state dict, a checkpoint's headers or a config. Safe on one rank alone.

    >>> import torch
    >>> count = count_parameters(torch.nn.Linear(3, 2))
    >>> count.total, count.bytes, count.by_dtype
    (8, 32, {'float32': 8})

    Args:
        model: A module, however wrapped, or names mapped to anything with a `shape` and a `dtype`. Or a
            transformers config, as an object, a dict, a file or its folder: then the model that it describes is built
            on the meta device, unquantised.

    Returns:
        The counts and sizes of the whole model. In a training checkpoint, the optimizer's tensors are set apart.

    Raises:
        TypeError: `model` is none of those.
        UnsupportedModelError: transformers cannot build the model of a config.
    """
    model, before_quantisation = built_if_config(model)
    training_state: Counter[str] = Counter()
    if isinstance(model, Mapping):
        tensors = described(model)
        groups = training_state_prefixes(tensors)
        for entry in inventory_of({name: tensors[name] for name in groups}).parameters:
            training_state[groups[entry.name]] += entry.numel
        model = {name: value for name, value in tensors.items() if name not in groups}
    found = inventory_of(model)
    by_dtype: dict[str, int] = defaultdict(int)
    trainable = size = local_size = 0
    for kind, count in found.tally.items():
        by_dtype[kind.dtype] += count * kind.numel
        size += count * kind.bytes
        local_size += count * kind.local_bytes
        if kind.trainable:
            trainable += count * kind.numel
    return ParameterCount(
        total=found.total,
        trainable=trainable,
        active=found.active,
        bytes=size,
        local_bytes=local_size,
        buffer_bytes=found.buffer_bytes,
        by_dtype=dict(Counter(by_dtype).most_common()),
        unknown=found.unknown,
        training_state=tuple(training_state.items()),
        dense_experts=found.dense_experts,
        before_quantisation=before_quantisation,
    )


def print_trainable_params(model: Module) -> None:
    """Print how many parameters are trainable, in one line, on rank 0.

    >>> import torch
    >>> model = torch.nn.Linear(3, 2)
    >>> model.weight.requires_grad = False
    >>> print_trainable_params(model)
    trainable params: 2 || all params: 8 || trainable%: 25.0000

    Args:
        model: A module, however wrapped, or a mapping that `count_parameters` takes.

    Raises:
        TypeError: `model` is neither a module nor such a mapping.
    """
    count = count_parameters(model)
    if get_rank() == 0:
        share = 100 * count.trainable / (count.total or 1)
        line = f"trainable params: {count.trainable} || all params: {count.total} || trainable%: {share:.4f}"
        print_lines([line, *unknown_notice(count.unknown)])
