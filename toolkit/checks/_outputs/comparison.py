"""The passes that a comparison takes, and its result."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch.nn import Module

from toolkit._backends.torch.autograd import has_gradient_hooks
from toolkit._base.text import abridge
from toolkit._names.patterns import fold
from toolkit.checks._outputs import backward, blame, notes, symptoms
from toolkit.checks._outputs.graph import Activation, Recording
from toolkit.checks._outputs.pairing import DIFFERS, Pair, by_place, pair_activations, pair_outputs
from toolkit.checks._outputs.recording import measure_rounding, record
from toolkit.checks._outputs.result import OutputDiff, OutputRow, Status
from toolkit.checks._outputs.rounding import Jitter
from toolkit.checks._outputs.ties import Ties

_LOSS_SCALE = 4096.0


class _Passes(NamedTuple):
    first: Recording
    second: Recording
    outputs: dict[str, Pair]  # by their names in the first model


@dataclass(frozen=True)
class Comparison:
    first: Module
    second: Module
    inputs: object
    epsilon: float  # of the coarsest weights in either
    is_padding: torch.Tensor | None = None  # the positions to leave out

    def forward_only(self) -> OutputDiff:
        return self._forward(self._record({}))[0]

    def with_gradients(self) -> OutputDiff:
        """A loss gets a backward pass of its own, since its gradient would be lost beside that of the logits."""
        roots, *other_roots = _roots(self._record({}))  # only now is it known which outputs both models have
        diff = self._backward_in_range(roots)
        for losses in other_roots:
            if not diff.same:
                break
            other = self._backward_in_range(losses)
            if not other.same:
                where = f"only the gradient of {abridge(list(losses), 3)} differs, and not that of the other outputs"
                return replace(other, symptoms=(where, *other.symptoms))
            diff = replace(diff, notes=tuple(dict.fromkeys(diff.notes + other.notes)))
        return diff

    def _backward_in_range(self, roots: Mapping[str, str]) -> OutputDiff:
        """Small gradients underflow in float16. A run scales its loss against that, and so must a comparison."""
        diff = self._backward(self._record(roots))
        if diff.same or self.epsilon != torch.finfo(torch.float16).eps or diff.outputs[0].status != "same":
            return diff
        passes = self._record(roots, _LOSS_SCALE)
        scaled = self._backward(passes)
        if passes.first.has_overflowed or passes.second.has_overflowed:
            return diff
        if scaled.same:
            return replace(scaled, notes=(*scaled.notes, "some float16 gradients underflow unless the loss is scaled"))
        return min(diff, scaled, key=lambda each: sum(row.status != "same" for row in each.rows))

    def _record(self, roots: Mapping[str, str], scale: float = 1, *, aligns_axes: bool = True) -> _Passes:
        blank = Recording(dict.fromkeys(roots, scale), Ties(self.epsilon), {} if aligns_axes else None, self.is_padding)
        ours = record(self.first, self.inputs, blank)
        theirs = record(self.second, self.inputs, ours.followed(dict.fromkeys(roots.values(), scale)))
        for side, recording in {"first": ours, "second": theirs}.items():
            if not recording.outputs:
                raise TypeError(
                    f"{side} returns no tensor, or only empty ones; "
                    "expected one, alone or in a tuple, mapping or dataclass"
                )
        outputs = pair_outputs(ours, theirs)
        if all(pair.first.sketch.is_all_nan and pair.second.sketch.is_all_nan for pair in outputs.values()):
            raise ValueError("both models return nothing but NaN; toolkit.params.find_nonfinite shows where it is made")
        if aligns_axes and any(pair.first.sketch.has_reordered_axes(pair.second.sketch) for pair in outputs.values()):
            return self._record(roots, scale, aligns_axes=False)  # a transposition is then the bug, and must show
        return _Passes(ours, theirs, outputs)

    def _forward(self, passes: _Passes) -> tuple[OutputDiff, list[Pair]]:
        pairs, culprit = self._locate(passes)
        in_order = sorted(pairs.values(), key=lambda pair: pair.first.index)
        rows = tuple(_row(pair, culprit) for pair in in_order)
        outputs = tuple(_row(pair, None, key or "result") for key, pair in passes.outputs.items())
        precision = notes.about_precision(passes.first, passes.second, self.epsilon, self._coarsest_rounding(passes))
        remarks = (*notes.about_outputs(*passes), *precision)
        if culprit is None:
            return OutputDiff(None, (), outputs, rows, remarks), in_order
        module, suspects = blame.module_of(culprit, pairs)
        if suspects:
            places = abridge(fold(suspects), 4)
            remarks += (
                f"the bug may be in any of {places}: the second model has no equal of the tensors between them",
            )
        error = min(culprit.error, 1)
        if 0.1 < culprit.error < math.inf and all(pair.error < error / 1000 for pair in passes.outputs.values()):
            remarks += ("nearly all of this difference cancels out later. If it is meant, the bug is behind it",)
        return OutputDiff(module, tuple(self._symptoms(culprit, in_order)), outputs, rows, remarks), in_order

    def _locate(self, passes: _Passes) -> tuple[dict[Activation, Pair], Pair | None]:
        """All the pairs, and the one to blame. The coarser model's rounding settles nearly every case."""
        ours, theirs, outputs = passes
        is_alike, coarsest = ours.operators == theirs.operators, self._coarsest_rounding(passes)
        coarser, finer = sorted([(ours, self.first), (theirs, self.second)], key=lambda side: -side[0].epsilon)
        for (recording, model), seed in (coarser, 0), (finer, 0), (coarser, 1):
            if seed and not blame.may_be_chance(outputs.values()):
                break
            measure_rounding(recording, model, self.inputs, Jitter(coarsest, seed))
            inner = pair_activations(ours, theirs)
            pairs = inner | {pair.first: pair for pair in outputs.values()}
            culprit = blame.first_difference(outputs.values(), pairs)
            is_in_doubt = blame.is_borderline(outputs.values(), culprit, has_same_operators=is_alike)
            if ours.roots and not (is_in_doubt or culprit):
                gradients = self._gradients(passes, pairs.values())
                is_in_doubt = any(pair.first.is_leaf and backward.differs(pair) for pair in gradients)
            if not (is_in_doubt or blame.may_be_chance(outputs.values())):
                break
        if culprit is None:
            return pairs, None
        sizes = _sizes(self.second, culprit.second.module)
        if fused := blame.end_of_fused(culprit, ours, pairs, functools.partial(_own_weights, self.first), sum(sizes)):
            whole, between = fused
            return {one: pair for one, pair in pairs.items() if one not in between} | {whole.first: whole}, whole
        are_alike = _sizes(self.first, culprit.first.module) == sizes
        changed = blame.changed_in_passing(culprit, inner, by_place(ours, theirs))
        if earlier := changed or blame.inherited(culprit, inner, are_alike):
            return pairs | {culprit.first: inner.get(culprit.first, culprit), earlier.first: earlier}, earlier
        return pairs, culprit

    def _coarsest_rounding(self, passes: _Passes) -> float:
        """A cast below the weights' precision, as of RoPE's frequencies, is a bug unless both models have one.

        A model without parameters, such as a frozen graph, may be of any precision.
        """
        sides = (passes.first, self.first), (passes.second, self.second)
        own = [each.declared_epsilon if list(model.parameters()) else each.epsilon for each, model in sides]
        return max(self.epsilon, min(passes.first.epsilon, passes.second.epsilon), *own)

    def _symptoms(self, culprit: Pair, pairs: list[Pair]) -> Iterator[str]:
        one, other = culprit.first, culprit.second
        yield from symptoms.of_values(one.sketch, other.sketch, culprit.features, culprit.rounding, self.inputs)
        if culprit.features is None:
            earlier = (pair for pair in pairs if pair.first.index < one.index and pair.first.module != one.module)
            agreeing = [self._modules_of(pair) for pair in earlier if pair.ratio <= DIFFERS]
            yield from symptoms.of_modules(*self._modules_of(culprit), agreeing)

    def _modules_of(self, pair: Pair) -> tuple[Module, Module]:
        return _module_in(self.first, pair.first.module), _module_in(self.second, pair.second.module)

    def _backward(self, passes: _Passes) -> OutputDiff:
        diff, pairs = self._forward(passes)
        if not diff.same:
            return replace(
                diff, notes=(*diff.notes, "the gradients were not compared, since the forward passes differ")
            )
        gradients = self._gradients(passes, pairs)
        wrong = backward.first_gradient_difference(gradients, passes.first.activations)
        rows = (*diff.rows, *(_gradient_row(pair, wrong) for pair in gradients))
        remarks = (*diff.notes, *notes.about_gradients(passes.first, gradients))
        if any(map(has_gradient_hooks, [*self.first.parameters(), *self.second.parameters()])):
            remarks += ("hooks that were put on parameters with register_hook were not run",)
        if wrong is None:
            return replace(diff, rows=rows, notes=remarks)
        return OutputDiff(wrong.first.module, tuple(self._gradient_symptoms(wrong)), diff.outputs, rows, remarks)

    def _gradients(self, passes: _Passes, pairs: Iterable[Pair]) -> list[backward.GradientPair]:
        return backward.pair_gradients(pairs, (self.first, self.second), passes[:2], self.epsilon)

    def _gradient_symptoms(self, wrong: backward.GradientPair) -> Iterator[str]:
        one, other = wrong.first, wrong.second
        if not (one.sketch and other.sketch):
            yield f"no gradient arrives in the {'second' if one.sketch else 'first'} model"
        elif one.of.distance(other.of) > DIFFERS * wrong.rounding and one.is_leaf:
            name, other_name = (".".join(filter(None, gradient.place)) for gradient in (one, other))
            yield f"the gradient of {name} differs from that of {other_name}, where the two hold the same weights"
        else:
            yield from symptoms.of_values(one.sketch, other.sketch, None, wrong.rounding, self.inputs)


