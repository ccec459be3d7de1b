"""GPT-2 and its descendants: layer norms, plain MLPs, and heads that split the hidden size evenly."""

from collections.abc import Mapping
from operator import index

from toolkit._architecture.families.blocks import LAYER_NORM, attention_layer, feed_forward, key_value_heads, vocabulary
from toolkit._architecture.families.registry import aliases, defaults, family
from toolkit._architecture.layers import CAUSAL, Layers, Linear, Mask, Repeat, Weights
from toolkit._architecture.values import Config


def classic_layer(
    config: Config,
    width: int,
    *,
    hidden_key: str = "hidden_size",
    heads_key: str = "num_attention_heads",
    mask: Mask = CAUSAL,
    kv_heads: int | None = None,
    bias: bool = True,
    out_bias: bool | None = None,
    mlp_bias: bool = True,
    norms: int = 2,
    norm: int = LAYER_NORM,
) -> Layers:
    """One layer: attention, a plain MLP of `width`, and their norms."""
    hidden = config.size(hidden_key)
    head_size = config.quotient(hidden_key, heads_key)
    out_bias = bias if out_bias is None else out_bias
    mixer = attention_layer(hidden, config.size(heads_key), head_size, mask, bias, out_bias, kv_heads=kv_heads)
    return [*mixer, *feed_forward(hidden, width, gated=False, bias=mlp_bias), Weights(norms * norm * hidden)]


def _outer(config: Config, hidden: int, *, positions: int = 0, norm: int = LAYER_NORM, bias: bool = False) -> Layers:
    """What lies outside the stack of layers: embeddings of tokens and positions, the last norm and the head."""
    return [Weights((positions + norm) * hidden), *vocabulary(config, hidden, bias=bias)]


@family("gpt_bigcode", "GPTBigCodeForCausalLM")
@defaults(multi_query=True)
@family("gpt2", "GPT2LMHeadModel")
@defaults(vocab_size=50257, n_embd=768, n_layer=12, n_head=12, n_positions=1024, tie_word_embeddings=True)
@aliases(n_embd="hidden_size", n_head="num_attention_heads", n_layer="num_hidden_layers")
@aliases(n_positions="max_position_embeddings")
def gpt2(config: Config) -> Layers:
    config.require("add_cross_attention", False)
    hidden = config.size("n_embd")
    width = config.size("n_inner", 4 * hidden)
    kv_heads = 1 if config.model_type == "gpt_bigcode" and config.flag("multi_query") else None
    config.implied("num_key_value_heads", kv_heads or config.size("n_head"))
    layer = classic_layer(config, width, hidden_key="n_embd", heads_key="n_head", kv_heads=kv_heads)
    return [Repeat(config.size("n_layer"), layer), *_outer(config, hidden, positions=config.size("n_positions"))]


@family("codegen", "CodeGenForCausalLM")
@family("gptj", "GPTJForCausalLM")
@defaults(vocab_size=50400, n_embd=4096, n_layer=28, n_head=16, n_positions=2048)
@aliases(n_positions="max_position_embeddings")
@aliases(n_embd="hidden_size", n_head="num_attention_heads", n_layer="num_hidden_layers")
def gptj(config: Config) -> Layers:
    hidden = config.size("n_embd")
    width = config.size("n_inner", 4 * hidden)
    layer = classic_layer(config, width, hidden_key="n_embd", heads_key="n_head", bias=False, norms=1)
    return [Repeat(config.size("n_layer"), layer), *_outer(config, hidden, bias=True)]


@family("gpt_neo", "GPTNeoForCausalLM")
@defaults(vocab_size=50257, hidden_size=2048, num_layers=24, num_heads=16, max_position_embeddings=2048)
@defaults(window_size=256, tie_word_embeddings=True)
@aliases(num_heads="num_attention_heads", num_layers="num_hidden_layers")
def gpt_neo(config: Config) -> Layers:
    layers = config.size("num_layers")
    try:
        runs = config.get("attention_types") or [[["global", "local"], 12]]
        if config.get("attention_layers"):
            runs = [[config.get("attention_layers"), 1]]
        counts = {kind: sum(run.count(kind) * index(repeats) for run, repeats in runs) for kind in ("global", "local")}
    except (TypeError, ValueError, AttributeError):  # the lists are malformed, which the next check reports
        counts = {}
    if sum(counts.values()) != layers:
        raise config.invalid("attention_types", f"runs such as [[['global', 'local'], 12]] for {layers} layers")
    width = config.size("intermediate_size", 4 * config.hidden)
    masks = {"global": CAUSAL, "local": Mask(behind=config.size("window_size") - 1, ahead=0)}
    stack = []
    for kind, mask in masks.items():
        layer = classic_layer(config, width, heads_key="num_heads", mask=mask, bias=False, out_bias=True)
        stack.append(Repeat(counts[kind], layer))
    return [*stack, *_outer(config, config.hidden, positions=config.size("max_position_embeddings"))]


