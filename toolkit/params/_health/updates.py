"""Whether the weights move, from a small sample.

Some elements of some weights of each group are copied before an optimizer step, and compared at the next check.
That happens in one step out of several.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer

from toolkit._backends.torch.fsdp import FlatShard
from toolkit._backends.wrappers import optimizer_layers
from toolkit._base.dtype_names import dtype_name
from toolkit._base.text import counted
from toolkit._inventory import Entry
from toolkit._learning import LEAST_UNTRAINED, lost_share, not_optimized, peak_rate, updates_lost, zero_rate
from toolkit.params._health.norms import joined, without_autocast
from toolkit.params._health.reading import Reading
from toolkit.params._health.samples import Sample, samples_of

_FIRST_PERIOD, _PERIOD = 4, 20  # steps from one sample to the next, while a verdict is due and otherwise
_SAMPLES_FOR_A_VERDICT = 3
_STEPS_TO_MOVE = 8  # for a weight that the optimizer lacks. Another optimizer need not step every time.
_STUCK, _LARGE_PART = 0.9, 0.25  # the share of a tensor's weights that stay, and that of all the weights
_AS_GOOD_AS_ZERO = 1e-15  # times the highest rate. A schedule that ends in time does not stay down there.
# Other optimizers may keep master weights or round stochastically, and then 16-bit weights seldom move in one step.
_PLAIN_OPTIMIZERS = ("torch.optim.", "transformers.", "bitsandbytes.")
_NO_STEP = (
    "the weights have gradients, but are not moved by them. Call optimizer.step() after each check, and zero_grad() "
    "only after that"
)

_Groups = Callable[[Reading], Mapping[str, list[int]]]  # the positions of the parameters that have a gradient


class Updates:
    def __init__(self, optimizer: Optimizer, patience: int) -> None:
        self.ratios: dict[str, float] = {}  # by group: the norm of an update over that of the weights
        self._optimizer: Optimizer = optimizer_layers(optimizer)[-1]  # type: ignore[assignment]
        self._patience = patience
        self._steps = 0
        self._samples: list[tuple[str, Sample]] = []  # each with its group
        self._is_telling = False  # whether they were taken at the full learning rate
        self._faults: list[str | None] = []  # of such samples
        self._untouched = 0  # samples in a row that their gradients did not change, though they should have
        self._trainable = 0  # tensors, at the last sample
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

    def step(self, entries: Sequence[Entry], reading: Reading, groups: _Groups) -> Iterator[str | None]:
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
        if self._steps % _FIRST_PERIOD == 2:
            peak = max(self._highest_rate, *(peak_rate(group) or 0 for group in self._optimizer.param_groups))
            is_at_full_rate = not (is_warming_up or is_zero) and rate >= peak / 2
            self._sample_if_due(entries, reading, groups, is_at_full_rate)
        if self._steps_at_zero == self._patience:
            yield (
                f"the learning rate has been {'next to 0' if rate else '0'} for {counted(self._patience, 'step')}, so "
                "the weights do not move. Check the rate, that the scheduler is stepped as often as its schedule "
                "assumes, and that the schedule is as long as the run"
            )
        elif self._steps == self._patience and not is_zero:
            yield self._about_groups_at_zero(entries)

    def _sample_if_due(
        self, entries: Sequence[Entry], reading: Reading, groups: _Groups, is_at_full_rate: bool
    ) -> None:
        is_due = self._steps < _PERIOD or self._steps % _PERIOD == 2
        if is_due:
            earlier, self._trainable = self._trainable, sum(entry.tensor.requires_grad for entry in entries)
            if self._trainable > earlier:
                self._judge_again()
        is_open = len(self._faults) < _SAMPLES_FOR_A_VERDICT and not self.is_rate_zero
        self._is_telling = is_open and is_at_full_rate
        if self._is_telling or is_due:
            self._samples = [
                (group, sample)
                for group, positions in groups(reading).items()
                for sample in samples_of(
                    map(entries.__getitem__, positions), reading.before[positions], keeps_gradient=is_open
                )
            ]
            if not (self._outsiders or self.is_rate_zero):
                self._sample_outsiders(entries, is_at_full_rate)

    def _judge_again(self) -> None:
        """A run that began well may go wrong later, as when a backbone is unfrozen at a tiny rate."""
        if not all(self._faults):
            self._faults = []

    def _about_groups_at_zero(self, entries: Sequence[Entry]) -> str | None:
        at_zero = _ids_in(group for group in self._optimizer.param_groups if peak_rate(group) == 0)
        sizes, still = _sizes(entries), [entry.name for entry in _trained(entries) if id(entry.tensor) in at_zero]
        is_much = sum(sizes[name] for name in still) >= LEAST_UNTRAINED * sum(sizes.values())
        return zero_rate(sizes, still) if still and is_much else None

    def _sample_outsiders(self, entries: Sequence[Entry], is_at_full_rate: bool) -> None:
        """They may appear at any time, as when a layer is unfrozen."""
        held = self.held()
        outside = [
            entry for entry in entries if id(entry.tensor) not in held and not isinstance(entry.shard, FlatShard)
        ]
        new = [entry for entry in _trained(outside) if entry.name not in self._known_outsiders]
        # The optimizer's other tensors may be master copies, whose changes show in 16 bits only at the full rate.
        may_have_masters = len(held) + len(outside) > len(entries) and any(one.tensor.element_size() < 4 for one in new)
        if new and (is_at_full_rate or not may_have_masters):
            self._known_outsiders.update(entry.name for entry in new)
            self._outsiders = samples_of(new, np.zeros(len(new)), keeps_gradient=True)
            self._outsiders_due = self._steps + _STEPS_TO_MOVE

    def _about_outsiders(self, entries: Sequence[Entry]) -> str | None:
        """A weight that moves although this optimizer lacks it has another, or a master copy in this one."""
        samples, self._outsiders, held = self._outsiders, [], self.held()
        samples = [sample for sample in samples if id(sample.entry.tensor) not in held and sample.gradient.any()]  # type: ignore[union-attr]
        if not samples or not all(map(_is_unchanged, samples)):
            return None
        self._known_outsiders.update(entry.name for entry in entries)  # one warning is enough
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
        if len(table) > 2:
            return self._verdict(zip(samples, table.split(lengths, dim=1), strict=True))
        if np.array_equal(before, after):
            self._judge_again()
        return None

    def _verdict(self, steps: Iterable[tuple[Sample, Tensor]]) -> str | None:
        """Each sample comes with three rows: its weights before and after the step, and its gradient."""
        is_plain = f"{type(self._optimizer).__module__}.".startswith(_PLAIN_OPTIMIZERS)
        rates, decays = self._setting("lr"), self._setting("weight_decay")
        steps = [(sample, step) for sample, step in steps if rates.get(id(sample.entry.tensor)) and step[2].any()]
        if not (steps and is_plain) or isinstance(self._optimizer, torch.optim.LBFGS):  # which is checked within steps
            self._faults += [None] * self._is_telling
            return None
        cases = [(step, sample.weight.dtype, id(sample.entry.tensor)) for sample, step in steps]
        is_untouched = all(_has_only_decayed(step, rates[key] * decays[key], dtype) for step, dtype, key in cases)
        is_untouched = is_untouched and any(_must_move(step, rates[key], dtype) for step, dtype, key in cases)
        self._untouched = self._untouched + 1 if is_untouched else 0
        if self._untouched == _SAMPLES_FOR_A_VERDICT:
            self._faults = [_NO_STEP] * _SAMPLES_FOR_A_VERDICT
        elif self._is_telling:
            self._faults.append(None if is_untouched else _about_rounding(steps, rates))
        return self._faults[-1] if len(self._faults) == _SAMPLES_FOR_A_VERDICT and all(self._faults) else None

    def _setting(self, name: str) -> dict[int, float]:
        """By the id of each of the optimizer's parameters."""
        groups = [(float(group.get(name) or 0), group["params"]) for group in self._optimizer.param_groups]
        return {id(weight): value for value, weights in groups for weight in weights}


