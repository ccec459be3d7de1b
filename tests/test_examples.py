"""The examples run from any folder, and show what they claim to."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from PIL import Image

from tests.support.standin_hub import StandinHub

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, *arguments, folder, **environment):
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, encoding="utf-8")


@pytest.mark.download("distilbert/distilgpt2", "facebook/detr-resnet-50")
def test_tour(tmp_path):
    done = run("tour.py", "--steps", "5", folder=tmp_path)
    assert done.returncode == 0, done.stderr
    first, last = map(float, re.findall(r"step +\d+ +loss +([\d.]+)", done.stdout))
    assert last < first / 2
    assert "FLOP/s" in done.stdout
    assert "error: stop-token" in done.stdout
    assert "without the mistake: CheckReport(ok=True" in done.stdout
    if not find_spec("timm"):
        assert "skipped: this detector's backbone needs timm" in done.stdout
        return
    assert "found: person" in done.stdout
    pictures = [Path(path) for path in re.findall(r"^saved (.*)$", done.stdout, re.MULTILINE)]
    assert [path.name for path in pictures] == ["boxes.png", "grid.png"]
    for path in pictures:
        with Image.open(path) as picture:
            assert (picture.format, picture.mode) == ("PNG", "RGB")


@pytest.mark.parametrize("offline", ["1", "0"], ids=["offline mode", "connection refused"])
def test_tour_without_a_network_says_so_in_one_line(tmp_path, offline):
    with StandinHub() as hub, hub.as_endpoint(tmp_path):
        hub.close()
        done = run("tour.py", folder=tmp_path, HF_HUB_OFFLINE=offline)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("The tour needs the network")
    assert done.stderr.count("\n") == 1


@pytest.mark.download("distilbert/distilgpt2")
def test_lora_new_tokens(tmp_path):
    done = run("lora_new_tokens.py", "distilbert/distilgpt2", folder=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("A cat is a<animal>\nA bus is a<vehicle>\nA dog is a<animal>\nA car is a<vehicle>\n")
    assert (tmp_path / "outputs/adapter/adapter_model.safetensors").stat().st_size < 2e6


def test_plain_loop(tmp_path):
    done = run("plain_loop.py", folder=tmp_path)
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"^step .* tokens/s, .* real, .* trained, .*FLOP/s", done.stdout, re.MULTILINE)) == 3
    last = tmp_path / "outputs/plain_loop/step-00000015"
    whole_run = last.rename(tmp_path / "whole run")
    assert "starting after step 10" in run("plain_loop.py", folder=tmp_path).stdout
    assert (last / "model.safetensors").read_bytes() == (whole_run / "model.safetensors").read_bytes()


@pytest.mark.skipif(not find_spec("trl"), reason="trl is not installed")
def test_trl_throughput(tmp_path):
    done = run("trl_throughput.py", folder=tmp_path)
    assert done.returncode == 0, done.stderr
    rates = re.findall(r"([\d,]+) tokens/s, of which ([\d,]+) trained; MFU", done.stdout)
    padded, packed = (int(trained.replace(",", "")) / int(every.replace(",", "")) for every, trained in rates)
    assert padded < 0.5
    assert packed > 0.9


@pytest.mark.skipif(not find_spec("trl"), reason="trl is not installed")
def test_plan_trl_run(tmp_path):
    done = run("plan_trl_run.py", folder=tmp_path)
    assert done.returncode == 0, done.stderr
    planned, measured = map(float, re.search(r"planned ([\d.]+) MiB, measured ([\d.]+) MiB", done.stdout).groups())
    assert planned == pytest.approx(measured, rel=0.02)


def test_train_with_callbacks(tmp_path):
    done = run("train_with_callbacks.py", folder=tmp_path)
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"^step .* tokens/s, .*FLOP/s", done.stdout, re.MULTILINE)) == 4
    assert "1 parameter was NaN or infinite before clipping: model.layers.1.mlp.up_proj.weight." in done.stdout


@pytest.mark.download("HuggingFaceTB/SmolLM2-135M-Instruct")
@pytest.mark.skipif(not find_spec("trl"), reason="trl is not installed")
def test_chat_fine_tune(tmp_path):
    done = run("chat_fine_tune.py", folder=tmp_path)
    assert done.returncode == 0, done.stderr
    before, after = re.findall(r"^(?:before|after): (.*)$", done.stdout, re.MULTILINE)
    assert (before.startswith("Aye"), after.startswith("Aye"), after.endswith("<|im_end|>")) == (False, True, True)
