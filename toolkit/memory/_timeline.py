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

from toolkit._runs.sharding import Strategy
from toolkit._tracing.optimizer import OptimizerTrace
from toolkit._tracing.trace import Segment, Trace
from toolkit.memory._moment import KINDS, Moment
from toolkit.memory._result import MemoryEstimate

Bytes: TypeAlias = NDArray[np.int64]

_PHASES = ("generation", "forward", "reference", "backward", "optimizer", "evaluation")
_POINTS_IN_A_PASS = 250  # of the timeline that a result keeps for its plot
_POINTS_ELSEWHERE = 80


def add_up(trace: Trace, strategy: Strategy, optimizer: OptimizerTrace) -> MemoryEstimate:
    run = strategy.run
    phases = _timeline([segment for segment in trace.segments if len(segment.memory)], strategy, optimizer)
    moments = _thinned(phases)
    highest = max(moments, key=lambda moment: moment.total)
    most = Moment("", *np.concatenate(list(phases.values())).max(axis=0).tolist())

    notes = [*run.notes, *trace.assumptions]
    unreached = strategy.sizes.trainable_elements - strategy.trained_elements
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
        host=_on_host(strategy, optimizer),
        unmodelled=run.unmodelled,
        _timeline=moments,
    )


def _timeline(segments: list[Segment], strategy: Strategy, optimizer: OptimizerTrace) -> dict[str, Bytes]:
    """For each phase in order, a row for each moment with a column for each of `KINDS`."""
    run, lengths = strategy.run, [len(segment.memory) for segment in segments]
    stages = np.repeat([segment.stage for segment in segments], lengths)
    activations, in_flight, ready = np.concatenate([segment.memory for segment in segments]).cumsum(axis=0).T
    reduced_after = strategy.reduced_after()
    reduced = ready if reduced_after is None else np.repeat([0, *itertools.accumulate(reduced_after[:-1])], lengths)
    is_idle = np.isin(stages, ["generation", "evaluation"])  # these run between two steps
    workspace = in_flight + np.repeat(strategy.in_segments(), lengths) + np.where(is_idle, 0, ready - reduced)

    stays = not (run.offload and strategy.offloads_gradients)
    all_gradients = strategy.gradients() * stays
    progress = reduced / strategy.whole_gradients
    gradients = all_gradients * (1.0 if strategy.keeps_gradients() else progress)
    if unreduced := strategy.unreduced_gradients():
        # They grow in the first micro-batch, stay through any in the middle, and become shards in the last.
        earlier = unreduced * (progress if run.accumulation == 2 else 1.0)
        gradients = np.maximum(earlier, gradients + unreduced * (1 - progress))
    gradients = np.where(is_idle, strategy.idle_gradients() * stays, np.rint(gradients)).astype(np.int64)

    weights = strategy.sizes.buffers + (0 if run.offload == "weights" else strategy.weights())
    state = 0 if run.offload else optimizer.state + strategy.master_weights()
    rows = np.stack(np.broadcast_arrays(weights, gradients, state, activations, workspace), axis=1)
    last_backward = np.flatnonzero(stages == "backward")[-1]
    is_shown = (stages != "forward") | (np.arange(len(rows)) < last_backward)  # after it, the batch is only freed
    phases: dict[str, Bytes] = {
        stage: rows[is_shown & (stages == stage)] for stage in dict.fromkeys(part.stage for part in segments)
    }

    def between_passes(extra: int) -> Bytes:
        return np.array([[weights, all_gradients, state, activations[stages != "evaluation"][-1], extra]])

    phases["backward"] = np.concatenate([phases["backward"], between_passes(strategy.after_backward())])
    phases["optimizer"] = between_passes(0 if run.offload else strategy.in_optimizer() + optimizer.temporaries)
    return {phase: phases[phase] for phase in _PHASES if phase in phases}


def _on_host(strategy: Strategy, optimizer: OptimizerTrace) -> int:
    if strategy.run.offload is None:
        return 0
    weights = strategy.weights() if strategy.run.offload == "weights" else 0
    return weights + optimizer.state + strategy.master_weights() + strategy.copies_on_host()


def _thinned(phases: dict[str, Bytes]) -> tuple[Moment, ...]:
    """A few hundred moments: the highest of each short run, so that the peak is among them."""
    moments = []
    for phase, rows in phases.items():
        points = _POINTS_IN_A_PASS if phase in ("forward", "backward") else _POINTS_ELSEWHERE
        totals = rows.sum(axis=1)
        edges = [len(rows) * point // points for point in range(points + 1)] if len(rows) else []
        for start, stop in itertools.pairwise(edges):
            highest = start + totals[start : max(stop, start + 1)].argmax()
            moments.append(Moment(phase, *rows[highest].tolist()))
    return tuple(moments)
