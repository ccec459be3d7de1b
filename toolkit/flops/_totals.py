"""Adding up the FLOPs in traces."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from toolkit._architecture.layers import PARTS

if TYPE_CHECKING:
    from toolkit._tracing.trace import Trace


class Totals(NamedTuple):
    by_phase: Counter[str]  # without the surplus
    surplus: int
    by_part: dict[str, int]  # these two are of the forward pass
    by_module: dict[str, int]
    uncounted: tuple[str, ...]


def add_up(traces: Sequence[tuple[Trace, int]]) -> Totals:
    """Each trace comes with the number of times that it counts."""
    by_phase: Counter[str] = Counter()
    by_part: Counter[str] = Counter(dict.fromkeys(PARTS, 0))
    own: Counter[str] = Counter()
    surplus = 0
    for trace, times in traces:
        for segment in trace.segments:
            for operator in (operator for operator in segment.operators if operator.flops):
                flops = times * (operator.flops - operator.surplus)
                by_phase[operator.phase] += flops
                surplus += times * operator.surplus
                if operator.phase == "forward":
                    by_part[operator.part] += flops
                    own[segment.module_of(operator)] += flops

    with_children: Counter[str] = Counter()
    for name, flops in own.items():
        path = name.split(".")
        for ancestor in {".".join(path[:depth]) for depth in range(len(path) + 1)}:
            with_children[ancestor] += flops
    by_module = {name: with_children[name] for name in traces[0][0].modules if with_children[name]}
    uncounted = tuple(dict.fromkeys(name for trace, _ in traces for name in trace.uncounted))
    return Totals(by_phase, surplus, dict(by_part), by_module, uncounted)
