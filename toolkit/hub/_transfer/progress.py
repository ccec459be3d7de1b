"""One progress bar for all the files of a call."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Self

from toolkit._base.text import printable

Report = Callable[[int, int | None], None]
"""Told how many bytes of a file are on disk, and the file's size if that is known."""


class Progress:
    """A bar of bytes. It appears with the first report, and only on a terminal or in a notebook."""

    def __init__(self, names: Sequence[str], tqdm_class: type | None = None, *, hidden: bool = False) -> None:
        self._title = printable(names[0].rpartition("/")[2]) if len(names) == 1 else f"{len(names)} files"
        self._tqdm_class = tqdm_class
        self._hidden = hidden
        self._done: dict[str, int] = {}
        self._sizes: dict[str, int] = {}
        self._lock = threading.Lock()
        self._bar: Any = None  # a tqdm, which is imported on first use

    def report(self, name: str, done: int, size: int | None) -> None:
        """Takes a position and not a step, so that a download that starts again is not counted twice."""
        with self._lock:
            if self._bar is None:
                from tqdm.auto import tqdm

                # None hides the bar wherever stderr is not a terminal. The user's own class may report elsewhere.
                disable = False if self._tqdm_class else self._hidden or None
                make_bar = self._tqdm_class or tqdm
                self._bar = make_bar(desc=self._title, total=size, unit="B", unit_scale=True, disable=disable)
                self._bar.total = 0
            size = max(done, size or 0)
            self._bar.total += size - self._sizes.get(name, 0)
            self._bar.update(done - self._done.get(name, 0))
            self._sizes[name] = size
            self._done[name] = done

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            if self._bar is not None:
                self._bar.close()
