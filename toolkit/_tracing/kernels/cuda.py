"""Every place where a GPU keeps something else than a CPU does, each with its source in torch.

The step is traced on fake CPU tensors, since torch cannot run autograd or autocast for a GPU that is not there.
`call_as_on_cuda` steps in above autograd, and swaps the few functions that differ for ones that allocate and save what
CUDA's do. Paths are under aten/src/ATen.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional

from toolkit._backends.torch.autograd import Context
from toolkit._backends.torch.dispatch import Args, Function, FunctionMode, Kwargs, tree_map_only
from toolkit._base.dtype_names import dtype_name
from toolkit._devices.kernels import AttentionCall, has_fused_attention
from toolkit._tracing.isolation.switches import Replacement, original_of
from toolkit._tracing.kernels.operators import autocast, operator
from toolkit.errors import UnsupportedModelError

_HALVES = (torch.float16, torch.bfloat16)

# autocast_mode.h, AT_FORALL_FP32 and AT_FORALL_FP32_SET_OPT_DTYPE: what CUDA's autocast runs in float32 and the CPU's
# does not. Of the second list, most kernels read 16 bits and write 32, so no copy of the input is made.
RUN_IN_FLOAT32 = frozenset(
    {
        *("acos", "asin", "cosh", "erfinv", "exp", "expm1", "log", "log10", "log1p", "log2", "logsumexp", "pow"),
        *("reciprocal", "rsqrt", "sinh", "softplus", "tan", "layer_norm", "group_norm", "rms_norm"),
        *("cosine_similarity", "dist", "pdist", "renorm"),
    }
)
RETURN_FLOAT32 = frozenset({"softmax", "log_softmax", "sum", "cumsum", "cumprod", "norm", "linalg_vector_norm"})
# Python's spellings of operators on those lists.
_ALSO_IN_FLOAT32 = frozenset({"__pow__", "__rpow__", "square", "interpolate"})


def call_as_on_cuda(card: str, function: Function, args: Args, kwargs: Kwargs) -> object:
    """For a `FunctionMode`, once it has the name of a card."""
    if torch.is_autocast_enabled("cpu"):
        name = getattr(function, "__name__", "")
        if name in RUN_IN_FLOAT32 or name in _ALSO_IN_FLOAT32:
            args, kwargs = tree_map_only(Tensor, _widened, (args, kwargs))
        elif name in RETURN_FLOAT32 and _leaves_dtype_open(args, kwargs):
            kwargs = kwargs | {"dtype": torch.float32}
    if function is functional.multi_head_attention_forward:  # it calls attention and dropout, which must be seen
        if not hasattr(torch.overrides, "redispatch_function"):
            raise UnsupportedModelError("nn.MultiheadAttention can be traced for a GPU only on torch 2.13 or newer")
        with FunctionMode(functools.partial(call_as_on_cuda, card)):
            return torch.overrides.redispatch_function(function, (), args, kwargs)
    if function is functional.scaled_dot_product_attention:
        return _attention(card, *args, **kwargs)
    return _REPLACEMENTS.get(function, function)(*args, **kwargs)


def autocast_replacements() -> list[Replacement]:
    """What makes `torch.autocast("cuda")` in the user's code act on the fake tensors, which pass for a CPU's."""
    construct = original_of(torch.autocast, "__init__")

    def on_cpu(function: Function) -> Function:
        return lambda *args: function(*("cpu" if argument == "cuda" else argument for argument in args or ["cuda"]))

    def construct_on_cpu(
        self: torch.autocast, device_type: str, dtype: torch.dtype | None = None, *args: object, **kwargs: object
    ) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.float16
        construct(self, device_type, dtype, *args, **kwargs)

    names = "is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype"
    switches: list[Replacement] = [(torch, name, on_cpu(original_of(torch, name))) for name in names]
    return [(torch.autocast, "__init__", construct_on_cpu), *switches]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _HALVES else tensor


def _leaves_dtype_open(args: Args, kwargs: Kwargs) -> bool:
    is_given = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    return bool(args) and getattr(args[0], "dtype", None) in _HALVES and not is_given


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """native/Dropout.cpp: CUDA's fused kernel keeps a mask of one byte an element. The CPU keeps one of floats."""
    if training and 0 < p < 1 and not inplace:
        return torch.native_dropout(input, p, True)[0]
    return functional.dropout(input, p, training, inplace)


def _cross_entropy(input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """autocast_mode.cpp: the CPU casts the logits to float32. CUDA casts only their log-softmax, for `nll_loss`."""
    if not torch.is_autocast_enabled("cpu") or target.is_floating_point() or args:
        return functional.cross_entropy(input, target, *args, **kwargs)
    kwargs.pop("label_smoothing", None)  # it adds only a sum for each row
    return functional.nll_loss(input.log_softmax(min(1, input.ndim - 1)), target, **kwargs)


@operator("rms_norm")
def _rms_norm_kernel(input: Tensor) -> tuple[Tensor, Tensor]:
    """native/layer_norm.cpp: CUDA keeps the input and one float a row. The CPU keeps each intermediate result."""
    return input.new_empty(input.shape[:-1], dtype=torch.float32), input.new_empty(input.shape)


@operator("rms_norm_backward")
def _rms_norm_backward_kernel(gradient: Tensor, trained: list[Tensor]) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in trained]


