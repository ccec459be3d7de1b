"""The forecast: sparing most steps the counting, in runs where counting would be felt.

Counting a matmul takes tens of microseconds, which add up in a deep model with short steps. But the cost of such a step
is usually an exact linear function of a few totals over its batches: tokens, query-key pairs, labels, and with images,
what reaches each stack of layers. So the counted steps are fitted by least squares. When the fit has matched ten more
steps than it has unknowns, most steps are no longer counted, and their cost is forecast from their totals.

A model can change its work with no change in its batches, as when layers are skipped or a branch ends. So every
forecast must pass these cheap checks, or the step is left out of the figures and counting resumes:

- its totals lie within the space that the counted steps span, and not far beyond their range;
- it made as many autograd nodes as the fit predicts;
- it did not take much less time for its FLOPs than the forecast steps before it. If it took much more, it is kept,
  since that is usually a wait for data, and the next step is counted.

A counted step tests the fit again, and if it refutes it, the forecasts since the last counted step are withdrawn.
"""

import functools
import math
import operator
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np
from torch.nn import Module

from toolkit._backends.transformers import configs_in

_SECONDS_PER_MATMUL = 80e-6  # with the caches that a large matmul has just emptied
_BUDGET = 0.001  # the share of the time that counting may take
_LONGEST_GAP = 100  # steps between two that are counted
_NEGLIGIBLE = 100e-6  # seconds of counting in a step
_SHORTEST_WINDOW = 5  # a step that cannot be forecast is left out, which a shorter window could not spare
_SAMPLES_KEPT = 48
_SPARE_SAMPLES = 10  # how many more steps the function must fit than it takes to determine it
_SPARE_KINDS_IF_EXACT = 2  # how many of those must differ from the rest, where no fit can be chance
_TOLERANCE = 1e-6
_TOLERANCE_WITH_MEDIA = 2e-3  # a convolution with a stride rounds its size, so its cost is not quite linear
_LARGER_INPUTS = 2  # how far past the largest totals that were counted a function that is not exact is trusted
_LONGER_ROWS = 1.25  # how far past the longest row that was counted the function is trusted
_UNUSUAL_RATE = 1.4  # how far beyond the range of the recent steps' FLOP/s a step is suspect


class Cost(NamedTuple):
    model: float
    hardware: float


class Observation(NamedTuple):
    """What is known of every step, counted or not."""

    totals: Mapping[Hashable, float]
    longest: int  # row
    nodes: int  # of autograd's graph
    seconds: float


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


class Forecast:
    def __init__(self, model: Module, window: int) -> None:
        # A random cost may be the same in the first steps, and so seem to follow from their batches.
        self._is_allowed = window >= _SHORTEST_WINDOW and not _has_layer_drop(model)
        self._samples: deque[tuple[Observation, Cost]] = deque(maxlen=_SAMPLES_KEPT)
        self._rates: deque[float] = deque(maxlen=_SAMPLES_KEPT)  # the FLOP/s of forecast steps
        self._fit: _Fit | None = None
        self._longest = 0
        self._gap = 0
        self._owed = 0  # steps to count before the next function is looked for
        self._uncounted = 0
        self._unconfirmed = 0  # forecasts since the last counted step

    def should_count_next(self) -> bool:
        if self._fit is None or self._uncounted >= self._gap:
            self._uncounted = 0
            return True
        self._uncounted += 1
        return False

    def learn(self, step: Observation, cost: Cost, *, matmuls: int, has_media: bool) -> int:
        """Take in a step that was counted. Returns how many of the steps before it were forecast wrongly."""
        fit, unconfirmed, self._unconfirmed = self._fit, self._unconfirmed, 0
        expected = None if fit is None else fit.predict(step)
        error = None if expected is None else max(abs(a - b) / max(b, 1) for a, b in zip(expected, cost, strict=True))
        tolerance = _TOLERANCE_WITH_MEDIA if has_media else _TOLERANCE

        self._samples.append((step, cost))
        self._longest = max(self._longest, step.longest)
        counting, allowed = matmuls * _SECONDS_PER_MATMUL, _BUDGET * max(step.seconds, 1e-6)
        self._gap = min(_LONGEST_GAP, math.ceil(counting / allowed))
        self._owed = max(0, self._owed - 1)
        if counting < max(allowed, _NEGLIGIBLE) or self._owed or not self._is_allowed:
            self._fit = None
        elif error is None or error > _TOLERANCE:  # a fit takes a millisecond, so one that was right is kept
            self._fit = self._fitted(tolerance)
        return unconfirmed if error is not None and error > 5 * tolerance else 0

    def forget(self) -> None:
        self._samples.clear()
        self._fit = None

    def cost_of(self, step: Observation) -> Cost | None:
        """What a step that was not counted cost. None if it fails a check."""
        self._unconfirmed += 1
        is_covered = self._fit is not None and step.longest <= _LONGER_ROWS * self._longest
        cost = self._fit.predict(step) if self._fit is not None and is_covered else None
        if cost is None:
            self._owed = _SPARE_SAMPLES  # so that steps of this new kind are among those that prove the next function
            self._fit = None
            return None
        rate = cost.hardware / max(step.seconds, 1e-9)
        is_fast = bool(self._rates) and rate > _UNUSUAL_RATE * max(self._rates)
        if is_fast or (self._rates and rate < min(self._rates) / _UNUSUAL_RATE):
            self._gap = 0
        self._rates.append(rate)
        return None if is_fast else cost

    def _fitted(self, tolerance: float) -> _Fit | None:
        if len(self._samples) <= _SPARE_SAMPLES:
            return None
        names = {name: None for step, _ in self._samples for name in step.totals}
        points = np.array([[step.totals.get(name, 0) for name in names] for step, _ in self._samples], dtype=float)
        targets = np.array([(*cost, step.nodes) for step, cost in self._samples], dtype=float)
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
