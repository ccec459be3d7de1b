"""What `load_weights` did."""

from dataclasses import dataclass, field

from toolkit._base.results import TabularResult
from toolkit._base.text import Table, counted
from toolkit._names.misfit import Mismatches, describe_mismatches, folded


@dataclass(frozen=True)
class LoadReport(TabularResult):
    """How a checkpoint fitted a model. Its printout folds repeated layers.

    >>> print(LoadReport(loaded=("0.weight",), missing=("0.bias", "1.bias")))
    1 of 3 tensors loaded
      missing from the checkpoint: [0-1].bias

    Attributes:
        loaded: The names in the model's state dict that got values, tied ones too.
        missing: Those for which the checkpoint has nothing.
        unexpected: The saved weights that the model does not have.
        mismatched: By the model's name, the saved shape and the model's shape, where they differ.
        ignored: The checkpoint's other tensors, such as an optimizer's.
        rename: A `rename=` that would make more of the names agree, if one was found.
        notes: The prefixes that were stripped, and anything else to know.
    """

    loaded: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    unexpected: tuple[str, ...] = ()
    mismatched: Mismatches = field(default_factory=dict)
    ignored: tuple[str, ...] = ()
    rename: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def _table(self) -> Table:
        total = len(self.loaded) + len(self.missing) + len(self.mismatched)
        lines = [f"{len(self.loaded):,} of {counted(total, 'tensor')} loaded", *details(self)]
        return Table([], [], "", lines)


def details(report: LoadReport) -> list[str]:
    parts = {
        "missing from the checkpoint": folded(report.missing, 8),
        "not in the model": folded(report.unexpected, 8),
        "of another shape": describe_mismatches(report.mismatched),
        "ignored": folded(report.ignored, 3),
        "these names would agree with": f"rename={report.rename}" if report.rename else "",
    }
    return [f"  {title}: {text}" for title, text in parts.items() if text] + [f"  note: {n}" for n in report.notes]
