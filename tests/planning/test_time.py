"""`estimate_time`, beside published runs and beside what must hold of any forecast."""

import json
import statistics

import pytest
import torch
from torch import nn

from tests.planning.published import RUNS, arguments_of
from tests.trainer.runs import make_trainer, sequences, tiny_llama
from toolkit.errors import UnknownDeviceError, UnsupportedModelError
from toolkit.flops import estimate_flops, peak_flops
from toolkit.planning import estimate_time

SMALL = {"model_type": "llama", "num_hidden_layers": 6, "hidden_size": 2048, "intermediate_size": 5632}


def rate(seq_len=2048, **setup):
    return estimate_time(SMALL, seq_len, **{"device": "A100 80GB", "batch_size": 4} | setup).tokens_per_second


def test_a_sample_of_the_published_runs():
    by_source = [[run for run in RUNS if run["source"] == name] for name in ("qwen", "answerai", "foundry", "tune")]
    sample = [run for runs in by_source for run in runs[:: len(runs) // 4]]
    forecasts = [(estimate_time(**arguments_of(run)), run["tokens_per_second"]) for run in sample]
    assert statistics.median(abs(forecast.tokens_per_second / measured - 1) for forecast, measured in forecasts) < 0.07
    assert sum(forecast.low <= measured <= forecast.high for forecast, measured in forecasts) >= 0.75 * len(sample)
    assert all(forecast.high / forecast.low <= 1.6 for forecast, _ in forecasts)


def test_the_figures_agree_with_one_another():
    forecast = estimate_time(SMALL, 1024, batch_size=4, accumulation=3, device="H100", devices=16, sharding="fsdp")
    assert sum(forecast.by_part.values()) == pytest.approx(forecast.step_seconds)
    assert forecast.tokens_per_second * forecast.step_seconds == pytest.approx(3 * 4 * 1024)
    assert forecast.hours(16 * 3600 * forecast.tokens_per_second) == pytest.approx(1)
    per_token = estimate_flops(SMALL, 1024).per_token
    assert forecast.mfu == pytest.approx(forecast.tokens_per_second * per_token / peak_flops("H100"))
    assert json.loads(json.dumps(forecast.to_dict()))["bound_by"] == "matmuls"
    assert "tokens/s on each device" in str(forecast)


def test_each_choice_costs_or_saves_what_it_should():
    plain, frozen, sharded = rate(), {"precision": "bf16-true", "lora": 8}, {"devices": 8, "sharding": "fsdp"}
    assert 0.7 * plain < rate(recompute="full") < 0.9 * plain
    assert rate(precision="32-true") < plain / 5 < plain < rate(compile=True)
    assert rate(attn_implementation="eager") < plain < rate(**frozen)
    assert rate(**frozen, quantize="nf4") < rate(**frozen)
    assert rate(**sharded, interconnect=1e9) < rate(**sharded, interconnect="pcie") < rate(**sharded)
    assert rate(**sharded, devices_per_node=4) < rate(**sharded) > rate(**sharded, offload="weights")


@pytest.mark.parametrize(
    ("setup", "bound"),
    [
        ({"seq_len": 8, "lora": 8}, "kernel launches"),
        ({"seq_len": 2**17}, "attention"),
        ({"seq_len": 512, "devices": 2, "sharding": "ddp", "interconnect": 1e8}, "communication"),
    ],
)
def test_what_bounds_the_step_is_named(setup, bound):
    assert f"bound by {bound}" in str(estimate_time(SMALL, device="H100", **setup))


def test_a_step_of_matmuls_alone_runs_near_the_cards_best_rate():
    model = nn.Sequential(*(nn.Linear(8192, 8192, bias=False, device="meta") for _ in range(4)))
    batch = torch.empty(2**16, 8192, device="meta")
    forecast = estimate_time(model, inputs=batch, step=lambda model, x: model(x).sum(), device="H100")
    assert 0.5 < forecast.mfu < 794.5 / 989
    assert forecast.tokens_per_second * forecast.step_seconds == pytest.approx(2**16)


def test_what_no_published_run_supports_gets_a_wider_range():
    usual, moe = estimate_time(SMALL, 512, device="H100"), estimate_time({"model_type": "mixtral"}, 512, device="L40S")
    assert usual.high / usual.low < moe.high / moe.low <= 1.6
    assert (usual.notes, moe.notes[-1].endswith("do not cover: this card, experts.")) == ((), True)


def test_a_run_that_does_not_fit_gets_a_note():
    small, large = (estimate_time(SMALL, 2048, batch_size=size, device="RTX 4090") for size in (1, 64))
    assert small.notes == ()
    assert large.notes[0].startswith("This run does not fit: it needs ")


def test_a_trainer_is_priced_as_its_keywords(tmp_path):
    trainer = make_trainer(tmp_path, tiny_llama(), sequences([64] * 4), per_device_train_batch_size=4, bf16=True)
    by_keywords = estimate_time(trainer.model, 64, batch_size=4, device="H100")
    forecast = estimate_time(trainer, device="H100")
    assert forecast.by_part["matmuls"] == pytest.approx(by_keywords.by_part["matmuls"], rel=0.01)
    # The trainer passes a mask and scales the loss, and in so small a model each launch counts.
    assert forecast.step_seconds == pytest.approx(by_keywords.step_seconds, rel=0.2)


@pytest.mark.parametrize("card", ["H200", "H800", "V100 32GB"])
def test_a_card_in_a_slot_is_slower_than_its_socketed_kin(card):
    setup = {"batch_size": 8, "devices": 4, "sharding": "fsdp", "precision": "16-mixed"}
    slot = f"{card} {'PCIe' if card.startswith('V100') else 'NVL'}"
    socketed, slotted = (estimate_time({"model_type": "gpt2"}, 1024, device=name, **setup) for name in (card, slot))
    assert slotted.by_part["matmuls"] > 1.1 * socketed.by_part["matmuls"]
    assert slotted.by_part["communication"] > socketed.by_part["communication"]


def test_generation_takes_a_pass_for_each_token():
    def seconds(count):
        def step(model, prompts):
            answers = model.generate(prompts, max_new_tokens=count)
            return model(answers, labels=answers).loss

        return estimate_time(SMALL, inputs=torch.ones(2, 8).long(), step=step, device="H100").by_part["generation"]

    assert seconds(200) == pytest.approx(2 * seconds(100), rel=0.05)


@pytest.mark.parametrize(
    ("setup", "error", "message"),
    [
        ({"tensor_parallel": 2}, ValueError, "tensor, pipeline, expert and context parallelism are not modelled"),
        ({"args": {"parallelism_config": {"tp_size": 2}}}, UnsupportedModelError, "tp_size=2"),
        ({"device": "cpu"}, UnknownDeviceError, "pass device= with the name of a GPU"),
        ({"device": "RTX 4090", "interconnect": "nvlink"}, ValueError, "has no NVLink"),
        ({"interconnect": "fast"}, ValueError, "expected None, 'nvlink', 'pcie' or bytes per second"),
    ],
)
def test_refusals(setup, error, message):
    with pytest.raises(error, match=message):
        rate(8, **setup)


def test_a_run_that_could_not_start_gets_no_forecast():
    with pytest.raises(UnsupportedModelError):
        estimate_time({"model_type": "qwen2", "num_key_value_heads": 5}, 64, device="H100")
    with pytest.raises(ValueError, match="compile is 'no'"):
        estimate_time(SMALL, 64, device="H100", compile="no")
