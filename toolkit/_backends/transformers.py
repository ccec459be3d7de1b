"""Building transformers' models, and choosing the kernels that they run.

Run on transformers 4.57 and 5.27.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from toolkit._base.imports import is_config

if TYPE_CHECKING:
    import torch
    from torch.nn import Module
    from transformers import PreTrainedConfig as PretrainedConfig
    from transformers import PreTrainedModel

# The methods of `Trainer` in which an epoch spends its time. transformers 4 lacks the first, which spans the rest.
EPOCH_METHODS = ("_run_epoch", "get_batch_samples", "training_step", "_maybe_log_save_evaluate")

_ENCODER_DECODERS = ("AutoModelForSeq2SeqLM", "AutoModelForSpeechSeq2Seq")
_LANGUAGE_MODELS = ("AutoModelForCausalLM", "AutoModelForMaskedLM", "AutoModelForImageTextToText")


def constructor_of(model_class: object) -> Callable[..., Module] | None:
    """What builds a `model_class` from a config and a `dtype=`, or None if it is no model of transformers'."""
    return getattr(model_class, "_from_config", None)


def build_default_class(config: PretrainedConfig, dtype: torch.dtype | None) -> Module:
    """The model of a config that names no class: its language model if it has one, or else the model with no head."""
    import transformers

    names = _ENCODER_DECODERS if getattr(config, "is_encoder_decoder", False) else ()
    factories = (getattr(transformers, name) for name in (*names, *_LANGUAGE_MODELS))
    factory = next((auto for auto in factories if type(config) in auto._model_mapping), transformers.AutoModel)
    model: Module = factory.from_config(config, dtype=dtype, trust_remote_code=False)
    return model


def requested_attention(config: Any) -> object:
    """The attention that a config object asks for. transformers 4 drops the one in a config.json."""
    return config._attn_implementation


def set_attention(config: PretrainedConfig, implementation: str | None) -> None:
    """Choose the attention of the model that `config` will build. With None, transformers chooses."""
    config._attn_implementation = implementation


def use_visible_kernels(config: PretrainedConfig) -> None:
    """Replace kernels from other packages, such as FlashAttention, which a dispatch mode cannot see into."""
    settings = vars(config)  # the setters would also change nested configs, which are each handled on their own
    if settings.get("_attn_implementation_internal") not in ("eager", "sdpa", None):
        settings["_attn_implementation_internal"] = "sdpa"
    if settings.get("_experts_implementation_internal") not in ("eager", "batched_mm", "grouped_mm", None):
        settings["_experts_implementation_internal"] = "eager"


def single_process_replacements() -> list[tuple[object, str, Callable[..., object]]]:
    """What to replace so that a model is built whole. In a ZeRO-3 run, building one is otherwise a collective."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return [] if modeling is None else [(modeling, "is_deepspeed_zero3_enabled", lambda: False)]


def configs_in(model: Module) -> list[PretrainedConfig]:
    """The configs that a model's modules hold, each once."""
    configs: list[Any] = [vars(module).get("config") for module in model.modules()]
    return list({id(config): config for config in configs if is_config(config)}.values())


def attention_of(config: PretrainedConfig) -> str:
    return config._attn_implementation or "eager"


def supports_attention(model: PreTrainedModel, implementation: str) -> bool:
    # Only models that go through the shared attention interface can be given a stand-in for FlashAttention.
    has_flash = model._supports_flash_attn and model._can_set_attn_implementation()
    return bool({"eager": True, "sdpa": model._supports_sdpa}.get(implementation, has_flash))


def use_training_kernels(config: PretrainedConfig, attention: str) -> None:
    """Set the attention, and have experts run as they do in training: as grouped matmuls, unless a loop was chosen."""
    settings = vars(config)
    settings["_attn_implementation_internal"] = attention
    if settings.get("_experts_implementation_internal") not in ("eager", "batched_mm", None):
        settings["_experts_implementation_internal"] = "grouped_mm"


@contextlib.contextmanager
def attention_replaced(model: Module, function: Callable[..., object]) -> Iterator[None]:
    """Have a copy of a model call `function` for attention, with no mask. Its configs are changed for good."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    name = f"toolkit_{id(model)}"
    for config in configs_in(model):
        vars(config)["_attn_implementation_internal"] = name
    ALL_ATTENTION_FUNCTIONS[name] = function
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS[name]


def foreign_attention(model: Module) -> set[str]:
    """The names of the attention implementations in `model` that are not torch's, such as "flash_attention_2"."""
    return set(map(attention_of, configs_in(model))) - {"eager", "sdpa"}


def attention_registry(name: str) -> dict[str, Callable[..., Any]] | None:
    """The dict in which models find the attention function of this name, if there is one.

    Such a function takes a module, then queries, keys and values of shape (batch, heads, length, size), and returns
    the output first.
    """
    functions = getattr(sys.modules.get("transformers.modeling_utils"), "ALL_ATTENTION_FUNCTIONS", None)
    registries = [] if functions is None else [functions._local_mapping, functions._global_mapping]
    return next((registry for registry in registries if name in registry), None)
