"""A cache of arrays that is bounded in bytes.

`functools.lru_cache` can only count entries, and one word at a large size outweighs thousands of others.
"""

import threading
from collections.abc import Callable, Hashable

from toolkit.vision._types import Pixels

_ENTRY_BYTES = 512  # about what a key and an empty array take


class ArrayCache(dict[tuple[Hashable, ...], Pixels]):
    """`cache[a, b]` is `function(a, b)`. The cache empties itself at `limit` bytes."""

    def __init__(self, function: Callable[..., Pixels], limit: int = 16 << 20) -> None:
        self._function, self._limit = function, limit
        self._bytes = 0
        self._lock = threading.Lock()

    def __missing__(self, key: tuple[Hashable, ...]) -> Pixels:
        array = self._function(*key)
        cost = array.nbytes + _ENTRY_BYTES
        with self._lock:
            if self._bytes + cost > self._limit:
                self.clear()
                self._bytes = 0
            if cost <= self._limit:
                self[key] = array
                self._bytes += cost
        return array
