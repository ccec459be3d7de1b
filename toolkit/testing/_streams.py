"""The Python objects behind a standard stream: our proxy for `sys.stdout`, and those that other code holds.

`print` uses `sys.stdout` without owning a reference to it, so freeing a proxy while another thread prints crashes
the interpreter. Proxies therefore live for ever, and are reused so that their number stays small.
"""

import contextlib
import io
import logging
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable, Sized
from typing import Any, TextIO

from toolkit._backends.libc import StreamName
from toolkit._backends.progress_bars import streams_of_open_bars

DESCRIPTORS = {"stdout": 1, "stderr": 2}

_UNDECODED = re.compile("([\udc80-\udcff]+)")  # the bytes that "surrogateescape" could not read as UTF-8


class _Buffer(io.FileIO):
    """A descriptor that takes all of the bytes or raises, where `FileIO` may take some and only return their count."""

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        written = 0
        while written < len(view):
            written += os.write(self.fileno(), view[written:])
        return written

    def seekable(self) -> bool:
        """`FileIO` would remember the answer for whatever the descriptor led to at first."""
        return False

    def close(self) -> None:
        """Stay open for later blocks. A text wrapper that the user puts around this closes it on being freed."""


class ProxyStream(io.TextIOWrapper):
    """`sys.stdout` or `sys.stderr` inside a block: it writes straight to the descriptor, in step with C and children.

    Code may keep it, as a logging handler made in the block does. Between blocks it writes to the stream it replaced.
    """

    mode = "w"

    def __init__(self, name: StreamName, open_blocks: Sized) -> None:
        buffer = _Buffer(DESCRIPTORS[name], "w", closefd=False)
        buffer.name = f"<{name}>"
        super().__init__(buffer, "utf-8", "backslashreplace", newline="", write_through=True)
        self._name = name
        self._descriptor = DESCRIPTORS[name]
        self._open_blocks = open_blocks
        self._replaced: Callable[[], object] = lambda: None
        self._forwarding_threads: set[int] = set()

    def can_replace(self, stream: object) -> bool:
        """Whether that would leave those who kept this proxy with the destination that they have."""
        replaced = self._replaced()
        return replaced is stream or not _is_open(replaced)

    def replace(self, stream: object) -> None:
        try:
            self._replaced = weakref.ref(stream)
        except TypeError:  # None, or an object with __slots__
            self._replaced = lambda: stream

    def write(self, text: str) -> int:
        if not self._open_blocks:
            return self._forward(text)
        # Every print comes through here twice, so the usual case, a complete write, spares the call to the buffer.
        data = str.encode(text, "utf-8", "backslashreplace")
        written = os.write(self._descriptor, data)
        if written < len(data):
            self.buffer.write(data[written:])
        return len(text)

    def close(self) -> None:
        """Stay open for later blocks."""

    def detach(self) -> Any:
        """Share the buffer, so as to stay usable in later blocks."""
        return self.buffer

    def _forward(self, text: str) -> int:
        thread = threading.get_ident()
        if thread in self._forwarding_threads:  # the destination leads back here, so only the descriptor is left
            return super().write(text)
        try:
            self._forwarding_threads.add(thread)
            write_through(self._replaced(), self._name, text)
        finally:
            self._forwarding_threads.discard(thread)
        return len(text)


def write_through(stream: Any, name: StreamName, text: str) -> None:
    """Write to `stream`, or to its successor if it has been closed, escaping what its encoding lacks.

    Bytes that were not UTF-8 go out unchanged if the stream takes bytes.
    """
    if not _is_open(stream):
        stream = getattr(sys, name)
    if not _is_open(stream):
        return
    is_original = stream is sys.__stdout__ or stream is sys.__stderr__
    if is_original and type(stream) is io.TextIOWrapper and "write" not in vars(stream) and sys.platform != "win32":
        # Python's own stream can lose text: when two threads write at once, and under `python -u` when a signal or
        # a full disk cuts a write short.
        stream.flush()
        _Buffer(stream.fileno(), "w", closefd=False).write(_encode(text, stream.encoding))
        return
    if not text.isascii() and _UNDECODED.search(text):
        if isinstance(stream, io.TextIOWrapper):
            stream.flush()
            stream.buffer.write(_encode(text, stream.encoding))
            stream.flush()
            return
        text = _UNDECODED.sub("\ufffd", text)
    try:
        stream.write(text)
    except UnicodeEncodeError:
        stream.write(text.encode(stream.encoding, "backslashreplace").decode(stream.encoding))
    with contextlib.suppress(AttributeError):  # print() asks no more of a stream than write()
        stream.flush()


def _encode(text: str, encoding: str) -> bytes:
    if text.isascii():
        return text.encode(encoding)
    parts = _UNDECODED.split(text)  # every second one is undecoded
    return b"".join(
        part.encode("ascii", "surrogateescape") if index % 2 else part.encode(encoding, "backslashreplace")
        for index, part in enumerate(parts)
    )


def find_aliases(name: StreamName) -> list[TextIO]:
    """The objects through which code from before the block writes to this stream."""
    current = getattr(sys, name)
    streams = [current, sys.__stdout__ if name == "stdout" else sys.__stderr__]
    loggers: list[Any] = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    # There are hundreds of loggers once torch is imported, and only a few handlers.
    for handler in [each for logger in loggers if type(logger) is not logging.PlaceHolder for each in logger.handlers]:
        is_console = isinstance(handler, logging.StreamHandler) and not isinstance(handler, logging.FileHandler)
        if is_console and _leads_to(handler.stream, DESCRIPTORS[name]):
            streams.append(handler.stream)
    # A progress bar keeps the stream's bound write method, in a wrapper that compares equal to the stream.
    streams += [stream for stream in streams_of_open_bars() if stream == current]
    # An object that serves as both streams is left out, since its writes could belong to either.
    other = sys.stderr if name == "stdout" else sys.stdout
    return [stream for stream in streams if stream is not other and not isinstance(stream, ProxyStream | None)]


def _is_open(stream: object) -> bool:
    try:
        return stream is not None and not getattr(stream, "closed", False)
    except ValueError:  # its buffer has been detached
        return False


def _leads_to(stream: Any, descriptor: int) -> bool:
    try:
        own = stream.fileno()
        if own in (1, 2):
            return bool(own == descriptor)
        # pytest's streams have descriptors of their own, on the files that it has put behind 1 and 2.
        return os.path.sameopenfile(own, descriptor) and not os.path.sameopenfile(1, 2)
    except (AttributeError, OSError, TypeError, ValueError):
        return False
