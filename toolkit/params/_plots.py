"""The two charts: where the parameters are, and gradient norm by depth."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from toolkit._base.text import printable
from toolkit._names.patterns import is_index
from toolkit.params._structure.nodes import Subtree, leaves

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_BARS = 16
_LONGEST_LABEL = 52
_BLUE = "#3b6ea5"
_RED = "#c0392b"
_GREY = "0.75"
# matplotlib's "tab20" alternates dark and light shades. The dark ones come first, and its two greys are left out.
_PALETTE = (0, 2, 4, 6, 8, 10, 12, 16, 18, 1, 3, 5, 7, 9, 11, 13, 17, 19)
_FAULT_MARKERS = {"NaN": "X", "infinite": "^", "missing": "s", "all zero": "v"}


def plot_tree(root: Subtree, root_name: str | None) -> Figure:
    sizes: Counter[str] = Counter()
    for name, leaf in leaves(root, root_name):
        if leaf.numel:
            sizes[_kind(name)] += leaf.numel
    bars = dict(sizes.most_common())
    if len(bars) > _MOST_BARS:
        bars = dict(sizes.most_common(_MOST_BARS - 1))
        bars[f"{len(sizes) - len(bars)} others"] = sizes.total() - sum(bars.values())
    shares = [100 * size / root.parameters for size in bars.values()]

    figure, axes = _new_chart(9, 1.2 + 0.3 * len(bars))
    drawn = axes.barh(range(len(bars)), shares, color=_BLUE)
    axes.bar_label(drawn, [f"{size:,}" for size in bars.values()], padding=3, fontsize="small")
    axes.set_yticks(range(len(bars)), [_label(kind) for kind in bars])
    axes.invert_yaxis()
    axes.margins(x=0.25, y=0.02)
    caveat = " (some sizes are unknown)" if root.has_unknown else ""
    axes.set_xlabel(f"% of {root.parameters:,} parameters{caveat}")
    return figure


def plot_gradients(norms: Mapping[str, float | None], faults: Mapping[str, Sequence[str]], total_norm: float) -> Figure:
    """`norms` has every trainable name in the model's order, and `faults` the names with each kind of fault."""
    from matplotlib import colormaps

    position = {name: index for index, name in enumerate(norms)}
    lines: dict[str, dict[int, float]] = defaultdict(dict)  # for each kind of parameter, its norms by position
    for name, norm in norms.items():
        if norm is not None and 0 < norm < math.inf:
            lines[_kind(name)][position[name]] = norm
    highest_first = sorted(lines, key=lambda kind: -max(lines[kind].values()))
    colours = dict(zip(highest_first, map(colormaps["tab20"], _PALETTE), strict=False))

    figure, axes = _new_chart(10, 5)
    for kind, line in lines.items():
        # The space keeps a name that starts with "_" in the legend, which would otherwise drop it.
        label = f" {_label(kind)}" if kind in colours else None
        colour = colours.get(kind, _GREY)
        axes.plot(list(line), list(line.values()), "o-", color=colour, label=label, markersize=4, linewidth=1)
    # What a log scale cannot show goes along its top and bottom edges.
    edges = axes.get_xaxis_transform()
    for fault, names in faults.items():
        if names:
            xs = [position[name] for name in names]
            ys = [1 if fault in ("NaN", "infinite") else 0] * len(names)
            axes.plot(xs, ys, _FAULT_MARKERS[fault], color=_RED, label=f" {fault}", transform=edges, clip_on=False)
    if lines:
        axes.set_yscale("log")
    axes.set_xlim(-1, len(position))
    axes.set(xlabel="trainable parameter, from input to output", ylabel="gradient norm")
    axes.set_title(f"total norm {total_norm:.4g}", loc="left")
    if norms:
        figure.legend(loc="outside right upper", fontsize="small", frameon=False)
    return figure


def _new_chart(width: float, height: float) -> tuple[Figure, Axes]:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(width, height), layout="constrained")
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _kind(name: str) -> str:
    """The name with `*` for each index, which is the same in every block."""
    return ".".join("*" if is_index(part) else part for part in name.split("."))


def _label(name: str) -> str:
    """A name as matplotlib should show it: its last parts if it is long, and never as a formula."""
    label = printable(name)
    if len(label) > _LONGEST_LABEL:
        label = "…" + label[-_LONGEST_LABEL:].split(".", 1)[-1]
    return label.replace("$", r"\$")
