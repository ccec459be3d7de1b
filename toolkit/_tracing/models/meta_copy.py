"""A live model's copy on the meta device: whole and unpacked, however the original is sharded or quantised."""

from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from toolkit._backends.torch.module_copies import put_parameter, remove_accelerate_wrappers, remove_parameters
from toolkit._backends.wrappers import modules_by_prefix
from toolkit._inventory import Entry, Inventory
from toolkit._tracing.isolation.copies import Copier
from toolkit._tracing.isolation.values import meta_like

_Module = TypeVar("_Module", bound=Module)


@torch.inference_mode(False)
def meta_copy(model: _Module, inventory: Inventory) -> _Module:
    """The copy's buffers keep their values, in case the model branches on them."""
    # A packed weight's own dtype is that of its codes, so its copy takes the dtype of the model's other weights.
    unpacked_dtype = next((entry.tensor.dtype for entry in inventory.parameters if not entry.packed), torch.float32)
    parameters: dict[Entry, Parameter] = {}
    for entry in inventory.parameters:
        dtype = unpacked_dtype if entry.packed else entry.tensor.dtype
        parameters[entry] = Parameter(torch.empty(entry.shape, dtype=dtype, device="meta"), entry.trainable)
    by_id = {id(entry.tensor): parameter for entry, parameter in parameters.items()}

    def to_meta(tensor: Tensor) -> Tensor:
        return by_id[id(tensor)] if id(tensor) in by_id else meta_like(tensor, is_constant=True)

    copied = Copier(to_meta)(model)
    # A checkpointing wrapper has the same prefix as its child, which comes later and is the parameters' owner.
    modules = dict(modules_by_prefix(copied))
    for module in copied.modules():
        if not isinstance(module, torch.jit.ScriptModule):
            remove_accelerate_wrappers(module)
            remove_parameters(module)  # FSDP's flat ones and a quantiser's scales do not come back
    for entry in inventory.entries:
        key = entry.name.rpartition(".")[2]
        owner = modules[entry.name.removesuffix(key)]
        if entry.packed and hasattr(owner, "in_features"):
            owner.__class__ = torch.nn.Linear
        if not isinstance(owner, torch.jit.ScriptModule):
            put_parameter(owner, key, parameters[entry.original])
    return copied
