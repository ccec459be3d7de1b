"""A few hundred elements of a weight, from which the size of an update can be estimated."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from toolkit._inventory import Entry
from toolkit.params._health.reading import to_device
from toolkit.params._health.values import local_values
from toolkit.params._statistics import gradient_of, weight_of

_ELEMENTS = 509
_TALL = 4  # times as many rows as columns, as in an embedding or a head


class Sample:
    """Of this rank's own part of a weight, as it was when the sample was taken."""

    def __init__(self, entry: Entry, weight: Tensor, gradient: Tensor, *, keeps_gradient: bool) -> None:
        self.entry, self._shape = entry, weight.shape
        self._places: tuple[Tensor, ...] | None = None
        self.counts: NDArray[np.float64]  # how many elements each stands for
        if weight.ndim == 2 and len(weight) > max(_ELEMENTS, _TALL * weight.shape[1]):
            self._places, self.counts = _where_it_matters(gradient)
        self.weight = self._some_of(weight).clone()
        self.gradient = self._some_of(gradient).clone() if keeps_gradient else None
        if self._places is None:
            self.counts = np.full(self.weight.numel(), weight.numel() / self.weight.numel())

    @classmethod
    def of(cls, entry: Entry, *, keeps_gradient: bool) -> Sample | None:
        weight, gradient = weight_of(entry), gradient_of(entry)
        if weight is None or gradient is None or gradient.layout is not torch.strided:
            return None
        weight, gradient = local_values(weight), local_values(gradient)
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
        return values[tuple(place.to(values.device) for place in self._places)]


def _where_it_matters(gradient: Tensor) -> tuple[tuple[Tensor, ...], NDArray[np.float64]]:
    """Importance sampling: the rows and columns of some elements, and how many elements each stands for.

    Nearly all of an embedding's update may lie in the rows of the batch's few tokens, which an even sample would miss.
    So half of the elements are spread over the rows as the squared gradient is, and the other half evenly.
    """
    width = gradient.shape[1]
    norms = torch.linalg.vector_norm(gradient, dim=1).cpu().double().numpy()
    squares = np.square(np.nan_to_num(norms, posinf=0))
    chances = squares + (squares.mean() or 1)
    chances /= chances.sum()
    rows = chances.cumsum().searchsorted((np.arange(_ELEMENTS) + 0.5) / _ELEMENTS)
    columns = np.arange(_ELEMENTS) * _ELEMENTS % width
    places = tuple(to_device(place, gradient.device) for place in (rows, columns))
    return places, width / (_ELEMENTS * chances[rows])
