"""A few hundred elements of a weight, from which the size of an update can be estimated."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from toolkit._inventory import Entry
from toolkit.params._health.reading import to_device
from toolkit.params._health.values import local_values
from toolkit.params._statistics import gradient_of, weight_of

_TENSORS, _ELEMENTS = 4, 509  # of each kind in a group, and of each tensor
_TALL = 4  # times as many rows as columns, as in an embedding or a head


class Sample:
    """Of this rank's own part of a weight, as it was when the sample was taken."""

    def __init__(self, entry: Entry, weight: Tensor, gradient: Tensor, *, keeps_gradient: bool) -> None:
        self.entry, self._shape = entry, weight.shape
        self._places: tuple[Tensor, ...] | None = None
        self.counts: NDArray[np.float64]  # how many elements each stands for
        if gradient.is_sparse or (weight.ndim == 2 and len(weight) > max(_ELEMENTS, _TALL * weight.shape[1])):
            self._places, self.counts = _where_it_matters(gradient)
        self.weight = self._some_of(weight).clone()
        self.gradient = self._some_of(gradient).clone() if keeps_gradient else None
        if self._places is None:
            self.counts = np.full(self.weight.numel(), weight.numel() / self.weight.numel())

    @classmethod
    def of(cls, entry: Entry, *, keeps_gradient: bool) -> Sample | None:
        weight, gradient = weight_of(entry), gradient_of(entry)
        if weight is None or gradient is None:
            return None
        if gradient.is_sparse and gradient.ndim and len(gradient) <= _ELEMENTS:
            gradient = gradient.to_dense()
        is_of_embedding = gradient.is_sparse and gradient.sparse_dim() == gradient.dense_dim() == 1
        if not (is_of_embedding or gradient.layout is torch.strided):
            return None
        weight = local_values(weight)
        gradient = gradient.detach().coalesce() if is_of_embedding else local_values(gradient)
        is_usable = weight.shape == gradient.shape and weight.numel() > 0
        return cls(entry, weight, gradient, keeps_gradient=keeps_gradient) if is_usable else None

    def now(self) -> Tensor | None:
        """The same elements, unless the weight has been resized."""
        weight = weight_of(self.entry)
        values = None if weight is None else local_values(weight)
        return self._some_of(values) if values is not None and values.shape == self._shape else None

    def _some_of(self, values: Tensor) -> Tensor:
        """By default, evenly spaced elements. The stride is odd, so that they do not all lie in one column."""
        if self._places is None:
            return values.flatten()[:: values.numel() // _ELEMENTS | 1]
        rows, columns = (place.to(values.device) for place in self._places)
        if values.is_sparse:
            return values.index_select(0, rows).to_dense().gather(1, columns[:, None]).flatten()
        return values[rows, columns]


def samples_of(entries: Iterable[Entry], squares: Iterable[float], *, keeps_gradient: bool) -> list[Sample]:
    """Of a few tensors that stand for all, given their gradients' squared norms.

    Norms and matrices move very differently, so each kind gets its own.
    """
    kinds = defaultdict(list)
    for entry, square in zip(entries, squares, strict=True):
        if entry.numel:
            kinds[len(entry.shape)].append((entry, square))
    samples = []
    for kind in kinds.values():
        picks, counts = _picks(np.array([entry.numel for entry, _ in kind]), [square for _, square in kind], _TENSORS)
        for index in dict.fromkeys(picks.tolist()):
            if sample := Sample.of(kind[index][0], keeps_gradient=keeps_gradient):
                sample.counts *= counts[picks == index].sum()
                samples.append(sample)
    return samples


def _where_it_matters(gradient: Tensor) -> tuple[tuple[Tensor, ...], NDArray[np.float64]]:
    """The rows and columns of some elements. Nearly all of an embedding's update may lie in a few tokens' rows."""
    height, width = gradient.shape
    values = gradient.values() if gradient.is_sparse else gradient
    squares = torch.linalg.vector_norm(values, dim=1).cpu().double().square().numpy()
    rows, sizes = np.arange(len(squares)), np.ones(len(squares))
    if gradient.is_sparse:  # the table may be huge, so a few rows stand for all those without a gradient
        used = gradient.indices()[0].cpu().numpy()
        idle = np.setdiff1d(np.arange(0, height, height // _ELEMENTS + 1), used)
        rows, squares = np.append(used, idle), np.pad(squares, (0, len(idle)))
        sizes = np.pad(sizes, (0, len(idle)), constant_values=(height - len(used)) / max(1, len(idle)))
    picks, counts = _picks(sizes, squares, _ELEMENTS)
    columns = np.arange(len(picks)) * _ELEMENTS % width
    return tuple(to_device(place, gradient.device) for place in (rows[picks], columns)), counts * sizes[picks] * width


def _picks(sizes: ArrayLike, squares: ArrayLike, number: int) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Importance sampling: the indices of some items, and how many items each stands for.

    Adam's updates go with the size and SGD's with the squared gradient, so half of the picks go with each.
    """
    table = np.nan_to_num(np.array([sizes, squares], float), posinf=0)
    if table.shape[1] <= number:
        return np.arange(table.shape[1]), np.ones(table.shape[1])
    chances = (table / np.maximum(table.sum(1, keepdims=True), 1e-300)).sum(0)
    chances /= chances.sum()
    picks = chances.cumsum().searchsorted((np.arange(number) + 0.5) / number)
    return picks, 1 / (number * chances[picks])
