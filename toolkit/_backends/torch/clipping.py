"""Keeping the norm of each gradient, which `clip_grad_norm_` computes and throws away. This file imports torch.

Run on torch 2.6 and 2.14.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.utils import clip_grad
from torch.utils._foreach_utils import _group_tensors_by_device_and_dtype

from toolkit._backends.torch.dispatch import Function

TOTAL_NORM = (clip_grad, "_get_total_norm"), (torch.nn.utils, "get_total_norm")
"""Where `clip_grad_norm_` and Accelerate look up, in each call, the function that reads the gradients."""


def telling(original: Function, listener: Callable[[list[Tensor], Tensor | None], None]) -> Function:
    """A `get_total_norm` with the same results. It gives `listener` the tensors and, if they are plain, their norms."""

    def get_total_norm(
        tensors: list[Tensor], norm_type: float = 2.0, error_if_nonfinite: bool = False, foreach: bool | None = None
    ) -> object:
        is_usual = norm_type == 2 and not error_if_nonfinite and foreach is not False
        norms = None
        if type(tensors) is list:  # a lone tensor or an iterator is the user's own business
            norms = _norms(tensors) if is_usual and _are_plain(tensors, original) else None
            listener(tensors, norms)
        if norms is None:
            return original(tensors, norm_type, error_if_nonfinite, foreach)
        return torch.linalg.vector_norm(norms)

    return get_total_norm


@torch.no_grad()
def _norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors, 2.0))


def _are_plain(tensors: list[Tensor], original: Function) -> bool:
    if set(map(type, tensors)) != {Tensor}:
        return False
    (device, dtype), *others = _group_tensors_by_device_and_dtype([tensors])  # type: ignore[list-item]
    is_known = device.type in ("cpu", "cuda") and dtype in (torch.float32, torch.bfloat16)  # float16's may overflow
    return is_known and not others and _agrees_with(original, device, dtype)


@functools.cache
def _agrees_with(original: Function, device: torch.device, dtype: torch.dtype) -> bool:
    """To the last bit. A later torch may compute its total in another way, and clipping must then stay its own."""
    tensors = [torch.arange(3**power, device=device).sin().to(dtype) for power in range(11)]
    lists = [tensors[:end] for end in range(1, len(tensors) + 1)]
    totals = [(torch.linalg.vector_norm(_norms(some)), original(some)) for some in lists]
    return all(ours.dtype is theirs.dtype and torch.equal(ours, theirs) for ours, theirs in totals)
