"""The quantised layers of `torch.ao`, which keep their weights in C++ objects that are not parameters.

Run on torch 2.6 and 2.14.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from toolkit._backends.torch.nn import own_parameters
from toolkit._base.imports import is_instance, is_tensor

if TYPE_CHECKING:
    from torch import Tensor

OPAQUE_KEYS = frozenset({"_packed_params", "_packed_weight"})  # the attributes that hold such an object
# Each of these layers has one of these attributes, or declares its shape. `_c` is that of any TorchScript module.
MODULE_MARKS = OPAQUE_KEYS | {"zero_point", "version", "weight_dtype", "_c"}

_PACKED_LINEAR = "_packed_params._packed_params"
_PACKED_DTYPE = "_packed_params.dtype"


def hidden_weights(module: Any) -> dict[str, Tensor]:
    """A copy of each weight and bias that a quantised layer hides, under the name that it had before."""
    import torch

    homes = [base.__module__ for base in type(module).__mro__]
    if not any(home.startswith("torch.ao.nn.quantized.") and ".reference." not in home for home in homes):
        return {}
    if hasattr(module, "get_bias"):  # a recurrent layer
        found = module.get_weight() | module.get_bias()
    else:
        attributes = {key: getattr(module, key, None) for key in ("weight", "bias")}
        found = {key: value() if callable(value) else value for key, value in attributes.items()}
    if getattr(getattr(module, "_packed_params", None), "dtype", None) == torch.float16:
        found["weight"] = found["weight"].half()  # it is stored so, but unpacked to float32
    return {key: value for key, value in found.items() if is_tensor(value) and key not in own_parameters(module)}


def with_plain_names(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """A state dict in which each quantised linear layer has a `weight` and a `bias`, and none of its settings."""
    prefixes = [name.removesuffix(_PACKED_DTYPE) for name in state if str(name).endswith(_PACKED_DTYPE)]
    if not prefixes:
        return state
    settings = {prefix + key for prefix in prefixes for key in (_PACKED_DTYPE, "scale", "zero_point")}
    plain = {}
    for name, value in state.items():
        if isinstance(value, tuple) and str(name).endswith(_PACKED_LINEAR):
            for key, tensor in zip(("weight", "bias"), value, strict=False):
                if tensor is not None:
                    plain[name.removesuffix(_PACKED_LINEAR) + key] = tensor.detach()
        elif name not in settings:
            plain[name] = value
    return plain


def is_opaque(value: object) -> bool:
    """Whether this is one of the C++ objects, as the state dict of a recurrent layer holds them."""
    return is_instance(value, "torch", "ScriptObject")
