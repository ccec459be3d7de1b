"""A state dict taken apart into its tensors, which are streamed, and a small skeleton that says where each goes."""

from __future__ import annotations

import collections
import copy
import ctypes
import functools
import json
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from toolkit._base.chunks import flat_pieces
from toolkit._base.dtype_names import dtype_name
from toolkit._base.imports import is_dtensor, is_tensor
from toolkit._inventory.ties import identity

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_MARK = "__tensor__:"
_PIECE_ELEMENTS = 2**20
_SAMPLE_ELEMENTS = 4096
# The dtypes that every supported release of safetensors reads. A tensor of another stays in the skeleton.
_CODES = {
    "bool": "BOOL",
    "uint8": "U8",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
}


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> object: ...


class Slot(NamedTuple):
    """What stands in a skeleton for a tensor. It is stored as one string, which is far quicker to unpickle safely."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    device: str
    is_sharded: bool


def take_apart(state: object, name_of: Callable[[str], str]) -> tuple[object, dict[str, Tensor]]:
    """The skeleton, and the tensors by `name_of` their dotted path. A tied tensor is there once."""
    tensors: dict[str, Tensor] = {}
    names: dict[Hashable, str] = {}

    def replace(path: str, value: object) -> object:
        if not is_tensor(value):
            return _MARK + json.dumps(value) if isinstance(value, str) and value.startswith(_MARK) else value
        is_sharded = not (is_plain := _is_plain(value)) and is_dtensor(value)
        if not (is_plain or is_sharded or _is_plain(value := value.detach())):
            return value  # `detach` makes a plain tensor of a subclass of Parameter, as bitsandbytes has
        if value.is_meta:
            raise ValueError(f"{name_of(path)} is on the meta device, and has no values to save")
        if (key := identity(value)) not in names:
            name = name_of(path)
            while name in tensors:  # as for the keys 0 and "0"
                name += "_"
            names[key], tensors[name] = name, value.detach() if value.requires_grad else value
        return f"{_MARK}[{json.dumps(names[key])}, {_rest_of_slot(value.shape, value.dtype, value.device, is_sharded)}"

    return map_leaves(replace, state), tensors


@functools.lru_cache(maxsize=1024)
def _rest_of_slot(shape: torch.Size, dtype: torch.dtype, device: torch.device, is_sharded: bool) -> str:
    """The JSON of a `Slot` after its name, which many tensors share."""
    return json.dumps([shape, dtype_name(dtype), device.type, is_sharded]).removeprefix("[")


def with_slots(skeleton: object) -> object:
    """A skeleton as it was stored, with a `Slot` for each tensor."""

    def parse(_: str, value: object) -> object:
        if not (isinstance(value, str) and value.startswith(_MARK)):
            return value
        parsed = json.loads(value.removeprefix(_MARK))
        if isinstance(parsed, str):  # the user's own string, which starts like a slot
            return parsed
        name, shape, *rest = parsed
        return Slot(name, tuple(shape), *rest)

    return map_leaves(parse, skeleton)


def map_leaves(function: Callable[[str, object], object], value: Any, path: str = "") -> Any:
    """A copy of nested dicts, lists and tuples, with `function(dotted path, leaf)` for each leaf."""
    prefix = f"{path}." if path else ""
    if type(value) in (dict, collections.OrderedDict):
        mapped = copy.copy(value)  # with the versions that a module's state dict carries
        mapped.update({key: map_leaves(function, item, f"{prefix}{key}") for key, item in value.items()})
        return mapped
    if type(value) in (list, tuple) and not all(type(item) in (int, float) for item in value):
        return type(value)(map_leaves(function, item, f"{prefix}{index}") for index, item in enumerate(value))
    return function(path, value)


def leaves(value: object) -> dict[str, object]:
    found: dict[str, object] = {}
    map_leaves(found.__setitem__, value)
    return found


def _is_plain(tensor: Tensor) -> bool:
    """Whether safetensors can hold it."""
    import torch

    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_dense and dtype_name(tensor.dtype) in _CODES


def fingerprint(tensor: Tensor) -> Hashable:
    """Tells whether ranks hold the same values, without moving them off their device.

    The sum of the bits changes with any one value, and the checksum of a sample changes with their order.
    """
    import torch

    integers = getattr(torch, f"int{8 * min(4, tensor.element_size())}")
    total = sum(piece.view(integers).sum() for piece in flat_pieces(tensor, _PIECE_ELEMENTS))
    sample = tensor.reshape(-1)[:: 1 + tensor.numel() // _SAMPLE_ELEMENTS]
    return tuple(tensor.shape), int(total), tuple(map(zlib.crc32, _bytes_of(sample)))


def as_safetensors(tensors: Mapping[str, Tensor]) -> Iterator[bytes | memoryview]:
    """The bytes of a safetensors file, a piece at a time. The library would first copy all of them off the GPU."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())  # which keeps each one aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in ordered:
        start, end = end, end + tensor.numel() * tensor.element_size()
        code = _CODES[dtype_name(tensor.dtype)]
        header[name] = {"dtype": code, "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for _, tensor in ordered:
        yield from _bytes_of(tensor)


def _bytes_of(tensor: Tensor) -> Iterator[memoryview]:
    """Each view is valid until the next is asked for. `numpy()` would stop FSDP from ever freeing the storage."""
    is_ready = tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg() and tensor.numel()
    for on_host in [tensor] if is_ready else (piece.cpu() for piece in flat_pieces(tensor, _PIECE_ELEMENTS)):
        yield memoryview((ctypes.c_char * on_host.nbytes).from_address(on_host.data_ptr()))
