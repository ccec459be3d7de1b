"""Building transformers' models, and choosing the kernels that they run.

Run on transformers 4.57 and 5.27.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from toolkit._base.imports import is_config

if TYPE_CHECKING:
    from torch.nn import Module

_ENCODER_DECODERS = ("AutoModelForSeq2SeqLM", "AutoModelForSpeechSeq2Seq")
_LANGUAGE_MODELS = ("AutoModelForCausalLM", "AutoModelForMaskedLM", "AutoModelForImageTextToText")


def constructor_of(model_class: Any) -> Callable[..., Module] | None:
    """What builds a `model_class` from a config and a `dtype=`, or None if it is no model of transformers'."""
    return getattr(model_class, "_from_config", None)


def default_constructor(config: Any) -> Callable[..., Module]:
    """The same for a config that names no class: its language model if it has one, or else the model with no head."""
    import transformers

    names = _ENCODER_DECODERS if getattr(config, "is_encoder_decoder", False) else ()
    factories = (getattr(transformers, name) for name in (*names, *_LANGUAGE_MODELS))
    factory = next((auto for auto in factories if type(config) in auto._model_mapping), transformers.AutoModel)
    return functools.partial(factory.from_config, trust_remote_code=False)


def set_attention(config: Any, implementation: str | None) -> None:
    """Choose the attention of the model that `config` will build. With None, transformers chooses."""
    config._attn_implementation = implementation


def use_visible_kernels(config: Any, *, on_meta: bool) -> None:
    """Replace kernels from other packages, such as FlashAttention, which a dispatch mode cannot see into."""
    settings = vars(config)  # the setters would also change nested configs, which are each handled on their own
    if settings.get("_attn_implementation_internal") not in ("eager", "sdpa", None):
        settings["_attn_implementation_internal"] = "sdpa"
    if on_meta:
        settings["_experts_implementation_internal"] = "batched_mm"  # the others read the router's choices
    elif settings.get("_experts_implementation_internal") not in ("eager", "batched_mm", "grouped_mm", None):
        settings["_experts_implementation_internal"] = "eager"


@contextlib.contextmanager
def autocast_allowed_on_meta(model: Module) -> Iterator[None]:
    """Let a model of transformers 4 run on the meta device, and do nothing for any other.

    Its rotary embeddings call `torch.autocast` with their input's device, and torch refuses "meta". The only cure is
    to swap that class, for the whole process. Code from a model's repo is mostly copied from those versions.
    """
    import torch

    is_version_4 = getattr(sys.modules.get("transformers"), "__version__", "").startswith("4.")
    affected = ("transformers_modules.", "transformers.") if is_version_4 else ("transformers_modules.",)
    classes = {base for module in model.modules() for base in type(module).__mro__}
    if not any(base.__module__.startswith(affected) for base in classes):
        yield
        return

    class AutocastOrMeta(torch.autocast):
        def __init__(self, device_type: str, *args: Any, **kwargs: Any) -> None:
            super().__init__("cpu" if device_type == "meta" else device_type, *args, **kwargs)

    original = torch.autocast
    vars(torch)["autocast"] = AutocastOrMeta
    try:
        yield
    finally:
        vars(torch)["autocast"] = original


def configs_in(model: Module) -> list[Any]:
    """The configs that a model's modules hold, each once."""
    configs = [vars(module).get("config") for module in model.modules()]
    return list({id(config): config for config in configs if is_config(config)}.values())


def attention_of(config: Any) -> str:
    return config._attn_implementation or "eager"


def supports_attention(model: Any, implementation: str) -> bool:
    # Only models that go through the shared attention interface can be given a stand-in for FlashAttention.
    has_flash = model._supports_flash_attn and model._can_set_attn_implementation()
    return bool({"eager": True, "sdpa": model._supports_sdpa}.get(implementation, has_flash))


def use_training_kernels(config: Any, attention: str) -> None:
    """Set the attention, and have experts run as they do in training: as grouped matmuls, unless a loop was chosen."""
    settings = vars(config)
    settings["_attn_implementation_internal"] = attention
    if settings.get("_experts_implementation_internal") not in ("eager", "batched_mm", None):
        settings["_experts_implementation_internal"] = "grouped_mm"


@contextlib.contextmanager
def attention_replaced(model: Module, function: Callable[..., Any]) -> Iterator[None]:
    """Have the model call `function` for attention, with no mask. The caller restores the configs."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    name = f"toolkit_{id(model)}"  # another thread's trace has another name
    for config in configs_in(model):
        vars(config)["_attn_implementation_internal"] = name
    ALL_ATTENTION_FUNCTIONS[name] = function
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS[name]
