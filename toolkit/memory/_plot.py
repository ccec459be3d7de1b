"""The chart of memory through a step."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from matplotlib.figure import Figure

from toolkit._base.text import format_bytes, printable
from toolkit.memory._moment import Moment

# From the bottom up, the steadiest first.
_COLOURS = {
    "weights": "#3b6ea5",
    "optimizer": "#8fb4d9",
    "gradients": "#5a9e6f",
    "activations": "#e8a33d",
    "workspace": "#9a7bb5",
}
_RED = "#c0392b"


def plot_step(timeline: Sequence[Moment], device: str, *, required: int, capacity: int | None) -> Figure:
    totals = [moment.total for moment in timeline]
    peak = max(totals)
    top = max(peak, capacity or 0)
    unit_name, unit = ("GiB", 2**30) if top >= 2**30 else ("MiB", 2**20)
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()

    kinds = [kind for kind in _COLOURS if any(getattr(moment, kind) for moment in timeline)]
    layers = [[getattr(moment, kind) / unit for moment in timeline] for kind in kinds]
    colours = [_COLOURS[kind] for kind in kinds]
    axes.stackplot(range(len(timeline)), layers, labels=kinds, colors=colours, linewidth=0)

    peak_label = f"peak, {format_bytes(peak)}"
    axes.plot(totals.index(peak), peak / unit, "o", color="black", label=peak_label, clip_on=False)
    if required != peak:
        label = f"needed, {format_bytes(required)}"
        axes.axhline(required / unit, color="0.3", linestyle=":", label=label)
    if capacity is not None:
        label = f"capacity, {format_bytes(capacity)}"
        axes.axhline(capacity / unit, color=_RED, linestyle="--", label=label)

    start = 0
    middles = {}
    for phase, moments in itertools.groupby(timeline, key=lambda moment: moment.phase):
        length = len(list(moments))
        middles[phase] = start + length / 2
        if start:
            axes.axvline(start, color="0.85", linewidth=1, zorder=0)
        start += length
    axes.set_xticks(list(middles.values()), list(middles))
    axes.tick_params(axis="x", length=0)
    axes.set(xlim=(0, len(timeline) - 1), ylim=(0, None), ylabel=unit_name)
    axes.set_title(f"One training step on {printable(device)}", loc="left", parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles[::-1], labels[::-1], loc="outside right center", frameon=False)
    return figure
