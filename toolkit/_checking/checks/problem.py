"""What a check returns."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from toolkit._checking.run import Run


class Problem(NamedTuple):
    message: str  # the evidence, what it will do to the model, and the likely fix
    is_error: bool = True


Check: TypeAlias = Callable[[Run], Problem | None]
