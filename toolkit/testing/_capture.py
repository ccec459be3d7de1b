"""The context managers that capture output."""

import functools
import tempfile
import weakref
from collections.abc import Callable
from typing import Self

from toolkit._backends.libc import StreamName
from toolkit._base.text import encodable
from toolkit.testing._blocks import Block, release_filled_descriptors, transition_lock
from toolkit.testing._resets import apply_print_resets
from toolkit.testing._streams import write_through

# For each capture in use, by its id: what ends it if `__exit__` is skipped, or None if no `with` statement entered it.
_guards: dict[int, "weakref.finalize[..., functools.partial[None]] | None"] = {}


class _UnskippableExit:
    """Makes an `__exit__` method safe from a Ctrl-C that is raised on the way into it, before its first line.

    That is where Python raises one that came during a block's last operation, such as `a @ b`, and the streams would
    stay captured. A `with` statement looks `__exit__` up before it enters, and drops it when it is over, however that
    happens. So this gives the statement an object of its own, and ends the capture when that object is freed.
    """

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, capture: "CaptureStd | None", owner: type | None = None) -> Callable[..., None]:
        if capture is None:
            return self._method
        bound = functools.partial(self._method, capture)
        is_about_to_enter = id(capture) not in _guards
        if is_about_to_enter:
            guard = weakref.finalize(bound, self._method, capture, KeyboardInterrupt)
            guard.atexit = False
            _guards[id(capture)] = guard
        return bound


class CaptureStd:
    r"""Capture stdout and stderr as `.out` and `.err`, whether Python, C code or a child process writes them.

    >>> import os
    >>> with CaptureStd(replay=False) as captured:
    ...     print("from Python")
    ...     _ = os.write(1, b"from the descriptor\n")
    >>> captured.out
    'from Python\nfrom the descriptor\n'

    The streams belong to the process, so a block captures every thread and task. Blocks may nest and overlap.

    Args:
        out: Whether to capture stdout.
        err: Whether to capture stderr.
        replay: Whether to write what was captured to the real streams when the block ends.

    Raises:
        OSError: The temporary file is full, so text may be missing.
        RuntimeError: The object is entered while it is capturing, or its text is read before the block has ended.
    """

    def __init__(self, out: bool = True, err: bool = True, replay: bool = True) -> None:
        self.replay = replay
        wanted: dict[StreamName, bool] = {"stdout": out, "stderr": err}
        self._names = [name for name in wanted if wanted[name]]
        self._texts: dict[StreamName, str] = {}
        self._blocks: list[Block] = []

    @property
    def out(self) -> str:
        """What was written to stdout, with the rewrites of progress bars resolved by `apply_print_resets`."""
        return self._text("stdout")

    @property
    def err(self) -> str:
        """What was written to stderr, as written."""
        return self._text("stderr")

    def __enter__(self) -> Self:
        with transition_lock():
            if self._blocks:
                raise RuntimeError(f"this {type(self).__name__} is capturing already; make a new one to nest")
            self._texts = {}
            try:
                _guards.setdefault(id(self), None)
                for name in self._names:
                    block = Block(name)
                    self._blocks.append(block)
                    block.open()
            except BaseException:
                self._end()
                release_filled_descriptors()
                raise
        return self

    @_UnskippableExit
    def __exit__(self, kind: type[BaseException] | None = None, *_: object) -> None:
        blocks = self._blocks
        try:
            self._end()
        finally:
            self._end()  # finishes the work if Ctrl-C cut the first call short
        for block in blocks:
            if block.write_error is not None and kind is None:
                raise OSError(
                    block.write_error.errno,
                    f"the captured {block.name} may be incomplete: {block.write_error.strerror} in "
                    f"{tempfile.gettempdir()}; make room there, or set TMPDIR to another folder",
                )

    def __repr__(self) -> str:
        return encodable("".join(f"{name}: {self._texts.get(name, '<not captured yet>')}\n" for name in self._names))

    def _end(self) -> None:
        with transition_lock():
            blocks = self._blocks
            for block in reversed(blocks):
                block.close(self.replay)
                if block.text is not None:
                    self._texts[block.name] = apply_print_resets(block.text) if block.name == "stdout" else block.text
            self._blocks = []
            guard = _guards.pop(id(self), None)
            if guard is not None:
                guard.detach()
            for block in blocks:
                for stream, data in block.replays:
                    write_through(stream, block.name, data.decode("utf-8", "surrogateescape"))

    def _text(self, name: StreamName) -> str:
        if name not in self._names:
            raise RuntimeError(f"this {type(self).__name__} does not capture {name}; CaptureStd() captures both")
        if name not in self._texts:
            raise RuntimeError(f"the captured {name} is not ready; read it after the with block has ended")
        return self._texts[name]


class CaptureStdout(CaptureStd):
    r"""`CaptureStd` for stdout alone.

    >>> with CaptureStdout(replay=False) as captured:
    ...     print("50%\r100%")
    >>> captured.out
    '100%\n'

    Args:
        replay: Whether to write what was captured to the real stream when the block ends.
    """

    def __init__(self, replay: bool = True) -> None:
        super().__init__(err=False, replay=replay)


class CaptureStderr(CaptureStd):
    r"""`CaptureStd` for stderr alone.

    >>> import sys
    >>> with CaptureStderr(replay=False) as captured:
    ...     print("careful", file=sys.stderr)
    >>> captured.err
    'careful\n'

    Args:
        replay: Whether to write what was captured to the real stream when the block ends.
    """

    def __init__(self, replay: bool = True) -> None:
        super().__init__(out=False, replay=replay)
