"""DeepSpeed's ZeRO, which keeps its state in attributes that it sets on ordinary parameters.

Stages 1 and 2 leave the weight whole on every rank and spread the gradient. Stage 3 empties the weight too, and keeps
a slice of it in `ds_tensor`. In all stages `.grad` is None, and the public way to a gradient is a collective for each
tensor, so the shards here read the optimizer's own buffers. AutoTP, DeepSpeed's tensor parallelism, slices plain
tensors and records their whole shapes.

Run on deepspeed 0.20.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, cast

from toolkit._base.imports import default_group, is_instance

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

PARAMETER_MARKS = frozenset({"ds_numel", "_hp_mapping", "tensor_model_parallel", "allreduce"})


def is_engine(module: object) -> bool:
    return is_instance(module, "deepspeed", "DeepSpeedEngine")


def is_partitioned(parameter: object) -> bool:
    """Whether ZeRO-3 has spread this parameter's values over the ranks."""
    return hasattr(parameter, "ds_id")


def has_master_copy(parameter: object) -> bool:
    """Whether a ZeRO optimizer keeps this parameter in float32, and overwrites it from that copy at each step."""
    return hasattr(parameter, "_z3_optimizer") or hasattr(parameter, "_hp_mapping")


def loss_scale(model: Any) -> float:
    """What an engine's fp16 gradients are multiplied by until its step unscales them; 1 for any other model."""
    if not (is_engine(model) and model.fp16_enabled()):
        return 1.0
    return current_scale(model.optimizer)


def current_scale(optimizer: object) -> float:
    """What one of DeepSpeed's optimizers multiplies the loss by now."""
    scaler = getattr(optimizer, "torch_autocast_gradscaler", None)
    if scaler is not None:
        return float(scaler.get_scale())
    return float(getattr(optimizer, "loss_scale", None) or getattr(optimizer, "cur_scale", 1))


def scales_loss(optimizer: object) -> bool:
    """Whether one of DeepSpeed's optimizers skips the steps that overflow, as it does with fp16."""
    in_fp16 = any(str(group[0].dtype) == "torch.float16" for group in _kept_groups(optimizer) or [] if group)
    autocasts_to_fp16 = getattr(optimizer, "torch_autocast_gradscaler", None) is not None
    return in_fp16 or autocasts_to_fp16 or bool(getattr(optimizer, "dynamic_loss_scale", False))


def optimizer_of(model: Module) -> object:
    """The optimizer of an engine, or the ZeRO optimizer that has marked a bare model's parameters; else None."""
    if is_engine(model):
        return model.optimizer
    for parameter in model.parameters():
        marks = vars(parameter)
        owner = marks.get("_z3_optimizer") or marks.get("_zero_optimizer")
        if owner is not None:
            return owner
    return None


def is_accelerate_wrapper(optimizer: object) -> bool:
    """Whether Accelerate made this optimizer for DeepSpeed, whose step it then runs inside `backward`."""
    return is_instance(optimizer, "accelerate.utils.deepspeed", "DeepSpeedOptimizerWrapper")


def original_groups(optimizers: Iterable[object]) -> dict[int, list[Tensor]] | None:
    """The model's parameters by the number of their group, if any of `optimizers` is DeepSpeed's; else None.

    DeepSpeed replaces the tensors in `param_groups` with flat float32 copies, or under ZeRO-3 with nothing.
    """
    for optimizer in optimizers:
        kept = _kept_groups(optimizer)
        if kept is None:
            continue
        group_of = getattr(optimizer, "sub_group_to_group_id", {})  # ZeRO-3 cuts each group into several
        groups: dict[int, list[Tensor]] = defaultdict(list)
        for number, parameters in enumerate(kept):
            groups[group_of.get(number, number)] += parameters
        return groups
    return None


def _kept_groups(optimizer: object) -> list[list[Tensor]] | None:
    for attribute in ("bit16_groups", "fp16_groups", "bf16_groups"):  # each of DeepSpeed's optimizers has one
        groups: list[list[Tensor]] | None = getattr(optimizer, attribute, None)
        if groups is not None:
            return groups
    return None


