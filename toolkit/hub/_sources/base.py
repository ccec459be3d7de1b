"""What the rest of the module needs from a place that holds files, and the simplest such place."""

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from toolkit._base.text import abridge, printable
from toolkit._base.warnings import warn_at_caller
from toolkit.errors import CorruptFileError, MissingFileError
from toolkit.hub._paths import StrPath, start_of
from toolkit.hub._transfer.failures import OfflineError
from toolkit.hub._transfer.hashes import linked_hash


@dataclass(frozen=True)
class Access:
    """The arguments that every public function takes for reaching a source."""

    revision: str | None
    token: str | bool | None
    cache_dir: StrPath | None
    local_files_only: bool
    from_aistudio: bool = False
    force_download: bool = False
    repo_type: str = "model"
    user_agent: str | Mapping[str, object] | None = None
    tqdm_class: type | None = None

    @property
    def offline(self) -> str | None:
        return "local_files_only" if self.local_files_only else None

    def refuse(self, keywords: Sequence[str], reason: str) -> None:
        """Raise if one of these keywords was given, since the source could only ignore it."""
        for keyword in keywords:
            if getattr(self, keyword) not in (getattr(Access, keyword), "", {}):
                raise ValueError(f"{keyword}= cannot be used {reason}; leave it out")


class Source(abc.ABC):
    """A folder, repo or URL prefix, for the length of one call. Names are relative, with forward slashes."""

    label: str
    offline: str | None = None
    """The name of the setting that forbids requests, if one does."""
    is_saved_to = False
    """Whether programs save here, so that an earlier save may have left files behind."""
    named_file: str | None = None
    """The file that the caller named in place of its folder."""

    @abc.abstractmethod
    def find(self, names: Sequence[str]) -> str | None:
        """The first of `names` that is cached, or else the first that exists."""

    @abc.abstractmethod
    def cached(self, name: str) -> Path | None:
        """The file, if a copy that looks intact is on disk."""

    @abc.abstractmethod
    def fetch_all(self, names: Sequence[str]) -> list[Path]:
        """The files, downloaded where need be."""

    def fetch(self, name: str) -> Path:
        return self.fetch_all([name])[0]

    def fetch_again(self, name: str) -> Path:
        """The file, downloaded even if it is cached. A folder has nothing to download."""
        return self.fetch(name)

    def stored(self, name: str) -> Path | None:
        """The copy on disk, intact or not."""
        return self.cached(name)

    def read_start(self, name: str, count: int) -> tuple[bytes, int | None]:
        """The first `count` bytes of a file and its size, without the rest if the source allows."""
        path = self.fetch(name)
        return start_of(path, count), path.stat().st_size

    def announced_size(self, name: str) -> int | None:
        """The size that a server gave when the file was found."""
        return None

    def promised_hash(self, name: str) -> str | None:
        """The hash that the Hub gave for a stored file."""
        path = self.stored(name)
        return linked_hash(path) if path else None

    def pin(self, names: Sequence[str]) -> None:
        """Make sure that these files, cached or yet to be fetched, are of one version. A commit's always are."""
        return

    def listing(self, folder: str) -> list[str]:
        """The names of the files in a folder, where the source can tell."""
        return []

    def subfolders(self, folder: str) -> list[str]:
        """The names of the folders in a folder, where the source can tell."""
        return []

    def __enter__(self) -> Self:
        """Work on a source is done in a `with` block, so that the source can note how it went. It may have several."""
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        return None

    def label_of(self, name: str) -> str:
        return f"{printable(name)} of {self.label}"

    def require_network(self, names: Sequence[str]) -> None:
        """Refuse to ask the server about `names` while offline."""
        if not (names and self.offline):
            return
        damaged = next(filter(self.stored, names), None)
        if damaged:
            raise CorruptFileError(f"The cached {self.label_of(damaged)} is damaged. Unset {self.offline} to repair it")
        raise OfflineError(f"The cache lacks {abridge(names)} of {self.label}, and {self.offline} is set")

    def missing(self, names: Sequence[str]) -> MissingFileError:
        return MissingFileError(f"{self.label} has no {abridge(names)}")


class Folder(Source):
    is_saved_to = True

    def __init__(self, root: Path) -> None:
        self.label = printable(str(root))
        self.root = root

    def find(self, names: Sequence[str]) -> str | None:
        return next(filter(self.cached, names), None)

    def cached(self, name: str) -> Path | None:
        path = self.root / name
        return path if path.is_file() else None

    def fetch_all(self, names: Sequence[str]) -> list[Path]:
        absent = [name for name in names if not self.cached(name)]
        if absent:
            raise self.missing(absent)
        return [self.root / name for name in names]

    def listing(self, folder: str) -> list[str]:
        return sorted(path.name for path in (self.root / folder).glob("*") if path.is_file())

    def subfolders(self, folder: str) -> list[str]:
        return sorted(path.name for path in (self.root / folder).glob("*") if path.is_dir())


def warn_may_be_stale(reason: str) -> None:
    warn_at_caller(f"{reason}. Using the cached copy, which may be out of date")
