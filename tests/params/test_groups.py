"""`parameter_groups`, beside Trainer's and timm's choices. test_sharded.py has the distributed back ends."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations

from tests.hub.architectures import ARCHITECTURES, TEXT, tiny
from tests.support.models import loss_of, tiny_llama
from tests.support.quantised import with_lora
from toolkit.errors import UnsupportedModelError
from toolkit.params import freeze, optimizer_report, parameter_groups


def settings(model, wrapped=None, **options):
    """Each name's weight decay and rate, once every trainable parameter is seen to be in one group."""
    groups = parameter_groups(wrapped or model, **{"weight_decay": 0.1} | options)
    held = [(id(p), (group["weight_decay"], group.get("lr"))) for group in groups for p in group["params"]]
    trainable = {id(p): name for name, p in model.named_parameters() if p.requires_grad}
    assert sorted(key for key, _ in held) == sorted(trainable)
    return {trainable[key]: setting for key, setting in held}


def decayed(model, **options):
    return {name for name, (decay, _) in settings(model, **options).items() if decay}


def differences_from_trainer(model):
    theirs = set(transformers.Trainer.get_decay_parameter_names(None, model)) & dict(model.named_parameters()).keys()
    return {name.removesuffix(".weight").rpartition(".")[2] for name in theirs ^ decayed(model)}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_trainer_agrees_but_where_a_name_misleads_it(name):
    expected = {"t5": {"relative_attention_bias"}, "vit": {"cls_token"}, "llava": {"class_embedding"}}
    assert differences_from_trainer(tiny(name)) == expected.get(name, set())


@pytest.mark.parametrize(
    ("model_type", "options", "differences"),
    [
        ("gpt_oss", {"num_local_experts": 4, "head_dim": 8}, {"sinks"}),  # and the experts' biases are matrices
        ("cohere", {"use_qk_norm": True}, set()),  # a norm with a row for each head
        ("mamba", {}, {"A_log", "D", "norm_f"}),
    ],
)
def test_unusual_layers(model_type, options, differences):
    config = transformers.AutoConfig.for_model(model_type, **TEXT, **options)
    assert differences_from_trainer(transformers.AutoModelForCausalLM.from_config(config)) == differences


@pytest.mark.parametrize("name", ["test_vit", "test_resnet", "test_convnext", "swin_tiny_patch4_window7_224"])
def test_timms_optimizer_agrees(name):
    timm = pytest.importorskip("timm")
    with torch.device("meta"):
        model = timm.create_model(name)
    groups = pytest.importorskip("timm.optim").create_optimizer_v2(model, "sgd", lr=0.1, weight_decay=0.1).param_groups
    theirs = {id(p) for group in groups if group["weight_decay"] for p in group["params"]}
    assert decayed(model) == {name for name, p in model.named_parameters() if id(p) in theirs}


def holding(eps=None, **shapes):
    module = nn.ParameterDict({key: torch.ones(shape) for key, shape in shapes.items()})
    if eps:
        module.eps = eps
    return module


def test_what_a_parameter_is_decides_and_not_its_path():
    model = nn.ModuleDict(
        {
            "norm": nn.Linear(4, 1),
            "bias_predictor": nn.Conv1d(1, 1, 3),
            "series": nn.LSTM(1, 2),
            "critic": parametrizations.weight_norm(nn.Linear(4, 1)),
            "a": nn.LayerNorm((3, 4)),
            "b": holding(eps=1e-6, weight=(3, 4)),
            "c": holding(gain=(4, 1, 1)),
            "experts": holding(w1=(3, 4, 8), b1=(3, 8), w2=(3, 8, 4), b2=(3, 1, 4)),
            "moe": holding(router=(3, 4), w1=(3, 4, 8), w2=(3, 8, 4)),
            "ssm": holding(rates=(4, 4)),
        }
    )
    model.ssm.rates._no_weight_decay = True
    matrices = {"experts.w1", "experts.w2", "moe.router", "moe.w1", "moe.w2"}
    matrices |= {"series.weight_ih_l0", "series.weight_hh_l0", "critic.parametrizations.weight.original1"}
    assert decayed(model) == {"norm.weight", "bias_predictor.weight"} | matrices