class _FusedRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, input: Tensor, weight: Tensor | None) -> Tensor:
        scales, output = _rms_norm_kernel(input)
        ctx.save_for_backward(input, weight, scales)
        return output

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _by_input(ctx, _rms_norm_backward_kernel(gradient, _trained(ctx, ctx.saved_tensors)))


def _rms_norm(
    input: Tensor, normalized_shape: list[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    if weight is not None and weight.dtype != input.dtype:
        return functional.rms_norm(input, normalized_shape, weight, eps)
    output: Tensor = _FusedRmsNorm.apply(input, weight)
    return output


def _trained(ctx: Context, saved: tuple[Tensor, ...]) -> list[Tensor]:
    """The inputs that need gradients, of a function that saved its inputs first."""
    return [tensor for tensor, needed in zip(saved, ctx.needs_input_grad, strict=False) if needed]


def _by_input(ctx: Context, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    return tuple(gradients.pop(0) if needed else None for needed in ctx.needs_input_grad)


@operator("attention")
def _attention_kernel(query: Tensor, key: Tensor, value: Tensor, *, unmasked: float) -> tuple[Tensor, Tensor]:
    """native/transformers/cuda/attention.cu: FlashAttention and the memory-efficient kernel.

    Both keep their inputs, their output and one float for each query, whatever the dropout. Tensors are laid out as
    (batch, heads, length, size), with the heads innermost in the output's memory.
    """
    batch, heads, length, _ = query.shape
    size = value.shape[-1]
    output = query.new_empty_strided((batch, heads, length, size), (length * heads * size, size, heads * size, 1))
    return output, query.new_empty(batch, heads, length, dtype=torch.float32)


@operator("attention_backward")
def _attention_backward_kernel(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, trained: list[Tensor], *, unmasked: float
) -> list[Tensor]:
    """flash_attn/flash_api.cpp, mha_bwd: the gradients, and then its workspace.

    The queries' gradient is summed in float32, and those of grouped keys and values are first written for every head.
    """
    workspace = [query.new_empty(query.shape, dtype=torch.float32)]
    if key.shape[1] != query.shape[1]:
        workspace += [query.new_empty(*query.shape[:2], *tensor.shape[2:]) for tensor in (key, value)]
    return [torch.empty_like(tensor) for tensor in trained] + workspace


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, unmasked: float
    ) -> Tensor:
        ctx.unmasked = unmasked
        output, log_sums = _attention_kernel(query, key, value, unmasked=unmasked)
        ctx.save_for_backward(query, key, value, bias, output, log_sums)
        return output

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *_ = saved = ctx.saved_tensors
        gradients = _attention_backward_kernel(gradient, query, key, value, _trained(ctx, saved), unmasked=ctx.unmasked)
        return _by_input(ctx, gradients)


def _attention(
    card: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: object,
) -> Tensor:
    """native/transformers/attention.cpp: the CPU's fused kernel takes no dropout and no learnt bias. CUDA's do."""
    if query.ndim == key.ndim == 4 and query.shape[1] % key.shape[1] and query.shape[1] > 1:
        raise RuntimeError(f"{key.shape[1]} heads of keys do not divide {query.shape[1]} heads of queries")
    query, key, value = autocast(query), autocast(key), autocast(value)
    bias = None if attn_mask is None else autocast(attn_mask)
    if bias is not None and bias.dtype is torch.bool:  # a window's mask, which each layer converts and keeps
        bias = query.new_empty(bias.shape)
    if not _has_fused_kernel(card, query, key, value, bias):
        with torch.autocast("cpu", enabled=False):
            return _unfused_attention(query, key, value, bias, dropout_p)
    if bias is not None:
        bias = bias.expand(*query.shape[:-1], key.shape[-2])
    output: Tensor = _FusedAttention.apply(query, key, value, bias, 0.5 if is_causal else 1.0)
    return output


def _has_fused_kernel(card: str, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> bool:
    if query.ndim != 4:
        return False
    sizes, is_grouped = (query.shape[-1], value.shape[-1]), key.shape[1] != query.shape[1]
    call = AttentionCall(dtype_name(query.dtype), query.itemsize, *sizes, bias is not None, is_grouped)
    return has_fused_attention(call, card, tuple(map(int, torch.__version__.split(".")[:2])))


def _unfused_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float) -> Tensor:
    """native/transformers/attention.cpp, _scaled_dot_product_attention_math, which computes in float32."""
    dtype = query.dtype
    query, key, value = _widened(query) * 1.0, _widened(key), _widened(value)
    if query.ndim == 4 and key.shape[1] != query.shape[1]:
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    scores = query @ (key.transpose(-2, -1) * 1.0)
    if bias is not None:
        scores.add_(bias)
    weights = _dropout(scores.softmax(-1), dropout)
    del scores
    return (weights @ value).to(dtype)


_REPLACEMENTS: dict[Function, Function] = {
    functional.dropout: _dropout,
    functional.cross_entropy: _cross_entropy,
    functional.rms_norm: _rms_norm,
    torch.rms_norm: _rms_norm,
}


def flash_attention(
    module: Module, query: Tensor, key: Tensor, value: Tensor, *_: object, **options: Any
) -> tuple[Tensor, None]:
    """The flash-attn package as transformers calls it. It takes a window as a number, so no mask is built or kept."""
    window = min(1.0, (options.get("sliding_window") or key.shape[-2]) / key.shape[-2])
    unmasked = window * (1 - window / 2) if getattr(module, "is_causal", True) else window
    output = _FusedAttention.apply(autocast(query), autocast(key), autocast(value), None, unmasked)
    return output.transpose(1, 2), None
