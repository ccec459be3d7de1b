"""What is kept of one pass of a model: sketches of its activations and gradients, and what each was made from."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from toolkit.checks._outputs.sketch import Array, Sketch
from toolkit.checks._outputs.ties import Ties

Place = tuple[str, str, int]  # a module's name, "input" or "output", and how many such tensors it had before


@dataclass(eq=False)
class Gradient:
    """The gradient of one input, output or parameter of a module's call."""

    module: str  # whose backward pass made it
    place: tuple[str, str]  # a module, and "input", "output" or a parameter's name
    of: Sketch
    is_leaf: bool
    caller: str | None = None  # of the module that holds it, if it is a parameter
    sketch: Sketch | None = None
    lines: Array | None = None  # only for a parameter: see `lines_of`
    jittered_lines: Array | None = None
    order: int = 0
    rounding: float = 0.0


@dataclass(eq=False)
class Activation:
    index: int
    module: str  # whose code made it
    places: list[Place]  # where it was seen, the first place first
    parents: frozenset["Activation"] = field(repr=False)
    sketch: Sketch
    rounding: float  # the relative error that is to be expected here
    weight_dims: int = 0  # of its module, which tell a projection from a norm
    gradients: list[Gradient] = field(default_factory=list)
    senders: list[str] = field(default_factory=list)  # for each place, the module whose code passed it there


@dataclass
class Recording:
    roots: Mapping[str, float]  # the outputs from which the backward pass starts, each with a loss scale
    ties: Ties
    leading_axes: dict[frozenset[int], int] | None  # of two sizes, the one that all passes are to put in front
    is_padding: Tensor | None  # by row and position: those to leave out
    activations: list[Activation] = field(default_factory=list)
    outputs: dict[str, Activation] = field(default_factory=dict)
    parameters: dict[str, Gradient] = field(default_factory=dict)  # their gradients, by name
    skipped: list[str] = field(default_factory=list)  # the outputs that cannot be compared, with their types
    operators: int = 0  # a hash of all but the views, each with its precision and device
    epsilon: float = 0.0  # of its coarsest weight or operator
    declared_epsilon: float = 0.0  # of float32, TF32 or autocast, whichever it used, and not of its own casts
    has_overflowed: bool = False  # whether some gradient is not finite
    loss_error: float = 0.0  # by how much the rounding of the logits may move a cross-entropy

    def followed(self, roots: Mapping[str, float]) -> "Recording":
        """An empty one, for a pass that is to be compared with this."""
        return Recording(roots, Ties(self.ties.epsilon, self.ties), self.leading_axes, self.is_padding)
