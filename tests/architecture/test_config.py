"""The forms in which a config can come."""

import copy
import json
import textwrap
import tracemalloc
import types
from pathlib import Path

import pytest
import torch
import transformers

from tests.flops.reference import TINY_LLAMA, build, config_object
from toolkit._architecture.config import load_config
from toolkit._architecture.families import FAMILIES
from toolkit._architecture.multimodal import WRAPPERS
from toolkit._architecture.renamed import read_keys
from toolkit.errors import MissingFileError, UnsupportedModelError
from toolkit.flops import estimate_flops, trace_flops
from toolkit.params import count_parameters

EXPECTED = estimate_flops(TINY_LLAMA, 8)
TEXT = json.dumps(TINY_LLAMA | {"_name_or_path": "modèle"}, indent=2, ensure_ascii=False)


def test_a_file_or_its_folder(tmp_path, monkeypatch):
    config_object(TINY_LLAMA).save_pretrained(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for source in (tmp_path, str(tmp_path), tmp_path / "config.json", "~/config.json"):
        assert estimate_flops(source, 8) == EXPECTED


@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["LF", "CRLF"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(tmp_path, encoding, newline):
    (tmp_path / "config.json").write_text(TEXT, encoding, newline=newline)
    assert estimate_flops(tmp_path, 8) == EXPECTED


def test_objects():
    for source in (config_object(TINY_LLAMA), types.SimpleNamespace(**TINY_LLAMA), types.MappingProxyType(TINY_LLAMA)):
        assert estimate_flops(source, 8) == EXPECTED


def test_a_model_however_wrapped():
    model = build(TINY_LLAMA)
    for source in (model, torch.nn.DataParallel(model), types.SimpleNamespace(config=model.config)):
        assert estimate_flops(source, 8) == EXPECTED


def test_a_models_class_overrides_the_head_that_its_checkpoint_named():
    assert estimate_flops(build(TINY_LLAMA | {"architectures": ["LlamaModel"]}), 8) == EXPECTED
    classifier = build(TINY_LLAMA | {"architectures": ["LlamaForCausalLM"]}, "LlamaForSequenceClassification")
    with pytest.raises(UnsupportedModelError, match="LlamaForSequenceClassification"):
        estimate_flops(classifier, 8)


@pytest.mark.parametrize(
    "variation",
    [{"architectures": ["LLaMAForCausalLM"]}, {"architectures": []}, {"hidden_size": 32.0}, {"model_type": "Llama"}],
    ids=str,
)
def test_harmless_variations_change_neither_the_count_nor_the_dict(variation):
    values = TINY_LLAMA | variation
    before = copy.deepcopy(values)
    assert estimate_flops(values, 8) == EXPECTED
    assert values == before


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"hidden_size": "32"}, "hidden_size is '32'; expected a whole number"),
        ({"hidden_size": 32.5}, "hidden_size is 32.5"),
        ({"hidden_size": float("nan")}, "hidden_size is nan"),
        ({"num_hidden_layers": -2}, "num_hidden_layers is -2"),
        ({"vocab_size": None}, "leaves vocab_size unset"),
        ({"num_key_value_heads": 3}, "num_key_value_heads is 3; expected a divisor"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings is 'false'; expected true or false"),
        ({"architectures": [3]}, "expected a list of class names"),
        ({"model_type": "gemma2", "layer_types": ["full_attention"]}, "an entry for each of the 2 layers"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "at most the number of experts, which is 8"),
    ],
    ids=str,
)
def test_a_value_that_no_model_could_have(fault, message):
    with pytest.raises(ValueError, match=message):
        estimate_flops(TINY_LLAMA | fault, 8)


@pytest.mark.parametrize(("text", "message"), [(TEXT[:-9], "not valid JSON"), ("", "not valid JSON"), ("[]", "list")])
def test_a_broken_file_is_named(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text, "utf-8")
    with pytest.raises(ValueError, match=rf"config\.json .*{message}"):
        estimate_flops(tmp_path, 8)


def test_a_missing_file_says_how_to_read_a_repo(tmp_path):
    for source in (tmp_path, "some-owner/some-repo"):
        with pytest.raises(MissingFileError, match="cached_file"):
            estimate_flops(source, 8)


@pytest.mark.parametrize("source", [None, 7, torch.nn.Linear(1, 1)], ids=str)
def test_something_that_has_no_config(source):
    with pytest.raises(TypeError, match="expected a dict"):
        estimate_flops(source, 8)


