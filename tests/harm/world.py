"""A training run in mid-step, with all the state that a call of ours could disturb."""

import contextlib
import functools
import itertools
import logging
import os
import random
import sys
import threading
import warnings
from random import uniform

import numpy as np
import torch
import transformers
from torch import nn

from tests.support.models import tiny_llama


class Tripwire:
    """Calls `action` in the next forward pass, of the model or of any copy."""

    action = None


@functools.cache
def ramp(length):
    return (torch.rand(length, 2) @ torch.ones(2, 1)).cos()


class WarmUp:
    """A hook with a state of its own."""

    steps = 0

    def __call__(self, module, args, output):
        self.steps += 1
        return output * min(1, self.steps / 10) * uniform(0.9, 1.1)


class Stateful(nn.Module):
    """Does in its forward pass what research code does: caches, moving averages, counters and random draws."""

    def __init__(self, width):
        super().__init__()
        self.norm = nn.BatchNorm1d(width)
        self.codes = nn.Parameter(torch.randn(4, width), requires_grad=False)
        self.masks, self.seen, self.calls = {}, [], 0
        self.ticks = itertools.count()
        self.norm.register_forward_hook(WarmUp())
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, x):
        action, Tripwire.action = Tripwire.action, None
        if action:
            action()
        length = x.shape[1]
        mask = self.masks.setdefault(length, torch.ones(length, length, device=x.device).tril())
        self.seen.append(length)
        self.calls += 1 + next(self.ticks)
        self.codes.data.mul_(0.9).add_(x.detach().mean((0, 1)), alpha=0.1)
        noise = random.gauss(0, 1) + np.random.normal() + torch.randn((), generator=self.generator)
        x = self.norm(x.flatten(0, 1)).view_as(x) + ramp(length) + self.codes.mean(0)
        return nn.functional.dropout(mask @ x, 0.1, self.training) * (1 + 0.01 * noise * self.calls)


class World:
    def __init__(self, folder):
        ramp.cache_clear()
        transformers.set_seed(0)
        self.folder = folder
        self.model = tiny_llama(hidden_size=16, intermediate_size=16, attention_dropout=0.1, use_cache=True)
        self.model.model.norm = nn.Sequential(Stateful(16), self.model.model.norm)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        rows = [{"input_ids": row, "labels": row} for row in self.batch()["input_ids"]]
        settings = {"use_cpu": True, "report_to": "none", "eval_strategy": "epoch", "bf16": True}
        arguments = transformers.TrainingArguments(str(folder), **settings)
        arguments.logging_dir = None  # transformers 4 puts the time of day into it
        self.trainer = transformers.Trainer(self.model, arguments, train_dataset=rows, eval_dataset=rows)
        self.train(1)
        self.model(**self.batch(6)).loss.backward()  # half of an accumulated step
        self.model.model.layers[0].eval()

    def batch(self, length=9):
        ids = torch.arange(3, 3 + 2 * length).view(2, length)
        return {"input_ids": ids, "labels": ids}

    def train(self, steps):
        for _ in range(steps):
            self.model(**self.batch(9 if self.optimizer.state else 5)).loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def state(self):
        """The run and the process, as values that can be compared to the bit."""
        model = self.model
        tensors = {**model.state_dict(), **{f"{name}.grad": p.grad for name, p in model.named_parameters()}}
        for index, state in self.optimizer.state_dict()["state"].items():
            tensors |= {f"{index}.{name}": value for name, value in state.items()}
        return {
            **{name: None if tensor is None else tensor.numpy().tobytes() for name, tensor in tensors.items()},
            **{
                f"{name}.{key}": _outline(value)
                for name, part in model.named_modules()
                for key, value in vars(part).items()
            },
            "hooks on tensors": [
                (p._backward_hooks or None, p._post_accumulate_grad_hooks or None) for p in model.parameters()
            ],
            "optimized": [
                ours is theirs
                for ours, theirs in zip(model.parameters(), self.optimizer.param_groups[0]["params"], strict=True)
            ],
            "optimizer": {key: _outline(value) for key, value in vars(self.optimizer).items()},
            "trainer": [
                {key: _outline(value) for key, value in vars(part).items()}
                for part in (self.trainer, self.trainer.args, self.trainer.accelerator, self.trainer.accelerator.state)
            ],
            "config": dict(vars(model.config)),
            **process_state(),
        }


def _outline(value):
    if isinstance(value, dict | list | set):
        return type(value), len(value)
    return value if isinstance(value, bool | int | float | str) else type(value)


def process_state():
    libraries = (torch, torch.random, torch.cuda, torch.nn.functional, torch.nn.Module, random, np.random, warnings)
    return {
        "random": (random.getstate(), np.random.get_state()[1].tobytes(), np.random.get_state()[2:]),
        "torch's random": torch.get_rng_state().numpy().tobytes(),
        "modes": (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_anomaly_enabled()),
        "defaults": (torch.get_default_dtype(), torch.get_default_device(), torch.get_num_threads()),
        "dispatch": (str(torch._C._dispatch_tls_local_include_set()), torch._C._len_torch_dispatch_stack()),
        "stance": repr(getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)),
        "filters": list(warnings.filters),
        "logging": (logging.root.level, logging.root.manager.disable, transformers.logging.get_verbosity()),
        "environment": {key: value for key, value in os.environ.items() if not key.startswith("PYTEST")},
        "functions": [{key: id(value) for key, value in vars(owner).items() if callable(value)} for owner in libraries],
        "global hooks": len(torch.nn.modules.module._global_forward_hooks),
        "threads": [thread.name for thread in threading.enumerate() if thread.name.startswith("toolkit")],
    }


@contextlib.contextmanager
def second_thread():
    """A prefetcher, which fails the test if it ever computes otherwise than it would alone."""
    stop, faults = threading.Event(), []

    def augment():
        weight = torch.ones(8, 8, requires_grad=True)
        while not stop.wait(0.002):
            try:
                product = torch.eye(8) @ weight
                assert (type(product), product.dtype, product.requires_grad) == (torch.Tensor, torch.float32, True)
                assert product.sum().item() == 64
            except Exception as error:
                faults.append(error)

    thread = threading.Thread(target=augment)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert not faults
