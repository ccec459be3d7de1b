"""Starting a DataLoader in the middle of a pass, without loading what comes before.

Run on torch 2.6 and 2.14.
"""

import copy
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from toolkit._backends.random_draws import Draws, recorded, replayed


class _SkippingSampler:
    """Passes on a sampler's indices. It can leave out the first of a pass, or all."""

    def __init__(self, sampler: Iterable[object]) -> None:
        self._sampler = sampler
        self.is_muted = False
        self.skip = 0
        self.draws: Draws = {}

    def __iter__(self) -> Iterator[object]:
        # The sampler is asked now and read later, as without us: either step may draw random numbers.
        if self.is_muted:
            return iter(())
        return itertools.islice(replayed(iter(self._sampler), self.draws), self.skip, None)


def can_skip(loader: Any) -> bool:
    """Whether this is a DataLoader that takes its indices from a sampler, and iterates as torch's does."""
    data = sys.modules.get("torch.utils.data")
    if data is None or getattr(type(loader), "__iter__", None) is not data.DataLoader.__iter__:
        return False
    return not isinstance(loader.dataset, data.IterableDataset)


def has_live_workers(loader: Any) -> bool:
    """With `persistent_workers`, a later pass draws no seed for the workers, and so shuffles otherwise than a first."""
    return can_skip(loader) and loader._iterator is not None


def record_sampler(loader: Any, iterator: Any, draws: Draws, position: int) -> None:
    """Keep the draws of the sampler behind a new iterator. torch's samplers draw only at the start of a pass."""
    samplers = loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)
    if not all(type(sampler).__module__.startswith(("torch.utils.data.", "builtins")) for sampler in samplers):
        prefetched = getattr(iterator, "_send_idx", 0)
        iterator._sampler_iter = recorded(iterator._sampler_iter, draws, position + prefetched)


def resume_pass(
    loader: Any, position: int, had_workers: bool, draws: Draws, rewind: Callable[[], None]
) -> tuple[Any, Iterator[Any]]:
    """A copy of `loader`, and its iterator at batch `position`. `rewind` is called just before the pass starts."""
    clone = copy.copy(loader)
    clone._iterator = None
    sampler = _SkippingSampler(loader._index_sampler)
    vars(clone)["sampler" if loader.batch_sampler is None else "batch_sampler"] = sampler
    if had_workers:
        sampler.is_muted = True
        iter(clone)
        sampler.is_muted = False
    sampler.draws.update(draws)
    sampler.skip = position if loader.num_workers else 0  # workers are sent their first batches at once
    rewind()
    iterator = iter(clone)
    if not loader.num_workers:
        next(itertools.islice(iterator._sampler_iter, position, position), None)
    sampler.skip = 0
    sampler.draws.clear()
    return clone, iterator
