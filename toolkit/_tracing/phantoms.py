"""Tensors that pass for a CPU's and take no memory.

The meta device is enough to count FLOPs, but not memory: autocast ignores it, and attention on it falls back to the
kernel that keeps the whole score matrix. torch's fake tensors would do, but transformers recognises them and then
builds masks that a real run does without. A `Phantom` says that it is on the CPU, and computes on a meta tensor inside.
"""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from toolkit._backends.torch.dispatch import (
    GROUPED_MATMULS,
    TorchDispatchMode,
    WrapperTensor,
    returns_nothing,
    takes_device,
    tree_leaves,
    tree_map_only,
)
from toolkit._backends.torch.nn import own_buffers, own_parameters

aten = torch.ops.aten


class Phantom(WrapperTensor):
    meta: Tensor

    def __new__(cls, meta: Tensor) -> Self:
        phantom = cls.without_data(like=meta)
        phantom.meta = meta
        return phantom

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _run_on_meta(func, args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Phantom({tuple(self.shape)}, {self.dtype})"

    def tolist(self) -> Any:
        return self.meta.cpu().tolist()

    def data_ptr(self) -> NoReturn:
        # The address would be null, and Triton would launch a kernel on it.
        raise RuntimeError("the model hands its tensors to a kernel from outside torch, such as Liger's")


def phantom(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    empty = torch.empty(shape, dtype=dtype, device="meta")
    # Under `PhantomsOnly` this is a phantom already. One inside another would lose its storage's identity on torch 2.6.
    return empty if isinstance(empty, Phantom) else Phantom(empty)


def haunt(model: Module) -> None:
    """Replace the parameters and buffers of a model on the meta device with phantoms, keeping its ties."""
    replacements: dict[Tensor, Tensor] = {}
    for module in model.modules():
        states: tuple[Any, Any] = own_parameters(module), own_buffers(module)
        for state in states:
            for name, tensor in state.items():
                if tensor is not None and tensor not in replacements:
                    data = phantom(tensor.shape, tensor.dtype)
                    is_parameter = isinstance(tensor, Parameter)
                    replacements[tensor] = Parameter(data, tensor.requires_grad) if is_parameter else data
                state[name] = replacements.get(tensor)


class PhantomsOnly(TorchDispatchMode):
    """Makes a phantom of every new tensor but a lone number, such as an optimizer's count of steps."""

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if Phantom in types:
            return _run_on_meta(func, args, kwargs)
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        if any(tensor.is_meta for tensor in tensors):
            is_read = "device" in kwargs and not args[0].is_floating_point()  # as `Phantom.tolist` does
            return func(*args, **kwargs) if is_read else _run_on_meta(func, args, kwargs)
        if func is aten.rand.default and not args[0]:
            return torch.ones(())  # LayerDrop asks this way. The step that counts is the one that drops no layer.
        result = _run_on_meta(func, args, kwargs) if takes_device(func) or not _are_numbers(tensors) else None
        if result is None or _are_numbers([*tensors, *tree_leaves(result)]):
            return func(*args, **kwargs)
        return result


def _are_numbers(values: list[Any]) -> bool:
    return not any(isinstance(value, Tensor) and value.ndim for value in values)


def _run_on_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if returns_nothing(func):  # a check, or an optimizer's update in place
        return None
    if func is aten.detach.default and isinstance(args[0], Phantom):  # a short cut for the commonest operator
        return Phantom(args[0].meta.detach())
    originals: dict[int, Tensor] = {}

    def unwrap(tensor: Tensor) -> Tensor:
        meta = tensor.meta if isinstance(tensor, Phantom) else tensor.to("meta")
        originals[id(meta)] = tensor
        return meta

    def wrap(meta: Tensor) -> Tensor:
        original = originals.get(id(meta))
        if original is None or func is aten.lift_fresh.default:
            return Phantom(meta)
        if isinstance(original, Phantom) and torch.Tag.inplace_view in func.tags:  # such as `unsqueeze_`
            original.adopt_layout(meta)
        return original

    meta_args, meta_kwargs = tree_map_only(Tensor, unwrap, (args, kwargs))
    if takes_device(func):
        meta_kwargs |= {"device": torch.device("meta")}
    kernel: Callable[..., Any] = _grouped_matmul if str(func.overloadpacket) == GROUPED_MATMULS[0] else func
    return tree_map_only(Tensor, wrap, kernel(*meta_args, **meta_kwargs))


def _grouped_matmul(left: Tensor, right: Tensor, offsets: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    """torch's meta kernel takes only bfloat16, while the real ones take any float."""
    rows, columns = left.shape[-2], right.shape[-1]
    if left.ndim != right.ndim:
        return left.new_empty(rows, columns)
    return left.new_empty(len(left if offsets is None else offsets), rows, columns)
