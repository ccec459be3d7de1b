"""A small training loop with every kind of state, and a warm process that forks it to be killed."""

import hashlib
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from tests.support.ranks import ROOT
from toolkit.checkpoints import CheckpointManager
from toolkit.runtime import cycle


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, index):
        return torch.arange(6.0).add(index).sin() + random.random() + np.random.rand() + torch.rand(6)


def network():
    model = nn.Sequential(nn.Linear(6, 7), nn.BatchNorm1d(7), nn.Dropout(0.3), nn.Linear(7, 7), nn.Linear(7, 7))
    model[4].weight = model[3].weight
    return model


class Loop:
    def __init__(self, folder, backend=None, keep=2, seed=0, scaled=True):
        torch.manual_seed(seed)
        scaled = scaled and backend != "fsdp2"  # on a CPU, the scaler takes no DTensors
        self.model = network()
        if backend == "ddp":
            self.model = nn.parallel.DistributedDataParallel(self.model)
        elif backend == "fsdp2":
            from torch.distributed.fsdp import fully_shard

            fully_shard(self.model, mesh=dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)))
        for set_seed in (torch.manual_seed, random.seed, np.random.seed):
            set_seed(seed + (dist.get_rank() if backend else 0))
        order = {"sampler": DistributedSampler(Augmented())} if backend else {"shuffle": True}
        self.batches = cycle(DataLoader(Augmented(), batch_size=4, **order))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=7, enabled=scaled)
        self.objects = {name: getattr(self, name) for name in ("model", "optimizer", "scheduler", "scaler", "batches")}
        self.manager = CheckpointManager(folder, keep=keep, **self.objects)

    def step(self):
        self.scaler.scale(self.model(next(self.batches)).square().mean()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.scheduler.step()

    def run(self, start, stop, save=True):
        for step in range(start + 1, stop + 1):
            self.step()
            if save:
                self.manager.save(step)
        return self

    def tensors(self):
        moments = {f"{i}.{k}": v for i, state in self.optimizer.state_dict()["state"].items() for k, v in state.items()}
        state = self.model.state_dict() | moments
        return {name: (t.full_tensor() if hasattr(t, "full_tensor") else t).clone() for name, t in state.items()}

    def digest(self):
        """Of all that decides how the run goes on."""
        values = [tensor.tolist() for tensor in self.tensors().values()]
        values += [self.scheduler.state_dict(), self.scaler.state_dict(), self.batches.state_dict()["position"]]
        values += [torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()]
        return hashlib.sha256(repr(values).encode()).hexdigest()


def in_a_warm_process(function, *args):
    """Call a function of this module in a process without threads, from which it is safe and quick to fork."""
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    call = pickle.dumps((function.__name__, args))
    done = subprocess.run([sys.executable, "-m", __name__], input=call, cwd=ROOT, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-4000:]
    return pickle.loads(done.stdout)


def fork_ranks(world_size, work):
    """The result of `work()` on each rank, or None if one was killed. With a world size of 0 there is no group."""
    with tempfile.TemporaryDirectory() as name:

        def main(rank):
            if world_size:
                dist.init_process_group("gloo", init_method=f"file://{name}/store", rank=rank, world_size=world_size)
            Path(name, str(rank)).write_bytes(pickle.dumps(work()))
            if world_size:
                dist.barrier()
            os._exit(0)

        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=main, args=[rank]) for rank in range(world_size or 1)]
        for rank in ranks:
            rank.start()
        deadline = time.monotonic() + 200
        while None in (codes := [rank.exitcode for rank in ranks]) and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.002)
        for rank in ranks:
            rank.kill()
            rank.join()
        if -signal.SIGALRM in [rank.exitcode for rank in ranks]:
            return None
        assert codes == [0] * len(ranks), codes
        return [pickle.loads(Path(name, str(rank)).read_bytes()) for rank in range(len(ranks))]


def kill_and_resume(folder, backend, kills):
    """Each life resumes, and trains until SIGALRM, which has no handler, ends one rank at a random moment."""
    world_size, draws = 2 if backend else 0, random.Random(0)

    def time_a_life():
        start = time.monotonic()
        Loop(folder / "timing", backend).run(0, 2).manager.resume()
        return time.monotonic() - start

    def live(victim, delay, steps_first):
        loop = Loop(folder / "run", backend)
        step = loop.manager.resume() if steps_first else 0
        loop.run(step, step := step + max(0, steps_first - 1))
        if not backend or dist.get_rank() == victim:
            signal.setitimer(signal.ITIMER_REAL, delay)
        loop.run(step if steps_first else loop.manager.resume(), 10**6)

    seconds, leftovers, finished = fork_ranks(world_size, time_a_life)[0], 0, []
    for _ in range(kills):
        fate = draws.randrange(2), draws.uniform(1e-4, seconds / 3), draws.choice([0, 1, 1, 2])
        assert fork_ranks(world_size, lambda fate=fate: live(*fate)) is None
        leftovers += any((folder / "run").glob(".*ing-*"))
        finished.append(max((int(path.stem[5:]) for path in (folder / "run").glob("step-*")), default=0))

    def finish():
        loop = Loop(folder / "run", backend, seed=99)
        return (step := loop.manager.resume()), loop.run(step, step + 4).digest()

    resumed = fork_ranks(world_size, finish)
    whole = fork_ranks(world_size, lambda: Loop(folder, backend).run(0, finished[-1] + 4, save=False).digest())
    return {"resumed": resumed, "whole": whole, "finished": finished, "leftovers": leftovers}


def run_scenarios(folder, kills, scenarios):
    warm_up(folder / "warm", kills)
    results = {backend: kill_and_resume(folder / str(backend), backend, count) for backend, count in kills.items()}
    return results | {scenario.__name__: scenario(folder / scenario.__name__) for scenario in scenarios}


def warm_up(folder, backends):
    """Import all that is imported lazily, so that no fork has to."""
    warnings.simplefilter("ignore")
    folder.mkdir()
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=0, world_size=1)
    for backend in backends:
        Loop(folder / str(backend), backend).run(0, 1).manager.resume()
    dist.destroy_process_group()


if __name__ == "__main__":
    name, args = pickle.load(sys.stdin.buffer)
    sys.stdout.buffer.write(pickle.dumps(globals()[name](*args)))
