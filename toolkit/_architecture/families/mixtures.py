"""Mixtures of experts. The multi-token-prediction layers in some checkpoints are not built, so not counted."""

from toolkit._architecture.families.blocks import (
    LAYER_NORM,
    attention,
    attention_layer,
    decoder,
    feed_forward,
    head_size,
    key_value_heads,
    latent_attention,
    mixture,
    rotary_layers,
    routed,
    shared_expert,
    sliding_layers,
)
from toolkit._architecture.families.registry import aliases, defaults, family
from toolkit._architecture.layers import CAUSAL, Attention, ChunkMask, Layers, Linear, Mask, Repeat, Weights
from toolkit._architecture.values import Config


@family("mixtral", "MixtralForCausalLM")
@defaults(vocab_size=32000, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, num_attention_heads=32)
@defaults(num_key_value_heads=8, num_local_experts=8, num_experts_per_tok=2)
@aliases(num_local_experts="num_experts")
def mixtral(config: Config) -> Layers:
    mixers = attention(config, bias=False, sliding=config.layers)
    return decoder(config, mixers, mixture(config, "num_local_experts", "intermediate_size"))


@family("minimax_m2", "MiniMaxM2ForCausalLM")
@defaults(vocab_size=200064, hidden_size=3072, intermediate_size=1536, num_hidden_layers=62, num_attention_heads=48)
@defaults(num_key_value_heads=8, head_dim=128, num_local_experts=256, num_experts_per_tok=8)
@aliases(num_local_experts="num_experts")
def minimax_m2(config: Config) -> Layers:
    config.get("mlp_intermediate_size")  # published configs have it, though no layer is dense
    mixers = attention(config, bias=False, qk_norm="per head")
    return decoder(config, mixers, mixture(config, "num_local_experts", "intermediate_size"))


@family("phimoe", "PhimoeForCausalLM")
@defaults(vocab_size=32064, hidden_size=4096, intermediate_size=6400, num_hidden_layers=32, num_attention_heads=32)
@defaults(num_key_value_heads=8, num_local_experts=16, num_experts_per_tok=2)
def phimoe(config: Config) -> Layers:
    config.require("num_experts_per_tok", 2)  # its router picks two whatever the config says
    mixers = attention(config, sliding=config.layers)
    mlps = mixture(config, "num_local_experts", "intermediate_size")
    return decoder(config, mixers, mlps, norm=LAYER_NORM, head_bias=config.flag("lm_head_bias"))


@family("flex_olmo", "FlexOlmoForCausalLM")
@defaults(vocab_size=100352, hidden_size=4096, intermediate_size=11008, num_hidden_layers=32, num_attention_heads=32)
@defaults(num_experts=7, num_experts_per_tok=5)
@family("olmoe", "OlmoeForCausalLM")
@defaults(vocab_size=50304, hidden_size=2048, intermediate_size=2048, num_hidden_layers=16, num_attention_heads=16)
@defaults(num_experts=64, num_experts_per_tok=8)
@aliases(num_experts="num_local_experts")
def olmoe(config: Config) -> Layers:
    mixers = attention(config, qk_norm="per head")
    return decoder(config, mixers, mixture(config, "num_experts", "intermediate_size"))


@family("granitemoeshared", "GraniteMoeSharedForCausalLM")
@family("granitemoe", "GraniteMoeForCausalLM")
@defaults(vocab_size=32000, hidden_size=4096, intermediate_size=11008, num_hidden_layers=32, num_attention_heads=32)
@defaults(num_local_experts=8, num_experts_per_tok=2)
def granitemoe(config: Config) -> Layers:
    width = config.size("shared_intermediate_size", 0, least=0) if config.model_type == "granitemoeshared" else 0
    mlps = mixture(config, "num_local_experts", "intermediate_size", beside=shared_expert(config, width))
    return decoder(config, attention(config), mlps)


