"""A model's stacks of repeated layers, and what makes two layers alike."""

from collections import Counter
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor
from torch.nn import Module, ModuleList, Sequential

from toolkit._backends.torch.nn import own_buffers, own_children, own_parameters


def stacks_in(module: Module) -> Iterator[ModuleList | Sequential]:
    """The outermost lists of layers, such as a decoder's blocks and a vision tower's."""
    if isinstance(module, ModuleList | Sequential) and _are_layers(list(module)):
        yield module
    else:
        for child in module.children():
            yield from stacks_in(child)


def _are_layers(modules: list[Module]) -> bool:
    if not all(isinstance(module, Module) for module in modules):
        return False
    if any(isinstance(module, ModuleList | torch.jit.ScriptModule) for module in modules):
        return False
    classes = Counter(type(module) for module in set(modules) if own_children(module))
    return any(count > 1 or len(modules) == 1 for count in classes.values())


def layout(tensor: Tensor) -> Hashable:
    strides = tensor.stride() if tensor.layout is torch.strided else None
    return tensor.shape, strides, tensor.dtype, tensor.requires_grad


def structure(layer: Module) -> Hashable:
    """The classes of a layer's modules and the layouts of their tensors."""
    parts: list[object] = []
    for name, module in layer.named_modules():
        tensors = {**own_parameters(module), **own_buffers(module)}
        layouts = [(key, layout(tensor)) for key, tensor in tensors.items() if tensor is not None]
        parts.append((name, type(module), *layouts))
    return tuple(parts)
