"""The result of planning a run."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field

from toolkit._base.json import JsonObject
from toolkit._base.results import Result, TabularResult
from toolkit._base.text import Table, format_bytes
from toolkit._runs.recipes import describe
from toolkit.memory import MemoryEstimate
from toolkit.planning._result import TimeEstimate, format_rate

_LINE_WIDTH = 110
_ROWS_FOR_EACH_METHOD = 3


@dataclass(frozen=True)
class PlanOption(Result):
    """One set-up that fits.

    >>> from toolkit.planning import plan_training
    >>> option = plan_training({"model_type": "gpt2"}, 1024, device="L4", lora=None, batch_size=2).options[0]
    >>> option.method, option.batch_size, option.memory.fits
    ('full', 2, True)
    """

    method: str
    """What is trained: "full", "LoRA" or "QLoRA"."""
    setup: JsonObject = field(hash=False)
    """Keywords for `estimate_memory` and `estimate_time`, with the batch size."""
    batch_size: int
    memory: MemoryEstimate
    time: TimeEstimate
    hours: float | None
    cost: float | None

    def to_dict(self) -> JsonObject:
        """As JSON data. A peft config or an optimizer function is given by its name."""
        return super().to_dict() | {
            "setup": {name: self.time.setup.get(name, value) for name, value in self.setup.items()}
        }


@dataclass(frozen=True)
class Plan(TabularResult):
    """The set-ups that fit, with their speed and cost.

    >>> from toolkit.planning import plan_training
    >>> plan = plan_training({"model_type": "llama"}, 2048, device="T4", lora=None, offload=None)
    >>> plan.options, plan.devices_needed
    ((), {'full': 16})
    """

    options: tuple[PlanOption, ...]
    """By method, and within each the fastest first."""
    devices_needed: Mapping[str, int | None] = field(hash=False)
    """For each method that does not fit without offloading, a number of devices that would do; None if none would."""
    notes: tuple[str, ...]
    _title: str = field(repr=False)

    @property
    def fastest(self) -> dict[str, PlanOption]:
        """For each method that fits."""
        methods = dict.fromkeys(option.method for option in self.options)
        return {method: next(option for option in self.options if option.method == method) for method in methods}

    def _table(self) -> Table:
        header = ["trains", "set-up", "batch", "needs", "tokens/s a device", "hours", "cost"]
        rows: list[list[str]] = []
        for method in self.fastest:
            rows += map(_row, [option for option in self.options if option.method == method][:_ROWS_FOR_EACH_METHOD])
        used = [column for column in range(len(header)) if any(row[column] for row in rows)]
        below = [
            f"{method} does not fit{' without offloading' * (method in self.fastest)}: "
            + ("no number of these devices would do." if count is None else f"{count:,} of these devices would do.")
            for method, count in self.devices_needed.items()
        ]
        lines = [line for text in (*below, *self.notes) for line in textwrap.wrap(text, _LINE_WIDTH)]
        lines += ["The fastest of each, as keywords of estimate_memory and estimate_time:"] * bool(rows)
        for method, option in self.fastest.items():
            keywords = option.to_dict()["setup"]
            lines.append(f"  {method}: {', '.join(f'{name}={value!r}' for name, value in keywords.items())}")
        cells = [[row[column] for column in used] for row in rows]
        align = "".join("<<>>>>>"[column] for column in used)
        return Table([header[column] for column in used], cells, align, [self._title], lines)


def _row(option: PlanOption) -> list[str]:
    time = option.time

    def with_range(value: float | None, *, falls: bool = True) -> str:
        if value is None:
            return ""
        ratios = time.low / time.tokens_per_second, time.high / time.tokens_per_second
        least, most = sorted(value / ratio if falls else value * ratio for ratio in ratios)
        return f"{format_rate(value)} ({format_rate(least)} to {format_rate(most)})"

    needs = format_bytes(option.memory.required)
    needs += f", {format_bytes(option.memory.host)} on the host" if option.memory.host else ""
    figures = with_range(time.tokens_per_second, falls=False), with_range(option.hours), with_range(option.cost)
    return [option.method, describe(option.setup) or "plain", f"{option.batch_size:,}", needs, *figures]
