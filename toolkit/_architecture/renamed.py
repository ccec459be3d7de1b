"""Configs that name a known class under a `model_type` of their own, as Kimi-K2 names DeepSeek-V3's.

A repo's own code may also reuse the name of a class for another model. Its config then has keys that the class does
not know, so one such key is enough to leave a config as it is.
"""

import functools
import re

from toolkit._architecture.families import FAMILIES
from toolkit._architecture.values import Config, Values, named_class

# transformers builds these with a class that we know, but from a config class with other keys and defaults.
_OWN_CONFIG_CLASS = {"iquestcoder", "param2moe", "sarvam_mla", "sarvam_moe"}

# Keys that affect no count. Each pattern may match any part of a key.
_HARMLESS = (
    # About the file, and how the model is stored and run.
    r"^_|^(architectures|auto_map|model_type|quantization_config|use_cache|return_dict|pretraining_tp|ep_size)$",
    r"_version$|dtype$|token_id$|^tokenizer_|label|^attn_implementation$|^gradient_checkpointing$",
    r"^output_(attentions|hidden_states|router_logits|scores)$",
    # Generation settings, which transformers 4 wrote into every config.
    r"^(max_length|num_beams|num_beam_groups|num_return_sequences|temperature|top_k|top_p|typical_p)$|_penalty$",
    # Elementwise arithmetic, initialisation and positions.
    r"_eps$|_epsilon$|drop(out)?$|^initializer_|scal(e|ing)|rope|rotary|position_embeddings$|^hidden_act$",
    # Which experts are chosen, but not how many.
    r"aux|jitter|^(n_group|topk_group|topk_method|norm_topk_prob|scoring_func)$",
    # Layers that the class does not build.
    r"^num_nextn_predict_layers$",
)
_HARMLESS_KEY = re.compile("|".join(_HARMLESS))
# Latent attention has no use for these, yet its configs have them.
_UNUSED_BY_LATENT_ATTENTION = {"num_key_value_heads", "head_dim", "qk_head_dim"}


def under_own_type(values: Values) -> Values:
    """The config with the `model_type` of the class that it names, if that class explains all its keys."""
    model_type = type_of_named_class(values)
    if model_type is None or foreign_keys(values, model_type):
        return values
    return {**values, "model_type": model_type}


def type_of_named_class(values: Values) -> str | None:
    """The family of the class that a config names, if the config's own type is none that we know."""
    given = values.get("model_type")
    if not isinstance(given, str) or given in FAMILIES or given in _OWN_CONFIG_CLASS:
        return None
    class_name = (named_class(values) or "").lower()
    return next((name for name, family in FAMILIES.items() if family.classes[0].lower() == class_name), None)


def foreign_keys(values: Values, model_type: str) -> list[str]:
    """The keys that are set, that the family's reader does not ask for, and that might change the layers."""
    config, _ = read_keys(values, model_type)
    return [key for key in values if key not in config.keys_read and not is_harmless(str(key)) and values[key]]


def read_keys(values: Values, model_type: str) -> tuple[Config, bool]:
    """The config after the family's reader has run on it, and whether the reader got to its end."""
    family = FAMILIES[model_type]
    config = family.config({**values, "model_type": model_type})
    try:
        family.read(config)
    except ValueError:
        config.keys_read.update(family.defaults)  # the best guess at the keys that it would have asked for
        return config, False
    finally:
        if "kv_lora_rank" in config.keys_read:
            config.keys_read |= _UNUSED_BY_LATENT_ATTENTION
    return config, True


@functools.lru_cache(maxsize=1024)
def is_harmless(key: str) -> bool:
    return bool(_HARMLESS_KEY.search(key))
