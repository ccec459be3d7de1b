"""One object that `torch.save` wrote, whatever it is: its tensors by name, their values, and what was left unread."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from toolkit._base.text import abridge
from toolkit.dtypes import dtype_byte_size
from toolkit.errors import CorruptFileError
from toolkit.hub._formats.base import read_flat, read_pieces
from toolkit.hub._formats.collector import collector_paused
from toolkit.hub._formats.inert import INERT
from toolkit.hub._formats.pickles import (
    Builder,
    Builders,
    Call,
    NotInertError,
    leaves,
    pickle_errors,
    rebuild,
    refuse_malicious,
)
from toolkit.hub._formats.torch_archive import read_archive
from toolkit.hub._formats.torch_tensors import (
    DTENSOR,
    PARAMETERS,
    PLAIN_TENSORS,
    TENSORS,
    WITH_ATTRIBUTES,
    SavedTensor,
    local_tensor_of,
)

if TYPE_CHECKING:
    import torch

# Dtypes, classes of storage and the like, which are only named, and the helpers that describe a tensor.
_TORCH_CONSTANT = re.compile(r"torch\.(cuda\.|storage\.)?\w+|torch\.serialization\._get_layout")
_TORCHSCRIPT = ("__torch__.", "torch.jit._pickle.")
_PIECE_ELEMENTS = 2**18


class SavedObject:
    """The methods take the file again, so that none is held open."""

    def __init__(self, file: io.BufferedIOBase, name: str) -> None:
        self._name = name
        with pickle_errors(name, "PyTorch"), collector_paused():
            self.archive = read_archive(file, name)
            refuse_malicious(self.archive.names)
            self.unread = [asked for asked in self.archive.names if not self._is_understood(asked)]
            inert = {asked: self._or_unread(builder) for asked, builder in INERT.items()}
            self.root = rebuild(self.archive.recorded, {**inert, **TENSORS})
            named = {"tensor": self.root} if isinstance(self.root, SavedTensor) else self.root
            self.tensors: dict[str, SavedTensor] = dict(leaves(named, SavedTensor, name))
            for key, tensor in self.tensors.items():
                self._check_is_stored(key, tensor)

    @property
    def is_torchscript(self) -> bool:
        return isinstance(self.root, Call) and self.root.name.startswith(_TORCHSCRIPT)

    def can_read(self, tensor: SavedTensor) -> bool:
        return tensor.storage is not None and self.archive.is_little_endian

    def read(self, file: io.BufferedIOBase, tensor: SavedTensor) -> torch.Tensor:
        """A tensor that `can_read`, on the CPU, in memory of its own that holds nothing else."""
        flat = self.read_elements(file, tensor, tensor.offset, tensor.span)
        view = flat.as_strided(tensor.shape, tensor.stride, 0).detach()
        return view if view.numel() == flat.numel() else view.clone()

    def read_into(self, file: io.BufferedIOBase, tensor: SavedTensor, destination: torch.Tensor) -> None:
        """Fill a part of a larger tensor, some rows at a time where the file has them in order."""
        if not (tensor.is_contiguous and tensor.shape and tensor.span):
            destination.copy_(self.read(file, tensor))
            return
        row_size = tensor.span // tensor.shape[0]
        rows_per_piece = max(1, _PIECE_ELEMENTS // row_size)
        pieces = self.pieces(file, tensor, rows_per_piece * row_size)
        for rows, piece in zip(destination.split(rows_per_piece), pieces, strict=True):
            rows.copy_(piece.view(rows.shape))

    def pieces(self, file: io.BufferedIOBase, tensor: SavedTensor, size: int) -> Iterator[torch.Tensor]:
        """The values of a contiguous tensor, `size` at a time."""
        return read_pieces(self.seek(file, tensor, tensor.offset), tensor.nbytes, tensor.dtype, self._name, size)

    def check_checksums(self, file: io.BufferedIOBase) -> None:
        """Read the whole archive, and raise if a checksum shows that its bytes have changed."""
        if not self.archive.has_checksums:
            return
        with pickle_errors(self._name, "PyTorch"):
            entries = list(self.archive.damaged_entries(file))
        if entries:
            holders = {f"data/{tensor.storage.key}": key for key, tensor in self.tensors.items() if tensor.storage}
            places = abridge([holders.get(entry, entry) for entry in entries], 4)
            raise CorruptFileError(f"{self._name} is damaged: its own checksum (CRC) fails for {places}")

    def read_elements(self, file: io.BufferedIOBase, tensor: SavedTensor, start: int, count: int) -> torch.Tensor:
        """Some of the storage behind a tensor, flat, in the tensor's dtype."""
        nbytes = count * dtype_byte_size(tensor.dtype)
        flat: torch.Tensor = read_flat(self.seek(file, tensor, start), nbytes, tensor.dtype, self._name, as_array=False)
        return flat

    def seek(self, file: io.BufferedIOBase, tensor: SavedTensor, start: int) -> io.BufferedIOBase:
        if tensor.storage is None:
            raise ValueError("the tensor has no single storage")
        return self.archive.at_storage(file, tensor.storage.key, start * dtype_byte_size(tensor.dtype))

    def _is_understood(self, asked: str) -> bool:
        if asked in INERT or asked in TENSORS or _TORCH_CONSTANT.fullmatch(asked):
            return True
        describes_a_dtensor = DTENSOR in self.archive.names and asked.startswith("torch.distributed.")
        return describes_a_dtensor or asked.startswith(_TORCHSCRIPT) or asked == "torch.nn.parameter.Parameter"

    def _or_unread(self, builder: Builder) -> Builder:
        """An inert type may hold something that is not, as an array of objects does. It then stays a call."""

        def build(call: Call) -> object:
            try:
                return builder(call)
            except (NotInertError, TypeError, ValueError):
                if call.name not in self.unread:
                    self.unread.append(call.name)
                return call

        return build

    def _check_is_stored(self, key: str, tensor: SavedTensor) -> None:
        if tensor.storage is None or tensor.span == 0:
            return
        needed = (tensor.offset + tensor.span) * dtype_byte_size(tensor.dtype)
        if self.archive.bytes_stored(tensor.storage.key) < needed:
            raise CorruptFileError(f"{self._name} is truncated or damaged: it lacks the values of {key!r}")


