"""Saving and loading DTensors with `torch.distributed.checkpoint`, without running code from its files.

Run on torch 2.6 and 2.14.
"""

from __future__ import annotations

import contextlib
import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from toolkit.errors import CorruptFileError

if TYPE_CHECKING:
    from torch import Tensor

_METADATA_CLASS = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata\.(\w*Metadata|MetadataIndex|StorageMeta|TensorProperties|_MEM_FORMAT_ENCODING)"
    r"|filesystem\._StorageInfo)|torch\.(Size|bool|b?float\w+|u?int\d+|complex\d+|serialization\._get_layout)"
    r"|pathlib(\._local)?\.\w*Path"
)


class _MetadataUnpickler(pickle.Unpickler):
    """torch reads `.metadata` with a plain `pickle.load`."""

    def find_class(self, module: str, name: str) -> Any:
        if "." in name or not _METADATA_CLASS.fullmatch(f"{module}.{name}"):
            raise CorruptFileError(f".metadata is unsafe to load: it asks for {module}.{name}")
        return super().find_class(module, name)


def read_metadata(folder: Path) -> object:
    with (folder / ".metadata").open("rb") as file:
        return _MetadataUnpickler(file).load()


def save_sharded(tensors: Mapping[str, Tensor], folder: Path) -> None:
    """A collective. Each rank writes and syncs its own shards."""
    from torch.distributed.checkpoint.filesystem import FileSystemWriter
    from torch.distributed.checkpoint.state_dict_saver import save

    with _plain_errors():
        save(dict(tensors), storage_writer=FileSystemWriter(str(folder)))


def load_sharded(tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Fill these tensors, each rank reading the parts that it holds. It is a collective if there are ranks."""
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.state_dict_loader import load

    metadata = read_metadata(folder)

    class Reader(FileSystemReader):
        def read_metadata(self, *args: object, **kwargs: object) -> Any:
            return metadata

    with _plain_errors():
        load(dict(tensors), storage_reader=Reader(folder))


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """torch gathers the ranks' errors in one that is no `Exception`, and so slips past most handlers."""
    from torch.distributed.checkpoint.api import CheckpointException

    try:
        yield
    except CheckpointException as error:
        rank, (cause, _) = next(iter(error.failures.items()))
        if isinstance(cause, OSError | KeyboardInterrupt):
            raise cause from None
        raise OSError(f"torch.distributed.checkpoint failed on rank {rank}: {cause}") from error
