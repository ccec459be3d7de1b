"""torch's machinery for watching operators: dispatch modes, pytrees and private operators. This file imports torch.

Run on torch 2.6, 2.13 and 2.14.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten
from torch.utils.flop_counter import FlopCounterMode

FUSED_ATTENTION = (
    "aten._scaled_dot_product_flash_attention",
    "aten._scaled_dot_product_flash_attention_for_cpu",
    "aten._scaled_dot_product_efficient_attention",
    "aten._scaled_dot_product_cudnn_attention",
    "aten._scaled_dot_product_fused_attention_overrideable",
)
MPS_ATTENTION = "aten._scaled_dot_product_attention_math_for_mps"  # only for passes without gradients
GROUPED_MATMULS = ("aten._grouped_mm", "aten._scaled_grouped_mm")
RECURRENT_LAYERS = ("aten._cudnn_rnn", "aten.miopen_rnn", "aten.mkldnn_rnn_layer")
INT8_MATMUL = "aten._int_mm"
FLOAT8_MATMUL = "aten._scaled_mm"
READ_SCALAR = torch.ops.aten._local_scalar_dense.default  # what `item()` runs
_TOTAL = "Global"  # the name under which torch's counter keeps its total


def writes_in_place(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def returns_nothing(operator: Any) -> bool:
    return not operator._schema.returns


@functools.cache
def takes_device(operator: Any) -> bool:
    return any(argument.name == "device" and argument.kwarg_only for argument in operator._schema.arguments)


def is_inside_checkpoint() -> bool:
    """Whether something else, such as non-reentrant checkpointing, now decides what autograd saves."""
    top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)  # new in torch 2.8
    return top_hooks is not None and top_hooks(True) is not None


class WrapperTensor(torch.Tensor):
    """The base of a tensor on the CPU that has no data, and whose `__torch_dispatch__` does all its work."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def without_data(cls, like: torch.Tensor) -> Self:
        layout: dict[str, Any] = {"strides": like.stride(), "storage_offset": like.storage_offset()}
        return cls._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=torch.device("cpu"), **layout)

    def adopt_layout(self, like: torch.Tensor) -> None:
        """Take another shape and strides in place. The meta kernel does that without looking for data."""
        with torch.utils._mode_utils.no_dispatch(), torch._C._PreserveDispatchKeyGuard():
            torch._C._set_meta_in_tls_dispatch_include(True)
            self.as_strided_(like.shape, like.stride(), like.storage_offset())


class ListeningCounter(FlopCounterMode):
    """torch's counter of FLOPs, with more formulas, which tells a listener of every operator instead of its own tables.

    `formulas` are given tensors rather than shapes. The listener is given the operator, its arguments, its result and
    its FLOPs, which are 0 if it has no formula.
    """

    def __init__(
        self, formulas: Mapping[str, Callable[..., int]], listener: Callable[[Any, tuple[Any, ...], Any, int], None]
    ) -> None:
        by_operator = {}
        for name, formula in formulas.items():
            library, _, operator_name = name.partition(".")
            operator = getattr(getattr(torch.ops, library), operator_name, None)
            if operator is not None:
                formula._get_raw = True  # type: ignore[attr-defined]
                by_operator[operator] = formula
        super().__init__(display=False, custom_mapping=by_operator)
        self.mod_tracker: Any = _NoModules()  # the gradient hooks of torch's own tracker fail on some models
        self._listener = listener

    def _count_flops(self, func_packet: Any, out: Any, args: Any, kwargs: Any) -> Any:
        by_operator = self.flop_counts[_TOTAL]
        before = by_operator.get(func_packet, 0)
        super()._count_flops(func_packet, out, args, kwargs)  # type: ignore[no-untyped-call]
        self._listener(func_packet, args, out, by_operator.get(func_packet, 0) - before)
        return out


class _NoModules(contextlib.nullcontext[None]):
    """A module tracker that has everything credited to the total alone."""

    parents = (_TOTAL,)


def is_compiler_loaded() -> bool:
    """Whether anything can have been compiled. Calling `torch.compiler` to ask would load it, which takes seconds."""
    return "torch._dynamo" in sys.modules
