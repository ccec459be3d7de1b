"""What `params` makes of the config beside a checkpoint, or of a config alone."""

import json
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from tests.support.models import LLAMA_PARAMETERS, tiny_llama
from tests.support.quantised import bitsandbytes_llama

QUANTISED = {"quantization_config": {"quant_method": "gptq", "bits": 4}}


def write_config(folder, values):
    (folder / "config.json").write_text(json.dumps(values))


def test_a_config_alone_gives_the_tree_of_its_checkpoint(run, hub, tmp_path):
    model = tiny_llama()
    model.save_pretrained(tmp_path / "whole")
    model.config.save_pretrained(tmp_path / "bare")
    hub.publish("org/bare", tmp_path / "bare")
    *table, _ = run("params", tmp_path / "whole", "--depth", 3)[1].splitlines()
    for source in (tmp_path / "bare", tmp_path / "whole/config.json", "org/bare"):
        status, out, err = run("params", source, "--depth", 3)
        *rows, note = out.splitlines()
        assert (status, err) == (0, "")
        assert {row.strip("├└ ").split()[0] for row in rows} == {row.strip("├└ ").split()[0] for row in table}
        assert "no weights were read" in note
        data = json.loads(run("params", source, "--json")[1])
        assert (data["parameters"], data["from_config"]) == (LLAMA_PARAMETERS, True)


def test_it_says_what_it_waits_for(run, tmp_path):
    tiny_llama().config.save_pretrained(tmp_path)
    with mock.patch("toolkit._cli.params.sys", modules={}):
        status, _, err = run("params", tmp_path)
    assert (status, f"{LLAMA_PARAMETERS:,} parameters. Now importing torch and transformers" in err) == (0, True)


def test_a_config_does_not_hide_that_weights_are_missing(run, tmp_path):
    tiny_llama().save_pretrained(tmp_path, max_shard_size="100KB")
    assert run("params", tmp_path, "--filename", "other.safetensors")[0] == 2
    shard = next(tmp_path.glob("*.safetensors"))
    shard.unlink()
    status, _, err = run("params", tmp_path)
    assert (status, shard.name in err) == (2, True)


def test_a_model_that_transformers_lacks_gets_its_total_by_formula(run, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    write_config(tmp_path, {"model_type": "internlm2", "num_hidden_layers": 1, "vocab_size": 10, "bias": False} | sizes)
    total = 2 * 10 * 8 + 4 * 8 * 8 + 3 * 8 * 16 + 3 * 8
    assert f"has {total} parameters.\n" in run("params", tmp_path)[1]
    assert json.loads(run("params", tmp_path, "--json")[1])["parameters"] == total

    text = json.loads((tmp_path / "config.json").read_text()) | {"architectures": ["InternLM2ForCausalLM"]}
    write_config(tmp_path, {"model_type": "internvl_chat", "auto_map": {}, "llm_config": text})
    assert f"has {total} parameters in its language model" in run("params", tmp_path)[1]
    assert json.loads(run("params", tmp_path, "--json")[1])["language_model_only"]


def test_a_refusal_gives_the_cause_that_transformers_gave(run, tmp_path):
    write_config(tmp_path, {"model_type": "resnet", "layer_type": "unheard"})
    status, _, err = run("params", tmp_path)
    assert (status, "unheard" in err, "live model" in err) == (2, True, False)


@pytest.mark.parametrize("values", [{"model_type": "unheard"}, {"_class_name": "FluxTransformer2DModel"}, {}])
def test_the_way_out_of_a_refusal_works(run, tmp_path, values):
    write_config(tmp_path, values)
    status, _, err = run("params", tmp_path)
    assert (status, "has its weights" in err, "trace_flops" in err, "torch.device" in err) == (2, True, False, False)
    save_file({"weight": torch.zeros(3)}, tmp_path / "model.safetensors")
    assert run("params", tmp_path)[::2] == (0, "")


def test_a_quantised_checkpoint_gets_its_unpacked_total(run, tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # or it looks for a kernel on the Hub
    bitsandbytes_llama(load_in_4bit=True).save_pretrained(tmp_path)
    status, out, err = run("params", tmp_path)
    assert (status, err) == (0, "")
    assert out.endswith(f"has {LLAMA_PARAMETERS:,} parameters.\n")
    data = json.loads(run("params", tmp_path, "--json")[1])
    assert data["parameters"] < data["unpacked_parameters"] == LLAMA_PARAMETERS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_config_may_come_from_windows(run, tmp_path, encoding):
    save_file({"qweight": torch.zeros(3, dtype=torch.int32)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(tiny_llama().config.to_dict() | QUANTISED), encoding)
    assert f"{LLAMA_PARAMETERS:,}" in run("params", tmp_path)[1]


@pytest.mark.parametrize("config", ["{", json.dumps({"model_type": "unheard", "text_config": QUANTISED})])
def test_a_config_that_gives_no_total_is_only_a_warning(run, tmp_path, config):
    save_file({"qweight": torch.zeros(3, dtype=torch.int32)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(config)
    status, out, err = run("params", tmp_path)
    assert (status, "qweight" in out, err.count("\n")) == (0, True, 1)
    assert "warning: config.json gives no unpacked total" in err


def test_names_of_many_parts(run, tmp_path):
    for parts in (400, 1000, 1001):
        save_file({".".join("0" * parts): torch.full((3,), parts)}, tmp_path / f"{parts}.safetensors")
    assert run("params", tmp_path / "400.safetensors")[0] == 0
    assert run("diff", tmp_path / "400.safetensors", tmp_path / "1001.safetensors")[0] == 1
    status, _, err = run("params", tmp_path / "1000.safetensors", "--json")
    assert (status, err.endswith("leave out --json\n")) == (2, True)
    status, _, err = run("params", tmp_path / "1001.safetensors")
    assert (status, "more than 1,000 parts" in err) == (2, True)
