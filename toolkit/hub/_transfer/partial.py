"""Unfinished downloads, on a disk that other nodes share and whose locks may do nothing.

No two writers share a file. Each has one of its own, and publishes it by a rename once it is whole, so a broken lock
costs bandwidth and nothing else. To resume, a writer takes over the longest file that nobody is writing, also by a
rename, which only one taker can win. A file's name says who writes it:

    KEY.ID@PROCESS.part    that process, if it is still alive
    KEY.ID@nobody.part     nobody: its writer met an error, and let go of it
    KEY.ID.validator       the ETag or date of its bytes, sent as If-Range

On its own node, a dead writer is known at once. For other nodes, a live writer touches its file every second, and one
that stops for `_HEARTBEAT_TIMEOUT_SECONDS` is presumed dead. If it was only suspended, it finds its file gone before
it next writes, and starts again.
"""

import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from toolkit.errors import UnreachableError
from toolkit.hub._transfer.heartbeat import heartbeat, last_beat
from toolkit.hub._transfer.owners import is_running, this_process
from toolkit.hub._transfer.parallel import raise_if_interrupted, sleep

_BEAT_SECONDS = 1.0
_HEARTBEAT_TIMEOUT_SECONDS = 15.0
# A file that has not been modified for this long has no writer, even allowing for the difference between nodes' clocks.
_OLD_SECONDS = 3600.0
_NOBODY = "nobody"


class PartialFile:
    """The file of one writer."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def size(self) -> int:
        return _size(self.path)

    @property
    def validator(self) -> str:
        try:
            return _validator_path(self.path).read_text(encoding="utf-8")
        except FileNotFoundError:
            return ""

    def restart(self, validator: str = "") -> None:
        """Drop the bytes so far, and note what identifies those to come."""
        _remove(self.path)
        if validator:
            _validator_path(self.path).write_text(validator, encoding="utf-8")
        self.path.touch()

    def append(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Write each chunk, and yield it once it would survive a kill of this process."""
        checked_at = time.monotonic()
        # Not in append mode: should a writer that was presumed dead get one more chunk in, that chunk lands where
        # its successor writes the same bytes.
        with self.path.open("r+b") as file:
            file.seek(0, os.SEEK_END)
            for chunk in chunks:
                raise_if_interrupted()
                if time.monotonic() - checked_at > _BEAT_SECONDS:
                    os.utime(self.path)  # raises if the file has been taken over
                    checked_at = time.monotonic()
                file.write(chunk)
                file.flush()
                yield chunk

    def publish(self, destination: Path) -> None:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("r+b") as file:
            os.fsync(file.fileno())  # or a crash could leave the final name on an empty file
        self.path.replace(destination)

    def discard(self) -> None:
        _remove(self.path)

    def take_over(self, abandoned: Path) -> None:
        # Another writer may be quicker, and the bytes may have no validator.
        with contextlib.suppress(FileNotFoundError):
            abandoned.replace(self.path)
            os.utime(self.path)
            _validator_path(abandoned).replace(_validator_path(self.path))

    def release(self) -> None:
        """Leave what has arrived for the next writer, and nothing else."""
        with contextlib.suppress(OSError):  # an error here would hide the one that ended the download
            if self.size:
                self.path.replace(self.path.with_name(f"{_stem(self.path)}@{_NOBODY}{self.path.suffix}"))
            else:
                self.discard()


@dataclass(frozen=True)
class PartialFiles:
    """All the unfinished downloads of one file: those in `folder` whose names start with `key`."""

    folder: Path
    key: str
    suffix: str
    unowned_may_be_live: bool
    """Whether a name without an owner may be that of another library's running download."""

    def longest(self) -> int:
        """How far any download has come, in bytes."""
        return max(map(_size, self._paths()), default=0)

    @contextlib.contextmanager
    def claim(self, what: str) -> Iterator[PartialFile]:
        """A file for this writer alone, which starts with the most bytes that an earlier one has left."""
        self.folder.mkdir(parents=True, exist_ok=True)
        name = f"{self.key}.{os.urandom(4).hex()}@{this_process()}{self.suffix}"
        partial = PartialFile(self.folder / name)
        try:
            with heartbeat(partial.path, _BEAT_SECONDS):
                for path in sorted(self._paths(), key=_size, reverse=True):
                    if not self._is_abandoned(path, may_wait=True):
                        continue
                    if partial.size == 0 and os.access(path, os.W_OK):  # it may be another user's
                        partial.take_over(path)
                    else:
                        _remove(path)
                yield partial
        except FileNotFoundError:
            raise UnreachableError(f"Cannot get {what}: its partial file was removed or taken over") from None
        finally:
            partial.release()

    def sweep(self) -> None:
        """Remove the downloads that are known to be abandoned, for when the file itself is there."""
        with contextlib.suppress(OSError):  # the cache may be read-only
            for path in self._paths():
                if self._is_abandoned(path, may_wait=False):
                    _remove(path)

    def _paths(self) -> list[Path]:
        return list(self.folder.glob(f"{self.key}*{self.suffix}"))

    def _is_abandoned(self, path: Path, *, may_wait: bool) -> bool:
        """Whether it is certain that nobody is writing `path`. To know that of another node takes a wait."""
        owner = path.stem.partition("@")[2]
        if owner == _NOBODY or not (owner or self.unowned_may_be_live):
            return True
        running = is_running(owner)
        if running is not None:
            return not running
        beat = last_beat(path)
        if beat is None:
            return False
        if time.time() - beat / 1e9 > _OLD_SECONDS:
            return True
        has_heartbeat = bool(owner)
        return has_heartbeat and may_wait and _heartbeat_has_stopped(path, beat)


def _heartbeat_has_stopped(path: Path, beat: int) -> bool:
    deadline = time.monotonic() + _HEARTBEAT_TIMEOUT_SECONDS
    while last_beat(path) == beat:
        if time.monotonic() > deadline:
            return True
        sleep(_BEAT_SECONDS / 10)
    return False


def _stem(path: Path) -> str:
    """KEY.ID, which stays the same when a writer lets go of its file."""
    return path.stem.partition("@")[0]


def _validator_path(path: Path) -> Path:
    return path.with_name(f"{_stem(path)}.validator")


def _remove(path: Path) -> None:
    with contextlib.suppress(PermissionError):  # another user's file in a folder with the sticky bit
        path.unlink(missing_ok=True)
        _validator_path(path).unlink(missing_ok=True)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
