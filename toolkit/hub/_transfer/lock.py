"""A lock between processes that share a file system.

filelock does the locking. This adds what it lacks for a cluster: logged waits, lock files that a group can share, and
marker files wherever `flock` fails, where filelock falls back only on ENOSYS. Its `SoftFileLease` would replace
`_Marker`, but in 3.x compares a marker's age with the local clock, and in 4.7 lets no plain marker expire.
"""

from __future__ import annotations

import contextlib
import errno
import math
import numbers
import os
import stat
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from toolkit._base.text import printable
from toolkit.errors import HubError
from toolkit.hub._paths import StrPath, draft_of
from toolkit.hub._transfer.heartbeat import heartbeat, last_beat
from toolkit.hub._transfer.parallel import sleep
from toolkit.hub._transfer.retry import log

if TYPE_CHECKING:
    from filelock import BaseFileLock

_POLL_SECONDS = 0.05
_FIRST_NOTICE_SECONDS = 2.0
_NOTICE_SECONDS = 60.0
# Twice the minute for which an NFS client may serve a stale modification time.
_ABANDONED_SECONDS = 120.0
_BEATS_BEFORE_ABANDONED = 24

# The process, thread and path of each lock that is held, so that its holder may take it again.
_held: set[tuple[int, int, Path]] = set()


class LockTimeoutError(HubError, TimeoutError):
    """The lock was not free in time."""


def file_lock(path: StrPath, *, timeout: float | None = None) -> contextlib.AbstractContextManager[None]:
    """Hold a lock file, waiting for other processes and threads.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder, file_lock(f"{folder}/dataset.lock", timeout=60):
    ...     print("one process at a time")
    one process at a time

    A wait is logged. The lock is released when its holder dies, and a thread that holds it may take it again.

    Args:
        path: The lock itself, not the file that it guards.
        timeout: The most seconds to wait. By default there is no limit.

    Returns:
        A context manager that holds the lock for its block.

    Raises:
        TimeoutError: The lock was not free in time.
        ValueError: `path` holds data.
    """
    if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout >= 0):
        raise ValueError(f"timeout is {timeout!r}; expected seconds from 0 up, or None to wait for ever")
    lock_file = Path(path).expanduser().resolve()
    if _holds_data(lock_file):  # filelock empties the file that it locks
        raise ValueError(f"{path} holds data; expected a path for the lock alone, such as '{path}.lock'")
    return hold(lock_file, "another process", math.inf if timeout is None else timeout)


@contextlib.contextmanager
def download_lock(path: Path, what: str) -> Iterator[None]:
    """A lock that only spares a second download of `what`, and so is skipped if it cannot be opened."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(PermissionError):  # another user made it for themselves alone
            stack.enter_context(hold(path, f"another process to download {what}"))
        yield


@contextlib.contextmanager
def hold(path: Path, holder: str, timeout: float = math.inf) -> Iterator[None]:
    """`file_lock`, where `holder` describes in messages who has the lock."""
    import filelock

    claim = (os.getpid(), threading.get_ident(), path)
    if claim in _held:
        yield
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        if _has_flock(path.parent):
            lock: BaseFileLock = filelock.FileLock(path, mode=_shareable_mode(path))
            _acquire(lock, None, holder, timeout)
        else:
            marker = _Marker(path)
            lock = filelock.SoftFileLock(marker.path)
            _acquire(lock, marker, holder, timeout)
            stack.enter_context(heartbeat(marker.path, _ABANDONED_SECONDS / _BEATS_BEFORE_ABANDONED))
        stack.callback(lock.release)
        stack.callback(_held.discard, claim)
        _held.add(claim)
        yield


def _holds_data(path: Path) -> bool:
    try:
        return path.is_dir() or path.stat().st_size > 0
    except FileNotFoundError:
        return False


def _shareable_mode(path: Path) -> int:
    """The permissions for a lock file: what the umask gives, and access for all who may write in its folder.

    To lock a file, one must be allowed to write it, and filelock's own 0644 would shut out every other user.
    """
    # Reading the umask means setting it, for all threads. A new file shows it, and the folder's default ACL too.
    try:
        with draft_of(path) as probe:
            probe.touch()
            mode = stat.S_IMODE(probe.stat().st_mode)
    except PermissionError:  # nothing can be made here, but a lock that is there already may be open to us
        return stat.S_IMODE(path.stat().st_mode) if path.exists() else 0o600
    folder_mode = path.parent.stat().st_mode
    if folder_mode & stat.S_IWGRP:
        mode |= stat.S_IRGRP | stat.S_IWGRP
    if folder_mode & stat.S_IWOTH:
        mode |= stat.S_IROTH | stat.S_IWOTH
    return mode


def _acquire(lock: BaseFileLock, marker: _Marker | None, holder: str, timeout: float) -> None:
    import filelock

    awaited = printable(f"{holder} (lock file {lock.lock_file})")
    start = time.monotonic()
    next_notice = _FIRST_NOTICE_SECONDS
    while True:
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(timeout=0)
            return
        waited = time.monotonic() - start
        if waited >= timeout:
            raise LockTimeoutError(f"Gave up after {timeout:g} s of waiting for {awaited}")
        if waited >= next_notice:
            log.warning("Waiting for %s, %.0f s so far", awaited, waited)
            next_notice += _NOTICE_SECONDS
        if marker is not None:
            marker.remove_if_abandoned()
        sleep(_POLL_SECONDS)


def _has_flock(folder: Path) -> bool:
    """Asked here because filelock, depending on its release, takes ENOLCK for a busy lock and waits for ever."""
    import tempfile

    try:
        import fcntl

        with tempfile.TemporaryFile(dir=folder) as probe:
            fcntl.flock(probe.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except ImportError:
        pass  # Windows has locks of its own
    except OSError as error:
        return error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
    return True


class _Marker:
    """The file whose existence is the lock where there is no `flock`.

    No kernel removes it for a killed holder, so the holder keeps touching it, and waiters remove a stale one.
    """

    def __init__(self, lock_file: Path) -> None:
        self.path = Path(f"{lock_file}.soft")
        self._beat = last_beat(self.path)
        self._unchanged_since = time.monotonic()

    def remove_if_abandoned(self) -> None:
        import filelock

        beat = last_beat(self.path)
        if beat != self._beat:
            self._beat = beat
            self._unchanged_since = time.monotonic()
        elif time.monotonic() - self._unchanged_since > _ABANDONED_SECONDS:
            # One waiter at a time, or a slow one would remove the marker that a quick one has just made.
            with contextlib.suppress(filelock.Timeout), filelock.SoftFileLock(f"{self.path}.break", timeout=0):
                if last_beat(self.path) == self._beat:
                    self.path.unlink(missing_ok=True)
