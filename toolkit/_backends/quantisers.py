"""Where each quantiser keeps the original shape, the dtype and the scales of a packed weight.

Run on bitsandbytes 0.50, torchao 0.18, hqq 0.2.8, diffusers 0.43, and transformers 4.57 and 5.27. The objects of
Triton's MXFP4 kernels need a GPU, so they are read as transformers' own code reads them.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from toolkit._base.imports import is_tensor

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

HQQ_CODES = "W_q"
MODULE_MARKS = frozenset({"meta"})  # HQQ's; its codes may be viewed as floats

_TORCHAO_FORMATS = {"NF4Tensor": "nf4", "NVFP4Tensor": "nvfp4"}


class QuantState(NamedTuple):
    shape: tuple[int, ...]  # of the weight before it was packed
    dtype: str  # such as "nf4"
    scales: list[Tensor]


class TritonWeight(NamedTuple):
    codes: Tensor
    scales: list[Tensor]


def is_bitsandbytes(weight: Tensor) -> bool:
    """Whether bitsandbytes has quantised this weight, or will when it moves to a device."""
    return hasattr(weight, "quant_state") or hasattr(weight, "SCB")


def bitsandbytes_4bit_state(module: Module, key: str, parameter: Tensor) -> QuantState | None:
    state = getattr(parameter, "quant_state", None)
    if state is None and key == "weight":
        # FSDP replaces the weight with a plain parameter, so the layer keeps a second reference to the state.
        state = vars(module).get("quant_state")
    if state is None and key == "original":
        # Stacked experts are quantised through a parametrization, the first in the list that holds their codes.
        state = getattr(next(module.children(), None), "quant_state", None)
    if state is None or not hasattr(state, "absmax"):
        return None
    scales = [state.absmax, state.state2.absmax] if state.nested else [state.absmax]
    return QuantState(tuple(state.shape), state.quant_type, scales)


def diffusers_gguf_state(parameter: Tensor) -> QuantState | None:
    """GGUF keeps the scales among the codes, block by block."""
    shape = getattr(parameter, "quant_shape", None)
    return None if shape is None else QuantState(tuple(shape), "gguf", [])


def bitsandbytes_8bit_scales(module: Module, weight: Tensor) -> Tensor | None:
    scales: Tensor | None = getattr(weight, "SCB", None)
    if scales is None:  # the first forward pass moves them from the weight to the layer's state
        scales = getattr(vars(module).get("state"), "SCB", None)
    return scales


def hqq_state(module: Module) -> QuantState | None:
    meta = vars(module).get("meta")
    if not (isinstance(meta, dict) and meta.keys() >= {"shape", "nbits"}):
        return None
    # Where the scales are quantised in turn, theirs are in a dict of their own.
    dicts = [meta, *(value for value in meta.values() if isinstance(value, dict))]
    scales = [value for inner in dicts for value in inner.values() if is_tensor(value)]
    return QuantState(tuple(map(int, meta["shape"])), f"int{math.ceil(meta['nbits'])}", scales)


def torchao_format(weight: Tensor) -> str | None:
    """The name of a floating-point format, such as nf4, whose codes are stored in an integer tensor."""
    element = str(getattr(weight, "elem_dtype", ""))  # of an MXTensor
    if "float4" in element or element.startswith("fp6"):
        return "mxfp4" if "float4" in element else "mxfp6"
    return _TORCHAO_FORMATS.get(type(weight).__name__)


def triton_weight(module: Module, key: str) -> TritonWeight | None:
    """What transformers has put in the place of the MXFP4 parameter `key`, once it has loaded it."""
    codes = _triton_data(vars(module).get(key))
    if codes is None:
        return None
    scales = _triton_data(getattr(vars(module).get(f"{key}_precision_config"), "weight_scale", None))
    return TritonWeight(codes, [] if scales is None else [scales])


def _triton_data(value: object) -> Tensor | None:
    data = value if is_tensor(value) else getattr(getattr(value, "storage", None), "data", None)
    return data if is_tensor(data) and data.element_size() == 1 else None
