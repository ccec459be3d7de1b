"""Copying a model's structure, with other tensors in place of its own.

`copy.deepcopy` would copy the weights, fail on a process group, and leave every closure pointing at the original. So
this copies what a forward pass may write to: modules, configs, the containers that they hold, and plain objects such
as a cache. Anything else is shared with the original, such as a file, a lock or a logger.

A function cannot be copied blindly. One that refers to the model, as `lambda x: self.proj(x)` or a script's
`compute_loss` does, must refer to the copy. But a hook that appends to a list of the user's should still reach that
list. So what a function refers to is copied only if the model, or a `functools` cache, can be reached from it.
"""

import copy
import dataclasses
import functools
import itertools
import random
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from types import CellType, CodeType, FunctionType, GeneratorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter

from toolkit._backends.torch.hooks import Hooks
from toolkit._backends.torch.module_copies import blank_like, split_state
from toolkit._backends.wrappers import CHECKPOINTED, DATA_PARALLEL, WRAPPER_KEYS, is_wrapper, unwrapped
from toolkit._base.imports import is_config, is_trainer
from toolkit.errors import UnsupportedModelError

_T = TypeVar("_T")

_IMMUTABLE = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size, ModuleType})
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_ITERATORS = frozenset({type(iter([0])), type(iter((0,))), type(iter(range(1)))})
CACHED_FUNCTION = type(functools.cache(len))
_SKIPPED_WRAPPERS = WRAPPER_KEYS - {CHECKPOINTED}  # checkpointing changes the work, so it stays
# A model may hold its trainer, and that a dataset. These bound the time that is spent on such things.
_DEEPEST_OBJECT = 2  # plain objects within plain objects
_DEEPEST_SEARCH = 5  # references between a function and the model
_LONGEST_IN_MODULE, _LONGEST_IN_OBJECT = 10_000, 256  # the items of a longer container are shared


