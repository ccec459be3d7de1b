"""Finding, for each activation of the first model, the one that stands for it in the second.

Values decide: an activation that the second model also computes, anywhere, agrees. The rest are paired by weaker
evidence, in this order: the same name; being each other's nearest; being computed from activations that are paired,
which also finds a projection inside a fused one; being all that a differing pair is computed from. What has no
counterpart stays unpaired.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from toolkit._names.matching import splits, without_wrappers
from toolkit._names.patterns import is_index
from toolkit.checks._outputs.graph import Activation, Gradient, Place, Recording
from toolkit.checks._outputs.sketch import Array, matched_features, relative_error

DIFFERS = 2.5  # times the rounding. Correct pairs measure between 0.4 and 1.
AGREES = 1.5  # between this and `DIFFERS`, a difference may be on its way, diluted by a residual
_MOST_FUSED = 16  # times as wide. A few features, such as LoRA's, correlate with some of very many by chance.
_MOST_BETWEEN = 12  # activations that the second model may show, where the first shows none
_CLOSE, _RELATED = 0.1, 0.5  # relative errors. Unrelated tensors are at 1.4.


_Recorded = TypeVar("_Recorded", Activation, Gradient)


@dataclass(frozen=True, eq=False)
class Difference(Generic[_Recorded]):
    """Between a tensor of each model, beside what rounding does to them."""

    first: _Recorded
    second: _Recorded
    error: float

    @property
    def rounding(self) -> float:
        return max(self.first.rounding, self.second.rounding)

    @property
    def ratio(self) -> float:
        return self.error / (self.rounding or 1e-300)


@dataclass(frozen=True, eq=False)
class Pair(Difference[Activation]):
    features: tuple[Array, Array] | None = None  # samples of what they share, if one is fused with more


def pair_of(first: Activation, second: Activation) -> Pair:
    return Pair(first, second, first.sketch.distance(second.sketch))


def pair_outputs(first: Recording, second: Recording) -> dict[str, Pair]:
    """By key where both have it, else by shape and values, else by position. If nothing fits, the first of each."""
    is_same_type = first.outputs.keys() == second.outputs.keys()  # then the order of a tuple matters too
    keyed = [key for key in first.outputs if key in second.outputs and (is_same_type or not key[:1].isdigit())]
    pairs = {key: pair_of(first.outputs[key], second.outputs[key]) for key in keyed}
    options = [
        (key, pair_of(one, other))
        for key, one in first.outputs.items()
        for other_key, other in second.outputs.items()
        if key not in keyed and other_key not in keyed and math.prod(one.sketch.shape) == math.prod(other.sketch.shape)
    ]
    for key, pair in sorted(options, key=lambda option: option[1].error):
        if key not in pairs and all(pair.second is not other.second for other in pairs.values()):
            pairs[key] = pair
    by_position = {
        key: pair_of(one, other)
        for (key, one), other in zip(first.outputs.items(), second.outputs.values(), strict=False)
    }
    is_tuple = any(key.isdigit() for key in [*first.outputs, *second.outputs])
    is_in_order = all(key in by_position and by_position[key].second is pair.second for key, pair in pairs.items())
    if is_tuple and is_in_order and len(first.outputs) == len(second.outputs):
        return by_position
    key = next(iter(first.outputs))
    return pairs or {key: pair_of(first.outputs[key], next(iter(second.outputs.values())))}


def pair_activations(first: Recording, second: Recording) -> dict[Activation, Pair]:
    nearest = list(_nearest(first.activations, second.activations))
    named = dict(_namesakes(first, second))
    pairs = {pair.first: pair for pair, _ in nearest if pair.ratio <= DIFFERS}
    for one, pair in named.items():  # where several agree, the name breaks the tie
        if one in pairs and pair.error <= 1.5 * pairs[one].error:
            pairs[one] = pair
    taken = {pair.second for pair in pairs.values()}
    related = [pair for pair, is_mutual in nearest if is_mutual and pair.error < _RELATED]
    doubtful = {pair for pair in related if pair.error > _CLOSE and _comes_late(pair, pairs)}
    # The generators are lazy, so each sees the pairs that have been made so far.
    for pair in itertools.chain(
        _by_name(named.values(), pairs, taken),
        (pair for pair in related if pair not in doubtful and pair.second not in taken),
        _by_parents(first, second, pairs, taken),
        (pair for pair in related if pair.second not in taken),
        _by_children(first, pairs, taken),
    ):
        if pair.first not in pairs:
            pairs[pair.first] = pair
            taken.add(pair.second)
    return pairs


def _comes_late(pair: Pair, agreeing: Mapping[Activation, Pair]) -> bool:
    """Whether the second is made long after the equals of the first's inputs. The norms of all layers look alike."""
    inputs = [agreeing[one].second.index if one in agreeing else math.inf for one in pair.first.parents]
    return pair.second.index > max(inputs, default=math.inf) + _MOST_BETWEEN


