"""Recognising objects from heavy libraries without importing those libraries."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeGuard

if TYPE_CHECKING:
    import torch
    from transformers import Trainer


def is_instance(value: object, module: str, name: str) -> bool:
    """Whether `value` is a `module.name`. Nothing can be one unless the user has imported that module."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def is_tensor(value: object) -> TypeGuard[torch.Tensor]:
    return is_instance(value, "torch", "Tensor")


def is_module(value: object) -> TypeGuard[torch.nn.Module]:
    return is_instance(value, "torch.nn", "Module")


def is_dtensor(value: object) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def is_config(value: object) -> bool:
    return is_instance(value, "transformers.configuration_utils", "PretrainedConfig")


def is_trainer(value: object) -> TypeGuard[Trainer]:
    return is_instance(value, "transformers.trainer", "Trainer")


def transformers_in(outermost: torch.nn.Module) -> Iterator[Any]:
    """The transformers models at or inside a module, such as DDP's or peft's wrapper, outermost first."""
    for module in outermost.modules():
        if is_instance(module, "transformers.modeling_utils", "PreTrainedModel"):
            yield module


def transformers_class(model: object) -> type | None:
    """The class of transformers' own that a model is or derives from."""
    for kind in type(model).__mro__:
        if kind.__module__.startswith("transformers.models."):
            return kind
    return None


def default_group() -> torch.distributed.ProcessGroup | None:
    """The process group of all ranks, if there is one."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized():
        return None
    group: torch.distributed.ProcessGroup = dist.group.WORLD
    return group
