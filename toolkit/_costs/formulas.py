"""The FLOPs of each operator that multiplies matrices, from its arguments. A multiply-add is two."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.nn import Module

from toolkit._backends.torch.dispatch import (
    FLOAT8_MATMUL,
    FUSED_ATTENTION,
    GROUPED_MATMULS,
    INT8_MATMUL,
    MPS_ATTENTION,
    RECURRENT_LAYERS,
    Args,
    tensors_in,
)

Formula = Callable[..., int]
"""Takes an operator's positional arguments, and its result as `out_val`."""

# The operators whose first argument is added to the matmul of the next two.
ADDED_MATMULS = {f"aten.{name}{suffix}" for name in ("addmm", "baddbmm", "addmv", "addbmm") for suffix in ("", "_")}
ADDED_MATMULS.add("toolkit.added_matmul")
BATCHED_MATMULS = {"aten.bmm", "aten.baddbmm"}


def operands_of(operator: str, args: Args) -> list[Tensor]:
    """An operator's tensors, from the first that is multiplied."""
    return tensors_in(args[1:] if operator in ADDED_MATMULS else args)


def _attention_matmuls(query: Tensor, key: Tensor, value: Tensor) -> tuple[int, int]:
    """FLOPs of queries against keys and of weights against values, for (batch, heads, length, size) tensors."""
    pairs = math.prod(query.shape[:-1]) * key.shape[-2]
    return 2 * pairs * query.shape[-1], 2 * pairs * value.shape[-1]


def attention(query: Tensor, key: Tensor, value: Tensor, *_: object, **__: object) -> int:
    return sum(_attention_matmuls(query, key, value))


def attention_backward(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: object, **__: object) -> int:
    # Count the matmuls that autograd would run unfused. Kernels also redo the scores, which is no work of the model's.
    scores, mixing = _attention_matmuls(query, key, value)
    if not (query.requires_grad or key.requires_grad or value.requires_grad):
        return 2 * (scores + mixing)  # compiled code, and a tensor subclass, pass tensors that have lost the flag
    score_gradients = query.requires_grad + key.requires_grad
    mixing_gradients = value.requires_grad + (score_gradients > 0)
    return scores * score_gradients + mixing * mixing_gradients


def _convolution(*args: object, out_val: Tensor) -> int:
    image, weight, *_ = tensors_in(args)
    transposed = args[6]
    positions = image.shape[0] * math.prod((image if transposed else out_val).shape[2:])
    return 2 * positions * weight.numel()


def _convolution_backward(gradient: Tensor, image: Tensor, weight: Tensor, *options: list[int], **_: object) -> int:
    # Each gradient costs what the forward pass did. The weight's shape already accounts for groups.
    _bias_sizes, _stride, _padding, _dilation, transposed, _output_padding, _groups, wanted = options
    for_image, for_weight, _for_bias = wanted
    positions = image.shape[0] * math.prod((image if transposed else gradient).shape[2:])
    return 2 * positions * weight.numel() * int(for_image + for_weight)


def _grouped(left: Tensor, right: Tensor, *_: object, **__: object) -> int:
    # Unless both are stacks, the groups divide one dimension between them and so add no work.
    stacks = left.shape[0] if left.ndim == right.ndim == 3 else 1
    return 2 * stacks * left.shape[-2] * left.shape[-1] * right.shape[-1]


def _matmul(left: Tensor, right: Tensor, *_: object, **__: object) -> int:
    return 2 * left.numel() * (right.shape[-1] if right.ndim > 1 else 1)


def _added_matmul(added: Tensor, left: Tensor, right: Tensor, *_: object, **__: object) -> int:
    return _matmul(left, right)


def _linear_backward(features: Tensor, gradient: Tensor, weight: Tensor, wanted: list[bool], **_: object) -> int:
    # MPS has one kernel for the gradients of a linear layer. Each costs what the forward pass did.
    for_features, for_weight, _for_bias = wanted
    return 2 * features.numel() * len(weight) * int(for_features + for_weight)


