"""Comparing the gradients of weights that the other model has fused, stacked, transposed or reordered.

All of these move whole lines: rows or columns. So each line of a weight gets a key from its values, by which it is
found in the other model, and each line of its gradient is kept as a few random projections. An element of a bias goes
with the line of the weight beside it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module

from toolkit.checks._outputs.sketch import Array

_PROJECTIONS = 8
_LINES_AT_A_TIME = 1024
_SHORTEST_LINE = 4  # elements. Shorter lines are equal by chance.
_LEAST_FOUND = 0.25  # of a weight's lines. Often only its rows are found, or only its columns.

Keys = NDArray[np.int64]


class Overlap(NamedTuple):
    """A parameter of each model, and where each has the lines that they share."""

    name: str
    lines: Keys
    other_name: str
    other_lines: Keys


def lines_of(gradient: Tensor) -> Array:
    """Projections of each row, and then of each column. A vector's lines are its elements."""
    if gradient.ndim < 2:
        return gradient.detach().double().reshape(-1, 1).numpy(force=True).copy()
    parts = []
    for lines in _chunks_of_lines(gradient):
        directions = np.random.default_rng(0).standard_normal((lines.shape[-1], _PROJECTIONS), np.float32)
        values = lines if lines.dtype is torch.float64 else lines.float()
        # With `out`, autocast leaves the product in its dtype.
        parts.append(torch.mm(values, torch.from_numpy(directions).to(values), out=values.new_empty(0)))
    return torch.cat(parts).double().numpy(force=True)


def overlaps(
    first: Module, names: Collection[str], second: Module, other_names: Collection[str], epsilon: float
) -> Iterator[Overlap]:
    """Among the parameters of these names. A line that a model has twice is left out."""
    dtype = torch.float16 if epsilon == torch.finfo(torch.float16).eps else torch.bfloat16
    weights, other_weights = dict(first.named_parameters()), dict(second.named_parameters())
    ours, theirs = _places(weights, names, dtype), _places(other_weights, other_names, dtype)
    shared = defaultdict(list)
    for key, [(name, line), *others] in ours.items():
        if not others and len(theirs.get(key, ())) == 1:
            [(other_name, other_line)] = theirs[key]
            shared[name, other_name].append((line, other_line))
    for (name, other_name), found in shared.items():
        shapes = weights[name].shape, other_weights[other_name].shape
        if len(found) >= _LEAST_FOUND * min(size for shape in shapes for size in shape[:2]):
            lines, other_lines = np.array(found).T
            yield Overlap(name, lines, other_name, other_lines)


def _places(
    parameters: Mapping[str, Tensor], names: Collection[str], dtype: torch.dtype
) -> dict[int, list[tuple[str, int]]]:
    places = defaultdict(list)
    for name in names:
        parameter, weight = parameters[name], parameters.get("weight".join(name.rsplit("bias", 1)))
        if parameter.ndim > 1:
            keys = _keys(parameter, dtype)
        elif weight is not None and weight.ndim > 1 and parameter.numel() in weight.shape[:2]:
            keys, size = _keys(weight, dtype), parameter.numel()
            keys = keys[:size] if size == len(weight) else keys[-size:]  # Conv1D has a column for each output
            keys = np.where(keys, -keys - _bits(parameter, dtype).numpy(force=True).ravel(), 0)
        else:
            continue
        for line, key in enumerate(keys.tolist()):
            places[key].append((name, line))
    places.pop(0, None)
    return places


def _keys(weight: Tensor, dtype: torch.dtype) -> Keys:
    """For each line, in the order of `lines_of`, or 0. The sums are of whole numbers below 2**53, and so exact."""
    keys = []
    for lines in _chunks_of_lines(weight):
        factors = np.random.default_rng(lines.shape[-1]).integers(2**20, size=lines.shape[-1]).astype(float)
        keys.append(_bits(lines, dtype).cpu().numpy() @ factors * (lines.shape[-1] >= _SHORTEST_LINE))
    return np.concatenate(keys).astype(np.int64)


def _bits(values: Tensor, dtype: torch.dtype) -> Tensor:
    """In half precision, where they are equal in both models even if one has been cast to it."""
    return values.detach().to(dtype).view(torch.int16)


def _chunks_of_lines(tensor: Tensor) -> Iterator[Tensor]:
    """A tensor of three dimensions is read as a stack of matrices, and one of more as a convolution's kernel."""
    stack = tensor.detach() if tensor.ndim == 3 else tensor.detach().flatten(1)[None]
    for matrices in stack, stack.mT:
        for some in matrices.split(max(1, _LINES_AT_A_TIME // matrices.shape[1])):
            yield from some.flatten(0, 1).split(_LINES_AT_A_TIME)
