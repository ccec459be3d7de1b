"""`trace_flops` on configs and on live models."""

import copy
import dataclasses
import random

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.flops.random_configs import draw
from tests.flops.reference import (
    TINY_LLAMA,
    TRANSFORMERS_5,
    TRUTH,
    build,
    config_dict,
    config_object,
    config_path,
    measure,
)
from toolkit._architecture.families import FAMILIES
from toolkit.errors import UnsupportedModelError
from toolkit.flops import estimate_flops, trace_flops


def figures(count):
    return dataclasses.replace(count, convention="")


def with_lora(model, targets, rank=16):
    peft = pytest.importorskip("peft")
    with torch.device(model.device):
        return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=targets))


def with_checkpointing(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    if not TRANSFORMERS_5:
        model.enable_input_require_grads()
    return model


def with_lower_half_frozen(model):
    for module in (model.model.embed_tokens, model.model.layers[:16]):
        module.requires_grad_(False)
    return model


Q_AND_V = ["q_proj", "v_proj"]
MODES = {  # for SmolLM2-135M at 2048 tokens and Llama-3-8B at 4096, from torch's counter
    "plain": (lambda m: m, 2522219544576, 210822764691456),
    "reentrant": (lambda m: with_checkpointing(m, True), 3246995275776, 276793462358016),
    "non-reentrant": (lambda m: with_checkpointing(m, False), 3138278916096, 261400299569152),
    "lora": (lambda m: with_lora(m, Q_AND_V), 1975542349824, 149167435415552),
    "lora everywhere": (lambda m: with_lora(m, "all-linear"), 2029032308736, 150167625924608),
    "lora, checkpointed": (lambda m: with_lora(with_checkpointing(m, False), Q_AND_V), 2602548854784, 200145475993600),
    "frozen": (with_lower_half_frozen, None, 144852067024896),
}


@pytest.mark.parametrize("mode", MODES)
def test_checkpointing_and_frozen_weights_at_real_size(mode):
    prepare, *totals = MODES[mode]
    for name, seq_len, total in zip(["smollm2-135m", "llama-3-8b"], [2048, 4096], totals, strict=True):
        if total:
            model = prepare(build(config_dict(name), device="meta", attention="sdpa"))
            assert trace_flops(model, seq_len).total == total


@pytest.mark.parametrize("name", ["flan-t5-base", "bert-base", "opt-350m"])
def test_real_configs(name):
    count = trace_flops(config_path(name), TRUTH[name]["seq_len"])
    assert count.total == TRUTH[name]["forward_backward_flops"]
    assert figures(count) == figures(estimate_flops(config_path(name), TRUTH[name]["seq_len"]))


@pytest.mark.parametrize(
    "model_type", ["mixtral", "qwen2_moe", "deepseek_v3", "gpt_oss", "gpt2", "falcon", "distilbert"]
)
def test_parts_and_active_parameters_agree_with_the_formula(model_type):
    values = draw(model_type, 2)
    if model_type == "qwen2_moe":
        values.pop("head_dim", None)  # transformers 4 cannot run with one
    assert figures(trace_flops(values, [9, 20, 9])) == figures(estimate_flops(values, [9, 20, 9]))


def test_every_kind_of_config(tmp_path):
    config = config_object(TINY_LLAMA)
    config.save_pretrained(tmp_path)
    before = config.to_dict()
    for source in (TINY_LLAMA, config, tmp_path, str(tmp_path / "config.json")):
        assert figures(trace_flops(source, 12)) == figures(estimate_flops(TINY_LLAMA, 12))
    assert config.to_dict() == before


def test_a_head_without_a_formula():
    values = TINY_LLAMA | {"architectures": ["LlamaForSequenceClassification"], "num_labels": 3}
    assert trace_flops(values, 10).by_part == estimate_flops(TINY_LLAMA, 10).by_part | {"head": 2 * 10 * 32 * 3}


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_is_kept_apart_even_for_a_model_in_eval_mode(reentrant):
    model = with_checkpointing(build(TINY_LLAMA, attention="sdpa"), reentrant).eval()
    count, expected = trace_flops(model, 16), estimate_flops(TINY_LLAMA, 16, recompute="full")
    last_projections = 0 if reentrant else 2 * 2 * 16 * 48 * 32
    assert (count.forward, count.backward) == (expected.forward, expected.backward)
    assert count.recompute == expected.recompute - last_projections


@pytest.mark.parametrize("targets", [None, ["q_proj"], ["k_proj"], ["v_proj"], ["down_proj"]])
def test_fused_cpu_attention_counts_as_eager_attention_does(targets):
    fused, eager = (build(TINY_LLAMA, attention=kind) for kind in ("sdpa", "eager"))
    if targets:
        fused, eager = with_lora(fused, targets, 2), with_lora(eager, targets, 2)
    count = trace_flops(fused, 16)
    assert (count.forward, count.total) == measure(eager, 16)


@pytest.mark.parametrize("experts", ["grouped_mm", "batched_mm", "eager"])
def test_every_implementation_of_experts(experts):
    values = TINY_LLAMA | {"model_type": "mixtral"}
    model = build(values, FAMILIES["mixtral"].classes[0], experts=experts)
    assert figures(trace_flops(model, 16)) == figures(estimate_flops(values, 16))


@pytest.mark.parametrize("groups", [1, 2, 8])
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_each_gradient_of_a_grouped_convolution_costs_one_forward_pass(kind, groups):
    layer, images = kind(8, 16, 3, stride=2, padding=1, groups=groups), torch.ones(3, 8, 10, 10)
    forward = 2 * 3 * (25 if kind is nn.Conv2d else 100) * 16 * (8 // groups) * 9
    count = trace_flops(layer, inputs=images)
    assert (count.forward, count.backward, count.tokens) == (forward, forward, 3)
    assert trace_flops(layer, inputs=images.requires_grad_()).backward == 2 * forward
    assert images.grad is None


def test_a_vision_config_takes_inputs():
    values = {
        "model_type": "vit",
        "architectures": ["ViTForImageClassification"],
        "num_hidden_layers": 1,
        "image_size": 32,
    }
    count, tokens = trace_flops(values, inputs={"pixel_values": torch.ones(2, 3, 32, 32)}), 2 * 5
    assert count.by_part["other"] == 2 * 2 * 4 * 768 * 3 * 16 * 16
    assert count.by_part["projections"] + count.by_part["mlp"] == 2 * tokens * 12 * 768**2
    with pytest.raises(UnsupportedModelError, match="pass inputs="):
        trace_flops(values, 8)


def test_resnet_50_has_its_published_4_089_billion_multiply_adds():
    models = pytest.importorskip("torchvision.models")
    with torch.device("meta"):
        model = models.resnet50()
    assert round(trace_flops(model, inputs=torch.ones(2, 3, 224, 224)).forward / 2 / 2 / 1e9, 3) == 4.089


@pytest.mark.parametrize("name", ["pixel_mask", "attention_mask", "labels"])
def test_masks_and_labels_are_not_taken_for_tokens(name):
    class Detector(nn.Conv2d):
        def forward(self, pixel_values, **_):
            return super().forward(pixel_values)

    inputs = {name: torch.ones(2, 8, 8, dtype=torch.long), "pixel_values": torch.ones(2, 3, 8, 8)}
    assert trace_flops(Detector(3, 4, 1), inputs=inputs).tokens == 2


def test_torchs_own_layers():
    lstm = trace_flops(nn.LSTM(6, 10, batch_first=True), inputs=torch.ones(2, 7, 6))
    assert lstm.forward == 2 * 14 * 4 * 10 * (6 + 10)
    layer = nn.TransformerEncoderLayer(16, 2, 40, batch_first=True).eval()
    count = trace_flops(nn.Sequential(nn.Embedding(5, 16), layer), 9)
    assert count.forward == count.backward / 2 == 2 * 9 * (4 * 16 * 16 + 2 * 9 * 16 + 2 * 16 * 40)


@pytest.mark.parametrize("bits", [4, 8])
def test_quantised_layers_under_lora(bits, tmp_path):
    pytest.importorskip("bitsandbytes")
    values = TINY_LLAMA | {"hidden_size": 64, "intermediate_size": 128}
    plain = build(values)
    plain.save_pretrained(tmp_path)
    settings = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    quantised = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=settings, device_map="cpu"
    )
    assert trace_flops(with_lora(quantised, Q_AND_V, 2), 16) == trace_flops(with_lora(plain, Q_AND_V, 2), 16)


class Restless(nn.Module):
    """Changes all it can in a forward pass."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(5, 8, max_norm=0.1), nn.BatchNorm1d(8)
        self.linear, self.dropout = nn.Linear(8, 8), nn.Dropout()
        self.register_buffer("seen", torch.zeros(()))
        self.calls = 0

    def forward(self, ids, fail=False):
        self.calls, self.seen = self.calls + 1, self.seen + random.random() + np.random.rand()
        hidden = self.dropout(self.norm(self.embedding(ids.mul_(2).flatten())))
        hidden = checkpoint(self.linear, hidden, use_reentrant=True)
        if fail:
            raise KeyError("on purpose")
        return hidden


@pytest.mark.parametrize("fail", [False, True])
def test_a_live_model_is_as_it_was(fail):
    model, ids, stepped = Restless().eval(), torch.ones(2, 3, dtype=torch.long), []
    model.dropout.train()
    gradient = model.linear.weight.grad = torch.ones(8, 8)
    model.linear.bias.register_post_accumulate_grad_hook(stepped.append)

    def state():
        tensors = {name: (id(tensor), tensor.tolist()) for name, tensor in model.state_dict(keep_vars=True).items()}
        modules = [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]
        generators = (
            torch.get_rng_state().tolist(),
            random.getstate(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
        )
        return tensors, modules, generators, model.calls, ids.tolist(), gradient.tolist()

    before = state()
    if fail:
        with pytest.raises(UnsupportedModelError, match=r"could not run Restless \(KeyError: 'on purpose'\)"):
            trace_flops(model, inputs=(ids, True))
    else:
        with torch.inference_mode():
            count = trace_flops(model, inputs=ids)
        assert (count.forward, count.backward, count.recompute, count.tokens) == (768, 1536, 768, 6)
    assert state() == before
    assert [parameter.grad is None for parameter in model.parameters()] == [True, True, True, False, True]
    assert model.linear.weight.grad is gradient
    assert not stepped


def test_a_live_models_config_is_as_it_was():
    model = build(TINY_LLAMA)
    model.config.use_cache = True
    model.config._attn_implementation = "flash_attention_2"  # not installed, and invisible to the counter if it were
    before = copy.deepcopy(vars(model.config))
    assert figures(trace_flops(torch.compile(model), 8)) == figures(estimate_flops(TINY_LLAMA, 8))
    assert vars(model.config) == before


def test_a_pending_backward_pass_still_works():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    loss = model(torch.rand(3, 4)).square().sum()
    trace_flops(model, inputs=torch.rand(3, 4))
    loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_a_model_that_reads_its_activations_is_refused_on_the_meta_device():
    class Gated(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y if (y > 0).all() else -y

    assert trace_flops(Gated(4, 4), inputs=torch.ones(1, 4)).forward == 32
    with pytest.raises(UnsupportedModelError, match="live model with real weights"):
        trace_flops(Gated(4, 4, device="meta"), inputs=torch.ones(1, 4))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model_or_config": TINY_LLAMA}, ValueError, "got neither"),
        ({"model_or_config": TINY_LLAMA, "seq_len": 4, "inputs": ()}, ValueError, "got both"),
        ({"model_or_config": {"model_type": "mine"}, "seq_len": 4}, UnsupportedModelError, "no model_type 'mine'"),
        ({"model_or_config": TINY_LLAMA | {"architectures": ["Mine"]}, "seq_len": 4}, UnsupportedModelError, "'Mine'"),
        (
            {"model_or_config": TINY_LLAMA | {"hidden_size": "x"}, "seq_len": 4},
            UnsupportedModelError,
            "could not build",
        ),
        ({"model_or_config": nn.LazyLinear(3), "inputs": torch.ones(1, 2)}, UnsupportedModelError, "lazy layers"),
    ],
)
def test_refusals(arguments, error, message):
    with pytest.raises(error, match=message):
        trace_flops(**arguments)
