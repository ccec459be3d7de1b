"""One device's share, beside the ZeRO paper and two real ranks."""

import multiprocessing

import pytest
import torch
from torch import nn

from tests.memory import ranks
from tests.memory.real import SMALL_LLAMA
from tests.support.backends import UNAVAILABLE, is_available
from tests.support.ranks import run_ranks
from toolkit.memory import estimate_memory

WIDE = {"model_or_config": SMALL_LLAMA | {"vocab_size": 8000, "num_hidden_layers": 3}, "seq_len": 256}
DEEP = {"model_or_config": SMALL_LLAMA | {"vocab_size": 500, "num_hidden_layers": 6}, "seq_len": 16}
CASES = {
    "ddp": WIDE | {"sharding": "ddp"},
    "fsdp": WIDE | {"sharding": "fsdp"},
    "fsdp, mixed": DEEP | {"sharding": "fsdp", "precision": "bf16-mixed"},
    "zero1": DEEP | {"sharding": "zero1"},
    "zero2": WIDE | {"sharding": "zero2"},
    "zero2, mixed": DEEP | {"sharding": "zero2", "precision": "bf16-mixed"},
    "zero3": WIDE | {"sharding": "zero3"},
    "zero3, deep": DEEP | {"sharding": "zero3"},
}
RUNNABLE = {
    name: {"precision": "32-true"} | case
    for name, case in CASES.items()
    if is_available(case["sharding"].replace("fsdp", "fsdp2"))
}


@pytest.fixture(scope="module")
def peaks():
    # The profiler misses what gloo's own threads free, so of the two ranks the lower figure is the truer.
    by_rank = run_ranks(ranks.measure_all, list(RUNNABLE.values()))
    return dict(zip(RUNNABLE, map(min, *by_rank), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_two_real_ranks(name, peaks):
    if name not in RUNNABLE:
        pytest.skip(UNAVAILABLE)
    assert estimate_memory(**RUNNABLE[name], devices=2, device="cpu").peak == pytest.approx(peaks[name], rel=0.15)


@pytest.mark.parametrize(("sharding", "gigabytes"), [("ddp", 120), ("zero1", 31.4), ("zero2", 16.6), ("zero3", 1.9)])
def test_figure_1_of_the_zero_paper(sharding, gigabytes):
    """arXiv 1910.02054: 7.5 billion parameters in mixed precision, on 64 devices."""
    model = nn.Sequential(*(nn.Linear(10_000, 10_000, bias=False, device="meta") for _ in range(75)))
    estimate = estimate_memory(model, inputs=torch.ones(1, 10_000), sharding=sharding, devices=64)
    assert round((estimate.weights + estimate.gradients + estimate.optimizer) / 1e9, 1) == gigabytes


@pytest.mark.skipif(not is_available("fsdp2"), reason=UNAVAILABLE)
def test_fsdp_as_accelerate_sets_it_up():
    deep = SMALL_LLAMA | {"hidden_size": 256, "num_hidden_layers": 8, "vocab_size": 8000}
    cases = [
        {"model_or_config": deep, "seq_len": 16, "accumulation": 3},
        {"model_or_config": deep, "seq_len": 16, "dtype": "bfloat16"},
        {"model_or_config": deep | {"tie_word_embeddings": True}, "seq_len": 128, "accumulation": 2},
        {"model_or_config": deep, "seq_len": 16, "dtype": "bfloat16", "lora": 8},
    ]
    launch = {"distributed_type": "FSDP", "num_processes": 8, "fsdp_config": {"fsdp_version": 2}}
    estimates = [estimate_memory(**case, args=launch).peak for case in cases]  # no copy by gloo, as on a GPU
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert estimates == pytest.approx(pool.apply(ranks.measure_under_accelerate, [cases]), rel=0.1)


def test_4_bit_weights_are_sharded_only_if_they_are_stored_as_floats():
    qlora = {"lora": 1, "quantize": "nf4", "precision": "bf16-true", "sharding": "fsdp", "devices": 8}
    assumed = estimate_memory({"model_type": "llama"}, 8, **qlora)
    as_bytes = estimate_memory({"model_type": "llama"}, 8, args={"load_in_4bit": True, "dtype": "bfloat16"}, **qlora)
    packed, tables = 6_476_005_376, 2 * 2 * 32000 * 4096
    assert assumed.weights == pytest.approx((packed / 2 + tables) / 8 + packed / 16, rel=0.01)
    assert as_bytes.weights == pytest.approx(packed / 2 + packed / 16 + tables / 8, rel=0.01)
    assert "bnb_4bit_quant_storage" in str(assumed)
