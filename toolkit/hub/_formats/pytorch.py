"""Checkpoints written by `torch.save` or as TorchScript.

Headers and single tensors are always read by `SavedObject`. A whole file goes to `torch.load(weights_only=True)`,
unless it holds something harmless that torch refuses and we can build, such as a `Namespace` or a newer protocol.
"""

from __future__ import annotations

import io
import pickle
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from toolkit._base.text import abridge, printable
from toolkit.errors import CorruptFileError
from toolkit.hub._formats.base import Target, UnreadableFileError, Values, WeightsFile, to_target
from toolkit.hub._formats.pickles import Call, Global, leaves, map_leaves, pickle_errors
from toolkit.hub._formats.torch_saved import SavedObject, build_whole
from toolkit.hub._formats.torch_tensors import SavedTensor
from toolkit.hub._header import TensorHeader

if TYPE_CHECKING:
    import torch

_TORCH_PROTOCOL = 2  # what torch.save writes by default, and the only one that weights_only fully reads
_STATE_DICT_NAMES = re.compile(r"collections\.OrderedDict|pickle\.persistent_id|torch\.(?!distributed\.).*")


class TorchFile(WeightsFile):
    def __init__(self, path: Path, name: str) -> None:
        super().__init__(path, name)
        with self.open() as file:
            self._saved = SavedObject(file, name)
        self.root = self._saved.root
        self.headers = {}
        first_names: dict[SavedTensor, str] = {}  # equal records are the same view of the same storage
        for key, tensor in self._saved.tensors.items():
            first_name = first_names.setdefault(tensor, key) if tensor.storage and tensor.span else key
            tied_to = None if first_name == key else first_name
            self.headers[key] = TensorHeader(tensor.shape, tensor.dtype, tensor.nbytes, name, tied_to)
        self.has_optimizer_state = _holds_an_optimizer(self.root)
        if self._saved.unread:
            self.notes.append(f"{name} holds {abridge(self._saved.unread, 2)}, left unread since it could run code")
        if self._saved.is_torchscript:
            self.notes.append(f"{name} is TorchScript, whose tensors were read and whose code was not")
        if not self._saved.archive.has_checksums:
            self.notes.append(f"{name} was saved without checksums, so changed bytes would not show")

    def refuse_unless_weights(self) -> None:
        if not (self.headers or isinstance(self.root, dict | Call)):
            raise UnreadableFileError(
                f"{self.name} holds a {type(self.root).__name__}; expected a dictionary of tensors"
            )
        if self._saved.unread and not self.headers:
            raise self._refusal(self._saved.unread)

    def check_contents(self) -> Iterator[CorruptFileError]:
        try:
            with self.open() as file:
                self._saved.check_checksums(file)
        except CorruptFileError as error:
            yield error
        if self._one_ranks_parts():
            yield self._refusal_of_parts()
        on_meta = [key for key, tensor in self._saved.tensors.items() if tensor.is_meta]
        if on_meta:
            yield self._refusal_of_meta(on_meta)

    def seek(self, file: io.BufferedReader, key: str) -> io.BufferedIOBase | None:
        tensor = self._saved.tensors[key]
        is_in_order = self._saved.can_read(tensor) and tensor.is_contiguous
        return self._saved.seek(file, tensor, tensor.offset) if is_in_order else None

    def read(self, keys: Iterable[str], target: Target) -> Iterator[tuple[str, Values]]:
        import torch

        loaded_by_torch: dict[str, torch.Tensor] = {}
        with self.open() as file:
            for key in keys:
                saved = self._saved.tensors[key]
                if self._saved.can_read(saved):
                    tensor = self._saved.read(file, saved)
                elif saved.is_meta:
                    raise self._refusal_of_meta([key])
                elif saved.is_one_ranks_part:
                    raise self._refusal_of_parts()
                else:
                    loaded_by_torch = loaded_by_torch or dict(leaves(self._torch_load("cpu"), torch.Tensor, self.name))
                    tensor = loaded_by_torch[key]
                yield key, to_target(tensor, target)

    def load(self, target: Target) -> dict[str, object]:
        if self._saved.is_torchscript:  # a program and not a dictionary, so its tensors stand for it
            return super().load(target)
        device = "cpu" if target is None else target
        state = self._build_here(device)
        if state is None:
            state = self._torch_load(device)
        if not isinstance(state, dict):
            raise UnreadableFileError(f"{self.name} holds a {type(state).__name__}; expected a dictionary of tensors")
        if target is None:
            state = map_leaves(lambda leaf: to_target(leaf, None), state)
        return state

    def _build_here(self, device: torch.device | str) -> object:
        """The whole object, or None if it is for torch to load or to refuse."""
        saved = self._saved
        is_state_dict = all(map(_STATE_DICT_NAMES.fullmatch, saved.archive.names))
        if is_state_dict and saved.archive.protocol == _TORCH_PROTOCOL:
            return None
        if saved.unread or not all(map(saved.can_read, saved.tensors.values())):
            return None
        with self.open() as file, pickle_errors(self.name, "PyTorch"):
            state = build_whole(saved, file, device)
        has_unbuilt_parts = next(leaves([state], (Call, Global), self.name), None) is not None
        return None if has_unbuilt_parts else state

    def _torch_load(self, device: torch.device | str) -> object:
        import torch

        try:
            with self.open() as file:
                return torch.load(file, map_location=device, weights_only=True, mmap=False)
        except pickle.UnpicklingError as error:
            if self._one_ranks_parts():
                raise self._refusal_of_parts() from error
            refused = re.findall(r"GLOBAL (\S+)", str(error))[:1]
            raise self._refusal(refused or self._saved.unread or ["something that torch refuses"]) from error
        except Exception as error:
            with pickle_errors(self.name, "PyTorch"):
                raise error

    def _one_ranks_parts(self) -> list[str]:
        return [key for key, tensor in self._saved.tensors.items() if tensor.is_one_ranks_part]

    def _refusal_of_parts(self) -> UnreadableFileError:
        return UnreadableFileError(
            f"{self.name} holds one rank's part of FSDP2's DTensors ({abridge(self._one_ranks_parts(), 2)}), so it is "
            "not the whole model. Save with torch.distributed.checkpoint, or gather each with full_tensor() first"
        )

    def _refusal_of_meta(self, keys: list[str]) -> CorruptFileError:
        return CorruptFileError(f"{self.name} has no values for {abridge(keys, 2)}, saved from the meta device")

    def _refusal(self, names: list[str]) -> UnreadableFileError:
        alone = "open_checkpoint reads its tensors alone. " if self._saved.tensors else ""
        return UnreadableFileError(
            printable(
                f"{self.name} is unsafe to load: it asks for {abridge(names, 3)}, which could run code. "
                f"{alone}If you trust the file, allow that with torch.serialization.safe_globals"
            )
        )


def _holds_an_optimizer(value: object, depth: int = 3) -> bool:
    """Whether an optimizer's state dict is near the top. It may have no tensors, as plain SGD's has not."""
    if isinstance(value, dict) and "param_groups" in value:
        return True
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return depth > 0 and any(_holds_an_optimizer(child, depth - 1) for child in children)
