"""The observer that writes down every allocation of a step, and its end."""

import contextlib
import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from toolkit._backends.torch.dispatch import TorchDispatchMode, tree_leaves
from toolkit._backends.torch.nn import is_view, storage_id
from toolkit._tracing.folding import Span
from toolkit._tracing.phantoms import Phantom

aten = torch.ops.aten

# In a real backward pass these write into their first term, but never under a dispatch mode. Autograd adds one gradient
# to another so when nothing else holds the first (torch/csrc/autograd/input_buffer.cpp). The gradients of gather, topk,
# index_select and indexing are written so into new zeros (aten/src/ATen/native/TensorAdvancedIndexing.cpp).
_SUMS_IN_PLACE = {
    aten.add.Tensor,
    aten.scatter_add.default,
    aten.scatter.src,
    aten.index_add.default,
    aten.index_put.default,
}


@dataclass(eq=False)
class Block:
    """The memory behind a tensor and all its views."""

    size: int
    born: Span | None
    is_gradient: bool = False  # of a parameter
    copies: int = 1  # in the optimizer's step, how many parameters of this shape it stands for


class Change(NamedTuple):
    block: Block
    sign: int  # 1 as it is allocated, and -1 as it is freed


class GradientReady(NamedTuple):
    """A parameter's gradient is complete. The runner frees it here; what a real run does depends on its sharding."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass
class Stretch:
    """A run of events in one layer, or between layers."""

    span: Span | None
    backward: bool
    events: list[Change | GradientReady] = field(default_factory=list)


class Allocations(TorchDispatchMode):
    """Follows the storage of each phantom that an operator makes, with a weak reference."""

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        self.stretches = [Stretch(None, backward=False)]
        self._blocks: dict[int, Block] = {}  # those that are alive, by the id of their storage
        self._is_layer_over = False

    def block_of(self, tensor: Tensor) -> Block | None:
        return self._blocks.get(storage_id(tensor.meta)) if isinstance(tensor, Phantom) else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.is_view and func is not aten.lift_fresh.default:
            return result
        outputs = [value for value in tree_leaves(result) if isinstance(value, Phantom)]
        if outputs:
            inputs = {storage_id(value.meta) for value in tree_leaves((args, kwargs)) if isinstance(value, Phantom)}
            for output in outputs:
                key = storage_id(output.meta)
                if key not in inputs and key not in self._blocks:
                    self._allocate(key, output.meta.untyped_storage())
        return result

    def _allocate(self, key: int, storage: torch.UntypedStorage) -> None:
        # A layer's stretch lasts until the next allocation, since its input is freed only after it has returned.
        if self._is_layer_over:
            self._begin(None)
        block = self._blocks[key] = Block(storage.nbytes(), self.stretches[-1].span)
        self.stretches[-1].events.append(Change(block, 1))
        weakref.finalize(storage, self._free, key)

    def _free(self, key: int) -> None:
        self.stretches[-1].events.append(Change(self._blocks.pop(key), -1))

    def _begin(self, span: Span | None) -> None:
        self.stretches.append(Stretch(span, self.stretches[-1].backward))
        self._is_layer_over = False


class StepAllocations(Allocations):
    """`Allocations` as an observer of `run_step` and a listener of `Folding`."""

    def __init__(self, model: Module) -> None:
        super().__init__()
        self._model = model
        self._ready: set[int] = set()
        self._last_sum: tuple[int, int] | None = None  # the storages of its first term and of its result

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        for parameter in self._model.parameters():
            if parameter.requires_grad:  # these are the runner's aliases, and their hooks go with them
                parameter.register_hook(self._mark_gradient)
                parameter.register_post_accumulate_grad_hook(self._note_ready)
        with self:
            yield
        self.end_layer()

    def begin_backward(self) -> None:
        self._begin(None)
        self.stretches[-1].backward = True

    def enter(self, span: Span | None) -> None:
        if span is None:
            self._is_layer_over = True
        else:
            self._begin(span)

    def end_layer(self) -> None:
        """Say that what is freed from here on is not the last layer's doing."""
        self._begin(None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._last_sum = None
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func in _SUMS_IN_PLACE and self.stretches[-1].backward and not torch.is_grad_enabled():
            first = args[0]
            if self.block_of(first) and not is_view(first) and first.nbytes == result.nbytes:
                self._last_sum = storage_id(first.meta), storage_id(result.meta)
        return result

    def _free(self, key: int) -> None:
        events = self.stretches[-1].events
        if self._last_sum is not None and key == self._last_sum[0]:
            # The term dies at once, so a real run would have written the sum into its memory.
            _, result = self._last_sum
            self._last_sum = None
            events.remove(Change(self._blocks[result], 1))
            self._blocks[result] = self._blocks.pop(key)
        elif self._blocks[key].is_gradient and events and isinstance(events[-1], GradientReady):
            # The block became the complete gradient, and never lay beside it. torch 2.6 lets go of it only afterwards.
            events.insert(-1, Change(self._blocks.pop(key), -1))
        else:
            super()._free(key)

    def _mark_gradient(self, gradient: Tensor | None) -> None:
        block = None if gradient is None else self.block_of(gradient)
        if block is not None:
            block.is_gradient = True

    def _note_ready(self, parameter: Tensor) -> None:
        if id(parameter) not in self._ready:  # reentrant checkpointing completes a shared weight's gradient twice
            self._ready.add(id(parameter))
            self.stretches[-1].events.append(GradientReady(tuple(parameter.shape), parameter.dtype))
