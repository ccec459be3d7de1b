"""Recovering the true shape and dtype of weights in the known quantised formats.

A quantised weight is stored as codes, often several to an element, with companions such as scales. Each function in
`PACKINGS` gets a layer as it is stored. It gives a packed weight its true shape and adds to it the bytes of its
companions, which then stop being entries of their own. What none of them explains is flagged in `_unexplained`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from toolkit._backends import quantisers
from toolkit._backends.torch import ao
from toolkit._backends.torch.nn import components
from toolkit._base.dtype_names import dtype_name
from toolkit._inventory._declared import Shape, declared_expert_shapes
from toolkit._inventory._entry import Entry, stored_bytes
from toolkit._inventory._layer import Layer

_CONTAINER_DTYPES = frozenset({"uint8", "int16", "uint16", "int32", "uint32", "float4_e2m1fn_x2"})
# Microscaling formats are told apart by how many 4-bit floats share one byte of scale.
_FP4_BY_GROUP_SIZE = {16: "nvfp4", 32: "mxfp4"}


class _Format(NamedTuple):
    codes: str  # the attribute that holds them
    marker: str  # an attribute that tells this format from others with the same `codes`
    dtype: str | None = None  # None: named after the bits that a weight takes, as `int4` is


# Layers that hold one matrix. The first row that fits is taken.
_FORMATS = (
    _Format("qweight", "qweight"),  # GPTQ, AWQ, AutoRound and FP-Quant
    _Format("weight_packed", "weight_global_scale", "nvfp4"),  # compressed-tensors, as are the next two
    _Format("weight_packed", "weight_codebook", "lut"),
    _Format("weight_packed", "weight_packed"),
    _Format("codes", "codebooks", "aqlm"),
    _Format("weight", "tables2", "higgs"),
    _Format("weight", "ggml_type", "gguf"),
    _Format("weight", "weight_sf", "nvfp4"),
    _Format("weight", "weight_scale"),  # BitNet, Gemma, ModelOpt and Quark
    _Format("weight", "qbiases"),  # Metal
    _Format("embedding_quantized", "embedding_scale"),  # Gemma
)
# The formats of stacked experts that have several weights to a byte, by an attribute that only they have.
_EXPERT_FORMATS = {"down_proj_precision_config": "mxfp4", "down_proj_scale_inv": "mxfp4", "down_type": "gguf"}
# FP-Quant keeps these beside its codes, either empty or as copies that wait to be quantised.
_SPARE_WEIGHTS = ["weight", "dqweight"]


def may_be_packed(entry: Entry) -> bool:
    """Whether this has a dtype in which quantisers put several weights into one element."""
    return entry.dtype in _CONTAINER_DTYPES and len(entry.shape) > 0


def is_codes(entry: Entry) -> bool:
    """Whether this has a dtype that quantisers store weights in, one or several to an element."""
    return may_be_packed(entry) or (entry.dtype.startswith(("int8", "float8")) and len(entry.shape) > 0)


def _parameters_with_state(layer: Layer) -> None:
    """The 4-bit weights of bitsandbytes and the GGUF ones of diffusers, which remember their shapes."""
    for key, entry in layer.parameters.items():
        state = quantisers.bitsandbytes_4bit_state(layer.module, key, entry.tensor)
        state = state or quantisers.diffusers_gguf_state(entry.tensor)
        if state is not None:
            _unpack_with_state(entry, state)


def _bitsandbytes_8bit(layer: Layer) -> None:
    weight = layer.parameters.get("weight")
    if weight is None or weight.dtype != "int8":
        return
    scales = quantisers.bitsandbytes_8bit_scales(layer.module, weight.tensor)
    if scales is not None:
        weight.packed = True
        weight.add_bytes(stored_bytes(scales))


def _hqq(layer: Layer) -> None:
    state = quantisers.hqq_state(layer.module)
    codes = state and layer.as_parameter(quantisers.HQQ_CODES)
    if state and codes:
        _unpack_with_state(codes, state)
        layer.as_parameter("bias")


def _torch_ao(layer: Layer) -> None:
    for key, tensor in ao.hidden_weights(layer.module).items():
        entry = layer.add_hidden(key, dtype_name(tensor.dtype), stored_bytes(tensor))
        entry.unpack(tuple(tensor.shape), entry.dtype)
        layer.covers_children = True


def _tensor_subclasses(layer: Layer) -> None:
    """torchao and quanto: the outer tensor has the true shape, and the largest inner one holds the codes."""
    for entry in layer.parameters.values():
        if entry.packed:
            continue
        outer = entry.local_weight
        if not (hasattr(outer, "__tensor_flatten__") and outer.numel()):
            continue
        codes = max(components(outer), key=lambda part: part.numel())
        entry.packed = codes.dtype != outer.dtype
        entry.dtype = dtype_name(codes.dtype)
        has_several_to_an_element = codes.numel() < outer.numel() and not codes.is_floating_point()
        if entry.packed and has_several_to_an_element:
            entry.dtype = f"int{8 * stored_bytes(codes) // outer.numel()}"
        entry.dtype = quantisers.torchao_format(outer) or entry.dtype


def _one_matrix(layer: Layer) -> None:
    """The layers in `_FORMATS`, which keep codes, companions and bias side by side, often as buffers."""
    tensors = layer.tensors
    for key, marker, dtype in _FORMATS:
        codes = tensors.get(key)
        if codes is None or codes.packed or not codes.numel or not layer.has(marker):
            continue
        awaits_codes = dtype is not None and key in layer.buffers  # a placeholder of floats, until it is loaded
        if not (is_codes(codes) or awaits_codes):
            continue
        companions = layer.companions()
        if layer.shape is None:
            # Without a shape there is no telling what codes stand for, unless they are known to be one to an element.
            if key == "weight" and not may_be_packed(codes):
                continue
            codes.packed = codes.unknown = True
        elif awaits_codes and not is_codes(codes):
            codes.packed = True
        else:
            dtype = dtype or _dtype_by_size(codes, layer.shape, [tensors[companion] for companion in companions])
            if dtype is None:
                continue
            codes.unpack(layer.shape, dtype)
        layer.as_parameter(key)
        layer.as_parameter("bias")
        layer.absorb(codes, companions + _SPARE_WEIGHTS)
        return


def _dtype_by_size(codes: Entry, shape: Shape, companions: list[Entry]) -> str | None:
    """The type of which `codes` hold a matrix of `shape`; None if no quantiser would store it in that many bytes."""
    weights = math.prod(shape)
    if codes.numel == weights:
        return codes.dtype
    bits = 8 * codes.bytes // weights
    if not 2 <= bits <= 8 or codes.dtype.startswith("float8"):
        return None
    for scales in companions:
        for group_size, dtype in _FP4_BY_GROUP_SIZE.items():
            if bits == 4 and scales.bytes == scales.numel == weights // group_size:
                return dtype
    return f"int{bits}"


def _stacked_experts(layer: Layer) -> None:
    """Experts in MXFP4 or GGUF. Once MXFP4 is loaded, its codes are objects of Triton's and no parameters."""
    dtype = next((dtype for marker, dtype in _EXPERT_FORMATS.items() if layer.has(marker)), None)
    if dtype is None:
        return
    for key, shape in declared_expert_shapes(layer.module).items():
        codes = layer.parameters.get(key) or layer.parameters.get(f"{key}_blocks")  # the latter in transformers 4
        loaded = quantisers.triton_weight(layer.module, key)
        if loaded is not None:
            codes = layer.add_hidden(key, "uint8", stored_bytes(loaded.codes))
            codes.numel = loaded.codes.numel()
        if codes is None or codes.dtype not in ("uint8", "int8") or codes.numel == math.prod(shape):
            continue
        if dtype == "mxfp4" and 2 * codes.numel < math.prod(shape):  # only some of the experts are here
            codes.packed = codes.unknown = True
        else:
            codes.unpack(shape, dtype)
        if loaded is not None:
            codes.add_bytes(sum(map(stored_bytes, loaded.scales)))
        layer.absorb(codes, layer.companions(f"{key}_"))


