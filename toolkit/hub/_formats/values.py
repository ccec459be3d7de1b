"""Reading a tensor's bytes from a file straight into its memory."""

from __future__ import annotations

import ctypes
import io
import os
from typing import TYPE_CHECKING

from toolkit._backends.libc import prefer_huge_pages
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
    if threads < 2 or not (isinstance(getattr(file, "raw", file), io.FileIO) and hasattr(os, "preadv")):
        fill(memoryview(buffer), file, name)
        return
    from concurrent.futures import ThreadPoolExecutor

    vars(buffer)["owner"] = tensor  # a thread may outlive this call after Ctrl-C
    memory, descriptor, start = memoryview(buffer), file.fileno(), file.tell()
    share = -(-len(memory) // threads)

    def read_share(first: int) -> None:
        end = min(first + share, len(memory))
        while first < end:
            count = os.preadv(descriptor, [memory[first:end]], start + first)
            if not count:
                raise _truncated(name)
            first += count

    with ThreadPoolExecutor(threads - 1) as pool:
        others = pool.map(read_share, range(share, len(memory), share))
        read_share(0)
        list(others)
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
