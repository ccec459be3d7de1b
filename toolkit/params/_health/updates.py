"""Whether the weights move, from a small sample.

Some elements of some weights of each group are copied before an optimizer step, and compared at the next check.
That happens in one step out of several, and on this rank's own part of the weights.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from toolkit._backends.wrappers import optimizer_layers
from toolkit._base.dtype_names import dtype_name
from toolkit._base.text import counted
from toolkit._inventory import Entry
from toolkit._learning import lost_share, not_optimized, peak_rate, updates_lost
from toolkit.params._health.norms import joined, without_autocast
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
    gradient: Tensor | None  # only a verdict needs it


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

    def step(self, entries: Sequence[Entry], groups: Callable[[], Mapping[str, list[int]]]) -> str | None:
        """Call before each optimizer step that will not be skipped. Returns a warning, once for each cause."""
        rates = [float(group["lr"]) for group in self._optimizer.param_groups if group.get("lr") is not None]
        rate = max(rates, default=0)
        is_warming_up = rate > self._highest_rate
        self._highest_rate = max(self._highest_rate, rate)
        self._steps_at_zero = self._steps_at_zero + 1 if rates and not rate else 0

        warning = self._compare(entries) if self._samples else None
        has_verdict = len(self._faults) >= _SAMPLES_FOR_A_VERDICT
        if self._steps % (_PERIOD if has_verdict else _FIRST_PERIOD) == 1:
            peak = max(self._highest_rate, *(peak_rate(group) or 0 for group in self._optimizer.param_groups))
            self._is_telling = not (has_verdict or is_warming_up or self._steps_at_zero) and rate >= peak / 2
            self._samples = self._take(entries, groups())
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
                if weight is None or gradient is None or gradient.layout is not torch.strided:
                    continue
                weight, gradient = _some_of(weight), _some_of(gradient)
                if weight.numel() == gradient.numel() > 0:
                    kept = gradient.clone() if self._is_telling else None
                    samples.append(_Sample(group, entry, weight.clone(), kept))
        return samples

    def _compare(self, entries: Sequence[Entry]) -> str | None:
        samples, self._samples = self._samples, []
        lengths = [sample.weight.numel() for sample in samples]
        parts = [sample.weight for sample in samples]
        parts += [_some_of(weight_of(sample.entry)) for sample in samples]  # type: ignore[arg-type]
        if [part.numel() for part in parts] != 2 * lengths:  # a weight has been resized
            return None
        parts += [sample.gradient for sample in samples if sample.gradient is not None]
        with without_autocast():
            table = joined(parts).cpu().double().view(-1, sum(lengths))  # before, after, and maybe the gradient
        before, after = table.numpy()[:2]
        numbers = {group: number for number, group in enumerate({sample.group for sample in samples})}
        owners = np.repeat([numbers[sample.group] for sample in samples], lengths)
        with np.errstate(all="ignore"):
            ratios = np.sqrt(np.bincount(owners, (after - before) ** 2) / np.bincount(owners, before**2))
        self.ratios |= zip(numbers, ratios.tolist(), strict=True)
        if self._is_telling:
            self._faults.append(self._fault_in(samples, table.split(lengths, dim=1), entries))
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
        is_plain = type(self._optimizer).__module__.startswith(_PLAIN_OPTIMIZERS)
        if outside or not is_plain or isinstance(self._optimizer, torch.optim.LBFGS):  # which is checked within steps
            return None
        # Each tensor counts by its size, as its sample does not.
        shares = [(lost_share([tuple(step)]), sample.entry.numel) for sample, step in pairs if step[2].any()]
        share = sum(share * size for share, size in shares) / max(1, sum(size for _, size in shares))
        largest = max(samples, key=lambda sample: sample.entry.numel)
        return updates_lost(share, dtype_name(largest.entry.tensor.dtype), self._highest_rate or None)


def _some_of(tensor: Tensor) -> Tensor:
    """Evenly spaced elements. The stride is odd, so that they do not all lie in one column."""
    values = local_values(tensor).flatten()
    return values[:: values.numel() // _ELEMENTS | 1]
