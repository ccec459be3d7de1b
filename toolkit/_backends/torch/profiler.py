"""The allocations that torch's profiler saw on the CPU.

Run on torch 2.6, 2.11, 2.13 and 2.14.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple


class Allocation(NamedTuple):
    time: int
    address: int
    size: int  # negative as the memory is freed


def is_profiling() -> bool:
    import torch

    return bool(torch._C._autograd._profiler_enabled())


def cpu_allocations(profiler: Any) -> Iterator[Allocation]:
    """In no order. The public list of events has no addresses, and takes far longer to build."""
    from torch._C._profiler import _ExtraFields_Allocation

    pending = list(profiler.kineto_results.experimental_event_tree())
    while pending:
        event = pending.pop()
        pending += event.children
        fields = event.extra_fields
        if isinstance(fields, _ExtraFields_Allocation) and fields.device.type == "cpu":
            yield Allocation(event.start_time_ns, fields.ptr, fields.alloc_size)
