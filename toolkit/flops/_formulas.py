"""FLOPs of operators, from their arguments. `FORMULAS` has those that `FlopCounterMode` misses or miscounts."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from toolkit._backends.torch.dispatch import (
    FLOAT8_MATMUL,
    FUSED_ATTENTION,
    GROUPED_MATMULS,
    INT8_MATMUL,
    MPS_ATTENTION,
    RECURRENT_LAYERS,
)

# The operators whose first argument is added to the product of the next two.
ADDED_PRODUCTS = {f"aten.{name}{suffix}" for name in ("addmm", "baddbmm", "addmv", "addbmm") for suffix in ("", "_")}
BATCHED_PRODUCTS = {"aten.bmm", "aten.baddbmm"}


def operands_of(operator: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """An operator's arguments, from the first that is multiplied."""
    return args[1:] if operator in ADDED_PRODUCTS else args


def _attention_products(query: Tensor, key: Tensor, value: Tensor) -> tuple[int, int]:
    """FLOPs of queries against keys and of weights against values, for (batch, heads, length, size) tensors."""
    pairs = math.prod(query.shape[:-1]) * key.shape[-2]
    return 2 * pairs * query.shape[-1], 2 * pairs * value.shape[-1]


def attention(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> int:
    return sum(_attention_products(query, key, value))


def attention_backward(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> int:
    # Count the products that autograd would run unfused. Kernels also redo the scores, which is no work of the model's.
    scores, mixing = _attention_products(query, key, value)
    if not (query.requires_grad or key.requires_grad or value.requires_grad):
        return 2 * (scores + mixing)  # compiled code, and a tensor subclass, pass tensors that have lost the flag
    score_gradients = query.requires_grad + key.requires_grad
    mixing_gradients = value.requires_grad + (score_gradients > 0)
    return scores * score_gradients + mixing * mixing_gradients


def _convolution(image: Tensor, weight: Tensor, *options: Any, out_val: Tensor) -> int:
    _bias, _stride, _padding, _dilation, transposed, *_ = options
    positions = image.shape[0] * math.prod((image if transposed else out_val).shape[2:])
    return 2 * positions * weight.numel()


def _convolution_backward(gradient: Tensor, image: Tensor, weight: Tensor, *options: Any, **_: Any) -> int:
    # Each gradient costs what the forward pass did. The weight's shape already accounts for groups.
    _bias_sizes, _stride, _padding, _dilation, transposed, _output_padding, _groups, wanted = options
    for_image, for_weight, _for_bias = wanted
    positions = image.shape[0] * math.prod((image if transposed else gradient).shape[2:])
    return 2 * positions * weight.numel() * int(for_image + for_weight)


def _grouped(left: Tensor, right: Tensor, *_: Any, **__: Any) -> int:
    # Unless both are stacks, the groups divide one dimension between them and so add no work.
    stacks = left.shape[0] if left.ndim == right.ndim == 3 else 1
    return 2 * stacks * left.shape[-2] * left.shape[-1] * right.shape[-1]


def _product(left: Tensor, right: Tensor, *_: Any, **__: Any) -> int:
    return 2 * left.numel() * (right.shape[-1] if right.ndim > 1 else 1)


def _added_product(added: Tensor, left: Tensor, right: Tensor, *_: Any, **__: Any) -> int:
    return _product(left, right)


def _linear_backward(features: Tensor, gradient: Tensor, weight: Tensor, wanted: list[bool], **_: Any) -> int:
    # MPS has one kernel for the gradients of a linear layer. Each costs what the forward pass did.
    for_features, for_weight, _for_bias = wanted
    return 2 * features.numel() * len(weight) * int(for_features + for_weight)


def _recurrent(sequence: Tensor, weights: Tensor | list[Tensor], *others: Any, **_: Any) -> int:
    # cuDNN takes a list with the weights of all layers, and oneDNN the two matrices of one.
    matrices = weights if isinstance(weights, list) else [weights, others[0]]
    return 2 * math.prod(sequence.shape[:-1]) * sum(matrix.numel() for matrix in matrices if matrix.ndim == 2)


def _recurrent_backward(*args: Any, **_: Any) -> int:
    return 2 * _recurrent(*args)


FORMULAS: dict[str, Callable[..., int]] = {
    **dict.fromkeys([*FUSED_ATTENTION, MPS_ATTENTION], attention),
    **{f"{name}_backward": attention_backward for name in FUSED_ATTENTION},
    "aten.convolution_backward": _convolution_backward,
    "aten.linear_backward": _linear_backward,
    **dict.fromkeys([*GROUPED_MATMULS, "transformers.grouped_mm_fallback"], _grouped),
    "transformers.grouped_mm_fallback_backward": lambda left, right, *_, **__: 2 * _grouped(left, right),
    **dict.fromkeys(["aten.mv", "aten.dot", "aten.vdot", INT8_MATMUL], _product),
    **dict.fromkeys(ADDED_PRODUCTS - {"aten.addmm", "aten.baddbmm"}, _added_product),
}

KERNEL_FORMULAS: dict[str, Callable[..., int]] = {
    **{name: formula for name, formula in FORMULAS.items() if name.startswith("aten.")},
    **dict.fromkeys(["aten.mm", "aten.bmm", FLOAT8_MATMUL], _product),
    **dict.fromkeys(ADDED_PRODUCTS, _added_product),
    "aten.convolution": _convolution,
    **dict.fromkeys(RECURRENT_LAYERS, _recurrent),
    **{f"{name}_backward": _recurrent_backward for name in RECURRENT_LAYERS},
}
"""Every operator that multiplies matrices, for counting without torch's counter."""
