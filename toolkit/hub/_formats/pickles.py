"""Reading a pickle without running any of it.

A pickle is a program that calls whatever it names. Here every name resolves to a class that only records how it was
called, so unpickling yields plain containers and `Call`s. `rebuild` then replaces the calls that a table of builders
knows. The builders are ours, and the file never gets hold of one. Every other call stays a `Call`, unread.
"""

import argparse
import contextlib
import errno
import io
import re
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from toolkit._backends import pure_pickle
from toolkit._base.dotted_names import with_unique_names
from toolkit._base.text import printable
from toolkit.errors import CorruptFileError

# A pickle may list one container many times over, so that a small file has billions of names.
MAX_LEAVES = 2_000_000
MAX_PICKLE_BYTES = 1_000_000_000
# Nothing is run in any case. But no honest checkpoint names these, so one that does is refused and not merely noted.
_MALICIOUS = re.compile(
    r"(os|posix|nt|sys|subprocess|shutil|socket|runpy|pty|importlib|ctypes)\..*"
    r"|builtins\.(eval|exec|compile|open|__import__)"
)
_TORCH_OUT_OF_MEMORY = re.compile("allocate memory|out of memory")
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_CONTAINERS = (dict, list, tuple, *_NAMESPACES)
# Older spellings of modules: Python 2's, which protocol 2 still uses, numpy 1's, and Python 3.13's.
_MODULE_SPELLINGS = {
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
    "pathlib._local": "pathlib",
}


class NotInertError(Exception):
    """The pickle asks for something that is not built here. The message says what."""


def refuse_malicious(names: Iterable[str]) -> None:
    for name in filter(_MALICIOUS.fullmatch, names):
        raise NotInertError(f"{name}, which could run code")


@contextlib.contextmanager
def pickle_errors(name: str, framework: str) -> Iterator[None]:
    """Raise whatever a damaged pickle causes, which can be nearly any error, as ours."""
    try:
        yield
    except NotInertError as error:
        raise CorruptFileError(printable(f"{name} is unsafe to load: it asks for {error}")) from None
    except Exception as error:
        is_lack_of_memory = isinstance(error, MemoryError) or _TORCH_OUT_OF_MEMORY.search(str(error))
        is_from_the_disk = isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)  # EINVAL: a bad seek
        if isinstance(error, CorruptFileError) or is_lack_of_memory or is_from_the_disk:
            raise
        cause = str(error)[:200] or type(error).__name__
        raise CorruptFileError(
            printable(f"{name} is truncated, damaged or not a {framework} file ({cause})")
        ) from error


@dataclass(frozen=True)
class Global:
    """A class, function or constant that the pickle names as a value, such as `torch.float32`."""

    name: str


@dataclass(eq=False)
class Call:
    """An object as the pickle would make it: `name(*args)`, then given its `state`, `entries` and `items`."""

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    entries: dict[str, object] = field(default_factory=dict)
    items: list[object] = field(default_factory=list)


Builder = Callable[[Call], Any]
Builders = Mapping[str, Builder]


class _Recording:
    """Stands in for one name. It has the methods through which a pickle can fill an object."""

    name: ClassVar[str]
    call: Call

    def __new__(cls, *args: object, **keywords: object) -> Self:
        recording = super().__new__(cls)
        recording.call = Call(cls.name, args, entries=keywords)
        return recording

    def __call__(self, *args: object) -> Self:
        return type(self)(self, *args)

    def __setstate__(self, state: object) -> None:
        self.call.state = state

    def __setitem__(self, key: str, value: object) -> None:
        self.call.entries[key] = value

    def append(self, item: object) -> None:
        self.call.items.append(item)

    add = append