class Copier:
    """Makes copies in which each tensor is `replace(tensor)`. What is shared among the originals is among the copies.

    The wrappers of DDP, FSDP, DeepSpeed and `torch.compile` are left out, as are hooks that talk to other ranks.
    """

    def __init__(self, replace: Callable[[Tensor], Tensor]) -> None:
        self.files: set[ModuleType] = set()  # where the copied modules and functions are defined
        self.modules: list[Module] = []  # the originals, outermost first
        self._replace = replace
        self._copies: dict[int, Any] = {}  # by the id of the original
        self._originals: list[object] = []  # kept, so that no id is reused
        self._unfinished_hooks: list[Hooks] = []

    def __call__(self, value: _T) -> _T:
        copied = self._copy(value, 0)
        while self._unfinished_hooks:  # last, when all that they may refer to has its copy
            hooks = self._unfinished_hooks.pop()
            hooks.update([(key, self._copy_hook(hook)) for key, hook in hooks.items()])
        return copied

    def _copy(self, value: _T, depth: int) -> _T:
        if type(value) in _IMMUTABLE:
            return value
        if id(value) not in self._copies:
            self._remember(value, self._new_copy(value, depth))
        copied: _T = self._copies[id(value)]
        return copied

    def _remember(self, original: object, copied: _T) -> _T:
        self._copies[id(original)] = copied
        self._originals.append(original)
        return copied

    def _new_copy(self, value: object, depth: int) -> object:
        if type(value) in (dict, set, list) and not value:  # a short cut for most of what a module holds
            return type(value)()
        if isinstance(value, Tensor):
            return self._replace(value)
        if isinstance(value, Module):
            return self._copy_module(value.modules.__self__)  # type: ignore[attr-defined]  # it may be a weak proxy
        if isinstance(value, dict | list | set | deque | tuple):
            return copy.copy(value) if self._is_data(value, depth) else self._copy_container(value, depth)
        if isinstance(value, FunctionType | MethodType | functools.partial | weakref.ref):
            return self._rebind(value) if self._reaches_model(value) else value
        if isinstance(value, CACHED_FUNCTION):
            return functools.cache(self._rebound(value.__wrapped__))
        if isinstance(value, GeneratorType):
            return _refusing_generator(value.__name__)
        if type(value).__module__ == "itertools" or type(value) in _ITERATORS:
            return copy.deepcopy(value)
        if isinstance(value, (*_GENERATORS, np.ndarray)) and getattr(value, "nbytes", 0) < 2**24:
            return copy.deepcopy(value)
        if is_config(value) or is_trainer(value) or (depth < _DEEPEST_OBJECT and _is_plain_object(value)):
            copied = self._remember(
                value,
                SimpleNamespace.__new__(type(value))
                if isinstance(value, SimpleNamespace)
                else object.__new__(type(value)),
            )
            self._copy_attributes(vars(value), copied, depth + (not is_config(value)))
            return copied
        if depth < _DEEPEST_OBJECT and dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):  # slots
            copied = self._remember(value, copy.copy(value))
            for field in dataclasses.fields(value):
                object.__setattr__(copied, field.name, self._copy(getattr(value, field.name), depth + 1))
            return copied
        return value

    def _is_data(self, container: Collection[object], depth: int) -> bool:
        """Whether the items can be shared, as the rows of a trainer's dataset or the words of a vocabulary can."""
        if len(container) <= (_LONGEST_IN_OBJECT if depth else _LONGEST_IN_MODULE):
            return False
        return not self._reaches_model(next(iter(container.items() if isinstance(container, dict) else container)))

    def _copy_module(self, module: Module) -> Module:
        inner = unwrapped(module, _SKIPPED_WRAPPERS)
        if inner is not module:
            copied = self._copy(inner, 0)
            if is_wrapper(module, DATA_PARALLEL) and not hasattr(copied, DATA_PARALLEL):
                vars(copied)[DATA_PARALLEL] = copied  # the user's code may say `model.module`
            return copied
        if id(module) in self._copies:
            return self._copy(module, 0)
        if isinstance(module, torch.jit.ScriptModule):
            return _copy_script(module)
        self._note_file(type(module))
        self.modules.append(module)
        copied = self._remember(module, blank_like(module))
        attributes, hooks = split_state(module)
        vars(copied).update(hooks)
        self._unfinished_hooks += filter(None, hooks.values())
        self._copy_attributes(attributes, copied, 0)
        return copied

    def _copy_attributes(self, attributes: dict[str, object], target: object, depth: int) -> None:
        vars(target).update({name: self._copy(value, depth) for name, value in list(attributes.items())})

    def _copy_container(self, value: Any, depth: int) -> object:
        """Subclasses are filled through their base, since their own methods may do anything."""
        if isinstance(value, tuple):
            items = [self._copy(item, depth) for item in value]
            is_unchanged = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_unchanged else _tuple_like(value, items)
        base: Any = next(base for base in (OrderedDict, defaultdict, dict, list, set, deque) if isinstance(value, base))
        copied = self._remember(value, base.__new__(type(value)))
        if issubclass(base, dict):
            if base is defaultdict:
                copied.default_factory = value.default_factory
            for key, item in list(base.items(value)):
                base.__setitem__(copied, self._copy(key, _DEEPEST_OBJECT), self._copy(item, depth))
        else:
            bound = [value.maxlen] if base is deque else []
            base.__init__(copied, [self._copy(item, depth) for item in list(value)], *bound)
        if type(value) is not base:
            self._copy_attributes(
                getattr(value, "__dict__", {}), copied if hasattr(copied, "__dict__") else SimpleNamespace(), depth
            )
        return copied

    def _copy_hook(self, hook: object) -> object:
        """A hook that is an object, or a method of one, has state that is as much the model's as an attribute is."""
        owner = getattr(hook, "__self__", hook)
        if _is_plain_object(owner):
            self._copy(owner, 0)
        return self._rebound(hook)

    def _rebound(self, value: _T) -> _T:
        """The copy of something that the model does not own, if the model can be reached from it."""
        return self._copy(value, 0) if self._reaches_model(value) else value

    def _rebind(self, value: Any) -> object:
        self._remember(value, value)  # for a function that refers to itself
        if isinstance(value, weakref.ref):
            return weakref.ref(self._copy(value(), 0))
        if isinstance(value, MethodType):
            return MethodType(self._rebound(value.__func__), self._rebound(value.__self__))
        if isinstance(value, functools.partial):
            keywords = {name: self._rebound(argument) for name, argument in value.keywords.items()}
            rebound: Any = functools.partial(self._rebound(value.func), *map(self._rebound, value.args), **keywords)
        else:
            self._note_file(value)
            changed = {name: self._copy(used, 0) for name, used in _globals_of(value) if self._reaches_model(used)}
            cells = [self._rebound_cell(cell) for cell in value.__closure__ or ()]
            defaults = tuple(map(self._rebound, value.__defaults__ or ()))
            namespace = value.__globals__ | changed if changed else value.__globals__
            rebound = FunctionType(value.__code__, namespace, value.__name__, defaults, tuple(cells))
            rebound.__kwdefaults__ = value.__kwdefaults__
        vars(rebound).update(vars(value))
        return rebound

    def _rebound_cell(self, cell: CellType) -> CellType:
        return CellType(self._copy(cell.cell_contents, 0)) if self._reaches_model(cell) else cell

    def _reaches_model(self, start: object) -> bool:
        seen: dict[int, object] = {}
        found: Iterable[object] = [start]
        for _ in range(_DEEPEST_SEARCH + 1):
            fresh = {id(value): value for value in found if type(value) not in _IMMUTABLE and id(value) not in seen}
            for key, value in fresh.items():
                if isinstance(value, (Module, Parameter, CACHED_FUNCTION)) or self._copies.get(key, value) is not value:
                    return True
            seen |= fresh
            found = itertools.chain.from_iterable(map(_referents, fresh.values()))
        return False

    def _note_file(self, definition: type | FunctionType) -> None:
        if definition.__module__ in sys.modules:
            self.files.add(sys.modules[definition.__module__])


