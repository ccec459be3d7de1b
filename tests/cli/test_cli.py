"""The command line, in this process where it can be and in a fresh one where that matters."""

import importlib.metadata
import json
import os
import subprocess
import sys

import pytest
import torch
import transformers

from tests.support.models import LLAMA_PARAMETERS, loss_of, tiny_llama
from toolkit.__main__ import main
from toolkit.flops import estimate_flops


@pytest.fixture
def folder(tmp_path):
    tiny_llama().save_pretrained(tmp_path / "model", max_shard_size="100KB")
    return tmp_path / "model"


def command(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], text=True, timeout=120, **options)


def test_params_prints_the_tree_to_a_depth(run, folder):
    status, out, err = run("params", folder, "--depth", 3)
    assert (status, err) == (0, "")
    assert f"{LLAMA_PARAMETERS:,}" in out
    assert "layers.[0-1]" in out
    assert "stored tensors" in out
    assert "q_proj" not in out
    assert "q_proj" in run("params", folder)[1]


def test_params_of_a_folder_an_index_and_its_shards_agree(run, folder):
    def count(path):
        return json.loads(run("params", path, "--json")[1])["parameters"]

    shards = list(folder.glob("*.safetensors"))
    assert len(shards) > 1
    assert count(folder) == count(folder / "model.safetensors.index.json") == LLAMA_PARAMETERS
    assert sum(map(count, shards)) == LLAMA_PARAMETERS


@pytest.mark.parametrize("name", ["", "config.json", "model.safetensors.index.json", "*.safetensors"])
def test_flops_finds_the_config(run, folder, name):
    path = next(folder.glob(name)) if name else folder
    status, out, _ = run("flops", path, "--seq-len", 32, "--recompute", "full", "--attention", "causal", "--json")
    assert status == 0
    assert json.loads(out) == estimate_flops(folder, 32, recompute="full", attention="causal").to_dict()


def test_flops_reads_a_config_of_any_name(run, folder):
    (folder / "GPT-2.JSON").write_text('{"model_type": "gpt2"}')
    out = run("flops", folder / "GPT-2.JSON", "--seq-len", 1024)[1]
    assert "124,439,808 parameters" in out
    assert "projections" in out


def test_flops_traces_where_there_is_no_formula(run, tmp_path):
    transformers.CTRLConfig(vocab_size=50, n_embd=16, dff=24, n_layer=2, n_head=2).save_pretrained(tmp_path)
    multiply_adds_per_token = 2 * (4 * 16 * 16 + 2 * 8 * 16 + 2 * 16 * 24) + 16 * 50

    status, out, err = run("flops", tmp_path, "--seq-len", 8, "--json")
    assert (status, err) == (0, "")
    assert json.loads(out)["convention"].startswith("Traced")
    assert json.loads(out)["forward"] == 2 * 8 * multiply_adds_per_token
    for option in (["--recompute", "full"], ["--attention", "causal"]):
        status, out, err = run("flops", tmp_path, "--seq-len", 8, *option)
        assert (status, out) == (2, "")
        assert "need a formula" in err


def test_verify_lists_every_problem(run, folder):
    assert run("verify", folder)[0] == 0
    gone, cut = sorted(folder.glob("*.safetensors"))[:2]
    gone.unlink()
    cut.write_bytes(cut.read_bytes()[:-1])

    status, out, _ = run("verify", folder)
    assert status == 1
    assert gone.name in out
    assert cut.name in out
    status, out, _ = run("verify", folder, "--json")
    assert (status, json.loads(out)["ok"], len(json.loads(out)["problems"])) == (1, False, 2)


