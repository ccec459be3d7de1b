"""The insides of torch's modules and tensors.

Run on torch 2.6, 2.13 and 2.14.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

# What a module holds directly, by attribute name. The public `named_*` methods drop a second name for the same
# object, and are too slow for a walk over thousands of modules. TorchScript's mappings have no `get`.
own_children: Callable[[Module], Mapping[str, Module | None]] = operator.attrgetter("_modules")
own_parameters: Callable[[Module], Mapping[str, Tensor | None]] = operator.attrgetter("_parameters")
own_buffers: Callable[[Module], Mapping[str, Tensor | None]] = operator.attrgetter("_buffers")

# A state dict's key that ends so holds whatever object a module's `get_extra_state` returned.
EXTRA_STATE_SUFFIX = "_extra_state"


def storage_id(tensor: Tensor) -> int:
    """A number that is equal for tensors on the same memory. `data_ptr` would be 0 for all on the meta device."""
    identity: int = tensor.untyped_storage()._cdata
    return identity


def quick_storage_id() -> Callable[[Tensor], int]:
    """`storage_id` in C, for a loop over thousands of plain tensors. A sparse one is a `NotImplementedError`."""
    import torch

    function: Callable[[Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]
    return function


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def is_marked_no_decay(parameter: object) -> bool:
    """The mark by which mamba_ssm and flash-linear-attention keep a parameter from weight decay."""
    return bool(getattr(parameter, "_no_weight_decay", False))


def is_frozen_script(module: Module) -> bool:
    """Whether `torch.jit.freeze` has turned this module's parameters into constants. It also deletes `training`."""
    return "_c" in vars(module) and not hasattr(module, "training")


def forward_hooks(module: Module) -> list[object]:
    """The user's hooks that run before and after a module's forward."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def components(tensor: Any) -> list[Tensor]:
    """The plain tensors that hold a tensor's data: itself, or the parts of a subclass or a sparse tensor."""
    import torch

    if hasattr(tensor, "__tensor_flatten__"):
        names, _ = tensor.__tensor_flatten__()
        parts = []
        for name in names:
            inner = getattr(tensor, name)
            if isinstance(inner, torch.Tensor):
                parts += components(inner)
        return parts
    if tensor.layout is torch.sparse_coo:
        return [tensor._values(), tensor._indices()]  # the public methods refuse an uncoalesced tensor
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]
    return [tensor]
