"""Keeping the ranks in step, so that an error on one is an error on all and never a hang."""

from collections.abc import Callable
from typing import Any, TypeVar

from toolkit._base.imports import default_group

_T = TypeVar("_T")


def rank_and_world_size() -> tuple[int, int]:
    group = default_group()
    return (0, 1) if group is None else (group.rank(), group.size())


def on_every_rank(work: Callable[[], _T]) -> list[_T]:
    """Run `work` on each rank, and return the results by rank. They must be small and picklable."""
    _, world_size = rank_and_world_size()
    if world_size == 1:
        return [work()]
    import torch.distributed as dist

    result, failure = None, None
    try:
        result = work()
    except Exception as error:
        failure = error
    outcomes: list[Any] = [None] * world_size
    dist.all_gather_object(outcomes, (result, failure))
    if failure is not None:
        raise failure
    for rank, (_, other) in enumerate(outcomes):
        if other is not None:
            other.add_note(f"This happened on rank {rank}.")
            raise other
    return [result for result, _ in outcomes]


def on_rank_0(work: Callable[[], _T]) -> _T:
    """Run `work` on rank 0, and return its result on every rank."""
    rank, _ = rank_and_world_size()
    return on_every_rank(lambda: work() if rank == 0 else None)[0]  # type: ignore[return-value]
