"""Unwrapping the modules that only wrap a model: DDP, DataParallel, FSDP1, DeepSpeed, compilation, checkpointing.

Each keeps the real module as a child under a key of its own, which then shows up in every parameter's name.

Run on torch 2.6, 2.13 and 2.14, and deepspeed 0.20.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from toolkit._base.imports import is_instance

if TYPE_CHECKING:
    from torch.nn import Module

COMPILED = "_orig_mod"
CHECKPOINTED = "_checkpoint_wrapped_module"
FSDP1_SHARDED = "_fsdp_wrapped_module"
DATA_PARALLEL = "module"
WRAPPER_KEYS = frozenset({COMPILED, CHECKPOINTED, FSDP1_SHARDED, DATA_PARALLEL})
TRAINED = "_trained_model"  # in a `Workload`, which adds nothing to names either, but is never left out
TRANSPARENT_KEYS = WRAPPER_KEYS | {TRAINED}

# Any model may call a child "module", so that key marks a wrapper only in these classes.
_DATA_PARALLEL_CLASSES = (
    ("torch.nn.parallel", "DistributedDataParallel"),
    ("torch.nn.parallel", "DataParallel"),
    ("deepspeed", "DeepSpeedEngine"),
)


def is_wrapper(module: Module, key: str) -> bool:
    """Whether `module` only wraps its child `key`, and so adds nothing to the names of the bare model."""
    if key == DATA_PARALLEL:
        return any(is_instance(module, library, name) for library, name in _DATA_PARALLEL_CLASSES)
    return key in TRANSPARENT_KEYS


def unwrapped(module: Module, through: Collection[str] = WRAPPER_KEYS) -> Module:
    """The module inside all the wrappers around it, or inside those of the kinds in `through`."""
    for key in through:
        child = module._modules[key] if key in module._modules else None  # noqa: SIM401 (TorchScript's has no get)
        if child is not None and is_wrapper(module, key):
            return unwrapped(child, through)
    return module


def child_prefix(module: Module, prefix: str, key: str) -> str:
    """What the bare names under the child `key` start with, given that those under `module` start with `prefix`."""
    return prefix if is_wrapper(module, key) else f"{prefix}{key}."


def modules_by_prefix(
    module: Module, prefix: str = "", stop_at: Collection[Module] = ()
) -> Iterator[tuple[str, Module]]:
    """Every module with the prefix of its parameters in the bare model, such as `"layers.0."`.

    A wrapper comes just before the module that it wraps, and has the same prefix. Those in `stop_at` are not entered.
    """
    yield prefix, module
    for key, child in () if module in stop_at else module._modules.items():
        if child is not None:
            yield from modules_by_prefix(child, child_prefix(module, prefix, key), stop_at)


def optimizer_layers(optimizer: object) -> list[object]:
    """An optimizer and those inside it, outermost first. Accelerate, Lightning and DeepSpeed all wrap in this way."""
    layers = [optimizer]
    while (inner := getattr(layers[-1], "optimizer", None)) is not None and inner not in layers:
        layers.append(inner)
    return layers


def bare_keys(model: Module, keys: Collection[str]) -> dict[str, str]:
    """For each key of a model's state dict, the key that the model would have without its wrappers."""

    def bare(key: str) -> str:
        module: Module | None = model
        kept = []
        for part in key.split("."):
            module = unwrapped(module, WRAPPER_KEYS - {part}) if module is not None else None  # some hide their key
            if module is None or not is_wrapper(module, part):
                kept.append(part)
            module = module._modules[part] if module is not None and part in module._modules else None
        return ".".join(kept)

    return {key: bare(key) for key in keys}
