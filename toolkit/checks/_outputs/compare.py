"""`compare_outputs`. This file imports no torch until it is called."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from toolkit._base.imports import is_instance, is_module
from toolkit._base.warnings import warn_at_caller
from toolkit.errors import UnsupportedModelError

if TYPE_CHECKING:
    from torch.nn import Module

    from toolkit.checks._outputs.result import OutputDiff


def compare_outputs(first: Module, second: Module, inputs: object, *, gradients: bool = False) -> OutputDiff:
    """Whether two models compute the same up to rounding, and if not, in which module they part.

    >>> import copy, torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Linear(8, 8))
    >>> compare_outputs(model, copy.deepcopy(model).bfloat16(), torch.randn(16, 8)).same
    True
    >>> port = torch.nn.Sequential(model[0], torch.nn.GELU("tanh"), model[2])
    >>> compare_outputs(model, port, torch.randn(16, 8)).module
    '1'

    Modules are paired by what they compute, so the two may differ in names, structure, dtype, device and output type.
    Copies of them run in eval mode: neither model nor the inputs change.

    Args:
        first: The reference. Modules are reported by their names in it.
        second: The port, the merge or the conversion.
        inputs: One argument, a tuple of arguments, or a mapping of keywords. Tensors are moved to each model's device,
            and floating ones are cast to its dtype.
        gradients: Whether to compare the backward pass too.

    Raises:
        TypeError: A model is no module, or returns no tensor.
        ValueError: Both models return nothing but NaN, or one is a peft model that holds the other.
        UnsupportedModelError: A model's weights are sharded, offloaded or on the meta device.
    """
    import numpy as np

    from toolkit.checks._outputs.comparison import Comparison
    from toolkit.checks._outputs.notes import blind_spot
    from toolkit.checks._outputs.structures import padding_in

    epsilon = max(_checked_epsilon(first, "first"), _checked_epsilon(second, "second"))
    _check_not_merged_in_place(first, second)
    comparison = Comparison(first, second, inputs, epsilon)
    compare = Comparison.with_gradients if gradients else Comparison.forward_only
    with np.errstate(invalid="ignore"):  # gradients may overflow in both models
        diff = compare(comparison)
        if diff.same and blind_spot(diff.rows) and (is_padding := padding_in(inputs)) is not None:
            diff = compare(dataclasses.replace(comparison, is_padding=is_padding))
            note = "padded positions were left out, since rounding moved the results too far with them"
            diff = dataclasses.replace(diff, notes=(*diff.notes, note))
    if diff.same and (reason := blind_spot(diff.rows)):
        warn_at_caller(f"no difference was found, but the comparison is inconclusive: {reason}")
        return dataclasses.replace(diff, notes=(*diff.notes, reason))
    return diff


def _check_not_merged_in_place(first: Module, second: Module) -> None:
    for outer, inner in (first, second), (second, first):
        if is_instance(outer, "peft.peft_model", "PeftModel") and any(module is inner for module in outer.modules()):
            raise ValueError(
                "one model is part of the other, so it would be compared with itself. peft's merge_and_unload() and "
                "unload() work in place: load the adapter again, and merge copy.deepcopy(model)"
            )


def _checked_epsilon(model: Module, side: str) -> float:
    """That of the model's coarsest weights."""
    import torch

    from toolkit._backends.loading import holds_weights_elsewhere
    from toolkit._base.imports import is_dtensor
    from toolkit.checks._outputs.rounding import autocast_epsilon

    if not is_module(model):
        raise TypeError(f"{side} is a {type(model).__name__}; expected a torch module. Wrap a function in one")
    weights = list(model.parameters())
    if holds_weights_elsewhere(model) or any(weight.is_meta or is_dtensor(weight) for weight in weights):
        raise UnsupportedModelError(
            f"{side} has weights that are sharded, offloaded or on the meta device. Load it whole, in one process"
        )
    dtypes = {weight.dtype for weight in weights if weight.is_floating_point() and weight.element_size() > 1}
    return max(autocast_epsilon(), *(torch.finfo(dtype).eps for dtype in dtypes or {torch.float32}))
