"""Paddle's `.pdparams`: a pickled dictionary of numpy arrays, whose bytes lie inside the pickle.

Unpickling those bytes and then copying them into arrays would take twice the memory, or more under protocol 2, which
spells them as text. So a first pass cuts each long run of bytes out of the pickle, and leaves a note of where it lies.
Each array is later read from there straight into its own memory.
"""

from __future__ import annotations

import codecs
import io
import math
import pickle
import pickletools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from toolkit._base.text import printable
from toolkit.errors import CorruptFileError
from toolkit.hub._formats.base import Target, Values, WeightsFile
from toolkit.hub._formats.inert import INERT, NUMPY_ARRAYS, NUMPY_SCALAR, array_parts, as_bytes
from toolkit.hub._formats.pickles import Call, NotInertError, Recorder, leaves, map_leaves, pickle_errors, rebuild
from toolkit.hub._header import TensorHeader

if TYPE_CHECKING:
    import numpy as np

_NAME_TABLE = "StructuredToParameterName@@"
_SPLIT_TABLE = "UnpackBigParamInfor@@"
_LONG_BYTES = 1024
_PIECE_BYTES = 2**20
# The opcodes that carry a run of bytes or text, and the size of the length that comes before it.
_LENGTH_SIZES = {
    pickle.BINBYTES: 4,
    pickle.BINSTRING: 4,
    pickle.BINUNICODE: 4,
    pickle.BINBYTES8: 8,
    pickle.BYTEARRAY8: 8,
}
_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}


@dataclass(frozen=True)
class _Run:
    """Bytes that were left in the file. If `is_text`, they are the UTF-8 of one character for each byte."""

    offset: int
    length: int
    is_text: bool

    def pieces(self, file: io.BufferedReader) -> Iterator[bytes]:
        decoder = codecs.getincrementaldecoder("utf-8")()
        file.seek(self.offset)
        for start in range(0, self.length, _PIECE_BYTES):
            piece = file.read(min(_PIECE_BYTES, self.length - start))
            yield decoder.decode(piece).encode("latin-1") if self.is_text else piece


@dataclass
class _Array:
    """An array as it lies in the file, in several parts if Paddle split it."""

    parts: list[_Run | bytes]
    dtype: np.dtype
    shape: tuple[int, ...]
    order: Literal["C", "F"]

    def header(self, name: str) -> TensorHeader:
        nbytes = math.prod(self.shape) * self.dtype.itemsize
        stored = sum(part.length if isinstance(part, _Run) else len(part) for part in self.parts)
        is_text = any(isinstance(part, _Run) and part.is_text for part in self.parts)
        most = 2 * nbytes if is_text else nbytes  # UTF-8 takes one or two bytes for each
        if min(self.shape, default=0) < 0 or not nbytes <= stored <= most:
            raise ValueError("an array's bytes do not fill its shape")
        dtype = "bfloat16" if self.dtype.name == "uint16" else self.dtype.name  # Paddle has no uint16 of its own
        return TensorHeader(self.shape, dtype, nbytes, name)

    def read(self, file: io.BufferedReader, target: Target) -> Values:
        import numpy as np

        flat = np.empty(math.prod(self.shape), self.dtype.newbyteorder("="))
        memory = flat.view(np.uint8).data
        filled = 0
        for part in self.parts:
            for piece in part.pieces(file) if isinstance(part, _Run) else [part]:
                memory[filled : filled + len(piece)] = piece
                filled += len(piece)
        if filled != flat.nbytes:
            raise ValueError("an array's bytes do not fill its shape")
        if not self.dtype.isnative:
            flat.byteswap(inplace=True)
        array = flat.reshape(self.shape, order=self.order)
        if target is None:
            return array
        import torch

        tensor = torch.from_numpy(array)
        return (tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor).to(target)


