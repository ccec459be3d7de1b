"""Whether the weights move, from a small sample.

Some elements of some weights of each group are copied before an optimizer step, with their gradients, and compared at
the next check. That happens in one step out of several, and on this rank's own part of the weights.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from toolkit._backends.wrappers import optimizer_layers
from toolkit._base.dtype_names import dtype_name
from toolkit._base.text import counted
from toolkit._inventory import Entry
from toolkit._learning import lost_share, not_optimized, peak_rate, updates_lost
from toolkit.params._health.values import local_values
from toolkit.params._statistics import gradient_of, weight_of

_TENSORS, _ELEMENTS = 3, 509  # of each group, and of each tensor
_FIRST_PERIOD, _PERIOD = 4, 20  # steps from one sample to the next, until there is a verdict and afterwards
_SAMPLES_FOR_A_VERDICT = 3
# Other optimizers may keep master weights or round stochastically, and then 16-bit weights seldom move in one step.
_PLAIN_OPTIMIZERS = ("torch.optim.", "transformers.", "bitsandbytes.")


class _Sample(NamedTuple):
    group: str
    entry: Entry
    weight: Tensor
    gradient: Tensor


class Updates:
    def __init__(self, optimizer: Optimizer, patience: int) -> None:
        self.ratios: dict[str, float] = {}  # by group: the norm of an update over that of the weights
        self._optimizer: Optimizer = optimizer_layers(optimizer)[-1]  # type: ignore[assignment]
        self._patience = patience
        self._steps = 0
        self._samples: list[_Sample] = []
        self._is_telling = False  # whether they were taken at the full learning rate
        self._faults: list[str | None] = []  # of such samples
        self._highest_rate = 0.0
        self._steps_at_zero = 0

    def held(self) -> set[int]:
        """The ids of the optimizer's parameters."""
        return {id(parameter) for group in self._optimizer.param_groups for parameter in group["params"]}

    def step(self, entries: Sequence[Entry], groups: Mapping[str, list[int]]) -> str | None:
        """Call before each optimizer step that will not be skipped. Returns a warning, once for each cause."""
        rate = max((float(group.get("lr") or 0) for group in self._optimizer.param_groups), default=0)
        has_rate = any(group.get("lr") is not None for group in self._optimizer.param_groups)
        peak = max(self._highest_rate, *(peak_rate(group) or 0 for group in self._optimizer.param_groups))
        is_warming_up = rate > self._highest_rate
        self._highest_rate = max(self._highest_rate, rate)
        self._steps_at_zero = self._steps_at_zero + 1 if has_rate and not rate else 0

        warning = self._compare(entries) if self._samples else None
        has_verdict = len(self._faults) >= _SAMPLES_FOR_A_VERDICT
        if self._steps % (_PERIOD if has_verdict else _FIRST_PERIOD) == 1:
            self._is_telling = not (has_verdict or is_warming_up or self._steps_at_zero) and rate >= peak / 2
            self._samples = self._take(entries, groups)
        self._steps += 1
        if self._steps_at_zero == self._patience:
            return (
                f"the learning rate has been 0 for {counted(self._patience, 'step')}, so the weights do not move. "
                "Check the rate, that the scheduler is stepped, and that its schedule is as long as the run"
            )
        return warning

    def _take(self, entries: Sequence[Entry], groups: Mapping[str, list[int]]) -> list[_Sample]:
        samples = []
        for group, positions in groups.items():
            for position in positions[:: math.ceil(len(positions) / _TENSORS)]:
                entry = entries[position]
                weight, gradient = weight_of(entry), gradient_of(entry)
                if weight is not None and gradient is not None and gradient.layout is torch.strided:
                    samples.append(_Sample(group, entry, _some_of(weight), _some_of(gradient)))
        return [sample for sample in samples if len(sample.weight) == len(sample.gradient) > 0]

    def _compare(self, entries: Sequence[Entry]) -> str | None:
        samples, self._samples = self._samples, []
        now = [_some_of(weight_of(sample.entry)) for sample in samples]  # type: ignore[arg-type]
        rows = [torch.stack([old.weight, new, old.gradient]) for old, new in zip(samples, now, strict=True)]
        steps = torch.cat([row.to(rows[0].device) for row in rows], dim=1).cpu().split(list(map(len, now)), dim=1)
        for group in {sample.group: None for sample in samples}:
            before, after, _ = torch.cat(
                [s for s, one in zip(steps, samples, strict=True) if one.group == group], dim=1
            )
            if scale := float(before.norm()):
                self.ratios[group] = float((after - before).norm()) / scale
        if self._is_telling:
            self._faults.append(self._fault_in(samples, steps, entries))
            if len(self._faults) == _SAMPLES_FOR_A_VERDICT and all(self._faults):
                return self._faults[-1]
        return None

    def _fault_in(self, samples: list[_Sample], steps: Sequence[Tensor], entries: Sequence[Entry]) -> str | None:
        # A weight that moves although this optimizer lacks it has another, or a master copy in this one.
        held = self.held()
        pairs = list(zip(samples, steps, strict=True))
        outside = [step for sample, step in pairs if id(sample.entry.tensor) not in held and step[2].any()]
        if outside and all(torch.equal(before, after) for before, after, _ in outside) and not entries[0].shard:
            sizes = {entry.name: entry.numel for entry in entries if entry.tensor.requires_grad}
            missing = [
                entry.name for entry in entries if entry.tensor.grad is not None and id(entry.tensor) not in held
            ]
            return not_optimized(sizes, missing, len(held - {id(entry.tensor) for entry in entries}))
        if outside or not type(self._optimizer).__module__.startswith(_PLAIN_OPTIMIZERS):
            return None
        # Each tensor counts by its size, as its sample does not.
        shares = [(lost_share([tuple(step)]), sample.entry.numel) for sample, step in pairs if step[2].any()]
        share = sum(share * size for share, size in shares) / max(1, sum(size for _, size in shares))
        largest = max(samples, key=lambda sample: sample.entry.numel)
        return updates_lost(share, dtype_name(largest.entry.tensor.dtype), self._highest_rate or None)


def _some_of(tensor: Tensor) -> Tensor:
    """A copy of evenly spaced elements. The stride is odd, so that they do not all lie in one column."""
    values = local_values(tensor).flatten()
    return values[:: len(values) // _ELEMENTS | 1].to(torch.promote_types(values.dtype, torch.float32), copy=True)
