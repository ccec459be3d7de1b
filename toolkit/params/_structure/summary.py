"""A module's own `repr`, with counts.

A module may override its `repr`, so we parse the text instead of rebuilding it: a line's indent gives its parent, and
its key the child. torch prints a run of identical children once, so one line may stand for several modules.
"""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, NamedTuple

from toolkit._backends.torch.nn import own_children
from toolkit._backends.wrappers import is_wrapper
from toolkit._base.dtype_names import dtype_name
from toolkit._base.imports import default_group
from toolkit._base.text import Table, print_lines, printable
from toolkit._inventory import Entry, Inventory, inventory
from toolkit.distributed import get_rank
from toolkit.params._sources import unknown_notice
from toolkit.params._statistics import Statistics, gradient_of, measure, weight_of

if TYPE_CHECKING:
    from torch.nn import Module

# "  (mlp): MLP(", or for a run of identical children "  (0-31): 32 x Block(".
_CHILD_LINE = re.compile(r"(?P<indent> +)\((?:(?P<first>\d+)-(?P<last>\d+)\): \d+ x |(?P<key>.+?)\): )")


class _Printed(NamedTuple):
    """What one line of the `repr` stands for."""

    indent: int
    module: Module | None  # None for a parameter, which a ParameterList prints as if it were a child
    prefixes: list[str]  # of the parameter names under it: one for each block of the runs that it is in


def summary(model: Module, file: IO[str] | None = None, *, stats: bool = False) -> int:
    """Print the module's `repr` with a count on each module, on rank 0.

    >>> import sys, torch
    >>> summary(torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.ReLU()), sys.stdout)
    Sequential(  # 8 parameters
      (0): Linear(in_features=3, out_features=2, bias=True)  # 8
      (1): ReLU()  # 0
    )
    8

    Args:
        model: A module, however wrapped.
        file: Where to print; stderr by default.
        stats: Add the norm, minimum, maximum and dtype of each weight and gradient. That reads the values, so on a
            sharded model the call is then a collective.

    Returns:
        The number of parameters.

    Raises:
        TypeError: `model` is not a module.
    """
    found = inventory(model)
    file = sys.stderr if file is None else file
    statistics = ["", _statistics_table(found.parameters).text(file)] if stats else []
    if get_rank() == 0:
        print_lines([*_annotated(model, found), *statistics, *unknown_notice(found.unknown)], file)
    return found.total


def _annotated(model: Module, found: Inventory) -> Iterator[str]:
    entries_under: dict[str, list[Entry]] = defaultdict(list, {"": found.entries})
    for entry in found.entries:
        prefix = ""
        for part in entry.name.split("."):
            prefix += part + "."
            entries_under[prefix].append(entry)

    head, *lines = map(printable, repr(model).split("\n"))
    yield f"{head}  # {found.total:,} parameters"
    ancestors = [_Printed(indent=0, module=model, prefixes=[""])]
    for line in lines:
        match = _CHILD_LINE.match(line)
        if match is None:
            yield line
            continue
        while ancestors[-1].indent >= len(match["indent"]):
            ancestors.pop()
        child = _child(ancestors[-1], match)
        ancestors.append(child)
        count = _count([entries_under[prefix] for prefix in child.prefixes])
        yield f"{line}  # {count}"


def _child(parent: _Printed, line: re.Match[str]) -> _Printed:
    keys = [line["key"]]
    if line["first"]:
        keys = [str(index) for index in range(int(line["first"]), int(line["last"]) + 1)]
    module = None
    if parent.module is not None and keys[0] in own_children(parent.module):
        module = own_children(parent.module)[keys[0]]
    prefixes = parent.prefixes
    if parent.module is None or not is_wrapper(parent.module, keys[0]):
        prefixes = [f"{prefix}{key}." for prefix in prefixes for key in keys]
    return _Printed(len(line["indent"]), module, prefixes)


def _count(modules: list[list[Entry]]) -> str:
    """The count of one module, or of each of several that print alike, given the entries under each."""
    counts = []
    note = ""
    for entries in modules:
        originals = {entry.original for entry in entries}
        counts.append(sum(entry.numel for entry in originals))
        if not originals.issubset(entries):  # a parameter here was first met under another module
            note = " (shared)"
    if len(set(counts)) > 1:
        return f"{sum(counts):,} in all{note}"
    if len(counts) > 1 and counts[0]:
        return f"{len(counts)} × {counts[0]:,}{note}"
    return f"{counts[0]:,}{note}"


def _statistics_table(entries: list[Entry]) -> Table:
    group = default_group() if any(entry.shard for entry in entries) else None
    weights = measure(entries, weight_of, group)
    gradients = measure(entries, gradient_of, group)
    rows = []
    for entry, weight, gradient in zip(entries, weights, gradients, strict=True):
        gradient_dtype = _gradient_dtype(entry) if gradient else "-"
        rows.append([entry.name, entry.dtype, *_cells(weight), gradient_dtype, *_cells(gradient)])
    return Table(["name", "weight", "norm", "min", "max", "gradient", "norm", "min", "max"], rows, "<<>>><>>>")


def _cells(statistics: Statistics | None) -> list[str]:
    return ["-"] * 3 if statistics is None else [f"{value:.4g}" for value in statistics]


def _gradient_dtype(entry: Entry) -> str:
    local = gradient_of(entry)  # None if only other ranks hold any of it
    return entry.dtype if local is None else dtype_name(local.dtype)
