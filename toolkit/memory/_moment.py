"""One point of a step."""

from typing import NamedTuple


class Moment(NamedTuple):
    """The bytes of each kind."""

    phase: str
    weights: int
    gradients: int
    optimizer: int
    activations: int
    workspace: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.workspace


KINDS = Moment._fields[1:]
