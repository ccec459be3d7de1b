"""Running a function on real gloo ranks.

A launch costs seconds, so a test file runs all its scenarios in one, from a module-scoped fixture, and its
tests assert on what the ranks returned.
"""

import gc
import importlib
import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_ranks(function, *args, world_size=2, timeout=400):
    """Call the module-level `function(*args)` on each rank of a new process group; return the results by rank."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "call").write_bytes(pickle.dumps((function.__module__, function.__name__, args)))
        ranks = [_start(folder, rank, world_size) for rank in range(world_size)]
        try:
            deadline = time.monotonic() + timeout
            # Stop at the first failure: the other ranks would wait for it in a collective.
            while None in (codes := [rank.poll() for rank in ranks]) and not any(codes) and time.monotonic() < deadline:
                time.sleep(0.05)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
        logs = "\n".join(f"--- {log.name}\n{log.read_text()[-6000:]}" for log in sorted(folder.glob("*.log")))
        assert codes == [0] * world_size, f"exit codes {codes} (None: still running)\n{logs}"
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(world_size)]


def _start(folder, rank, world_size):
    env = os.environ | {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
        "HF_HUB_OFFLINE": "1",
    }
    with (folder / f"{rank}.log").open("wb") as log:
        return subprocess.Popen([sys.executable, "-m", __name__, folder], cwd=ROOT, env=env, stdout=log, stderr=log)


def init_deepspeed():
    """Import DeepSpeed on a rank, ready for CPU use."""
    import deepspeed

    deepspeed.ops.__compatible_ops__ = {}  # or it spends minutes compiling a shared-memory all-reduce
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    return deepspeed


def _serve(folder):
    gc.disable()  # while importing, which makes millions of objects that stay
    import torch.distributed as dist

    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=world_size)
    module, name, args = pickle.loads((folder / "call").read_bytes())
    function = getattr(importlib.import_module(module), name)
    gc.freeze()
    gc.enable()
    result = function(*args)
    (folder / f"{rank}.result").write_bytes(pickle.dumps(result))
    dist.barrier()


if __name__ == "__main__":
    status = 0
    try:
        _serve(Path(sys.argv[1]))
    except Exception:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    os._exit(status)  # gloo's threads can abort an orderly interpreter shutdown
