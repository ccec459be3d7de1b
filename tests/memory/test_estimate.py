"""The result, the search for a batch, and what is refused."""

import json
import pickle
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from tests.flops.reference import TRANSFORMERS_5
from tests.memory.real import SMALL_LLAMA, make_model
from toolkit._tracing.models import stand_in
from toolkit._tracing.step import Tracer
from toolkit.errors import UnsupportedModelError
from toolkit.flops import estimate_flops
from toolkit.memory import estimate_memory, largest_batch

GOLDEN = Path(__file__).parent / "golden"
LINEAR = {"inputs": torch.ones(10, 100), "precision": "32-true", "device": "cpu"}


def test_each_kind_of_a_linear_layer():
    estimate = estimate_memory(nn.Linear(100, 1000, bias=False), **LINEAR, optimizer="adamw_foreach")
    assert (estimate.weights, estimate.gradients, estimate.optimizer) == (400_000, 400_000, 800_000)
    assert estimate.activations == 4 * (10 * 100 + 2 * 10 * 1000)  # the input, the output and its gradient
    assert estimate.phase == "optimizer"
    assert estimate.at_peak["workspace"] == 400_000  # the square root of the second moment


@pytest.fixture
def layer_by_layer(monkeypatch):
    """An estimate for which every layer is built and run."""

    def estimate(*args, **kwargs):
        with monkeypatch.context() as patches:
            patches.setattr(stand_in, "share_identical_layers", lambda model: set())
            return estimate_memory(*args, **kwargs)

    return estimate


@pytest.mark.parametrize(
    "setup",
    [
        {},
        {"recompute": "full"},
        {"lora": 4, "quantize": "int8"},
        {"lora": 4, "quantize": "nf4", "sharding": "fsdp", "devices": 2},
        {"sharding": "fsdp", "devices": 4, "accumulation": 2},
        {"sharding": "zero3", "devices": 4},
    ],
    ids=str,
)
def test_skipping_repeated_layers_changes_nothing(setup, layer_by_layer):
    values = SMALL_LLAMA | {"model_type": "gemma2", "architectures": None, "num_hidden_layers": 9, "sliding_window": 8}
    assert estimate_memory(values, 64, **setup).to_dict() == layer_by_layer(values, 64, **setup).to_dict()


@pytest.mark.parametrize(
    "options",
    [
        {"layers_to_transform": [3, 4]},
        {"rank_pattern": {"4.self_attn.q_proj": 64}},
        {"target_modules": r".*[34].*_proj"},
    ],
    ids=str,
)
def test_adapters_on_some_layers_only(options, layer_by_layer):
    values = SMALL_LLAMA | {"num_hidden_layers": 8}
    lora = pytest.importorskip("peft").LoraConfig(**{"target_modules": ["q_proj"]} | options)
    assert estimate_memory(values, 64, lora=lora).to_dict() == layer_by_layer(values, 64, lora=lora).to_dict()


class Indexed(nn.Module):
    """Looks like any other layer, but in the fifth place it keeps much more."""

    def __init__(self, index):
        super().__init__()
        self.layer_idx = index
        self.linear = nn.Linear(8, 8)

    def forward(self, states):
        copies = 50 if self.layer_idx == 4 else 1
        return self.linear(states).repeat(copies, 1, 1).exp().sum(0)


def test_equal_layers_that_act_on_their_index(layer_by_layer):
    model, inputs = nn.Sequential(*map(Indexed, range(8))), torch.ones(100, 8)
    assert estimate_memory(model, inputs=inputs).to_dict() == layer_by_layer(model, inputs=inputs).to_dict()
    assert len(set(model)) == 8


def test_a_hook_on_one_of_many_equal_layers(layer_by_layer):
    model = make_model(SMALL_LLAMA | {"num_hidden_layers": 8})
    model.model.layers[4].mlp.register_forward_hook(lambda _, args, output: output.repeat(30, 1, 1).exp()[:1])
    assert estimate_memory(model, 64).to_dict() == layer_by_layer(model, 64).to_dict()


