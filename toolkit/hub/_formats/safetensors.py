"""The safetensors format: eight bytes of length, a JSON header, then the tensors back to back.

The library reads only whole local files, maps them, and has no bfloat16 for numpy. So it judges a file before that is
loaded, while headers and values are read here. A property test holds this reader to the library's verdicts.
"""

from __future__ import annotations

import codecs
import functools
import importlib.util
import io
import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from toolkit._base.text import printable
from toolkit.errors import CorruptFileError
from toolkit.hub._formats.base import (
    Target,
    UnreadableFileError,
    Values,
    WeightsFile,
    parse_saved_json,
    read_flat,
    refuse_placeholder,
    torch_dtype,
)
from toolkit.hub._formats.collector import collector_paused
from toolkit.hub._formats.values import Stream, read_tensor
from toolkit.hub._header import TensorHeader, as_torch_stores_it
from toolkit.hub._paths import start_of

if TYPE_CHECKING:
    import numpy as np

ReadStart = Callable[[int], tuple[bytes, int | None]]
"""Gives that many bytes from the start of a file, and the file's size if it is known."""

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_LENGTH_BYTES = 8
_SLICES_KEY = "DCP_SHARDING_INFO"
_DTYPE_CODE = re.compile(r"[A-Z]+\d\w*")
_FIRST_READ = 16_384  # holds the header of a usual shard, which then costs one request


class _Dtype(NamedTuple):
    name: str  # torch's
    bits: int


