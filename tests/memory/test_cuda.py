"""Estimates for a GPU, made without one, beside what GPUs measured."""

import pytest
import torch
from torch import nn

from tests.flops.reference import TRANSFORMERS_5
from tests.memory import real
from tests.memory.real import SMALL_LLAMA
from tests.support.versions import needs_torch
from toolkit._devices.kernels import AttentionCall, has_fused_attention
from toolkit._tracing.kernels import cuda
from toolkit.memory import estimate_memory

H200 = real.recorded("h200")
L40S = real.recorded("l40s")
CUBLAS_WORKSPACES = 64 * 2**20  # torch takes them from its allocator; the estimate has them in its allowance
recent = pytest.mark.skipif(not TRANSFORMERS_5, reason="these were measured with the models of transformers 5")


@recent
@pytest.mark.parametrize("name", list(H200)[::2])  # the benchmark goes through them all
def test_measured_on_an_h200(name):
    arguments, measured = H200[name]
    estimate = estimate_memory(**real.for_estimate(arguments), device="H200")
    tolerance = 0.10 if arguments.get("quantize") == "int8" else 0.05
    assert estimate.peak + CUBLAS_WORKSPACES == pytest.approx(measured["allocated"], rel=tolerance)
    enough = measured["allocated"] * (1 + measured["least_slack_percent"] / 100) + measured["context"]
    assert estimate.required >= enough


@recent
@pytest.mark.parametrize("name", L40S)
def test_published_runs_on_an_l40s(name):
    arguments, measured = L40S[name]
    estimate = estimate_memory(**real.for_estimate(arguments), device="L40S")
    assert estimate.peak == pytest.approx(measured["reserved"], rel=0.10)
    assert estimate.required > measured["reserved"]
    assert estimate.fits


def test_what_runs_in_float32_is_on_the_list_of_cudas_autocast():
    names = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    operators = {name.removeprefix("aten::").partition(".")[0] for name in names}
    # On torch 2.6, rms_norm is made of pow and rsqrt, which are on the list themselves.
    composite = {"rms_norm"} if torch.__version__ < "2.7" else set()
    assert (cuda.RUN_IN_FLOAT32 | cuda.RETURN_FLOAT32) - operators == composite


def test_flash_attention_keeps_no_mask_for_a_window():
    windowed = SMALL_LLAMA | {"model_type": "mistral", "architectures": None, "sliding_window": 64}
    setup = {"seq_len": 4096, "precision": "bf16-true"}
    flash = estimate_memory(windowed, attn_implementation="flash_attention_2", **setup)
    assert flash.peak == pytest.approx(estimate_memory(SMALL_LLAMA, **setup).peak, rel=0.01)
    assert estimate_memory(windowed, **setup).peak > flash.peak + 5 * 4096**2 * 2  # a mask in each layer


@needs_torch("2.13", "looking inside nn.MultiheadAttention")
def test_torchs_own_transformer_keeps_no_scores():
    layer = nn.TransformerEncoderLayer(64, 4, 64, dropout=0.1, batch_first=True)
    scores = 4 * 2048**2 * 4
    setup = {"inputs": torch.ones(1, 2048, 64), "precision": "32-true"}
    assert estimate_memory(layer, **setup).peak < scores / 4
    assert estimate_memory(layer, **setup, device="cpu").peak > 2 * scores


def test_an_optimizer_left_to_choose_uses_foreach():
    own, named = (estimate_memory(SMALL_LLAMA, 8, optimizer=kind) for kind in (torch.optim.AdamW, "adamw_foreach"))
    assert (own.peak, own.phase) == (named.peak, "optimizer")


@pytest.mark.parametrize(
    ("card", "dtype", "is_grouped", "version", "is_fused"),
    [
        ("Tesla T4", "bfloat16", False, (2, 14), False),
        ("V100 32GB", "bfloat16", False, (2, 14), False),
        ("Tesla T4", "float16", False, (2, 6), True),
        ("Tesla T4", "float16", True, (2, 13), False),
        ("A100 40GB", "bfloat16", True, (2, 6), True),
        ("A100 40GB", "float32", True, (2, 13), False),
        ("A100 40GB", "float32", True, (2, 14), True),
        ("MI300X", "float32", True, (2, 14), False),
    ],
)
def test_fused_attention_depends_on_the_card_and_on_torch(card, dtype, is_grouped, version, is_fused):
    call = AttentionCall(dtype, getattr(torch, dtype).itemsize, 64, 64, False, is_grouped)
    assert has_fused_attention(call, card, version) == is_fused


def test_a_t4_keeps_the_scores_in_bfloat16_and_has_no_flash_attention():
    llama = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 256, "num_attention_heads": 4}
    t4, l4 = (estimate_memory(llama, 2048, device=card, loss="chunked").activations for card in ("T4", "L4"))
    assert t4 - l4 > 4 * 2048**2 * 4
    with pytest.raises(ValueError, match="flash_attention_2 does not run on T4"):
        estimate_memory(llama, 8, device="T4", attn_implementation="flash_attention_2")
