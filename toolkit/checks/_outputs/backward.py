"""Pairing the two models' gradients, and finding the first that differs."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from toolkit.checks._outputs.fused import Group
from toolkit.checks._outputs.pairing import DIFFERS, Difference, Pair
from toolkit.checks._outputs.recording import Gradient, Recording
from toolkit.checks._outputs.sketch import Sketch

GRADIENT_DIFFERS = 8.0  # times the rounding. Hundreds are tested, some of them small.

GradientPair = Difference[Gradient]


def pair_gradients(
    pairs: Iterable[Pair], groups: Iterable[Group], first: Recording, second: Recording
) -> list[GradientPair]:
    """In the order of the backward pass."""
    found = [*_of_equal_tensors(pairs), *_of_groups(groups, first, second)]
    found = [pair for pair in found if pair.first.sketch or pair.second.sketch]
    return sorted(found, key=lambda pair: pair.first.order or pair.second.order)


def _of_equal_tensors(pairs: Iterable[Pair]) -> Iterator[GradientPair]:
    """At calls with equal outputs."""
    for pair in pairs:
        for one in pair.first.gradients if pair.ratio <= DIFFERS and pair.features is None else ():
            options = [
                Difference(one, other, _gradient_error(one.sketch, other.sketch))
                for other in pair.second.gradients
                if one.is_leaf == other.is_leaf and one.of.distance(other.of) <= DIFFERS * pair.rounding
            ]
            if options:
                yield min(options, key=lambda option: option.error)


def _of_groups(groups: Iterable[Group], first: Recording, second: Recording) -> Iterator[GradientPair]:
    """Each parameter of a group gets the error of the whole, and its rounding."""
    for names, other_names in groups:
        if not (first.parameters.keys() >= set(names) and second.parameters.keys() >= set(other_names)):
            continue  # they were not used
        ones, others = [first.parameters[name] for name in names], [second.parameters[name] for name in other_names]
        ours, theirs = (sum(one.by_value for one in side if one.by_value is not None) for side in (ones, others))
        size = max(math.hypot(*map(_norm, ones)), math.hypot(*map(_norm, others))) or 1
        noise = max(math.hypot(*(_norm(one) * one.rounding for one in side)) for side in (ones, others))
        for gradient in (*ones, *others):
            gradient.rounding = noise / size
        error = math.sqrt(np.square(ours - theirs).mean()) / size
        yield from (Difference(one, others[0], error) for one in ones)


def _norm(gradient: Gradient) -> float:
    return math.sqrt(gradient.sketch.squares.sum()) if gradient.sketch else 0


def _gradient_error(first: Sketch | None, second: Sketch | None) -> float:
    """Relative to the larger, since a gradient that should be zero, as a key bias's, is all rounding in both."""
    if first and second:
        return min(first.distance(second), second.distance(first))
    lone = first or second
    return float(lone is not None and lone.squares.any())


def first_gradient_difference(pairs: list[GradientPair]) -> GradientPair | None:
    """Only the gradients of parameters and inputs decide. The others show where the difference began."""
    differing = [pair for pair in pairs if pair.ratio > GRADIENT_DIFFERS]
    return differing[0] if any(pair.first.is_leaf for pair in differing) else None
