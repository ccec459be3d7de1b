"""The forecast: sparing most steps the counting, in runs where counting would be felt.

Counting a matmul takes tens of microseconds, which add up in a deep model with short steps. But the cost of such a step
is usually an exact linear function of a few totals over its batches: tokens, query-key pairs, labels, and with images,
what reaches each stack of layers. So the counted steps are fitted by least squares. When the fit has matched ten more
steps than it has unknowns, most steps are no longer counted, and their cost is forecast from their totals.

A run can change its work with no change in its batches: a regulariser runs in every 16th step, a teacher starts, layers
are skipped. So each kind of step (see `Kind`) has a fit of its own, and every step is counted until all the kinds that
were seen lately have one. A step that was not counted has no cost, and counting resumes, unless:

- its kind has a fit;
- its totals lie within the space that the counted steps span, and not far beyond their range;
- it made as many autograd nodes as the fit predicts.

It gets its cost later, once a step like it is counted. A step that passes, but takes an unusual time for its FLOPs,
keeps its forecast, since the cause is usually a wait for data or a busy machine. But after two such steps in a row the
next is counted, in case the change lasts, and after three at equal intervals so is the one in which it would recur. If
a counted step refutes the fit, the forecasts before it lose their cost.
"""

import functools
import math
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch.nn import Module

from toolkit._backends.transformers import configs_in

_SECONDS_PER_MATMUL = 80e-6  # with the caches that a large matmul has just emptied
_BUDGET = 0.001  # the share of the time that counting may take
_LONGEST_GAP = 100  # steps between two that are counted
_NEGLIGIBLE = 100e-6  # seconds of counting in a step
_SHORTEST_WINDOW = 5  # a step without a cost is estimated from the rest of the window
_MEMORY = 100  # how many steps are kept for a fit, and waited for an unusual step to recur
_SPARE_SAMPLES = 10  # how many more steps the function must fit than it takes to determine it
_SPARE_KINDS_IF_EXACT = 2  # how many of those must differ from the rest, where no fit can be chance
_TOLERANCE = 1e-6
_TOLERANCE_WITH_MEDIA = 2e-3  # a convolution with a stride rounds its size, so its cost is not quite linear
_LARGER_INPUTS = 2  # how far past the largest totals that were counted a function that is not exact is trusted
_LONGER_ROWS = 1.25  # how far past the longest row that was counted the function is trusted
_MOST_UNUSUAL = 8  # steps among which a period is looked for
_UNUSUAL_RATE = 1.25  # how far beyond the quartiles of the recent steps' FLOP/s a step is suspect


class Cost(NamedTuple):
    model: float
    hardware: float


class Kind(NamedTuple):
    """Signs of work that no batch shows, which cost next to nothing to read in every step."""

    backward_passes: int
    has_outside_matmuls: bool  # outside the model's calls, as those of a teacher are
    matmuls: int  # 0 unless they are all intercepted anyway, as in a compiled run


@dataclass(slots=True, eq=False)
class Observation:
    """What is known of a step. If it was not counted, later steps may change its cost."""

    number: int
    kind: Kind
    totals: Mapping[Hashable, float]
    longest: int  # row
    nodes: int  # of autograd's graph
    seconds: float
    cost: Cost | None

    @property
    def rate(self) -> float:
        return 0 if self.cost is None else self.cost.hardware / max(self.seconds, 1e-9)


class _Fit(NamedTuple):
    names: dict[Hashable, None]  # an ordered set
    limits: list[float] | None  # of each total, if the function is not exact
    # From a step's totals to the fields of `Cost`, its nodes, and then how far it is outside the space that the counted
    # steps span. It is cached, since most runs repeat a few shapes.
    function: Callable[[tuple[float, ...]], list[float]]
    node_slack: float  # above zero if the number of nodes depends on values, as with a loop over experts
    only_at: set[tuple[float, ...]] | None  # the steps that it holds for, if too few differ to prove it between them

    def predict(self, step: Observation) -> Cost | None:
        if not step.totals.keys() <= self.names.keys():
            return None
        point = tuple(step.totals.get(name, 0) for name in self.names)
        model, hardware, nodes, *outside = self.function(point)
        is_spanned = max(map(abs, outside)) < _TOLERANCE
        is_proven = self.only_at is None or point in self.only_at
        is_in_range = self.limits is None or all(map(operator.le, point, self.limits))
        is_same_graph = abs(nodes - step.nodes) <= self.node_slack + 0.5
        is_sound = is_spanned and is_proven and is_in_range and is_same_graph
        return Cost(round(model), round(hardware)) if is_sound else None


