"""Keeping a step's batches, so that after a fault they can be run again to find its module."""

from __future__ import annotations

import contextlib
import copy
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module

from toolkit._backends.torch.dispatch import Args, Kwargs, tree_leaves, tree_map_only
from toolkit._backends.torch.hooks import add_hooks
from toolkit._backends.transformers import configs_in
from toolkit._backends.wrappers import DATA_PARALLEL, unwrapped
from toolkit._tracing.isolation.sandbox import Sandbox
from toolkit.errors import NonFiniteError
from toolkit.params._health.search import searching
from toolkit.params._health.values import tensors_in

_T = TypeVar("_T")

# Keeping a batch keeps its memory. The latest always stays, and earlier ones of the same step within these limits.
_MOST_BYTES = 64 * 2**20
_MOST_BATCHES = 256
_CPU = torch.device("cpu")


class _PassState(NamedTuple):
    """What a pass depends on besides its arguments."""

    device: torch.device
    autocast: torch.dtype | None
    cpu_random_state: Tensor
    device_random_state: Tensor | None

    @classmethod
    def now(cls, device: torch.device) -> _PassState:
        kind = device.type
        casts = (kind == "cpu" or torch.amp.is_autocast_available(kind)) and torch.is_autocast_enabled(kind)
        autocast = torch.get_autocast_dtype(kind) if casts else None
        has_generator = kind in ("cuda", "xpu", "mps")
        state = torch.get_device_module(device).get_rng_state(device) if has_generator else None
        return cls(device, autocast, torch.get_rng_state(), state)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """For use in a sandbox, where the random state that is set is the sandbox's own."""
        torch.set_rng_state(self.cpu_random_state)
        if self.device_random_state is not None:
            torch.get_device_module(self.device).set_rng_state(self.device_random_state, self.device)
        with torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None), torch.enable_grad():
            yield


class _Batch(NamedTuple):
    function: Callable[..., object]
    args: Args
    kwargs: Kwargs
    conditions: _PassState | None  # compiled code cannot record them
    size: int


class BatchLog:
    """The calls that make up the present step, and the losses that the model returned from them.

    A whole model that version 0.1.0 saved under a monitor has `BatchLog()._on_call` and `._on_result` as hooks. So
    those names stay, in this file, and without a model they do nothing.
    """

    def __init__(self, model: Module | None = None) -> None:
        self._batches: deque[_Batch] = deque(maxlen=_MOST_BATCHES)
        self._losses: deque[Tensor] = deque(maxlen=_MOST_BATCHES)
        # Compiled code may only assign: if it appended, it would be compiled again for each length of the list.
        self._compiled_call: tuple[Args, Kwargs] | None = None
        self._compiled_loss: Tensor | None = None
        self._hooks = contextlib.ExitStack()
        self._is_recording = model is not None
        self.has_own_loss = False  # whether the calls are the user's, which end in the loss
        if model is not None:
            self._model = unwrapped(model, through=[DATA_PARALLEL])  # running DDP's wrapper is a collective
            add_hooks(self._model, self._hooks, before=self._on_call, after=self._on_result)

    def __reduce__(self) -> tuple[type[BatchLog], tuple[()]]:
        return BatchLog, ()

    def detach(self) -> None:
        self._hooks.close()

    def add(self, function: Callable[..., object], args: Args, kwargs: Kwargs) -> None:
        tensors = list(_tensors_in((*args, *kwargs.values())))
        device = next((tensor.device for tensor in tensors if not tensor.is_cpu), _CPU)
        size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        kept_args = tuple(map(_snapshot, args))
        kept_kwargs = {name: _snapshot(value) for name, value in kwargs.items()}
        self._batches.append(_Batch(function, kept_args, kept_kwargs, _PassState.now(device), size))
        while len(self._batches) > 1 and sum(batch.size for batch in self._batches) > _MOST_BYTES:
            self._batches.popleft()

    def losses(self) -> list[Tensor]:
        compiled = [] if self._compiled_loss is None else [self._compiled_loss]
        return [*self._losses, *compiled]

    def used_float16(self) -> bool:
        return any(batch.conditions and batch.conditions.autocast is torch.float16 for batch in self._batches)

    def clear(self) -> None:
        self._batches.clear()
        self._losses.clear()
        self._compiled_call = self._compiled_loss = None

    def find_fault(self, group: ProcessGroup | None) -> NonFiniteError | str:
        """The first fault in a second run of the batches, or why none was found. A collective over `group`."""
        batches = list(self._batches)
        if self._compiled_call is not None:
            batches.append(_Batch(self._model, *self._compiled_call, conditions=None, size=0))
        # A model may itself communicate, so all ranks make the same number of passes, and make each to its end.
        count = min(_from_all_ranks(len(batches), group))
        if not count:
            return "no call of the model was seen"
        faults: list[NonFiniteError] = []
        failure = None
        try:
            for batch in batches[-count:]:
                faults += _run_again(self._model, batch)
        except Exception as error:  # it must not take the place of the fault that is being explained
            failure = f"running the batch again failed with {type(error).__name__}: {error}"

        outcomes = _from_all_ranks(faults[0] if faults else failure, group)
        for rank, outcome in enumerate(outcomes):
            if isinstance(outcome, NonFiniteError):
                where = f"on rank {rank}, " if len(outcomes) > 1 else ""
                return NonFiniteError(f"{where}{outcome}", module=outcome.module)
        why_not = "running the batch again did not repeat the fault"
        if not self.has_own_loss:
            why_not = (
                "running the model again found no fault, and any loss that is computed outside the model was left out. "
                "To search that too in a loop of your own, call monitor.remember(compute_loss, batch) before each batch"
            )
        return next(filter(None, outcomes), why_not)

    def _on_call(self, module: Module, args: Args, kwargs: Kwargs) -> None:
        if not (self._is_recording and torch.is_grad_enabled()):
            return
        if torch.compiler.is_compiling():
            self._compiled_call = args, dict(kwargs)
        else:
            self.add(self._model, args, kwargs)

    def _on_result(self, module: Module, *arguments_and_output: object) -> None:
        output = arguments_and_output[-1]
        loss = output.get("loss") if isinstance(output, Mapping) else None
        if not (self._is_recording and isinstance(loss, Tensor) and loss.requires_grad):
            return
        if torch.compiler.is_compiling():
            self._compiled_loss = loss  # even `detach` would make the hook a graph to compile
        else:
            self._losses.append(loss.detach())


