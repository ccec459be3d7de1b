"""The allocation timeline: when each fake tensor's memory is taken, and when it is given back.

Nothing is predicted here. The step really runs, so Python's reference counts, autograd's saved tensors and
checkpointing decide how long each tensor lives, as they do in a real step. Each storage that an operator returns is
noted as an allocation, and a weak reference to it notes its release. Holding any strong reference to a tensor would
therefore change the result.

A step under a dispatch mode differs from a real one in one way: autograd then never reuses a buffer. Where it would
have, the new allocation and the old one's release are struck out again.
"""

import weakref
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from toolkit._backends.torch.dispatch import Operator
from toolkit._backends.torch.nn import is_view
from toolkit._runs.sizes import TensorSpec
from toolkit._tracing.isolation.fake import FakeTensor

aten = torch.ops.aten

# In a real backward pass these write into their first term. Autograd adds one gradient to another so when nothing else
# holds the first (torch/csrc/autograd/input_buffer.cpp). The gradients of gather, topk, index_select and indexing are
# written so into new zeros (aten/src/ATen/native/TensorAdvancedIndexing.cpp).
_SUMS_IN_PLACE = {
    aten.add.Tensor,
    aten.scatter_add.default,
    aten.scatter.src,
    aten.index_add.default,
    aten.index_put.default,
}

# Reductions that first compute every element (aten/src/ATen/native/Loss.cpp, ReduceOps.cpp). Each with how many tensors
# like its input it takes for a moment, and whether its result is a view that keeps one more alive.
_SCRATCH = {
    "aten.mse_loss": (1, True),
    "aten.smooth_l1_loss": (1, True),
    "aten.huber_loss": (1, False),
    "aten.binary_cross_entropy": (0, True),
    "aten.binary_cross_entropy_with_logits": (2, False),
    "aten.logsumexp": (1, False),
}


@dataclass(eq=False, slots=True)
class Block:
    """The memory behind a tensor and all its views."""

    size: int
    owner: object  # what was running as it was allocated
    is_gradient: bool = False  # of a parameter
    copies: int = 1  # in the optimizer's step, how many parameters of this shape it stands for


class Change(NamedTuple):
    block: Block
    sign: int  # 1 as it is allocated, and -1 as it is freed


Event = Change | TensorSpec
"""A spec says that a parameter's gradient is complete. What becomes of it then depends on the sharding."""


class Allocations:
    """Appends to `events`, which the caller may replace with another list as the step goes on."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.owner: object = None
        self._blocks: dict[int, Block] = {}  # those that are alive, by the id of their storage
        self._references: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._last_sum: tuple[int, int] | None = None  # the storages of its first term and of its result

    def block_of(self, tensor: object) -> Block | None:
        return self._blocks.get(_key(tensor)) if isinstance(tensor, FakeTensor) else None

    def new_storages(self, inputs: list[Tensor], outputs: list[Tensor]) -> list[torch.UntypedStorage]:
        old = {_key(tensor) for tensor in inputs if isinstance(tensor, FakeTensor)}
        storages = {_key(tensor): tensor for tensor in outputs if isinstance(tensor, FakeTensor)}
        return [
            fake.meta.untyped_storage() for key, fake in storages.items() if key not in old and key not in self._blocks
        ]

    def allocate(self, storages: list[torch.UntypedStorage]) -> int:
        """Returns the bytes."""
        for storage in storages:
            key = id(storage)
            self._blocks[key] = Block(storage.nbytes(), self.owner)
            self._references[key] = weakref.ref(storage, lambda _, key=key: self._free(key))  # type: ignore[misc]
            self.events.append(Change(self._blocks[key], 1))
        return sum(storage.nbytes() for storage in storages)

    def add_scratch(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Call after `allocate`, for what a kernel takes without returning it."""
        if name in _SCRATCH and (result := self.block_of(outputs[0])) and outputs[0].numel() < inputs[0].numel():
            copies, is_kept = _SCRATCH[name]
            result.size += is_kept * inputs[0].nbytes
            scratch = Block(copies * inputs[0].nbytes, self.owner)
            self.events += [Change(scratch, 1), Change(scratch, -1)]

    def note_operator(self, operator: Operator | None, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Call after each operator of the backward pass, and with None before the next."""
        self._last_sum = None
        if operator in _SUMS_IN_PLACE and not torch.is_grad_enabled():
            first, result = inputs[0], outputs[0]
            if self.block_of(first) and not is_view(first) and first.nbytes == result.nbytes:
                self._last_sum = _key(first), _key(result)

    def close(self) -> None:
        self._references.clear()

    def _free(self, key: int) -> None:
        block = self._blocks.pop(key)
        if self._last_sum is not None and key == self._last_sum[0]:
            # The term dies at once, so a real run would have written the sum into its memory.
            _, result = self._last_sum
            self._last_sum = None
            self.events.remove(Change(self._blocks[result], 1))
            self._blocks[result] = block
        elif block.is_gradient and self.events and isinstance(self.events[-1], TensorSpec):
            # The block became the complete gradient, and never lay beside it. torch 2.6 lets go of it only afterwards.
            self.events.insert(-1, Change(block, -1))
        else:
            self.events.append(Change(block, -1))


def _key(fake: Tensor) -> int:
    return id(fake.meta.untyped_storage())  # type: ignore[attr-defined]