@pytest.mark.parametrize("count", [estimate_flops, trace_flops])
@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ('"hidden_size": 4e400', "hidden_size is inf; expected a whole number"),
        ('"intermediate_size": 1e300', "intermediate_size is 1e.300"),
        (f'"vocab_size": {10**400}', "vocab_size is a number of 1,329 bits"),
        ('"num_attention_heads": NaN', "num_attention_heads is nan"),
        ('"num_hidden_layers": 1000000000', "at most 10,000 layers"),
        ('"text_config": {"n_layer": 1e9}', "at most 10,000 layers"),
    ],
    ids=lambda text: text[:24],
)
def test_sizes_that_nothing_could_build(tmp_path, count, entry, message):
    (tmp_path / "config.json").write_text(f'{{"model_type": "gemma2", {entry}}}')
    with pytest.raises(ValueError, match=message):
        count(tmp_path, 8)


def test_a_number_that_is_no_size_may_be_infinite():
    assert estimate_flops(TINY_LLAMA | {"logit_cap": float("inf")}, 8) == EXPECTED


def test_a_run_of_a_billion_layers_is_not_spelt_out():
    with pytest.raises(ValueError, match="attention_types"):
        estimate_flops({"model_type": "gpt_neo", "attention_types": [[["global"], 10**12]]}, 8)


def test_a_weights_file_is_not_read_whole(tmp_path):
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(2**30)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"larger than 32 MiB.* config\.json beside it"):
            estimate_flops(tmp_path / "model.safetensors", 8)
        assert tracemalloc.get_traced_memory()[1] < 2**27
    finally:
        tracemalloc.stop()


KIMI_K2 = {
    "model_type": "kimi_k2",
    "architectures": ["DeepseekV3ForCausalLM"],
    "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
    "vocab_size": 163840,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "n_routed_experts": 384,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.827,
}


def test_a_known_class_under_another_type_is_that_class():
    assert estimate_flops(KIMI_K2, 8).parameters == 1_026_408_209_408
    nested = load_config({"model_type": "some_vlm", "llm_config": KIMI_K2})
    assert nested["llm_config"]["model_type"] == "deepseek_v3"
    assert KIMI_K2["model_type"] == "kimi_k2"

    saved = config_object(TINY_LLAMA).to_dict() | {"model_type": "mine", "architectures": ["LlamaForCausalLM"]}
    assert estimate_flops(saved, 8) == EXPECTED
    assert trace_flops(saved, 8).total == EXPECTED.total


@pytest.mark.parametrize(
    ("values", "keys"),
    [
        (
            {"model_type": "phi-msft", "architectures": ["PhiForCausalLM"], "n_embd": 80, "n_layer": 2},
            "n_embd, n_layer",
        ),
        (TINY_LLAMA | {"model_type": "mine", "architectures": ["LlamaForCausalLM"], "num_experts": 4}, "num_experts"),
        (KIMI_K2 | {"attention_output_gate": True}, "attention_output_gate"),
    ],
)
def test_a_class_name_that_is_reused_with_other_keys(values, keys):
    assert load_config(values) == values
    with pytest.raises(UnsupportedModelError, match=f"ignores: {keys}. If they change no layer, set model_type"):
        estimate_flops(values, 8)


SMALL = {"num_layers": 1, "num_attention_heads": 1}


@pytest.mark.parametrize(
    "values",
    [
        {"_class_name": "FluxTransformer2DModel", "num_single_layers": 1, "guidance_embeds": True},
        {"_class_name": "SD3Transformer2DModel", "caption_projection_dim": 64},
        {"_class_name": "WanTransformer3DModel"},
    ],
    ids=lambda values: values["_class_name"],
)
def test_a_diffusers_config_is_given_lines_that_work(tmp_path, capsys, values):
    pytest.importorskip("diffusers")
    (tmp_path / "config.json").write_text(json.dumps(values | SMALL))
    with pytest.raises(UnsupportedModelError, match="diffusers config") as caught:
        estimate_flops(tmp_path, 8)
    exec(textwrap.dedent(str(caught.value).partition("\n")[2]), {})
    assert "backward" in capsys.readouterr().out


META_1B = {"model_type": "llama", "dim": 2048, "n_layers": 16, "n_heads": 32, "n_kv_heads": 8, "vocab_size": 128256}
LLAVA = {"model_type": "llava", "architectures": ["LlavaForConditionalGeneration"]}


