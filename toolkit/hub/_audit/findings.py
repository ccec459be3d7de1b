"""What the checks have found so far."""

import enum
from collections import Counter
from dataclasses import dataclass, field

from toolkit.errors import HubError
from toolkit.hub._formats import UnreadableFileError


class Use(enum.Flag):
    """What a save can be good for."""

    LOADING = enum.auto()
    RESUMING = enum.auto()
    BOTH = LOADING | RESUMING


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_conclusive: bool = True
    files: int = 0
    hashed: int = 0
    has_weights: bool = False
    has_training_state: bool = False
    loaded_shapes: Counter[tuple[int, ...]] = field(default_factory=Counter)
    """The shapes of the weights once they are loaded, as when experts are fused. An optimizer saw these."""
    ruled_out: Use = Use(0)  # noqa: RUF009 (a flag is immutable)

    def add_problem(self, problem: str, prevents: Use = Use.BOTH) -> None:
        self.problems.append(problem)
        self.ruled_out |= prevents

    def add_error(self, error: HubError, prevents: Use = Use.BOTH) -> None:
        if isinstance(error, UnreadableFileError):
            self.cannot_check(str(error), prevents)
        else:
            self.add_problem(str(error), prevents)

    def cannot_check(self, reason: str, prevents: Use = Use.BOTH) -> None:
        """Something that the verdict depends on could not be checked."""
        self.notes.append(reason)
        self.is_conclusive = False
        self.ruled_out |= prevents
