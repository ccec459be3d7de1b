"""Pairing the two models' gradients, and finding the first that differs."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
from torch.nn import Module

from toolkit.checks._outputs.fused import Keys, Overlap, overlaps
from toolkit.checks._outputs.graph import Activation, Gradient, Recording
from toolkit.checks._outputs.pairing import AGREES, DIFFERS, Difference, Pair
from toolkit.checks._outputs.sketch import Array, Sketch

_GRADIENT_DIFFERS = 4.0  # times the rounding. Among the hundreds of a correct pair, the worst measures under 3.

GradientPair = Difference[Gradient]


def pair_gradients(
    pairs: Iterable[Pair], models: tuple[Module, Module], recordings: tuple[Recording, Recording], epsilon: float
) -> list[GradientPair]:
    """In the order of the backward pass."""
    found = list(_of_equal_tensors(pairs))
    outputs = {pair.first.place[0] for pair in found if pair.first.place[1] == "output"}
    # Those in use come first, since a model that has fused its weights may keep the old ones too.
    for must_be_used in True, False:
        ours, theirs = (_unpaired(recording, found, must_be_used) for recording in recordings)
        found += [_with_its_maker(pair, outputs) for pair in _of_equal_parameters(ours, theirs, epsilon)]
        ours, theirs = (_unpaired(recording, found, must_be_used) for recording in recordings)
        for overlap in overlaps(models[0], ours, models[1], theirs, epsilon) if ours and theirs else ():
            found.append(_with_its_maker(_of_lines(ours[overlap.name], theirs[overlap.other_name], overlap), outputs))
    found = [pair for pair in found if pair.first.sketch or pair.second.sketch]
    return sorted(found, key=lambda pair: pair.first.order or pair.second.order)


def _unpaired(recording: Recording, found: list[GradientPair], must_be_used: bool) -> dict[str, Gradient]:
    paired = {id(gradient.of) for pair in found for gradient in (pair.first, pair.second)}
    return {
        name: gradient
        for name, gradient in recording.parameters.items()
        if id(gradient.of) not in paired and (gradient.sketch or not must_be_used)
    }


def _with_its_maker(pair: GradientPair, outputs: set[str]) -> GradientPair:
    """Unless the gradient at a module's output is compared too, that of its weight may have come wrong from outside."""
    one = pair.first
    is_unsure = one.caller is not None and "." not in one.place[1] and one.module not in outputs
    return replace(pair, first=replace(one, module=one.caller or "")) if is_unsure else pair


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


def _of_equal_parameters(
    ours: Mapping[str, Gradient], theirs: Mapping[str, Gradient], epsilon: float
) -> Iterator[GradientPair]:
    """Whichever module uses them: a fused kernel is often given the weight of a child that is never called."""
    for name, one in ours.items():
        equals = {key: other for key, other in theirs.items() if one.of.distance(other.of) <= epsilon}
        if len(equals) == 1 and np.ptp(one.of.sample) > 0:  # a constant, such as a new norm's, is equal by chance
            [other] = equals.values()
        elif name in equals and one.place[1] != equals[name].place[1]:  # only one of the models calls that child
            other = equals[name]
        else:
            continue
        yield Difference(one, other, _gradient_error(one.sketch, other.sketch))


def _of_lines(one: Gradient, other: Gradient, overlap: Overlap) -> GradientPair:
    """Of the shared lines alone, so that a small part of a fused weight, such as k's, is not drowned by the rest."""
    (ours, our_noise), (theirs, their_noise) = _selected(one, overlap.lines), _selected(other, overlap.other_lines)
    size = float(max(np.linalg.norm(ours), np.linalg.norm(theirs))) or 1
    rounding = max(max(our_noise, their_noise) / size, min(one.rounding, other.rounding))
    first, second = replace(one, rounding=rounding), replace(other, rounding=rounding)
    return Difference(first, second, float(np.linalg.norm(ours - theirs)) / size)


def _selected(gradient: Gradient, lines: Keys) -> tuple[Array, float]:
    """Some lines of a gradient, and how far jitter moves them."""
    if gradient.lines is None:
        return np.zeros((1, 1)), 0
    again = gradient.lines if gradient.jittered_lines is None else gradient.jittered_lines
    return gradient.lines[lines], float(np.linalg.norm(gradient.lines[lines] - again[lines]))


def _gradient_error(first: Sketch | None, second: Sketch | None) -> float:
    """Relative to the larger, since a gradient that should be zero, as a key bias's, is all rounding in both."""
    if first and second:
        return min(first.distance(second), second.distance(first))
    lone = first or second
    return float(lone is not None and lone.squares.any())


def differs(pair: GradientPair) -> bool:
    """A gradient that should be zero, as a key bias's, is all rounding, and jitter shows only a part of that."""
    return pair.ratio > (_GRADIENT_DIFFERS if pair.rounding < 0.1 else 2 * _GRADIENT_DIFFERS)


def first_gradient_difference(pairs: list[GradientPair], activations: list[Activation]) -> GradientPair | None:
    """Only the gradients of parameters and inputs decide. The others show where the difference began.

    The search goes from those towards the outputs, and stops at each tensor whose whole gradient agrees. So it passes
    over a gradient that the two models only split differently, as between an MoE's router and its experts.
    """
    homes = {gradient.of: one for one in activations for gradient in one.gradients}
    homes |= {one.sketch: one for one in activations}
    differing = list(filter(differs, pairs))
    reached = {homes[pair.first.of] for pair in differing if pair.first.is_leaf}
    agreeing = {pair.first.of for pair in pairs if pair.first.place[1] == "output" and pair.ratio <= AGREES}
    passing: set[Activation] = set()
    for one in activations:
        if (one in reached or one.parents & passing) and one.sketch not in agreeing:
            passing.add(one)
    return next((pair for pair in differing if pair.first.is_leaf or homes[pair.first.of] in passing), None)
