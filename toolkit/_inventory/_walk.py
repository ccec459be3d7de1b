"""The walk over a module and its children.

Each module's own tensors are added by one of two routes. `_add_any` asks every back end and quantiser about them.
`_add_plain` is many times faster for a module that has none of their marker attributes, as most do. It creates no
object per tensor, because once transformers is imported, garbage collection would cost more than the walk itself.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from fractions import Fraction
from typing import TYPE_CHECKING

from toolkit._backends import deepspeed
from toolkit._backends.torch import fsdp
from toolkit._backends.torch.nn import own_buffers, own_children, own_parameters, quick_storage_id
from toolkit._backends.wrappers import TRANSPARENT_KEYS, is_wrapper
from toolkit._base.dtype_names import dtype_name
from toolkit._base.imports import is_module, is_tensor
from toolkit._inventory import _packing
from toolkit._inventory._declared import DECLARING_KEYS, Shape
from toolkit._inventory._entry import Entry, Inventory, entry_for, named_entry
from toolkit._inventory._experts import active_fraction, is_experts, is_table_of_experts
from toolkit._inventory._layer import Layer
from toolkit._inventory._storage import discount_overlaps
from toolkit._inventory._unexplained import flag_unexplained

if TYPE_CHECKING:
    import torch
    from torch import Tensor
    from torch.nn import Module

# Attributes that other libraries set on a parameter or a module when there is more to it than torch shows.
_PARAMETER_MARKS = deepspeed.PARAMETER_MARKS | fsdp.PARAMETER_MARKS
_MODULE_MARKS = fsdp.MODULE_MARKS | _packing.MODULE_MARKS | DECLARING_KEYS
_PLAIN_DTYPES = ("float64", "float32", "float16", "bfloat16")


def inventory(model: Module) -> Inventory:
    """Every parameter of `model`, under the names that it has without wrappers."""
    if not is_module(model):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    walk = _Walk()
    walk.visit(model, "")
    return walk.finish()


class _PlainKinds(dict[tuple[Shape, "torch.dtype", bool], Entry | None]):
    """The entry that plain tensors share, by their shape, dtype and `requires_grad`; None if they are not plain."""

    def __missing__(self, key: tuple[Shape, torch.dtype, bool]) -> Entry | None:
        shape, dtype, trainable = key
        numel = math.prod(shape)
        size = numel * dtype.itemsize
        kind = Entry("", None, shape, numel, dtype_name(dtype), size, size, trainable)
        self[key] = kind if numel and kind.dtype in _PLAIN_DTYPES else None
        return self[key]


class _Walk:
    def __init__(self) -> None:
        import torch

        # These four have an item for each name.
        self._names: list[str] = []
        self._tensors: list[Tensor] = []
        self._kinds: list[Entry] = []
        self._storages: list[int | None] = []
        # For each name that took the slow route, by its index in those lists: a key that is equal for tied names.
        self._identities: dict[int, Hashable] = {}
        self._buffers: dict[int, Entry] = {}
        self._idle_fractions: dict[range, Fraction] = {}  # by the indices of each block's experts
        self._dense_experts: list[str] = []
        self._modules: dict[str, Module] = {}
        self._ancestors: list[Module] = []
        self._in_experts = False
        # What the FSDP1 wrappers seen so far have flattened, by the id of the module that it came from.
        self._flattened: dict[int, dict[str, fsdp.FlatShard]] = defaultdict(dict)
        self._plain_kinds = _PlainKinds()
        self._plain_type = torch.nn.Parameter
        self._linear_type = torch.nn.Linear
        self._storage_id = quick_storage_id()

    def visit(self, module: Module, prefix: str) -> None:
        self._modules[prefix] = module  # a wrapper gives way to the module inside it
        parameters = own_parameters(module)
        if type(module) is self._linear_type:  # it declares a shape, but a weight of plain floats always explains that
            is_unmarked = len(parameters) == 2 and parameters.get("weight") is not None
        else:
            is_unmarked = vars(module).keys().isdisjoint(_MODULE_MARKS)
        may_be_plain = is_unmarked and not self._flattened and not own_buffers(module)
        if not (may_be_plain and (not parameters or self._add_plain(parameters, prefix))):
            layer = self._add_any(module, prefix)
            if layer.covers_children:
                return
        children = own_children(module)
        if not children:
            return
        self._ancestors.append(module)
        routes = "num_experts" in vars(module)
        for key, child in children.items():
            if child is None or child in self._ancestors:
                continue
            only_wraps = key in TRANSPARENT_KEYS and is_wrapper(module, key)  # the first test saves most calls
            child_prefix = prefix if only_wraps else f"{prefix}{key}."
            if (is_experts(key, child) or (routes and is_table_of_experts(child, module))) and not self._in_experts:
                self._visit_experts(child, child_prefix)
            else:
                self.visit(child, child_prefix)
        self._ancestors.pop()

    def finish(self) -> Inventory:
        self._find_ties()
        buffers = list(self._buffers.values())
        discount_overlaps(buffers)
        idle = Fraction(0)
        for indices, fraction in self._idle_fractions.items():
            kinds = self._kinds[indices.start : indices.stop]
            idle += fraction * sum([kind.numel for kind in kinds if kind.tied_to is None])
        buffer_bytes = sum(entry.bytes for entry in buffers)
        dense = tuple(self._dense_experts)
        return Inventory(self._names, self._tensors, self._kinds, buffer_bytes, round(idle), dense, self._modules)

    def _visit_experts(self, experts: Module, prefix: str) -> None:
        start = len(self._names)
        self._in_experts = True
        self.visit(experts, prefix)
        self._in_experts = False
        active = active_fraction(experts, self._ancestors)
        self._idle_fractions[range(start, len(self._names))] = 1 - active
        if active == 1:
            self._dense_experts.append(prefix.removesuffix("."))

    def _add_plain(self, parameters: Mapping[str, Tensor | None], prefix: str) -> bool:
        """Add a module's parameters if all are dense, unmarked floats, and say whether they were."""
        start = len(self._names)
        for key, tensor in parameters.items():
            if tensor is None:
                continue
            if type(tensor) is not self._plain_type or not _PARAMETER_MARKS.isdisjoint(tensor.__dict__):
                break
            kind = self._plain_kinds[tensor.shape, tensor.dtype, tensor.requires_grad]
            if kind is None:
                break
            try:
                self._storages.append(self._storage_id(tensor))
            except NotImplementedError:  # it is sparse
                break
            self._names.append(prefix + key)
            self._tensors.append(tensor)
            self._kinds.append(kind)
        else:
            return True
        del self._names[start:], self._tensors[start:], self._kinds[start:], self._storages[start:]
        return False

    def _add_any(self, module: Module, prefix: str) -> Layer:
        flat = fsdp.flat_parameter(module)
        if flat is not None:
            for owner, key, shard in fsdp.flat_members(flat):
                self._flattened[id(owner)].setdefault(key, shard)
        shards = self._flattened.get(id(module), {})

        layer = Layer(module, prefix)
        for key, shard in shards.items():
            layer.parameters[key] = entry_for(prefix + key, shard.parameter, shard)
        for key, tensor in own_parameters(module).items():
            if tensor is not None and tensor is not flat and key not in shards:
                layer.parameters[key] = entry_for(prefix + key, tensor)
        for key, tensor in own_buffers(module).items():
            if tensor is not None:
                layer.buffers[key] = entry_for(prefix + key, tensor)
        for unpack in _packing.PACKINGS:
            unpack(layer)
        flag_unexplained(layer)

        for key, entry in layer.parameters.items():
            # The members of a flat parameter may all have it as their tensor, so their shards tell them apart.
            identity = id(shards.get(key, entry.tensor)) if is_tensor(entry.tensor) else (id(module), key)
            self._identities[len(self._names)] = identity
            self._names.append(entry.name)
            self._tensors.append(entry.tensor)
            self._kinds.append(entry)
            self._storages.append(entry.storage)
        for entry in layer.buffers.values():
            self._buffers.setdefault(id(entry.tensor), entry)
        return layer

    def _find_ties(self) -> None:
        """Mark each later name of a parameter, and count shared storage once."""
        identities = self._identities
        if len(set(self._storages)) < len(self._storages):
            uses = Counter(self._storages)
            for index, storage in enumerate(self._storages):
                if uses[storage] > 1 and index not in identities:
                    entry = named_entry(self._kinds[index], self._names[index], self._tensors[index])
                    entry.storage = storage
                    self._kinds[index] = entry
                    identities[index] = id(entry.tensor)
        originals: dict[Hashable, Entry] = {}
        for index in sorted(identities):
            entry = self._kinds[index]
            original = originals.setdefault(identities[index], entry)
            if original is not entry:
                entry.tied_to = original
        discount_overlaps(list(originals.values()))
