"""Folders of `torch.distributed.checkpoint`, as FSDP writes them.

`.metadata` is a pickle that gives each tensor's shape, and for each chunk of it a range of bytes in one of the ranks'
`.distcp` files. Each such range is a `torch.save` of that chunk. The classes are in torch's
distributed/checkpoint/metadata.py; they are read as records, and never built.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from toolkit._base.text import printable
from toolkit.dtypes import dtype_byte_size
from toolkit.errors import CorruptFileError, MissingFileError
from toolkit.hub._formats.base import Target, UnreadableFileError, Values, WeightsFile, to_target
from toolkit.hub._formats.inert import INERT
from toolkit.hub._formats.pickles import MAX_PICKLE_BYTES, Call, Recorder, pickle_errors, rebuild, refuse_malicious
from toolkit.hub._formats.torch_saved import SavedObject
from toolkit.hub._formats.torch_tensors import SavedTensor
from toolkit.hub._header import TensorHeader
from toolkit.hub._paths import contained_name

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class _Chunk:
    corner: tuple[int, ...]  # where it starts in the whole tensor
    file: str
    offset: int
    length: int


class DistributedCheckpoint(WeightsFile):
    """`sibling` gives the path of another file in the folder. Values that are not tensors are checked, not loaded."""

    def __init__(self, path: Path, name: str, sibling: Callable[[str], Path]) -> None:
        super().__init__(path, name)
        self._sibling = sibling
        self._chunks: dict[str, list[_Chunk]] = defaultdict(list)
        tensors: dict[str, dict[str, Any]] = {}
        for part in self._metadata_files():
            if part.stat().st_size > MAX_PICKLE_BYTES:
                raise CorruptFileError(f"{name} is larger than the limit of {MAX_PICKLE_BYTES:,} bytes for a pickle")
            with part.open("rb") as file, pickle_errors(name, "torch.distributed.checkpoint"):
                recorder = Recorder(file)
                recorded = recorder.load()
                refuse_malicious(recorder.names)
                metadata = rebuild(recorded, {**INERT, "torch.Size": lambda call: tuple(call.args[0])}).state
                self._add_chunks(metadata["storage_data"])
                for key, item in metadata["state_dict_metadata"].items():
                    if item.name.endswith(".TensorStorageMetadata"):
                        tensors.setdefault(key, item.state | {"chunks": []})["chunks"] += item.state["chunks"]
        with pickle_errors(name, "torch.distributed.checkpoint"):
            self.headers = {key: self._header(key, tensor) for key, tensor in tensors.items()}
        self.has_optimizer_state = any("param_groups" in key for key in self._chunks)

    def _metadata_files(self) -> Iterator[Path]:
        """After a save with `use_collectives=False`, each rank has one of its own."""
        own_rank = re.fullmatch(r"__(\d+)\.metadata", Path(self.name).name)
        if own_rank is None:
            yield self.path
            return
        with contextlib.suppress(MissingFileError):
            for rank in itertools.count():
                yield self._sibling(f"__{rank}.metadata")

    @property
    def data_files(self) -> list[str]:
        return sorted({chunk.file for chunks in self._chunks.values() for chunk in chunks})

    def read(self, keys: Iterable[str], target: Target) -> Iterator[tuple[str, Values]]:
        import torch

        for key in keys:
            header = self.headers[key]
            whole = torch.empty(header.shape, dtype=getattr(torch, header.dtype), device="cpu")
            for chunk in self._chunks[key] if whole.numel() else ():
                self._copy_chunk(key, chunk, whole)
            yield key, to_target(whole, target)

    def check_contents(self) -> Iterator[CorruptFileError | MissingFileError]:
        by_file = defaultdict(list)
        for key, chunks in self._chunks.items():
            for chunk in chunks:
                by_file[chunk.file].append((key, chunk))
        for name in self.data_files:
            try:
                for key, chunk in by_file[name]:
                    with self._open_chunk(key, chunk) as (saved, window):
                        saved.check_checksums(window)
            except MissingFileError:
                yield MissingFileError(f"{printable(name)} is missing")
            except CorruptFileError as error:
                yield error

    def _copy_chunk(self, key: str, chunk: _Chunk, whole: Tensor) -> None:
        with self._open_chunk(key, chunk) as (saved, window):
            if not (isinstance(saved.root, SavedTensor) and saved.can_read(saved.root)):
                raise UnreadableFileError(
                    printable(f"{chunk.file} holds {key} as a subclass that only torch can build")
                )
            region = tuple(slice(start, start + size) for start, size in zip(chunk.corner, saved.root.shape))  # noqa: B905
            with pickle_errors(chunk.file, "torch.distributed.checkpoint"):
                saved.read_into(window, saved.root, whole[region])

    @contextlib.contextmanager
    def _open_chunk(self, key: str, chunk: _Chunk) -> Iterator[tuple[SavedObject, io.BufferedIOBase]]:
        path = self._sibling(chunk.file)
        if path.stat().st_size < chunk.offset + chunk.length:
            raise CorruptFileError(printable(f"{chunk.file} is truncated: it ends before the end of {key}"))
        with path.open("rb", buffering=0) as file:
            window = io.BufferedReader(_Window(file, chunk.offset, chunk.length))
            yield SavedObject(window, printable(f"{chunk.file}, at {key},")), window

    def _add_chunks(self, storage_data: dict[Call, Call]) -> None:
        for index, place in storage_data.items():
            if place.state.get("transform_descriptors"):
                raise UnreadableFileError(f"{self.name} belongs to a compressed checkpoint, which only torch can read")
            file = contained_name(place.state["relative_path"])
            if not file:
                raise CorruptFileError(f"{self.name} names a file that is not inside its folder")
            corner = index.state.get("offset") or ()
            self._chunks[index.state["fqn"]].append(_Chunk(corner, file, place.state["offset"], place.state["length"]))

    def _header(self, key: str, tensor: dict[str, Any]) -> TensorHeader:
        dtype_constant, *_ = tensor["properties"].state
        dtype = dtype_constant.name.removeprefix("torch.")
        shape = tensor["size"]
        stored_corners = {chunk.corner for chunk in self._chunks[key]}
        stored = {chunk.state["offsets"]: math.prod(chunk.state["sizes"]) for chunk in tensor["chunks"]}
        if sum(size for corner, size in stored.items() if corner in stored_corners) < math.prod(shape):
            raise CorruptFileError(printable(f"{self.name} gives only a part of the tensor {key}"))
        return TensorHeader(shape, dtype, math.prod(shape) * dtype_byte_size(dtype), self.name)


class _Window(io.RawIOBase):
    """A range of a file's bytes, as a file of its own."""

    def __init__(self, file: io.RawIOBase, start: int, length: int) -> None:
        self._file = file
        self._start = start
        self._length = length
        self._position = 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._length}[whence]
        self._position = max(0, origin + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._position)
        remaining = max(0, self._length - self._position)
        count = self._file.readinto(memoryview(buffer)[:remaining]) or 0
        self._position += count
        return count
