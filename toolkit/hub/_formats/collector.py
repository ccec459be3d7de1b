"""Pausing garbage collection while a large header is parsed."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For a block that only computes, and makes containers by the hundred thousand, none of them garbage.

    So many new containers set off full collections, each of which walks all that the process has imported. With
    transformers loaded, that takes longer than the parse.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
