"""`estimate_flops` against recorded counts, published figures and counts made by hand."""

import json
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.flops.reference import TINY_LLAMA, TRUTH, build, config_dict, config_path, token_inputs
from toolkit.errors import UnsupportedModelError
from toolkit.flops import estimate_flops, mfu, peak_flops, trace_flops

pytestmark = pytest.mark.filterwarnings("ignore:seq_len is")  # real architectures, at any length

# Forward FLOPs of TINY_LLAMA's parts for one token, and of its attention for one query-key pair.
PROJECTIONS, MLP, HEAD, PAIR = 2 * 2 * 32 * (32 + 16 + 16 + 32), 2 * 2 * 3 * 32 * 48, 2 * 32 * 100, 2 * 2 * 2 * 32


@pytest.mark.parametrize("name", TRUTH)
def test_real_architectures(name):
    truth = TRUTH[name]
    count = estimate_flops(config_path(name), truth["seq_len"])
    assert (count.parameters, count.forward) == (truth["total_params"], truth["forward_flops"])
    # The backward pass of the delta rule is not quite twice its forward pass.
    tolerance = 0.001 * count.total if truth["included_delta_rule_forward"] else 0
    assert abs(count.total - truth["forward_backward_flops"]) <= tolerance
    assert estimate_flops(config_dict(name) | {"architectures": None}, truth["seq_len"]) == count


@pytest.mark.parametrize(
    ("name", "billions", "digits"), [("mixtral-8x7b", 12.9, 1), ("qwen1.5-moe-a2.7b", 2.7, 1), ("llama-3-8b", 8, 0)]
)
def test_active_parameters_are_the_published_ones(name, billions, digits):
    assert round(estimate_flops(config_path(name), 1).active_parameters / 1e9, digits) == billions


def test_megatrons_equation_3():
    """Narayanan et al., arXiv 2104.04473: a GPT with full recomputation."""
    h, layers, vocabulary, s = 2304, 24, 51200, 2048
    gpt = {"model_type": "gpt2", "n_embd": h, "n_layer": layers, "n_head": 24, "vocab_size": vocabulary}
    equation = 96 * s * layers * h**2 * (1 + s / (6 * h) + vocabulary / (16 * layers * h))
    assert estimate_flops(gpt, s, recompute="full").total == round(equation) == 30208652476416


def test_palms_mfu():
    """Chowdhery et al., arXiv 2204.02311, appendix B."""
    shape = {"hidden_size": 18432, "intermediate_size": 4 * 18432, "num_hidden_layers": 118, "vocab_size": 256000}
    heads = {"num_attention_heads": 48, "num_key_value_heads": 1, "head_dim": 256}
    count, peak = estimate_flops({"model_type": "gemma"} | shape | heads, 2048), 6144 * peak_flops("TPU v4")
    assert count.parameters == pytest.approx(540.35e9, rel=1e-4)
    assert 3 * count.by_part["attention"] == 2048 * (12 * 118 * 48 * 256 * 2048)
    assert f"{mfu(6 * count.parameters, 238.3e3, peak):.1%}" == "45.7%"
    assert f"{mfu(count.per_token, 238.3e3, peak):.1%}" == "46.2%"


def test_the_parts_of_a_dense_model():
    parts = {"projections": 10 * PROJECTIONS, "attention": 100 * PAIR, "mlp": 10 * MLP, "head": 10 * HEAD}
    assert estimate_flops(TINY_LLAMA, 10).by_part == parts | {"experts": 0, "router": 0}


def test_the_parts_of_a_mixture():
    parts = estimate_flops(TINY_LLAMA | {"model_type": "mixtral", "num_local_experts": 5}, 1).by_part
    assert (parts["mlp"], parts["experts"], parts["router"]) == (0, 2 * MLP, 2 * 2 * 32 * 5)


@pytest.mark.parametrize(
    ("recompute", "per_token"),
    [("core_attn", 10 * PAIR), ("full_attn", 10 * PAIR + PROJECTIONS), ("full", 10 * PAIR + PROJECTIONS + MLP)],
)
def test_recomputation_adds_to_the_total_and_not_to_the_model_flops(recompute, per_token):
    plain, count = estimate_flops(TINY_LLAMA, 10), estimate_flops(TINY_LLAMA, 10, recompute=recompute)
    assert (count.recompute, count.total) == (10 * per_token, plain.total + 10 * per_token)
    assert count.per_token == plain.per_token


def test_full_recomputation_is_reentrant_checkpointing():
    assert estimate_flops(config_path("llama-3-8b"), 4096, recompute="full").total == 276793462358016