def build_whole(saved: SavedObject, file: io.BufferedIOBase, device: torch.device | str) -> object:
    """What `torch.load` would give, for an object with nothing unread and no tensor that cannot be read here."""
    import torch

    storages: dict[tuple[str, str], torch.Tensor] = {}  # each is read once, so that tied weights stay tied

    def plain_tensor(call: Call) -> torch.Tensor:
        tensor = TENSORS[call.name](call)
        identity = (tensor.storage.key, tensor.dtype)
        if identity not in storages:
            count = tensor.storage.nbytes // dtype_byte_size(tensor.dtype)
            storages[identity] = saved.read_elements(file, tensor, 0, count).to(device)
        return storages[identity].as_strided(tensor.shape, tensor.stride, tensor.offset).detach()

    def parameter(call: Call) -> torch.nn.Parameter:
        data, requires_grad, *_ = call.args
        return torch.nn.Parameter(data, requires_grad)

    def with_attributes(call: Call) -> object:
        function, _, arguments, state = call.args
        local = local_tensor_of(state)
        return builders[function.name](Call(function.name, arguments)) if local is None else local

    builders: Builders = {
        **INERT,
        **TENSORS,
        **dict.fromkeys(PLAIN_TENSORS, plain_tensor),
        **dict.fromkeys(PARAMETERS, parameter),
        WITH_ATTRIBUTES: with_attributes,
        "torch.Size": lambda call: torch.Size(*call.args),
        "torch.device": lambda call: torch.device(*call.args),
    }
    dtypes = {f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
    try:
        return rebuild(saved.archive.recorded, builders, dtypes)
    finally:
        storages.clear()  # the builders refer to one another, and would keep these alive until a full collection
