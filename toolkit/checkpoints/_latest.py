"""Finding the newest save of a run that can be resumed."""

import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from toolkit import hub
from toolkit._base.text import printable
from toolkit._names import saves
from toolkit.errors import CorruptFileError, TrainingWarning

_FILE_SUFFIXES = (".ckpt", ".pt", ".pth", ".pth.tar", ".pt.tar")
_NUMBERED_FOLDER = re.compile(r"(?i)(checkpoint|ckpt|(global_)?step|iter|epoch)[-_=]?\d+(\.\d+)?|.*\.ckpt")
# Where Accelerate, Lightning and plain loops keep their saves, below the folder that they are given.
_FOLDER_OF_SAVES = re.compile(r"(?i)(.*[-_])?(checkpoints?|ckpts?|saves|snapshots)|lightning_logs|version_\d+")
_STEP = re.compile(r"(?i)(?:step|iter)[-_=]?(\d+)")
_EPOCH = re.compile(r"(?i)(?:epoch|(?<![a-z\d])ep?)[-_=]?(\d+)")
_COUNTED = re.compile(r"(?P<stem>|.*?[-_a-zA-Z])(?P<count>\d+)(\.[a-z.]+)?")  # as in `checkpoint-500` and `7.pth`
_NAME_OF_A_SAVE = re.compile(r"(?i)ckpt|checkpoint|model|last|best|state")
_TORCH_SAVE = re.compile(
    rb"(?s)PK\x03\x04.{26}[^/]*/data\.pkl|\x80.{1,10}\x8a\x0al\xfc\x9c"
)  # its zip and its older format
# Unfinished files, and the parts of a trainer's final model.
_NEVER_A_SAVE = re.compile(r".*\.(te?mp|part(ial)?)|(training_args|(diffusion_)?pytorch_model|adapter_model).*\.bin")
_WEIGHTS_ALONE = "it has no optimizer state"
_MOST_SHOWN = 5

PassedOver = list[tuple[Path, str]]
"""Saves that cannot be resumed, each with the reason."""


@dataclass(frozen=True)
class _Save:
    path: Path
    flat_step: int | None = None
    """Its step, if it is several numbered files, of which `path` is the model's."""

    @property
    def number(self) -> tuple[str, tuple[int, ...]] | None:
        """Its place in the run, and in what unit; None for a name such as `last.ckpt`."""
        if self.flat_step is not None:
            return "step", (self.flat_step,)
        found = {"epoch": _EPOCH.search(self.path.name), "step": _STEP.search(self.path.name)}
        counts = {unit: int(match[1]) for unit, match in found.items() if match}
        if counts:  # the epoch comes first, since the steps may start again in each
            return " and ".join(counts), tuple(counts.values())
        counted = _COUNTED.fullmatch(self.path.name)
        is_a_version = counted and counted["stem"].endswith("-v")  # Lightning's `last-v1.ckpt`
        return (counted["stem"], (int(counted["count"]),)) if counted and not is_a_version else None

    @property
    def age(self) -> tuple[int, int]:
        repeat = saves.MANAGED_SAVE.fullmatch(self.path.name)
        return int(repeat["repeat"] or 0) if repeat else 0, self.path.stat().st_mtime_ns

    def obstacle(self) -> str | None:
        """Why it cannot be resumed."""
        if self.flat_step is None:
            report = hub.verify_checkpoint(self.path)
        else:
            report = hub.verify_checkpoint(self.path.parent, step=self.flat_step)
        if report.resumable:
            return None
        return _WEIGHTS_ALONE if report.ok else "; ".join(report.problems or report.notes)