@family("gpt_oss", "GptOssForCausalLM")
@defaults(vocab_size=201088, hidden_size=2880, intermediate_size=2880, num_hidden_layers=36, num_attention_heads=64)
@defaults(num_key_value_heads=8, head_dim=64, attention_bias=True, sliding_window=128, num_local_experts=128)
@defaults(num_experts_per_tok=4)
@aliases(num_local_experts="num_experts")
def gpt_oss(config: Config) -> Layers:
    mixers = attention(config, sliding=sliding_layers(config, lambda index: index % 2 == 0))
    sinks = Weights(config.layers * config.heads)
    return decoder(config, [*mixers, sinks], mixture(config, "num_local_experts", "intermediate_size", bias=True))


def qwen_sparse_layers(config: Config) -> int:
    step = config.size("decoder_sparse_step", 1)
    dense = config.indices("mlp_only_layers")
    if not config.size("num_experts", least=0):
        return 0
    return sum(index not in dense for index in range(step - 1, config.layers, step))


def qwen_mixture(config: Config, sparse: int) -> Layers:
    """Routed experts beside a shared one, which has a gate of its own."""
    shared = shared_expert(config, config.size("shared_expert_intermediate_size", least=0))
    gate = Linear("router", config.hidden, 1)
    return mixture(config, "num_experts", "moe_intermediate_size", beside=[*shared, gate], sparse=sparse)


@family("qwen2_moe", "Qwen2MoeForCausalLM")
@defaults(vocab_size=151936, hidden_size=2048, intermediate_size=5632, num_hidden_layers=24, num_attention_heads=16)
@defaults(num_key_value_heads=16, qkv_bias=True, sliding_window=4096, num_experts=60, num_experts_per_tok=4)
@defaults(moe_intermediate_size=1408, shared_expert_intermediate_size=5632)
def qwen2_moe(config: Config) -> Layers:
    end = config.size("max_window_layers", 28, least=0)
    sliding = sliding_layers(config, lambda index: index % 2 == 0 and index < end)
    has_window = config.flag("use_sliding_window")
    mixers = attention(config, bias=config.flag("qkv_bias"), out_bias=False, sliding=sliding if has_window else 0)
    return decoder(config, mixers, qwen_mixture(config, qwen_sparse_layers(config)))


@family("qwen3_moe", "Qwen3MoeForCausalLM")
@defaults(vocab_size=151936, hidden_size=2048, intermediate_size=6144, num_hidden_layers=24, num_attention_heads=32)
@defaults(num_key_value_heads=4, sliding_window=4096, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768)
@aliases(num_experts="num_local_experts")
def qwen3_moe(config: Config) -> Layers:
    sliding = config.layers if config.flag("use_sliding_window") else 0
    mlps = mixture(config, "num_experts", "moe_intermediate_size", sparse=qwen_sparse_layers(config))
    return decoder(config, attention(config, qk_norm="shared", sliding=sliding), mlps)


def _deepseek_mixture(config: Config, *, sparse: int | None = None, bias: bool = False) -> Layers:
    config.require("moe_layer_freq", 1)  # DeepSeek's own code obeys it and transformers does not
    if sparse is None:
        sparse = max(0, config.layers - config.size("first_k_dense_replace", least=0))
    shared_width = config.size("moe_intermediate_size") * config.size("n_shared_experts", 0, least=0)
    shared = shared_expert(config, shared_width, bias=bias)
    return mixture(config, "n_routed_experts", "moe_intermediate_size", beside=shared, sparse=sparse, dense_bias=bias)


