"""Saying how a checkpoint differs from a model, with repeated layers folded."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from toolkit._base.text import abridge
from toolkit._names.patterns import fold

Mismatches = Mapping[str, tuple[tuple[int, ...], tuple[int, ...]]]
"""By name, the shape in the checkpoint and the shape in the model."""


def folded(names: Collection[str], limit: int = 4) -> str:
    return abridge(fold(names), limit)


def describe_mismatches(mismatches: Mismatches) -> str:
    by_shapes = defaultdict(list)
    for name, shapes in mismatches.items():
        by_shapes[shapes].append(name)
    parts = [
        f"{folded(names, 2)} saved as {list(saved)} and expected as {list(expected)}"
        for (saved, expected), names in by_shapes.items()
    ]
    return "; ".join(parts[:3]) + (f"; and {len(parts) - 3} more shapes" if len(parts) > 3 else "")
