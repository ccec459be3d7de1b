"""What the checks return."""

import textwrap
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from toolkit._base.results import Result, TabularResult
from toolkit._base.text import Table, counted
from toolkit.errors import CheckFailedError

Severity = Literal["error", "warning"]

_LINE_WIDTH = 100


class NotCheckedError(Exception):
    """A check does not apply, or could not be made. The message says why."""


@dataclass(frozen=True)
class Finding(Result):
    """One mistake in a run."""

    kind: str
    """Such as "stop-token". The manual lists them all."""
    severity: Severity
    """An "error" ruins the run. A "warning" is as certain, but may be mild or meant."""
    message: str
    """The evidence, what it will do to the model, and the likely fix."""

    def __str__(self) -> str:
        return Table((), (), "", self._lines()).text()

    def _lines(self) -> list[str]:
        paragraphs = self.message.split("\n")
        return [f"{self.severity}: {self.kind}", *(line for text in paragraphs for line in _wrapped(text, "  "))]


@dataclass(frozen=True, repr=False)
class CheckReport(TabularResult):
    """What was found, what was checked, and what was not."""

    findings: tuple[Finding, ...]
    """Errors come first."""
    checked: tuple[str, ...]
    """The kinds that were tested, whether or not they were found."""
    skipped: Mapping[str, str] = field(hash=False)
    """For each other kind, why it does not apply or could not be tested."""
    rows_read: int = 0
    """How many rows of the training data were read."""
    notes: tuple[str, ...] = ()
    """How much of the data that is, and what was assumed."""
    step_error: str | None = None
    """Why the step could not be run, if so. Then only the data was checked."""

    @property
    def ok(self) -> bool:
        """Whether anything could be checked, and no finding is an error."""
        return bool(self.checked) and all(finding.severity != "error" for finding in self.findings)

    def raise_if_failed(self) -> None:
        """Raise `CheckFailedError`, with the errors as its message, unless the report is `ok`."""
        if not self.ok:
            errors = [str(finding) for finding in self.findings if finding.severity == "error"]
            raise CheckFailedError("\n".join(errors) or str(self))

    def __repr__(self) -> str:
        kinds = [finding.kind for finding in self.findings]
        return f"CheckReport(ok={self.ok}, findings={kinds}, {len(self.checked)} checked, {len(self.skipped)} skipped)"

    def _table(self) -> Table:
        severities = [finding.severity for finding in self.findings]
        tally = " and ".join(counted(severities.count(severity), severity) for severity in dict.fromkeys(severities))
        lines = [f"{tally or 'Nothing found'} in {counted(len(self.checked), 'check')}; {len(self.skipped)} skipped"]
        if self.step_error:
            lines += _wrapped(f"The step could not be run, so the model was not checked: {self.step_error}")
        for finding in self.findings:
            lines += ["", *finding._lines()]
        lines.append("")
        found = {finding.kind for finding in self.findings}
        if passed := [kind for kind in self.checked if kind not in found]:
            lines += _wrapped(f"Passed: {', '.join(passed)}")
        kinds_by_reason = defaultdict(list)
        for kind, reason in self.skipped.items():
            kinds_by_reason[reason].append(kind)
        for reason, kinds in kinds_by_reason.items():
            lines += _wrapped(f"Skipped {', '.join(kinds)}: {reason}")
        return Table((), (), "", [*lines, *(line for note in self.notes for line in _wrapped(note))])

    def _repr_html_(self) -> str:
        lines = [line or " " for line in self._table().above]
        return f'<div style="white-space:pre-wrap">{Table((), (), "", lines).html()}</div>'


def _wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(text, _LINE_WIDTH, initial_indent=indent, subsequent_indent="  ", break_on_hyphens=False)
