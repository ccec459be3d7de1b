"""`compare_outputs`. This file imports no torch until it is called."""

from __future__ import annotations

import itertools
import math
from types import MappingProxyType
from typing import TYPE_CHECKING

from toolkit._base.imports import is_instance, is_module
from toolkit._base.text import abridge
from toolkit._base.warnings import warn_at_caller
from toolkit.checks._outputs.result import OutputDiff, OutputRow, Status
from toolkit.errors import UnsupportedModelError

if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping

    from torch.nn import Module

    from toolkit.checks._outputs.blame import GradientPair
    from toolkit.checks._outputs.pairing import Pair
    from toolkit.checks._outputs.recording import Recording


def compare_outputs(first: Module, second: Module, inputs: object, *, gradients: bool = False) -> OutputDiff:
    """Whether two models compute the same up to rounding, and if not, in which module they part.

    >>> import copy, torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Linear(8, 8))
    >>> compare_outputs(model, copy.deepcopy(model).bfloat16(), torch.randn(16, 8)).same
    True
    >>> port = torch.nn.Sequential(model[0], torch.nn.GELU("tanh"), model[2])
    >>> compare_outputs(model, port, torch.randn(16, 8)).module
    '1'

    Modules are paired by what they compute, so the two may differ in names, structure, dtype, device and output type.
    Copies of them run in eval mode: neither model nor the inputs change.

    Args:
        first: The reference. Modules are reported by their names in it.
        second: The port, the merge or the conversion.
        inputs: One argument, a tuple of arguments, or a mapping of keywords. Tensors are moved to each model's device,
            and floating ones are cast to its dtype.
        gradients: Whether to compare the backward pass too.

    Raises:
        TypeError: A model is no module, or returns no tensor.
        ValueError: Both models return nothing but NaN, or one is a peft model that holds the other.
        UnsupportedModelError: A model's weights are sharded, offloaded or on the meta device.
    """
    from toolkit._backends.torch.autograd import has_gradient_hooks
    from toolkit.checks._outputs import blame, symptoms
    from toolkit.checks._outputs.pairing import by_place, pair_activations
    from toolkit.checks._outputs.recording import measure_rounding

    epsilon = max(_checked_epsilon(first, "first"), _checked_epsilon(second, "second"))
    _check_not_merged_in_place(first, second)
    ours, theirs, outputs = _record_both(first, second, inputs, epsilon)
    if gradients:  # only now is it known which outputs both models have
        ours, theirs, outputs = _record_both(first, second, inputs, epsilon, _roots(theirs, outputs))
    has_same_operators = ours.operators == theirs.operators
    # The coarser model's rounding settles nearly every case, and saves a pass.
    for recording, model in sorted([(ours, first), (theirs, second)], key=lambda side: -side[0].epsilon):
        measure_rounding(recording, model, inputs, epsilon)
        inner = pair_activations(ours, theirs)
        pairs = inner | {pair.first: pair for pair in outputs.values()}
        culprit = blame.first_difference(outputs.values(), pairs)
        if not (gradients or blame.is_borderline(outputs.values(), culprit, has_same_operators=has_same_operators)):
            break
    if culprit is not None:
        are_alike = _sizes(first, culprit.first.module) == _sizes(second, culprit.second.module)
        changed = blame.changed_in_passing(culprit, inner, by_place(ours, theirs))
        if earlier := changed or blame.inherited(culprit, inner, are_alike):
            pairs |= {culprit.first: inner.get(culprit.first, culprit), earlier.first: earlier}
            culprit = earlier
    rows = [_row(pair, culprit) for pair in sorted(pairs.values(), key=lambda pair: pair.first.index)]
    notes = [*_unchecked(ours, theirs, outputs), *_coarser_inside(ours, theirs, epsilon)]
    if culprit is None and (blind_spot := _blind_spot(rows)):
        notes.append(blind_spot)
        warn_at_caller(f"no difference was found, but the comparison is inconclusive: {blind_spot}")
    module = None
    looks: list[str] = []
    if culprit is not None:
        one, other = culprit.first, culprit.second
        module = one.module
        looks += symptoms.symptoms_of_values(one.sketch, other.sketch, culprit.features, culprit.rounding, inputs)
        if culprit.features is None:
            looks += symptoms.symptoms_of_modules(first.get_submodule(module), second.get_submodule(other.module))
        if 0.1 < culprit.error < math.inf and all(pair.error < culprit.error / 1000 for pair in outputs.values()):
            notes.append("nearly all of this difference cancels out later. If it is meant, the bug is behind it")
        notes += ["the gradients were not compared, since the forward passes differ"] if gradients else []
    elif gradients:
        backward = blame.pair_gradients(pairs.values())
        wrong = blame.first_gradient_difference(backward)
        rows += [_gradient_row(pair, wrong) for pair in backward]
        notes += _unchecked_gradients(ours, backward)
        if any(map(has_gradient_hooks, [*first.parameters(), *second.parameters()])):
            notes.append("hooks that were put on parameters with register_hook were not run")
        if wrong is not None:
            module, sketch, other_sketch = wrong.first.module, wrong.first.sketch, wrong.second.sketch
            if sketch and other_sketch:
                looks += symptoms.symptoms_of_values(sketch, other_sketch, None, wrong.rounding, inputs)
            else:
                looks.append(f"no gradient arrives in the {'second' if sketch else 'first'} model")
    output_rows = tuple(_row(pair, None, key or "result") for key, pair in outputs.items())
    return OutputDiff(module, tuple(looks), output_rows, tuple(rows), tuple(notes))