def gathered(parameters: Iterable[Tensor | None]) -> contextlib.AbstractContextManager[object]:
    """A block in which ZeRO-3 parameters are whole, and keep what rank 0 writes. A collective if there are any."""
    partitioned = {id(parameter): parameter for parameter in parameters if is_partitioned(parameter)}
    if not partitioned:
        return contextlib.nullcontext()
    from deepspeed import zero

    block = zero.GatheredParameters(list(partitioned.values()), modifier_rank=0)
    return cast("contextlib.AbstractContextManager[object]", block)


def find_shard(parameter: Tensor) -> PlainShard | Zero3Shard | None:
    shard: PlainShard | Zero3Shard | None = None
    if hasattr(parameter, "ds_numel"):
        shard = Zero3Shard(parameter)
    elif hasattr(parameter, "_hp_mapping"):
        shard = Zero2Shard(parameter)
    whole_shape = _shape_before_autotp(parameter)
    if whole_shape is not None:
        shard = shard or PlainShard(parameter)
        shard.shape = whole_shape
    return shard


def may_be_part(parameter: Tensor) -> bool:
    """Whether tensor or expert parallelism may have put other parts of this weight, of unknown size, on other ranks.

    DeepSpeed takes these marks from Megatron-LM.
    """
    is_sliced = getattr(parameter, "tensor_model_parallel", False) and _shape_before_autotp(parameter) is None
    is_expert = getattr(parameter, "allreduce", True) is False and getattr(parameter, "group_name", "") != "ep_size_1"
    group = default_group() if is_sliced or is_expert else None
    return group is not None and group.size() > 1


def _shape_before_autotp(parameter: Tensor) -> tuple[int, ...] | None:
    shape = getattr(parameter, "ds_autotp_universal_checkpoint_meta", {}).get("original_shape")
    return None if shape is None else tuple(shape)


class Zero3Shard:
    """ZeRO-3: equal, padded slices of the flattened parameter."""

    def __init__(self, parameter: Any) -> None:
        self.parameter = parameter
        self.shape = tuple(getattr(parameter, "ds_shape", [parameter.ds_numel]))

    def weight(self) -> Tensor:
        part: Tensor | None = getattr(self.parameter, "ds_tensor", None)
        if part is None:
            return cast("Tensor", self.parameter)
        if part.ndim == 0:  # the slice is on an NVMe drive, and this is a placeholder for it
            return part.new_empty(0)
        return self._unpadded(part)

    def gradient(self) -> Tensor | None:
        if not (hasattr(self.parameter, "_z3_optimizer") and self.parameter.requires_grad):
            return cast("Tensor | None", self.parameter.grad)
        return self._unpadded(self.parameter._z3_optimizer.get_local_fp32_grad_for_param(self.parameter))

    def _unpadded(self, part: Tensor) -> Tensor:
        import torch.distributed as dist

        start = dist.get_rank(self.parameter.ds_process_group) * self.parameter.ds_tensor.ds_numel
        return part[: max(0, self.parameter.ds_numel - start)]


class PlainShard:
    """A parameter that is this rank's part itself."""

    def __init__(self, parameter: Any) -> None:
        self.parameter = parameter
        self.shape = tuple(parameter.shape)

    def weight(self) -> Tensor:
        return cast("Tensor", self.parameter)

    def gradient(self) -> Tensor | None:
        return self.weight().grad


class Zero2Shard(PlainShard):
    """ZeRO-1 and ZeRO-2: every rank has the weight, and some have a fragment of its gradient."""

    def gradient(self) -> Tensor | None:
        mapping = self.parameter._hp_mapping
        if mapping is None:
            return None
        try:
            fragment: Tensor = mapping.get_lp_grad_fragment(self.parameter._index_in_param_group).flatten()
        except ValueError:  # DeepSpeed raises this at any time but between the backward pass and the step
            return None
        address = mapping.lp_fragment_address
        if len(fragment) == address.numel:
            return fragment
        # The bf16 optimizer hands back the whole gradient, of which only this rank's fragment has been reduced.
        return fragment[address.start : address.start + address.numel]
