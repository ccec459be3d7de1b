"""The one place where process-wide state is switched, and only for the threads that ask.

A library's global function is replaced by a dispatcher, which calls our replacement if its condition holds, such as
being on a certain thread, and otherwise the original. Blocks may overlap and end in any order: the original returns
when the last one ends. A module that is imported meanwhile may keep the dispatcher, which then only forwards.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch

from toolkit._backends.torch.compiler import eager_replacements
from toolkit._backends.torch.dispatch import Function

Replacement = tuple[object, str, Function]
"""A module, a class or a dict; the name of a function in it; and what to call instead."""


class _Override(NamedTuple):
    applies: Callable[[], bool]
    function: Function


class _Switch:
    def __init__(self, original: Function) -> None:
        self.original = original
        self.overrides: tuple[_Override, ...] = ()

        @functools.wraps(original)
        def dispatcher(*args: object, **kwargs: object) -> object:
            if not torch.compiler.is_compiling():
                for applies, function in self.overrides:
                    if applies():
                        return function(*args, **kwargs)
            return original(*args, **kwargs)

        for name in ("cache_clear", "cache_info") if hasattr(original, "cache_info") else ():
            setattr(dispatcher, name, getattr(original, name))
        self.dispatcher = dispatcher


_lock = threading.RLock()
_switches: dict[tuple[int, str], _Switch] = {}


@contextlib.contextmanager
def replaced(replacements: Iterable[Replacement], applies: Callable[[], bool] | None = None) -> Iterator[None]:
    """A block in which some functions are replaced: for this thread, or else wherever `applies()` is true."""
    applies = applies or _on_this_thread()
    with contextlib.ExitStack() as undo:
        for owner, name, function in replacements:
            override = _Override(applies, function)
            undo.callback(_remove, owner, name, override)
            _add(owner, name, override)
        yield


def original_of(owner: object, name: str) -> Function:
    """The function of this name, as it is when nothing replaces it."""
    switch = _switches.get((id(owner), name))
    return _get(owner, name) if switch is None else switch.original


@contextlib.contextmanager
def compiler_off() -> Iterator[None]:
    """A block in which this thread runs compiled code eagerly, and its backward passes too."""
    with replaced(eager_replacements()), torch.autograd.set_multithreading_enabled(False):
        yield


@contextlib.contextmanager
def warnings_off() -> Iterator[None]:
    """Ignore this thread's warnings. `warnings.catch_warnings` would swap the filters of every thread."""
    is_ours = _on_this_thread()

    class MatchesThisThread(type):
        def __subclasscheck__(cls, category: type) -> bool:
            return is_ours()

    entry = ("ignore", None, MatchesThisThread("FromThisThread", (Warning,), {}), None, 0)
    filters: list[object] = warnings.filters  # type: ignore[assignment]
    filters.insert(0, entry)
    try:
        yield
    finally:
        for current in (filters, warnings.filters):  # another thread may have put a copy of the list in its place
            with contextlib.suppress(ValueError):
                current.remove(entry)  # type: ignore[union-attr]


def _on_this_thread() -> Callable[[], bool]:
    thread = threading.current_thread()
    return lambda: threading.current_thread() is thread


def _add(owner: object, name: str, override: _Override) -> None:
    with _lock:
        switch = _switches.get((id(owner), name))
        if switch is None:
            switch = _switches[id(owner), name] = _Switch(_get(owner, name))
            _set(owner, name, switch.dispatcher)
        switch.overrides = (override, *switch.overrides)


def _remove(owner: object, name: str, override: _Override) -> None:
    with _lock:
        switch = _switches.get((id(owner), name))
        if switch is None:
            return
        switch.overrides = tuple(other for other in switch.overrides if other is not override)
        if not switch.overrides:
            del _switches[id(owner), name]
            if _get(owner, name) is switch.dispatcher:  # if not, the user has put a function there since
                _set(owner, name, switch.original)


def _get(owner: object, name: str) -> Function:
    function: Function = owner[name] if isinstance(owner, dict) else getattr(owner, name)
    return function


def _set(owner: object, name: str, function: Function) -> None:
    if isinstance(owner, dict):
        owner[name] = function
    else:
        setattr(owner, name, function)
