"""torch's pool of CPU threads. This file imports torch.

Run on torch 2.6 and 2.14, with GNU OpenMP.
"""

import contextlib
import ctypes
import sys
from pathlib import Path

import torch

_SOFT_PAUSE = 1  # `omp_pause_soft`, which keeps settings such as the number of threads
_FORKED = 0x40  # Linux's `PF_FORKNOEXEC`


def release_idle_workers() -> None:
    """Let this thread's OpenMP workers end, before it waits for a thread that will have workers of its own.

    GNU OpenMP counts the idle ones too. If there are then more workers than cores, they sleep between operators and
    must be woken for each, which can double the time of a pass. The next operator on this thread starts new ones, as it
    does whenever it needs a larger team than the last.

    The workers stay under `set_flush_denormal`, which new ones would inherit. And a forked process is left alone: it
    has its parent's list of workers without the threads, and would wait for them for ever.
    """
    flushes_denormals = sys.float_info.min / 2 == 0
    with contextlib.suppress(AttributeError, OSError):  # no OpenMP 5, or no Linux
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])  # gVisor gives 0
        if flags and not flags & _FORKED and not flushes_denormals:
            ctypes.CDLL(torch._C.__file__).omp_pause_resource_all(_SOFT_PAUSE)
