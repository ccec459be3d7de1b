"""A `cycle` that is saved and restored, against one that was never stopped."""

import io
import random

import numpy as np
import pytest
import torch
from torch.utils import data

from toolkit.errors import TrainingWarning
from toolkit.runtime import cycle


class Rows(data.Dataset):
    def __init__(self, noisy=True):
        self.noisy, self.loaded = noisy, 0

    def __len__(self):
        return 7

    def __getitem__(self, index):
        self.loaded += 1
        return index + self.noisy * (torch.rand(()).item() + random.random()) / 2 if self.noisy else index


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(np.random.permutation(7).tolist())


class OwnGenerator(data.Sampler):
    def __init__(self):
        self.generator = np.random.default_rng(3)

    def __iter__(self):
        return iter(self.generator.permutation(7).tolist())


class Stateful:
    position = 0

    def __iter__(self):
        while self.position < 4:
            self.position += 1
            yield torch.tensor(self.position)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class DrawsAsItGoes:
    """A batch sampler that draws from a global generator for every `chunk` batches."""

    def __init__(self, draw, chunk=1, length=8):
        self.draw, self.chunk, self.length = draw, chunk, length

    def __iter__(self):
        for _ in range(self.length // self.chunk):
            yield from [[int(self.draw(7)), int(self.draw(7))] for _ in range(self.chunk)]


class NoisyStream(data.IterableDataset):
    def __iter__(self):
        return (index for batch in DrawsAsItGoes(np.random.choice, 4) for index in batch)


def drawing(draw, chunk=1, **options):
    return lambda: data.DataLoader(Rows(False), batch_sampler=DrawsAsItGoes(draw, chunk), **options)


def prepared():
    import accelerate

    return accelerate.Accelerator(cpu=True).prepare(data.DataLoader(Rows(False), 2, shuffle=True))


LOADERS = {
    "list": lambda: list(torch.arange(4)),
    "shuffled": lambda: data.DataLoader(Rows(), 2, shuffle=True),
    "unbatched": lambda: data.DataLoader(Rows(), None, shuffle=True, collate_fn=torch.tensor),
    "generator": lambda: data.DataLoader(Rows(), 2, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "weighted": lambda: data.DataLoader(Rows(), 2, sampler=data.WeightedRandomSampler([1.0] * 7, 7)),
    "distributed": lambda: data.DataLoader(Rows(), 1, sampler=data.DistributedSampler(Rows(), 2, 1)),
    "numpy sampler": lambda: data.DataLoader(Rows(), 2, sampler=OwnGenerator()),
    "stream": lambda: data.DataLoader(Stream(), 2),
    "stream with a shuffle buffer": lambda: data.DataLoader(NoisyStream(), 2),
    "drawing in chunks": drawing(np.random.choice, 4),
    "drawing ahead for workers": drawing(lambda count: torch.randint(count, ()), num_workers=1),
    "drawing for persistent workers": drawing(np.random.choice, 2, num_workers=2, persistent_workers=True),
    "stateful": Stateful,
    "accelerate": prepared,
    "workers": lambda: data.DataLoader(Rows(False), 2, shuffle=True, num_workers=1),
    "persistent workers": lambda: data.DataLoader(Rows(False), 2, shuffle=True, num_workers=1, persistent_workers=True),
}


def take(batches, count):
    """Each step draws random numbers of its own, as dropout does."""
    return [(next(batches).tolist(), torch.rand(()).item(), np.random.rand()) for _ in range(count)]


@pytest.mark.parametrize("kind", LOADERS)
def test_it_goes_on_as_if_it_had_never_stopped(kind):
    for stop in (2, 6) if "workers" in kind else (0, 1, 3, 4, 5, 8, 9):
        take(whole := cycle(LOADERS[kind]()), stop)
        torch.save(whole.state_dict(), file := io.BytesIO())
        states = torch.get_rng_state(), random.getstate(), np.random.get_state()
        expected = take(whole, 9)

        resumed = cycle(LOADERS[kind]())
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        torch.set_rng_state(states[0]), random.setstate(states[1]), np.random.set_state(states[2])
        assert take(resumed, 9) == expected, stop


def test_more_draws_than_are_kept_get_a_warning():
    loader = data.DataLoader(range(7), batch_sampler=DrawsAsItGoes(np.random.choice, length=400))
    take(first := cycle(loader), 300)
    with pytest.warns(TrainingWarning, match="its last 256 draws"):
        cycle(loader).load_state_dict(first.state_dict())


def test_skipped_samples_are_not_loaded():
    take(first := cycle(data.DataLoader(Rows(), 2, shuffle=True)), 6)
    second = cycle(data.DataLoader(rows := Rows(), 2, shuffle=True))
    second.load_state_dict(first.state_dict())
    next(second)
    assert rows.loaded == 2


def test_with_another_batch_size_it_goes_on_from_the_same_share_of_the_pass():
    take(first := cycle(data.DataLoader(range(12), 2)), 4)
    second = cycle(data.DataLoader(range(12), 4))
    with pytest.warns(TrainingWarning, match="had 6 batches when it was saved and now has 3"):
        second.load_state_dict(first.state_dict())
    assert next(second).tolist() == [8, 9, 10, 11]
