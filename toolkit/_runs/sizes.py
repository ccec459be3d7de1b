"""The sizes of a model's tensors."""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

Stage: TypeAlias = Literal["generation", "reference", "forward", "backward", "evaluation"]
"""A part of a step. "reference" is the forward pass of a model other than the one that is trained."""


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
    stored: int  # the same, before FSDP's mixed precision casts them for the passes
    quantised: int  # the part of `total` that is packed
    buffers: int
    by_layer: Mapping[str, int]
    in_layers: int  # which counts once a parameter that several layers have
    largest_in_layers: int  # one parameter
    largest_outside_layers: int
    untied_tables: int  # the input embedding, if the head is another matrix of that size; or else 0
    embedding_shapes: tuple[tuple[int, ...], ...]
    trainable_elements: int
    hidden_size: int | None
