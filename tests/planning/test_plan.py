"""`plan_training`, beside the estimates of the keywords that it gives."""

import json

import pytest
from torch import nn

from toolkit._cli import main
from toolkit.memory import estimate_memory
from toolkit.planning import estimate_time, plan_training

MODEL = {"model_type": "llama", "num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192}


@pytest.fixture(scope="module")
def plan():
    return plan_training(MODEL, 4096, device="RTX 4090", devices=4, tokens=1e9, price=0.5)


def test_each_method_has_its_fastest_and_the_keywords_give_the_same_figures(plan):
    assert list(plan.fastest) == ["full", "LoRA", "QLoRA"]
    for method, best in plan.fastest.items():
        rates = [option.time.tokens_per_second for option in plan.options if option.method == method]
        assert best.time.tokens_per_second == max(rates)
        assert best.cost == pytest.approx(1e9 / best.time.tokens_per_second / 3600 * 0.5)
    for option in plan.options[::4]:
        assert estimate_memory(MODEL, 4096, **option.setup) == option.memory
        assert estimate_time(MODEL, 4096, **option.setup) == option.time
        assert option.memory.fits
        assert (
            option.batch_size == 8
            or not estimate_memory(MODEL, 4096, **option.setup | {"batch_size": 2 * option.batch_size}).fits
        )


def test_the_printout_ends_in_keywords_to_paste(plan):
    keywords = eval(f"dict({str(plan).splitlines()[-1].partition(': ')[2]})")
    assert estimate_time(MODEL, 4096, **keywords) == plan.fastest["QLoRA"].time
    assert len(json.loads(json.dumps(plan.to_dict()))["options"]) == len(plan.options)


def test_what_is_fixed_stays():
    fixed = {"lora": 4, "quantize": None, "recompute": "full", "sharding": "zero1", "batch_size": 3}
    options = plan_training(MODEL, 128, device="H100", devices=2, **fixed).options
    assert options
    for option in options:
        assert {name: option.memory.setup[name] for name in fixed} == fixed


def test_if_nothing_fits_the_devices_that_would_do_are_given():
    plan = plan_training({"model_type": "llama"}, 1024, device="T4", lora=None, offload=None)
    needed = plan.devices_needed["full"]
    assert plan.options == ()
    assert f"full does not fit: {needed} of these devices would do" in str(plan)
    leanest = {"precision": "16-mixed", "sharding": "fsdp", "recompute": "full", "loss": "chunked", "device": "T4"}
    fits = [estimate_memory({"model_type": "llama"}, 1024, devices=n, **leanest).fits for n in (needed // 2, needed)]
    assert fits == [False, True]


def test_offloading_is_the_last_resort():
    plan = plan_training({"model_type": "llama"}, 1024, device="RTX 4090", lora=None, batch_size=1)
    assert all(option.memory.host for option in plan.options)
    assert "on the host" in str(plan)
    assert "full does not fit without offloading" in str(plan)


def test_a_model_without_switches_is_planned_as_it_is():
    model = nn.Sequential(nn.Embedding(100, 8), nn.Linear(8, 100))
    (option,) = plan_training(model, 16, device="L4", lora=None, batch_size=1).options
    assert (option.setup.get("recompute"), option.setup["loss"]) == (None, "full")


def test_the_command(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(MODEL))
    flags = ["--seq-len", "4k", "--device", "H100", "--tokens", "2B", "--price", "2.5", "--quantize", "nf4", "--json"]
    assert main(["plan", str(tmp_path), *flags, "--batch-size", "2"]) == 0
    option = json.loads(capsys.readouterr().out)["options"][0]
    assert (option["method"], option["time"]["setup"]["seq_len"]) == ("QLoRA", 4096)
    assert option["hours"] == pytest.approx(2e9 / option["time"]["tokens_per_second"] / 3600)
    assert main(["plan", str(tmp_path), "--seq-len", "4.0001k", "--device", "H100"]) == 2