def _by_name(named: Iterable[Pair], pairs: Mapping[Activation, Pair], taken: set[Activation]) -> Iterator[Pair]:
    for pair in named:
        name, other_name = (one.places[0][0].rpartition(".")[2] for one in (pair.first, pair.second))
        is_handed_on = any(pairs[parent].second is pair.second for parent in pair.first.parents if parent in pairs)
        # A position in a Sequential is the weakest of names.
        is_plausible = not is_index(name) or pair.error < _RELATED or (name == other_name and pair.second not in taken)
        if is_handed_on or (is_plausible and pair.error < math.inf):
            yield pair


def _by_parents(
    first: Recording, second: Recording, pairs: Mapping[Activation, Pair], taken: set[Activation]
) -> Iterator[Pair]:
    children = defaultdict(list)
    for activation in second.activations:
        for parent in activation.parents:
            children[parent].append(activation)
    for one in (activation for activation in first.activations if activation not in pairs):
        cousins = {child for parent in one.parents if parent in pairs for child in children[pairs[parent].second]}
        others = sorted(cousins, key=lambda other: other.index)
        if fused := list(_fused(one, others)):
            yield max(fused, key=lambda pair: pair.ratio)
        elif alike := [pair_of(one, other) for other in others if other not in taken and _are_alike(one, other)]:
            yield min(alike, key=lambda pair: (len(pair.second.parents) != len(pair.first.parents), pair.error))


def _by_children(first: Recording, pairs: Mapping[Activation, Pair], taken: set[Activation]) -> Iterator[Pair]:
    for pair in map(pairs.get, reversed(first.activations)):
        if pair and pair.ratio > DIFFERS and len(pair.first.parents) == len(pair.second.parents) == 1:
            [one], [other] = pair.first.parents, pair.second.parents
            if other not in taken and _are_alike(one, other):
                yield pair_of(one, other)


def _are_alike(one: Activation, other: Activation) -> bool:
    """Whether they have one shape, are both inputs or both outputs, and are not a norm's and a projection's."""
    if {one.weight_dims, other.weight_dims} == {1, 2}:
        return False
    sides, other_sides = ({side for _, side, _ in activation.places} for activation in (one, other))
    return one.sketch.layout == other.sketch.layout and bool(sides & other_sides)


def _nearest(firsts: list[Activation], seconds: list[Activation]) -> Iterator[tuple[Pair, bool]]:
    """Each activation with the nearest of its shape, and whether that one has none nearer."""
    groups: dict[tuple[int, int], tuple[list[Activation], list[Activation]]] = defaultdict(lambda: ([], []))
    for side, activations in enumerate((firsts, seconds)):
        for activation in activations:
            groups[activation.sketch.layout][side].append(activation)
    for ones, others in filter(all, groups.values()):
        step = max(1, ones[0].sketch.projections.size // 512) | 1
        points = np.array([activation.sketch.projections.ravel()[::step] for activation in ones + others], float)
        points /= np.abs(points).mean(0) + 1e-300
        left, right = points[: len(ones)], points[len(ones) :]
        distances = np.square(left).sum(1)[:, None] + np.square(right).sum(1) - 2 * left @ right.T
        backwards = distances.argmin(0)
        for index, best in enumerate(distances.argmin(1)):
            yield pair_of(ones[index], others[best]), backwards[best] == index


def by_place(first: Recording, second: Recording) -> dict[Place, Activation]:
    """The second's activations under the first's names, by the change of prefix that makes the most names agree."""
    ours, theirs = (
        {place: one for one in recording.activations for place in one.places} for recording in (first, second)
    )
    if ours.keys() == theirs.keys():
        return theirs
    starts, other_starts = _by_ending(ours), _by_ending(theirs)
    votes = Counter(
        (start, other)
        for ending, found in starts.items()
        if len(found) == 1
        for start in found
        for other in other_starts.get(ending, [])[:2]
    )
    start, other_start = max(votes, key=lambda pair: (votes[pair], -len("".join(pair))), default=("", ""))
    return {(start + name.removeprefix(other_start), side, count): one for (name, side, count), one in theirs.items()}


def _namesakes(first: Recording, second: Recording) -> Iterator[tuple[Activation, Pair]]:
    """Activations at the same place. Only outputs may differ in shape."""
    renamed = by_place(first, second)
    for one in first.activations:
        namesakes = [(place[1], renamed[place]) for place in one.places if place in renamed]
        alike = [other for _, other in namesakes if other.sketch.layout == one.sketch.layout]
        if found := alike or [other for side, other in namesakes if side == "output"]:
            yield one, pair_of(one, found[0])


def _by_ending(places: Iterable[Place]) -> dict[str, list[str]]:
    starts = defaultdict(list)
    for name in dict.fromkeys(place[0] for place in places):
        for start, ending in splits(name):
            starts[without_wrappers(ending)].append(start)
    return starts


def _fused(one: Activation, others: list[Activation]) -> Iterator[Pair]:
    for other in others:
        is_part = one.sketch.layout[1] < other.sketch.layout[1]
        part, whole = (one, other) if is_part else (other, one)
        is_plausible = 1 < whole.sketch.layout[1] / part.sketch.layout[1] <= _MOST_FUSED
        if is_plausible and (found := matched_features(part.sketch, whole.sketch)):
            ours, theirs = found if is_part else found[::-1]
            if (error := relative_error(ours, theirs)) < _RELATED:
                yield Pair(one, other, error, (ours, theirs))
