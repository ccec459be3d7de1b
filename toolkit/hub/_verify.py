"""Everything that is wrong with a checkpoint, at once."""

import contextlib
import dataclasses
import posixpath
from dataclasses import dataclass

from toolkit._base.checkpoint_errors import SeveralCheckpointsError, ZeroCheckpointError
from toolkit._base.results import TabularResult
from toolkit._base.text import Table, counted, format_bytes, printable
from toolkit.errors import CorruptFileError, MissingFileError, UnreachableError
from toolkit.hub._audit.findings import Findings, Use
from toolkit.hub._audit.folder import FolderCheck
from toolkit.hub._audit.layouts import check_save
from toolkit.hub._audit.pretrained import check_models
from toolkit.hub._audit.weights import check_checkpoint
from toolkit.hub._checkpoint import find_checkpoint, open_source_of
from toolkit.hub._header import total_bytes
from toolkit.hub._paths import StrPath, relative_name
from toolkit.hub._sources import Access
from toolkit.hub._sources.base import Folder

_USES = {
    (True, True): "loading and resuming",
    (True, False): "loading, not for resuming",
    (False, True): "resuming, not for loading",
    (False, False): "neither loading nor resuming",
}


@dataclass(frozen=True)
class CheckpointReport(TabularResult):
    """What `verify_checkpoint` found. It is true if the checkpoint is usable.

    >>> print(CheckpointReport("run-7", ("b.safetensors is missing",), files=2, tensors=9, nbytes=2048))
    run-7: 1 problem
      b.safetensors is missing
    2 files (0 hashed), 9 tensors, 2.0 KiB; good for neither loading nor resuming

    Attributes:
        source: The folder or repo.
        problems: What is damaged or missing.
        files: How many files of weights and of state were checked.
        hashed: How many of those were compared with the Hub's hash.
        tensors: The tensors in the model's files that could be read.
        nbytes: Their size, with tied ones counted once.
        notes: What could not be checked or was left unread, and why.
        conclusive: False if one of the notes leaves the verdict open. The report is then not `ok`.
        loadable: Whether the model can be loaded from it, with its config and tokenizer if it has them.
        resumable: Whether it has an optimizer's state, and everything else that its trainer needs to resume.
    """

    source: str
    problems: tuple[str, ...]
    files: int = 0
    hashed: int = 0
    tensors: int = 0
    nbytes: int = 0
    notes: tuple[str, ...] = ()
    conclusive: bool = True
    loadable: bool = False
    resumable: bool = False

    @property
    def ok(self) -> bool:
        return self.conclusive and not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def _table(self) -> Table:
        if self.problems:
            verdict = counted(len(self.problems), "problem")
        else:
            verdict = "ok" if self.conclusive else "cannot be checked"
        lines = [f"{self.source}: {verdict}"]
        lines += [f"  {problem}" for problem in self.problems]
        lines += [f"  note: {note}" for note in self.notes]
        totals = f"{counted(self.files, 'file')} ({self.hashed:,} hashed)"
        if self.tensors:  # a ZeRO folder has only flat shards, which do not say how many the model has
            totals += f", {counted(self.tensors, 'tensor')}, {format_bytes(self.nbytes)}"
        if self.conclusive:
            totals += f"; good for {_USES[self.loadable, self.resumable]}"
        return Table([], [], "", lines, [totals] if self.files else [])


def verify_checkpoint(
    path_or_repo_id: StrPath,
    *,
    hashes: bool = False,
    values: bool = False,
    step: int | None = None,
    filename: str | None = None,
    revision: str | None = None,
    subfolder: str | None = "",
    token: str | bool | None = None,
    cache_dir: StrPath | None = None,
    local_files_only: bool = False,
) -> CheckpointReport:
    """Check that a checkpoint can be loaded, and a run resumed from it. Nothing is repaired, and none of its code runs.

    >>> report = verify_checkpoint("distilbert/distilgpt2")
    >>> report.ok, report.tensors
    (True, 82)

    The names and shapes are checked against the model that the config describes. In a local folder, every file of the
    save is checked, such as the tokenizer and the optimizer's state. Files that `torch.save` wrote are read in full for
    their checksums. Safetensors have none, and are judged by their headers, sizes and ends.

    Args:
        path_or_repo_id: A folder, a file, a Hub repo or a URL prefix.
        hashes: Whether to compare the shards that are in the Hub's cache with the Hub's hashes.
        values: Whether to read every tensor, a piece at a time, for NaN and infinity. It downloads a remote checkpoint.
        step: The save to check in a folder of numbered files, such as `model_600.pt`; by default the newest.
        filename: The only index or file to check. The other arguments are `cached_file`'s.

    Returns:
        The verdict, with every problem. Offline, a shard that the cache lacks is one.

    Raises:
        HubError: The source cannot be found or reached, or access is denied, so nothing was checked.
    """
    findings = Findings()
    access = Access(revision, token, cache_dir, local_files_only)
    with open_source_of(path_or_repo_id, access, subfolder, filename) as source:
        folder, file = relative_name("subfolder", subfolder), filename or source.named_file
        is_local_folder = isinstance(source, Folder) and not file
        if step is not None and not is_local_folder:
            raise ValueError(f"step is {step!r}, but only a local folder has steps to choose from")
        try:
            if isinstance(source, Folder) and not file:
                offline = dataclasses.replace(access, local_files_only=True)  # for the config of an adapter's base
                headers = check_save(FolderCheck(source, folder, offline, findings, values=values), step, hashes=hashes)
            else:
                if not file:  # it may name the weights. If it cannot be had, the check of the model says so
                    with contextlib.suppress(CorruptFileError, MissingFileError, UnreachableError):
                        source.fetch(posixpath.join(folder, "config.json"))
                checkpoint = find_checkpoint(source, subfolder, filename, warn=False)
                headers, is_whole = check_checkpoint(checkpoint, findings, hashes=hashes, values=values)
                if not file:
                    check_models(checkpoint, headers if is_whole else {}, access, findings)
        except ZeroCheckpointError as error:
            headers = {}
            findings.cannot_check(f"{error}. It can be checked only in a local folder")
        except SeveralCheckpointsError as error:
            return CheckpointReport(source.label, (), notes=(printable(str(error)),), conclusive=False)
        except (MissingFileError, CorruptFileError) as error:
            return CheckpointReport(source.label, (printable(str(error)),))
    return CheckpointReport(
        printable(posixpath.join(source.label, folder, file)) if file else source.label,
        tuple(map(printable, findings.problems)),
        files=findings.files,
        hashed=findings.hashed,
        tensors=len(headers),
        nbytes=total_bytes(headers),
        notes=tuple(map(printable, findings.notes)),
        conclusive=findings.is_conclusive,
        loadable=findings.has_weights and Use.LOADING not in findings.ruled_out,
        resumable=findings.has_training_state and Use.RESUMING not in findings.ruled_out,
    )
