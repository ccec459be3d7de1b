"""Cached files that differ from what the server sent. People edit them in place, so they may be the only copy."""

import filecmp
import os
import shutil
import warnings
from pathlib import Path

from toolkit._base.json import parse_object
from toolkit.hub._formats import looks_whole
from toolkit.hub._transfer.retry import log


def is_edited_json(path: Path, name: str) -> bool:
    """Whether a file with the wrong hash is still valid JSON, which an edit leaves it and damage hardly ever does.

    Such a file stays in use, with a warning: transformers loads it too, so replacing it would change the user's runs.
    """
    if not name.endswith(".json"):
        return False
    try:
        parse_object(path.read_bytes(), path)
    except ValueError:
        return False
    warnings.warn(
        f"{path} was edited after it was downloaded, and is used as it is, as transformers would. "
        f"To get the original back, delete {path.resolve()}",
        stacklevel=1,
    )
    return True


def back_up(path: Path, name: str, folder: Path, replacement: Path | None = None) -> None:
    """Copy a file that is about to be replaced into `folder`, unless it is broken weights or equals its replacement."""
    if path.is_symlink() or not path.is_file() or looks_whole(path, name) is False:
        return
    if replacement is not None and filecmp.cmp(path, replacement, shallow=False):
        return
    folder.mkdir(exist_ok=True)
    copy = shutil.copy(path, folder / f"{os.urandom(4).hex()}-{Path(name).name}")
    log.warning("The cached %s is not what the server has, and is being replaced. A copy is kept as %s", name, copy)
