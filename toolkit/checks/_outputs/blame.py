"""Telling the module that makes a difference from those that inherit it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from toolkit._names.patterns import is_index
from toolkit.checks._outputs.pairing import DIFFERS, Difference, Pair, pair_of
from toolkit.checks._outputs.recording import Activation, Gradient, Place
from toolkit.checks._outputs.sketch import Sketch

# In multiples of the rounding.
_AGREES = 1.5  # between this and `DIFFERS`, a difference may be on its way, diluted by a residual
_GROSS = 10 * DIFFERS
_BEYOND_DOUBT = 300.0
GRADIENT_DIFFERS = 8.0  # hundreds are tested, some of them small

_OTHER_VALUES = 0.5  # a relative error


def is_borderline(outputs: Iterable[Pair], culprit: Pair | None, *, has_same_operators: bool) -> bool:
    """Whether the other model's rounding could change the verdict, and so is worth another pass.

    It may be the coarser through its operators, or through its values, as with a large offset that later cancels out.
    """
    if not _AGREES < max(pair.ratio for pair in outputs) < _BEYOND_DOUBT:
        return False
    if culprit is None:
        return not has_same_operators
    return culprit.error > _OTHER_VALUES or not (has_same_operators or culprit.ratio > _BEYOND_DOUBT)


def first_difference(outputs: Iterable[Pair], pairs: Mapping[Activation, Pair]) -> Pair | None:
    """The earliest difference that reaches an output, or None if the outputs are the same.

    The search goes back from the outputs, and stops wherever the models agree. So a difference that cancels out, such
    as a scale that has moved from one module into the next, is not blamed. If a bug lies behind such a difference, the
    search reaches both, and the first is passed over only where it is seen to cancel out.
    """
    found = [pair for pair in outputs if pair.ratio > DIFFERS]
    if not found:
        return None
    is_faint = all(pair.ratio < _GROSS for pair in found)
    stack = [pair.first for pair in found]
    reached = set(stack)
    while stack:
        for parent in stack.pop().parents - reached:
            reached.add(parent)
            if parent not in pairs or pairs[parent].ratio > (_AGREES if is_faint else DIFFERS):
                stack.append(parent)
                found += [pairs[parent]] if parent in pairs and pairs[parent].ratio > DIFFERS else []
    harmless = _cancelled_in_other_layers(reached, pairs) | _cancelled_on_the_way(reached, pairs)
    return min(found, key=lambda pair: (pair.first in harmless, pair.first.index))


def _cancelled_in_other_layers(reached: set[Activation], pairs: Mapping[Activation, Pair]) -> set[Activation]:
    """Those that differ in an earlier layer too, with no effect, like queries and keys with reordered features."""
    since: dict[object, int] = {}
    for one, pair in sorted(pairs.items(), key=lambda item: item[0].index):
        if pair.ratio > _GROSS and one not in reached:
            since.setdefault(_role(one), one.index)
    return {one for one in reached if since.get(_role(one), math.inf) < one.index}


def _role(activation: Activation) -> object:
    module, side, count = activation.places[0]
    return tuple(part for part in module.split(".") if not is_index(part)), module.rpartition(".")[2], side, count


def _cancelled_on_the_way(reached: set[Activation], pairs: Mapping[Activation, Pair]) -> set[Activation]:
    """Those that lead to tensors which agree again, as does a residual stream that lacks its mean, behind each norm.

    One such tensor is no proof: the first norm also hides a wrong scale of the embeddings. So each tensor that is made
    from a harmless one must lead to one too, except at the end of a harmless chain.
    """

    def surely_differs(one: Activation) -> bool:
        return one in pairs and pairs[one].ratio > _BEYOND_DOUBT

    # A tensor with no error at all, such as the zeros of a new adapter, may not depend on what it is made from.
    agreeing = [
        one for one, pair in pairs.items() if 0 < pair.ratio <= _AGREES and all(map(surely_differs, one.parents))
    ]
    stack, cancelled = list(agreeing), set(agreeing)
    while stack:
        parents = stack.pop().parents - cancelled
        cancelled |= parents
        stack += parents
    leaking = {parent for one in reached - cancelled for parent in one.parents}
    harmless = cancelled - leaking
    return harmless | {one for one in cancelled if any(map(surely_differs, one.parents & harmless))}


def changed_in_passing(
    culprit: Pair, pairs: Mapping[Activation, Pair], theirs: Mapping[Place, Activation]
) -> Pair | None:
    """Where the first model hands on a tensor that both compute, and the second changes it, if that explains `culprit`.

    `return self.o(x)` makes no tensor of its own to set against `return self.o(x) * 2`, so one is made up here.
    """
    for one in [*sorted(culprit.first.parents, key=lambda parent: parent.index), culprit.first]:
        if one not in pairs or pairs[one].ratio > DIFFERS or pairs[one].features is not None:
            continue
        suspects = {other for other in culprit.second.parents if pairs[one].second in other.parents}
        for index, place in enumerate(one.places):
            other = theirs.get(place)
            is_suspect = other is culprit.second if one is culprit.first else other in suspects
            if other and is_suspect and (pair := _at(one, index, other)).ratio > DIFFERS:
                return pair
        if one is culprit.first:  # an output that the second model computes too, but does not return there
            return _at(one, -1, culprit.second)
    return None


def inherited(culprit: Pair, pairs: Mapping[Activation, Pair], are_alike: bool) -> Pair | None:
    """The inputs of the two modules that made `culprit`, if they differ already, though nothing had paired them.

    Modules that are not alike may start at different places, as a whole attention and its last projection do.
    """
    if culprit.features is not None or not len(culprit.first.parents) == len(culprit.second.parents) == 1:
        return None
    [one], [other] = culprit.first.parents, culprit.second.parents
    index, other_index = _place_as_input(one, culprit.first), _place_as_input(other, culprit.second)
    if index is None or other_index is None:
        return None
    is_right = one in pairs and pairs[one].ratio <= DIFFERS  # then the fault is in handing it to this module
    pair = _at(one, index, other) if is_right else pair_of(one, other)
    return pair if (are_alike or not is_right) and DIFFERS < pair.ratio < math.inf else None


def _place_as_input(parent: Activation, child: Activation) -> int | None:
    return next((index for index, place in enumerate(parent.places) if place[:2] == (child.module, "input")), None)


def _at(one: Activation, index: int, other: Activation) -> Pair:
    """As if `one` were made at its place of this index, by the module that passed it there."""
    return pair_of(replace(one, module=one.senders[index], places=one.places[index:]), other)


GradientPair = Difference[Gradient]


def pair_gradients(pairs: Iterable[Pair]) -> list[GradientPair]:
    """The gradients of equal tensors, at calls with equal outputs, in the order of the backward pass."""

    found = []
    for pair in pairs:
        for one in pair.first.gradients if pair.ratio <= DIFFERS and pair.features is None else ():
            options = [
                Difference(one, other, _gradient_error(one.sketch, other.sketch))
                for other in pair.second.gradients
                if one.is_leaf == other.is_leaf and one.of.distance(other.of) <= DIFFERS * pair.rounding
            ]
            found += [min(options, key=lambda option: option.error)] if options else []
    found = [pair for pair in found if pair.first.sketch or pair.second.sketch]
    return sorted(found, key=lambda pair: pair.first.order or pair.second.order)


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