@given(st.lists(st.integers(1, 30), min_size=1, max_size=5), st.none() | st.integers(1, 35))
def test_causal_attention_counts_the_pairs_that_the_mask_allows(lengths, window):
    values = TINY_LLAMA | {"model_type": "mistral", "sliding_window": window}
    pairs = sum(0 <= query - key < (window or n) for n in lengths for query in range(n) for key in range(n))
    expected = estimate_flops(values, lengths).by_part | {"attention": pairs * PAIR}
    assert estimate_flops(values, lengths, attention="causal").by_part == expected


def test_gemma_3_needs_58_percent_less_at_32k_tokens():
    dense, causal = (estimate_flops(config_path("gemma-3-1b"), 32768, attention=kind) for kind in ("dense", "causal"))
    assert f"{1 - causal.total / dense.total:.0%}" == "58%"


@given(st.sampled_from(sorted(TRUTH)), st.lists(st.integers(1, 5000), min_size=1, max_size=6))
def test_a_packed_batch_costs_what_its_documents_do(name, lengths):
    packed = estimate_flops(config_dict(name), lengths, recompute="full")
    assert packed.total == sum(estimate_flops(config_dict(name), n, recompute="full").total for n in lengths)
    assert packed.tokens == sum(lengths)


@pytest.mark.parametrize("make", [tuple, iter, np.array, torch.tensor])
def test_lengths_in_any_container_give_python_integers(make):
    count = estimate_flops(config_path("llama-3.1-405b"), make([2**24, 3]))
    assert count == estimate_flops(config_path("llama-3.1-405b"), [2**24, 3])
    assert count.total > 2**64


def test_the_printout_names_the_convention():
    count = estimate_flops(config_path("mixtral-8x7b"), 4096, recompute="full", attention="causal")
    lines = str(count).splitlines()
    assert lines[0].startswith("46,702,792,704 parameters (12,879,925,248 active), 4,096 tokens")
    assert [line.split()[0] for line in lines[2:-1]] == [
        *("forward", "projections", "attention", "experts", "router", "head", "backward", "recompute", "total")
    ]
    assert f"{count.total:,}" in lines[-2]
    assert all(words in lines[-1] for words in ("matmuls only", "causal attention", "full recomputation"))
    assert "dense attention" in estimate_flops(TINY_LLAMA, 1)._repr_html_()


def test_to_dict_has_every_field():
    count = estimate_flops(TINY_LLAMA, 10, recompute="full")
    names = ["forward", "backward", "recompute", "total", "tokens", "per_token", "by_part", "convention"]
    names += ["parameters", "active_parameters", "macs", "surplus", "by_module", "language_model_only"]
    expected = {name: getattr(count, name) for name in names} | {"uncounted": []}
    assert json.loads(json.dumps(count.to_dict())) == expected


def test_an_estimate_and_its_mfu_import_nothing_heavy():
    code = (
        "import sys; from toolkit.flops import *;"
        "count = estimate_flops(sys.argv[1], 8); str(count); count.to_dict(); ThroughputMeter(count).step(8);"
        "mfu(count.per_token, 1, peak_flops('A100')); print({'torch', 'transformers', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, config_path("gpt2")], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_type": "mamba"}, "model_type 'mamba'"),
        ({"hidden_size": 64}, "no model_type"),
        ({"model_type": "llama", "architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"model_type": "llama", "architectures": ["LlamaModel"]}, "'LlamaModel'"),
        ({"model_type": "t5", "architectures": ["T5EncoderModel"]}, "'T5EncoderModel'"),
        ({"model_type": "llama", "hidden_act": "prelu"}, "prelu"),
        ({"model_type": "llama", "per_layer_config": {"0": {"intermediate_size": 8}}}, "per_layer_config"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention"),
        ({"model_type": "bert", "position_embedding_type": "relative_key"}, "relative_key"),
        ({"model_type": "bert", "pruned_heads": {"0": [1]}}, "pruned_heads"),
        ({"model_type": "opt", "layerdrop": 0.1}, "layerdrop"),
        ({"model_type": "mpt", "attn_config": {"attn_type": "multiquery_attention"}}, "multiquery_attention"),
        ({"model_type": "deepseek_v3", "moe_layer_freq": 2}, "moe_layer_freq"),
        ({"model_type": "gemma2", "num_hidden_layers": 1, "layer_types": ["chunked_attention"]}, "chunked_attention"),
    ],
)
def test_what_is_not_modelled_points_to_trace_flops(values, message):
    with pytest.raises(UnsupportedModelError, match=message) as caught:
        estimate_flops(values, 8)
    assert "trace_flops" in str(caught.value)


def test_a_bidirectional_decoder_has_no_causal_count():
    values = {"model_type": "gemma3_text", "use_bidirectional_attention": True}
    assert estimate_flops(values, 8) == estimate_flops({"model_type": "gemma3_text"}, 8)
    with pytest.raises(UnsupportedModelError, match="attention='dense'"):
        estimate_flops(values, 8, attention="causal")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"seq_len": 0}, ValueError, "seq_len is 0"),
        ({"seq_len": None}, TypeError, "seq_len is None"),
        ({"seq_len": "8"}, TypeError, "seq_len is '8'"),
        ({"seq_len": 8.5}, TypeError, "seq_len is 8.5"),
        ({"seq_len": True}, TypeError, "seq_len is True"),
        ({"seq_len": []}, ValueError, "seq_len is empty"),
        ({"seq_len": [8, -1]}, ValueError, "a length in seq_len is -1"),
        ({"seq_len": 8, "recompute": True}, ValueError, "recompute is True; expected None, 'core_attn'"),
        (
            {"seq_len": 8, "attention": "flash"},
            ValueError,
            "attention is 'flash'; expected 'dense', 'windowed' or 'causal'",
        ),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        estimate_flops(TINY_LLAMA, **arguments)