def _tuple_like(original: tuple[object, ...], items: list[object]) -> object:
    """A named tuple's constructor takes its fields one by one. torch's own, such as that of `topk`, take a list."""
    kind = type(original)
    return kind(items) if hasattr(kind, "n_fields") else tuple.__new__(kind, items)


def _is_plain_object(value: object) -> bool:
    """Whether the object is nothing but its attributes. One with `__del__` would close what its original still uses."""
    kind = type(value)
    if isinstance(value, SimpleNamespace):
        return True
    is_python = kind.__basicsize__ <= _Plain.__basicsize__ and kind.__new__ is object.__new__
    is_singleton = kind.__reduce_ex__ is not object.__reduce_ex__ or kind.__reduce__ is not object.__reduce__
    if not is_python or is_singleton or hasattr(kind, "__del__") or not hasattr(value, "__dict__"):
        return False
    is_sentinel = not vars(value) and not callable(value) and all(name.startswith("__") for name in vars(kind))
    return not is_sentinel


def _refusing_generator(name: str) -> Iterator[object]:
    raise UnsupportedModelError(
        f"the model draws from the generator {name}, which a trace would use up. Make it a list"
    )
    yield


class _Plain:
    """Has the size of any class without slots or a base in C."""


def _referents(value: object) -> list[object]:
    if isinstance(value, FunctionType):
        return [*(value.__closure__ or ()), *(value.__defaults__ or ()), *(used for _, used in _globals_of(value))]
    if isinstance(value, CellType):
        return [] if value == CellType() else [value.cell_contents]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, weakref.ref):
        return [value()]
    if type(value) in (dict, OrderedDict, defaultdict, list, tuple):
        items: Any = value.values() if isinstance(value, dict) else value
        return list(items) if len(items) <= _LONGEST_IN_MODULE else []
    return list(vars(value).values()) if _is_plain_object(value) else []


def _globals_of(function: FunctionType) -> list[tuple[str, object]]:
    """The globals that a function names. Of those that are functions, only its own file's can know the model."""
    namespace = function.__globals__
    used = [(name, namespace[name]) for name in set(_names_in(function.__code__)) if name in namespace]
    return [
        (name, value) for name, value in used if not isinstance(value, FunctionType) or value.__globals__ is namespace
    ]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _copy_script(module: torch.jit.ScriptModule) -> Module:
    """TorchScript keeps its state in C++, so its weights really are copied."""
    with torch.no_grad():  # or the copies would pass their gradients on to the originals
        copied = copy.deepcopy(module)
    trainable = {name for name, parameter in module.named_parameters() if parameter.requires_grad}
    for name, parameter in copied.named_parameters():  # the copy of a frozen script may list more
        parameter.requires_grad_(name in trainable)
    return copied
