"""Reading a tensor's bytes from a file straight into its memory."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import io
import os
import threading
from typing import TYPE_CHECKING

from toolkit._backends.libc import prefer_huge_pages
from toolkit._backends.threads import start_thread
from toolkit.errors import CorruptFileError

if TYPE_CHECKING:
    import torch

Stream = io.BufferedIOBase | io.FileIO

_PIECE_BYTES = 2**22  # read at a time, since a stream that decompresses makes a copy of what it is asked for
_LEAST_BYTES_PER_THREAD = 2**21
_MOST_THREADS = 8


def fill_tensor(tensor: torch.Tensor, file: Stream, name: str) -> None:
    """Read the next bytes of a file into a contiguous CPU tensor, on as many threads as torch would copy it with."""
    import torch

    # Not through `tensor.numpy()`, after which torch refuses to resize the storage, as FSDP and ZeRO do to free it.
    buffer = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    shares = len(buffer) // _LEAST_BYTES_PER_THREAD
    threads = shares and min(shares, _MOST_THREADS, torch.get_num_threads())
    if threads > 1 and isinstance(getattr(file, "raw", file), io.FileIO) and hasattr(os, "preadv"):
        _fill_on_threads(memoryview(buffer), file, name, threads)
    else:
        fill(memoryview(buffer), file, name)


def _fill_on_threads(memory: memoryview, file: Stream, name: str, threads: int) -> None:
    """Each share is read by the thread that locks it first.

    So the caller never waits for a thread that has not started. If one fails, the caller reads its share, and raises.
    """
    descriptor, start, size = file.fileno(), file.tell(), -(-len(memory) // threads)
    unread = {first: memory[first : first + size] for first in range(0, len(memory), size)}
    locks = {first: threading.Lock() for first in unread}

    def read_share(first: int) -> None:
        with locks[first]:
            done = 0
            while done < len(unread.get(first, b"")):
                count = os.preadv(descriptor, [unread[first][done:]], start + first + done)
                if not count:
                    raise _truncated(name)
                done += count
            unread.pop(first, None)

    def help_with(first: int) -> None:
        with contextlib.suppress(OSError):
            read_share(first)

    try:
        for first in list(locks)[1:]:
            start_thread(functools.partial(help_with, first))
        for first in locks:
            read_share(first)
    finally:  # after an error or Ctrl-C too, no thread may go on writing
        for first, lock in locks.items():
            with lock:
                unread.pop(first, None)
    file.seek(start + len(memory))


def read_tensor(file: Stream, shape: tuple[int, ...], dtype: torch.dtype, name: str) -> torch.Tensor:
    """The next bytes of a file, as a new CPU tensor."""
    import torch

    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if tensor.nbytes >= _PIECE_BYTES:  # faulting in fresh memory a small page at a time costs more than the read
        prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    fill_tensor(tensor, file, name)
    return tensor


def fill(memory: memoryview, file: Stream, name: str) -> None:
    done = 0
    while done < len(memory):
        count = file.readinto(memory[done : done + _PIECE_BYTES])
        if not count:
            raise _truncated(name)
        done += count


def _truncated(name: str) -> CorruptFileError:
    return CorruptFileError(f"{name} is truncated: it ends inside a tensor")
