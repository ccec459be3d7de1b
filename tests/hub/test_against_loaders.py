"""`verify_checkpoint` on seeded damage, with the real loader deciding what is true."""

import json
import logging
import os
import random
import shutil
import struct
import subprocess
import sys

import numpy as np
import pytest
import safetensors
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file

from tests.hub.architectures import ARCHITECTURES, tiny
from tests.hub.samples import INDEX, REPO, shard, sharded, write
from tests.hub.test_saves import train
from tests.support.versions import needs_torch
from toolkit.errors import CorruptFileError
from toolkit.hub import load_checkpoint, verify_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")


def edit_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def add_bom(path):
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())


def edit_tensors(path, edit):
    save_file({name: tensor.clone() for name, tensor in edit(load_file(path)).items()}, path, {"format": "pt"})


def damage(folder, draws):
    """One random change, which may be harmless."""
    path, config_path = min(folder.glob("*.safetensors")), min(folder.glob("*config.json"))
    victim = draws.choice(sorted(load_file(path)))
    config = json.loads(config_path.read_text())
    sizes = [key for key, value in config.items() if type(value) is int and value > 1 and "_id" not in key]
    prefix = draws.choice(["_orig_mod.", "module."])
    edits = [
        lambda old: {name: tensor for name, tensor in old.items() if name != victim},
        lambda old: old | {victim: torch.cat([old[victim]] * 2)},
        lambda old: old | {"unused.weight": torch.ones(2)},
        lambda old: {prefix + name: tensor for name, tensor in old.items()},
    ]
    choice = draws.randrange(len(edits) + 2)
    if choice < len(edits):
        edit_tensors(path, edits[choice])
    elif sizes:
        edit_json(config_path, **{(key := draws.choice(sizes)): config[key] * 2})


def assert_agrees(source, loads, draws=8):
    verdicts = []
    for seed in range(draws + 1):
        folder = shutil.copytree(source, source.with_name(f"copy{seed}"))
        if seed:
            damage(folder, random.Random(f"{source.name}{seed}"))
        try:
            truth = loads(folder)
        except Exception:
            truth = False
        report = verify_checkpoint(folder)
        assert (report.ok, report.loadable) == (truth, truth), f"seed {seed}: {report}"
        assert seed or report.notes == ()
        verdicts.append(truth)
    assert verdicts[0]
    assert not all(verdicts)


def loads_whole(kind, folder):
    _, info = kind.from_pretrained(folder, output_loading_info=True)
    return not (info["missing_keys"] or info["mismatched_keys"])


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_transformers(tmp_path, name):
    (model := tiny(name)).save_pretrained(tmp_path / name)
    assert_agrees(tmp_path / name, lambda folder: loads_whole(type(model), folder))


def test_diffusers(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2).save_pretrained(tmp_path / "vae")
    assert_agrees(tmp_path / "vae", lambda folder: loads_whole(diffusers.AutoencoderKL, folder))
    edit_tensors(
        path := min(tmp_path.glob("vae/*.safetensors")),
        lambda old: {name.replace("to_q", "query"): old[name] for name in old},
    )
    assert verify_checkpoint(path.parent).ok is loads_whole(diffusers.AutoencoderKL, path.parent) is True


@pytest.mark.parametrize("method", ["lora", "dora", "ia3", "prefix"])
def test_peft(tmp_path, method):
    import peft

    tiny("llama").save_pretrained(tmp_path / "base")
    config = {
        "lora": peft.LoraConfig(task_type="CAUSAL_LM", rank_pattern={"v_proj": 2}),
        "dora": peft.LoraConfig(target_modules="all-linear", use_dora=True),
        "ia3": peft.IA3Config(modules_to_save=["norm"]),
        "prefix": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    }[method]

    def base():
        return transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")

    def loads(folder):
        return not peft.PeftModel.from_pretrained(base(), folder).load_adapter(folder, "again").missing_keys

    peft.get_peft_model(base(), config).save_pretrained(tmp_path / method)
    assert_agrees(tmp_path / method, loads, draws=5)
    if method == "lora":
        edit_json(tmp_path / "copy0/adapter_config.json", target_modules=["query"])
        assert "does not fit its base model" in verify_checkpoint(tmp_path / "copy0").problems[0]
        shutil.rmtree(tmp_path / "base")
        report = verify_checkpoint(tmp_path / method)
        assert (report.ok, "nor in the cache" in report.notes[0]) == (True, True)
        edit_json(tmp_path / method / "adapter_config.json", r=4, rank_pattern={})
        assert "saved as [8, 16] and expected as [4, 16]" in verify_checkpoint(tmp_path / method).problems[0]


