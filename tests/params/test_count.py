import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune

from tests.support.models import LLAMA_PARAMETERS, tiny_llama
from tests.support.quantised import LORA_PARAMETERS, with_lora
from toolkit import params
from toolkit.errors import UnsupportedModelError
from toolkit.params import count_parameters, print_trainable_params


def holder(**tensors):
    return nn.ParameterDict({name: nn.Parameter(tensor) for name, tensor in tensors.items()})


def test_a_plain_model():
    count = count_parameters(tiny_llama().to(torch.bfloat16))
    assert count.total == count.trainable == count.active == LLAMA_PARAMETERS
    assert count.bytes == count.local_bytes == 2 * LLAMA_PARAMETERS
    assert (count.frozen, count.by_dtype, count.unknown) == (0, {"bfloat16": LLAMA_PARAMETERS}, ())
    assert json.loads(json.dumps(count.to_dict()))["frozen"] == 0


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("tied", [False, True])
def test_tied_weights_count_once_in_a_model_and_its_state_dict(device, tied):
    with torch.device(device):
        model = tiny_llama(tie_word_embeddings=tied)
    expected = LLAMA_PARAMETERS - tied * 100 * 64
    for source in (model, model.state_dict()):
        count = count_parameters(source)
        assert (count.total, count.bytes) == (expected, 4 * expected)


def test_reused_modules_none_children_cycles_and_scalars():
    layer = nn.Linear(3, 2)
    model = nn.Sequential(layer, layer, holder(gain=torch.tensor(1.0), nothing=torch.empty(0, 5)))
    model.add_module("absent", None)
    layer.add_module("owner", model)
    assert count_parameters(model).total == 9


def test_an_empty_model(capsys):
    print_trainable_params(nn.ReLU())
    assert capsys.readouterr().out == "trainable params: 0 || all params: 0 || trainable%: 0.0000\n"
    assert "total" in str(count_parameters(nn.ReLU()))


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 24)), max_size=6), st.sampled_from(["cpu", "meta"]))
def test_views_of_one_storage_cost_the_union_of_their_bytes(spans, device):
    base = torch.zeros(64, device=device)
    count = count_parameters(holder(**{f"v{i}": base[start : start + size] for i, (start, size) in enumerate(spans)}))
    assert count.total == sum(size for _, size in spans)
    assert count.bytes == 4 * len({i for start, size in spans for i in range(start, start + size)})


def test_interleaved_views():
    base = torch.zeros(4, 6)
    assert count_parameters(holder(a=base[:, :2], b=base[:, 2:])).bytes == base.nbytes
    assert count_parameters(holder(a=base, b=base.T)).bytes == base.nbytes
    assert count_parameters(holder(a=base[:, :2], b=base[:, :2])).bytes == base.nbytes // 3


def test_buffers_are_apart():
    norm = nn.BatchNorm1d(5)
    norm.register_buffer("again", norm.running_mean)
    count = count_parameters(norm)
    assert (count.total, count.bytes, count.buffer_bytes) == (10, 40, 2 * 5 * 4 + 8)


def test_a_sparse_parameter():
    count = count_parameters(holder(eye=torch.eye(10).to_sparse()))
    assert (count.total, count.bytes) == (100, 10 * 4 + 2 * 10 * 8)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel, torch.jit.script], ids=lambda wrap: wrap.__name__)
def test_wrappers_change_neither_counts_nor_names(wrap):
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    assert count_parameters(wrap(model)) == count_parameters(model)
    assert params.display_parameters(wrap(model))[0] == params.display_parameters(model)[0]


def test_a_child_that_is_merely_called_module_keeps_its_name():
    assert "module.weight" in params.display_parameters(nn.ModuleDict({"module": nn.Linear(1, 1)}))[1]


def test_parametrizations_and_pruning_count_what_they_store():
    assert count_parameters(parametrizations.weight_norm(nn.Linear(3, 2))).total == 6 + 2 + 2
    pruned = count_parameters(prune.l1_unstructured(nn.Linear(3, 2), "weight", 0.5))
    assert (pruned.total, pruned.buffer_bytes) == (8, 24)


def test_lora():
    count = count_parameters(with_lora(tiny_llama()))
    assert (count.trainable, count.frozen) == (LORA_PARAMETERS, LLAMA_PARAMETERS)


def test_the_familiar_line_on_distilgpt2_with_lora(capsys):
    import peft

    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True))
    print_trainable_params(model)
    assert capsys.readouterr().out == "trainable params: 147456 || all params: 82060032 || trainable%: 0.1797\n"


def test_mixtral_has_its_published_active_size():
    with torch.device("meta"):
        count = count_parameters(transformers.MixtralForCausalLM(transformers.MixtralConfig()))
    assert (count.active, count.total) == (12_879_925_248, 46_702_792_704)
    assert "active per token" in str(count)


@pytest.mark.parametrize(
    ("family", "settings", "expert_size"),
    [
        ("qwen2_moe", {"num_experts": 6, "moe_intermediate_size": 8}, 3 * 16 * 8),
        ("deepseek_v3", {"n_routed_experts": 6, "moe_intermediate_size": 8, "first_k_dense_replace": 0}, 3 * 16 * 8),
        ("granitemoe", {"num_local_experts": 6}, 3 * 16 * 24),
        ("gpt_oss", {"num_local_experts": 6}, 3 * 16 * 24 + 2 * 24 + 16),
    ],
)
def test_only_routed_experts_are_idle(family, settings, expert_size):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=2, num_experts_per_tok=2, **sizes, **settings)
    with torch.device("meta"):
        count = count_parameters(transformers.AutoModelForCausalLM.from_config(config))
    assert count.total - count.active == 2 * (6 - 2) * expert_size


