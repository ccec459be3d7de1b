"""What a difference looks like. An explanation is given only if it accounts for nearly all of the difference."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from toolkit.checks._outputs.pairing import DIFFERS
from toolkit.checks._outputs.sketch import Array, Sketch, matched_features, relative_error, sketch_of
from toolkit.checks._outputs.structures import padding_in


def of_values(
    first: Sketch, second: Sketch, features: tuple[Array, Array] | None, rounding: float, inputs: object
) -> Iterator[str]:
    if first.is_finite != second.is_finite:
        yield f"NaN in the {'second' if first.is_finite else 'first'} model only"
        return
    is_misshapen = first.distance(second) == math.inf
    is_transposed = first.has_reordered_axes(second) and _have_equal_norms(first, second, rounding)
    if features is None and (is_misshapen or is_transposed):
        yield f"the shapes are {list(first.shape)} and {list(second.shape)}"
        if is_misshapen and first.layout == second.layout:
            yield "the same values in the same order, as from a wrong view or reshape"
        elif is_transposed:
            yield "a transposition: the same values, with the axes in another order"
        return
    while first.rest and second.rest and first.rest.distance(second.rest) == first.distance(second):
        first, second = first.rest, second.rest
    ours, theirs = (sample.astype(float) for sample in features or (first.sample, second.sample))
    error = relative_error(ours, theirs)
    limit = min(error / 3, max(DIFFERS * rounding, error / 100))
    factor = float(np.vdot(ours, theirs) / (np.vdot(ours, ours) or 1))
    if relative_error(ours, theirs - (factor - 1) * ours) < limit * min(1, abs(factor) or 1):
        digits = 3 + max(0, -math.floor(math.log10(abs(factor - 1) or 1)) - 1)
        yield f"{'a constant factor: ' * (ours.size > 2)}the second is {factor:.{digits}g} times the first"
        return
    if features is None and (where := _positions(first, second, rounding, inputs)):
        yield where
    by_feature, by_row = (relative_error(ours, theirs - (theirs - ours).mean(axis, keepdims=True)) for axis in (0, 1))
    if ours.shape[1] > 2 and by_row < min(limit, by_feature / 10):
        yield "a constant offset for each position, as from a log_softmax or from taking off the mean"
    elif len(ours) > 2 and by_feature < limit:
        yield "a constant offset for each feature, as from a missing or wrong bias"
    elif features is None and error > 0.1:
        has_same_values = relative_error(np.sort(ours), np.sort(theirs)) < limit
        if has_same_values and (found := matched_features(first, second)) and relative_error(*found) < limit:
            yield "a permutation: the same features in another order"
        elif _have_equal_norms(first, second, rounding) and not np.allclose(first.squares, second.squares, rtol=0.05):
            yield "a transposition or a permutation, perhaps: the whole has the same norm, but its rows do not"


def of_modules(first: Module, second: Module, agreeing: list[tuple[Module, Module]]) -> Iterator[str]:
    """What the two modules' own parameters and settings give away.

    A switch is no cause if it differs between earlier, `agreeing` modules too. An epsilon may matter only here.
    """
    theirs = dict(second.named_parameters(recurse=False))
    ours = dict(first.named_parameters(recurse=False))
    for name, weight in ours.items():
        other = theirs.get(name)
        if type(weight) is not torch.nn.Parameter or weight.is_meta:
            continue
        if name == "bias" and weight.any() and (other is None or not other.any()):
            if _look_equal(ours.get("weight"), theirs.get("weight")):  # or else a norm may have been folded into both
                yield "the bias is missing or zero in the second model"
        elif other is not None and weight.ndim == 2 and weight.shape == other.shape and _is_transposed(weight, other):
            yield f"{name} is transposed"
    for name, value in vars(first).items():
        other = vars(second).get(name)
        is_setting = isinstance(value, float | int | str) and type(other) is type(value)
        if is_setting and value != other and name != "training" and not name.startswith("_"):
            seen = [(vars(one).get(name), vars(two).get(name)) for one, two in agreeing if type(one) is type(first)]
            if isinstance(value, float) or (value, other) not in seen:
                yield f"{name} is {value!r} in the first model and {other!r} in the second"


def _look_equal(first: Tensor | None, second: Tensor | None) -> bool:
    if type(first) is not torch.nn.Parameter or type(second) is not torch.nn.Parameter:
        return False
    return sketch_of(first).distance(sketch_of(second)) < 0.01


def _is_transposed(first: Tensor, second: Tensor) -> bool:
    if type(second) is not torch.nn.Parameter or first.shape[0] != first.shape[1]:
        return False
    ours, theirs = (weight.detach()[:64, :64].float().numpy(force=True) for weight in (first, second))
    return relative_error(ours.T, theirs) < 0.01 < relative_error(ours, theirs)


def _have_equal_norms(first: Sketch, second: Sketch, rounding: float) -> bool:
    return math.isclose(first.squares.sum(), second.squares.sum(), rel_tol=max(rounding / 10, 1e-6))


def _positions(first: Sketch, second: Sketch, rounding: float, inputs: object) -> str | None:
    errors = first.row_errors(second)
    if len(first.shape) != 3 or len(errors) != first.shape[0] * first.shape[1]:
        return None
    errors = np.sqrt(errors * len(errors)).reshape(first.shape[:2])
    differs = errors > 2 * DIFFERS * rounding
    if not differs.any() or differs.all() or errors[differs].mean() < 10 * errors[~differs].mean():
        return None
    is_padding = padding_in(inputs)
    if is_padding is not None and is_padding.shape == differs.shape:
        is_real = ~is_padding.numpy(force=True)
        if not differs[is_real].any():
            return "only padded positions differ"
        if not differs[is_real.all(1)].any() and is_real.all(1).any():
            return "only rows that have padding differ, as if it were not masked"
    start = int(differs.any(0).argmax())
    if start and differs[:, start:].mean() > 0.7:
        return f"only later positions differ, from position {start} on"
    return f"only {differs.sum():,} of {differs.size:,} positions differ"
