"""An optimizer's state and temporaries, from stepping it on phantoms: one parameter of each shape."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import SGD, AdamW, Optimizer

from toolkit._backends.torch.dispatch import READ_SCALAR, tree_leaves
from toolkit._tracing.meta_shapes import RememberedShapes
from toolkit._tracing.phantoms import Phantom, PhantomsOnly, phantom
from toolkit._tracing.runner import explained
from toolkit._tracing.sandbox import preserved_randomness
from toolkit.memory._allocations import Allocations, Change, GradientReady
from toolkit.memory._setup import OptimizerFactory, Run


class OptimizerMemory(NamedTuple):
    state: int
    temporaries: int  # the most that a step adds


class _AdamW8bit(Optimizer):
    """The state of bitsandbytes' AdamW8bit (bitsandbytes/optim/optimizer.py), whose step is in place."""

    SMALLEST = 4096  # a parameter with fewer elements keeps float32 moments
    BLOCK = 256  # elements that share one float32 scale

    def __init__(self, parameters: list[Parameter]) -> None:
        super().__init__(parameters, {})
        for parameter in parameters:
            count = parameter.numel()
            size = 4 * count if count < self.SMALLEST else count + 4 * math.ceil(count / self.BLOCK)
            self.state[parameter]["moments"] = torch.empty(2, size, dtype=torch.uint8)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        pass


def _adafactor(parameters: list[Parameter]) -> Optimizer:
    """As `Trainer` makes it for optim="adafactor"."""
    from transformers.optimization import Adafactor

    return Adafactor(parameters, lr=1e-3, scale_parameter=False, relative_step=False)


_BY_NAME: dict[str, OptimizerFactory] = {
    "adamw": lambda parameters: AdamW(parameters, fused=True),
    "adamw_foreach": lambda parameters: AdamW(parameters, foreach=True),
    "adamw_8bit": _AdamW8bit,
    "adafactor": _adafactor,
    "sgd": SGD,
}


class _OptimizerAllocations(Allocations):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is READ_SCALAR and isinstance(args[0], Phantom) and args[0].is_floating_point():
            return 1.0  # a norm that scales the update, as in torch's Adafactor; it changes no size
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if isinstance(result, list | tuple) and isinstance(args[0], list | tuple):
            # A `foreach` operator holds its results for all parameters at once, those that were left out included.
            for source, output in zip(args[0], result, strict=False):
                source_block, block = self.block_of(source), self.block_of(output)
                if source_block and block:
                    block.copies = source_block.copies
        return result

    def set_copies(self, tensors: Any, copies: int) -> None:
        for tensor in tree_leaves(tensors):
            block = self.block_of(tensor) if isinstance(tensor, Tensor) else None
            if block is not None:
                block.copies = copies


def optimizer_memory(run: Run, trained: list[GradientReady]) -> OptimizerMemory:
    """`trained` has the shape and dtype of each parameter that the optimizer updates."""
    if callable(run.optimizer):
        # A user's function may treat parameters by their position, or keep its state elsewhere, so it gets them all.
        return _trace(run.optimizer, [(kind, 1) for kind in trained], run.device.is_cuda)
    return _trace(_BY_NAME[run.optimizer], list(Counter(trained).items()), run.device.is_cuda)


@torch.inference_mode(False)
def _trace(make: Callable[..., Optimizer], kinds: list[tuple[GradientReady, int]], is_cuda: bool) -> OptimizerMemory:
    allocations = _OptimizerAllocations()
    advice = "Pass a function that takes a list of parameters and returns a torch optimizer"
    with explained("step the optimizer", advice), preserved_randomness(), RememberedShapes(), PhantomsOnly():
        parameters = [Parameter(phantom(kind.shape, kind.dtype)) for kind, _ in kinds]
        for parameter in parameters:
            parameter.grad = torch.empty_like(parameter)
        with allocations:
            optimizer = make(parameters)
            if is_cuda:
                _use_cuda_defaults(optimizer)
            optimizer.step()  # the first step makes the state
            for parameter, (_, copies) in zip(parameters, kinds, strict=True):
                allocations.set_copies(optimizer.state.get(parameter), copies)
            (stretch,) = allocations.stretches
            first_step = len(stretch.events)
            optimizer.step()
            changes = [event for event in stretch.events if isinstance(event, Change)]

    state = sum(change.sign * change.block.size * change.block.copies for change in changes[:first_step])
    held = most = 0
    for change in changes[first_step:]:
        held += change.sign * change.block.size * change.block.copies
        most = max(most, held)
    return OptimizerMemory(state, most)


def _use_cuda_defaults(optimizer: Optimizer) -> None:
    """torch/optim/optimizer.py: left to choose, torch's optimizers loop on a CPU and use `foreach` on a GPU."""
    if isinstance(optimizer, torch.optim.Adafactor):  # it loops everywhere, to save memory
        return
    for group in optimizer.param_groups:
        if group.get("foreach", False) is None and not group.get("fused"):
            group["foreach"] = True