def test_sparse_attention_counts_the_chosen_keys_and_no_backward_pass_for_the_indexer():
    values = {"model_type": "deepseek_v32", "num_hidden_layers": 1, "index_topk": 4}
    count = estimate_flops(values, 10, attention="causal")
    indexer_pairs = 2 * 55 * 64 * (128 + 1)
    assert count.by_part["attention"] == 2 * (1 + 2 + 3 + 7 * 4) * 128 * (192 + 128) + indexer_pairs
    indexer_projections = 2 * 10 * (1536 * 64 * 128 + 7168 * (128 + 64))
    assert count.backward == 2 * (count.forward - indexer_pairs - indexer_projections)


def test_llama_4_maverick_by_its_closed_form():
    values = {"model_type": "llama4_text", "num_local_experts": 128, "interleave_moe_layer_step": 2}
    count = estimate_flops(values, 4096)
    assert (round(count.parameters, -9), round(count.active_parameters, -9)) == (401e9, 17e9)
    matmul_weights = count.active_parameters - (202048 + 2 * 48 + 1) * 5120  # less the embeddings and the norms
    assert count.per_token == 6 * matmul_weights + 12 * 48 * 5120 * 4096


@pytest.mark.parametrize(
    ("model_type", "head", "limit"),
    [
        ("gpt2", "GPT2LMHeadModel", 20),
        ("opt", "OPTForCausalLM", 20),
        ("bert", "BertForMaskedLM", 20),
        ("roberta", "RobertaForMaskedLM", 18),
    ],
)
def test_a_length_beyond_the_learned_positions_is_named(model_type, head, limit):
    values = TINY_LLAMA | {"model_type": model_type, "max_position_embeddings": 20}
    model = build(values, head)
    model(**token_inputs(model, limit))
    with pytest.raises((IndexError, RuntimeError)):
        model(**token_inputs(model, limit + 1))

    values = {key: value for key, value in values.items() if key not in ("intermediate_size", "num_key_value_heads")}
    with warnings.catch_warnings(action="error"):
        estimate_flops(values, [limit, limit])
    with pytest.warns(UserWarning, match=f"seq_len is {limit + 1}, .* only {limit} tokens") as caught:
        assert estimate_flops(values, [3, limit + 1]).tokens == limit + 4
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error")
def test_rotary_positions_have_no_limit():
    assert estimate_flops(TINY_LLAMA | {"max_position_embeddings": 20}, 99) == estimate_flops(TINY_LLAMA, 99)


def with_lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))


def with_frozen_layer(model):
    model.model.layers[0].requires_grad_(False)
    return model


def without_a_layer(model):
    del model.model.layers[1]
    return model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_lora, "parameters are frozen"),
        (lambda model: with_lora(model).requires_grad_(), "has adapters"),
        (with_frozen_layer, "7,744 of the model's 21,920 parameters are frozen"),
        (without_a_layer, "14,176 parameters where its config has 21,920"),
    ],
)
def test_a_live_model_that_is_not_as_its_config_says(change, message):
    model = build(TINY_LLAMA)
    with warnings.catch_warnings(action="error"):
        plain = estimate_flops(model, 8)
    model = change(model)
    with pytest.warns(UserWarning, match=f"{message}.*trace_flops") as caught:
        count = estimate_flops(model, 8)
    assert caught[0].filename == __file__
    assert message in str(count)
    assert count.total == plain.total != trace_flops(model, 8).total


@pytest.mark.parametrize(
    "values", [{"model_type": "no_such_type"}, {"model_type": "llama", "architectures": ["MyOwnLlama"]}], ids=str
)
def test_tracing_the_config_is_not_recommended_where_it_would_fail(values):
    with pytest.raises(UnsupportedModelError):
        trace_flops(values, 8)
    with pytest.raises(UnsupportedModelError, match="cannot build it either"):
        estimate_flops(values, 8)
