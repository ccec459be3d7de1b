"""Models in which some layers replace attention with a recurrence or a convolution."""

from collections import Counter

from toolkit._architecture.families.blocks import (
    attention,
    decoder,
    feed_forward,
    head_size,
    mlp,
    routed,
    untied_vocabulary,
)
from toolkit._architecture.families.mixtures import qwen_mixture, qwen_sparse_layers
from toolkit._architecture.families.registry import aliases, defaults, family
from toolkit._architecture.layers import DeltaRule, Layers, Linear, Repeat, StateSpace, Weights, round_up
from toolkit._architecture.values import Config


def _delta_and_gated_attention(config: Config) -> Layers:
    period = config.size("full_attention_interval", 4)
    full = config.count_layers("full_attention", ("linear_attention",), lambda index: (index + 1) % period == 0)
    output_gate = Linear("projections", config.hidden, config.heads * head_size(config), config.flag("attention_bias"))

    heads = config.size("linear_num_value_heads")
    key_size = config.size("linear_key_head_dim")
    value_size = config.size("linear_value_head_dim")
    keys = config.size("linear_num_key_heads") * key_size
    values = heads * value_size
    delta: Layers = [
        # Queries and keys; values and the output gate; each head's decay and step size.
        Linear("projections", config.hidden, 2 * keys + 2 * values + 2 * heads),
        Weights((2 * keys + values) * config.size("linear_conv_kernel_dim")),
        DeltaRule(heads, key_size, value_size),
        Weights(2 * heads + value_size),  # the decay's rate and bias, and the output norm
        Linear("projections", values, config.hidden),
    ]
    gated = [*attention(config, qk_norm="shared", layers=full), Repeat(full, [output_gate])]
    return [*gated, Repeat(config.layers - full, delta)]


@family("qwen3_next", "Qwen3NextForCausalLM")
@defaults(vocab_size=151936, hidden_size=2048, intermediate_size=5632, num_hidden_layers=48, num_attention_heads=16)
@defaults(num_key_value_heads=2, num_experts=512, num_experts_per_tok=10, head_dim=256, linear_conv_kernel_dim=4)
@defaults(linear_key_head_dim=128, linear_value_head_dim=128, linear_num_key_heads=16, linear_num_value_heads=32)
@defaults(moe_intermediate_size=512, shared_expert_intermediate_size=512)
def qwen3_next(config: Config) -> Layers:
    return decoder(config, _delta_and_gated_attention(config), qwen_mixture(config, qwen_sparse_layers(config)))


@family("qwen3_5_text", "Qwen3_5ForCausalLM")
@defaults(vocab_size=248320, hidden_size=4096, intermediate_size=12288, num_hidden_layers=32, num_attention_heads=16)
@defaults(num_key_value_heads=4, head_dim=256, linear_conv_kernel_dim=4, linear_key_head_dim=128)
@defaults(linear_value_head_dim=128, linear_num_key_heads=16, linear_num_value_heads=32)
def qwen3_5(config: Config) -> Layers:
    return decoder(config, _delta_and_gated_attention(config), mlp(config))


@family("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM")
@defaults(vocab_size=248320, hidden_size=2048, num_hidden_layers=40, num_attention_heads=16, num_key_value_heads=2)
@defaults(num_experts=256, num_experts_per_tok=8, head_dim=256, linear_conv_kernel_dim=4, linear_key_head_dim=128)
@defaults(linear_value_head_dim=128, linear_num_key_heads=16, linear_num_value_heads=32, moe_intermediate_size=512)
@defaults(shared_expert_intermediate_size=512)
def qwen3_5_moe(config: Config) -> Layers:
    return decoder(config, _delta_and_gated_attention(config), qwen_mixture(config, config.layers))


@family("lfm2", "Lfm2ForCausalLM")
@defaults(vocab_size=65536, hidden_size=2560, intermediate_size=12288, num_hidden_layers=32, num_attention_heads=32)
@defaults(num_key_value_heads=8, conv_L_cache=3, block_auto_adjust_ff_dim=True, block_ffn_dim_multiplier=1.0)
@defaults(block_multiple_of=256, tie_word_embeddings=True)
@aliases(intermediate_size="block_ff_dim", tie_word_embeddings="tie_embedding")
def lfm2(config: Config) -> Layers:
    listed = range(config.layers) if config.get("full_attn_idxs") is None else config.indices("full_attn_idxs")
    full = config.count_layers("full_attention", ("conv",), lambda index: index in listed)
    hidden = config.hidden
    bias = config.flag("conv_bias")
    convolution: Layers = [
        Linear("projections", hidden, 3 * hidden, bias),
        Weights(hidden * (config.size("conv_L_cache") + bias)),
        Linear("projections", hidden, hidden, bias),
    ]
    mixers = [*attention(config, bias=False, qk_norm="shared", layers=full), Repeat(config.layers - full, convolution)]
    return decoder(config, mixers, [Repeat(config.layers, feed_forward(hidden, _lfm2_mlp_width(config)))])


