"""The result of estimating memory."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from toolkit._base.results import TabularResult
from toolkit._base.text import Table, format_bytes
from toolkit._devices import CONTEXT, SLACK
from toolkit.memory._moment import Moment

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LINE_WIDTH = 100
_PLACES = {
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer's step",
    "reference": "the pass of the reference model",
}


@dataclass(frozen=True)
class MemoryEstimate(TabularResult):
    """Bytes on one device. Each kind is given at its own peak, so together they may exceed `peak`.

    >>> from toolkit.memory import estimate_memory
    >>> estimate = estimate_memory({"model_type": "gpt2"}, 128, optimizer="sgd", device="cpu")
    >>> estimate.optimizer, sum(estimate.at_peak.values()) == estimate.peak, estimate.fits
    (0, True, None)
    """

    peak: int
    """The most that tensors take at once, as `torch.cuda.max_memory_allocated` counts it."""
    weights: int
    gradients: int
    optimizer: int
    """Its state, and the float32 master weights of DeepSpeed."""
    activations: int
    """All else that the two passes make: also logits, the gradients of activations, and autocast's copies."""
    workspace: int
    """The optimizer's temporaries, gradients on their way, and a sharded run's buckets and gathered layers."""
    phase: str
    """Where the peak falls: "forward", "backward", "optimizer", "reference", "generation" or "evaluation"."""
    at_peak: Mapping[str, int] = field(hash=False)
    """`peak`, split by kind."""
    required: int
    """`peak` with, on a GPU, the allowance for the CUDA context and the allocator's slack."""
    capacity: int | None
    setup: Mapping[str, Any] = field(hash=False)
    """What was assumed, defaults included."""
    notes: tuple[str, ...] = ()
    """Where the run that was traced may not be the one that you have in mind."""
    host: int = 0
    """With `offload`, the bytes in the host's memory, for each device."""
    unmodelled: tuple[str, ...] = ()
    """Settings of the run that change its memory, and that the figures leave out."""
    _timeline: tuple[Moment, ...] = field(default=(), repr=False)

    @property
    def fits(self) -> bool | None:
        """Whether `required` is within the capacity; None if that is not known, or if a setting is `unmodelled`."""
        return None if self.capacity is None or self.unmodelled else self.required <= self.capacity

    def plot(self) -> Figure:
        """Draw memory through one step, stacked by kind, under the capacity.

        >>> from toolkit.memory import estimate_memory
        >>> figure = estimate_memory({"model_type": "gpt2"}, 1024, device="T4").plot()

        Returns:
            A matplotlib figure, which a notebook shows and `savefig` saves.
        """
        from toolkit.memory._plot import plot_step

        return plot_step(self._timeline, self.setup["device"], required=self.required, capacity=self.capacity)

    def _table(self) -> Table:
        rows = []
        for kind, size in self.at_peak.items():
            rows.append([kind, format_bytes(size), f"{size / self.peak:.0%}", format_bytes(getattr(self, kind))])
        rows.append(["total", format_bytes(self.peak), "", ""])
        each = " on each device" if self.setup["devices"] > 1 else ""
        above = [f"Peak of {format_bytes(self.peak)}{each}, in {_PLACES.get(self.phase, self.phase)}"]
        options = [f"{name}={value}" for name, value in self.setup.items() if value is not None]
        host = [f"The host holds another {format_bytes(self.host)} for each device."] if self.host else []
        below = [f"Set-up: {', '.join(options)}", *self.notes, *host, self._verdict()]
        lines = [line for text in below for line in textwrap.wrap(text, _LINE_WIDTH, break_on_hyphens=False)]
        return Table(["", "at the peak", "share", "at most"], rows, "<>>>", above, lines)

    def _verdict(self) -> str:
        needs = format_bytes(self.required)
        allowance = ""
        if self.required != self.peak:
            allowance = f", with {SLACK:.0%} and {format_bytes(CONTEXT)} for CUDA's context and the allocator's slack"
        if self.unmodelled:
            return f"No verdict, since this is not modelled: {'; '.join(self.unmodelled)}. Without it, needs {needs}."
        if self.capacity is None:
            return f"Needs {needs}{allowance}. Name a device or a capacity for a verdict."
        verdict = "Fits" if self.fits else "Does not fit"
        return f"{verdict}: needs {needs} of {format_bytes(self.capacity)}{allowance}."