def _recurrent(sequence: Tensor, weights: Tensor | list[Tensor], *others: Tensor, **_: object) -> int:
    # cuDNN takes a list with the weights of all layers, and oneDNN the two matrices of one.
    matrices = weights if isinstance(weights, list) else [weights, others[0]]
    return 2 * math.prod(sequence.shape[:-1]) * sum(matrix.numel() for matrix in matrices if matrix.ndim == 2)


def _linear(features: Tensor, out_features: int, *_: object, **__: object) -> int:
    return 2 * features.numel() * out_features


def _twice(formula: Formula) -> Formula:
    """A backward kernel that takes the arguments of its forward, and computes the gradients of both operands."""
    return lambda *args, **_: 2 * formula(*args)


FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(["aten.mm", "aten.bmm", "aten.mv", "aten.dot", "aten.vdot", INT8_MATMUL, FLOAT8_MATMUL], _matmul),
    **dict.fromkeys(ADDED_MATMULS, _added_matmul),
    "aten.linear_backward": _linear_backward,
    "aten.convolution": _convolution,
    "aten.convolution_backward": _convolution_backward,
    **dict.fromkeys([*FUSED_ATTENTION, MPS_ATTENTION], attention),
    **{f"{name}_backward": attention_backward for name in FUSED_ATTENTION},
    **dict.fromkeys([*GROUPED_MATMULS, "transformers.grouped_mm_fallback"], _grouped),
    "transformers.grouped_mm_fallback_backward": _twice(_grouped),
    **dict.fromkeys(RECURRENT_LAYERS, _recurrent),
    **{f"{name}_backward": _twice(_recurrent) for name in RECURRENT_LAYERS},
    # The stand-ins for other libraries' kernels, from `_tracing.kernels`.
    "toolkit.attention": attention,
    "toolkit.attention_backward": attention_backward,
    "toolkit.quantised_linear": _linear,
    "toolkit.quantised_linear_backward": _linear,
    "toolkit.chunked_loss": lambda states, weight, *_, **__: _linear(states, len(weight)),
    "toolkit.chunked_loss_backward": lambda states, vocabulary, count, **_: count * _linear(states, vocabulary),
}


class DeclaredCost(NamedTuple):
    operator: str  # the one of torch's that would have done the work
    forward: int
    backward: int


def declares_sizes(layer: Module) -> bool:
    """Whether this is a linear layer or a convolution, whose cost follows from its attributes whatever it runs."""
    return _is_linear(layer) or _is_convolution(layer)


def declared_cost(layer: Module, features: Tensor, output: Tensor) -> DeclaredCost | None:
    sizes = vars(layer)
    if _is_linear(layer) and output.shape[-1:] == (sizes["out_features"],):
        operator = "aten.mm"
        multiply_adds = output.numel() * sizes["in_features"]
    elif _is_convolution(layer):
        operator = "aten.convolution"
        taps = math.prod(sizes["kernel_size"])
        if sizes.get("transposed"):
            multiply_adds = features.numel() * taps * sizes["out_channels"] // sizes["groups"]
        else:
            multiply_adds = output.numel() * taps * sizes["in_channels"] // sizes["groups"]
    else:
        return None
    trains_matrix = any(parameter.requires_grad and parameter.ndim > 1 for parameter in layer.parameters())
    gradients = features.requires_grad + trains_matrix  # each costs what the forward pass did
    return DeclaredCost(operator, 2 * multiply_adds, 2 * multiply_adds * gradients)


def _is_linear(layer: Module) -> bool:
    return _has_integers(layer, "in_features", "out_features")


def _is_convolution(layer: Module) -> bool:
    has_kernel = isinstance(vars(layer).get("kernel_size"), tuple)
    return has_kernel and _has_integers(layer, "in_channels", "out_channels", "groups")


def _has_integers(layer: Module, *names: str) -> bool:
    return all(type(vars(layer).get(name)) is int for name in names)