def _lfm2_mlp_width(config: Config) -> int:
    width = config.size("intermediate_size")
    if not config.flag("block_auto_adjust_ff_dim"):
        return width
    width = 2 * width // 3
    if config.get("block_ffn_dim_multiplier") is None:
        return width
    return round_up(int(config.factor("block_ffn_dim_multiplier") * width), config.size("block_multiple_of"))


# Each kind of layer by its letter in `hybrid_override_pattern`, and by its names in `layers_block_type`.
_NEMOTRON_LAYERS = {
    **dict.fromkeys(["M", "mamba", "linear_attention"], "mamba"),
    **dict.fromkeys(["*", "attention", "full_attention"], "attention"),
    **dict.fromkeys(["-", "mlp"], "mlp"),
    **dict.fromkeys(["E", "moe"], "experts"),
}


@family("nemotron_h", "NemotronHForCausalLM")
@defaults(vocab_size=131072, hidden_size=4096, intermediate_size=21504, num_attention_heads=32, num_key_value_heads=8)
@defaults(head_dim=128, hybrid_override_pattern="ME*-", mamba_num_heads=128, mamba_head_dim=64, ssm_state_size=128)
@defaults(n_groups=8, conv_kernel=4, use_conv_bias=True, chunk_size=128, n_routed_experts=8, num_experts_per_tok=2)
@defaults(moe_intermediate_size=7688, moe_shared_expert_intermediate_size=7688)
@aliases(layers_block_type="layer_types", n_routed_experts="num_local_experts", n_groups="mamba_n_groups")
@aliases(conv_kernel="mamba_d_conv", use_conv_bias="mamba_conv_bias", chunk_size="mamba_chunk_size")
def nemotron_h(config: Config) -> Layers:
    """A layer is one norm and one block. The pattern alone says how many there are."""
    config.require("attention_head_dim", config.get("head_dim"))  # NVIDIA's own code obeys it and transformers does not
    key = "hybrid_override_pattern" if config.get("layers_block_type") is None else "layers_block_type"
    pattern = config.get(key)
    if not isinstance(pattern, str | list | tuple) or not pattern:
        raise config.invalid(key, "the kind of each layer")
    config.implied("num_hidden_layers", len(pattern))
    config.implied("n_shared_experts", 1)
    layers: Counter[str] = Counter()
    for name, copies in Counter(map(str, pattern)).items():
        if name not in _NEMOTRON_LAYERS:
            raise config.unsupported(f"{name!r} in {key}")
        layers[_NEMOTRON_LAYERS[name]] += copies
    return [
        Repeat(layers["mamba"], _nemotron_mamba(config)),
        *attention(config, bias=False, layers=layers["attention"]),
        *mlp(config, gated=False, bias=config.flag("mlp_bias"), layers=layers["mlp"]),
        Repeat(layers["experts"], _nemotron_experts(config) if layers["experts"] else []),
        Weights((len(pattern) + 1) * config.hidden),
        *untied_vocabulary(config, config.vocabulary),
    ]


def _nemotron_mamba(config: Config) -> Layers:
    heads = config.size("mamba_num_heads")
    size = config.size("mamba_head_dim")
    state_size = config.size("ssm_state_size")
    width = heads * size
    convolved = width + 2 * config.size("n_groups") * state_size  # the input, and what writes and reads the state
    bias = config.flag("use_bias")
    config.implied("expand", width // config.hidden)
    return [
        Linear("projections", config.hidden, convolved + width + heads, bias),  # and the gate and the step sizes
        Weights(convolved * (config.size("conv_kernel") + config.flag("use_conv_bias"))),
        StateSpace(heads, size, state_size, config.size("chunk_size")),
        Weights(3 * heads + width),  # each head's decay, step bias and skip, and the output norm
        Linear("projections", width, config.hidden, bias),
    ]


def _nemotron_experts(config: Config) -> Layers:
    """The routed experts may work in a narrower space, with a projection into it and another out of it."""
    hidden = config.hidden
    bias = config.flag("mlp_bias")
    latent = config.size("moe_latent_size", 0)
    projections = feed_forward(hidden, latent, gated=False, bias=bias, part="experts") if latent else []
    expert = feed_forward(latent or hidden, config.size("moe_intermediate_size"), gated=False, part="experts")
    shared_width = config.size("moe_shared_expert_intermediate_size")
    shared = feed_forward(hidden, shared_width, gated=False, bias=bias, part="experts")
    return [*routed(config, expert, "n_routed_experts"), *projections, *shared]
