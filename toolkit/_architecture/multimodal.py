"""The language model inside a multimodal config.

transformers nests it under `text_config`, and each wrapper decides which defaults fill it and which flag ties its
head. Repos with their own code nest it under other keys, or mix its keys with those of the towers.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from toolkit._architecture.families import FAMILIES
from toolkit._architecture.values import Config, NoFormulaError, Values, invalid_value, named_class

# Whose `tie_word_embeddings` is obeyed. "outer or true" is the outer one, which is true unless it is given.
Tie = Literal["outer", "outer or true", "text", "either", "never"]


class Wrapper(NamedTuple):
    """A multimodal model of transformers."""

    text_type: str  # the family that reads its text
    tie: Tie
    any_text: bool = True  # whether a `model_type` in the text's config may choose another family
    defaults: Mapping[str, object] = {}  # where those of the text's config class differ from the family's
    fixed: Mapping[str, object] = {}  # options that the family obeys and this model does not
    may_be_flat: bool = False  # whether the text's keys may stand at the top, as in older files


def _sizes(vocabulary: int, hidden: int, width: int, layers: int, heads: int, kv_heads: int) -> dict[str, int]:
    return {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


_NO_WINDOW = {"use_sliding_window": False, "layer_types": None}
_QWEN2_VL = Wrapper(
    "qwen2",
    "either",
    any_text=False,
    defaults=_sizes(152064, 8192, 29568, 80, 64, 8) | {"max_window_layers": 80},
    fixed={"head_dim": None},
    may_be_flat=True,
)
_QWEN2_5_OMNI = _sizes(152064, 3584, 18944, 28, 28, 4) | {"sliding_window": 32768}
_QWEN3_VL_MOE = _sizes(151936, 2048, 5632, 24, 16, 16)
_QWEN3_VL_MOE |= {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}

WRAPPERS = {
    "audioflamingo3": Wrapper("qwen2", "never"),
    "aya_vision": Wrapper("cohere2", "outer or true"),
    "cohere2_vision": Wrapper("cohere2", "outer or true"),
    "deepseek_vl": Wrapper("llama", "outer or true"),
    "fast_vlm": Wrapper("qwen2", "either"),
    "gemma3": Wrapper("gemma3_text", "outer or true", any_text=False),
    "gemma4": Wrapper("gemma4_text", "outer or true", any_text=False),
    "glm4v": Wrapper("glm4", "either", any_text=False, fixed={"head_dim": None, "attention_bias": True}),
    "glm4v_moe": Wrapper(
        "glm4_moe",
        "either",
        any_text=False,
        defaults={"vocab_size": 151424, "attention_bias": True},
        fixed={"use_qk_norm": False},
    ),
    "got_ocr2": Wrapper("qwen2", "outer or true"),
    "granite_speech": Wrapper("granite", "outer or true"),
    "idefics2": Wrapper("mistral", "outer"),
    "idefics3": Wrapper("llama", "outer"),
    "internvl": Wrapper("qwen2", "outer or true"),
    "janus": Wrapper("llama", "outer or true"),
    "kimi_k25": Wrapper("deepseek_v3", "outer or true"),
    "lfm2_vl": Wrapper("lfm2", "outer or true"),
    "llama4": Wrapper("llama4_text", "text", any_text=False),
    "llava": Wrapper("llama", "either"),
    "llava_next": Wrapper("llama", "outer"),
    "llava_next_video": Wrapper("llama", "either"),
    "llava_onevision": Wrapper("qwen2", "either"),
    "mistral3": Wrapper("mistral", "outer or true"),
    "mllama": Wrapper("mllama_text_model", "never", any_text=False),
    "paligemma": Wrapper("gemma", "outer or true", defaults={"use_bidirectional_attention": True}),
    "qwen2_5_omni_thinker": Wrapper("qwen2", "outer", any_text=False, defaults=_QWEN2_5_OMNI),
    "qwen2_5_vl": _QWEN2_VL,
    "qwen2_audio": Wrapper("qwen2", "never"),
    "qwen2_vl": _QWEN2_VL,
    "qwen3_5": Wrapper("qwen3_5_text", "outer", any_text=False),
    "qwen3_5_moe": Wrapper("qwen3_5_moe_text", "outer", any_text=False),
    "qwen3_vl": Wrapper("qwen3", "outer", any_text=False, fixed=_NO_WINDOW),
    "qwen3_vl_moe": Wrapper("qwen3_moe", "outer", any_text=False, defaults=_QWEN3_VL_MOE, fixed=_NO_WINDOW),
    "smolvlm": Wrapper("llama", "outer"),
    "video_llava": Wrapper("llama", "outer"),
    "vipllava": Wrapper("llama", "outer"),
    "voxtral": Wrapper("llama", "never", defaults=_sizes(131072, 3072, 8192, 30, 32, 8) | {"head_dim": 128}),
}
# Given no text_config at all, these make one with sizes of their own, which are not recorded here.
_OWN_DEFAULT_TEXT = {"fast_vlm", "got_ocr2", "mistral3", "paligemma"}

# Repos with their own code, whose class adds towers to a language model and whose config adds keys to its config.
_FLAT_CLASSES = {
    "LlavaLlamaForCausalLM": "llama",
    "LlavaMistralForCausalLM": "mistral",
    "LlavaQwenForCausalLM": "qwen2",
    "LlavaQwen2ForCausalLM": "qwen2",
    "Phi3VForCausalLM": "phi3",
}
_MINICPM_V_VERSIONS = {"2.5": "llama", "2.6": "qwen2", "4.0": "llama", "4.5": "qwen3"}
_NESTED_KEYS = ("text_config", "llm_config", "language_config")


def language_model(values: Values) -> Values | None:
    """The config of the language model in a multimodal config, or None for any other config."""
    model_type = values["model_type"]
    class_name = named_class(values)
    if class_name in _FLAT_CLASSES:
        return _as_family(values, _FLAT_CLASSES[class_name])
    if model_type == "minicpmv":
        version = str(values.get("version"))
        if version not in _MINICPM_V_VERSIONS:
            raise NoFormulaError(f"there is no formula for minicpmv with version={version}")
        return _as_family(values, _MINICPM_V_VERSIONS[version])
    if model_type == "qwen2_5_omni":  # its thinker writes text, and the rest of it turns that into speech
        return _in_wrapper({**_nested(values, "thinker_config"), "model_type": "qwen2_5_omni_thinker"})
    if model_type in WRAPPERS:
        if class_name and not class_name.endswith("ForConditionalGeneration"):
            raise NoFormulaError(f"there is no formula for {model_type} with the head of {class_name!r}")
        return _in_wrapper(values)
    if model_type not in FAMILIES and "auto_map" in values:
        return _in_own_code(values)
    return None


def text_section(values: Values) -> Values:
    """The keys that a config itself gives for its language model, without any defaults."""
    model_type = values["model_type"]
    if model_type in FAMILIES or named_class(values) in _FLAT_CLASSES:
        return values
    outer = _nested(values, "thinker_config") or values
    is_flat = WRAPPERS[model_type].may_be_flat if model_type in WRAPPERS else model_type != "qwen2_5_omni"
    return next((outer[key] for key in _NESTED_KEYS if outer.get(key)), values if is_flat else {})


def _in_wrapper(values: Values) -> Values:
    model_type = values["model_type"]
    wrapper = WRAPPERS[model_type]
    text = _nested(values, "text_config")
    if values.get("text_config") is None:
        if wrapper.may_be_flat:
            text = values
        elif model_type in _OWN_DEFAULT_TEXT or "num_hidden_layers" in values:
            raise NoFormulaError(f"there is no formula for {model_type} without a text_config")
    text_type = wrapper.text_type
    if wrapper.any_text and text.get("model_type"):
        text_type = str(text["model_type"]).lower()
    if text_type not in FAMILIES:
        raise NoFormulaError(f"there is no formula for the language model of this {model_type}, a {text_type!r}")
    text = _as_family({**wrapper.defaults, **text, **wrapper.fixed}, text_type)
    return {**text, "tie_word_embeddings": _is_tied(wrapper.tie, values, text)}


def _is_tied(tie: Tie, values: Values, text: Values) -> bool:
    outer = Config(values, defaults={"tie_word_embeddings": tie == "outer or true"}, aliases={})
    outer_ties = outer.flag("tie_word_embeddings")
    text_ties = FAMILIES[text["model_type"]].config(text).flag("tie_word_embeddings")
    by_rule = {"text": text_ties, "either": outer_ties or text_ties, "never": False}
    return by_rule.get(tie, outer_ties)


def _in_own_code(values: Values) -> Values | None:
    """A nested config that names its own class, from which a repo's code builds the language model whole."""
    for key in _NESTED_KEYS:
        text = _nested(values, key)
        if named_class(text) and isinstance(text.get("model_type"), str):
            if values.get("use_llm_lora"):  # InternVL
                raise NoFormulaError(f"there is no formula for {values['model_type']} with use_llm_lora")
            return {**text, "model_type": text["model_type"].lower()}
    return None


def _nested(values: Values, key: str) -> Values:
    nested = values.get(key)
    if nested is not None and not isinstance(nested, Mapping):
        raise invalid_value(key, nested, "a config")
    return nested or {}


def _as_family(values: Values, model_type: str) -> Values:
    return {**values, "model_type": model_type, "architectures": None}
