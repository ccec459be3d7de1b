"""The table of a parameter tree, with identical blocks folded so that a deep model fits a screen.

Numbered siblings that would print alike form a group, which gets one row. Only the group's first member is walked,
and the numbers below it are multiplied by `copies`: how many such subtrees the row stands for.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from toolkit._base.arguments import as_integer
from toolkit._base.text import Table, format_bytes
from toolkit._names.patterns import format_indices, is_index
from toolkit.params._sources import unknown_notice
from toolkit.params._structure.nodes import Subtree, leaves

_LONGEST_LABEL = 24  # characters; the layers of a hybrid model alternate, so their indices form no short range


class _Row(NamedTuple):
    label: str
    subtree: Subtree
    copies: int


class _Place(NamedTuple):
    """What a group inherits from the rows above it."""

    copies: int
    levels: float  # how many more parts of a name are shown below the group's own
    branch: str  # what its row starts with
    indent: str  # what the rows below it start with


def outline_table(root: Subtree, root_name: str | None, max_level: int | None) -> Table:
    levels = math.inf if max_level is None else as_integer(max_level)
    if levels is None or levels < 0:
        raise ValueError(f"max_level is {max_level!r}; expected a whole number from 0, or None for every level")
    rows = [*_rows(root, levels), _Row(root_name or "total", root, copies=1)]
    header = ["name", "shape" if any(row.subtree.leaf for row in rows) else "", "parameters", "share", "memory"]
    if root.has_frozen:
        header.append("trainable")
    align = "<<".ljust(len(header), ">") + "<"  # the last column, which has no heading, is for notes
    unknown = [name for name, leaf in leaves(root, root_name) if leaf.unknown] if root.has_unknown else []
    return Table([*header, ""], [_cells(row, root) for row in rows], align, below=unknown_notice(unknown))


def _rows(root: Subtree, levels: float) -> Iterator[_Row]:
    top = _Place(copies=1, levels=levels - 1, branch="", indent="")
    stack = [(group, top) for group in reversed(_groups(root, levels))]
    while stack:
        (label, subtree, repeats), place = stack.pop()
        levels = place.levels
        below = _groups(subtree, levels)
        # A node with one group of children would repeat its numbers on the next row, so their names are joined.
        while len(below) == 1 and not subtree.leaf:
            only = below[0]
            label += f".{only.label}"
            subtree = only.subtree
            repeats *= only.copies
            levels -= 1
            below = _groups(subtree, levels)
        if repeats > 1:
            label += f" ×{repeats}"
        copies = place.copies * repeats
        yield _Row(place.branch + label, subtree, copies)
        for group in reversed(below):
            fork, trunk = ("└ ", "  ") if group is below[-1] else ("├ ", "│ ")
            stack.append((group, _Place(copies, levels - 1, place.indent + fork, place.indent + trunk)))


def _groups(subtree: Subtree, levels: float) -> list[_Row]:
    """A row for each group of the children, as if they were at the top; none if no more `levels` are to be shown."""
    if levels <= 0:
        return []
    groups: dict[int | str, list[str]] = defaultdict(list)
    for name, child in subtree.children.items():
        groups[child.form if is_index(name) else name].append(name)
    return [_Row(_label(names), subtree.children[names[0]], len(names)) for names in groups.values()]


def _label(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    label = format_indices(map(int, names))
    runs = label.split(",")
    if len(label) <= _LONGEST_LABEL or len(runs) < 4:
        return label
    return ",".join([*runs[:2], "…", runs[-1]])


def _cells(row: _Row, root: Subtree) -> list[str]:
    label, subtree, copies = row
    shape = ""
    if subtree.leaf:
        shape = " × ".join(map(str, subtree.leaf.shape)) or "scalar"
    count = copies * subtree.parameters
    cells = [label, shape, f"{count:,}", f"{count / (root.parameters or 1):.1%}", format_bytes(copies * subtree.bytes)]
    if root.has_frozen:
        cells.append("frozen" if count and not subtree.trainable else f"{copies * subtree.trainable:,}")
    return [*cells, _note(subtree)]


def _note(subtree: Subtree) -> str:
    """Why a row's count is lower than it looks."""
    if subtree.leaf and subtree.leaf.unknown:
        return "size unknown"
    if subtree.parameters and not subtree.leaf:
        return ""
    tied_to = (leaf.tied_to for _, leaf in leaves(subtree) if leaf.tied_to)
    first_two = list(itertools.islice(tied_to, 2))
    if not first_two:
        return ""
    others = ", …" if len(first_two) > 1 else ""
    return f"shared with {first_two[0]}{others}"