@pytest.fixture
def saved(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_a_prefix_is_named_with_its_rename_on_the_hub_too(saved, hub):
    edit_tensors(saved / "model.safetensors", lambda old: {f"_orig_mod.{name}": old[name] for name in old})
    hub.publish(REPO, saved)
    for source in saved, REPO:
        (problem,) = verify_checkpoint(source).problems
        assert problem.startswith("21 weights of the LlamaForCausalLM of config.json would be left random")
        assert problem.endswith("{'_orig_mod': ''} would mend")


def test_a_class_that_is_not_installed_is_said_to_be_unchecked(saved):
    edit_json(saved / "config.json", model_type="newer", architectures=["NewerForCausalLM"])
    report = verify_checkpoint(saved)
    assert report.ok
    assert report.notes[0].startswith("names and shapes were not checked against config.json: transformers")


@pytest.mark.parametrize("values", [{"num_hidden_layers": 10**9}, {"hidden_size": "16"}, {"num_attention_heads": 0}])
def test_a_config_that_builds_no_model(saved, values):
    edit_json(saved / "config.json", **values)
    assert "describes no model that can be built" in verify_checkpoint(saved).problems[0]


def test_quantised_layers_are_checked_by_name(saved):
    edit_json(saved / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    path = saved / "model.safetensors"
    edit_tensors(path, lambda old: {name.replace("proj.weight", "proj.qweight"): old[name] for name in old})
    assert verify_checkpoint(saved).ok
    edit_tensors(path, lambda old: {name: old[name] for name in old if "1.mlp.up_proj" not in name})
    assert "left random: model.layers.1.mlp.up_proj.weight" in verify_checkpoint(saved).problems[0]


def test_the_process_is_left_as_it_was(saved, capfd):
    edit_json(saved / "config.json", pad_token_id=-5)  # of which transformers logs a warning
    capfd.readouterr()
    before = torch.get_rng_state().tolist(), logging.Logger.callHandlers, sorted(saved.iterdir())
    verify_checkpoint(saved)
    assert (torch.get_rng_state().tolist(), logging.Logger.callHandlers, sorted(saved.iterdir())) == before
    assert capfd.readouterr() == ("", "")


def test_a_lone_file_needs_no_torch(saved):
    code = "import sys, toolkit.hub; print(toolkit.hub.verify_checkpoint(sys.argv[1]).ok, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, saved / "model.safetensors"]).split() == [
        b"True",
        b"False",
    ]


def test_a_tokenizer_must_load_and_have_a_row_for_each_id(saved):
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(96)}, "0"))
    (tokenizer := transformers.PreTrainedTokenizerFast(tokenizer_object=words)).save_pretrained(saved)
    assert verify_checkpoint(saved).ok
    tokenizer.add_tokens("<tool>")
    tokenizer.save_pretrained(saved)
    assert "96 rows, and none for the tokenizer's '<tool>' (96)" in verify_checkpoint(saved).problems[0]
    for change in (lambda path: edit_json(path, model=3), add_bom, os.remove):
        change(saved / "tokenizer.json")
        (problem,) = verify_checkpoint(saved).problems
        assert "tokenizer" in problem


@pytest.mark.parametrize("name", ["config.json", INDEX])
def test_a_bom_is_read_by_us_and_named_for_the_library(tmp_path, name):
    tiny("llama").save_pretrained(tmp_path, max_shard_size="12KB")
    add_bom(tmp_path / name)
    with pytest.raises((OSError, ValueError)):
        transformers.LlamaForCausalLM.from_pretrained(tmp_path)
    (problem,) = verify_checkpoint(tmp_path).problems
    assert (problem.startswith(f"{name} starts with a byte order mark"), len(load_checkpoint(tmp_path))) == (True, 21)


