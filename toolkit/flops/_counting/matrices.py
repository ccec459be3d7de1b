"""Finding the modules that have a weight matrix and ran, but whose work nothing accounts for.

A matrix is followed from the moment that its module is called, through the views and casts that are made of it. It is
accounted for once it reaches an operator that has FLOPs, a lookup, or an operator that only adds it to the activations
or scales them, as with a table of positions.
"""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ParameterDict, ParameterList
from torch.utils.weak import WeakIdKeyDictionary

from toolkit._backends.torch.dispatch import tree_leaves
from toolkit._backends.wrappers import modules_by_prefix
from toolkit._inventory import Inventory

# Lookups, interpolation, and joining or normalising, in the names of torch's operators.
_WITHOUT_PRODUCTS = re.compile(r"embedding|index|gather|take|upsample|grid_sampler|scatter|norm|^(add|cat|stack)_?$")
_CONTAINERS = ParameterList | ParameterDict  # are never called: their tensors are their parent's


class Matrices:
    def __init__(self, model: Module, found: Inventory) -> None:
        self.owners = _owners_of_matrices(model, found)
        self._in_doubt: set[Module] = set()
        self._accounted: set[Module] = set()
        self._origins = WeakIdKeyDictionary()  # the owner of each matrix in doubt, and of what was made of it alone

    @property
    def unaccounted(self) -> set[Module]:
        return set(self._in_doubt)

    def begin_module(self, module: Module) -> None:
        if module in self.owners and module not in self._accounted:
            self._in_doubt.add(module)
            holders = [module, *(child for child in module.children() if isinstance(child, _CONTAINERS))]
            for holder in holders:
                for tensor in holder.parameters(recurse=False):
                    if _is_matrix(tensor.shape):
                        self._origins[tensor] = module

    def account_for(self, modules: Iterable[Module]) -> None:
        self._accounted.update(modules)
        self._in_doubt.difference_update(modules)

    def hear(self, operator: Any, args: tuple[Any, ...], result: Any, flops: int) -> None:
        if not self._in_doubt:
            return
        operands = [value for value in tree_leaves(args) if isinstance(value, Tensor) and value.ndim]
        owners = [self._origins[tensor] for tensor in operands if tensor in self._origins]
        if not owners:
            return
        if flops or (len(owners) < len(operands) and _multiplies_no_matrices(operator, operands, result)):
            self.account_for(owners)
        elif len(owners) == len(operands):
            for value in tree_leaves(result):
                if isinstance(value, Tensor):
                    self._origins[value] = owners[0]
            self.account_for(set(owners) - {owners[0]})  # tables that are joined stand or fall together


def _multiplies_no_matrices(operator: Any, operands: list[Tensor], result: Any) -> bool:
    library, _, name = str(operator).partition(".")
    if library != "aten":
        return False
    if _WITHOUT_PRODUCTS.search(name):
        return True
    # A product that broadcasts to more elements than any of its operands has is a matmul written out by hand.
    is_pointwise = any(torch.Tag.pointwise in getattr(operator, overload).tags for overload in operator.overloads())
    return is_pointwise and isinstance(result, Tensor) and result.numel() <= max(map(Tensor.numel, operands))


def _owners_of_matrices(model: Module, found: Inventory) -> set[Module]:
    callable_modules = {
        prefix: module for prefix, module in modules_by_prefix(model) if not isinstance(module, _CONTAINERS)
    }
    owners = set()
    for entry in found.entries:
        if entry.unknown or _is_matrix(entry.shape):
            path = entry.name.split(".")[:-1]
            while (prefix := "".join(f"{key}." for key in path)) not in callable_modules:
                path.pop()
            owners.add(callable_modules[prefix])
    # A quantised embedding is a lookup too, though its kernel cannot be seen.
    return {module for module in owners if "num_embeddings" not in vars(module)}


def _is_matrix(shape: Iterable[int]) -> bool:
    return sum(size > 1 for size in shape) > 1
