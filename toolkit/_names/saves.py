"""The names of the saves in a run's folder: those of `CheckpointManager`, and numbered files side by side."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from toolkit._base.json import parse_object
from toolkit.errors import CorruptFileError

MANIFEST = "checkpoint.json"
FORMAT = "training-toolkit"
VERSION = 1
MANAGED_SAVE = re.compile(r"step-(?P<step>\d{8,})(\.(?P<repeat>\d+))?")

# As in `model_000600.pt` or `optim_600_rank0.pt`. The step is the first number after a separator.
_NUMBERED_FILE = re.compile(
    r"(?i)(?P<before>[^.]*?([-_=]|step|iter|epoch))(?<!rank[-_])(?P<step>\d+)(?P<after>([-_]\w+)?\.(pt|pth|bin|ckpt|safetensors|json))"
)
# Beside these, the number in `optimizer_1.bin` is no step.
_OF_A_TRAINER = {"optimizer.bin", "random_states_0.pkl", "trainer_state.json", "training_args.bin"}
_OPTIMIZER_FILE = re.compile(r"(?i)(.*[-_])?opt(im(izer)?)?[-_]")


@dataclass(frozen=True)
class Manifest:
    """What `checkpoint.json` says of a save. docs/checkpoints.md describes the fields."""

    step: int
    id: str
    parent: str | None
    world_size: int
    objects: list[str]
    files: dict[str, int]
    format: str = FORMAT
    version: int = VERSION

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Raises `CorruptFileError` if it is damaged, and `NotImplementedError` if a later release wrote it."""
        try:
            values = parse_object((folder / MANIFEST).read_bytes(), MANIFEST)
            if values["version"] > VERSION:
                raise NotImplementedError(
                    f"{folder} has version {values['version']} of the layout, and this release reads up to version "
                    f"{VERSION}. Upgrade training-toolkit"
                )
            values["files"] = dict(values["files"])
            return cls(**values)
        except FileNotFoundError:
            raise CorruptFileError(f"{MANIFEST} is missing") from None
        except (KeyError, TypeError, ValueError) as error:
            raise CorruptFileError(f"{MANIFEST} is damaged: {error}") from None

    def damaged_files(self, folder: Path) -> dict[str, str]:
        """What is wrong with each file that is missing or has another size than when it was saved."""
        damaged = {}
        for name, size in self.files.items():
            if not (folder / name).is_file():
                damaged[name] = f"{name} is missing"
            elif (found := (folder / name).stat().st_size) != size:
                damaged[name] = f"{name} has {found:,} bytes, and was saved with {size:,}"
        return damaged


def is_managed(folder: Path) -> bool:
    """Whether `CheckpointManager` wrote this folder, which may since have been renamed or damaged."""
    manifest = folder / MANIFEST
    return (folder / "state/rank-0.pt").exists() or (manifest.is_file() and FORMAT.encode() in manifest.read_bytes())


def files_by_step(names: Collection[str]) -> dict[int, dict[str, str]]:
    """For each step of a flat run folder, in order, its files by their template, such as `optim_{}_rank0.pt`.

    It is empty unless the optimizer has files of its own. Without those, each file is a whole save.
    """
    if not _OF_A_TRAINER.isdisjoint(names):
        return {}
    steps: dict[int, dict[str, str]] = defaultdict(dict)
    for match in filter(None, map(_NUMBERED_FILE.fullmatch, names)):
        steps[int(match["step"])][f"{match['before']}{{}}{match['after']}"] = match[0]
    templates = {template for files in steps.values() for template in files}
    return dict(sorted(steps.items())) if any(map(is_optimizer_file, templates)) else {}


def is_optimizer_file(name: str) -> bool:
    return bool(_OPTIMIZER_FILE.match(name))


def model_file(names: Iterable[str]) -> str | None:
    """The file that holds the model, among those of one step."""
    others = [name for name in sorted(names) if not is_optimizer_file(name) and not name.lower().endswith(".json")]
    return next((name for name in others if name.lower().startswith("model")), others[0] if others else None)
