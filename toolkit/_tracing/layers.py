"""A model's repeated layers, and what makes two of them alike."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList, Sequential

from toolkit._backends.torch.nn import own_buffers, own_children, own_parameters
from toolkit._base.imports import is_config

# The attributes that a layer's forward pass read, by the position of their module in `layer.modules()` and their name.
Settings = dict[tuple[int, str], Any]

_TORCHS_OWN_ATTRIBUTES = frozenset(vars(Module()))
_INDEX = "layer_idx"


def stacks_in(module: Module) -> Iterator[list[Module]]:
    """The outermost lists of layers, such as a decoder's blocks and a vision tower's."""
    for container in containers_of_stacks(module):
        yield list(container.children())


def containers_of_stacks(module: Module) -> Iterator[Module]:
    children = list(module.children())
    if isinstance(module, ModuleList | Sequential) and _are_layers(children):
        yield module
    else:
        for child in children:
            yield from containers_of_stacks(child)


def _are_layers(modules: list[Module]) -> bool:
    if any(isinstance(module, ModuleList | torch.jit.ScriptModule) for module in modules):
        return False
    classes = Counter(type(module) for module in modules if own_children(module))
    return any(count > 1 or len(modules) == 1 for count in classes.values())


def layout(tensor: Tensor) -> Hashable:
    strides = tensor.stride() if tensor.layout is torch.strided else None
    return tensor.shape, strides, tensor.dtype, tensor.requires_grad


def structure(layer: Module) -> tuple[Any, ...]:
    """The classes of a layer's modules and the layouts of their tensors."""
    parts = []
    for name, module in layer.named_modules():
        tensors = {**own_parameters(module), **own_buffers(module)}
        layouts = [(key, layout(tensor)) for key, tensor in tensors.items() if tensor is not None]
        parts.append((name, type(module), *layouts))
    return tuple(parts)


class _Unannounced(Module):
    """Hides a subclass from its other bases. transformers' layers wrap the `forward` of each subclass anew."""

    def __init_subclass__(cls) -> None:
        pass


@contextlib.contextmanager
def overriding(modules: list[Module], name: str, method: Callable[..., Any]) -> Iterator[None]:
    """A block in which these modules, and no others of their classes, have another special method.

    Python looks such methods up on the class, so each module is given a subclass. `method` is called with the method
    that it replaces, the module and the arguments.
    """

    @functools.cache
    def subclass_of(base: type) -> type:
        original = getattr(base, name)

        def override(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            return method(original, module, *args, **kwargs)

        bases = (base,) if issubclass(base, _Unannounced) else (_Unannounced, base)
        return type(base.__name__, bases, {name: override, "__module__": base.__module__})

    classes = {module: type(module) for module in modules}
    try:
        for module, own_class in classes.items():
            object.__setattr__(module, "__class__", subclass_of(own_class))  # type: ignore[arg-type]
        yield
    finally:
        for module, own_class in classes.items():
            object.__setattr__(module, "__class__", own_class)


class _IntegerOnDemand:
    """Acts as an int, and asks for its value only when something is done with it."""

    def __init__(self, value: Callable[[], Any]) -> None:
        self.value = value

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance`
        return int


def _forwarded(name: str) -> Callable[..., Any]:
    def method(self: _IntegerOnDemand, *others: Any) -> Any:
        operands = [other.value() if type(other) is _IntegerOnDemand else other for other in others]
        return getattr(self.value(), name)(*operands)

    return method


# Any other operation fails, and then every layer is run with its real index.
for _name in ("index", "hash", "bool", "str", "format", "eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mod"):
    setattr(_IntegerOnDemand, f"__{_name}__", _forwarded(f"__{_name}__"))


@contextlib.contextmanager
def noting_settings(layer: Module) -> Iterator[Settings]:
    """Note the attributes that are read in the block. Most layers know their index, but few act on it."""
    positions = {id(module): position for position, module in enumerate(layer.modules())}
    settings: Settings = {}

    def read(original: Callable[..., Any], module: Module, name: str) -> Any:
        value = original(module, name)
        if name in _TORCHS_OWN_ATTRIBUTES or name not in original(module, "__dict__"):
            return value
        note = functools.partial(settings.setdefault, (positions[id(module)], name), value)
        if name == _INDEX and type(value) is int:  # often read only to be passed to a cache, which is not there
            return _IntegerOnDemand(note)
        note()
        return value

    with overriding(list(layer.modules()), "__getattribute__", read):
        yield settings


def all_settings(layer: Module) -> Settings:
    """Every attribute that the forward pass could read, but for the layer's index."""
    return {
        (position, name): value
        for position, module in enumerate(layer.modules())
        for name, value in vars(module).items()
        if name not in _TORCHS_OWN_ATTRIBUTES and name != _INDEX
    }


def includes_index(settings: Settings) -> bool:
    return any(name == _INDEX for _, name in settings)


def has_settings(layer: Module, settings: Settings) -> bool:
    states = [vars(module) for module in layer.modules()]
    return all(
        name in states[position] and _is_same(states[position][name], value)
        for (position, name), value in settings.items()
    )


def _is_same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return _is_same(list(first.items()), list(second.items()))
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    if isinstance(first, Module):  # one that is kept out of the tree, such as the wrapper of a kernel
        return _is_same(vars(first), vars(second))
    if isinstance(first, functools.partial):
        return _is_same([first.func, first.args, first.keywords], [second.func, second.args, second.keywords])
    if isinstance(first, Tensor):
        return first.is_meta and layout(first) == layout(second)
    is_value = isinstance(first, int | float | str | set | frozenset) or is_config(first)
    return is_value and bool(first == second)