def _record_both(
    first: Module, second: Module, inputs: object, epsilon: float, roots: Mapping[str, str] = MappingProxyType({})
) -> tuple[Recording, Recording, dict[str, Pair]]:
    from toolkit.checks._outputs.pairing import pair_outputs
    from toolkit.checks._outputs.recording import record

    ours = record(first, inputs, ([], epsilon), list(roots))
    theirs = record(second, inputs, (ours.choices, epsilon), list(roots.values()))
    for side, recording in {"first": ours, "second": theirs}.items():
        if not recording.outputs:
            raise TypeError(
                f"{side} returns no tensor, or only empty ones; expected one, alone or in a tuple, mapping or dataclass"
            )
    outputs = pair_outputs(ours, theirs)
    if all(pair.first.sketch.is_all_nan and pair.second.sketch.is_all_nan for pair in outputs.values()):
        raise ValueError("both models return nothing but NaN; toolkit.params.find_nonfinite shows where it is made")
    return ours, theirs, outputs


def _roots(theirs: Recording, outputs: dict[str, Pair]) -> dict[str, str]:
    """Each output's name in the first model and in the second. A loss counts only if there is nothing larger."""
    names = {output: key for key, output in theirs.outputs.items()}
    larger = {key: pair for key, pair in outputs.items() if pair.first.sketch.sample.size > 1 and pair.first.rounding}
    return {key: names[pair.second] for key, pair in (larger or outputs).items()}


def _check_not_merged_in_place(first: Module, second: Module) -> None:
    for outer, inner in (first, second), (second, first):
        if is_instance(outer, "peft.peft_model", "PeftModel") and any(module is inner for module in outer.modules()):
            raise ValueError(
                "one model is part of the other, so it would be compared with itself. peft's merge_and_unload() and "
                "unload() work in place: load the adapter again, and merge copy.deepcopy(model)"
            )


def _sizes(model: Module, name: str) -> list[int]:
    return sorted(parameter.numel() for parameter in model.get_submodule(name).parameters())


