"""Checks on a local folder as a whole: the model, and all else that a save left there."""

from __future__ import annotations

import contextlib
import posixpath
import re
from collections import Counter
from typing import TYPE_CHECKING

from toolkit._names import saves
from toolkit.errors import CorruptFileError, MissingFileError
from toolkit.hub._audit import trainers
from toolkit.hub._audit.findings import Findings, Use
from toolkit.hub._audit.model import check_generation_config
from toolkit.hub._audit.optimizer import check_optimizer
from toolkit.hub._audit.pretrained import check_pretrained, read_config
from toolkit.hub._audit.rivals import check_rival
from toolkit.hub._audit.tokenizer import TOKENIZER_FILES, check_tokenizer
from toolkit.hub._audit.weights import check_checkpoint, check_file
from toolkit.hub._checkpoint import Checkpoint, find_checkpoint, names
from toolkit.hub._checkpoint.finding import rivals_in
from toolkit.hub._checkpoint.shards import Headers
from toolkit.hub._formats import (
    DISTRIBUTED_METADATA,
    UnknownFormatError,
    is_index_name,
    is_weights_name,
    open_saved_file,
    parse_saved_json,
)
from toolkit.hub._formats.pytorch import TorchFile
from toolkit.hub._index import MAX_INDEX_BYTES
from toolkit.hub._sources import Access
from toolkit.hub._sources.base import Folder

if TYPE_CHECKING:
    from torch.nn import Module

# The JSON that libraries read, and what a fault in it prevents. Other JSON may be a log, with an object on each line.
_LIBRARY_JSON = {"trainer_state.json": Use.RESUMING} | dict.fromkeys(
    (*TOKENIZER_FILES, "model_index.json", "preprocessor_config.json", "scheduler_config.json"), Use.LOADING
)
# Subfolders that are no part of this save: Trainer's and Accelerate's other checkpoints, and hidden ones.
_ANOTHER_SAVE = re.compile(r"\..*|checkpoints?([-_]?\d+)?|(epoch|step)[-_]?\d+(\.\d+)?")
_WHOLE_OPTIMIZER = re.compile(r"optimizer(_\d+)?(\.pt|\.bin|/\.metadata)")
_LONGEST_TAG = 256