def _roots(passes: _Passes) -> list[dict[str, str]]:
    """For each backward pass, the names of its outputs in the first model and in the second."""
    names = {output: key for key, output in passes.second.outputs.items()}
    floating = {key: pair for key, pair in passes.outputs.items() if pair.first.rounding} or passes.outputs
    scalars = {key: names[pair.second] for key, pair in floating.items() if math.prod(pair.first.sketch.shape) == 1}
    larger = {key: names[pair.second] for key, pair in floating.items() if key not in scalars}
    return list(filter(None, [larger, scalars]))


def _module_in(model: Module, name: str) -> Module:
    """TorchScript refuses `get_submodule`."""
    return functools.reduce(getattr, filter(None, name.split(".")), model)


def _own_weights(model: Module, name: str) -> int:
    return sum(parameter.numel() for parameter in _module_in(model, name).parameters(recurse=False))


def _sizes(model: Module, name: str) -> list[int]:
    return sorted(parameter.numel() for parameter in _module_in(model, name).parameters())


def _row(pair: Pair, culprit: Pair | None, tensor: str | None = None) -> OutputRow:
    (module, side, _), (counterpart, _, _) = (one.places[-1 if tensor else 0] for one in (pair.first, pair.second))
    status: Status = "first" if pair is culprit else "differs" if pair.ratio > DIFFERS else "same"
    return OutputRow(module, tensor or side, counterpart, pair.error, pair.rounding, status)


def _gradient_row(pair: backward.GradientPair, culprit: backward.GradientPair | None) -> OutputRow:
    status: Status = "first" if pair is culprit else "differs" if backward.differs(pair) else "same"
    (module, label), (counterpart, _) = pair.first.place, pair.second.place
    return OutputRow(module, f"gradient of {label}", counterpart, pair.error, pair.rounding, status)