class Recorder(pure_pickle.Unpickler):
    """An unpickler that imports and calls nothing. `names` are all that the pickle asked for, in order."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        super().__init__(file, encoding="latin-1")  # which keeps the bytes of Python 2's strings
        self.names: dict[str, type[_Recording]] = {}

    def load(self) -> Any:
        try:
            return super().load()
        except MemoryError:  # only small things are built here, so it comes from a damaged length
            raise ValueError("it gives an impossible length") from None

    def find_class(self, module: str, name: str) -> type[_Recording]:
        full_name = f"{_MODULE_SPELLINGS.get(module, module)}.{name}"
        if full_name not in self.names:
            self.names[full_name] = type("Recording", (_Recording,), {"name": full_name})
        return self.names[full_name]

    def persistent_load(self, pid: object) -> _Recording:
        """What the pickle keeps outside itself becomes the call `pickle.persistent_id(pid)`."""
        return self.find_class("pickle", "persistent_id")(pid)


def rebuild(recorded: object, builders: Builders, constants: Mapping[str, object] | None = None) -> Any:
    """What a `Recorder` loaded, with each known call built and each name in `constants` replaced by its value."""
    done: dict[int, object] = {}  # by id, so that what was one object stays one, and a cycle ends

    def visit(value: Any) -> Any:
        kind = type(value)
        if kind in (str, int, float, bool, bytes) or value is None:
            return value
        if id(value) in done:
            return done[id(value)]
        if kind is dict:
            entries: dict[object, object] = {}
            done[id(value)] = entries
            entries.update((visit(key), visit(item)) for key, item in value.items())
        elif kind is list:
            items: list[object] = []
            done[id(value)] = items
            items.extend(map(visit, value))
        elif kind in (tuple, set, frozenset):
            done[id(value)] = kind(map(visit, value))
        elif isinstance(value, _Recording):
            call = done[id(value)] = Call(value.name)
            call.args = visit(value.call.args)
            call.state = visit(value.call.state)
            call.entries = visit(value.call.entries)
            call.items = visit(value.call.items)
            if call.name in builders:
                done[id(value)] = builders[call.name](call)
        elif isinstance(value, type):
            return (constants or {}).get(value.name, Global(value.name))  # type: ignore[attr-defined]
        else:
            return value
        return done[id(value)]

    try:
        return visit(recorded)
    finally:
        done.clear()  # `visit` refers to itself, so it would keep every tensor alive until the next full collection


def leaves(tree: object, kind: type | tuple[type, ...], name: str) -> Iterator[tuple[str, Any]]:
    """The values of one kind in a checkpoint, which may nest them as in `{"model": {...}}`, by dotted name."""
    empty: set[int] = set()  # containers without such a value, and those being walked, which a cycle would re-enter
    count = 0

    def walk(container: object, prefix: str, spell: Callable[[object], str]) -> Iterator[tuple[str, object]]:
        nonlocal count
        count_before = count
        empty.add(id(container))
        for key, value in _children(container):
            if isinstance(value, kind):
                count += 1
                if count > MAX_LEAVES:
                    raise CorruptFileError(printable(f"{name} names more tensors than the limit of {MAX_LEAVES:,}"))
                yield prefix + spell(key), value
            elif isinstance(value, (Call, *_CONTAINERS)) and id(value) not in empty:
                yield from walk(value, f"{prefix}{spell(key)}.", spell)
        if count > count_before:
            empty.discard(id(container))

    def walk_all(spell: Callable[[object], str]) -> Iterator[tuple[str, object]]:
        nonlocal count
        count = 0
        return walk(tree, "", spell)

    return iter(with_unique_names(walk_all).items())


def _children(container: object) -> Iterable[tuple[object, object]]:
    if isinstance(container, dict):
        return container.items()
    if isinstance(container, list | tuple):
        return enumerate(container)
    if isinstance(container, _NAMESPACES):
        return vars(container).items()
    if not isinstance(container, Call):
        return ()
    attributes = container.state if isinstance(container.state, dict) else {}
    if "_modules" in attributes and "_parameters" in attributes:
        return _state_of_module(attributes)
    return [*attributes.items(), *container.entries.items(), *enumerate(container.items)]


def _state_of_module(attributes: dict[str, Any]) -> list[tuple[object, object]]:
    """The parts of a whole `nn.Module` that was pickled, under the names that its state dict would give them."""
    unsaved = attributes.get("_non_persistent_buffers_set", ())
    parts = (attributes["_parameters"], attributes.get("_buffers"), attributes["_modules"])
    return [(key, value) for part in parts for key, value in _children(part) if key not in unsaved]


def map_leaves(function: Callable[[object], object], tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map_leaves(function, value) for value in tree)
    return function(tree)