class FolderCheck:
    """One save, in `folder` of the source. `done` are the names that were checked, or passed over knowingly."""

    def __init__(self, source: Folder, folder: str, access: Access, findings: Findings, *, values: bool) -> None:
        self.source = source
        self.folder = folder
        self.access = access
        self.findings = findings
        self.values = values
        self.done: set[str] = set()
        self._models: dict[str, Module | None] = {}  # by folder
        self._weight_shapes: Counter[tuple[int, ...]] = Counter()
        self._optimizers: dict[str, Headers] = {}
        self._engine: trainers.EngineState | None = None
        self._world_size = 1

    def add_checkpoint(self, checkpoint: Checkpoint, headers: Headers, models: dict[str, Module | None]) -> None:
        """Take over a checkpoint that has been checked, with the model of each entry, and look for rivals to it."""
        self._pass_over(checkpoint)
        self.add_weights(headers, models)
        for entry in checkpoint.entries:
            for rival in rivals_in(self.source, entry):
                check_rival(self.source, entry, rival, self.findings)
                self.done.add(rival)  # it is not what loaders take, so its own state is no part of the verdict
                with contextlib.suppress(CorruptFileError):
                    self._pass_over(find_checkpoint(self.source, "", rival))

    def check_rest(self) -> None:
        """Check the folder, and those directly in it."""
        path = self.source.root / self.folder
        subfolders = [name for name in self.source.subfolders(self.folder) if not _ANOTHER_SAVE.fullmatch(name)]
        listing = self.source.listing(self.folder)
        if saves.is_managed(path):
            self._check_manifest()
        self._check_files(self.folder)
        latest = self._latest_tag() if names.LATEST in listing else None
        if latest is not None and latest not in self.source.subfolders(self.folder):
            self.findings.add_problem(f"{latest}/ is missing, which the file {names.LATEST} names")
        for name in dict.fromkeys([*subfolders, *([latest] if latest else [])]):
            subfolder = posixpath.join(self.folder, name)
            is_deepspeeds = any(map(names.ZERO_STATES.fullmatch, self.source.listing(subfolder)))
            if not is_deepspeeds or latest in (None, name):  # its other subfolders are earlier saves
                self._check_files(subfolder)
        if self._engine and latest is None and "trainer_state.json" in listing:
            self.findings.add_problem(
                f"{names.LATEST} is missing, and DeepSpeed needs it to find the save", Use.RESUMING
            )
        if not saves.is_managed(path):
            everything = [*listing, *subfolders]
            trainers.check_training_state(path.resolve(), everything, self._world_size, self._engine, self.findings)
        # Without the model, nothing shows whether `save_pretrained` split tensors that the optimizer saw whole.
        model = self._models.get(self.folder)
        may_be_split = model is None and {"config.json", "generation_config.json"} & set(listing)
        if self._weight_shapes and not may_be_split and Use.RESUMING not in self.findings.ruled_out:
            parameters = 0 if model is None else sum(parameter.requires_grad for parameter in model.parameters())
            for name, headers in self._optimizers.items():
                check_optimizer(
                    name, headers, self._weight_shapes | self.findings.loaded_shapes, parameters, self.findings
                )

    def _pass_over(self, checkpoint: Checkpoint) -> None:
        self.done.update(checkpoint.entries, map(checkpoint.name_of, checkpoint.shards))

    def add_weights(self, headers: Headers, models: dict[str, Module | None]) -> None:
        self._weight_shapes.update(header.shape for header in headers.values())
        for entry, model in models.items():
            folder = posixpath.dirname(entry)
            self._models[folder] = model or self._models.get(folder)
            self.done.add(posixpath.join(folder, names.config_of(posixpath.basename(entry))))

    def _check_manifest(self) -> None:
        path = self.source.root / self.folder
        self.findings.has_training_state = True
        try:
            damaged = saves.Manifest.read(path).damaged_files(path)
        except NotImplementedError as error:
            self.findings.cannot_check(str(error), Use.RESUMING)
        except CorruptFileError as error:
            self.findings.add_error(error, Use.RESUMING)
        else:
            for name, problem in damaged.items():
                if name.startswith("state/"):  # the weights have their own checks
                    self.done.add(posixpath.join(self.folder, name))
                    self.findings.add_problem(problem, Use.RESUMING)

    def _latest_tag(self) -> str:
        start, _ = self.source.read_start(posixpath.join(self.folder, names.LATEST), _LONGEST_TAG)
        return posixpath.basename(start.decode("utf-8-sig", errors="replace").strip())

    def _check_files(self, folder: str) -> None:
        listing = self.source.listing(folder)
        problems_before = len(self.findings.problems)
        metadata = posixpath.join(folder, DISTRIBUTED_METADATA)
        is_distributed = any(name.endswith(".distcp") for name in listing)
        if (
            is_distributed
            and not any(name.endswith(DISTRIBUTED_METADATA) for name in listing)
            and metadata not in self.done
        ):
            self.findings.add_problem(f"{metadata} is missing, so that save did not finish", self._use_of(metadata))
        # An index comes first and a config last, since the check of a model covers its shards and its config.
        for name in sorted(listing, key=lambda name: (not is_index_name(name), name.endswith(".json"))):
            self.check_file(posixpath.join(folder, name))
        if any(map(names.ZERO_STATES.fullmatch, listing)):
            self._engine = self._engine or {}
            trainers.check_zero_save(posixpath.join(folder, ""), listing, self._engine, self.findings)
        is_json_sound = not any(".json " in problem for problem in self.findings.problems[problems_before:])
        if is_json_sound and set(TOKENIZER_FILES) & set(listing):
            prefix = posixpath.join(folder, "")
            check_tokenizer(self.source.root / folder, prefix, self._models.get(folder), self.findings)

    def check_file(self, name: str, *, is_needed: bool = False) -> None:
        """Check a file as its name calls for, unless that has been done. Unknown JSON counts only if `is_needed`."""
        base_name = posixpath.basename(name)
        if name in self.done or (base_name.startswith(".") and base_name != DISTRIBUTED_METADATA):  # macOS's `._`
            return
        self.done.add(name)
        try:
            is_index = is_index_name(base_name) and is_weights_name(base_name.lower().partition(".index")[0])
            if is_index or (base_name in names.USUAL_NAMES and posixpath.dirname(name) != self.folder):
                self._check_another_model(name)
            elif base_name in _LIBRARY_JSON or base_name.lower().endswith(".json" if is_needed else "config.json"):
                self._check_json(name)
            elif is_weights_name(name) or (names.TRAINING_STATE.match(base_name) and name.endswith(".pkl")):
                self._check_saved_file(name)
        except (CorruptFileError, MissingFileError) as error:
            self.findings.add_error(error, _LIBRARY_JSON.get(base_name) or self._use_of(name))

    def _use_of(self, name: str) -> Use:
        """What damage to this file prevents."""
        inside = posixpath.relpath(name, self.folder or ".")
        is_state = names.TRAINING_STATE.match(inside) or saves.is_optimizer_file(inside) or inside.startswith("state/")
        return Use.RESUMING if is_state else Use.BOTH

    def _check_another_model(self, name: str) -> None:
        checkpoint = find_checkpoint(self.source, "", name)
        self._pass_over(checkpoint)
        headers, is_whole = check_checkpoint(checkpoint, self.findings, hashes=False, values=self.values)
        is_beside_the_model = posixpath.dirname(name) in self._models
        if is_beside_the_model:
            self.add_weights(headers, {})
        else:
            model = check_pretrained(self.source, name, headers if is_whole else {}, self.access, self.findings)
            self.add_weights(headers, {name: model})

    def _check_json(self, name: str) -> None:
        path, base_name = self.source.fetch(name), posixpath.basename(name)
        if path.stat().st_size > MAX_INDEX_BYTES:
            self.findings.notes.append(f"{name} was too large to check")
        elif base_name in _LIBRARY_JSON:
            values = read_config(self.source, name, self.findings, _LIBRARY_JSON[base_name])
            if base_name == "trainer_state.json":
                trainers.check_trainer_state(values, name, self.findings)
        elif base_name == "generation_config.json":
            loaders_view = Findings()
            try:
                values = read_config(self.source, name, loaders_view)
                if not loaders_view.problems:
                    check_generation_config(values, name, self._models.get(posixpath.dirname(name)), self.findings)
            except CorruptFileError as error:
                loaders_view.add_error(error)
            self.findings.notes += [
                f"{problem}. from_pretrained goes on without it" for problem in loaders_view.problems
            ]
        else:
            parse_saved_json(path.read_bytes(), name)

    def _check_saved_file(self, name: str) -> None:
        folder, base_name = posixpath.split(name)
        self.findings.files += 1
        try:
            file = open_saved_file(
                self.source.fetch(name), name, lambda other: self.source.fetch(posixpath.join(folder, other))
            )
        except UnknownFormatError:
            is_a_trainers = names.TRAINING_STATE.match(base_name) or base_name.startswith("pytorch_model")
            if is_a_trainers or not name.lower().endswith(".bin"):
                raise
            self.findings.files -= 1
            self.findings.notes.append(f"{name} is in no format that is known here, and was not checked")
            return
        self.done.update(posixpath.join(folder, other) for other in file.data_files)
        check_file(file, self.findings, self._use_of(name), values=self.values)
        if _WHOLE_OPTIMIZER.fullmatch(posixpath.relpath(name, self.folder or ".")):
            self._optimizers[name] = file.headers
        elif self._use_of(name) is Use.BOTH:
            self.add_weights(file.headers, {})
        if isinstance(file, TorchFile) and base_name.endswith("_model_states.pt") and isinstance(file.root, dict):
            self._engine = file.root
        elif isinstance(file, TorchFile) and base_name == "training_args.bin":
            with contextlib.suppress(AttributeError, KeyError, TypeError):
                self._world_size = int(file.root.state["distributed_state"].state["num_processes"])
