"""An optimizer's state and temporaries, from stepping it on fake tensors: one parameter of each shape."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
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
from toolkit._runs.sharding import Strategy
from toolkit._runs.sizes import TensorSpec
from toolkit._runs.spec import RunSpec
from toolkit._tracing.allocations import Allocations, Change
from toolkit._tracing.failures import explained
from toolkit._tracing.isolation.copies import Copier
from toolkit._tracing.isolation.fake import FakeSandbox, FakeTensor
from toolkit.errors import UnsupportedModelError

_ADVICE = "Pass a function that takes a list of parameters and returns a torch optimizer over those"


class OptimizerTrace(NamedTuple):
    state: int
    temporaries: int  # the most that a step adds
    traffic: int  # the bytes that a step reads and writes


class _Bitsandbytes(Optimizer):
    """The state of one of bitsandbytes' optimizers (bitsandbytes/optim/optimizer.py), whose step is in place.

    `name` is `Trainer`'s for it, or its class's. `embeddings` keep float32 moments, as `Trainer` arranges.
    """

    SMALLEST = 4096  # a parameter with fewer elements keeps float32 moments
    BLOCK = 256  # elements that share one float32 scale

    def __init__(self, parameters: Iterable[Tensor], name: str, embeddings: Collection[Tensor] = ()) -> None:
        super().__init__(parameters, {})
        moments = 3 if "ademamix" in name else 2 if re.search("adam|lamb", name) else 1
        for parameter in self.param_groups[0]["params"]:
            count = parameter.numel()
            is_8bit = "8bit" in name and count >= self.SMALLEST and parameter not in embeddings
            size = count + 4 * math.ceil(count / self.BLOCK) if is_8bit else 4 * count
            self.state[parameter]["moments"] = torch.empty(moments, size, dtype=torch.uint8)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        pass


def _adafactor(parameters: list[Parameter]) -> Optimizer:
    """As `Trainer` makes it for optim="adafactor"."""
    from transformers.optimization import Adafactor

    return Adafactor(parameters, lr=1e-3, scale_parameter=False, relative_step=False)


_BY_NAME: dict[str, Callable[[list[Parameter]], Optimizer]] = {
    "adamw": lambda parameters: AdamW(parameters, fused=True),
    "adamw_foreach": lambda parameters: AdamW(parameters, foreach=True),
    "adafactor": _adafactor,
    "sgd": SGD,
}


class _Recorder(DispatchMode):
    def __init__(self) -> None:
        self.allocations = Allocations()
        self.traffic = 0

    def dispatch(self, operator: Operator, args: Args, kwargs: Kwargs) -> object:
        if operator is READ_SCALAR and isinstance(args[0], FakeTensor) and args[0].is_floating_point():
            return 1.0  # a norm that scales the update, as in torch's Adafactor; it changes no size
        result = operator(*args, **kwargs)
        if not schema_of(operator).is_view:
            inputs = tensors_in((*args, *kwargs.values()))
            self.allocations.allocate(self.allocations.new_storages(inputs, tensors_in([result])))
            written = schema_of(operator).written_tensors(args, kwargs) or tensors_in([result])
            self.traffic += sum(tensor.nbytes for tensor in (*inputs, *written))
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


class _Kind(NamedTuple):
    spec: TensorSpec  # of what this device updates
    whole_shape: tuple[int, ...] | None  # of the parameter that it is a shard of; None for DeepSpeed's flat one
    is_embedding: bool


def trace_optimizer(strategy: Strategy) -> OptimizerTrace:
    run, sandbox = strategy.run, FakeSandbox()
    # A user's function may treat parameters by their position, so it gets them all.
    kinds = [(kind, 1) for kind in _kinds(strategy)] if callable(run.optimizer) else Counter(_kinds(strategy)).items()
    if run.optimizer == "adafactor":
        import transformers.optimization  # noqa: F401 (outside the sandbox, where it could not make real tensors)

    def work() -> OptimizerTrace:
        parameters = {
            Parameter(sandbox.empty(kind.spec.shape, getattr(torch, kind.spec.dtype))): kind for kind, _ in kinds
        }
        for parameter in parameters:
            parameter.grad = torch.empty_like(parameter)
        with _Recorder() as recorder:
            optimizers = _make(run, parameters)
            copies: dict[Tensor, int] = dict(zip(parameters, (count for _, count in kinds), strict=True))
            for optimizer in optimizers:
                if callable(run.optimizer) and type(optimizer).__module__.startswith("torch.optim."):
                    copies |= _keep_one_of_each_kind(optimizer, parameters)
                _prepare(optimizer, run)
                optimizer.step()  # the first step makes the state
                for weight, count in copies.items():
                    recorder.set_copies(optimizer.state.get(weight), count)
            state = sum(recorder.take_changes())
            recorder.traffic = 0
            for optimizer in optimizers:
                optimizer.step()
            stepped = [held for optimizer in optimizers for held in _held_by(optimizer) if held in copies]
            whole = sum(held.nbytes * copies[held] for held in stepped)
            traffic = recorder.traffic * whole // max(1, sum(held.nbytes for held in stepped))
            temporaries = max(itertools.accumulate(recorder.take_changes(), initial=0))
            return OptimizerTrace(state, temporaries, traffic or 2 * state + 3 * whole)  # a stand-in runs no operator

    with explained("step the optimizer", _ADVICE):
        return sandbox.run(work)


def _kinds(strategy: Strategy) -> Iterator[_Kind]:
    if strategy.run.uses_deepspeed:
        yield _Kind(strategy.optimized()[0], None, False)
        return
    embeddings = Counter(strategy.sizes.embedding_shapes)  # an untied head has the same shape, and comes later
    for spec, whole in zip(strategy.optimized(), strategy.trained, strict=True):
        embeddings[whole.shape] -= 1
        yield _Kind(spec, whole.shape, embeddings[whole.shape] >= 0)


def _make(run: RunSpec, parameters: dict[Parameter, _Kind]) -> list[Optimizer]:
    if not callable(run.optimizer):
        if run.optimizer in _BY_NAME:
            return [_BY_NAME[run.optimizer](list(parameters))]
        embeddings = {parameter for parameter, kind in parameters.items() if kind.is_embedding}
        return [_Bitsandbytes(list(parameters), run.optimizer, embeddings)]
    made = run.optimizer(list(parameters))
    unmatched = defaultdict(list)
    for parameter, kind in parameters.items():
        unmatched[kind.whole_shape].append(parameter)
    optimizers = []
    for optimizer in made if isinstance(made, list | tuple) else [made]:
        if not isinstance(optimizer, Optimizer):
            raise UnsupportedModelError(f"the optimizer function returned a {type(optimizer).__name__}. {_ADVICE}")
        if parameters.keys().isdisjoint(_held_by(optimizer)):
            optimizer = _copy_over(unmatched, optimizer, run)
        if type(optimizer).__module__.startswith("bitsandbytes."):
            name = f"{type(optimizer).__name__.lower()} {vars(optimizer)['args'].optim_bits}bit"
            optimizer = _Bitsandbytes([held for held in _held_by(optimizer) if held in parameters], name)
        optimizers.append(optimizer)
    return optimizers


def _keep_one_of_each_kind(optimizer: Optimizer, kinds: dict[Parameter, _Kind]) -> dict[Tensor, int]:
    """torch's own optimizers treat like parameters alike. Returns how many each that is kept stands for."""
    counts: Counter[Tensor] = Counter()
    for group in optimizer.param_groups if not optimizer.state else ():
        firsts: dict[_Kind, Parameter] = {}
        counts.update(firsts.setdefault(kinds[held], held) for held in group["params"] if held in kinds)
        group["params"] = list(firsts.values())
    return counts


