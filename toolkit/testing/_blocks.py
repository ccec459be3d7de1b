"""The blocks that are open on each standard stream: who sees which text, and who replays it.

The streams belong to the process, so the open blocks of all threads and tasks form one stack for each stream, and the
descriptor leads to the file of the newest. Nothing tells which thread wrote a byte. Hence these rules:

- Every block sees all that is written while it is open. The one exception is a block with `replay=False`, which hides
  its text from the blocks that its code is nested in.
- Each piece of text has one owner, at first the block whose file it reached, and only its owner replays it.
- A block that ends beneath a newer one leaves the restoring of the stream, and its replay, to that one.
"""

import contextvars
import functools
import itertools
import os
import threading
from typing import NamedTuple, TextIO

from toolkit._backends.libc import StreamName
from toolkit.testing._redirect import Redirection
from toolkit.testing._streams import ProxyStream

_open_blocks: dict[StreamName, list["Block"]] = {"stdout": [], "stderr": []}
_proxies: dict[StreamName, list[ProxyStream]] = {"stdout": [], "stderr": []}
_filled_descriptors: list[int] = []
_serial_numbers = itertools.count()
# The numbers of the blocks that this thread or task has entered. A task inherits those of the code that started it.
_entered: contextvars.ContextVar[frozenset[int]] = contextvars.ContextVar("entered", default=frozenset())
_lock = threading.RLock()


class Replay(NamedTuple):
    stream: TextIO | None
    data: bytes


class Block:
    """One `with` block's capture of one stream. Hold `transition_lock()` to make, open or close it."""

    def __init__(self, name: StreamName) -> None:
        _fill_closed_descriptors()
        self.name = name
        self.text: str | None = None
        self.write_error: OSError | None = None
        self.replays: list[Replay] = []  # due once this block has closed
        self.number = next(_serial_numbers)
        self.process = os.getpid()
        self._stack = _open_blocks[name]
        self._enclosing = _entered.get() & {block.number for stack in _open_blocks.values() for block in stack}
        self.seen: dict[int, bytes] = {}  # pieces of text, by serial number
        self.owned: dict[int, bytes] = {}
        self.redirection = Redirection(name)

    def open(self) -> None:
        self.redirection.flush()
        self._collect_new_text()
        proxy = self._proxy()
        _entered.set(self._enclosing | {self.number})
        self._stack.append(self)
        self.redirection.apply(proxy)

    def close(self, replay: bool) -> None:
        """End the capture. After an interruption, a second call finishes the work."""
        if self in self._stack:
            position = self._stack.index(self)
            older = self._stack[position - 1] if position > 0 else None
            newer = self._stack[position + 1] if self is not self._stack[-1] else None
            self.redirection.flush()
            if newer is None:
                self.redirection.restore()
            else:
                newer.redirection.take_over(self.redirection)
            try:
                self._collect_new_text()
                self._finish_text(replay, older, newer)
            finally:
                self._stack.remove(self)
        self.redirection.close()
        self.seen, self.owned = {}, {}
        release_filled_descriptors()

    def _proxy(self) -> ProxyStream:
        replaced = self.redirection.previous_stream
        proxies = _proxies[self.name]
        if self._replaces_proxy():
            return proxies[proxies.index(replaced)]
        for proxy in proxies:
            if proxy.can_replace(replaced):
                break
        else:
            proxy = ProxyStream(self.name, self._stack)
            proxies.append(proxy)
        proxy.replace(replaced)
        return proxy

    def _replaces_proxy(self) -> bool:
        return id(self.redirection.previous_stream) in map(id, _proxies[self.name])

    def _collect_new_text(self) -> None:
        for position, owner in enumerate(self._stack):
            piece = owner.redirection.read_new()
            if piece:
                number = next(_serial_numbers)
                owner.owned[number] = piece
                for block in self._stack[: position + 1]:
                    block.seen[number] = piece

    def _finish_text(self, replay: bool, older: "Block | None", newer: "Block | None") -> None:
        self.text = b"".join(self.seen.values()).decode("utf-8", "replace")
        if self.process != os.getpid():  # a forked child shares the file, and its parent replays that
            self.replays.clear()
            return
        self.write_error = self.redirection.write_error()
        if replay and older is not None and older.process == self.process and self._replaces_proxy():
            older.owned.update(self.owned)  # it has seen the text already, so writing it there would double it
        else:
            self._hide_from_enclosing_blocks()
            if replay and self.owned:
                self.replays.append(Replay(self.redirection.previous_stream, b"".join(self.owned.values())))
        if newer is not None:
            newer.replays = self.replays + newer.replays
            self.replays = []

    def _hide_from_enclosing_blocks(self) -> None:
        for block in self._stack:
            if block.number in self._enclosing:
                for number in self.owned:
                    block.seen.pop(number, None)


@functools.cache
def transition_lock() -> threading.RLock:
    """The lock for opening and closing blocks. A fork waits for it, so that no child starts with half of a change."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
    return _lock


def release_filled_descriptors() -> None:
    while _filled_descriptors and not any(_open_blocks.values()):
        os.close(_filled_descriptors.pop())


def _fill_closed_descriptors() -> None:
    """Fill any of descriptors 0 to 2 that a daemon has closed, or our own files would land on them."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        _filled_descriptors.append(descriptor)
    os.close(descriptor)
