"""The result of estimating time."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field

from toolkit._base.arguments import check_number
from toolkit._base.json import JsonObject
from toolkit._base.results import TabularResult
from toolkit._base.text import Table

_LINE_WIDTH = 100


@dataclass(frozen=True)
class TimeEstimate(TabularResult):
    """A forecast of training speed in the steady state, without loading data, evaluating or saving.

    >>> from toolkit.planning import estimate_time
    >>> forecast = estimate_time({"model_type": "gpt2"}, 1024, batch_size=8, device="RTX 4090")
    >>> forecast.low < forecast.tokens_per_second < forecast.high
    True
    """

    step_seconds: float
    """Of one optimizer step, with all its micro-batches."""
    tokens_per_second: float
    """On each device. Without text, examples per second."""
    low: float
    high: float
    """The likely range of that rate."""
    mfu: float
    """The share of the device's peak that the model's forward and backward pass use."""
    by_part: Mapping[str, float] = field(hash=False)
    """`step_seconds`, split by where they go. Launches and transfers count only where kernels do not hide them."""
    setup: JsonObject = field(hash=False)
    """What was assumed, defaults included."""
    notes: tuple[str, ...] = ()

    @property
    def bound_by(self) -> str:
        """The largest of the parts."""
        return max(self.by_part, key=self.by_part.__getitem__)

    def hours(self, tokens: float) -> float:
        """How long all the devices together take for so many tokens.

        Args:
            tokens: In the whole run, over all epochs.

        Returns:
            The hours at `tokens_per_second`.
        """
        devices: int = self.setup["devices"]
        return check_number("tokens", tokens) / (self.tokens_per_second * devices * 3600)

    def _table(self) -> Table:
        rows = [[name, format_seconds(part), f"{part / self.step_seconds:.0%}"] for name, part in self.by_part.items()]
        rows.append(["step", format_seconds(self.step_seconds), ""])
        each = " on each device" if self.setup["devices"] > 1 else ""
        rate, low, high = map(format_rate, (self.tokens_per_second, self.low, self.high))
        above = [f"{rate} tokens/s{each} ({low} to {high}), MFU {self.mfu:.0%}, bound by {self.bound_by}"]
        options = [f"{name}={value}" for name, value in self.setup.items() if value is not None]
        below = [f"Set-up: {', '.join(options)}", *self.notes]
        lines = [line for text in below for line in textwrap.wrap(text, _LINE_WIDTH, break_on_hyphens=False)]
        return Table(["", "time", "share"], rows, "<>>", above, lines)


def format_rate(number: float) -> str:
    """To three digits, which is more than a forecast knows."""
    rounded = float(f"{number:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"


def format_seconds(seconds: float) -> str:
    return f"{format_rate(seconds)} s" if seconds >= 1 else f"{format_rate(1000 * seconds)} ms"