def _about_rounding(steps: list[tuple[Sample, Tensor]], rates: Mapping[int, float]) -> str | None:
    """Of the whole, or else of a large part. LoRA's B starts at zero and so always moves, while its A may be stuck."""
    sizes = np.array([sample.counts @ (step[2] != 0).numpy() for sample, step in steps])
    shares = np.array([lost_share([tuple(step)]) for _, step in steps])

    def about(weights: NDArray[np.float64], names: Collection[str] = ()) -> str | None:
        largest = steps[np.argmax(weights)][0].entry.tensor
        share = float(np.average(shares, weights=weights))
        return updates_lost(share, dtype_name(largest.dtype), rates[id(largest)], names)

    is_stuck = shares > _STUCK
    if (of_all := about(sizes)) or sizes @ is_stuck < _LARGE_PART * sizes.sum():
        return of_all
    return about(sizes * is_stuck, [sample.entry.name for sample, _ in itertools.compress(steps, is_stuck)])


def _is_unchanged(sample: Sample) -> bool:
    now = sample.now()
    return now is not None and torch.equal(now.to(sample.weight), sample.weight)


def _has_only_decayed(step: Tensor, decay: float, dtype: torch.dtype) -> bool:
    """Whether the weights have stayed, or have shrunk as AdamW shrinks those whose gradient is zero."""
    before, after, _ = step
    return torch.equal(before, after) or torch.allclose(after, before * (1 - decay), torch.finfo(dtype).eps, 0)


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