_DTYPES = {
    "BOOL": _Dtype("bool", 8),
    "BF16": _Dtype("bfloat16", 16),
    "C64": _Dtype("complex64", 64),
    "F4": _Dtype("float4_e2m1fn", 4),
    "F6_E2M3": _Dtype("float6_e2m3fn", 6),
    "F6_E3M2": _Dtype("float6_e3m2fn", 6),
    "F8_E4M3": _Dtype("float8_e4m3fn", 8),
    "F8_E4M3FNUZ": _Dtype("float8_e4m3fnuz", 8),
    "F8_E5M2": _Dtype("float8_e5m2", 8),
    "F8_E5M2FNUZ": _Dtype("float8_e5m2fnuz", 8),
    "F8_E8M0": _Dtype("float8_e8m0fnu", 8),
    **{f"F{bits}": _Dtype(f"float{bits}", bits) for bits in (16, 32, 64)},
    **{f"I{bits}": _Dtype(f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": _Dtype(f"uint{bits}", bits) for bits in (8, 16, 32, 64)},
}


def is_safetensors_available() -> bool:
    """Whether the safetensors package is installed, found out without importing it.

    >>> is_safetensors_available()
    True

    Returns:
        True if `import safetensors` would find it.
    """
    return importlib.util.find_spec("safetensors") is not None


class SafetensorsFile(WeightsFile):
    def __init__(self, path: Path, name: str) -> None:
        super().__init__(path, name)
        size = path.stat().st_size
        self.headers = parse_headers(lambda count: (start_of(path, count), size), name)
        self._data_start = size - sum([header.nbytes for header in self.headers.values()])
        self._is_validated = False

    @functools.cached_property
    def corners(self) -> dict[str, tuple[int, ...]]:
        """If `torch.distributed.checkpoint` wrote the file: where each slice starts in its whole tensor."""
        header = start_of(self.path, self._data_start)[_LENGTH_BYTES:]
        if _SLICES_KEY.encode() not in header:
            return {}
        try:
            slices = json.loads(json.loads(header)["__metadata__"][_SLICES_KEY])
            return {key: tuple(place["saved_offsets"]) for key, place in slices.items()}
        except (AttributeError, KeyError, TypeError, ValueError):
            raise CorruptFileError(f"{self.name} has a damaged {_SLICES_KEY} in its header") from None

    def refuse_unless_weights(self) -> None:
        if self.corners and (self.path.name.startswith("shard-") or any(map(any, self.corners.values()))):
            raise UnreadableFileError(
                f"{self.name} holds one rank's slice of each tensor, so it is not the whole model. Load its folder "
                "with from_pretrained, and save that again"
            )

    def check_contents(self) -> Iterator[CorruptFileError]:
        try:
            self._validate_with_safetensors()
        except CorruptFileError as error:
            yield error

    def read(self, keys: Iterable[str], target: Target) -> Iterator[tuple[str, Values]]:
        with self.open() as file:
            for key in keys:
                yield key, self._read(file, key, target)

    def read_one(self, key: str, target: Target) -> Values:
        with self.open_unbuffered() as file:
            return self._read(file, key, target)

    def seek(self, file: io.BufferedReader, key: str) -> io.BufferedIOBase | None:
        file.seek(self._offsets[key])
        return None if self.headers[key].dtype == "float4_e2m1fn" else file

    def _read(self, file: Stream, key: str, target: Target) -> Values:
        header = self.headers[key]
        file.seek(self._offsets[key])
        if target is None:
            array: np.ndarray = read_flat(file, header.nbytes, header.dtype, self.name, as_array=True)
            is_packed = array.size != math.prod(header.shape)  # floats of under a byte, which stay flat
            return array if is_packed else array.reshape(header.shape)
        if not self._is_validated:
            self._validate_with_safetensors()
        header = as_torch_stores_it(header)
        tensor = read_tensor(file, header.shape, torch_dtype(header.dtype, self.name), self.name)
        return tensor if target == tensor.device else tensor.to(target)

    @functools.cached_property
    def _offsets(self) -> dict[str, int]:
        sizes = [header.nbytes for header in self.headers.values()]
        return dict(zip(self.headers, itertools.accumulate(sizes, initial=self._data_start), strict=False))

    def _validate_with_safetensors(self) -> None:
        """What transformers could not load should not load here without a word."""
        import safetensors

        try:
            with safetensors.safe_open(str(self.path), framework="numpy"):
                self._is_validated = True
        except safetensors.SafetensorError as error:
            refusal = f"{self.name} is refused by safetensors {safetensors.__version__} ({str(error)[:200]})"
            advice = "Try a newer release, or map_location='numpy'"
            if start_of(self.path, _LENGTH_BYTES + 1)[-1:] == codecs.BOM_UTF8[:1]:
                advice = "Its header starts with a byte order mark (BOM)"
            raise CorruptFileError(printable(f"{refusal}. {advice}")) from error


def parse_headers(read_start: ReadStart, name: str) -> dict[str, TensorHeader]:
    """The tensors of a file in their stored order, once they are seen to fill it exactly."""
    data, size = read_start(_FIRST_READ)
    refuse_placeholder(data, name)
    length = int.from_bytes(data[:_LENGTH_BYTES], "little")
    if length > MAX_HEADER_BYTES:
        raise CorruptFileError(
            f"{name} is not safetensors: it claims a header of {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}"
        )
    header_end = _LENGTH_BYTES + length
    if len(data) < header_end and (size is None or header_end <= size):
        data, size = read_start(header_end)
    if len(data) < header_end:
        raise CorruptFileError(f"{name} is truncated: it ends inside its header")
    with collector_paused():
        headers = _parse_entries(data[_LENGTH_BYTES:header_end], name)
    described = header_end + sum(header.nbytes for header in headers.values())
    if size is not None and size != described:
        fault = "is truncated" if size < described else "is too long"
        raise CorruptFileError(f"{name} {fault}: it has {size:,} bytes, and its header describes {described:,}")
    return headers


def _parse_entries(text: bytes, name: str) -> dict[str, TensorHeader]:
    entries = parse_saved_json(text, f"{name} has a header that")
    entries.pop("__metadata__", None)
    alike: dict[tuple[object, ...], TensorHeader] = {}  # most tensors share their dtype and shape with many others
    kind: tuple[object, ...]
    placed = []
    for key, entry in entries.items():
        try:
            start, end = entry["data_offsets"]
            kind = (entry["dtype"], end - start, repr(entry["shape"]), type(start), type(end))  # 1.0 and true equal 1
            header = alike.get(kind)
        except (KeyError, TypeError, ValueError):
            kind, header = (), None
        if header is None:
            header = alike[kind] = _parse_entry(key, entry, name)
        placed.append((start, end, key, header))
    headers = {}
    filled = 0
    for start, end, key, header in sorted(placed):
        if start != filled:
            raise CorruptFileError(f"{name} has a gap or an overlap before the tensor {printable(key)}")
        headers[key], filled = header, end
    return headers


def _parse_entry(key: str, entry: Any, name: str) -> TensorHeader:
    code = entry.get("dtype") if isinstance(entry, dict) else None
    if isinstance(code, str) and code not in _DTYPES and _DTYPE_CODE.fullmatch(code):  # newer than the table above?
        raise UnreadableFileError(printable(f"{name} gives the tensor {key} the unknown dtype {code[:50]}"))
    try:
        dtype = _DTYPES[entry["dtype"]]
        shape = tuple(entry["shape"])
        start, end = entry["data_offsets"]
        are_counts = all(type(number) is int and number >= 0 for number in (start, end, *shape))
        if are_counts and math.prod(shape) * dtype.bits == 8 * (end - start):
            return TensorHeader(shape, dtype.name, end - start, name)
    except (KeyError, TypeError, ValueError):
        pass
    raise CorruptFileError(printable(f"{name} gives the tensor {key} an impossible shape or dtype: {str(entry)[:200]}"))
