"""An optimizer's state and temporaries, from stepping it on fake tensors: one parameter of each shape."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn import Parameter
from torch.optim import SGD, AdamW, Optimizer

from toolkit._backends.torch.dispatch import (
    READ_SCALAR,
    Args,
    DispatchMode,
    Kwargs,
    Operator,
    modes_suspended,
    schema_of,
    tensors_in,
    tree_leaves,
)
from toolkit._runs.sizes import TensorSpec
from toolkit._runs.spec import OptimizerFactory, RunSpec
from toolkit._tracing.allocations import Allocations, Change
from toolkit._tracing.failures import explained
from toolkit._tracing.isolation.copies import Copier
from toolkit._tracing.isolation.fake import FakeSandbox, FakeTensor
from toolkit.errors import UnsupportedModelError

_ADVICE = "Pass a function that takes a list of parameters and returns a torch optimizer over those"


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


class _Recorder(DispatchMode):
    def __init__(self) -> None:
        self.allocations = Allocations()

    def dispatch(self, operator: Operator, args: Args, kwargs: Kwargs) -> object:
        if operator is READ_SCALAR and isinstance(args[0], FakeTensor) and args[0].is_floating_point():
            return 1.0  # a norm that scales the update, as in torch's Adafactor; it changes no size
        result = operator(*args, **kwargs)
        if not schema_of(operator).is_view:
            inputs = tensors_in((*args, *kwargs.values()))
            self.allocations.allocate(self.allocations.new_storages(inputs, tensors_in([result])))
        if isinstance(result, list | tuple) and isinstance(args[0], list | tuple):
            # A `foreach` operator holds its results for all parameters at once, those that were left out included.
            for source, output in zip(args[0], result, strict=False):
                source_block = self.allocations.block_of(source)
                self.set_copies(output, source_block.copies if source_block else 1)
        return result

    def set_copies(self, tensors: object, copies: int) -> None:
        for block in filter(None, map(self.allocations.block_of, tree_leaves(tensors))):
            block.copies = copies

    def take_changes(self) -> list[int]:
        events, self.allocations.events = self.allocations.events, []
        return [event.sign * event.block.size * event.block.copies for event in events if isinstance(event, Change)]


def trace_optimizer(run: RunSpec, trained: Sequence[TensorSpec]) -> OptimizerMemory:
    """`trained` has the shape and dtype of each parameter that the optimizer updates."""
    # A user's function may treat parameters by their position, or keep its state elsewhere, so it gets them all.
    kinds = [(spec, 1) for spec in trained] if callable(run.optimizer) else list(Counter(trained).items())
    make = run.optimizer if callable(run.optimizer) else _BY_NAME[run.optimizer]
    if run.optimizer == "adafactor":
        import transformers.optimization  # noqa: F401 (outside the sandbox, where it could not make real tensors)
    sandbox = FakeSandbox()

    def work() -> OptimizerMemory:
        parameters = [Parameter(sandbox.empty(spec.shape, getattr(torch, spec.dtype))) for spec, _ in kinds]
        for parameter in parameters:
            parameter.grad = torch.empty_like(parameter)
        with _Recorder() as recorder:
            optimizer = _over(parameters, make(parameters), run)
            if run.device.is_cuda:
                _use_cuda_defaults(optimizer)
            optimizer.step()  # the first step makes the state
            for parameter, (_, copies) in zip(parameters, kinds, strict=True):
                recorder.set_copies(optimizer.state.get(parameter), copies)
            state = sum(recorder.take_changes())
            optimizer.step()
            return OptimizerMemory(state, max(itertools.accumulate(recorder.take_changes(), initial=0)))

    with explained("step the optimizer", _ADVICE):
        return sandbox.run(work)


def _over(parameters: list[Parameter], optimizer: Optimizer, run: RunSpec) -> Optimizer:
    """The optimizer; or if the user's function ignored `parameters` and took its model's own, a copy that has ours.

    `lambda _: model.configure_optimizers()` does so. The original is never stepped, since it may be in use.
    """
    if not isinstance(optimizer, Optimizer):
        raise UnsupportedModelError(f"the optimizer function returned a {type(optimizer).__name__}. {_ADVICE}")
    held = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    if not set(parameters).isdisjoint(held):
        return optimizer
    unmatched = defaultdict(list)
    for parameter in parameters:
        unmatched[parameter.shape].append(parameter)
    with modes_suspended():
        ours = {id(real): unmatched[real.shape].pop() for real in held if real.requires_grad and unmatched[real.shape]}
    if not ours or run.lora is not None or (run.devices > 1 and run.sharding != "ddp"):
        raise UnsupportedModelError(
            "the optimizer function ignores the parameters that it is given, and those that it takes instead are not "
            f"the ones that this run would train. {_ADVICE}"
        )
    # The rest have no gradient, and are passed over. Tensors of the state, if it has one already, count as new.
    idle = Parameter(torch.empty(()))
    copy = Copier(
        lambda tensor: ours.get(id(tensor), idle) if isinstance(tensor, Parameter) else torch.ones_like(tensor)
    )
    twin: Optimizer = object.__new__(type(optimizer))
    # A scheduler replaces `step` on the instance, with a function that steps the original.
    vars(twin).update(
        copy({name: value for name, value in vars(optimizer).items() if name != "step" and "hook" not in name})
    )
    vars(twin).update({name: type(value)() for name, value in vars(optimizer).items() if name.endswith("hooks")})
    return twin


def _use_cuda_defaults(optimizer: Optimizer) -> None:
    """torch/optim/optimizer.py: left to choose, torch's optimizers loop on a CPU and use `foreach` on a GPU."""
    if isinstance(optimizer, torch.optim.Adafactor):  # it loops everywhere, to save memory
        return
    for group in optimizer.param_groups:
        if group.get("foreach", False) is None and not group.get("fused"):
            group["foreach"] = True
