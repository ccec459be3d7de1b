"""Whether the weights move, from a small sample.

Some elements of some weights of each group are copied before an optimizer step, and compared at the next check.
That happens in one step out of several.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from toolkit._backends.wrappers import optimizer_layers
from toolkit._base.dtype_names import dtype_name
from toolkit._base.text import counted
from toolkit._inventory import Entry
from toolkit._learning import LEAST_UNTRAINED, lost_share, not_optimized, peak_rate, updates_lost, zero_rate
from toolkit.params._health.norms import joined, without_autocast
from toolkit.params._health.samples import Sample

_TENSORS = 3  # of each group
_FIRST_PERIOD, _PERIOD = 4, 20  # steps from one sample to the next, until there is a verdict and afterwards
_SAMPLES_FOR_A_VERDICT = 3
_STEPS_TO_MOVE = 8  # for a weight that the optimizer lacks. Another optimizer need not step every time.
_AS_GOOD_AS_ZERO = 1e-15  # times the highest rate. A schedule that ends in time does not stay down there.
# Other optimizers may keep master weights or round stochastically, and then 16-bit weights seldom move in one step.
_PLAIN_OPTIMIZERS = ("torch.optim.", "transformers.", "bitsandbytes.")
_NO_STEP = (
    "the weights have gradients, but do not change at all. Call optimizer.step() after each check, and zero_grad() "
    "only after that"
)


class Updates:
    def __init__(self, optimizer: Optimizer, patience: int) -> None:
        self.ratios: dict[str, float] = {}  # by group: the norm of an update over that of the weights
        self._optimizer: Optimizer = optimizer_layers(optimizer)[-1]  # type: ignore[assignment]
        self._patience = patience
        self._steps = 0
        self._samples: list[tuple[str, Sample]] = []  # each with its group
        self._is_telling = False  # whether they were taken at the full learning rate
        self._faults: list[str | None] = []  # of such samples
        self._highest_rate = 0.0
        self._steps_at_zero = 0
        self._outsiders: list[Sample] = []  # of weights that have a gradient, and that the optimizer lacks
        self._outsiders_due = 0  # the step in which to look at those again
        self._known_outsiders: set[str] = set()

    @property
    def is_rate_zero(self) -> bool:
        return self._steps_at_zero > 0

    def held(self) -> set[int]:
        """The ids of the optimizer's parameters."""
        return _ids_in(self._optimizer.param_groups)

    def step(self, entries: Sequence[Entry], groups: Callable[[], Mapping[str, list[int]]]) -> Iterator[str | None]:
        """Run before each optimizer step that will not be skipped. Yields a warning once for each cause."""
        rates = [float(group["lr"]) for group in self._optimizer.param_groups if group.get("lr") is not None]
        rate = max(rates, default=0)
        is_warming_up = rate > self._highest_rate
        self._highest_rate = max(self._highest_rate, rate)
        is_zero = bool(rates) and rate <= _AS_GOOD_AS_ZERO * self._highest_rate
        self._steps_at_zero = self._steps_at_zero + 1 if is_zero else 0
        self._steps += 1

        if self._samples:
            yield self._compare()
        if self._outsiders and self._steps >= self._outsiders_due:
            yield self._about_outsiders(entries)
        has_verdict = len(self._faults) >= _SAMPLES_FOR_A_VERDICT
        if self._steps % (_PERIOD if has_verdict else _FIRST_PERIOD) == 2:
            peak = max(self._highest_rate, *(peak_rate(group) or 0 for group in self._optimizer.param_groups))
            is_at_full_rate = not (is_warming_up or is_zero) and rate >= peak / 2
            self._is_telling = is_at_full_rate and not has_verdict
            self._samples = [
                (group, sample)
                for group, positions in groups().items()
                for sample in _some_samples([entries[position] for position in positions], self._is_telling)
            ]
            if not self._outsiders:
                self._sample_outsiders(entries, is_at_full_rate)
        if self._steps_at_zero == self._patience:
            yield (
                f"the learning rate has been {'next to 0' if rate else '0'} for {counted(self._patience, 'step')}, so "
                "the weights do not move. Check the rate, that the scheduler is stepped as often as its schedule "
                "assumes, and that the schedule is as long as the run"
            )
        elif self._steps == self._patience and not is_zero:
            yield self._about_groups_at_zero(entries)

    def _about_groups_at_zero(self, entries: Sequence[Entry]) -> str | None:
        at_zero = _ids_in(group for group in self._optimizer.param_groups if peak_rate(group) == 0)
        sizes, still = _sizes(entries), [entry.name for entry in _trained(entries) if id(entry.tensor) in at_zero]
        is_much = sum(sizes[name] for name in still) >= LEAST_UNTRAINED * sum(sizes.values())
        return zero_rate(sizes, still) if still and is_much else None

    def _sample_outsiders(self, entries: Sequence[Entry], is_at_full_rate: bool) -> None:
        """They may appear at any time, as when a layer is unfrozen."""
        held = self.held()
        if entries[0].shard or not (outside := [entry for entry in entries if id(entry.tensor) not in held]):
            return
        # The optimizer's other tensors may be master copies, whose changes show in the weights only at the full rate.
        if is_at_full_rate or len(held) + len(outside) == len(entries):
            new = [entry for entry in _trained(outside) if entry.name not in self._known_outsiders]
            self._known_outsiders.update(entry.name for entry in new)
            self._outsiders, self._outsiders_due = _some_samples(new, True), self._steps + _STEPS_TO_MOVE

    def _about_outsiders(self, entries: Sequence[Entry]) -> str | None:
        """A weight that moves although this optimizer lacks it has another, or a master copy in this one."""
        samples, self._outsiders, held = self._outsiders, [], self.held()
        samples = [sample for sample in samples if id(sample.entry.tensor) not in held and sample.gradient.any()]  # type: ignore[union-attr]
        if not samples or not all(map(_is_unchanged, samples)):
            return None
        missing = [entry.name for entry in _trained(entries) if id(entry.tensor) not in held]
        return not_optimized(_sizes(entries), missing, len(held - {id(entry.tensor) for entry in entries}))

    def _compare(self) -> str | None:
        groups, samples = zip(*self._samples, strict=True)
        self._samples = []
        now = [values for values in map(Sample.now, samples) if values is not None]
        if len(now) < len(samples):
            return None
        parts = [sample.weight for sample in samples] + now
        parts += [sample.gradient for sample in samples if sample.gradient is not None]
        lengths = [len(sample.counts) for sample in samples]
        with without_autocast():
            table = joined(parts).cpu().double().view(-1, sum(lengths))  # before, after, and maybe the gradient
        before, after = table.numpy()[:2]
        numbers = {group: number for number, group in enumerate(set(groups))}
        owners = np.repeat([numbers[group] for group in groups], lengths)
        counts = np.concatenate([sample.counts for sample in samples])
        with np.errstate(all="ignore"):
            squares = np.bincount(owners, counts * (after - before) ** 2) / np.bincount(owners, counts * before**2)
        self.ratios |= zip(numbers, np.sqrt(squares).tolist(), strict=True)
        if self._is_telling:
            self._faults.append(self._fault_in(zip(samples, table.split(lengths, dim=1), strict=True)))
            if len(self._faults) == _SAMPLES_FOR_A_VERDICT and all(self._faults):
                return self._faults[-1]
        return None

    def _fault_in(self, steps: Iterable[tuple[Sample, Tensor]]) -> str | None:
        """Each sample comes with three rows: its weights before and after the step, and its gradient."""
        is_plain = type(self._optimizer).__module__.startswith(_PLAIN_OPTIMIZERS)
        if not is_plain or isinstance(self._optimizer, torch.optim.LBFGS):  # which is checked within steps
            return None
        groups = self._optimizer.param_groups
        rates = {id(weight): float(group.get("lr") or 0) for group in groups for weight in group["params"]}
        steps = [(sample, step) for sample, step in steps if rates.get(id(sample.entry.tensor)) and step[2].any()]
        if not steps:
            return None
        if all(torch.equal(step[0], step[1]) for _, step in steps) and any(
            _must_move(step, rates[id(sample.entry.tensor)], sample.weight.dtype) for sample, step in steps
        ):
            return _NO_STEP
        sizes = [sample.counts @ (step[2] != 0).numpy() for sample, step in steps]
        share = float(np.average([lost_share([tuple(step)]) for _, step in steps], weights=sizes))
        largest = steps[np.argmax(sizes)][0].entry.tensor
        return updates_lost(share, dtype_name(largest.dtype), rates[id(largest)])


def _some_samples(entries: Sequence[Entry], keeps_gradient: bool) -> list[Sample]:
    some = entries[:: math.ceil(len(entries) / _TENSORS) or 1]
    return [sample for entry in some if (sample := Sample.of(entry, keeps_gradient=keeps_gradient))]


def _is_unchanged(sample: Sample) -> bool:
    now = sample.now()
    return now is not None and torch.equal(now.to(sample.weight), sample.weight)


def _must_move(step: Tensor, rate: float, dtype: torch.dtype) -> bool:
    """Whether some update is too large to be rounded away, be it SGD's or that of Adam, which is about the rate."""
    before, _, gradient = step
    return bool((rate * gradient.abs().clamp(max=1) > 16 * torch.finfo(dtype).eps * before.abs()).any())


def _ids_in(groups: Iterable[Mapping[str, list[Tensor]]]) -> set[int]:
    return {id(parameter) for group in groups for parameter in group["params"]}


def _trained(entries: Iterable[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.tensor.requires_grad and entry.tensor.grad is not None]


def _sizes(entries: Iterable[Entry]) -> dict[str, int]:
    return {entry.name: entry.numel for entry in entries if entry.tensor.requires_grad}
