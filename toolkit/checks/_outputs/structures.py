"""Taking apart what a model is given, and what its modules return."""

import dataclasses
import inspect
import itertools
from collections.abc import Iterator, Mapping

from torch import Tensor
from torch.nn import Module

from toolkit._backends.torch.dispatch import Args, Kwargs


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


def leading_weight(model: Module, *, default: Tensor) -> Tensor:
    """One whose device and dtype the inputs should have."""
    dtype = getattr(model, "dtype", None)  # diffusers can store most weights in another one than it computes in
    declared = (weight for weight in model.parameters() if weight.dtype is dtype) if dtype else ()
    weights = itertools.chain(declared, model.parameters(), model.buffers())
    return next((weight for weight in weights if weight.is_floating_point() and weight.element_size() > 1), default)


def named_leaves(output: object, name: str = "") -> Iterator[tuple[str, object]]:
    if dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
        output = {entry.name: getattr(output, entry.name) for entry in dataclasses.fields(output)}
    if isinstance(output, Mapping | list | tuple):
        for key, item in output.items() if isinstance(output, Mapping) else enumerate(output):
            yield from named_leaves(item, f"{name}.{key}" if name else str(key))
    else:
        yield name, output


def tensors_returned(output: object) -> list[Tensor]:
    """With those that are attributes of an object, such as torchvision's `ImageList`."""
    if isinstance(output, Tensor):
        return [output]
    return [
        value
        for _, leaf in named_leaves(output)
        for value in ([leaf] if isinstance(leaf, Tensor) else getattr(leaf, "__dict__", {}).values())
        if isinstance(value, Tensor)
    ]