def test_no_weights_are_downloaded_from_the_hub(run, hub, tmp_path):
    model = tiny_llama(vocab_size=20_000)
    model.save_pretrained(tmp_path / "large")
    hub.publish("org/model", tmp_path / "large", branch="step-9")

    for arguments in (["params"], ["flops", "--seq-len", 8]):
        _, out, err = run(*arguments, "org/model", "--revision", "step-9", "--json")
        assert not err
        assert json.loads(out)["parameters"] == model.num_parameters()
    assert run("verify", "org/model", "--revision", "step-9")[0] == 0
    assert sum(request.sent for request in hub.requests()) < 4 * model.num_parameters() / 10
    assert not list((tmp_path / "home").rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "required"),
        (["parms", "."], "invalid choice"),
        (["params", "./absent"], "no folder or file"),
        (["params", "org/absent"], "org/absent"),
        (["params", "./\x1b[31mred\nline"], r"\x1b[31mred"),
        (["params", ".", "--depth", "-1"], "whole number"),
        (["flops", "gpt2.json"], "--seq-len"),
        (["flops", ".", "--seq-len", "8"], "config.json"),
        (["flops", "gpt2.json", "--seq-len", "0"], "--seq-len is 0"),
        (["flops", "broken.json", "--seq-len", "8"], "not valid JSON"),
        (["flops", "unheard.json", "--seq-len", "8"], "unheard"),
        (["verify", "./absent", "--json"], "no folder or file"),
    ],
)
@pytest.mark.usefixtures("hub")
def test_an_error_is_one_line_on_stderr(run, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gpt2.json").write_text('{"model_type": "gpt2"}')
    (tmp_path / "unheard.json").write_text('{"model_type": "unheard"}')
    (tmp_path / "broken.json").write_text("{")
    status, out, err = run(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert words in err


def test_retries_add_no_line_to_an_error(hub):
    hub.close()
    done = command("-m", "toolkit", "params", "org/model", capture_output=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "Gave up after 5 attempts" in done.stderr


def test_a_wait_that_the_hub_asks_for_is_announced(run, hub, folder):
    hub.publish("org/model", folder)
    hub.fault("org/model", "status", code=429, headers={"RateLimit": '"resolvers";r=0;t=1'}, times=1)
    status, _, err = run("flops", "org/model", "--seq-len", 8)
    assert (status, err) == (
        0,
        "training-toolkit: note: Cannot get config.json of org/model: the server is rate-limiting you (HTTP 429). "
        "Waiting 1 s, as it asks\n",
    )


@pytest.mark.parametrize("arguments", [["params"], ["flops", "--seq-len", "8"]])
def test_local_answers_import_nothing_heavy(folder, arguments):
    done = command("-X", "importtime", "-m", "toolkit", *arguments, folder, capture_output=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "toolkit.hub" in imported
    assert not imported & {"torch", "transformers", "huggingface_hub", "matplotlib", "numpy"}


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"training-toolkit {importlib.metadata.version('training-toolkit')}\n"


def test_a_narrow_encoding_and_a_closed_pipe_are_no_errors(folder):
    narrow = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert "total" in command("-m", "toolkit", "params", folder, env=narrow, capture_output=True, check=True).stdout

    reading, writing = os.pipe()
    os.close(reading)
    done = command("-m", "toolkit", "params", folder, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, "")


def test_verify_tells_damage_from_what_it_cannot_check(run, tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "best.ckpt")
    torch.save({"w": torch.tensor([float("nan")])}, tmp_path / "last.ckpt")
    status, out, _ = run("verify", tmp_path)
    assert (status, out.splitlines()[0]) == (2, f"{tmp_path}: cannot be checked")
    assert out.endswith("choose one of best.ckpt, last.ckpt with --filename\n")
    assert run("params", tmp_path)[2].endswith("with --filename\n")
    assert run("verify", tmp_path, "--filename", "last.ckpt")[0] == 0
    assert run("verify", tmp_path, "--filename", "last.ckpt", "--values")[0] == 1


def test_params_gives_the_model_apart_from_its_optimizer(run, tmp_path):
    optimizer = torch.optim.AdamW((model := tiny_llama()).parameters())
    loss_of(model).backward()
    optimizer.step()
    torch.save({"state_dict": model.state_dict(), "optimizer_states": [optimizer.state_dict()]}, tmp_path / "last.ckpt")
    moments_and_steps = 2 * LLAMA_PARAMETERS + 21
    assert run("params", tmp_path)[1].endswith(f"Not counted: {moments_and_steps:,} values of optimizer_states\n")
    assert json.loads(run("params", tmp_path, "--json")[1])["parameters"] == LLAMA_PARAMETERS


@pytest.mark.parametrize("key", ["rng", "rng_state", "torch_rng", "cpu_rng_state"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_params_leaves_out_the_random_state(run, tmp_path, key, is_nested):
    state = torch.get_rng_state()
    saved = {"model": torch.nn.Linear(8, 8).state_dict(), key: {"cpu": state} if is_nested else state}
    torch.save(saved, tmp_path / "last.pt")
    found = json.loads(run("params", tmp_path, "--json")[1])
    assert (found["parameters"], found["training_state"]) == (72, {key: state.numel()})


def test_diff_renames_tolerates_and_looks_inside(run, tmp_path):
    weights = {"model": {"old.w": torch.zeros(2)}, "ema": {"old.w": torch.ones(2)}}
    torch.save(weights, first := tmp_path / "a.pt")
    torch.save({"new.w": torch.full((2,), 0.25)}, second := tmp_path / "b.pt")
    command = ["diff", first, second, "--rename", "old=new"]
    assert run(*command, "--key", "model")[0] == 1
    assert run(*command, "--key", "model", "--tolerance", 0.3)[0] == 0
    assert run(*command, "--key", "ema", "--tolerance", 0.3)[0] == 1
    for arguments, words in ([], "choose one of"), (["--key", "net"], "neither side"), (["--rename", "x"], "OLD=NEW"):
        status, _, err = run(*command, *arguments)
        assert (status, words in err, err.count("\n")) == (2, True, 1)


def test_diff_exits_as_diff_does(run, hub, folder, tmp_path):
    (model := tiny_llama()).save_pretrained(tmp_path / "same")
    model.lm_head.weight.data += 1
    model.save_pretrained(tmp_path / "other")
    assert run("diff", folder, tmp_path / "same") == (0, "the same: 21 unchanged\n", "")
    status, out, _ = run("diff", folder, tmp_path / "other", "--json")
    assert (status, json.loads(out)["changed"]) == (1, ["lm_head.weight"])
    assert run("diff", folder, tmp_path / "absent")[0] == 2

    hub.publish("org/model", folder, branch="v1")
    hub.publish("org/model", tmp_path / "other")
    assert run("diff", "org/model", "org/model", "--revision", "v1")[0] == 0
    assert run("diff", "org/model", "org/model", "--revision", "v1", "--revision", "main")[0] == 1
