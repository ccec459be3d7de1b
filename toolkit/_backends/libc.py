"""The C library: its own buffers, in which `printf` output waits unseen by Python, and advice on memory.

Run on glibc 2.36.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import sys
from typing import Literal

StreamName = Literal["stdout", "stderr"]

FULLY_BUFFERED, LINE_BUFFERED, UNBUFFERED = 0, 1, 2  # the same in glibc, musl and macOS
_BUFFER_BYTES = 8192


def flush(name: StreamName) -> None:
    _libc().fflush(_file(name))  # a null pointer flushes every stream


def buffering(name: StreamName) -> int:
    """How the C stream is buffered: asked where the library will tell, and otherwise as C and Python set it up."""
    file = _file(name)
    if not file:
        return UNBUFFERED
    if hasattr(_libc(), "__fbufsize"):
        if _libc()["__flbf"](file):
            return LINE_BUFFERED
        size = _libc()["__fbufsize"](file)
        if size:  # it is 0 until the first write
            return UNBUFFERED if size == 1 else FULLY_BUFFERED
    if name == "stderr" or getattr(sys.__stdout__, "write_through", False):
        return UNBUFFERED
    return LINE_BUFFERED if os.isatty(1) else FULLY_BUFFERED


def set_buffering(name: StreamName, mode: int) -> None:
    buffer = None if mode == UNBUFFERED else _buffer(name)
    _libc().setvbuf(_file(name), buffer, mode, ctypes.c_size_t(_BUFFER_BYTES))


def prefer_huge_pages(address: int, size: int) -> None:
    """Ask Linux to back this memory with huge pages, as numpy does for its large arrays. A refusal is harmless."""
    if sys.platform == "linux":
        skipped = -address % mmap.PAGESIZE
        _libc().madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped), mmap.MADV_HUGEPAGE)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)


def _file(name: StreamName) -> ctypes.c_void_p | None:
    for symbol in (name, f"__{name}p"):  # Linux; macOS and the BSDs
        with contextlib.suppress(ValueError):
            return ctypes.c_void_p.in_dll(_libc(), symbol)
    return None


@functools.cache
def _buffer(name: StreamName) -> ctypes.c_void_p:
    """A stream's buffer from now on, since libc makes no new one. It is never freed: C flushes after Python is gone."""
    malloc = _libc().malloc
    malloc.restype = ctypes.c_void_p
    return ctypes.c_void_p(malloc(ctypes.c_size_t(_BUFFER_BYTES)))
