"""The operators that a pass runs in another way than the model asks, because of how they round."""

from collections.abc import Callable

import torch
from torch import Tensor

from toolkit._backends.torch.dispatch import Args, Kwargs, Operator, map_tensors, schema_of, tensors_in

Execute = Callable[[Operator, Args, Kwargs], object]

_DRAWS = {"aten.randn", "aten.randn_like", "aten.normal", "aten.normal_"}  # a cast could round a uniform one up to 1
# These add their terms one by one, where other kernels add them in pairs or in blocks.
_SERIAL_SUMS = {f"aten.{name}{end}" for name in ("index_add", "scatter_add", "scatter_reduce") for end in ("", "_")}
# These round the coordinates of their samples, which are far larger than the distances between them.
_RESIZES = {
    f"aten.{name}{end}"
    for name in ("upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d")
    for end in ("", "_backward")
} | {"aten._upsample_bilinear2d_aa", "aten._upsample_bicubic2d_aa", "aten.grid_sampler_2d", "aten.grid_sampler_3d"}

ADJUSTED_OPERATORS = {*_DRAWS, *_SERIAL_SUMS, *_RESIZES, "aten.threshold_backward"}


def run_adjusted(
    execute: Execute, operator: Operator, args: Args, kwargs: Kwargs, *, epsilon: float, has_jitter: bool
) -> object:
    """Call one of the `ADJUSTED_OPERATORS`. With jitter, they show the rounding that jitter alone would not change."""
    name = schema_of(operator).name
    if name in _DRAWS and epsilon >= torch.finfo(torch.float32).eps:  # one seed gives other numbers in each dtype
        return _run_in(torch.float32, execute, operator, args, kwargs)
    if name in _DRAWS or not has_jitter:
        return execute(operator, args, kwargs)
    if name in _RESIZES:
        return _run_in(torch.float32 if args[0].is_mps else torch.float64, execute, operator, args, kwargs)
    if name in _SERIAL_SUMS:
        return execute(operator, _in_reverse_order(*args), kwargs)
    # A ReLU within rounding of zero may be off in the other model, so here it passes no gradient.
    gradient, activation, threshold = args
    return execute(operator, (gradient, activation, threshold + 6 * epsilon * activation.abs().mean().item()), kwargs)


def _run_in(dtype: torch.dtype, execute: Execute, operator: Operator, args: Args, kwargs: Kwargs) -> object:
    """The result is cast back to the dtype that it would have had."""
    asked = kwargs.get("dtype") or next((tensor.dtype for tensor in tensors_in(args)), dtype)
    if asked is dtype or not asked.is_floating_point or "out" in kwargs:
        return execute(operator, args, kwargs)
    cast_args, _ = map_tensors(lambda tensor: tensor.to(dtype), args, {})
    [result] = tensors_in([execute(operator, cast_args, kwargs | {"dtype": dtype} if "dtype" in kwargs else kwargs)])
    return args[0].copy_(result) if schema_of(operator).written else result.to(asked)


def _in_reverse_order(total: Tensor, dim: int, index: Tensor, terms: Tensor, *rest: object) -> Args:
    if not index.ndim:
        return total, dim, index, terms, *rest
    along = dim if index.ndim > 1 else 0
    return total, dim, index.flip(along), terms.narrow(dim, 0, index.size(along)).flip(dim), *rest
