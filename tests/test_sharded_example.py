"""The sharded example under `torchrun`, on two ranks that meet on loopback."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.support import backends

EXAMPLE = Path(__file__).parents[1] / "examples/sharded.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
ON_A_FREE_PORT = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


@pytest.fixture(scope="module")
def unsharded():
    """The example's model in one process, with the gradients of both ranks' first batches."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=512, hidden_size=128, intermediate_size=384, num_hidden_layers=2, num_attention_heads=4
    )
    model = LlamaForCausalLM(config)
    starts = [torch.randint(512, (4, 1), generator=torch.Generator().manual_seed(rank)) for rank in range(2)]
    ids = (torch.cat(starts) + torch.arange(64)) % 512
    model(input_ids=ids, labels=ids).loss.backward()
    return model


@pytest.mark.parametrize(("backend", "flags"), [("fsdp2", []), ("zero3", ["--deepspeed"])])
def test_it_gives_the_unsharded_models_figures(tmp_path, unsharded, backend, flags):
    if not backends.is_available(backend):
        pytest.skip(backends.UNAVAILABLE)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [*TORCHRUN, *ON_A_FREE_PORT, EXAMPLE, *flags]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, encoding="utf-8", timeout=400)
    assert done.returncode == 0, done.stderr

    assert re.findall(r"^total +([\d,]+)", done.stdout, re.MULTILINE) == [f"{unsharded.num_parameters():,}"]
    assert "2.1 MiB (1.1 MiB on this rank)" in done.stdout
    (norm,) = re.findall(r"total norm (\S+)", done.stdout)
    true_norm = torch.nn.utils.clip_grad_norm_(unsharded.parameters(), 1e9).item()
    assert float(norm) == pytest.approx(true_norm, rel=1e-3)
    first, *_, last = map(float, re.findall(r"^step .* loss (\S+) .* MFU ", done.stdout, re.MULTILINE))
    assert last < first / 1.5
    assert len(re.findall(rf"outputs.{backend}\S*: ok$", done.stdout, re.MULTILINE)) == 2
    assert done.stdout.count("good for loading and resuming" if backend == "fsdp2" else "good for resuming") == 2
    assert "TrainingWarning" not in done.stderr
