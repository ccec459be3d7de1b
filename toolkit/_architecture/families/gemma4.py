"""Gemma 4, whose layers differ in their heads, in whether they make keys of their own, and in their MLP's width."""

from collections.abc import Mapping

from toolkit._architecture.families.blocks import decoder, feed_forward, key_value_heads, routed, sliding_layers
from toolkit._architecture.families.registry import defaults, family
from toolkit._architecture.layers import CAUSAL, Attention, Layers, Linear, Mask, Repeat, Weights
from toolkit._architecture.values import Config


@family("gemma4_text", "Gemma4ForCausalLM")
@defaults(vocab_size=262144, hidden_size=2304, intermediate_size=9216, num_hidden_layers=30, num_attention_heads=8)
@defaults(num_key_value_heads=4, head_dim=256, global_head_dim=512, sliding_window=512, tie_word_embeddings=True)
@defaults(vocab_size_per_layer_input=262144, hidden_size_per_layer_input=256)
def gemma4(config: Config) -> Layers:
    reusing = config.size("num_kv_shared_layers", 0, least=0)  # the last layers reuse the keys and values of others
    if reusing >= config.layers:
        raise config.unsupported("no layer that makes keys and values")
    sliding_layers(config, bool)  # checks `layer_types`
    kinds = config.get("layer_types")
    overrides = _listed_overrides(config)

    mixers = []
    for index in range(config.layers):
        slides = kinds[index] == "sliding_attention" if kinds else (index + 1) % 6 != 0
        slides = slides and index < config.layers - 1  # the last layer never does
        own_values = _usual_overrides(config, slides) if overrides is None else overrides.get(index, {})
        layer_config = Config(config.values | own_values, defaults={}, aliases={}) if own_values else config
        mixers.append(Repeat(1, _attention(layer_config, slides, makes_keys=index < config.layers - reusing)))
        config.keys_read |= layer_config.keys_read

    width = config.size("intermediate_size")
    wide = reusing if config.flag("use_double_wide_mlp") else 0
    mlps = [
        Repeat(config.layers - wide, feed_forward(config.hidden, width)),
        Repeat(wide, feed_forward(config.hidden, 2 * width)),
        Repeat(config.layers, _experts(config)),
    ]
    return [*decoder(config, mixers, mlps, norms=4), *_per_layer_embeddings(config)]


def _listed_overrides(config: Config) -> dict[int, dict[str, object]] | None:
    """The sizes of each layer that has its own, as a config object lists them."""
    listed = config.get("per_layer_config")
    if listed is None:
        return None
    if not isinstance(listed, Mapping):
        raise config.invalid("per_layer_config", "an entry for some of the layers, by index")
    for index, values in listed.items():
        is_entry = str(index).isdecimal() and isinstance(values, Mapping)
        if not is_entry or values.keys() - {"head_dim", "num_key_value_heads"}:
            raise config.unsupported(f"{index!r}: {values!r} in per_layer_config")
    return {int(index): dict(values) for index, values in listed.items()}


def _usual_overrides(config: Config, slides: bool) -> dict[str, object]:
    """The same as published files give them: once, for all the full-attention layers."""
    if slides:
        return {}
    values: dict[str, object] = {"head_dim": config.size("global_head_dim")}
    if config.flag("attention_k_eq_v") and config.get("num_global_key_value_heads") is not None:
        values["num_key_value_heads"] = key_value_heads(config, "num_global_key_value_heads")
    return values


def _attention(config: Config, slides: bool, makes_keys: bool) -> Layers:
    size = config.size("head_dim")
    bias = config.flag("attention_bias")
    mask = Mask(behind=config.size("sliding_window") - 1, ahead=0) if slides else CAUSAL
    keys_are_values = config.flag("attention_k_eq_v") and not slides
    keys = Linear("projections", config.hidden, key_value_heads(config) * size, bias)
    return [
        Linear("projections", config.hidden, config.heads * size, bias),
        Weights(size),
        Repeat(int(makes_keys), [Weights(size), Repeat(1 if keys_are_values else 2, [keys])]),
        Attention(config.heads, size, size, mask),
        Linear("projections", config.heads * size, config.hidden, bias),
    ]


def _experts(config: Config) -> Layers:
    """Routed experts, which run beside the dense MLP."""
    if not config.flag("enable_moe_block"):
        return []
    expert = feed_forward(config.hidden, config.size("moe_intermediate_size"), part="experts")
    scales_and_norms = Weights(config.size("num_experts") + 4 * config.hidden)
    return [*routed(config, expert, "num_experts", "top_k_experts"), scales_and_norms]


def _per_layer_embeddings(config: Config) -> Layers:
    """A narrow embedding for each layer, which is mixed with the main one and gated into that layer."""
    width = config.size("hidden_size_per_layer_input", 0, least=0)
    if not width:
        return []
    layer: Layers = [
        Weights(config.size("vocab_size_per_layer_input") * width),
        Linear("projections", config.hidden, width),
        *feed_forward(config.hidden, width, gated=False),
        Weights(config.hidden),
    ]
    return [Repeat(config.layers, layer), Weights(width)]