def test_wrappers_change_neither_the_groups_nor_their_order():
    model = with_lora(tiny_llama())
    options = {"no_decay": "*.lora_B", "lr": {"*.layers.1": 0.5}}
    bare = settings(model, **options)
    assert list(settings(model, nn.DataParallel(torch.compile(model)), **options).items()) == list(bare.items())
    assert bare == {name: (0.1 * ("lora_A" in name), 0.5 if ".1." in name else None) for name in bare}


@pytest.mark.parametrize("name", ["lm_head", "model.embed_tokens"])
def test_a_tied_weight_answers_to_both_names(name):
    model = tiny_llama(tie_word_embeddings=True)
    assert settings(model, no_decay=[name], lr={name: 0.5})["model.embed_tokens.weight"] == (0, 0.5)
    with pytest.raises(ValueError, match=r"embed_tokens\.weight two rates"):
        settings(model, lr={"lm_head": 0.5, "model.embed_tokens": 0.1})


@pytest.mark.parametrize("order", [list, reversed])
def test_the_narrower_pattern_sets_the_rate(order):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2))
    with pytest.raises(ValueError, match=r"0\.bias two rates"):
        settings(model, lr=dict(order([("0", 1), ("*.bias", 2)])))
    rates = dict(order([("*", 9), ("0", 1), ("*.bias", 2), ("0.bias", 3)]))
    found = settings(model, lr=rates)
    assert [found[name][1] for name, _ in model.named_parameters()] == [1, 3, 9, 2, 9, 2]
    freeze(model, "[1-2]")
    assert settings(model, lr=rates) == {"0.weight": (0.1, 1), "0.bias": (0, 3)}
    with pytest.warns(UserWarning, match="all that it matches is frozen"):
        settings(model, lr={"1": 0.5})


def test_it_resumes_what_trainer_saved(tmp_path):
    model = tiny_llama()
    trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, weight_decay=0.1, use_cpu=True))
    trainer.create_optimizer()
    loss_of(model).backward()
    trainer.optimizer.step()
    ours = torch.optim.AdamW(parameter_groups(model, weight_decay=0.1))
    ours.load_state_dict(trainer.optimizer.state_dict())
    assert optimizer_report(model, ours).ok
    assert all(torch.equal(ours.state[p]["exp_avg"], trainer.optimizer.state[p]["exp_avg"]) for p in model.parameters())


@pytest.mark.parametrize(
    ("model", "options", "error", "words"),
    [
        (nn.Linear(1, 1), {"no_decay": ["wieght"]}, ValueError, "nearest names are weight"),
        (nn.Linear(1, 1), {"lr": {"head": 0.1}}, ValueError, "matches no parameter"),
        (nn.Linear(1, 1), {"lr": 0.1}, TypeError, "default rate to the optimizer"),
        (nn.Linear(1, 1), {"lr": {"bias": "1e-3"}}, TypeError, "expected a number"),
        (nn.Linear(1, 1), {"weight_decay": -1}, ValueError, "at least zero"),
        (nn.ReLU(), {}, ValueError, "no trainable parameters"),
        (nn.LazyLinear(1), {}, UnsupportedModelError, "forward once"),
    ],
)
def test_bad_input(model, options, error, words):
    with pytest.raises(error, match=words):
        settings(model, **options)


def test_the_order_of_the_rates_does_not_change_that_of_the_groups():
    model, rates = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), [("1", 0.1), ("0", 0.001)]
    first, second = (list(settings(model, lr=dict(order(rates))).items()) for order in (list, reversed))
    assert first == second


def test_a_row_is_a_vector_and_a_cosine_classifier_is_no_norm():
    model = nn.ModuleDict({"a": holding(mask_token=(1, 8), gain=(8, 1)), "head": holding(eps=1e-7, weight=(100, 512))})
    assert decayed(model) == {"head.weight"}


def test_a_range_of_layers_is_not_read_as_a_shell_would():
    with pytest.raises(ValueError, match="would match one character"):
        settings(tiny_llama(), lr={"*layers.[0-11]*": 0.1})
