"""What the calls in a `torch.save` pickle say about its tensors. Their arguments are those in torch/_utils.py."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from toolkit._base.dtype_names import dtype_name
from toolkit.dtypes import dtype_byte_size
from toolkit.hub._formats.pickles import Builders, Call, Global
from toolkit.hub._formats.torch_archive import Storage, storage_of


@dataclass(frozen=True, slots=True)
class SavedTensor:
    shape: tuple[int, ...]
    dtype: str
    storage: Storage | None = None
    """None unless it is a plain view of one storage: only torch can build a sparse or quantised one, or a subclass."""
    offset: int = 0
    stride: tuple[int, ...] = ()
    is_one_ranks_part: bool = False
    """Whether it is a DTensor of which the file holds only what one rank had."""
    is_meta: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * dtype_byte_size(self.dtype)

    @property
    def is_contiguous(self) -> bool:
        """Whether its values lie in the storage in order, with no gaps."""
        expected_step = 1
        for size, step in zip(reversed(self.shape), reversed(self.stride), strict=True):
            if size != 1 and step != expected_step:
                return False
            expected_step *= size
        return True

    @property
    def span(self) -> int:
        """How many elements of the storage lie from its first to its last."""
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))


def _plain(call: Call) -> SavedTensor:
    storage, offset, shape, stride, *rest = call.args
    if not all(type(number) is int and number >= 0 for number in (offset, *shape, *stride)):
        raise ValueError("a tensor has an impossible shape")
    dtype = _dtype(call.args[6]) if call.name.endswith("_v3") else storage.dtype
    # A last argument that is a plain dictionary marks a view that is lazily conjugated or negated.
    if rest and type(rest[-1]) is dict and any(rest[-1].values()):
        return SavedTensor(tuple(shape), dtype)
    return SavedTensor(tuple(shape), dtype, storage, offset, tuple(stride))


def _first_argument(call: Call) -> object:
    return call.args[0]


def _quantised(call: Call) -> SavedTensor:
    storage, _, shape, *_ = call.args
    return SavedTensor(tuple(shape), storage.dtype)


def _sparse(call: Call) -> SavedTensor:
    _, parts = call.args
    *_, values = (part for part in parts if isinstance(part, SavedTensor))  # the indices come first
    shape = next(part for part in parts if isinstance(part, tuple))
    return SavedTensor(shape, values.dtype)


def _without_values(call: Call) -> SavedTensor:
    dtype, shape, *_ = call.args
    return SavedTensor(tuple(shape), _dtype(dtype), is_meta=True)


def _wrapper(call: Call) -> SavedTensor:
    _, dtype, shape, *_ = call.args
    return SavedTensor(tuple(shape), _dtype(dtype))


def _moved_to_device(call: Call) -> SavedTensor:
    tensor, dtype, *_ = call.args
    return tensor if tensor.dtype == _dtype(dtype) else SavedTensor(tensor.shape, _dtype(dtype))


def _with_attributes(call: Call) -> object:
    """A subclass, or a plain tensor that carries attributes: the call that builds it, wrapped in another."""
    function, kind, arguments, state = call.args
    if function.name not in TENSORS:
        return call
    tensor = TENSORS[function.name](Call(function.name, arguments))
    local = local_tensor_of(state)
    if local is not None:
        return local if local.shape == tensor.shape else dataclasses.replace(tensor, is_one_ranks_part=True)
    return tensor if kind.name == "torch.Tensor" else dataclasses.replace(tensor, storage=None)


def local_tensor_of(state: object) -> Any:
    """The part of a DTensor that the saving rank held, given the DTensor's attributes; None for another tensor."""
    # A class with slots pickles a pair: its ordinary attributes, and those in slots.
    for attributes in state if isinstance(state, tuple) else [state]:
        if isinstance(attributes, dict) and "_local_tensor" in attributes and "_spec" in attributes:
            return attributes["_local_tensor"]
    return None


def _dtype(constant: object) -> str:
    """It is a `Global` when the file is only listed, and torch's own dtype when it is loaded."""
    return dtype_name(constant.name if isinstance(constant, Global) else constant)


PLAIN_TENSORS = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3")
PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
WITH_ATTRIBUTES = "torch._tensor._rebuild_from_type_v2"
DTENSOR = "torch.distributed.tensor.DTensor"

TENSORS: Builders = {
    **dict.fromkeys(PLAIN_TENSORS, _plain),
    **dict.fromkeys(PARAMETERS, _first_argument),
    WITH_ATTRIBUTES: _with_attributes,
    "pickle.persistent_id": lambda call: storage_of(call) if call.args[0][0] == "storage" else call,
    "torch.Size": lambda call: tuple(call.args[0]),
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _moved_to_device,
    "torch._utils._rebuild_meta_tensor_no_storage": _without_values,
    "torch._utils._rebuild_qtensor": _quantised,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_wrapper_subclass": _wrapper,
}
