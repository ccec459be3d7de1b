"""One training step as plain data, which holds no module and no tensor and can be pickled."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from toolkit._runs.sizes import Stage, TensorSpec, Weights

if TYPE_CHECKING:
    from toolkit._costs.counter import Phase


class OpRecord(NamedTuple):
    """One call of an operator. Views are left out."""

    name: str  # such as "aten.mm", or "toolkit.attention" for the stand-in of a fused kernel
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    module: str  # the dotted name of the module that ran it, or whose gradient it computes
    phase: Phase
    allocated: int  # bytes
    flops: int = 0
    surplus: int = 0  # the part of `flops` that an MoE spent on tokens that were not routed to an expert
    unmasked: float = 1.0  # the share of `flops` that fused attention runs: it skips blocks that its mask hides
    part: str = "other"  # of a transformer, such as "mlp"; given for an operator that has FLOPs


@dataclass(frozen=True, eq=False)
class Segment:
    """A part of the step: one layer's forward or backward pass, or what lies between layers."""

    layer: str | None
    stage: Stage
    traced_layer: str | None
    """If `layer` was skipped, the identical one that ran. The two segments share the fields below."""
    operators: tuple[OpRecord, ...]
    memory: NDArray[np.int64]
    """A row for each allocation or release: the change in activations, in partial gradients, and in complete ones."""
    gradients: tuple[TensorSpec, ...]
    """The parameters whose gradients are completed here."""
    gradient_bytes: int

    @property
    def backward(self) -> bool:
        return self.stage == "backward"

    def module_of(self, operator: OpRecord) -> str:
        """The name of the operator's module in this segment's own layer."""
        is_inside = self.layer != self.traced_layer and f"{operator.module}.".startswith(f"{self.traced_layer}.")
        return f"{self.layer}{operator.module.removeprefix(self.traced_layer or '')}" if is_inside else operator.module


@dataclass(frozen=True, eq=False)
class Trace:
    segments: tuple[Segment, ...]
    """In the order in which they run, those of skipped layers included."""
    modules: tuple[str, ...]
    """The dotted names of all modules, in the model's order."""
    uncounted: tuple[str, ...]
    """The modules with a weight matrix whose work has no formula."""
    weights: Weights | None = None
    """As the run stores them. A trace of a live model with its real values has neither these nor allocations."""
    assumptions: tuple[str, ...] = ()
    has_loss: bool = True
    """If not, the backward pass began at the model's outputs."""

    def operators(self) -> Iterator[tuple[OpRecord, int, Stage]]:
        """Each operator of the training step, with how often it repeats in the whole model, and its stage."""
        repeats = Counter(id(segment.operators) for segment in self.segments if segment.stage != "evaluation")
        for segment in self.segments:
            count = repeats.pop(id(segment.operators), 0)
            yield from ((operator, count, segment.stage) for operator in segment.operators if count)
