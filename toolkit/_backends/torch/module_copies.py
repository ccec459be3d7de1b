"""Copying a module without what ties it to other ranks, which takes the internals of `nn.Module`.

Run on torch 2.6, 2.13 and 2.14, with deepspeed 0.20 and transformers 4.57 and 5.27.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.nn import Module, Parameter

# The packages whose hooks gather, scatter or move tensors.
_PARALLELISM = ("torch.distributed", "deepspeed", "accelerate", "transformers.distributed", "transformers.integrations")


def copy_without_parameters(module: Module, children: dict[str, Any], buffers: dict[str, Any]) -> Module:
    """A copy of one module with other children and buffers, no parameters, and no hooks that communicate."""
    # FSDP2 gives a module a new class, which derives from FSDPModule and from the module's own class.
    own_class = next(base for base in type(module).__mro__ if not _is_fsdp2_class(base))
    twin: Module = object.__new__(own_class)
    state = vars(twin)
    for key, value in vars(module).items():
        if "_hooks" in key and isinstance(value, dict):
            state[key] = type(value)()
        elif key not in ("forward", "_compiled_call_impl"):  # these are bound to the original
            state[key] = value
    # Other forward hooks stay, because transformers uses one to make a frozen embedding's output require gradients.
    twin._forward_hooks |= {key: hook for key, hook in module._forward_hooks.items() if not _communicates(hook)}
    state["_forward_hooks_with_kwargs"] = copy.copy(module._forward_hooks_with_kwargs)
    state["_modules"] = children
    state["_buffers"] = buffers
    # An absent bias is kept as None. ZeRO-3's subclass of dict may gather a parameter that is read, so go past it.
    state["_parameters"] = {key: None for key, value in dict.items(module._parameters) if value is None}
    return twin


def put_parameter(module: Module, key: str, parameter: Parameter) -> None:
    """As `register_parameter`, but without the checks and the global hooks, which libraries use to move or shard it."""
    vars(module).pop(key, None)  # FSDP1 leaves a view of its flat parameter under this name
    module._parameters[key] = parameter


def _is_fsdp2_class(module_class: type) -> bool:
    return any(base.__name__ == "FSDPModule" for base in module_class.__mro__)


def _communicates(hook: Any) -> bool:
    function = getattr(hook, "func", hook)  # a hook may be a functools.partial
    return str(getattr(function, "__module__", "")).startswith(_PARALLELISM)