def test_a_buffer_that_the_layers_share_counts_once():
    model = make_model(SMALL_LLAMA | {"num_hidden_layers": 8})
    without, table = estimate_memory(model, 8).weights, torch.ones(500, 500)
    for layer in model.model.layers:
        layer.register_buffer("table", table)
    assert estimate_memory(model, 8).weights == without + table.nbytes


def test_deeper_models_get_no_more_adapters_built():
    lora_layer = pytest.importorskip("peft.tuners.lora").LoraLayer
    built = []
    for layers in (6, 60):
        with mock.patch.object(
            lora_layer, "update_layer", autospec=True, side_effect=lora_layer.update_layer
        ) as update:
            estimate_memory(SMALL_LLAMA | {"num_hidden_layers": layers}, 8, lora=4)
        built.append(update.call_count)
    assert built == [3 * 7] * 2  # the first layer, the last, and one for the rest


def test_a_chunked_loss_spares_the_logits():
    # With grouped queries, the CPU attention of torch 2.6 would keep its scores, which are larger still.
    values = SMALL_LLAMA | {"vocab_size": 100_000, "num_key_value_heads": SMALL_LLAMA["num_attention_heads"]}
    full, chunked = (
        estimate_memory(values, 4096, loss=loss, precision="32-true", device="cpu") for loss in ("full", "chunked")
    )
    logits = 4 * 4096 * 100_000
    assert full.peak - chunked.peak == pytest.approx(3 * logits, rel=0.02)  # the log-softmax and two gradients


@pytest.mark.parametrize("capacity", ["30MiB", "200MiB", "3GiB"])
def test_the_largest_batch_fits_and_the_next_does_not(capacity, monkeypatch):
    setup = {"device": "cpu", "capacity": capacity, "optimizer": "adamw_foreach", "precision": "32-true"}
    traces, trace = [], Tracer.trace
    monkeypatch.setattr(Tracer, "trace", lambda *args, **kwargs: traces.append(1) or trace(*args, **kwargs))
    size = largest_batch(SMALL_LLAMA, 16, **setup)
    assert len(traces) <= 8
    assert not estimate_memory(SMALL_LLAMA, 16, batch_size=size + 1, **setup).fits
    assert size == 0 or estimate_memory(SMALL_LLAMA, 16, batch_size=size, **setup).fits


@pytest.mark.parametrize(
    ("setup", "capacity"),
    [
        ({"capacity": "24GiB"}, 24 * 2**30),
        ({"capacity": " 7.5 Gb"}, 7_500_000_000),
        ({"capacity": 8e9, "device": "a card of the future"}, 8_000_000_000),
        ({"device": "NVIDIA A100-SXM4-40GB"}, int(39.25 * 2**30)),
        ({"device": torch.device("cpu")}, None),
    ],
)
def test_capacities(setup, capacity):
    estimate = estimate_memory(nn.Linear(2, 2), inputs=torch.ones(2), **setup)
    assert (estimate.capacity, estimate.fits) == (capacity, capacity and True)


@pytest.mark.parametrize("kind", ["baichuan", "qwen", "internlm2"])
def test_a_llama_stands_in_for_a_family_with_code_of_its_own(kind):
    config = {"model_type": kind, "vocab_size": 900, "hidden_size": 512, "intermediate_size": 1024}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 4}
    estimate = estimate_memory(config, 8)
    assert estimate.gradients == pytest.approx(4 * estimate_flops(config, 8).parameters, rel=0.002)
    assert "a Llama of the same sizes stands in" in estimate.notes[0]


def test_the_allowance_decides_on_a_gpu():
    peak = estimate_memory(nn.Linear(2, 2), inputs=torch.ones(2)).peak
    assert estimate_memory(nn.Linear(2, 2), inputs=torch.ones(2), capacity=peak + 2**29).fits is False


