"""Comparing two sets of parameters.

Both sides are read a piece at a time, so memory does not follow the size of a checkpoint, or even of one tensor.
Pieces whose bytes are equal cost no arithmetic, which is the usual case for frozen layers. For a small tensor the calls
into torch cost more than the work, so those of one shape are stacked and compared together.
"""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from toolkit._base.dtype_names import dtype_name
from toolkit._base.imports import is_module
from toolkit._names.renames import Rename
from toolkit.distributed import get_rank
from toolkit.params._diff.alignment import find_entries, find_prefixes, mostly_agree
from toolkit.params._diff.distance import EQUAL, Difference, are_identical, measure, measure_stacked, paired
from toolkit.params._diff.result import DiffRow, ParameterDiff, Status
from toolkit.params._diff.side import Side

if TYPE_CHECKING:
    from torch.nn import Module

_SMALL_ELEMENTS = 2**16
_STACK_ELEMENTS = 2**16  # two stacks and their difference fit in a core's cache


def compare_parameters(
    before: Module | Mapping[str, object],
    after: Module | Mapping[str, object],
    *,
    rename: Rename | None = None,
    tolerance: float = 0.0,
    key: str | None = None,
) -> ParameterDiff:
    """Which tensors changed, and by how much; and which were added, removed or reshaped.

    >>> import copy, torch
    >>> model = torch.nn.Linear(4, 4)
    >>> start = copy.deepcopy(model.state_dict())
    >>> model.bias.data += 1
    >>> diff = compare_parameters(start, model)
    >>> diff.changed, diff.unchanged
    (('bias',), ('weight',))

    The model is found inside a training checkpoint. The prefixes of DDP, `torch.compile` and peft are mentioned, but
    are no difference, nor is a tied head that one side leaves out. NaN equals NaN. With a sharded model on either side
    this is a collective: every rank has to call it.

    Args:
        before: A module, or tensors or arrays by name, which may be nested. `hub.open_checkpoint` gives a mapping
            that is read without loading it.
        after: The same.
        rename: Parts of the names in `before` and their replacements, such as `{"backbone": "encoder"}`. Or a function
            that gives each new name, or None to leave a tensor out.
        tolerance: A tensor is unchanged if no element moved by more than this.
        key: The dotted name of the entry that holds the weights, on each side that has it.

    Returns:
        A row for each tensor, saved buffers included, under its name in the bare model.

    Raises:
        TypeError: A side is neither a module nor a mapping that holds values.
        ValueError: A tensor is on the meta device, and so has no values; neither side has a tensor, or the entry
            `key`; or several entries of a checkpoint fit the other side.
    """
    if not tolerance >= 0:
        raise ValueError(f"tolerance is {tolerance}; expected 0 or more")
    old = Side(before, "before", rename)
    new = Side(after, "after", None, old)
    if not (old.names or new.names):
        raise ValueError("neither side has a tensor or an array to compare")
    notes = _align(old, new, key)
    common = list(old.names) if old.names is new.names else [name for name in old.names if name in new.names]
    if is_module(before) != is_module(after) and common and all(old.shares_memory(new, name) for name in common):
        warnings.warn(
            "the state dict shares its memory with the model, so it follows every update and cannot differ. "
            "To compare with an earlier state, take copy.deepcopy(model.state_dict())",
            stacklevel=2,
        )
    small = _compare_small(common, old, new, tolerance)
    others = _with_progress([name for name, row in zip(common, small, strict=True) if row is None], old)
    compared = iter([_compare(name, old, new, tolerance) for name in others])
    rows = [row or next(compared) for row in small]
    removed, added = old.beyond(common), new.beyond(common)
    rows += [DiffRow("", "removed", old.shape(name), None, old.dtype(name), None) for name in removed]
    rows += [DiffRow("", "added", None, new.shape(name), None, new.dtype(name)) for name in added]
    return ParameterDiff((*common, *removed, *added), tuple(rows), tuple(notes))


def _align(old: Side, new: Side, key: str | None) -> list[str]:
    """Narrow each side to its model. Returns notes on what was ignored."""
    entries = find_entries(old.shapes(), new.shapes(), key) if key else ("", "")
    notes = [*old.enter(entries[0], is_chosen=True), *new.enter(entries[1], is_chosen=True)]
    if old.names is new.names:
        return notes
    if not mostly_agree(old.names, new.names):
        prefixes = find_prefixes(old.shapes(), new.shapes())
        notes += [*old.enter(prefixes[0], is_chosen=False), *new.enter(prefixes[1], is_chosen=False)]
    respelled = [name for name, full in old.names.items() if new.names.get(name, full) != full]
    return [*old.note_prefixes(respelled), *new.note_prefixes(respelled), *notes]


def _with_progress(names: list[str], side: Side) -> Iterator[str]:
    from tqdm.auto import tqdm

    sizes = [math.prod(side.shape(name)) for name in names]
    hidden = None if get_rank() == 0 else True  # None: wherever stderr is not a terminal
    total = sum(sizes)
    with tqdm(desc="Comparing", total=total, unit="", unit_scale=True, delay=1, leave=False, disable=hidden) as bar:
        for name, size in zip(names, sizes, strict=True):
            yield name
            bar.update(size)


def _compare_small(names: list[str], old: Side, new: Side, tolerance: float) -> list[DiffRow | None]:
    """A nameless row for each small tensor that is plain, in memory and alike on both sides; None for any other."""
    import torch

    plain = {torch.Tensor, torch.nn.Parameter}
    befores, afters = old.described(names), new.described(names)
    alike = defaultdict(list)
    for position, (before, after) in enumerate(zip(befores, afters, strict=True)):
        if type(before) in plain and type(after) in plain and (dtype := before.dtype) is after.dtype:
            alike[before.shape, dtype].append(position)
    rows: list[DiffRow | None] = [None] * len(names)
    for (shape, dtype), positions in alike.items():
        if not 0 < shape.numel() <= _SMALL_ELEMENTS:
            continue
        description = (tuple(shape), tuple(shape), dtype_name(dtype), dtype_name(dtype))
        unchanged = DiffRow("", "unchanged", *description, 0.0, 0.0)
        count = max(1, _STACK_ELEMENTS // shape.numel())
        for start in range(0, len(positions), count):
            some = positions[start : start + count]
            measured = measure_stacked([befores[at] for at in some], [afters[at] for at in some])
            for position, distances in zip(some, measured, strict=False):
                if distances is EQUAL:
                    rows[position] = unchanged
                elif distances is not None:
                    status: Status = "changed" if distances[0] > tolerance else "unchanged"
                    rows[position] = DiffRow("", status, *description, *distances)
    return rows


def _compare(name: str, old: Side, new: Side, tolerance: float) -> DiffRow:
    before, after = old.shape(name), new.shape(name)
    description = (before, after, old.dtype(name), new.dtype(name))
    has_same_rows = len(before) == len(after) and before[1:] == after[1:]
    if not has_same_rows or (before != after and 0 in before + after):
        return DiffRow("", "reshaped", *description)

    # The rows that both have come first in both, so the comparison just ends with the shorter side.
    if are_identical(paired(old.pieces(name), new.pieces(name))):
        difference = Difference(largest=0.0, relative=0.0, is_changed=False)
    else:
        difference = measure(paired(old.pieces(name), new.pieces(name)))
    status: Status = "changed" if difference.is_changed and not difference.largest <= tolerance else "unchanged"
    if before != after:
        status = "reshaped"
    return DiffRow("", status, *description, difference.largest, difference.relative)