def _scaled_bytes(layer: Layer) -> None:
    """fp8 and int8 weights, one to an element. Where a module has several, the scales are named after each."""
    scales = layer.companions()
    for key, entry in list(layer.parameters.items()):
        if entry.dtype.startswith(("float8", "int8")) and key not in scales:
            layer.absorb(entry, layer.companions("" if key == "weight" else f"{key}_"))


def _scales_without_codes(layer: Layer) -> None:
    """Before it packs a layer and after it unpacks one, a quantiser may keep the scales as frozen parameters."""
    if any(map(layer.has, ("quantization_scheme", "forward_hadamard_matrix"))):  # compressed-tensors; FP-Quant
        for key in layer.companions():
            if key in layer.parameters and not layer.parameters[key].trainable:
                layer.buffers[key] = layer.parameters.pop(key)


PACKINGS = (
    _parameters_with_state,
    _bitsandbytes_8bit,
    _hqq,
    _torch_ao,
    _tensor_subclasses,
    _one_matrix,
    _stacked_experts,
    _scaled_bytes,
    _scales_without_codes,
)
# A module whose parameters are all plain floats needs none of those, unless it has one of these attributes.
MODULE_MARKS = quantisers.MODULE_MARKS | ao.MODULE_MARKS | {"quantization_scheme", "down_proj"}


def _unpack_with_state(entry: Entry, state: quantisers.QuantState) -> None:
    entry.unpack(state.shape, state.dtype)
    entry.add_bytes(sum(map(stored_bytes, state.scales)))