@pytest.mark.skipif(not TRANSFORMERS_5, reason="the figures are those of the models of transformers 5")
def test_the_printout_the_data_and_the_plot():
    estimate = estimate_memory({"model_type": "llama"}, 2048, device="RTX 4090", precision="bf16-true", lora=16)
    assert f"{estimate}\n" == (GOLDEN / "lora.txt").read_text(encoding="utf-8")
    assert json.loads(json.dumps(estimate.to_dict()))["fits"] is False
    assert pickle.loads(pickle.dumps(estimate)) == estimate
    (axes,) = estimate.plot().axes
    top = max(layer.get_paths()[0].vertices[:, 1].max() for layer in axes.collections)
    assert top == pytest.approx(estimate.peak / 2**30)
    assert estimate.capacity / 2**30 in [line.get_ydata()[0] for line in axes.lines]


def test_parameters_that_the_batch_does_not_reach_are_noted():
    model = nn.Linear(10, 10, bias=False)
    model.tower = nn.Linear(100, 100, bias=False)
    estimate = estimate_memory(model, inputs=torch.ones(10))
    assert (estimate.weights, estimate.gradients) == (40_400, 400)
    assert "10,000 trainable parameters get no gradient" in str(estimate)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"precision": "fp16"}, "expected one of 'bf16-mixed', '16-mixed', 'bf16-true', '32-true'"),
        ({"optimizer": "lion"}, "'sgd', or a function"),
        ({"recompute": True}, "None, 'full'"),
        ({"checkpointing": True}, "the options are precision, optimizer"),
        ({"lora": "all"}, "a rank or a peft config"),
        ({"lora": 0}, "at least 1"),
        ({"quantize": "nf4"}, "nothing to train; add lora"),
        ({"devices": 8}, "'ddp', 'fsdp'"),
        ({"quantize": "int8", "lora": 4, "sharding": "fsdp"}, "cannot shard int8"),
        ({"attn_implementation": "flash_attention_2", "device": "cpu"}, "not run on a CPU"),
        ({"attn_implementation": "flash_attention_2", "precision": "32-true"}, "not run in float32"),
        ({"device": "A100"}, "add 40GB or 80GB"),
        ({"device": "TPU v5e"}, "not modelled"),
        ({"capacity": "lots"}, "such as '24GiB'"),
        ({"seq_len": None}, "got neither"),
        ({"seq_len": None, "inputs": (), "batch_size": 2}, "only one of them"),
        ({"model_or_config": nn.Embedding(2, 2), "loss": "chunked"}, "has none"),
        ({"model_or_config": nn.Embedding(2, 2), "recompute": "full"}, "no switch"),
        ({"model_or_config": nn.Embedding(2, 2).requires_grad_(False)}, "every parameter is frozen"),
    ],
)
def test_bad_options(arguments, message):
    with pytest.raises(ValueError, match=message):
        estimate_memory(**{"model_or_config": SMALL_LLAMA, "seq_len": 8} | arguments)


def test_the_largest_batch_needs_a_capacity():
    with pytest.raises(ValueError, match="capacity='24GiB'"):
        largest_batch(SMALL_LLAMA, 8, device="cpu")


class Gated(nn.Linear):
    def forward(self, x):
        return super().forward(x)[super().forward(x) > 0]


@pytest.mark.parametrize("model", [Gated(4, 4), nn.LSTM(4, 4)], ids=["reads its activations", "opaque kernel"])
def test_what_cannot_be_traced_is_refused(model):
    with pytest.raises(UnsupportedModelError, match="measure_memory"):
        estimate_memory(model, inputs=torch.ones(2, 4))


def test_changing_a_shape_in_place():
    class Unsqueezes(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x).unsqueeze_(0)
            return hidden.expand(10, *hidden.shape[1:]).exp()

    assert estimate_memory(Unsqueezes(100, 10), **LINEAR).activations > 3 * 4 * 10 * 10 * 10