def _checked_epsilon(model: Module, side: str) -> float:
    """That of the model's coarsest weights."""
    import torch

    from toolkit._backends.loading import holds_weights_elsewhere
    from toolkit._base.imports import is_dtensor

    if not is_module(model):
        raise TypeError(f"{side} is a {type(model).__name__}; expected a torch module. Wrap a function in one")
    weights = list(model.parameters())
    if holds_weights_elsewhere(model) or any(weight.is_meta or is_dtensor(weight) for weight in weights):
        raise UnsupportedModelError(
            f"{side} has weights that are sharded, offloaded or on the meta device. Load it whole, in one process"
        )
    dtypes = {weight.dtype for weight in weights if weight.is_floating_point() and weight.element_size() > 1}
    dtypes |= {torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
    return max(torch.finfo(dtype).eps for dtype in dtypes or {torch.float32})


def _row(pair: Pair, culprit: Pair | None, tensor: str | None = None) -> OutputRow:
    from toolkit.checks._outputs.pairing import DIFFERS

    (module, side, _), (counterpart, _, _) = (one.places[-1 if tensor else 0] for one in (pair.first, pair.second))
    status: Status = "first" if pair is culprit else "differs" if pair.ratio > DIFFERS else "same"
    return OutputRow(module, tensor or side, counterpart, pair.error, pair.rounding, status)


def _gradient_row(pair: GradientPair, culprit: GradientPair | None) -> OutputRow:
    from toolkit.checks._outputs.blame import GRADIENT_DIFFERS

    status: Status = "first" if pair is culprit else "differs" if pair.ratio > GRADIENT_DIFFERS else "same"
    (module, label), (counterpart, _) = pair.first.place, pair.second.place
    return OutputRow(module, f"gradient of {label}", counterpart, pair.error, pair.rounding, status)


def _unchecked(ours: Recording, theirs: Recording, outputs: dict[str, Pair]) -> Iterator[str]:
    compared = set(itertools.chain.from_iterable((pair.first, pair.second) for pair in outputs.values()))
    for side, recording in {"first": ours, "second": theirs}.items():
        if alone := [key for key, output in recording.outputs.items() if output not in compared]:
            yield f"outputs that only the {side} model has were not compared: {abridge(alone, 4)}"
    if skipped := list(dict.fromkeys(ours.skipped + theirs.skipped)):
        yield f"outputs that are no numbers, arrays or dense tensors were not compared: {abridge(skipped, 4)}"
    for key, pair in outputs.items():
        if not (pair.first.sketch.is_finite or pair.second.sketch.is_finite):
            yield f"both models have NaN in {key or 'their result'}"
        if pair.first.sketch.shape != pair.second.sketch.shape and pair.error < math.inf:
            shapes = f"{list(pair.first.sketch.shape)} and {list(pair.second.sketch.shape)}"
            yield f"the shapes of {key or 'the results'} are {shapes}; only the values were compared, in order"


def _coarser_inside(ours: Recording, theirs: Recording, epsilon: float) -> Iterator[str]:
    for side, recording in {"first": ours, "second": theirs}.items():
        if recording.epsilon > epsilon:
            yield f"part of the {side} model runs in a lower precision than the weights have, which counts as rounding"


def _blind_spot(rows: list[OutputRow]) -> str | None:
    worst = max(rows, key=lambda row: row.rounding)
    if worst.rounding <= 0.1:
        return None
    place = f"the {worst.tensor} of {worst.module or 'the model'}"
    return f"rounding alone moves {place} by {worst.rounding:.0%}, and can hide a bug. Try float32"


def _unchecked_gradients(ours: Recording, compared: list[GradientPair]) -> Iterator[str]:
    leaves = {one for activation in ours.activations for one in activation.gradients if one.is_leaf and one.sketch}
    if not leaves:
        yield "no gradient was compared: no output of the first model depends on a parameter or a floating input"
    elif alone := leaves - {pair.first for pair in compared}:
        yield f"{len(alone):,} of {len(leaves):,} gradients were not compared: the second model has no equal tensor"