@family("deepseek_v2", "DeepseekV2ForCausalLM")
@defaults(vocab_size=102400, hidden_size=4096, intermediate_size=11008, num_hidden_layers=32, num_attention_heads=32)
@defaults(n_routed_experts=64, n_shared_experts=2, moe_intermediate_size=1407, first_k_dense_replace=0)
@defaults(kv_lora_rank=512, q_lora_rank=1536, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
@aliases(n_routed_experts="num_experts")
def deepseek_v2(config: Config) -> Layers:
    return decoder(config, latent_attention(config), _deepseek_mixture(config, bias=config.flag("mlp_bias")))


@family("deepseek_v3", "DeepseekV3ForCausalLM")
@defaults(vocab_size=129280, hidden_size=7168, intermediate_size=18432, num_hidden_layers=61, num_attention_heads=128)
@defaults(n_routed_experts=256, num_experts_per_tok=8, n_shared_experts=1, moe_intermediate_size=2048)
@defaults(first_k_dense_replace=3, kv_lora_rank=512, q_lora_rank=1536, qk_nope_head_dim=128, qk_rope_head_dim=64)
@defaults(v_head_dim=128)
@aliases(n_routed_experts="num_local_experts")
def deepseek_v3(config: Config) -> Layers:
    return decoder(config, latent_attention(config), _deepseek_mixture(config))


def _sparse_attention_model(config: Config, indexers: int) -> Layers:
    """DeepSeek's sparse attention: a small indexer scores every key, and a query attends only to its best ones."""
    config.require("num_experts", config.get("n_routed_experts"))  # a third name, which transformers also obeys
    config.count_layers("indexed_attention", ("deepseek_sparse_attention",), bool)  # refuses any other kind
    heads = config.size("index_n_heads")
    size = config.size("index_head_dim")
    indexer: Layers = [
        Linear("projections", config.size("q_lora_rank"), heads * size),
        Linear("projections", config.hidden, size + heads),  # one key for all heads, and a weight for each head
        Weights(LAYER_NORM * size),
        Attention(heads, size, 1, CAUSAL),  # each head's score is multiplied by its weight, as if by a value
    ]
    # The chosen keys may lie anywhere, but they are as many as those in a window.
    chosen_keys = Mask(behind=config.size("index_topk") - 1, ahead=0)
    mixers = [*latent_attention(config, mask=chosen_keys), Repeat(indexers, indexer, trained=False)]
    first_sparse = config.size("first_k_dense_replace", least=0)
    sparse = config.count_layers("sparse", ("dense",), lambda index: index >= first_sparse, "mlp_layer_types")
    return decoder(config, mixers, _deepseek_mixture(config, sparse=sparse))


@family("deepseek_v32", "DeepseekV32ForCausalLM")
@defaults(**deepseek_v3.defaults, index_n_heads=64, index_head_dim=128, index_topk=2048)
@aliases(n_routed_experts="num_local_experts")
def deepseek_v32(config: Config) -> Layers:
    return _sparse_attention_model(config, indexers=config.layers)


@family("glm_moe_dsa", "GlmMoeDsaForCausalLM")
@defaults(vocab_size=154880, hidden_size=6144, intermediate_size=12288, num_hidden_layers=78, num_attention_heads=64)
@defaults(q_lora_rank=2048, qk_nope_head_dim=192, v_head_dim=256, index_n_heads=32)
@defaults(**deepseek_v32.defaults)
@aliases(n_routed_experts="num_local_experts")
def glm_moe_dsa(config: Config) -> Layers:
    """A layer may reuse the keys that the last indexer chose. A config has three ways to say which layers do."""
    key = "index_topk_pattern" if config.get("indexer_types") is None else "indexer_types"
    period = max(config.size("index_topk_freq", 1, least=0), 1)
    offset = config.size("index_skip_topk_offset", 2, least=0)
    letters = config.get(key)
    if isinstance(letters, str):
        if len(letters) != config.layers or set(letters) - {"F", "S"}:
            raise config.invalid(key, f"an F or an S for each of the {config.layers} layers")
        return _sparse_attention_model(config, indexers=letters.count("F"))
    indexers = config.count_layers("full", ("shared",), lambda index: max(index - offset + 1, 0) % period == 0, key)
    return _sparse_attention_model(config, indexers)


@family("glm4_moe", "Glm4MoeForCausalLM")
@defaults(vocab_size=151552, hidden_size=4096, intermediate_size=10944, num_hidden_layers=46, num_attention_heads=96)
@defaults(num_key_value_heads=8, n_routed_experts=128, num_experts_per_tok=8, n_shared_experts=1)
@defaults(moe_intermediate_size=1408, first_k_dense_replace=1)
@aliases(n_routed_experts="num_local_experts")
def glm4_moe(config: Config) -> Layers:
    mixers = attention(config, out_bias=False, qk_norm="shared" if config.flag("use_qk_norm") else None)
    return decoder(config, mixers, _deepseek_mixture(config))


@family("glm4_moe_lite", "Glm4MoeLiteForCausalLM")
@defaults(vocab_size=154880, hidden_size=2048, intermediate_size=10240, num_hidden_layers=47, num_attention_heads=20)
@defaults(n_routed_experts=64, num_experts_per_tok=4, n_shared_experts=1, moe_intermediate_size=1536, kv_lora_rank=512)
@defaults(q_lora_rank=768, qk_nope_head_dim=192, qk_rope_head_dim=64, v_head_dim=256)
@aliases(n_routed_experts="num_local_experts", qk_rope_head_dim="head_dim")
def glm4_moe_lite(config: Config) -> Layers:
    sparse = config.count_layers("sparse", ("dense",), lambda index: index > 0, "mlp_layer_types")
    return decoder(config, latent_attention(config), _deepseek_mixture(config, sparse=sparse))


@family("ernie4_5_moe", "Ernie4_5_MoeForCausalLM")
@defaults(vocab_size=103424, hidden_size=2560, intermediate_size=12288, num_hidden_layers=28, num_attention_heads=20)
@defaults(num_key_value_heads=4, moe_num_experts=64, moe_k=6, moe_num_shared_experts=2, moe_intermediate_size=1536)
@defaults(tie_word_embeddings=True)
@aliases(moe_num_experts="num_experts", moe_k="num_experts_per_tok")
def ernie4_5_moe(config: Config) -> Layers:
    bias = config.flag("use_bias")
    step = config.size("moe_layer_interval", 1)
    first = config.size("moe_layer_start_index", 1, least=0)
    last = config.size("moe_layer_end_index", -1, least=-1)
    end = config.layers if last == -1 else last + 1
    sparse = sum(first <= index < end for index in range(step - 1, config.layers, step))
    width = config.size("moe_intermediate_size") * config.size("moe_num_shared_experts", least=0)
    score_correction = Weights(config.size("moe_num_experts"))
    beside = [*shared_expert(config, width, bias=bias and width > 0), score_correction]
    mlps = mixture(
        config,
        "moe_num_experts",
        "moe_intermediate_size",
        top_k_key="moe_k",
        beside=beside,
        sparse=sparse,
        dense_bias=bias,
    )
    return decoder(config, attention(config, bias=bias), mlps, head_bias=bias)


@family("llama4_text", "Llama4ForCausalLM")
@defaults(vocab_size=202048, hidden_size=5120, intermediate_size=8192, num_hidden_layers=48, num_attention_heads=40)
@defaults(num_key_value_heads=8, head_dim=128, intermediate_size_mlp=16384, num_local_experts=16, num_experts_per_tok=1)
@defaults(interleave_moe_layer_step=1, no_rope_layer_interval=4, attention_chunk_size=8192)
def llama4(config: Config) -> Layers:
    """transformers runs every expert on every token. Only those that a token is routed to are model FLOPs."""
    step = config.size("interleave_moe_layer_step")
    listed = range(step - 1, config.layers, step) if config.get("moe_layers") is None else config.indices("moe_layers")
    sparse = len(set(listed) & set(range(config.layers)))
    expert = shared_expert(config, config.size("intermediate_size"))
    mlps = [
        Repeat(sparse, [*routed(config, expert, "num_local_experts"), *expert]),
        Repeat(config.layers - sparse, feed_forward(config.hidden, config.size("intermediate_size_mlp"))),
    ]

    chunk = config.size("attention_chunk_size", 0)
    has_rotary = rotary_layers(config)
    chunked = config.count_layers("chunked_attention", ("full_attention",), lambda index: has_rotary[index])
    bias = config.flag("attention_bias")
    kv_heads = key_value_heads(config)

    def layer(mask: Mask | ChunkMask) -> Layers:
        return attention_layer(config.hidden, config.heads, head_size(config), mask, bias, bias, kv_heads=kv_heads)

    mixers = [
        Repeat(chunked, layer(ChunkMask(chunk) if chunk else CAUSAL)),
        Repeat(config.layers - chunked, layer(CAUSAL)),
    ]
    return decoder(config, mixers, mlps)
