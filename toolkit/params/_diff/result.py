"""What a comparison of two sets of parameters finds, and how that is shown."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from toolkit._base.results import Result, TabularResult
from toolkit._base.text import Table
from toolkit._names.patterns import fold_with_members

Status = Literal["changed", "reshaped", "added", "removed", "unchanged"]
_STATUSES: tuple[Status, ...] = ("changed", "reshaped", "added", "removed", "unchanged")


@dataclass(frozen=True)
class DiffRow(Result):
    """One tensor in a `ParameterDiff`. What a side lacks is None.

    Attributes:
        largest_difference: The most that an element moved; NaN if one became or ceased to be NaN. For a tensor that
            gained or lost rows, it covers the rows that both sides have.
        relative_difference: The norm of the difference over the norm of `before`, for the same elements.
    """

    name: str
    status: Status
    shape_before: tuple[int, ...] | None
    shape_after: tuple[int, ...] | None
    dtype_before: str | None
    dtype_after: str | None
    largest_difference: float | None = None
    relative_difference: float | None = None

    @property
    def is_converted(self) -> bool:
        """Whether both sides have it, in different dtypes."""
        return None not in (self.dtype_before, self.dtype_after) and self.dtype_before != self.dtype_after


@dataclass(frozen=True, repr=False)
class ParameterDiff(TabularResult):
    """What `compare_parameters` found. A name is either changed, unchanged, added, removed or reshaped."""

    # An item for each tensor. Making a row takes longer than comparing two small tensors, so those that differ only
    # in name share a nameless row until `rows` is read.
    _all_names: tuple[str, ...]
    _findings: tuple[DiffRow, ...]
    notes: tuple[str, ...] = ()
    """The prefixes that were ignored, and the entries of a training checkpoint that were left out."""

    @property
    def rows(self) -> tuple[DiffRow, ...]:
        """A row for each tensor."""
        return self._rows

    @functools.cached_property
    def _rows(self) -> tuple[DiffRow, ...]:
        return tuple(replace(row, name=name) for name, row in self._pairs())

    def _pairs(self) -> Iterator[tuple[str, DiffRow]]:
        return zip(self._all_names, self._findings, strict=True)

    def __repr__(self) -> str:
        return f"ParameterDiff({self._summary()})"

    @property
    def changed(self) -> tuple[str, ...]:
        """The names whose values differ by more than the rounding of a cast."""
        return self._names("changed")

    @property
    def unchanged(self) -> tuple[str, ...]:
        return self._names("unchanged")

    @property
    def added(self) -> tuple[str, ...]:
        return self._names("added")

    @property
    def removed(self) -> tuple[str, ...]:
        return self._names("removed")

    @property
    def reshaped(self) -> tuple[str, ...]:
        return self._names("reshaped")

    @property
    def converted(self) -> tuple[str, ...]:
        """The names whose dtype differs, whatever else is true of them."""
        return tuple(name for name, row in self._pairs() if row.is_converted)

    @property
    def same(self) -> bool:
        """Whether nothing differs, not even a dtype."""
        return all(row.status == "unchanged" and not row.is_converted for row in self._findings)

    def _names(self, status: Status) -> tuple[str, ...]:
        return tuple([name for name, row in self._pairs() if row.status == status])

    def _summary(self) -> str:
        counts = {status: len(self._names(status)) for status in _STATUSES}
        summary = ", ".join(f"{count:,} {status}" for status, count in counts.items() if count) or "no tensors"
        return f"{summary}; {len(self.converted):,} in another dtype" if self.converted else summary

    def _table(self) -> Table:
        summary = self._summary()
        notes = [f"note: {note}" for note in self.notes]
        if self.same:
            return Table([], [], "", above=[*notes, f"the same: {summary}"])

        groups: dict[tuple[Status, str], dict[str, DiffRow]] = defaultdict(dict)
        for name, row in sorted(self._pairs(), key=lambda pair: _rank(pair[1])):
            groups[row.status, _detail(row)][name] = row
        lines = []
        for (status, detail), rows in groups.items():
            for pattern, names in fold_with_members(rows).items():
                largest = _worst([rows[name].largest_difference for name in names])
                relative = _worst([rows[name].relative_difference for name in names])
                lines.append([status, pattern, f"{len(names):,}", largest, relative, detail])
        header = ["", "name", "tensors", "largest", "relative", ""]
        return Table(header, lines, "<<>>><", below=[*notes, summary])


def _rank(row: DiffRow) -> tuple[int, bool]:
    return _STATUSES.index(row.status), not row.is_converted


def _detail(row: DiffRow) -> str:
    parts = []
    if row.status == "reshaped":
        parts.append(f"{_shape(row.shape_before)} → {_shape(row.shape_after)}")
        if row.largest_difference is not None:
            parts.append("shared rows changed" if row.largest_difference else "shared rows unchanged")
    if row.is_converted:
        parts.append(f"{row.dtype_before} → {row.dtype_after}")
    return ", ".join(parts)


def _shape(shape: tuple[int, ...] | None) -> str:
    return " × ".join(map(str, shape)) if shape else "scalar"


def _worst(differences: list[float | None]) -> str:
    """The largest of some differences as text, and nothing if none is above zero."""
    moved = [difference for difference in differences if difference]
    if any(map(math.isnan, moved)):
        return "nan"
    return f"{max(moved):.3g}" if moved else ""