def latest_checkpoint(run_folder: str | os.PathLike[str]) -> str | None:
    """The newest save that a run can be resumed from. A warning names each newer one that was passed over, and why.

    >>> resume_from = latest_checkpoint("outputs/run-7")  # for trainer.train(resume_from_checkpoint=...)

    Saves are checked with `hub.verify_checkpoint`, newest first. Nothing is changed.

    Args:
        run_folder: Where Trainer, Accelerate, Lightning, `CheckpointManager` or a loop of your own saves.

    Returns:
        The path of a folder or a file; for a save in several numbered files, the model's. None if there is no save.

    Raises:
        CorruptFileError: There are saves, and none can be resumed.
    """
    run = Path(run_folder).expanduser()
    passed_over: PassedOver = []
    for save in _newest_first(list(_saves_in(run))) if run.exists() else ():
        obstacle = save.obstacle()
        if obstacle is None:
            warn_of(passed_over)
            return str(save.path)
        if obstacle != _WEIGHTS_ALONE or save.number or _NAME_OF_A_SAVE.search(save.path.name):
            passed_over.append((save.path, obstacle))  # and a sound `class_weights.pt` is no save at all
    refuse_to_start_again(run, passed_over)
    for folder in sorted(run.glob("[!.]*/")):  # it may be another run's, so it is for the user to choose
        if os.access(folder, os.R_OK | os.X_OK) and any(save.number for save in _saves_in(folder)):
            message = f"{run} has no save, but {folder} has. To resume from those, pass that folder"
            warnings.warn(printable(message), TrainingWarning, stacklevel=2)
    return None


def warn_of(passed_over: PassedOver) -> None:
    for path, obstacle in passed_over:
        warnings.warn(printable(f"passed over {path}: {obstacle}"), TrainingWarning, stacklevel=3)


def refuse_to_start_again(run: Path, passed_over: PassedOver) -> None:
    if passed_over:
        reasons = [printable(f"{os.path.relpath(path, run)}: {why}") for path, why in passed_over[:_MOST_SHOWN]]
        raise CorruptFileError(
            f"No save in {printable(str(run))} can be resumed, of {len(passed_over):,}. To start from zero, move them "
            "away or use another folder:\n    " + "\n    ".join(reasons)
        )


def _saves_in(folder: Path) -> Iterator[_Save]:
    paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    files = [path.name for path in paths if path.is_file()]
    steps = saves.files_by_step(files)
    found = [
        _Save(folder / (saves.model_file(names.values()) or min(names.values())), step) for step, names in steps.items()
    ]
    numbered = {name for names in steps.values() for name in names.values()}
    for path in paths:
        if path.is_dir() and _NUMBERED_FOLDER.fullmatch(path.name):
            found.append(_Save(path))
        elif path.is_dir() and _FOLDER_OF_SAVES.fullmatch(path.name):
            found += _saves_in(path)
    # The folder may be a save itself, as `Accelerator.save_state` and DeepSpeed write one.
    is_a_save = any(saves.is_optimizer_file(name.replace(".", "_")) for name in files if name.endswith((".bin", ".pt")))
    if saves.is_managed(folder) or "latest" in files or (is_a_save and not steps):
        yield from found or [_Save(folder)]
        return
    yield from found
    yield from (_Save(folder / name) for name in files if name not in numbered and _could_be_a_save(folder / name))


def _could_be_a_save(file: Path) -> bool:
    """By its name, which a broken save has too, or else by its first bytes."""
    if file.name.lower().endswith(_FILE_SUFFIXES) or _NUMBERED_FOLDER.fullmatch(file.name.removesuffix(".bin")):
        return True
    if _NEVER_A_SAVE.fullmatch(file.name) or not os.access(file, os.R_OK):
        return False
    with file.open("rb") as stream:
        return bool(_TORCH_SAVE.match(stream.read(512)))


def _newest_first(found: list[_Save]) -> list[_Save]:
    """Numbers decide where they can, since copying a folder changes its dates. Dates decide between units."""
    by_unit: dict[str | None, list[_Save]] = {}
    for save in sorted(found, key=lambda save: (save.number or ("", ()), save.age)):
        by_unit.setdefault(save.number[0] if save.number else None, []).append(save)
    ordered = []
    while any(by_unit.values()):
        ordered.append(max(filter(None, by_unit.values()), key=lambda rest: rest[-1].age[1]).pop())
    return ordered
