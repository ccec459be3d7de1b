"""Endless batches, from a place that can be saved.

A shuffle is decided by the random state at the start of a pass, which dropout has long since moved on. So that state
is kept. To resume, the generators are set back to it, the pass is started again and wound forward, and the generators
are returned to the present before the first new sample is loaded. A DataLoader is wound forward in its sampler, which
loads nothing. A sampler may also draw as it goes, and workers ask for its batches some steps early, so the state that
those draws found is kept as well.
"""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, TypeVar

from toolkit._backends.random_draws import MOST_DRAWS_KEPT, Draws, recorded, replayed
from toolkit._backends.random_state import RandomState, generators_in
from toolkit._backends.torch.dataloader import can_skip, has_live_workers, record_sampler, resume_pass
from toolkit.errors import TrainingWarning

_T = TypeVar("_T")


class Cycle(Iterator[_T]):
    """What `cycle` returns."""

    def __init__(self, iterable: Iterable[_T]) -> None:
        self._iterable = self._source = iterable  # the source may become a copy, with the same sampler and dataset
        self._iterator: Iterator[_T] | None = None
        self._passes = 0
        self._position = 0
        self._first_epochs: list[int] | None = None
        self._start_of_pass: dict[str, Any] | None = None
        self._draws: Draws = {}
        self._own_generators = RandomState(generators_in(_parts(iterable)))

    def __next__(self) -> _T:
        while True:
            try:
                self._iterator = self._open() if self._iterator is None else self._iterator
                item = next(self._iterator)
            except StopIteration:
                self._end_pass()
            except Exception:
                self._position += self._iterator is not None  # a DataLoader goes on after a batch that failed
                raise
            else:
                self._position += 1
                return item

    def state_dict(self) -> dict[str, object]:
        """The place in the data, as plain values and small tensors."""
        return {
            "passes": self._passes,
            "position": self._position,
            "length": _length(self._iterable),
            "first_epochs": self._first_epochs,
            "start_of_pass": self._start_of_pass,
            "draws": dict(self._draws),
            "generators": self._own_generators.state_dict(),
            "loader": self._iterable.state_dict() if _has_own_state(self._iterable) else None,  # type: ignore[attr-defined]
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved place, at the next call of `next`."""
        passes, position, length = state["passes"], state["position"], _length(self._iterable)
        if state["length"] and length and state["length"] != length:
            position = position * length // state["length"]
            warnings.warn(
                f"a pass had {state['length']:,} batches when it was saved and now has {length:,}, so it goes on from "
                f"the same share of the way, at batch {position:,}",
                TrainingWarning,
                stacklevel=2,
            )
        self._draws = dict(state.get("draws", {}))
        if len(self._draws) == MOST_DRAWS_KEPT:
            warnings.warn(
                f"the loader draws from the global random state as it goes, and its last {MOST_DRAWS_KEPT} draws were "
                "saved. If a batch depends on earlier ones, the rest of this pass will differ. Give the sampler or the "
                "dataset a generator of its own",
                TrainingWarning,
                stacklevel=2,
            )
        self._own_generators.load_state_dict(state["generators"])
        self._first_epochs, self._start_of_pass = state["first_epochs"], state["start_of_pass"]
        self._passes, self._position, self._iterator = passes, position, None
        self._set_epochs()
        if state["loader"] is not None:
            self._iterable.load_state_dict(state["loader"])  # type: ignore[attr-defined]

    def _open(self) -> Iterator[_T]:
        if self._first_epochs is None:
            self._first_epochs = [_current_epoch(part) for part in _parts_with_epochs(self._iterable)]
        if type(self._source) in (list, tuple, range):  # nothing in them is random
            return itertools.islice(self._source, self._position, None)
        randomness = RandomState.of_the_host(self._own_generators.generators)
        if self._position and self._start_of_pass:
            present = randomness.state_dict()
            try:
                iterator = self._wind_forward(self._start_of_pass, randomness)
            finally:
                randomness.load_state_dict(present)
        else:
            self._start_of_pass = {"random": randomness.state_dict(), "had_workers": has_live_workers(self._source)}
            self._draws = {}
            iterator = iter(self._source)
        if _has_own_state(self._iterable) or not hasattr(self._iterable, "dataset"):
            return iterator
        if not can_skip(self._iterable):
            return recorded(iterator, self._draws, self._position)
        record_sampler(self._iterable, iterator, self._draws, self._position)
        return iterator

    def _wind_forward(self, start: Mapping[str, Any], randomness: RandomState) -> Iterator[_T]:
        def rewind() -> None:
            randomness.load_state_dict(start["random"])

        position = self._position
        if can_skip(self._iterable) and not _has_own_state(self._iterable):
            self._source, iterator = resume_pass(self._iterable, position, start["had_workers"], self._draws, rewind)
            return iterator
        rewind()
        iterator = iter(self._source)
        if not _has_own_state(self._iterable):
            next(itertools.islice(replayed(iterator, self._draws), position, position), None)
        return iterator

    def _end_pass(self) -> None:
        self._iterator = None
        if not self._position:
            if not self._passes and not isinstance(self._iterable, Iterator):
                cause = "is empty; a DataLoader with drop_last=True needs at least one full batch"
            else:
                cause = "is exhausted; pass something that can be iterated again, such as a list or a DataLoader"
            raise ValueError(f"cannot cycle: the {type(self._iterable).__name__} {cause}") from None
        self._passes, self._position = self._passes + 1, 0
        if not has_live_workers(self._source):
            self._source = self._iterable
        self._set_epochs()

    def _set_epochs(self) -> None:
        for part, first_epoch in zip(_parts_with_epochs(self._iterable), self._first_epochs or (), strict=False):
            part.set_epoch(first_epoch + self._passes)


def cycle(iterable: Iterable[_T]) -> Cycle[_T]:
    """Repeat an iterable for ever. Nothing is cached, so a DataLoader reshuffles in each epoch.

    >>> batches = cycle([1, 2])
    >>> [next(batches) for _ in range(5)]
    [1, 2, 1, 2, 1]

    Args:
        iterable: A sampler or dataset in it that has `set_epoch` gets the next epoch on each pass.

    Returns:
        An iterator that never ends. Its `state_dict()` and `load_state_dict()` save and restore its position, with
        the same shuffle. If `iterable` has those two methods, they are used.

    Raises:
        ValueError: A pass yields nothing.
    """
    return Cycle(iterable)


def _has_own_state(iterable: object) -> bool:
    # Accelerate's loaders have the methods even when the loader inside them has not.
    return hasattr(iterable, "load_state_dict") and getattr(iterable, "use_stateful_dataloader", True)


def _length(iterable: object) -> int | None:
    try:
        return len(iterable) if isinstance(iterable, Sized) else None
    except TypeError:  # a DataLoader of a stream
        return None


def _current_epoch(part: object) -> int:
    epoch = getattr(part, "epoch", getattr(part, "iteration", 0))  # Accelerate's loaders call it `iteration`
    return epoch if isinstance(epoch, int) else 0


def _parts(source: object, stop_at: str | None = None) -> list[object]:
    """A loader, its samplers and its dataset, each once. A part with the attribute `stop_at` is not entered."""
    found = {id(source): source}
    for name in () if stop_at and hasattr(source, stop_at) else ("batch_sampler", "sampler", "dataset"):
        child = getattr(source, name, None)
        if child is not None and child is not source:
            found |= {id(part): part for part in _parts(child, stop_at)}
    return list(found.values())


def _parts_with_epochs(source: object) -> list[Any]:
    """The outermost parts of a loader that have `set_epoch`; each is trusted to pass it on to its own parts."""
    return [part for part in _parts(source, "set_epoch") if hasattr(part, "set_epoch")]
