"""Sending one standard stream to a file: its descriptor, its C stream, and the Python objects that stand for it.

The text goes through a `Relay`, or straight to the file where no helper process can be started.

Ctrl-C can land between any two statements. So each change is recorded before it is made, and `restore` may be called
on a redirection that was only partly applied, or partly restored.
"""

import collections
import contextlib
import io
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from toolkit._backends import libc
from toolkit._backends.libc import StreamName
from toolkit.testing._streams import DESCRIPTORS, ProxyStream, find_aliases

# Streams that a block left in `sys.stdout`. Freeing one at once would crash a thread that is printing to it.
_displaced: collections.deque[object] = collections.deque(maxlen=32)


class Redirection:
    """A file for the stream, and all that is needed to put the stream back. Making one changes nothing yet."""

    def __init__(self, name: StreamName) -> None:
        self.name = name
        self.previous_stream = getattr(sys, name)
        self._descriptor = DESCRIPTORS[name]
        self.was_inheritable = os.get_inheritable(self._descriptor)
        self.c_buffering = libc.buffering(name)
        self._aliases = find_aliases(name)
        self.patched: dict[int, tuple[dict[str, object], object]] = {}  # an object's attributes, and its own `write`
        self._outlived_another = False
        self._bytes_read = 0
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (it stays open until `close`)
        self.previous_file = io.FileIO(os.dup(self._descriptor), "w")
        self._relay = None
        if sys.platform == "linux" and "python" in Path(sys.executable or "").name:  # not so in a frozen program
            from toolkit.testing._relay import Relay

            self._relay = Relay(self._file.fileno(), self.previous_file.fileno())

    def apply(self, proxy: ProxyStream) -> None:
        if self.c_buffering != libc.UNBUFFERED:  # so that C's output keeps its place among the rest
            libc.set_buffering(self.name, libc.UNBUFFERED)
        os.dup2((self._relay or self._file).fileno(), self._descriptor)
        setattr(sys, self.name, proxy)
        # Redirecting the descriptor misses a stream that has none, and reorders the text of a buffered one.
        for alias in self._aliases:
            self._patch_write(alias, proxy)
            self._patch_write(getattr(alias, "buffer", None), proxy.buffer)

    def flush(self) -> None:
        for stream in (getattr(sys, self.name), *self._aliases):
            with contextlib.suppress(AttributeError, OSError, ValueError):  # absent, broken or closed
                stream.flush()
        libc.flush(self.name)

    def restore(self) -> None:
        os.dup2(self.previous_file.fileno(), self._descriptor, self.was_inheritable)
        if self.c_buffering != libc.UNBUFFERED:
            libc.set_buffering(self.name, self.c_buffering)
        for attributes, own_write in self.patched.values():
            attributes.pop("write", None)
            if own_write is not None:
                attributes["write"] = own_write
        current = getattr(sys, self.name)
        if not isinstance(current, ProxyStream) and current is not self.previous_stream:
            if self._outlived_another:  # that block's own surroundings have put back an older stream than ours
                return
            _displaced.append(current)
        setattr(sys, self.name, self.previous_stream)

    def take_over(self, earlier: "Redirection") -> None:
        """Become the one to restore what `earlier` changed, since it ends while this one lies on top of it."""
        os.dup2(earlier.previous_file.fileno(), self.previous_file.fileno(), inheritable=False)
        self.previous_stream = earlier.previous_stream
        self.was_inheritable = earlier.was_inheritable
        self.c_buffering = earlier.c_buffering
        self.patched.update(earlier.patched)
        self._outlived_another = True

    def read_new(self) -> bytes:
        """What has reached the file since the last call."""
        if self._relay:
            self._relay.drain()
        size = os.fstat(self._file.fileno()).st_size
        chunks = []
        while self._bytes_read < size:
            if sys.platform == "win32":
                self._file.seek(self._bytes_read)
                chunk = self._file.read()
            else:  # every writer shares the file's position and moves it, so the read must not rely on that
                chunk = os.pread(self._file.fileno(), size - self._bytes_read, self._bytes_read)
            if not chunk:  # a child has truncated the file
                break
            chunks.append(chunk)
            self._bytes_read += len(chunk)
        return b"".join(chunks)

    def write_error(self) -> OSError | None:
        """Why the file takes no more, if so. C code, children and logging all carry on after a write has failed."""
        return self._relay.write_error() if self._relay else None

    def close(self) -> None:
        if self._relay and not self.previous_file.closed:
            self._relay.close(self._bytes_read, self.previous_file.fileno())
        self._file.close()
        self.previous_file.close()

    def _patch_write(self, stream: object, target: Any) -> None:
        attributes = getattr(stream, "__dict__", None)
        if isinstance(attributes, dict):
            self.patched.setdefault(id(attributes), (attributes, attributes.get("write")))
            attributes["write"] = target.write
