"""Checkpoints as dicts of bytes, and processes to fetch them."""

import io
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import safetensors.numpy

ROOT = Path(__file__).parents[2]
REPO = "org/model"
INDEX = "model.safetensors.index.json"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


def shard(number, count=3):
    return f"model-{number:05}-of-{count:05}.safetensors"


def sharded(count=3, width=8, value=0):
    """Shard n holds `layer.n.weight` (2 × width) and `layer.n.bias` (2), all float32 and equal to `value + n`."""
    files, weight_map = {}, {}
    for n in range(1, count + 1):
        shapes = {f"layer.{n}.weight": (2, width), f"layer.{n}.bias": (2,)}
        tensors = {name: np.full(shape, value + n, np.float32) for name, shape in shapes.items()}
        files[shard(n, count)] = safetensors.numpy.save(tensors)
        weight_map |= dict.fromkeys(tensors, shard(n, count))
    index = {"metadata": {"total_size": count * 8 * (width + 1)}, "weight_map": weight_map}
    return files | {INDEX: json.dumps(index, indent=2).encode(), "config.json": b'{"value": %d}' % value}


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def read(path):
    return Path(path).read_bytes()


def flip_last_bit(path):
    data = read(path)
    Path(path).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def bodies(hub, match=""):
    """The requests that were answered with a file's bytes."""
    return [request for request in hub.requests() if request.sent and match in request.path]


def start(code, *args):
    quickly = "import atexit, gc; gc.set_threshold(100_000); atexit.register(gc.freeze)"  # for the imports and the exit
    command = [sys.executable, "-c", f"{quickly}; import sys; from toolkit.hub import *\n{code}", *map(str, args)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe, stderr=pipe, text=True)


def finish(process):
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    return out.strip()


def kill(process):
    process.kill()
    process.communicate()


def together(count, code, *args):
    """What each of `count` processes prints, when they run `code` at the same moment."""
    processes = [start(f"import filelock; print(flush=True); input()\n{code}", *args) for _ in range(count)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    return [finish(process) for process in processes]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Terminal(io.StringIO):
    def isatty(self):
        return True


# For a child process: an audit hook refuses writes even to root, whom permissions do not stop.
READ_ONLY = """
import errno, os
def refuse_writes(event, args):
    writes = args[2] & (os.O_WRONLY | os.O_RDWR) if event == "open" else event in ("os.mkdir", "os.remove", "os.rename")
    if writes and str(args[0]).startswith(os.environ["HF_HOME"]):
        raise OSError(errno.EROFS, "Read-only file system")
sys.addaudithook(refuse_writes)
"""

NO_FLOCK = """
import errno, fcntl
def flock(*args): raise OSError(errno.ENOLCK, "No locks available")
fcntl.flock = flock
"""

# As between two nodes under Lustre's localflock or NFS's nolock: every lock is granted.
IDLE_LOCKS = """
import fcntl
fcntl.flock = lambda *args: None
"""

OTHER_NODE = """
import os, socket
socket.gethostname = lambda name=f"node-{os.getpid()}": name
"""

# A background job, as a test's child may be, starts with Ctrl-C ignored.
INTERRUPTIBLE = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"

# Writes fail beyond a size, as they do on a full disk, for compiled code too.
SMALL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))\n"


def partial_files(folder):
    return [path for suffix in ("part", "incomplete") for path in folder.rglob(f"*.{suffix}")]


def partial_bytes(folder):
    """How far the longest unfinished download under `folder` has come."""
    try:
        return max((path.stat().st_size for path in partial_files(folder)), default=0)
    except FileNotFoundError:  # renamed meanwhile
        return 0
