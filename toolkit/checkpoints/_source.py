"""The saved tensors that `load_weights` reads, whether they are in files or in a mapping."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from toolkit._backends.loading import is_read_only
from toolkit._backends.torch.nn import EXTRA_STATE_SUFFIX
from toolkit._base.imports import is_dtensor, is_instance, is_module, is_tensor
from toolkit._inventory.ties import identity

if TYPE_CHECKING:
    from torch import Tensor

_PIECE_ELEMENTS = 2**18


class SavedTensors:
    """`shapes` has every tensor by its dotted name."""

    def __init__(self, source: Mapping[str, object]) -> None:
        self._headers = getattr(source, "headers", None)  # as of `open_checkpoint`, which reads nothing yet
        self._values: Any = source if self._headers is not None else dict(_flattened(source))
        described = self._values if self._headers is None else self._headers
        self.shapes = {name: shape_of(name, value) for name, value in described.items()}

    def read(self, name: str) -> Any:
        """The whole tensor, or a module's extra state."""
        import torch

        value = self._values[name]
        return torch.tensor(value) if is_instance(value, "numpy", "ndarray") else value

    def check_readable(self, name: str) -> None:
        """Download the tensor's file if need be, and raise if it has no values for the tensor."""
        value = self._values[name] if self._headers is None else next(self._values.pieces(name, 1), None)
        if is_tensor(value) and value.is_meta:
            raise ValueError(f"{name} was saved from the meta device, and has no values")

    def is_wide_float(self, name: str) -> bool:
        value = self._values[name] if self._headers is None else self._headers[name]
        return str(value.dtype).endswith(("float16", "float32", "float64"))

    def are_equal(self, first: str, second: str) -> bool:
        import torch

        if self._headers is None:
            one, other = self.read(first), self.read(second)
            if is_dtensor(one) or identity(one) == identity(other):  # to compare shards could split the ranks
                return True
            pairs: Any = [(one, other)]
        elif (self._headers[first].tied_to or first) == (self._headers[second].tied_to or second):
            return True
        else:
            pairs = zip(*(self._values.pieces(name, _PIECE_ELEMENTS) for name in (first, second)), strict=True)
        return all(torch.equal(one, other.to(one)) for one, other in pairs)

    def check_settable(self, name: str, target: Tensor) -> None:
        if is_read_only(name) and self.read(name).tolist() != target.tolist():
            raise ValueError(
                f"{name} is of other 4-bit weights than the model's, and bitsandbytes cannot replace those in place. "
                "Build the model from the same weights as the one that was saved"
            )

    def copy_into(self, name: str, target: Tensor) -> None:
        """Without autograd. A file is streamed, wherever the target's memory is in the same order."""
        import torch

        is_plain = type(target) in (torch.Tensor, torch.nn.Parameter) and target.layout is torch.strided
        can_stream = is_plain and target.is_contiguous() and not target.is_quantized
        if can_stream and self._headers is not None and self._headers[name].shape == target.shape:
            self._values.read_into(name, target)
        else:
            copy_whole(self.read(name), target)


def copy_whole(value: Any, target: Any) -> None:
    """Copy a whole tensor into one that may be sharded, in which case this rank takes its own part."""
    if is_dtensor(value) and not is_dtensor(target):
        value = value.full_tensor()
    elif is_dtensor(target) and not is_dtensor(value):
        from torch.distributed.tensor import DTensor

        # From replicated to sharded is a slice, and needs no communication.
        whole = DTensor.from_local(value.to(target.device), target.device_mesh, run_check=False)
        value = whole.redistribute(placements=target.placements)
    target.copy_(value)


def shape_of(name: str, value: object) -> tuple[int, ...]:
    """A module's extra state may be anything, so it always fits. A lazy tensor has no shape yet."""
    return () if name.endswith(EXTRA_STATE_SUFFIX) or is_lazy(value) else tuple(getattr(value, "shape", ()))


def is_lazy(value: object) -> bool:
    return is_instance(value, "torch.nn.parameter", "UninitializedTensorMixin")


def _flattened(container: object, prefix: str = "") -> Iterator[tuple[str, object]]:
    if is_module(container):
        container = container.state_dict()
    if isinstance(container, Mapping | list | tuple):
        for key, value in container.items() if isinstance(container, Mapping) else enumerate(container):
            if is_tensor(value) or is_instance(value, "numpy", "ndarray") or str(key).endswith(EXTRA_STATE_SUFFIX):
                yield f"{prefix}{key}", value
            else:
                yield from _flattened(value, f"{prefix}{key}.")