def _run_again(model: Module, batch: _Batch) -> list[NonFiniteError]:
    """The faults in a pass of a copy of the model."""
    sandbox = Sandbox(lone_draw=None)
    faults: list[NonFiniteError] = []

    def work(model: Module, function: Callable[..., object], args: Args, kwargs: Kwargs) -> None:
        for config in configs_in(model):
            vars(config)["use_cache"] = False
        for module in model.modules():  # in training mode, synchronised batch norm would wait for the other ranks
            module.training &= not isinstance(module, torch.nn.SyncBatchNorm)
        args, kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
        with searching(model, faults.append):
            with contextlib.nullcontext() if batch.conditions is None else batch.conditions.restored():
                loss = _loss_in(function(*args, **kwargs))
            if loss is not None:
                sandbox.backward([loss.float().mean()])

    sandbox.run(work, model, batch.function, batch.args, batch.kwargs)
    return faults


def _tensors_in(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif value is not None:
            # torch looks inside a dict, but not inside another mapping, such as a tokenizer's `BatchEncoding`.
            leaves = tree_leaves(dict(value) if isinstance(value, UserDict) else value)
            yield from (leaf for leaf in leaves if isinstance(leaf, Tensor))


def _snapshot(argument: object) -> object:
    """A step may change its batch, as by `batch.pop("labels")`. The copy shares the tensors."""
    is_plain_container = type(argument) in (dict, list) or isinstance(argument, UserDict)
    return copy.copy(argument) if is_plain_container else argument


def _loss_in(output: object) -> Tensor | None:
    """Where the loss is computed outside the model, the first output with a gradient stands in for it."""
    results = [(label, tensor) for label, tensor in tensors_in(output) if tensor.requires_grad]
    losses = [tensor for label, tensor in results if label == "loss"]
    if losses:
        return losses[0]
    return results[0][1] if results else None


def _from_all_ranks(value: _T, group: ProcessGroup | None) -> list[_T]:
    values = [value]
    if group is not None:
        values *= group.size()
        torch.distributed.all_gather_object(values, value, group)
    return values
