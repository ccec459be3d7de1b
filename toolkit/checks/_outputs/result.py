"""What a comparison of two models' outputs finds, and how that is shown."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from toolkit._base.results import Result, TabularResult
from toolkit._base.text import Table, abridge, printable
from toolkit._names.patterns import fold, is_index

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Status = Literal["same", "first", "differs"]
_ROWS_BEFORE, _ROWS_AFTER = 4, 3


@dataclass(frozen=True)
class OutputRow(Result):
    """One tensor that both models compute.

    Attributes:
        module: Its module in the first model, where `""` is the model itself.
        tensor: Which of the module's tensors it is, such as `"output"`, `"input"` or `"gradient of weight"`.
        counterpart: Its module in the second model.
        error: The norm of the difference over the norm of the first's tensor, estimated from random projections.
        rounding: The error that rounding alone makes here.
        status: `"first"` for the difference that is blamed, and otherwise `"same"` or `"differs"`.
    """

    module: str
    tensor: str
    counterpart: str
    error: float
    rounding: float
    status: Status


@dataclass(frozen=True)
class OutputDiff(TabularResult):
    """What `compare_outputs` found.

    Attributes:
        module: The dotted name in the first model of the module that makes the difference, or None if there is none.
            It is `""` for the model's own `forward`.
        symptoms: What the difference looks like, where that can be told.
        outputs: A row for each output that was compared.
        rows: The activations in the order of the forward pass, and then any gradients in that of the backward pass.
        notes: What could not be compared.
    """

    module: str | None
    symptoms: tuple[str, ...]
    outputs: tuple[OutputRow, ...]
    rows: tuple[OutputRow, ...]
    notes: tuple[str, ...]

    @property
    def same(self) -> bool:
        """Whether the outputs, and the gradients if they were asked for, are equal up to rounding."""
        return self.module is None

    def plot(self) -> Figure:
        """The error and the rounding through the depth of the model."""
        from matplotlib import pyplot

        figure, axes = pyplot.subplots(figsize=(9, 4), layout="constrained")
        axes.spines[["top", "right"]].set_visible(False)
        axes.plot([row.rounding for row in self.rows], color="0.6", linewidth=1, label="rounding")
        bottom = min((row.rounding for row in self.rows if row.rounding), default=1e-7) / 10
        errors = [max(row.error, bottom) for row in self.rows]
        label = "difference (none at the bottom edge)" if bottom in errors else "difference"
        axes.plot(errors, ".", color="#3b6ea5", markersize=4, label=label, clip_on=False)
        for index, row in enumerate(self.rows):
            if row.status == "first":
                axes.axvline(index, color="#c0392b", linewidth=1, linestyle="--", label="first difference")
        axes.set_yscale("log")
        axes.set_ylim(bottom=bottom)
        axes.set(xlabel="tensor, in the order in which they are computed", ylabel="relative error")
        axes.set_title(printable(self._verdict()).replace("$", r"\$"), loc="left")
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
        return figure

    def _verdict(self) -> str:
        if self.module is None:
            return f"the same up to rounding, with {len(self.rows):,} tensors compared"
        part = "gradients" if all(row.status == "same" for row in self.outputs) and self._is_backward() else "models"
        return f"the {part} first differ in " + (self.module or "the model's own forward")

    def _is_backward(self) -> bool:
        return any(row.status == "first" and row.tensor.startswith("gradient") for row in self.rows)

    def _table(self) -> Table:
        lines = []
        index = next((index for index, row in enumerate(self.rows) if row.status == "first"), None)
        if index is not None:
            lines += _folded(self.rows[:index])[-_ROWS_BEFORE:]
            lines += _folded(self.rows[index : index + 1])
            lines += _folded(self.rows[index + 1 :])[:_ROWS_AFTER]
        lines += _folded(self.outputs)[:_ROWS_BEFORE]
        below = [*(f"looks like: {symptom}" for symptom in self.symptoms), *(f"note: {note}" for note in self.notes)]
        return Table(["", "module", "tensor", "error", "rounding"], lines, "<<<>>", [self._verdict()], below)


def _folded(rows: tuple[OutputRow, ...]) -> list[list[str]]:
    """A line for the same place in all layers, with its worst figures. Agreeing lines stand where they last occur."""
    groups: dict[object, list[OutputRow]] = defaultdict(list)
    for row in rows:
        key = tuple(None if is_index(part) else part for part in row.module.split(".")), row.tensor, row.status
        groups[key] = [*(groups.pop(key, []) if row.status == "same" else groups[key]), row]
    lines = []
    for group in groups.values():
        worst = max(group, key=lambda row: row.error)
        name = abridge(fold(row.module for row in group), 1) or "(model)"
        lines.append([worst.status, name, worst.tensor, f"{worst.error:.1e}", f"{worst.rounding:.1e}"])
    return lines