def _held_by(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def _copy_over(
    unmatched: dict[tuple[int, ...] | None, list[Parameter]], optimizer: Optimizer, run: RunSpec
) -> Optimizer:
    """A copy of an optimizer over a model's own parameters, which has ours of the same shapes in their places.

    A trainer makes such an optimizer, and so does `lambda _: model.configure_optimizers()`. The original is never
    stepped, since it may be in use.
    """
    ours = {}
    with modes_suspended():
        for real in _held_by(optimizer):
            candidates = unmatched[None] or unmatched[tuple(real.shape)]
            if real.requires_grad and candidates:
                ours[id(real)] = candidates.pop(0)
    if not ours or run.lora is not None:
        raise UnsupportedModelError(
            "the optimizer function ignores the parameters that it is given, and those that it takes instead are not "
            f"the ones that this run would train. {_ADVICE}"
        )
    # The rest have no gradient, and are passed over.
    idle = Parameter(torch.empty(()))
    copy = Copier(
        lambda tensor: ours.get(id(tensor), idle) if isinstance(tensor, Parameter) else torch.ones_like(tensor)
    )
    twin: Optimizer = object.__new__(type(optimizer))
    # A scheduler replaces `step` on the instance, with a function that steps the original.
    kept = {name: value for name, value in vars(optimizer).items() if name != "step" and "hook" not in name}
    if optimizer.state and type(optimizer) is not torch.optim.Adagrad:  # which alone makes its state at once
        kept["state"] = defaultdict(dict)
    vars(twin).update(copy(kept))
    vars(twin).update({name: type(value)() for name, value in vars(optimizer).items() if name.endswith("hooks")})
    return twin


def _prepare(optimizer: Optimizer, run: RunSpec) -> None:
    if callable(getattr(optimizer, "train", None)):  # a schedule-free one has modes
        optimizer.train()  # type: ignore[attr-defined]
    # torch/optim/optimizer.py: left to choose, torch's optimizers use `foreach` on a GPU. Adafactor loops everywhere.
    if not run.device.is_cuda or isinstance(optimizer, torch.optim.Adafactor):
        return
    for group in optimizer.param_groups:
        if group.get("foreach", False) is None and not group.get("fused"):
            group["foreach"] = True
