"""Freezing and unfreezing a wrapped model on two ranks, and a twin that trains alone. test_sharded.py runs it."""

import torch
from torch.nn.parallel import DistributedDataParallel

from tests.support import backends
from tests.support.models import tiny_llama
from toolkit.errors import UnsupportedModelError
from toolkit.params import freeze, unfreeze

BATCH = torch.tensor([[3, 4, 5, 6], [9, 8, 7, 2]])
LAYER = "model.layers.0"
# The back end, whether the layer is frozen when it is wrapped, the calls, and whether they are refused.
CASES = {
    "ddp, unfreeze": ("ddp", True, [unfreeze], True),
    "ddp, unfreeze the bare model": ("ddp_bare", True, [unfreeze], True),
    "ddp, freeze": ("ddp", False, [freeze], True),
    "ddp finding unused, unfreeze": ("ddp_unused", True, [unfreeze], True),
    "ddp finding unused, freeze": ("ddp_unused", False, [freeze], False),
    "ddp finding unused, freeze and unfreeze": ("ddp_unused", False, [freeze, unfreeze], False),
    "fsdp1, unfreeze": ("fsdp1_orig", True, [unfreeze], False),
    "fsdp1, freeze": ("fsdp1_orig", False, [freeze], False),
    "fsdp2, unfreeze": ("fsdp2", True, [unfreeze], False),
    "fsdp2, freeze": ("fsdp2", False, [freeze], False),
}


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def train(model, ids, optimizer=None):
    optimizer = optimizer or sgd(model)
    for _ in range(2):
        optimizer.zero_grad()
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
    with torch.no_grad():
        return model(input_ids=BATCH).logits


def build(frozen):
    model = tiny_llama()
    model.get_submodule(LAYER).requires_grad_(not frozen)
    return model


def on_each_rank():
    seen, ids = {}, BATCH[torch.distributed.get_rank()][None]
    for name, (backend, frozen, calls, _) in CASES.items():
        if not backends.is_available(backend):
            continue
        bare = build(frozen)
        if backend.startswith("ddp"):
            model = DistributedDataParallel(bare, find_unused_parameters=backend == "ddp_unused")
        else:
            model = backends.wrap(backend, bare)
        train(model, ids, optimizer := sgd(model))
        try:
            for call in calls:
                call(bare if backend == "ddp_bare" else model, LAYER)
        except UnsupportedModelError:
            seen[name] = True, train(model, ids, optimizer)
        else:
            seen[name] = False, train(model, ids, optimizer)
    bare = build(frozen=True)
    train(DistributedDataParallel(bare), ids)
    unfreeze(bare, LAYER)  # the wrapper is gone
    return seen


def expected(name):
    """Whether the calls are refused, and the twin's logits."""
    _, frozen, calls, is_refused = CASES[name]
    twin = build(frozen)
    train(twin, BATCH)
    if not is_refused:
        twin.get_submodule(LAYER).requires_grad_(calls[-1] is unfreeze)
    return is_refused, train(twin, BATCH)