@family("gpt_neox", "GPTNeoXForCausalLM")
@defaults(vocab_size=50432, hidden_size=6144, intermediate_size=24576, num_hidden_layers=44, num_attention_heads=64)
@defaults(attention_bias=True)
def gpt_neox(config: Config) -> Layers:
    layer = classic_layer(config, config.size("intermediate_size"), bias=config.flag("attention_bias"))
    return [Repeat(config.layers, layer), *_outer(config, config.hidden)]


@family("persimmon", "PersimmonForCausalLM")
@defaults(vocab_size=262144, hidden_size=4096, intermediate_size=16384, num_hidden_layers=36, num_attention_heads=64)
@defaults(qk_layernorm=True)
def persimmon(config: Config) -> Layers:
    layer = classic_layer(config, config.size("intermediate_size"))
    qk_norms = 2 if config.flag("qk_layernorm") else 0
    layer = [*layer, Weights(qk_norms * LAYER_NORM * (config.hidden // config.heads))]
    return [Repeat(config.layers, layer), *_outer(config, config.hidden)]


@family("opt", "OPTForCausalLM")
@defaults(vocab_size=50272, hidden_size=768, num_hidden_layers=12, num_attention_heads=12, ffn_dim=3072)
@defaults(max_position_embeddings=2048, do_layer_norm_before=True, enable_bias=True, layer_norm_elementwise_affine=True)
@defaults(tie_word_embeddings=True)
def opt(config: Config) -> Layers:
    config.require("layerdrop", 0)
    bias = config.flag("enable_bias")
    norm = LAYER_NORM if config.flag("layer_norm_elementwise_affine") else 0
    layer = classic_layer(config, config.size("ffn_dim"), bias=bias, mlp_bias=bias, norm=norm)
    last_norm = norm if config.flag("do_layer_norm_before") and not config.flag("_remove_final_layer_norm") else 0
    positions = config.size("max_position_embeddings") + 2  # OPT's positions start at row 2
    outer = Weights((positions + last_norm) * config.hidden)
    # Embeddings of another width than the layers' are projected on the way in and on the way out.
    width = config.size("word_embed_proj_dim", config.hidden)
    projections = Repeat(0 if width == config.hidden else 2, [Linear("head", width, config.hidden)])
    return [Repeat(config.layers, layer), outer, projections, *vocabulary(config, width)]


@family("bloom", "BloomForCausalLM")
@defaults(vocab_size=250880, hidden_size=64, n_layer=2, n_head=8, tie_word_embeddings=True)
@aliases(hidden_size="n_embed", n_layer="num_hidden_layers", n_head="num_attention_heads")
def bloom(config: Config) -> Layers:
    layer = classic_layer(config, 4 * config.hidden, heads_key="n_head")
    embedding_norm = Weights(LAYER_NORM * config.hidden)
    return [embedding_norm, Repeat(config.size("n_layer"), layer), *_outer(config, config.hidden)]


@family("falcon", "FalconForCausalLM")
@defaults(vocab_size=65024, hidden_size=4544, num_hidden_layers=32, num_attention_heads=71, multi_query=True)
@defaults(parallel_attn=True, tie_word_embeddings=True)
@aliases(hidden_size="n_embed")
def falcon(config: Config) -> Layers:
    if config.flag("new_decoder_architecture"):
        kv_heads = key_value_heads(config, "num_kv_heads")
        usual_norms = 2
    else:
        kv_heads = 1 if config.flag("multi_query") else config.heads
        usual_norms = 1
    config.implied("num_key_value_heads", kv_heads)
    shares_norm = config.flag("parallel_attn") and config.size("num_ln_in_parallel_attn", usual_norms) != 2
    bias = config.flag("bias")
    width = config.size("ffn_hidden_size", 4 * config.hidden)
    layer = classic_layer(config, width, kv_heads=kv_heads, bias=bias, mlp_bias=bias, norms=1 if shares_norm else 2)
    return [Repeat(config.layers, layer), *_outer(config, config.hidden)]


@family("mpt", "MptForCausalLM")
@defaults(vocab_size=50368, d_model=2048, n_heads=16, n_layers=24, tie_word_embeddings=True)
@aliases(d_model="hidden_size", n_heads="num_attention_heads", n_layers="num_hidden_layers")
def mpt(config: Config) -> Layers:
    # MosaicML's own code obeys these options and transformers does not, so the config alone cannot tell.
    config.require("expansion_ratio", 4)
    config.require("no_bias", True)
    options = config.get("attn_config")
    for key, usual in {"attn_type": "multihead_attention", "qk_ln": False, "alibi": True}.items():
        if isinstance(options, Mapping) and options.get(key, usual) != usual:
            raise config.unsupported(f"{key}={options[key]!r} in attn_config")
    hidden = config.size("d_model")
    layer = classic_layer(
        config, 4 * hidden, hidden_key="d_model", heads_key="n_heads", bias=False, mlp_bias=False, norm=1
    )
    return [Repeat(config.size("n_layers"), layer), *_outer(config, hidden, norm=1)]
