"""What every format's reader offers, and the steps that they share."""

from __future__ import annotations

import abc
import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from toolkit._base.chunks import flat_pieces
from toolkit._base.dtype_names import dtype_name
from toolkit._base.imports import is_tensor
from toolkit._base.json import parse_object
from toolkit.dtypes import dtype_byte_size
from toolkit.errors import CorruptFileError, HubError
from toolkit.hub._formats.values import Stream, fill, fill_tensor, read_tensor
from toolkit.hub._header import TensorHeader

if TYPE_CHECKING:
    import numpy as np
    import torch

Target: TypeAlias = "torch.device | None"
"""Where values are loaded to: a torch device, or None for numpy arrays."""

Values: TypeAlias = "torch.Tensor | np.ndarray"
"""A tensor that has been read, as the target asks for it."""


class UnreadableFileError(CorruptFileError):
    """The file may well be sound, but it is of a kind that cannot be read here."""


class WeightsFile(abc.ABC):
    """One file of weights. Building it reads the headers, and checks that the file is large enough for them.

    Values are read into memory of their own and never mapped: a mapped tensor changes, or kills the process, when its
    file is written again.
    """

    headers: dict[str, TensorHeader]
    has_optimizer_state = False
    split_count = 1
    """How many files the checkpoint has, where the file itself says so."""

    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = name  # as headers and messages call it
        self.notes: list[str] = []  # on what was left unread or unchecked
        self._version = _version_of(path.stat())

    @property
    def data_files(self) -> list[str]:
        """The other files in its folder that hold its values."""
        return []

    @abc.abstractmethod
    def read(self, keys: Iterable[str], target: Target) -> Iterator[tuple[str, Values]]:
        """These tensors by name, one at a time."""

    def load(self, target: Target) -> dict[str, object]:
        """All that the file holds, nested as it was saved."""
        return dict(self.read(self.headers, target))

    def read_one(self, key: str, target: Target) -> Values:
        return dict(self.read([key], target))[key]

    def seek(self, file: io.BufferedReader, key: str) -> io.BufferedIOBase | None:
        """A stream whose next bytes are the tensor's values, in order and as its header describes them; or None."""
        return None

    def pieces(self, key: str, size: int) -> Iterator[torch.Tensor]:
        """A tensor's values in order, as flat CPU tensors of `size` elements."""
        import torch

        with self.open() as file:
            header, stream = self.headers[key], self.seek(file, key)
            if stream is not None:
                yield from read_pieces(stream, header.nbytes, header.dtype, self.name, size)
                return
        yield from flat_pieces(torch.as_tensor(self.read_one(key, torch.device("cpu"))), size)

    def fill(self, key: str, tensor: torch.Tensor) -> bool:
        """Read straight into a contiguous CPU tensor, if the file has the very bytes that it needs."""
        header = self.headers[key]
        if (header.dtype, header.nbytes) != (dtype_name(tensor.dtype), tensor.nbytes):
            return False
        with self.open() as file:
            stream = self.seek(file, key)
            if stream is not None:
                fill_tensor(tensor, stream, self.name)
        return stream is not None

    def refuse_unless_weights(self) -> None:  # noqa: B027 (most formats can hold nothing else)
        """Raise unless the file holds tensors by name."""

    def check_contents(self) -> Iterator[HubError]:
        """What is wrong beyond the headers, as far as the format can show it."""
        return iter(())

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(self.open_unbuffered())

    def open_unbuffered(self) -> io.FileIO:
        """The file, provided that it is still the one whose headers were read."""
        file = io.FileIO(str(self.path))
        if _version_of(os.fstat(file.fileno())) != self._version:
            file.close()
            raise CorruptFileError(f"{self.name} has changed since it was opened; open it again")
        return file


def _version_of(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def read_flat(file: Stream, nbytes: int, dtype: str, name: str, *, as_array: bool) -> Any:
    """The next `nbytes` of a file, as a flat array or CPU tensor."""
    if as_array:
        import numpy as np

        array = np.empty(nbytes, np.uint8)
        fill(array.data, file, name)
        return array.view(numpy_dtype(dtype))
    kind = torch_dtype(dtype, name)
    return read_tensor(file, (nbytes // kind.itemsize,), kind, name)


def torch_dtype(dtype: str, name: str) -> torch.dtype:
    import torch

    kind = getattr(torch, dtype, None)
    if not isinstance(kind, torch.dtype):
        raise UnreadableFileError(f"{name} holds {dtype}, which this torch lacks; pass map_location='numpy'")
    return kind


def read_pieces(file: io.BufferedIOBase, nbytes: int, dtype: str, name: str, size: int) -> Iterator[torch.Tensor]:
    """The next `nbytes` of a file, as flat CPU tensors of `size` elements."""
    piece_bytes = size * dtype_byte_size(dtype)
    for start in range(0, nbytes, piece_bytes):
        yield read_flat(file, min(piece_bytes, nbytes - start), dtype, name, as_array=False)


def to_target(value: Any, target: Target) -> Any:
    """A tensor on the device, or as an array. Anything else stays as it is."""
    import torch

    if not is_tensor(value):
        return value
    if target is not None:
        return value.to(target)
    bits = getattr(torch, numpy_dtype(dtype_name(value.dtype)))
    return value.detach().resolve_conj().resolve_neg().view(bits).numpy(force=True)


def numpy_dtype(dtype: str) -> str:
    """numpy lacks bfloat16 and the smaller floats, so they travel as their bits."""
    if dtype == "bfloat16":
        return "uint16"
    return "uint8" if dtype.startswith(("float8", "float6_", "float4")) else dtype


def parse_saved_json(data: bytes, name: str) -> dict[str, Any]:
    """The JSON object of a header or an index. Where it is none, the checkpoint is damaged."""
    try:
        return parse_object(data, name)
    except ValueError as error:
        raise CorruptFileError(str(error)) from None


def refuse_placeholder(start: bytes, name: str) -> None:
    """Recognise an empty file, a Git LFS pointer or a web page, given the start of the file."""
    text = start[:256].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        raise CorruptFileError(f"{name} is empty")
    if text.startswith(b"version https://git-lfs"):
        raise CorruptFileError(f"{name} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if text.startswith((b"<!doctype", b"<html", b"<?xml")):
        raise CorruptFileError(f"{name} is a web page, probably the error or login page of a server or proxy")