def test_an_index_without_metadata_or_without_a_shard(tmp_path):
    weight_map = json.loads(sharded()[INDEX])["weight_map"]
    write(tmp_path, sharded() | {INDEX: json.dumps({"weight_map": weight_map}).encode()})
    assert 'has no "metadata"' in verify_checkpoint(tmp_path).problems[0]
    edit_json(tmp_path / INDEX, metadata={}, weight_map={k: v for k, v in weight_map.items() if v != shard(2)})
    assert "names only 2 of 3 shards" in verify_checkpoint(tmp_path).problems[0]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("run"), tiny("qwen_moe"))
    return folder / "checkpoint-2"


def other_optimizer(folder):
    optimizer = torch.optim.AdamW((model := tiny("qwen_moe", vocab_size=90)).parameters())
    model(ids := torch.ones(1, 2, dtype=int), labels=ids).loss.backward()
    optimizer.step()
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")


def only_the_weights(folder):
    for name in ("trainer_state.json", "training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state.pth"):
        (folder / name).unlink()


@pytest.mark.parametrize(
    ("change", "uses", "words"),
    [
        (lambda folder: None, "loading and resuming", ": ok"),
        (other_optimizer, "loading, not for resuming", "optimizer.pt does not fit the model"),
        (only_the_weights, "loading, not for resuming", "trainer_state.json is missing"),
        (lambda folder: (folder / "rng_state.pth").unlink(), "loading, not for resuming", "rng_state.pth is missing"),
        (lambda folder: (folder / "rng_state.pth").rename(folder / "rng_state_0.pth"), "loading, not", "rng_state_1"),
        (lambda folder: (folder / "optimizer.pt").rename(folder / "optimizer.bin"), "loading, not", "model_fsdp.bin"),
        (lambda folder: add_bom(folder / "trainer_state.json"), "loading, not for resuming", "BOM"),
        (lambda folder: (folder / "config.json").unlink(), "resuming, not for loading", "config.json is missing"),
        (lambda folder: os.truncate(folder / "model.safetensors", 99), "neither loading nor resuming", "truncated"),
    ],
)
def test_what_a_trainers_save_is_good_for(trained, tmp_path, change, uses, words):
    change(folder := shutil.copytree(trained, tmp_path / trained.name))
    report = str(verify_checkpoint(folder))
    assert words in report
    assert f"good for {uses}" in report


def test_a_model_in_a_subfolder_beside_accelerates_state(trained, tmp_path):
    tiny("qwen_moe").save_pretrained(tmp_path / "unet")
    shutil.copy(trained / "optimizer.pt", tmp_path / "optimizer.bin")
    shutil.copy(trained / "rng_state.pth", tmp_path / "random_states_0.pkl")
    assert verify_checkpoint(tmp_path).resumable
    edit_json(tmp_path / "unet/config.json", num_hidden_layers=3)
    assert not verify_checkpoint(tmp_path).resumable


