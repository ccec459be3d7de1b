"""Folders whose tensors are sound, and which their library may still refuse. The library decides what is true."""

import json

import pytest
import torch
import transformers

from tests.hub.test_against_loaders import edit_json, edit_tensors, loads_whole
from tests.hub.test_saves import train
from tests.support.models import tiny_llama
from toolkit.hub import verify_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")


def config(**values):
    return lambda folder: edit_json(folder / "config.json", **values)


def drop_model_type(folder):
    values = json.loads((folder / "config.json").read_text())
    del values["model_type"]
    (folder / "config.json").write_text(json.dumps(values))


def rename(name):
    return lambda folder: (folder / "model.safetensors").rename(folder / name)


CHANGES = [
    config(),
    config(dtype="float17"),
    config(attn_implementation="wat"),
    config(attn_implementation="sdpa"),
    config(quantization_config={}),
    config(model_type="bert"),
    config(model_type="llamma"),
    config(model_type="mistral"),
    drop_model_type,
    lambda folder: edit_json(folder / "generation_config.json", max_new_tokens=-1),
    lambda folder: edit_json(folder / "generation_config.json", temperature=0.5),
    rename("weights.safetensors"),
    rename("diffusion_pytorch_model.safetensors"),
]


@pytest.mark.parametrize("change", CHANGES)
def test_transformers(tmp_path, change):
    tiny_llama(1).save_pretrained(tmp_path / "saved")
    change(tmp_path / "saved")
    try:
        truth = loads_whole(transformers.AutoModelForCausalLM, tmp_path / "saved")
    except Exception:
        truth = False
    report = verify_checkpoint(tmp_path / "saved")
    assert (report.ok, report.loadable) == (truth, truth), report


def test_veras_shared_projections(tmp_path):
    peft = pytest.importorskip("peft")
    tiny_llama(1).save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(str(tmp_path / "base"))
    peft.get_peft_model(base, peft.VeraConfig(r=4, target_modules=["q_proj"])).save_pretrained(tmp_path / "vera")
    assert verify_checkpoint(tmp_path / "vera").ok
    edit_tensors(
        tmp_path / "vera/adapter_model.safetensors",
        lambda old: {name: torch.cat([tensor] * 2) if "vera_B" in name else tensor for name, tensor in old.items()},
    )
    assert "vera_B" in verify_checkpoint(tmp_path / "vera").problems[0]


def test_an_empty_trainer_state(tmp_path):
    train(tmp_path)
    (tmp_path / "checkpoint-2/trainer_state.json").write_text("{}")
    report = verify_checkpoint(tmp_path / "checkpoint-2")
    assert (report.ok, report.loadable, report.resumable) == (False, True, False)
