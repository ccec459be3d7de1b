"""A summary of a tensor that stays small however long the input is, and from which distances can be estimated.

A tensor is read as rows of features, one for each position. A few fixed random projections of every row keep distances
(Johnson-Lindenstrauss), so that no element goes unseen. A few whole rows are kept too, to tell features apart.

Huge values, such as a mask's -1e9, would drown the others. So a tensor that has some is sketched again without them.
"""

import functools
import itertools
import math
import operator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[np.floating]

_MOST_ROWS = 4096  # beyond this, rows are added together
_SAMPLE_ROWS, _SAMPLE_WIDTH = 16, 2**15
_MATCHED_FEATURES = 64
_NAN_CODE = 7
_LIKE_VALUES = 0.1  # a distance
HUGE = 100.0  # the smallest mask in common use is Swin's -100


@dataclass(frozen=True, eq=False)
class Sketch:
    shape: tuple[int, ...]
    layout: tuple[int, int]  # rows and features
    projections: Array
    squares: Array  # the squared norm of each row
    sample: Array
    is_finite: bool
    rest: "Sketch | None"  # with zeros in place of the huge values, if there are any

    @property
    def is_all_nan(self) -> bool:
        return not self.is_finite and bool((self.sample == _NAN_CODE).all()) and not np.ptp(self.squares)

    @property
    def is_tiny(self) -> bool:
        return math.prod(self.layout) < 16

    @functools.cached_property
    def weights(self) -> Array:
        """Of each row. Without them, the huge activations of a language model's first token would hide all others."""
        sizes: Array = self.squares + np.sort(self.squares)[len(self.squares) // 2] + self.squares.mean() * 1e-6
        return 1 / sizes if sizes.all() else np.ones_like(sizes)

    def has_reordered_axes(self, other: "Sketch") -> bool:
        return self.shape != other.shape and sorted(self.shape) == sorted(other.shape)

    def row_errors(self, other: "Sketch") -> Array:
        """Each row's share of the squared distance."""
        errors: Array = np.square(self.projections - other.projections, dtype=float).mean(1) * self.weights
        return errors / float(self.squares @ self.weights or errors.sum() or 1)

    def distance(self, other: "Sketch") -> float:
        """The norm of the difference, relative to this tensor's: with the huge values or without, whichever is more."""
        if self.layout != other.layout:
            return math.inf
        rest = self.rest.distance(other.rest) if self.rest and other.rest else 0
        distance = max(math.sqrt(self.row_errors(other).sum()), rest)
        return math.inf if distance < _LIKE_VALUES and not _are_compatible(self.shape, other.shape) else distance


def _are_compatible(shape: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Whether one is the other with some axes merged. [8, 5] may stand for [2, 4, 5], but [4, 2, 5] is a wrong view."""
    if shape == other:
        return True
    ours, theirs = ({1, *itertools.accumulate(sizes, operator.mul)} for sizes in (shape, other))
    return ours <= theirs or theirs <= ours


def sketch_of(tensor: Tensor, *, keeps_sample: bool = True) -> Sketch:
    """This runs for every module with cold caches, where each call of torch takes microseconds. So it makes few."""
    values = tensor.detach() if tensor.requires_grad else tensor
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    width = next((size for size in reversed(values.shape) if size > 1), 1)
    height = values.numel() // width
    rows = values.reshape(height, width)
    rows = rows if rows.dtype in (torch.float32, torch.float64) else rows.float()
    norms = torch.linalg.vector_norm(rows, dim=1).numpy(force=True)
    highest_norm, is_finite = norms.max(), True
    rest = None if highest_norm < HUGE else _without_huge_values(rows, norms)
    largest = torch.finfo(values.dtype).max if values.dtype is torch.float16 else 1e15
    if not highest_norm < largest:  # NaN, infinities and the huge numbers of masks each become a small code
        is_finite = not rows.isnan().any()
        rows = torch.where(rows.abs() >= largest, 5 * rows.sign(), rows).nan_to_num(_NAN_CODE)
        norms = torch.linalg.vector_norm(rows, dim=1).numpy(force=True)
    directions, sampled = _random_choices(height, width, rows.dtype, rows.device)
    # With `out`, autocast leaves the product in its dtype.
    projections = torch.mm(rows, directions, out=rows.new_empty(0)).numpy(force=True)
    sample = rows[:, :_SAMPLE_WIDTH].index_select(0, sampled).numpy(force=True) if keeps_sample else norms[:0]
    squares = _folded(np.square(norms, dtype=float))
    inner = None if rest is None else sketch_of(rest.reshape(values.shape), keeps_sample=keeps_sample)
    # Copies, since small aligned tensors that outlive large ones keep the heap from reusing their memory.
    shape, layout = tuple(tensor.shape), (height, width)
    return Sketch(shape, layout, _folded(projections).copy(), squares, sample.copy(), is_finite, inner)


def _without_huge_values(rows: Tensor, norms: Array) -> Tensor | None:
    """None unless a gap sets the largest values apart, so that rounding cannot move one to the other side.

    NaN and the infinities count as huge. No value exceeds its row's norm, so most rows need no look.
    """
    lowest, highest = (extreme.item() for extreme in rows.aminmax())
    peak = max(-lowest, highest) if math.isfinite(highest - lowest) else torch.finfo(rows.dtype).max
    if peak < HUGE:
        return None
    suspects = torch.from_numpy(np.flatnonzero(~(norms < peak / 16))).to(rows.device)
    values = rows.index_select(0, suspects)
    small = values.where(values.abs() <= peak / 4, 0)
    return rows.index_copy(0, suspects, small) if small.abs().max() < peak / 16 else None


def relative_error(first: Array, second: Array) -> float:
    return float(np.linalg.norm(first - second) / (np.linalg.norm(first) or 1))


def matched_features(part: Sketch, whole: Sketch) -> tuple[Array, Array] | None:
    """Samples of some features of `part`, and of the same features wherever they are in `whole`, if it has them.

    They are found by correlation, and so in spite of a wrong bias or scale.
    """
    if part.layout[0] != whole.layout[0] or len(part.sample) < 6:  # in fewer rows, features correlate by chance
        return None
    wanted = part.sample[:, :: max(1, part.sample.shape[1] // _MATCHED_FEATURES) | 1]
    correlations = _standardised(wanted).T @ _standardised(whole.sample)
    is_found = np.median(correlations.max(1)) > 1 - 0.1 * (len(part.sample) / _SAMPLE_ROWS) ** 4
    return (wanted, whole.sample[:, correlations.argmax(1)]) if is_found else None


def _standardised(sample: Array) -> Array:
    centred = sample - sample.mean(0, dtype=float)
    standardised: Array = centred / (np.linalg.norm(centred, axis=0) + 1e-30)
    return standardised


def _folded(rows: Array) -> Array:
    if len(rows) <= _MOST_ROWS:
        return rows
    return np.add.reduceat(rows, np.linspace(0, len(rows), _MOST_ROWS, endpoint=False, dtype=int))


@functools.lru_cache(32)
def _random_choices(height: int, width: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """The directions to project on, and the rows to keep. Contiguous directions make a CPU's matmul thrice as fast."""
    directions = np.random.default_rng(0).standard_normal((min(32, max(4, 256 // height)), width), np.float32)
    sampled = np.random.default_rng(0).choice(height, min(height, _SAMPLE_ROWS), replace=False)
    return torch.from_numpy(directions).to(device, dtype).T, torch.from_numpy(sampled).to(device)