def test_ranks_slices_make_a_model_only_together(saved):
    whole = {name: tensor.clone() for name, tensor in load_file(saved / "model.safetensors").items()}
    (saved / "model.safetensors").unlink()
    paths = [saved / f"shard-0000{rank}-model-00001-of-00001.safetensors" for rank in (1, 2)]
    for rank, path in enumerate(paths):
        corners = {k: {"saved_offsets": [rank * len(v) // 2, 0][: v.ndim]} for k, v in whole.items()}
        save_file({k: v.chunk(2)[rank] for k, v in whole.items()}, path, {"DCP_SHARDING_INFO": json.dumps(corners)})
    assert verify_checkpoint(saved).ok
    for path in paths:
        assert not verify_checkpoint(path).ok
        with pytest.raises(CorruptFileError, match="one rank's slice"):
            load_checkpoint(path)
        path.rename(path.with_suffix(".away"))
        assert verify_checkpoint(saved).problems
        path.with_suffix(".away").rename(path)


def test_zeros_at_the_end_of_a_file(tmp_path):
    path, weights = tmp_path / "weights.safetensors", {f"{n}.weight": torch.randn(64, 64) for n in range(4)}
    save_file(weights | {"3.weight": torch.zeros(64, 64)}, path)
    report = verify_checkpoint(path)
    assert (report.ok, "ends in 16.0 KiB of zeros, in 3.weight" in report.notes[0]) == (True, True)
    size = path.stat().st_size
    os.truncate(path, 20_480), os.truncate(path, size)
    assert "of zeros, in [1-3].weight" in verify_checkpoint(path).problems[0]


@pytest.mark.parametrize(
    "header",
    [
        '{"w":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}}',
        '\ufeff{"w":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}}',
        '{"__metadata__":{"step":3},"w":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}}',
        '{"w":{"dtype":"","shape":[2],"data_offsets":[0,8]}}',
    ],
)
def test_safetensors_decides_what_is_valid(tmp_path, header):
    (path := tmp_path / "w.safetensors").write_bytes(
        struct.pack("<Q", len(header.encode())) + header.encode() + bytes(8)
    )
    try:
        is_valid = bool(load_file(path))
    except safetensors.SafetensorError:
        is_valid = False
    assert bool(verify_checkpoint(path).problems) != is_valid


def test_torch_decides_what_is_valid(tmp_path):
    path = tmp_path / "w.pt"
    for value in torch.ones(2), [torch.ones(2)], {"queue": torch.zeros(0)}:
        for options in {}, {"pickle_protocol": 1, "_use_new_zipfile_serialization": False}:
            torch.save(value, path, **options)
            assert verify_checkpoint(path, values=True).ok
    torch.save({"w": torch.ones(2, device="meta")}, path)
    assert "saved from the meta device" in verify_checkpoint(path, values=True).problems[0]
    torch.save({"w": torch.ones(2)}, path)
    data = bytearray(path.read_bytes())
    data[data.rindex(b"PK\x03\x04", 0, data.index(b"data/0"))] ^= 1
    path.write_bytes(data)
    with pytest.raises(RuntimeError):
        torch.load(path)
    assert "zip header of data/0" in verify_checkpoint(path).problems[0]


def test_a_renamed_part_of_a_split_gguf(tmp_path):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama", split_max_tensors=1)
    for name in "ab":
        writer.add_tensor(name, np.ones(32, "f4"))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    assert verify_checkpoint(tmp_path).ok
    renamed = (tmp_path / "m-00001-of-00002.gguf").rename(tmp_path / "renamed.gguf")
    assert "one of 2 files of a split GGUF" in verify_checkpoint(renamed).problems[0]


def test_a_flat_run_folder(tmp_path):
    for step in (6, 12):
        for name in f"model_{step}.pt", f"optim_{step}_rank0.pt":
            torch.save({"w": torch.ones(2)}, tmp_path / name)
    os.truncate(tmp_path / "optim_12_rank0.pt", 300)
    report = verify_checkpoint(tmp_path)
    assert (report.problems[0].split()[0], report.loadable, report.resumable) == ("optim_12_rank0.pt", True, False)
    assert verify_checkpoint(tmp_path, step=6).resumable
    assert verify_checkpoint(tmp_path, filename="model_12.pt").source == str(tmp_path / "model_12.pt")
    with pytest.raises(ValueError, match="has numbered files for 6, 12"):
        verify_checkpoint(tmp_path, step=7)


def test_the_weights_that_a_config_names(saved, hub):
    shutil.copy(saved / "model.safetensors", saved / "ema.safetensors")
    edit_tensors(saved / "ema.safetensors", lambda old: {name: tensor + 1 for name, tensor in old.items()})
    edit_json(saved / "config.json", transformers_weights="ema.safetensors")
    theirs = transformers.LlamaForCausalLM.from_pretrained(saved).lm_head.weight
    assert torch.equal(load_checkpoint(saved)["lm_head.weight"], theirs)
    assert verify_checkpoint(saved).ok
    (saved / "ema.safetensors").unlink()
    hub.publish(REPO, saved)
    for source in saved, REPO:
        assert "has no ema.safetensors, which its config.json names" in verify_checkpoint(source).problems[0]


@needs_torch("2.9", "A distributed checkpoint without collectives")
def test_a_distributed_checkpoint_with_metadata_for_each_rank(tmp_path):
    dcp.save({"w": torch.ones(2)}, checkpoint_id=tmp_path, use_collectives=False)
    assert (verify_checkpoint(tmp_path).ok, load_checkpoint(tmp_path)["w"].tolist()) == (True, [1, 1])
