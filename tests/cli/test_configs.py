"""Which config the command reads, what it says of it, and input past the limits."""

import json
import os
import struct
import subprocess
import sys

import pytest

from tests.hub.samples import REPO, ROOT, sharded, write

SMALL = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 10}
PER_LAYER = 4 * 16 * 16 + 3 * 16 * 24 + 2 * 16


def config(layers):
    return json.dumps(SMALL | {"num_hidden_layers": layers})


def layers_counted(run, *arguments):
    status, out, err = run(*arguments, "--json")
    assert (status, err) == (0, "")
    return (json.loads(out)["parameters"] - 2 * 10 * 16 - 16) / PER_LAYER


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("name", ["config.json.bak", "deep.yaml", "deep.index.v2.json", "DEEP.JSON", "deep"])
def test_the_named_file_is_the_one_read(run, tmp_path, name, encoding):
    (tmp_path / "config.json").write_text(config(1))
    (tmp_path / name).write_text(config(3), encoding)
    assert layers_counted(run, "flops", tmp_path / name, "--seq-len", 8) == 3
    assert layers_counted(run, "params", tmp_path / name) == 3


def test_a_named_file_that_is_no_json_is_refused(run, tmp_path):
    write(tmp_path, {"config.json": config(1).encode(), "deep.yaml": b"model_type: llama\n"})
    status, _, err = run("flops", tmp_path / "deep.yaml", "--seq-len", 8)
    assert (status, "deep.yaml is not valid JSON" in err) == (2, True)
    assert "has no --subfolder" in run("flops", tmp_path / "deep.yaml", "--seq-len", 8, "--subfolder", "a")[2]


def test_weights_and_indexes_stand_for_the_config_beside_them(run, tmp_path):
    files = sharded(count=1)
    files |= {f"{name}.bak": data for name, data in files.items() if name.startswith("model")}
    write(tmp_path, files | {"config.json": config(2).encode()})
    for name in files.keys() - {"config.json"}:
        assert layers_counted(run, "flops", tmp_path / name, "--seq-len", 8) == 2


def test_a_url_with_a_query_names_its_own_file(run, hub):
    hub.publish(REPO, {"config.json": config(1).encode(), "deep.json": config(3).encode()})
    assert layers_counted(run, "flops", f"{hub.prefix(REPO)}/deep.json?signature=1", "--seq-len", 8) == 3


@pytest.mark.parametrize("command", [["params"], ["flops", "--seq-len", 8], ["memory", "--seq-len", 8, "--lora", 2]])
def test_an_ignored_key_is_said_once(run, tmp_path, command):
    (tmp_path / "config.json").write_text(json.dumps(SMALL | {"num_hidden_layers": 1, "n_kv_heads": 1}))
    status, _, err = run(*command, tmp_path)
    assert (status, err.count("\n")) == (0, 1)
    assert "warning: llama ignores these keys of the config: n_kv_heads." in err
    assert "num_key_value_heads=2" in err


def capped(*arguments):
    """The command in a process that has 1 GiB and 10 s, which is too little even to import torch."""
    resource = pytest.importorskip("resource")

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    command = [sys.executable, "-m", "toolkit", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, preexec_fn=cap, check=False)


@pytest.mark.parametrize(
    ("values", "limit"),
    [
        ({"model_type": "swin", "depths": [2, 2, 180_000, 2]}, "10,000 layers"),
        ({"model_type": "encoder-decoder", "encoder": {"num_hidden_layers": 10**9}}, "10,000 layers"),
        ({"model_type": "vit", "num_labels": 10**9}, "1,000,000 labels"),
        ({"model_type": "switch_transformers", "num_experts": 10**9}, "200,000 experts"),
        ({"model_type": "nllb-moe", "num_experts": 9000, "encoder_layers": 9000}, "200,000 experts in all"),
        ({"model_type": "marian", "vocab_size": 10**12}, "2,147,483,647 tokens"),
        ({"model_type": "vit", "a": json.loads('{"a":' * 100 + "1" + "}" * 100)}, "more than 16 deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else value["model_type"],
)
def test_a_config_past_a_limit_is_refused_in_one_line(tmp_path, values, limit):
    (tmp_path / "config.json").write_text(json.dumps(values))
    result = capped("params", tmp_path)
    assert (result.returncode, result.stderr.count("\n"), limit in result.stderr) == (2, 1, True)


def test_a_huge_config_beside_weights_with_one_long_name(tmp_path):
    names = ["x" * 200_000, *(f"n{number}x" for number in range(10_000))]
    header = {name: {"dtype": "U8", "shape": [1], "data_offsets": [at, at + 1]} for at, name in enumerate(names)}
    header = json.dumps(header).encode()
    weights = struct.pack("<Q", len(header)) + header + bytes(len(names))
    write(tmp_path, {"model.safetensors": weights, "config.json": b"{"})
    os.truncate(tmp_path / "config.json", 5 * 2**30)
    result = capped("params", tmp_path)
    assert (result.returncode, "larger than 32 MiB" in result.stderr) == (0, True)
    assert max(map(len, result.stdout.splitlines())) < 500
