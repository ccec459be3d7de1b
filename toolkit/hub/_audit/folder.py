"""Checks on all else that a save left in a folder: optimizer and generator states, further models, and configs."""

import posixpath
import re
from typing import Any

from toolkit._base.json import parse_object
from toolkit.errors import CorruptFileError, MissingFileError
from toolkit.hub._audit import trainers
from toolkit.hub._audit.findings import Findings
from toolkit.hub._audit.weights import check_checkpoint, check_file
from toolkit.hub._checkpoint import Checkpoint, find_checkpoint, names
from toolkit.hub._formats import (
    DISTRIBUTED_METADATA,
    UnknownFormatError,
    is_index_name,
    is_weights_name,
    open_saved_file,
)
from toolkit.hub._formats.pytorch import TorchFile
from toolkit.hub._index import check_index_size
from toolkit.hub._sources import Source

# The JSON that loading or resuming reads. Other files of that suffix may be logs, with one object on each line.
_NEEDED_JSON = re.compile(r"(.*config|trainer_state|tokenizer|model_index)\.json", re.IGNORECASE)
# Subfolders that are no part of this save: Trainer's and Accelerate's other checkpoints, and hidden ones.
_ANOTHER_SAVE = re.compile(r"\..*|checkpoints?([-_]?\d+)?|(epoch|step)[-_]?\d+")
_LONGEST_TAG = 256


class FolderCheck:
    """`done` are the names in the source that have been checked, or are passed over knowingly."""

    def __init__(self, source: Source, findings: Findings, *, values: bool) -> None:
        self._source = source
        self._findings = findings
        self._values = values
        self.done: set[str] = set()

    def pass_over(self, checkpoint: Checkpoint) -> None:
        self.done.update(checkpoint.entries, map(checkpoint.name_of, checkpoint.shards))

    def check_save(self, folder: str, folder_name: str) -> None:
        """Check the folder, and those directly in it."""
        subfolders = [name for name in self._source.subfolders(folder) if not _ANOTHER_SAVE.fullmatch(name)]
        listing = self._source.listing(folder)
        self._check_files(folder)
        trainers.check_trainer_save(folder_name, [*listing, *subfolders], self._findings)
        trainers.check_accelerate_save(listing, self._findings)
        latest = self._latest_tag(folder) if names.LATEST in listing else None
        if latest is not None and latest not in self._source.subfolders(folder):
            self._findings.problems.append(f"{latest}/ is missing, which the file {names.LATEST} names")
        for name in dict.fromkeys([*subfolders, *([latest] if latest else [])]):
            subfolder = posixpath.join(folder, name)
            is_deepspeeds = any(map(names.ZERO_STATES.fullmatch, self._source.listing(subfolder)))
            if not is_deepspeeds or latest in (None, name):  # its other subfolders are earlier saves
                self._check_files(subfolder)

    def _latest_tag(self, folder: str) -> str:
        start, _ = self._source.read_start(posixpath.join(folder, names.LATEST), _LONGEST_TAG)
        return posixpath.basename(start.decode("utf-8-sig", errors="replace").strip())

    def _check_files(self, folder: str) -> None:
        listing = self._source.listing(folder)
        metadata = posixpath.join(folder, DISTRIBUTED_METADATA)
        lacks_metadata = any(name.endswith(".distcp") for name in listing) and DISTRIBUTED_METADATA not in listing
        if lacks_metadata and metadata not in self.done:
            self._findings.problems.append(f"{metadata} is missing, so that save did not finish")
        model_states: dict[str, Any] | None = None
        for name in sorted(listing, key=lambda name: not is_index_name(name)):  # an index first, as it covers shards
            path_name = posixpath.join(folder, name)
            if path_name in self.done:
                continue
            try:
                if is_index_name(name) and is_weights_name(name.lower().partition(".index")[0]):
                    self._check_indexed(path_name)
                elif _NEEDED_JSON.fullmatch(name):
                    self._check_json(path_name)
                elif is_weights_name(name) or (names.TRAINING_STATE.match(name) and name.endswith(".pkl")):
                    model_states = self._check_saved_file(path_name) or model_states
            except (CorruptFileError, MissingFileError) as error:
                self._findings.add_error(error)
        if any(map(names.ZERO_STATES.fullmatch, listing)):
            trainers.check_zero_save(posixpath.join(folder, ""), listing, model_states or {}, self._findings)

    def _check_indexed(self, name: str) -> None:
        checkpoint = find_checkpoint(self._source, "", name)
        self.pass_over(checkpoint)
        check_checkpoint(checkpoint, self._findings, hashes=False, values=self._values)

    def _check_json(self, name: str) -> None:
        path = self._source.fetch(name)
        try:
            check_index_size(path.stat().st_size, name)
        except CorruptFileError:
            self._findings.notes.append(f"{name} was too large to check")
            return
        try:
            parse_object(path.read_bytes(), name)
        except ValueError as error:
            self._findings.problems.append(str(error))

    def _check_saved_file(self, name: str) -> dict[str, Any] | None:
        """Returns what a file of DeepSpeed's model states holds, and None for any other."""
        folder, base_name = posixpath.split(name)
        if base_name.startswith(".") and base_name != DISTRIBUTED_METADATA:  # such as the `._` files of macOS
            return None
        self._findings.files += 1
        try:
            file = open_saved_file(
                self._source.fetch(name), name, lambda other: self._source.fetch(posixpath.join(folder, other))
            )
        except UnknownFormatError:
            is_a_trainers = names.TRAINING_STATE.match(base_name) or base_name.startswith("pytorch_model")
            if is_a_trainers or not name.lower().endswith(".bin"):
                raise
            self._findings.files -= 1
            self._findings.notes.append(f"{name} is in no format that is known here, and was not checked")
            return None
        check_file(file, self._findings, values=self._values)
        if isinstance(file, TorchFile) and base_name.endswith("_model_states.pt") and isinstance(file.root, dict):
            return file.root
        return None
