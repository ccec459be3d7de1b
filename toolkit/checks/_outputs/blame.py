"""Telling the module that makes a difference from those that inherit it."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from toolkit._names.patterns import is_index
from toolkit.checks._outputs.graph import Activation, Place, Recording
from toolkit.checks._outputs.pairing import AGREES, DIFFERS, Pair, pair_of

# In multiples of the rounding.
_GROSS = 10 * DIFFERS
_BEYOND_DOUBT = 300.0

_OTHER_VALUES = 0.5  # a relative error
_LONGEST_FUSED = 16  # activations of the first model, where the second has one


def is_borderline(outputs: Iterable[Pair], culprit: Pair | None, *, has_same_operators: bool) -> bool:
    """Whether the other model's rounding could change the verdict, and so is worth another pass.

    It may be the coarser through its operators, or through its values, as with a large offset that later cancels out.
    """
    if not AGREES < max(pair.ratio for pair in outputs) < _BEYOND_DOUBT:
        return False
    if culprit is None:
        return not has_same_operators
    return culprit.error > _OTHER_VALUES or not (has_same_operators or culprit.ratio > _BEYOND_DOUBT)


def may_be_chance(outputs: Iterable[Pair]) -> bool:
    """Whether only a few numbers differ, and barely, such as a reranker's score. Jitter may have left them by luck."""
    differing = [pair for pair in outputs if pair.ratio > DIFFERS]
    return bool(differing) and all(pair.first.sketch.is_tiny and pair.ratio < 2 * DIFFERS for pair in differing)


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
            if parent not in pairs or pairs[parent].ratio > (AGREES if is_faint else DIFFERS):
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
        one for one, pair in pairs.items() if 0 < pair.ratio <= AGREES and all(map(surely_differs, one.parents))
    ]
    cancelled = _with_ancestors(agreeing)
    leaking = {parent for one in reached - cancelled for parent in one.parents}
    harmless = cancelled - leaking
    return harmless | {one for one in cancelled if any(map(surely_differs, one.parents & harmless))}


def module_of(culprit: Pair, pairs: Mapping[Activation, Pair]) -> tuple[str, list[str]]:
    """The module to name, and the modules in it that may hold the bug, if there are several.

    A tensor without a counterpart may be wrong already. So the name covers all the way back to tensors that have one.
    """
    unknown = _made_since(culprit.first, pairs.__contains__)
    names = list(dict.fromkeys(one.module for one in sorted(unknown, key=lambda one: one.index)))
    around = ".".join(os.path.commonprefix([name.split(".") for name in names]))  # noqa: RUF071 (these are no paths)
    return around, [] if around == culprit.first.module else list(filter(None, names))


def end_of_fused(
    culprit: Pair, first: Recording, pairs: Mapping[Activation, Pair], weights: Callable[[str], int], fused: int
) -> tuple[Pair, set[Activation]] | None:
    """The true counterpart, and those on the way to it, if the second model does the work of several modules in one.

    A fused attention's output has the input and the shape of a query, and so may have been paired with that. Its equal
    is the tensor that takes as many weights to compute: `fused`, where `weights` gives those of a module of the first.
    """
    is_output = culprit.second.places[0][1] == "output"
    if not is_output or culprit.features is not None or weights(culprit.first.module) >= fused:
        return None
    for one in first.activations[culprit.first.index :][: _LONGEST_FUSED if culprit.error > _OTHER_VALUES else 1]:
        between = _made_since(one, lambda parent: parent in pairs and pairs[parent].ratio <= DIFFERS)
        if culprit.first in between and sum(map(weights, {each.module for each in between})) == fused:
            pair = pair_of(one, culprit.second)
            return (pair, between) if DIFFERS < pair.ratio < math.inf else None
    return None


def _made_since(last: Activation, is_known: Callable[[Activation], bool]) -> set[Activation]:
    """`last` and what it was computed from, back to the tensors that are known or are the model's inputs."""
    return _with_ancestors([last], stops_at=lambda one: not one.parents or is_known(one))


def _with_ancestors(
    lasts: list[Activation], stops_at: Callable[[Activation], bool] = lambda one: False
) -> set[Activation]:
    found, stack = set(lasts), list(lasts)
    while stack:
        parents = {one for one in stack.pop().parents - found if not stops_at(one)}
        found |= parents
        stack += parents
    return found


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
    # If the second model computes `one` too, the fault is in what it hands on; unless that equal is another layer's.
    is_namesake = one.places[0][1] == "output" and one.places[0] == other.places[0]
    is_right = one in pairs and pairs[one].ratio <= DIFFERS and not is_namesake
    pair = _at(one, index, other) if is_right else pair_of(one, other)
    return pair if (are_alike or not is_right) and DIFFERS < pair.ratio < math.inf else None


def _place_as_input(parent: Activation, child: Activation) -> int | None:
    return next((index for index, place in enumerate(parent.places) if place[:2] == (child.module, "input")), None)


def _at(one: Activation, index: int, other: Activation) -> Pair:
    """As if `one` were made at its place of this index, by the module that passed it there."""
    return pair_of(replace(one, module=one.senders[index], places=one.places[index:]), other)
