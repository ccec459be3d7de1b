"""The short list of types that a checkpoint may hold beside its tensors. Building one runs nothing from the file."""

from __future__ import annotations

import argparse
import collections
import datetime
import os
import pathlib
import re
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from toolkit.hub._formats.pickles import Builder, Builders, Call, NotInertError

if TYPE_CHECKING:
    import numpy as np

_NUMERIC_DTYPE = re.compile(r"b1|[iu][1248]|f[248]|c8|c16")


def _ordered_dict(call: Call) -> collections.OrderedDict[object, object]:
    ordered = collections.OrderedDict(*call.args)  # Python 2 passed the entries as an argument
    ordered.update(call.entries)
    if isinstance(call.state, dict) and "_metadata" in call.state:  # the versions of a state dict's modules
        vars(ordered).update(_metadata=call.state["_metadata"])
    return ordered


def _with_attributes(kind: type) -> Builder:
    def build(call: Call) -> object:
        instance = kind()
        vars(instance).update(call.state or {})
        return instance

    return build


def _from_arguments(kind: Callable[..., object]) -> Builder:
    return lambda call: kind(*call.args)


def _path(pure_kind: type[pathlib.PurePath], system: str) -> Builder:
    """Python cannot make another system's concrete path, so that becomes a pure one."""
    return _from_arguments(pathlib.Path if os.name == system else pure_kind)


def as_bytes(data: str | bytes = b"", encoding: object = None) -> bytes:
    """Protocol 2 spells bytes as text, one character for each. A number is refused: `bytes(n)` would allocate n."""
    return data.encode("latin-1") if isinstance(data, str) else bytes(memoryview(data))


def numpy_dtype_of(call: Call) -> np.dtype:
    """The dtype of numbers that a pickled `numpy.dtype` stands for. Arrays of objects could point anywhere."""
    import numpy as np

    code: str = call.args[0]
    if not _NUMERIC_DTYPE.fullmatch(code):
        raise NotInertError(f"an array of dtype {code!r}")
    _, byte_order, *_ = call.state
    return np.dtype((">" if byte_order == ">" else "<") + code)


def array_parts(call: Call) -> tuple[bytes, np.dtype, tuple[int, ...], Literal["C", "F"]]:
    """The data, dtype, shape and order of a pickled array, in either of numpy's two spellings."""
    if call.state is None:  # protocol 5's `_frombuffer`
        data, dtype, shape, order = call.args
    else:
        shape, dtype, is_fortran, data = call.state[-4:]
        order = "F" if is_fortran else "C"
    return data, dtype, tuple(map(int, shape)), order


def _array(call: Call) -> np.ndarray:
    import numpy as np

    data, dtype, shape, order = array_parts(call)
    return np.frombuffer(bytearray(as_bytes(data)), dtype).reshape(shape, order=order)


def _scalar(call: Call) -> object:
    import numpy as np

    dtype, data = call.args
    return np.frombuffer(as_bytes(data), dtype)[0]


NUMPY_ARRAYS = ("numpy._core.multiarray._reconstruct", "numpy._core.numeric._frombuffer")
NUMPY_SCALAR = "numpy._core.multiarray.scalar"

INERT: Builders = {
    "_codecs.encode": _from_arguments(as_bytes),
    "argparse.Namespace": _with_attributes(argparse.Namespace),
    "builtins.bytearray": lambda call: bytearray(as_bytes(*call.args)),
    "builtins.bytes": _from_arguments(as_bytes),
    "builtins.complex": _from_arguments(complex),
    "builtins.frozenset": _from_arguments(frozenset),
    "builtins.set": _from_arguments(set),
    "builtins.slice": _from_arguments(slice),
    "collections.Counter": _from_arguments(collections.Counter),
    "collections.OrderedDict": _ordered_dict,
    "datetime.datetime": _from_arguments(datetime.datetime),
    "datetime.timezone": _from_arguments(datetime.timezone),
    "datetime.timedelta": _from_arguments(datetime.timedelta),
    "numpy.dtype": numpy_dtype_of,
    "numpy.ndarray": lambda call: call,  # named only as an argument of `_reconstruct`
    "pathlib.PosixPath": _path(pathlib.PurePosixPath, "posix"),
    "pathlib.PurePosixPath": _from_arguments(pathlib.PurePosixPath),
    "pathlib.PureWindowsPath": _from_arguments(pathlib.PureWindowsPath),
    "pathlib.WindowsPath": _path(pathlib.PureWindowsPath, "nt"),
    "types.SimpleNamespace": _with_attributes(types.SimpleNamespace),
    NUMPY_SCALAR: _scalar,
    **dict.fromkeys(NUMPY_ARRAYS, _array),
}
