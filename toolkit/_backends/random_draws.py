"""Replaying an iterator that draws from the global generators as it goes, between the draws of the training steps.

Run on torch 2.6 and 2.14.
"""

import itertools
from collections.abc import Iterator
from typing import Any, TypeVar

from toolkit._backends.random_state import RandomState

_T = TypeVar("_T")
MOST_DRAWS_KEPT = 256  # each takes a few KiB

Draws = dict[int, dict[str, Any]]
"""By an item's place in the pass, the state that it found in each generator from which it drew."""


def recorded(items: Iterator[_T], draws: Draws, start: int) -> Iterator[_T]:
    """Pass on the items, of which the next is at `start`, and keep the latest of their draws."""

    def take(place: int) -> _T:
        randomness = RandomState.of_the_host({})
        before = randomness.state_dict()
        item = next(items)
        after = randomness.state_dict()
        if used := {name: state for name, state in before.items() if not _are_equal(state, after[name])}:
            draws[place] = used
            if len(draws) > MOST_DRAWS_KEPT:
                del draws[min(draws)]
        return item

    return map(take, itertools.count(start))  # unlike a generator, it goes on after an item that failed


def replayed(items: Iterator[_T], draws: Draws) -> Iterator[_T]:
    """Pass on the items of a pass from its start, with the generators set to what each found the first time."""

    def take(place: int) -> _T:
        if place in draws:
            RandomState.of_the_host({}).load_state_dict(draws[place])
        return next(items)

    return map(take, itertools.count())


def _are_equal(first: Any, second: Any) -> bool:
    return bool(first.equal(second) if hasattr(first, "equal") else first == second)