@pytest.mark.parametrize(("family", "chosen"), [("switch_transformers", 1), ("nllb-moe", 2)])
def test_routers_that_have_their_top_k_in_their_name(family, chosen):
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, num_experts=4))
    in_experts = sum(p.numel() for name, p in model.named_parameters() if ".experts." in name)
    count = count_parameters(model)
    assert count.total - count.active == in_experts * (4 - chosen) // 4 > 0


def test_a_hand_written_mixture():
    block = nn.ModuleDict(
        {"gate": nn.Linear(4, 8, bias=False), "experts": nn.ModuleList(nn.Linear(4, 4) for _ in range(8))}
    )
    assert count_parameters(block).active == 32 + 8 * 20  # nothing says that it is sparse
    block.top_k = 3
    assert count_parameters(block).active == 32 + 3 * 20


@pytest.mark.parametrize(
    "printout",
    [
        lambda model: print(count_parameters(model)),
        lambda model: print(params.display_parameters(model, 1)[0]),
        lambda model: print(params.gradient_report(model)),
        print_trainable_params,
        params.pretty_print_trainable_parameters,
        params.summary,
    ],
)
def test_every_printout_flags_what_is_unknown(printout, capsys):
    packed = nn.Module()
    packed.codes = nn.Parameter(torch.zeros(8, 2, dtype=torch.uint8), requires_grad=False)
    model = nn.ModuleDict({"lazy": nn.LazyLinear(4, bias=False), "packed": packed})
    assert count_parameters(model).unknown == ("lazy.weight", "packed.codes")
    printout(model)
    assert "unknown: lazy.weight, packed.codes" in "".join(capsys.readouterr())


def test_headers_and_arrays():
    source = {
        "a": SimpleNamespace(shape=(3, 4), dtype="bfloat16"),
        "b": np.zeros(5, np.float32),
        "c.qweight": SimpleNamespace(shape=(2, 2), dtype="int32", nbytes=16),
        "c._extra_state": b"anything",
    }
    count = count_parameters(source)
    assert (count.total, count.bytes, count.unknown) == (21, 24 + 20 + 16, ("c.qweight",))


@pytest.mark.parametrize("function", [count_parameters, params.display_parameters])
def test_anything_else_is_a_type_error(function):
    with pytest.raises(TypeError, match="got list"):
        function([torch.zeros(1)])
    with pytest.raises(TypeError, match=r"pass checkpoint\['model'\]"):
        function({"model": nn.Linear(1, 1).state_dict()})


def test_a_config_stands_for_its_model(tmp_path):
    model = tiny_llama()
    model.save_pretrained(tmp_path)
    for config in (model.config, model.config.to_dict(), tmp_path, str(tmp_path / "config.json")):
        assert count_parameters(config) == count_parameters(model)
        assert params.display_parameters(config)[0] == params.display_parameters(model)[0]
    with pytest.raises(TypeError, match="read_headers"):
        count_parameters("org/model")
    with pytest.raises(UnsupportedModelError, match="unheard"):
        count_parameters({"model_type": "unheard"})


def test_only_rank_0_prints(monkeypatch, capsys):
    monkeypatch.setenv("RANK", "1")
    model = nn.Linear(3, 2)
    print_trainable_params(model)
    params.pretty_print_trainable_parameters(model)
    assert params.summary(model) == 8
    assert capsys.readouterr() == ("", "")


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_frozen_torchscript_is_flagged():
    assert count_parameters(torch.jit.freeze(torch.jit.script(nn.Sequential(nn.Linear(3, 2)).eval()))).unknown == (
        "constants",
    )


@pytest.mark.parametrize(("key", "setting"), [("expert_layers", "k"), ("routed_experts", "n_activated_experts")])
def test_experts_under_other_names(key, setting):
    block = nn.ModuleDict({key: nn.ModuleList(nn.Linear(3, 2) for _ in range(4))})
    assert f"fully active, since no top_k was found: {key}" in str(count_parameters(block))
    setattr(block, setting, 1)
    assert (count_parameters(block).active, count_parameters(block).dense_experts) == (8, ())


def test_a_quantised_config_says_that_its_bytes_are_those_before_quantisation():
    plain = tiny_llama().config.to_dict()
    for config, expected in (plain, False), (plain | {"quantization_config": {"quant_method": "awq"}}, True):
        count, (table, root) = count_parameters(config), params.display_parameters(config)
        assert count.before_quantisation == root.to_dict().get("before_quantisation", False) == expected
        assert ["before quantisation" in text for text in (str(count), table, root.format())] == [expected] * 3


def test_doges_experts_are_rows_of_two_embeddings():
    sizes = {"vocab_size": 16, "hidden_size": 32, "num_hidden_layers": 2, "num_experts": 16, "num_experts_per_tok": 4}
    count = count_parameters(transformers.DogeConfig(is_moe=True, **sizes))
    assert count.total - count.active == 2 * 2 * (16 - 4) * 32