class PaddleFile(WeightsFile):
    def __init__(self, path: Path, name: str) -> None:
        super().__init__(path, name)
        with self.open() as file, pickle_errors(name, "Paddle"):
            self._state = _read_state(file)
            self._arrays: dict[str, _Array] = dict(leaves(self._state, _Array, name))
            self.headers = {key: array.header(name) for key, array in self._arrays.items()}

    def read(self, keys: Iterable[str], target: Target) -> Iterator[tuple[str, Values]]:
        with self.open() as file:
            for key in keys:
                yield key, self._value_of(self._arrays[key], file, target)

    def load(self, target: Target) -> dict[str, object]:
        with self.open() as file:
            state: dict[str, object] = map_leaves(lambda leaf: self._value_of(leaf, file, target), self._state)
        return state

    def _value_of(self, leaf: object, file: io.BufferedReader, target: Target) -> Any:
        try:
            if isinstance(leaf, _Array):
                return leaf.read(file, target)
            if isinstance(leaf, _Run):  # a long string that is no array's
                file.seek(leaf.offset)
                data = file.read(leaf.length)
                return data.decode() if leaf.is_text else data
        except ValueError as error:
            raise CorruptFileError(printable(f"{self.name} is damaged ({error})")) from None
        return leaf


def _read_state(file: io.BufferedReader) -> dict[str, object]:
    shortened, runs = _without_long_runs(file)
    builders = {
        **INERT,
        **dict.fromkeys(NUMPY_ARRAYS, _array),
        NUMPY_SCALAR: lambda call: INERT[NUMPY_SCALAR](call).item(),
        "_codecs.encode": lambda call: _kept_in_file(call.args[0]),
        "builtins.tuple": _tuple,
        "pickle.persistent_id": lambda call: runs[call.args[0]],
    }
    recorder = Recorder(io.BytesIO(shortened))
    recorded = recorder.load()
    for name in recorder.names:
        if name not in builders:
            raise NotInertError(f"{name}, and a Paddle checkpoint holds only arrays of numbers")
    state = rebuild(recorded, builders)
    if not isinstance(state, dict):
        raise TypeError("it holds no dictionary")
    state.pop(_NAME_TABLE, None)
    # Pickle protocols 2 and 3 cannot hold 4 GiB in one object, so Paddle cuts large arrays into flat slices.
    for key, split in state.pop(_SPLIT_TABLE, {}).items():
        slices = [state.pop(slice_key) for slice_key in split["slices"]]
        parts = [part for array in slices for part in array.parts]
        state[key] = _Array(parts, slices[0].dtype, tuple(map(int, split["OriginShape"])), "C")
    return state


def _without_long_runs(file: io.BufferedReader) -> tuple[bytes, list[_Run]]:
    """The pickle with each long run replaced by a persistent id, which is its index in the list."""
    shortened = bytearray()
    runs: list[_Run] = []
    code = b""
    while code != pickle.STOP:
        start = file.tell()
        code = file.read(1)
        if code not in _OPCODES:
            raise ValueError("its pickle breaks off")
        if code in _LENGTH_SIZES:
            length = int.from_bytes(file.read(_LENGTH_SIZES[code]), "little")
            end = file.tell() + length
            if length >= _LONG_BYTES:
                shortened += pickle.BININT + len(runs).to_bytes(4, "little") + pickle.BINPERSID
                runs.append(_Run(file.tell(), length, is_text=code == pickle.BINUNICODE))
                file.seek(end)
                continue
        else:
            argument = _OPCODES[code].arg
            if argument is not None:
                argument.reader(file)
            end = file.tell()
        if code != pickle.FRAME:  # a frame gives the length of what follows, which is no longer true
            file.seek(start)
            shortened += file.read(end - start)
    return bytes(shortened), runs


def _kept_in_file(data: _Run | str | bytes) -> _Run | bytes:
    return data if isinstance(data, _Run) else as_bytes(data)


def _array(call: Call) -> _Array:
    data, dtype, shape, order = array_parts(call)
    return _Array([_kept_in_file(data)], dtype, shape, order)


def _tuple(call: Call) -> object:
    """Outside a state dict, Paddle pickles a tensor as the call `tuple((name, array))`."""
    (items,) = call.args
    is_named_tensor = [type(item) for item in items] == [str, _Array]
    return items[1] if is_named_tensor else tuple(items)
