"""Tiny models whose checkpoints differ in how they are loaded: tied, renamed, fused, nested."""

import copy

import transformers as tf

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 96, "num_key_value_heads": 1}
VISION = SIZES | {"image_size": 16, "patch_size": 8}
SEQ2SEQ = {"vocab_size": 96, "d_model": 16}
STACKS = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", TEXT),
    "neox": ("GPTNeoXForCausalLM", SIZES | {"vocab_size": 96}),
    "qwen_moe": (
        "Qwen3MoeForCausalLM",
        TEXT | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    ),
    "t5": ("T5ForConditionalGeneration", SEQ2SEQ | {"d_ff": 8, "d_kv": 4, "num_layers": 2, "num_heads": 2}),
    "bart": ("BartForConditionalGeneration", SEQ2SEQ | STACKS | {"max_position_embeddings": 8}),
    "roberta": ("RobertaForMaskedLM", SIZES | {"vocab_size": 96, "max_position_embeddings": 8}),
    "vit": ("ViTForImageClassification", VISION),
    "llava": (
        "LlavaForConditionalGeneration",
        {"text_config": TEXT | {"model_type": "llama"}, "vision_config": VISION, "image_token_index": 95},
    ),
}


def tiny(name, **changes):
    class_name, settings = ARCHITECTURES[name]
    kind = getattr(tf, class_name)
    return kind(kind.config_class(**copy.deepcopy(settings) | changes)).eval()
