"""Taking apart what a model is given, and what its modules return."""

import dataclasses
import inspect
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn import Module

from toolkit._backends.torch.dispatch import Args, Kwargs

_PARTS_OF_DISTRIBUTIONS = ("base_dist", "transforms", "mixture_distribution", "component_distribution")


def weight_dims(module: Module) -> int:
    """2 if it has a matrix, 1 if it has only vectors, as a norm does, and 0 if it has no weights."""
    if any(weight.ndim > 1 for weight in module.parameters()):
        return 2
    return 0 if next(module.parameters(), None) is None else 1


def as_arguments(model: Module, inputs: object) -> tuple[Args, Kwargs]:
    if isinstance(inputs, Mapping):
        is_misnamed = len(inputs) == 1 and not _takes(model, (), inputs)  # a port may call its only argument otherwise
        return (tuple(inputs.values()), {}) if is_misnamed else ((), dict(inputs))
    # A named tuple may be one argument, as a PackedSequence is.
    is_spread = type(inputs) is tuple or (isinstance(inputs, tuple) and _takes(model, inputs, {}))
    return tuple(inputs) if is_spread else (inputs,), {}  # type: ignore[arg-type]


def _takes(model: Module, args: Args, kwargs: Mapping[str, object]) -> bool:
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def padding_in(inputs: object) -> Tensor | None:
    """Which positions of each row are padding, by the `attention_mask`, if some are."""
    mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
    return mask == 0 if isinstance(mask, Tensor) and mask.ndim == 2 and mask.any() and not mask.all() else None


def without_padding(tensor: Tensor, is_padding: Tensor) -> Tensor:
    """With zeros at the padded positions, if it has a row of features for each position."""
    for rows in is_padding, is_padding.T, is_padding.flatten():
        if tensor.shape[:-1] == rows.shape:
            return tensor.masked_fill(rows[..., None].to(tensor.device), 0)
    return tensor


def dtype_and_device(model: Module, tensor: Tensor) -> tuple[torch.dtype, torch.device]:
    """Those that this input should have."""
    declared = getattr(model, "dtype", None)  # diffusers can store most weights in another one than it computes in
    weights = _inexact(model.parameters()) or _inexact(model.buffers()) or [tensor]
    like = min(weights, key=lambda weight: (weight.is_complex() != tensor.is_complex(), weight.dtype is not declared))
    if tensor.is_floating_point() and not needs_float64(tensor):
        return like.dtype.to_real(), like.device
    is_cast = tensor.is_complex() and like.element_size() >= 4  # few operators take complex numbers in half precision
    return like.dtype.to_complex() if is_cast else tensor.dtype, like.device


def _inexact(weights: Iterable[Tensor]) -> list[Tensor]:
    return [each for each in weights if each.is_complex() or (each.is_floating_point() and each.element_size() > 1)]


def needs_float64(tensor: Tensor) -> bool:
    """Whether float32 would not even keep the whole part of its values, as with Unix times. A mask's are larger."""
    is_dense = tensor.dtype is torch.float64 and tensor.layout is torch.strided
    return is_dense and bool(((tensor.abs() > 2.0**24) & (tensor.abs() < 2.0**63)).any())


def named_outputs(output: object, name: str = "") -> Iterator[tuple[str, object]]:
    """What a model returns, with each distribution taken apart into its parameters."""
    for key, leaf in _named_leaves(output, name):
        names = [*leaf.arg_constraints, *_PARTS_OF_DISTRIBUTIONS] if isinstance(leaf, Distribution) else []
        parts = {part: getattr(leaf, part) for part in names if hasattr(leaf, part)}
        yield from named_outputs(parts, key) if parts else [(key, leaf)]


def _named_leaves(output: object, name: str) -> Iterator[tuple[str, object]]:
    if dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
        output = {entry.name: getattr(output, entry.name) for entry in dataclasses.fields(output)}
    if isinstance(output, Mapping | list | tuple):
        for key, item in output.items() if isinstance(output, Mapping) else enumerate(output):
            yield from _named_leaves(item, f"{name}.{key}" if name else str(key))
    else:
        yield name, output


def tensors_returned(output: object) -> list[Tensor]:
    """With those that are attributes of an object, such as torchvision's `ImageList`."""
    if isinstance(output, Tensor):
        return [output]
    return [
        value
        for _, leaf in _named_leaves(output, "")
        for value in ([leaf] if isinstance(leaf, Tensor) else getattr(leaf, "__dict__", {}).values())
        if isinstance(value, Tensor)
    ]