@pytest.mark.parametrize(
    ("values", "keys", "default"),
    [
        (META_1B, "dim, n_layers, n_heads, n_kv_heads", "hidden_size=4096, .*num_hidden_layers=32"),
        ({"model_type": "llama", "num_hidden_layers": 2, "num_kv_heads": 2}, "num_kv_heads", "num_key_value_heads=32"),
        ({"model_type": "llama", "Hidden_Size": "64"}, "Hidden_Size", "hidden_size=4096"),
        ({"model_type": "llama", "model_args": {"width": 64}}, "model_args", "hidden_size=4096"),
        ({"model_type": "gpt2", "tie_word_embedding": False}, "tie_word_embedding", "n_embd=768"),
        (TINY_LLAMA | {"tie_embeddings": True}, "tie_embeddings", ""),
        (TINY_LLAMA | {"num_experts": 8}, "num_experts", ""),
        ({"model_type": "nemotron_h", "num_hidden_layers": 52}, "num_hidden_layers", "hidden_size=4096"),
        (LLAVA | {"text_config": {"n_layer": 2}}, "n_layer", "num_hidden_layers=32"),
        (LLAVA | {"txt_config": {"hidden_size": 64}}, "txt_config", "hidden_size=4096"),
        (LLAVA | {"text_config": {"vocab_size": 64}, "hidden_size": 64}, "hidden_size", "hidden_size=4096"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ignored_keys_are_named_with_the_sizes_that_were_defaults(values, keys, default):
    with pytest.warns(UserWarning, match=rf"ignores these keys of the config: {keys}\. .*{default}") as caught:
        estimate_flops(values, 8)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("family", sorted(FAMILIES))
def test_a_misspelt_size_is_named_in_every_family(family):
    sizes = {key: size for key, size in FAMILIES[family].defaults.items() if type(size) is int}
    whole, is_complete = read_keys({"model_type": family}, family)
    for key in sizes.keys() & whole.sizes_read.keys() if is_complete else ():
        typo = key[:2] + key[1:]
        with pytest.warns(UserWarning, match=rf"config: {typo}\. "):
            load_config({"model_type": family, typo: 2 * sizes[key] + 2})


def test_ignored_keys_of_a_model_without_a_formula():
    with pytest.warns(UserWarning, match=r"swin ignores .*: layers\. .* depths=.2, 2, 6, 2") as caught:
        count_parameters({"model_type": "swin", "layers": [2, 2, 18, 2]})
    assert [warning.filename for warning in caught] == [__file__]
    towers = {"text_config": {"num_hidden_layers": 1}, "vision_config": {"num_hiden_layers": 1}}
    with pytest.warns(UserWarning, match=r"clip_vision_model ignores .*: num_hiden_layers\. .*num_hidden_layers=12"):
        count_parameters({"model_type": "clip"} | towers)


@pytest.mark.filterwarnings("error::UserWarning:tests")
def test_what_transformers_saves_draws_no_warning():
    for family in sorted({*FAMILIES, *WRAPPERS} & set(transformers.CONFIG_MAPPING.keys())):
        assert load_config(transformers.CONFIG_MAPPING[family]())["model_type"]
    for path in (Path(__file__).parents[1] / "flops/data/configs").iterdir():
        assert estimate_flops(path, 8).parameters


@pytest.mark.parametrize("key", ["depths", "num_layers", "layers_per_block", "num_block_repeats", "stage_num_blocks"])
def test_layers_in_stages_are_added_up(key):
    with pytest.raises(ValueError, match=f"{key} is .*at most 10,000 layers"):
        load_config({"model_type": "any", "encoder": {key: [4000, 4000, 4000]}})


def test_indices_and_labels_are_no_counts():
    values = {"model_type": "any", "mlp_only_layers": list(range(500)), "label2id": {"depth": 20_000}}
    assert load_config(values) == values


def test_a_length_that_no_float_holds():
    with pytest.raises(ValueError, match="seq_len is a number of 1,329 bits"):
        estimate_flops(TINY_LLAMA, 10**400)


@pytest.mark.parametrize("family", sorted(FAMILIES))
def test_heads_that_do_not_divide_the_width_are_refused_where_transformers_does(family):
    import transformers

    values = {"model_type": family, "hidden_size": 64, "num_attention_heads": 5, "num_key_value_heads": 5}
    try:
        transformers.AutoConfig.for_model(**values)
    except Exception as error:
        if "is not a multiple of the number of attention" in str(error):
            with pytest.raises(ValueError, match="num_attention_heads is 5; expected a divisor of hidden_size"):
                estimate_flops(values, 8)
