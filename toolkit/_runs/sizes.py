"""The sizes of a model's tensors."""

import math
from collections.abc import Mapping
from typing import NamedTuple


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # torch's name, such as "bfloat16"
    itemsize: int

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.itemsize


class Weights(NamedTuple):
    """A whole model's weights, in bytes. "Layers" are those in its stacks, such as a decoder's blocks."""

    total: int  # of the parameters
    quantised: int  # the part of `total` that is packed
    buffers: int
    by_layer: Mapping[str, int]
    in_layers: int  # which counts once a parameter that several layers have
    largest_in_layers: int  # one parameter
    largest_outside_layers: int
    trainable_elements: int
    hidden_size: int | None
