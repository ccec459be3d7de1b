"""Detecting quantised formats that `_packing` does not know.

A layer declares a shape, in attributes such as `in_features`. If its tensors do not add up to that shape, they are
counted as stored and flagged as `unknown`. A packed layer that declares no shape is caught only by its integer dtype.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from toolkit._backends.torch import ao
from toolkit._backends.torch.nn import is_frozen_script, own_children, own_parameters
from toolkit._base.imports import is_tensor
from toolkit._inventory._declared import Shape, declared_expert_shapes, declared_shape
from toolkit._inventory._layer import Layer
from toolkit._inventory._packing import is_codes, may_be_packed

if TYPE_CHECKING:
    from torch.nn import Module


def flag_unexplained(layer: Layer) -> None:
    if layer.shape is not None:
        _check_weight(layer, layer.shape)
    for key, shape in declared_expert_shapes(layer.module).items():
        _check_experts(layer, key, shape)
    for key in ao.OPAQUE_KEYS.intersection(vars(layer.module)):
        if not layer.covers_children:
            _flag(layer, key)
    if is_frozen_script(layer.module):
        _flag(layer, "constants")
    # Any codes that are left belong to no declared shape, so nothing says how many weights they hold.
    for key, entry in layer.parameters.items():
        if may_be_packed(entry) and not entry.packed:
            _flag(layer, key)


def _check_weight(layer: Layer, shape: Shape) -> None:
    candidates = {key: entry for key, entry in layer.tensors.items() if key != "bias"}
    if any(entry.unknown for entry in candidates.values()):
        return
    for key, entry in candidates.items():
        if entry.numel == math.prod(shape):
            if is_codes(entry) and not entry.packed:  # one to an element, so they count as they are
                entry.packed = True
                layer.as_parameter(key)
                layer.as_parameter("bias")
                layer.absorb(entry, layer.companions())
            return

    codes = [key for key, entry in candidates.items() if is_codes(entry)]
    matrices = {key: entry.shape for key, entry in candidates.items() if len(entry.shape) > 1}
    if not codes and (_floats_explain(layer, matrices, shape) or _children_explain(layer.module)):
        return
    for key in codes or matrices or ["weight"]:
        _flag(layer, key)


def _floats_explain(layer: Layer, matrices: dict[str, Shape], shape: Shape) -> bool:
    """Whether floats of another size than the declared one are still the weights themselves."""
    if "weight" in matrices and _uses_weight_as_it_is(layer):  # its size has changed since it was made, as by pruning
        return 0 not in matrices["weight"]
    is_fused_or_padded = sum(map(math.prod, matrices.values())) >= math.prod(shape)
    sizes = {size for matrix in matrices.values() for size in matrix}
    is_factorised = len(matrices) > 1 and sizes.issuperset(shape)
    return is_fused_or_padded or is_factorised


def _uses_weight_as_it_is(layer: Layer) -> bool:
    """True of torch's own layers, and of a subclass that has neither scales nor a kind of parameter of its own."""
    from torch import nn

    convolutions = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
    torchs_own = (nn.Linear, nn.Embedding, *convolutions)
    if type(layer.module) in torchs_own:
        return True
    has_plain_weight = type(layer.tensors["weight"].tensor) is nn.Parameter
    return isinstance(layer.module, torchs_own) and has_plain_weight and not layer.companions()


def _children_explain(module: Module) -> bool:
    """Whether the weights are further in, as under an adapter or a parametrization. They are checked there."""
    if "parametrizations" in own_children(module):
        return True
    for inner in module.modules():
        # A norm's vector does not stand for a matrix. A sharded matrix may look like one, but its layer has a shape.
        has_a_matrix = any(tensor is not None and tensor.ndim > 1 for tensor in own_parameters(inner).values())
        if inner is not module and (has_a_matrix or declared_shape(inner)):
            return True
    return False


def _check_experts(layer: Layer, key: str, shape: Shape) -> None:
    entry = layer.tensors.get(key)
    if entry is None:
        attribute = vars(layer.module).get(key)
        if attribute is not None and not is_tensor(attribute):  # an object of some kernel's
            _flag(layer, key)
    elif is_codes(entry):
        layer.as_parameter(key)
        entry.packed = True
        entry.unknown |= entry.numel != math.prod(shape) and not entry.dtype.startswith("float8")


def _flag(layer: Layer, key: str) -> None:
    entry = layer.as_parameter(key) or layer.add_hidden(key, "packed")
    entry.unknown = True
    entry.packed |= not entry.trainable  # what takes a gradient holds weights, though perhaps not all of them
