"""The saves in a manager's folder, and the order of steps that makes a kill at any moment harmless.

A save is written into a hidden draft, synced, and renamed. A rename is atomic, so a save's name never stands for
less than a whole save. An old save is renamed to a hidden name before it is deleted, for the same reason. One job at a
time holds the folder's lock while it saves, so any hidden folder that it finds there was left by a kill.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from toolkit._names.saves import MANAGED_SAVE, MANIFEST, Manifest
from toolkit.errors import CorruptFileError

LOCK = ".lock"
_BUFFER_BYTES = 2**18  # gathers small tensors into one write
_LEFTOVER = re.compile(r"\.(saving|deleting)-[0-9a-f]{16}")


def new_id() -> str:
    return os.urandom(8).hex()  # `random` is the user's, and its state is about to be saved


def newest_first(folder: Path) -> list[Path]:
    matches = filter(None, (MANAGED_SAVE.fullmatch(path.name) for path in folder.glob("step-*")))
    ordered = sorted(matches, key=lambda match: (int(match["step"]), int(match["repeat"] or 0)), reverse=True)
    return [folder / match[0] for match in ordered]


def start_draft(folder: Path) -> Path:
    """Call it with the lock held."""
    for path in list(folder.iterdir()):
        if _LEFTOVER.fullmatch(path.name):
            delete(path)
    draft = folder / f".saving-{new_id()}"
    (draft / "state").mkdir(parents=True)
    return draft


def publish(draft: Path, manifest: Manifest) -> Path:
    """Give a draft its name. A second save of a step goes beside the first."""
    damaged = manifest.damaged_files(draft)
    if damaged:
        raise OSError(f"{next(iter(damaged.values()))} in {draft}. Every rank must see the same folder")
    write_synced(draft / MANIFEST, [json.dumps(dataclasses.asdict(manifest), indent=2).encode()])
    _sync_folder(draft / "state")
    _sync_folder(draft)
    name = f"step-{manifest.step:08}"
    repeats = [int(path.suffix[1:] or 0) for path in newest_first(draft.parent) if path.stem == name]
    final = draft.rename(draft.with_name(f"{name}.{max(repeats) + 1}" if repeats else name))
    _sync_folder(final.parent)
    return final


def delete_old(folder: Path, newest: Manifest, keep: int) -> None:
    """Keep the last `keep` steps of the saves that led to `newest`. Another job's saves are not among those."""
    by_id: dict[str | None, tuple[Path, Manifest]] = {}
    for path in newest_first(folder):
        with contextlib.suppress(CorruptFileError, NotImplementedError, NotADirectoryError):
            manifest = Manifest.read(path)
            by_id[manifest.id] = path, manifest
    line, parent = [], newest.parent
    while parent in by_id:
        line.append(by_id.pop(parent))
        parent = line[-1][1].parent
    steps = dict.fromkeys([newest.step, *(manifest.step for _, manifest in line)])
    kept = set(itertools.islice(steps, keep))
    for path, manifest in reversed(line):  # the oldest first, so that a kill leaves the line unbroken
        if manifest.step not in kept:
            delete(path)


def delete(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(path.rename(path.with_name(f".deleting-{new_id()}")), ignore_errors=True)


def write_synced(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    with path.open("wb", buffering=_BUFFER_BYTES) as file:
        for piece in pieces:
            file.write(piece)
        file.flush()
        os.fsync(file.fileno())


def _sync_folder(path: Path) -> None:
    if os.name != "nt":  # Windows cannot open a folder
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