@dataclass
class _History:
    """The counted steps of one kind."""

    samples: deque[tuple[Observation, Cost]] = field(default_factory=lambda: deque(maxlen=_MEMORY))
    rates: deque[float] = field(default_factory=lambda: deque(maxlen=_MEMORY))  # the FLOP/s of forecast steps
    # Those of unusual steps that recurred, and were found to have the usual cost.
    harmless_rates: deque[float] = field(default_factory=lambda: deque(maxlen=_MOST_UNUSUAL))
    fit: _Fit | None = None
    longest: int = 0
    owed: int = 0  # steps to count before the next function is looked for
    last_seen: int = 0

    def predict(self, step: Observation) -> Cost | None:
        return self.fit.predict(step) if self.fit and step.longest <= _LONGER_ROWS * self.longest else None

    def is_unusual(self, rate: float) -> bool:
        rates = sorted(self.rates) or [rate]
        self.rates.append(rate)
        usual = rates[len(rates) // 4], rates[-1 - len(rates) // 4], *self.harmless_rates
        return not min(usual) / _UNUSUAL_RATE <= rate <= max(usual) * _UNUSUAL_RATE


class Forecast:
    def __init__(self, model: Module, window: int, earlier: "Forecast | None" = None) -> None:
        """After a change to the model, this takes over from the `earlier` one, with the steps that it left open."""
        # A random cost may be the same in the first steps, and so seem to follow from their batches.
        self._is_allowed = window >= _SHORTEST_WINDOW and not _has_layer_drop(model)
        self._histories: dict[Kind, _History] = defaultdict(_History)
        self.unexplained: list[Observation] = earlier.unexplained if earlier else []  # steps without a cost
        self._unconfirmed: list[Observation] = []  # forecasts since the last counted step
        self._gap = self._uncounted = 0
        self._unusual: deque[int] = deque(maxlen=_MOST_UNUSUAL)  # the last forecast steps that took an unusual time
        self._suspect: Observation | None = None  # the one of them that a counted step is to confirm
        self._recurrence = 0  # the step in which that would happen again

    def should_count(self, number: int) -> bool:
        self.unexplained = [step for step in self.unexplained if number - step.number <= _MEMORY]
        fits = [history.fit for history in self._histories.values() if number - history.last_seen <= _MEMORY]
        # On a GPU results come late, so the step of the recurrence may be past.
        is_due = self._uncounted >= self._gap or (self._suspect is not None and number >= self._recurrence)
        should_count = is_due or bool(self.unexplained) or not (fits and all(fits))
        self._uncounted = 0 if should_count else self._uncounted + 1
        return should_count

    def learn(self, step: Observation, cost: Cost, *, matmuls: int, has_media: bool) -> bool:
        """Take in a step that was counted. Returns whether that changed the cost of any step before it."""
        history = self._history_of(step)
        expected = history.fit and history.fit.predict(step)
        error = None if expected is None else max(abs(a - b) / max(b, 1) for a, b in zip(expected, cost, strict=True))
        tolerance = _TOLERANCE_WITH_MEDIA if has_media else _TOLERANCE
        is_refuted = error is not None and error > 5 * tolerance
        history.samples.append((step, cost))
        history.longest = max(history.longest, step.longest)
        history.owed = max(0, history.owed - 1)
        counting, allowed = matmuls * _SECONDS_PER_MATMUL, _BUDGET * max(step.seconds, 1e-6)
        self._gap = min(_LONGEST_GAP, math.ceil(counting / allowed))
        if counting < max(allowed, _NEGLIGIBLE) or history.owed or not self._is_allowed:
            history.fit = None
        elif error is None or error > _TOLERANCE:  # a fit takes a millisecond, so one that was right is kept
            history.fit = _fitted(history.samples, tolerance)
            if history.fit is None and len(history.samples) == _MEMORY:  # the cost follows from no batch
                history.owed = _SPARE_SAMPLES

        unconfirmed, self._unconfirmed = self._unconfirmed, []
        if self._suspect is not None and step.number >= self._recurrence:
            suspect, self._suspect = self._suspect, None
            if is_refuted:
                unconfirmed = [suspect, *(each for each in unconfirmed if each.number > suspect.number)]
            else:
                history.harmless_rates.append(max(step.rate, suspect.rate))
        elif self._suspect in unconfirmed:  # if the work changed, it did so there
            unconfirmed = unconfirmed[unconfirmed.index(self._suspect) :]
        has_explained = self._explain_by(step, history)
        if is_refuted:  # the next counted step shows whether the change lasts, and so what these cost
            self._withdraw(unconfirmed)
        return has_explained or is_refuted

    def forget(self) -> None:
        self._histories.clear()
        self._suspect = None

    def fill_in(self, step: Observation) -> None:
        """Give its cost to a step that was not counted, if it passes the checks."""
        history = self._history_of(step)
        step.cost = history.predict(step)
        if step.cost is None:
            history.owed = _SPARE_SAMPLES  # so that steps like this one are among those that prove the next function
            history.fit = None
            self.unexplained.append(step)
            return
        self._unconfirmed.append(step)
        if history.is_unusual(step.rate):
            self._follow_up(step)

    def _follow_up(self, step: Observation) -> None:
        """Have a later step counted, if this unusual one is part of a pattern."""
        earlier = set(self._unusual)
        self._unusual.append(step.number)
        if step.number - 1 in earlier and len(self._unconfirmed) > 1:
            self._suspect, self._recurrence = self._unconfirmed[-2], step.number + 1
        elif periods := [step.number - last for last in earlier if 2 * last - step.number in earlier]:
            self._suspect, self._recurrence = step, step.number + min(periods)

    def _history_of(self, step: Observation) -> _History:
        history = self._histories[step.kind]
        history.last_seen = step.number
        if len(self._histories) > _MEMORY:  # another thread's backward passes can make every step a new kind
            del self._histories[min(self._histories, key=lambda kind: self._histories[kind].last_seen)]
        return history

    def _withdraw(self, steps: list[Observation]) -> None:
        for step in steps:
            step.cost = None
            self.unexplained.append(step)

    def _explain_by(self, counted: Observation, history: _History) -> bool:
        """Give a cost to the steps that lack one, where this counted step or the fit now tells it."""
        steps = self.unexplained
        for step in steps:
            if step.kind == counted.kind:
                is_same = (step.nodes, step.totals) == (counted.nodes, counted.totals)
                step.cost = counted.cost if is_same else history.predict(step)
        self.unexplained = [step for step in steps if step.cost is None]
        return len(self.unexplained) < len(steps)


def _fitted(samples: deque[tuple[Observation, Cost]], tolerance: float) -> _Fit | None:
    if len(samples) <= _SPARE_SAMPLES:
        return None
    names = {name: None for step, _ in samples for name in step.totals}
    points = np.array([[step.totals.get(name, 0) for name in names] for step, _ in samples], dtype=float)
    targets = np.array([(*cost, step.nodes) for step, cost in samples], dtype=float)
    distinct = set(map(tuple, points.tolist()))
    scales = np.maximum(points.max(axis=0), 1)
    points /= scales
    try:
        left, singular, right = np.linalg.svd(points, full_matrices=False)
    except np.linalg.LinAlgError:
        return None
    rank = int((singular > 1e-10 * singular[0]).sum())
    if len(points) < rank + _SPARE_SAMPLES:
        return None
    weights = right[:rank].T @ (left[:, :rank].T @ targets / singular[:rank, None])
    errors = np.abs(points @ weights - targets)
    if (errors > tolerance * targets)[:, :-1].any():
        return None
    is_exact = not (errors > _TOLERANCE * targets)[:, :-1].any()
    spare = _SPARE_KINDS_IF_EXACT if is_exact else _SPARE_SAMPLES
    only_at = distinct if len(distinct) < rank + spare else None
    limits = None if is_exact else (_LARGER_INPUTS * scales).tolist()
    outside = np.eye(len(names)) - right[:rank].T @ right[:rank]
    matrix = np.vstack([weights.T, outside]) / scales
    function = functools.lru_cache(lambda point: matrix.dot(point).tolist())
    return _Fit(names, limits, function, 2 * float(errors[:, -1].max()), only_at)


def _has_layer_drop(model: Module) -> bool:
    """Most speech models skip layers at random by default."""
    settings = (item for holder in (*configs_in(model), *model.modules()) for item in vars(holder).items())
    return any(
        name.endswith(("layerdrop", "layer_drop")) and isinstance(rate, float) and rate > 0 for name, rate in settings
    )
