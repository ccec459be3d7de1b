"""Giving a parameter that ZeRO-3 has partitioned another shape, while it stays the same object.

Run on deepspeed 0.20.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


def repartition(parameter: Any, values: Tensor) -> None:
    """Make `values`, which every rank has whole, the parameter's. The parameter must not be gathered."""
    import torch

    donor = torch.nn.Parameter(values, parameter.requires_grad)
    parameter.convert_to_zero_parameters([donor])
    for key, value in vars(donor).items():
        # DeepSpeed's methods are closures over the parameter that they were made for, so only its data is taken.
        if key.startswith("ds_") and key != "ds_id" and not callable(value):
            setattr(parameter, key, value)
