"""Searching for the set-ups that fit.

Building a model and tracing it take the time, and adding a trace up takes next to none. Sharding and offloading change
only the adding up, so one `Job` serves all the placements that compute in the same dtypes. Batches are powers of two,
and the line through two estimates says which to trace next.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, cast

from toolkit import hub
from toolkit._base.arguments import check_integer, check_number
from toolkit._base.text import format_bytes
from toolkit._devices.capacity import SLACK
from toolkit._runs import recipes
from toolkit._runs.recipes import Placement
from toolkit._runs.spec import UnavailableOptionError, read_setup
from toolkit._tracing.job import Job, Trainable
from toolkit.errors import MissingDependencyError
from toolkit.memory import MemoryEstimate, estimate_memory
from toolkit.planning._machine import find_machine
from toolkit.planning._plan import Plan, PlanOption
from toolkit.planning._time import estimate_time

_FOR_TIME_ONLY = {"interconnect": None, "devices_per_node": 8, "compile": False}
_ENOUGH_TOKENS = 32_768  # in a micro-batch. A larger one gains next to nothing, and changes the optimisation.
_MOST_DEVICES = 4096
_PLAIN = {"recompute": None, "loss": "full"}


def plan_training(
    model_or_config: Trainable,
    seq_len: int,
    *,
    device: str,
    devices: int = 1,
    tokens: float | None = None,
    price: float | None = None,
    **fixed: object,
) -> Plan:
    """Search checkpointing, the loss, sharding, offloading and the micro-batch for the set-ups that fit.

    >>> plan = plan_training({"model_type": "gpt2"}, 1024, device="RTX 4090", tokens=1e9, price=0.4)
    >>> list(plan.fastest)
    ['full', 'LoRA', 'QLoRA']

    On a terminal, it shows its progress.

    Args:
        model_or_config: A Hub id, a config.json or its folder, a dict, a config object or a module.
        seq_len: The tokens in a sequence.
        device: The name of a GPU, such as "H100".
        devices: How many there are.
        tokens: In the whole run, for the hours.
        price: Of one device for an hour, for the cost.
        **fixed: What you have decided: `batch_size`, or any keyword of `estimate_time`. `lora=None` leaves only full
            fine-tuning, and a rank or a peft config only LoRA and QLoRA.

    Returns:
        The set-ups that fit, and for each method that does not, how many devices would do.

    Raises:
        UnknownDeviceError: The device's speed is not on record.
        UnsupportedModelError: The model could not be built or traced.
        ValueError: An option is unknown, the options cannot run together, or `price` comes without `tokens`.
    """
    from tqdm import tqdm

    if price is not None and tokens is None:
        raise ValueError("a price needs the length of the run too; pass tokens=")
    tokens = None if tokens is None else check_number("tokens", tokens)
    price = None if price is None else check_number("price", price)
    for_time = {name: fixed.pop(name, default) for name, default in _FOR_TIME_ONLY.items()}
    batch_size = check_integer("batch_size", fixed.pop("batch_size")) if "batch_size" in fixed else None
    setup = {"device": device, "devices": devices, **fixed}
    run = read_setup(setup | {"sharding": fixed.get("sharding") or "zero3"})
    find_machine(run, cast(Any, for_time["interconnect"]), 8)

    options: list[PlanOption] = []
    needed: dict[str, int | None] = {}
    notes: list[str] = []
    for method, keywords in tqdm(_methods(device, fixed).items(), "planning", disable=None, leave=False):
        search = _Search(model_or_config, check_integer("seq_len", seq_len), method, keywords | setup, batch_size)
        try:
            fitting = search.fitting(is_offloaded=False)
        except MissingDependencyError as error:
            notes.append(f"{method} is left out: {error}.")
            continue
        if not fitting:
            needed[method] = search.devices_needed()
            fitting = search.fitting(is_offloaded=True)
        found = []
        for job, own_setup, size, memory in fitting:
            time = estimate_time(job, batch_size=size, **cast(Any, for_time))
            hours = None if tokens is None else time.hours(tokens)
            cost = None if hours is None or price is None else hours * devices * price
            found.append(PlanOption(method, {"batch_size": size, **own_setup}, size, memory, time, hours, cost))
        options += sorted(found, key=lambda option: -option.time.tokens_per_second)
        notes += options[-len(found)].time.notes if found else ()
    title = (
        f"Sequences of {seq_len:,} tokens, on {devices} × {run.device.name} ({format_bytes(run.device.capacity or 0)})"
    )
    return Plan(tuple(options), needed, tuple(dict.fromkeys(notes)), title)


def _methods(device: str, fixed: dict[str, object]) -> dict[str, dict[str, Any]]:
    """Those that agree with what is fixed."""
    return {
        method: keywords
        for method, keywords in recipes.methods(device).items()
        if all(bool(fixed[name]) == (name in keywords) for name in fixed.keys() & {"lora", "quantize"})
    }


@dataclass
class _Search:
    """For one method. What `setup` has is fixed."""

    source: Trainable
    seq_len: int
    method: str
    setup: dict[str, Any]
    batch_size: int | None
    jobs: dict[object, list[Job]] = field(default_factory=dict)  # by the keywords that change a trace
    impossible: dict[str, str | None] = field(default_factory=dict)  # each choice that the model lacks, as it must be

    def fitting(self, *, is_offloaded: bool) -> list[tuple[Job, dict[str, Any], int, MemoryEstimate]]:
        found = []
        for placement in self._placements(is_offloaded):
            for choices in self._choices():
                job = self._job(choices, placement, self.setup["devices"])
                largest = self._largest_batch(job)
                if largest is None:
                    break
                setup = self.setup | choices | placement._asdict()
                found.append((job, {name: value for name, value in setup.items() if value is not None}, *largest))
        return found

    def devices_needed(self) -> int | None:
        leanest, placement = next(self._choices()), Placement(self.setup.get("sharding") or "fsdp")
        devices = 2 * self.setup["devices"]
        while devices <= _MOST_DEVICES:
            if estimate_memory(self._job(leanest, placement, devices), batch_size=self.batch_size or 1).fits:
                return int(devices)
            devices *= 2
        return None

    def _placements(self, is_offloaded: bool) -> list[Placement]:
        """Those of the usual ones that agree with what is fixed; or if none does, the one that is fixed."""
        decided = {name: self.setup[name] for name in self.setup.keys() & set(Placement._fields)}
        usual = recipes.placements(self.method, self.setup["devices"])
        agreeing = [[one for one in group if one == one._replace(**decided)] for group in usual]
        if not any(agreeing) or (decided.get("sharding") and "offload" not in decided and not agreeing[0]):
            agreeing[bool(decided.get("offload"))] = [Placement(**decided)]
        is_int8 = self.setup.get("quantize") == "int8"  # which cannot be sharded
        return [one for one in agreeing[is_offloaded] if decided or not (is_int8 and one.sharding == "fsdp")]

    def _choices(self) -> Iterator[dict[str, Any]]:
        """From the least memory to the most, so that once one does not fit, the rest need no trace."""
        seen = []
        for recompute, loss in ("full", "chunked"), (None, "chunked"), (None, "full"):
            choices = {"recompute": recompute, "loss": loss} | self.impossible
            choices = {name: self.setup.get(name, value) for name, value in choices.items()}
            if choices not in seen:
                yield choices  # which `_job` may correct
                seen.append(choices)

    def _job(self, choices: dict[str, Any], placement: Placement, devices: int) -> Job:
        jobs = self.jobs.setdefault(tuple(choices.values()), [])
        moved = next(filter(None, (job.moved(*placement, devices) for job in jobs)), None)
        if moved is None:
            setup = self.setup | choices | placement._asdict() | {"devices": devices}
            try:
                moved = Job(self.source, self.seq_len, None, None, None, setup, fetch=hub.cached_file)
            except UnavailableOptionError as error:
                if error.option in self.setup:
                    raise
                self.impossible[error.option] = choices[error.option] = _PLAIN[error.option]
                return self._job(choices, placement, devices)
            jobs.append(moved)
        return moved

    def _largest_batch(self, job: Job) -> tuple[int, MemoryEstimate] | None:
        least = estimate_memory(job, batch_size=self.batch_size or 1)
        if not least.fits or least.capacity is None:
            return None
        if self.batch_size is not None:
            return self.batch_size, least
        best = 1, least
        most = max(1, _ENOUGH_TOKENS // self.seq_len)
        # Some of the first sequence's activations do not grow with the batch, so this guess is seldom too large.
        per_example = (1 + SLACK) * least.activations
        size = _power_of_two_below(min(most, 1 + (least.capacity - least.required) / per_example))
        size = max(size, 2)
        while best[0] < size <= most:
            memory = estimate_memory(job, batch_size=size)
            slope = (memory.required - best[1].required) / (size - best[0])
            room = (least.capacity - memory.required) / slope if slope > 0 else size
            best = (size, memory) if memory.fits else best
            size = _power_of_two_below(max(1, min(most, size + room)))
        return best


def _power_of_two_below(number: float) -> int:
    return 1 << math.floor(math.log2(number))
