"""Comparing the gradients of weights that the other model has fused, transposed or reordered.

Where each element went need not be known. Sort the elements into bins by the weight's value, and add up the gradient in
each bin: the sums are the same in any arrangement, and those of a fused weight are those of its parts together. Only a
few random projections of the sums are kept. Counting the elements in each bin likewise shows which weights belong
together.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module, Parameter

_BINS = 2**16  # the values of a 16-bit float
_PROJECTIONS = 32
_CHUNK = 2**20  # elements
_MOST_PARTS = 4  # as an LSTM's gates


class Group(NamedTuple):
    """The names of parameters that hold the same values between them, in each model."""

    first: tuple[str, ...]
    second: tuple[str, ...]


def rearranged(first: Module, second: Module, epsilon: float) -> list[Group]:
    """A parameter of one model with one to four neighbours in the other, among those that have no plain equal."""
    ours, theirs = _weights(first), _weights(second)
    common = {_glance(weight, epsilon) for weight in ours.values()}
    common &= {_glance(weight, epsilon) for weight in theirs.values()}
    runs, other_runs = (
        _runs({name: weight for name, weight in side.items() if _glance(weight, epsilon) not in common}, epsilon)
        for side in (ours, theirs)
    )
    groups = [Group(run, other_runs[key]) for key, run in runs.items() if key in other_runs]
    return [group for group in groups if min(map(len, group)) == 1]


def by_value(weight: Tensor, gradient: Tensor, epsilon: float) -> NDArray[np.float64]:
    """Projections of the gradient. Their mean square is its squared norm, more or less."""
    sums = np.zeros(_BINS)
    for bins, chunk in zip(_bins(weight, epsilon), gradient.detach().flatten().split(_CHUNK), strict=True):
        sums += np.bincount(bins, chunk.cpu().double().numpy(), _BINS)
    used = sums.nonzero()[0]
    projections: NDArray[np.float64] = sums[used] @ _signs()[used]
    return projections


def _weights(model: Module) -> dict[str, Tensor]:
    return {
        name: weight.detach()
        for name, weight in model.named_parameters()
        if type(weight) is Parameter
        and weight.layout is torch.strided
        and weight.is_floating_point()
        and weight.numel()
    }


def _glance(weight: Tensor, epsilon: float) -> object:
    """The shape and a few elements, which are enough to tell an equal weight from a reordered one."""
    return weight.shape, next(_bins(weight.flatten()[:: weight.numel() // 61 | 1], epsilon)).tobytes()


def _runs(weights: Mapping[str, Tensor], epsilon: float) -> dict[bytes, tuple[str, ...]]:
    """Runs of neighbouring matrices, or of vectors, by the values that they hold. Ambiguous ones are left out."""
    runs = defaultdict(list)
    for is_matrix in (True, False):
        names = [name for name, weight in weights.items() if (weight.ndim > 1) == is_matrix]
        prints = {name: found for name in names if (found := _fingerprint(weights[name], epsilon)) is not None}
        names = list(prints)
        for end in range(1, len(names) + 1):
            for start in range(max(0, end - _MOST_PARTS), end):
                runs[np.sum([prints[name] for name in names[start:end]], axis=0).tobytes()].append(names[start:end])
    return {key: tuple(found[0]) for key, found in runs.items() if len(found) == 1}


def _fingerprint(weight: Tensor, epsilon: float) -> NDArray[np.int64] | None:
    """None for a constant, such as a new bias, which would match by chance."""
    counts = np.sum([np.bincount(bins, minlength=_BINS) for bins in _bins(weight, epsilon)], axis=0)
    used = counts.nonzero()[0]
    return counts[used] @ _signs()[used] if len(used) > 1 else None


def _bins(weight: Tensor, epsilon: float) -> Iterator[NDArray[np.uint16]]:
    """Each element's bits in half precision. Those are equal in both models, even if one has been cast to it."""
    dtype = torch.float16 if epsilon == torch.finfo(torch.float16).eps else torch.bfloat16
    for chunk in weight.detach().flatten().split(_CHUNK):
        yield chunk.to(dtype).view(torch.int16).numpy(force=True).view(np.uint16)


@functools.cache
def _signs() -> NDArray[np.int8]:
    return np.random.default_rng(0).choice(np.array([-1, 1], np.int8), (_BINS, _PROJECTIONS))
