"""Adding up a trace: one device's memory at every moment of a step.

The trace is that of one device with the whole model, and has only the activations and the gradients as autograd makes
them. The run's sharding strategy says what part of the weights, gradients and optimizer this device keeps beside them,
and what it adds in order to communicate. The step is not the first, so the optimizer's state is in place; and of the
micro-batches it is the last, so with accumulation the gradients are too.
"""

import itertools
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from toolkit._runs.sharding import STRATEGIES, Strategy
from toolkit._runs.spec import RunSpec
from toolkit._tracing.optimizer import OptimizerMemory, trace_optimizer
from toolkit._tracing.trace import Segment, Trace
from toolkit.errors import UnsupportedModelError
from toolkit.memory._moment import KINDS, Moment
from toolkit.memory._result import MemoryEstimate

Bytes: TypeAlias = NDArray[np.int64]

_POINTS_IN_A_PASS = 250  # of the timeline that a result keeps for its plot
_POINTS_IN_THE_OPTIMIZER = 60


def add_up(trace: Trace, run: RunSpec) -> MemoryEstimate:
    if trace.weights is None or not any(segment.gradients for segment in trace.segments):
        raise UnsupportedModelError(
            "no parameter got a gradient, so there is no training step to trace. "
            "Check that the model's output depends on a parameter that requires gradients"
        )
    segments = [segment for segment in trace.segments if len(segment.memory)]
    strategy = STRATEGIES[run.sharding](run, trace.weights, segments)
    phases = _timeline(segments, strategy, trace_optimizer(run, strategy.optimized()))
    moments = _thinned(phases)
    highest = max(moments, key=lambda moment: moment.total)
    most = Moment("", *np.concatenate(list(phases.values())).max(axis=0).tolist())

    notes = list(trace.assumptions)
    unreached = trace.weights.trainable_elements - strategy.trained_elements
    if unreached > 0:
        notes.append(
            f"{unreached:,} trainable parameters get no gradient from this batch, so they count as weights only. "
            "A vision tower, say, needs a batch with images as inputs."
        )
    return MemoryEstimate(
        peak=highest.total,
        weights=most.weights,
        gradients=most.gradients,
        optimizer=most.optimizer,
        activations=most.activations,
        workspace=most.workspace,
        phase=highest.phase,
        at_peak={kind: getattr(highest, kind) for kind in KINDS},
        required=run.device.required(highest.total),
        capacity=run.device.capacity,
        setup=run.described(),
        notes=tuple(notes),
        _timeline=moments,
    )


def _timeline(segments: list[Segment], strategy: Strategy, optimizer: OptimizerMemory) -> dict[str, Bytes]:
    """For each phase, a row for each moment with a column for each of `KINDS`."""
    lengths = [len(segment.memory) for segment in segments]
    activations, in_flight, ready = np.concatenate([segment.memory for segment in segments]).cumsum(axis=0).T
    workspace = in_flight + np.repeat(strategy.in_segments(), lengths)

    reduced = ready
    if strategy.reduces_by_layer:
        done = [0 if segment.layer is None else segment.gradient_bytes for segment in segments]
        reduced = np.repeat([0, *itertools.accumulate(done[:-1])], lengths)
        workspace += ready - reduced
    all_gradients = strategy.gradients()
    progress = 1.0 if strategy.keeps_gradients() else reduced / strategy.whole_gradients
    gradients = np.rint(progress * all_gradients).astype(np.int64)

    weights = strategy.weights() + strategy.sizes.buffers
    state = optimizer.state + strategy.master_weights()
    rows = np.stack(np.broadcast_arrays(weights, gradients, state, activations, workspace), axis=1)
    is_backward = np.repeat([segment.backward for segment in segments], lengths)

    def between_passes(extra: int) -> Bytes:
        return np.array([[weights, all_gradients, state, activations[-1], extra]])

    return {
        "forward": rows[~is_backward],
        "backward": np.concatenate([rows[is_backward], between_passes(strategy.after_backward())]),
        "optimizer": between_passes(strategy.in_optimizer() + optimizer.temporaries),
    }


def _thinned(phases: dict[str, Bytes]) -> tuple[Moment, ...]:
    """A few hundred moments: the highest of each short run, so that the peak is among them."""
    moments = []
    for phase, rows in phases.items():
        points = _POINTS_IN_THE_OPTIMIZER if phase == "optimizer" else _POINTS_IN_A_PASS
        totals = rows.sum(axis=1)
        edges = [len(rows) * point // points for point in range(points + 1)] if len(rows) else []
        for start, stop in itertools.pairwise(edges):
            highest = start + totals[start : max(stop, start + 1)].argmax()
            moments.append(Moment(phase, *rows[highest].tolist()))
    return tuple(moments)
