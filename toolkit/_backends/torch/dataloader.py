"""Starting a DataLoader in the middle of a pass, without loading what comes before.

Run on torch 2.6 and 2.14.
"""

import copy
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any


class _SkippingSampler:
    """Passes on a sampler's indices. It can leave out the first of a pass, or all."""

    def __init__(self, sampler: Iterable[object]) -> None:
        self._sampler = sampler
        self.is_muted = False
        self.skip = 0
        self.after_skipping: Callable[[], None] = lambda: None

    def __iter__(self) -> Iterator[object]:
        # The sampler is asked now and read later, as without us: either step may draw random numbers.
        return iter(()) if self.is_muted else self._indices(iter(self._sampler))

    def _indices(self, indices: Iterator[object]) -> Iterator[object]:
        skip, self.skip = self.skip, 0
        if skip:
            try:
                next(itertools.islice(indices, skip, skip), None)
            finally:
                self.after_skipping()
        yield from indices


def can_skip(loader: Any) -> bool:
    """Whether this is a DataLoader that takes its indices from a sampler, and iterates as torch's does."""
    data = sys.modules.get("torch.utils.data")
    if data is None or getattr(type(loader), "__iter__", None) is not data.DataLoader.__iter__:
        return False
    return not isinstance(loader.dataset, data.IterableDataset)


def has_live_workers(loader: Any) -> bool:
    """With `persistent_workers`, a later pass draws no seed for the workers, and so shuffles otherwise than a first."""
    return can_skip(loader) and loader._iterator is not None


def resume_pass(
    loader: Any, position: int, had_workers: bool, rewind: Callable[[], None], catch_up: Callable[[], None]
) -> tuple[Any, Iterator[Any]]:
    """A copy of `loader`, and its iterator at batch `position`.

    `rewind` is called just before the pass starts, and `catch_up` before this process loads a sample.
    """
    clone = copy.copy(loader)
    clone._iterator = None
    sampler = _SkippingSampler(loader._index_sampler)
    vars(clone)["sampler" if loader.batch_sampler is None else "batch_sampler"] = sampler
    try:
        if had_workers:
            sampler.is_muted = True
            iter(clone)
            sampler.is_muted = False
        sampler.skip = position
        if not loader.num_workers:  # the first `next` will skip, and go straight on to load
            sampler.after_skipping = catch_up
        rewind()
        iterator = iter(clone)
    except BaseException:
        catch_up()
        raise
    if loader.num_workers:
        catch_up()
    return clone, iterator
