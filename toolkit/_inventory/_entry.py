"""What the walk records of each tensor, and of the whole model."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from toolkit._backends import deepspeed
from toolkit._backends.torch import fsdp
from toolkit._backends.torch.dtensor import DTensorShard
from toolkit._backends.torch.nn import components, storage_id
from toolkit._base.dtype_names import dtype_name
from toolkit._base.imports import is_dtensor

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module


class Shard(Protocol):
    """This rank's part of a parameter that is spread over ranks. Its methods do not communicate."""

    shape: tuple[int, ...]  # of the whole parameter

    def weight(self) -> Tensor:
        """The elements held here, in any shape and without padding."""

    def gradient(self) -> Tensor | None:
        """The same of the gradient; `None` if there is none, or none of it is here."""


@dataclass(slots=True, eq=False)
class Entry:
    """One name of one parameter. `shape` and `numel` are unsharded and unpacked."""

    name: str
    tensor: Any
    shape: tuple[int, ...]
    numel: int
    dtype: str
    bytes: int
    local_bytes: int
    trainable: bool
    storage: int | None = None  # identifies the memory of a plain tensor, where others may view it too
    shard: Shard | None = None
    packed: bool = False  # the stored values are codes, not weights
    unknown: bool = False  # `numel` is what is stored, which may not be what it stands for
    tied_to: Entry | None = None  # the first name of the same parameter, if this is a later one

    @property
    def original(self) -> Entry:
        """The same entry for all the names of a tied parameter."""
        return self.tied_to or self

    @property
    def local_weight(self) -> Tensor:
        return self.shard.weight() if self.shard else self.tensor

    def unpack(self, shape: tuple[int, ...], dtype: str) -> None:
        """Record what the stored codes stand for."""
        self.shape = shape
        self.numel = math.prod(shape)
        self.dtype = dtype
        self.packed = True

    def add_bytes(self, size: int) -> None:
        """Add bytes that every rank holds, such as those of scales."""
        self.bytes += size
        self.local_bytes += size


@dataclass(frozen=True)
class Inventory:
    """A model's parameters. The three lists have an item for each name, in the model's order.

    Most parameters are plain, and differ only in name from many others. Those share one nameless entry in `kinds`,
    which is enough for a count or a table and saves an object for each. `entries` builds the named ones on demand.
    """

    names: list[str]
    tensors: list[Tensor]
    kinds: list[Entry]
    buffer_bytes: int = 0
    idle: int = 0  # elements in the experts that one token is not routed to
    dense_experts: tuple[str, ...] = ()  # the modules of experts for which no `top_k` was found, so that none is idle
    modules: dict[str, Module] = field(default_factory=dict)  # by the prefix of their own names, such as `layers.0.`

    def entry(self, position: int) -> Entry:
        """One of `entries`, without the cost of the others."""
        return named_entry(self.kinds[position], self.names[position], self.tensors[position])

    @cached_property
    def entries(self) -> list[Entry]:
        """An entry of its own for each name, every name of a tied parameter included."""
        return list(map(named_entry, self.kinds, self.names, self.tensors))

    @cached_property
    def parameters(self) -> list[Entry]:
        """Each parameter once."""
        return [entry for entry in self.entries if entry.tied_to is None]

    @cached_property
    def tally(self) -> dict[Entry, int]:
        """How many parameters there are of each kind."""
        return {kind: count for kind, count in Counter(self.kinds).items() if kind.tied_to is None}

    @property
    def total(self) -> int:
        return sum([kind.numel * count for kind, count in self.tally.items()])

    @property
    def active(self) -> int:
        return self.total - self.idle

    @property
    def unknown(self) -> tuple[str, ...]:
        return tuple([kind.name for kind in self.tally if kind.unknown])


def named_entry(kind: Entry, name: str, tensor: Tensor) -> Entry:
    """A named copy of a shared `kind`, or `kind` itself if it already belongs to one parameter."""
    if kind.tensor is not None:
        return kind
    return Entry(name, tensor, kind.shape, kind.numel, kind.dtype, kind.bytes, kind.local_bytes, kind.trainable)


def entry_for(name: str, tensor: Tensor, shard: Shard | None = None) -> Entry:
    """The entry for one tensor as stored: unsharded, but not yet unpacked."""
    import torch

    entry = empty_entry(name, tensor, dtype_name(tensor.dtype), trainable=tensor.requires_grad)
    if torch.nn.parameter.is_lazy(tensor):
        entry.unknown = True
        return entry
    entry.shard = shard or _find_shard(tensor)
    entry.shape = entry.shard.shape if entry.shard else tuple(tensor.shape)
    entry.numel = math.prod(entry.shape)

    entry.unknown = deepspeed.may_be_part(tensor)
    local = entry.local_weight
    entry.local_bytes = stored_bytes(local)
    if local.numel():  # scale up what is here, since a quantised or sparse tensor is not as large as its dtype says
        entry.bytes = entry.local_bytes * entry.numel // local.numel()
    else:
        entry.bytes = entry.numel * tensor.element_size()

    if entry.shard is None:
        entry.unknown |= fsdp.is_flattened(tensor)  # the caller passed a module from inside the FSDP1 wrapper
        is_plain = components(tensor)[0] is tensor
        entry.storage = storage_id(tensor) if is_plain else None
    return entry


def empty_entry(name: str, value: object, dtype: str, *, trainable: bool = False) -> Entry:
    """An entry of no size, for the caller to fill in."""
    return Entry(name, value, shape=(), numel=0, dtype=dtype, bytes=0, local_bytes=0, trainable=trainable)


def stored_bytes(tensor: Tensor) -> int:
    if tensor.is_quantized:  # one of torch.ao's, whose 4-bit elements claim a byte each
        return tensor.untyped_storage().nbytes()
    return sum(part.numel() * part.element_size() for part in components(tensor))


def _find_shard(tensor: Tensor) -> Shard | None:
    shard = deepspeed.find_shard(tensor)
    if shard is None and is_dtensor(tensor):
        return DTensorShard(tensor)
    return shard
