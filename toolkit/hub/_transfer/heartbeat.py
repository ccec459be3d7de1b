"""Showing other nodes that a file's owner is alive, by touching the file. A node cannot see another's processes."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def heartbeat(path: Path, interval: float) -> Iterator[None]:
    """Touch `path` every `interval` seconds until the block ends."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(interval):
            with contextlib.suppress(OSError):  # the owner may have just renamed the file
                os.utime(path)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def last_beat(path: Path) -> int | None:
    """The file's modification time in nanoseconds, or None if it is gone.

    Watchers compare it with an earlier one and never with their own clocks, since those of a cluster's nodes differ.
    """
    try:
        # NFS may answer a plain stat from a cache that is a minute old, but asks the server whenever a file is opened.
        with path.open("rb") as file:
            return os.fstat(file.fileno()).st_mtime_ns
    except FileNotFoundError:
        return None
    except PermissionError:  # another user's file
        return path.stat().st_mtime_ns
