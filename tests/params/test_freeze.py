import contextlib
import fnmatch
import io
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.support.interrupts import assert_all_or_nothing
from tests.support.models import loss_of, tiny_llama
from tests.support.quantised import bitsandbytes_llama, with_lora
from toolkit.errors import UnsupportedModelError
from toolkit.params import display_parameters, freeze, pretty_print_trainable_parameters, unfreeze


def trainable(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


def with_names(names):
    root = nn.Module()
    for name in names:
        module = root
        for part in name.split("."):
            if part not in dict(module.named_children()):
                module.add_module(part, nn.Module())
            module = module.get_submodule(part)
        module.w = nn.Parameter(torch.zeros(1))
    return root


PARTS = st.sampled_from(["layers", "007", "0", "1", "2", "3", "10", "12", "a*", "ab", "b[0]", "?", "\x1b"])
NAMES = st.dictionaries(st.lists(PARTS, min_size=1, max_size=3).map(".".join), st.booleans(), min_size=1, max_size=40)


@given(NAMES.filter(lambda names: any(names.values())))
def test_what_is_printed_unfreezes_exactly_what_was_trainable(names):
    model = with_names(names)
    for name, is_trainable in names.items():
        model.get_parameter(f"{name}.w").requires_grad = is_trainable
    before = trainable(model)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        pretty_print_trainable_parameters(model)
    assert set(freeze(model, *printed.getvalue().splitlines())) == before
    assert trainable(model) == set()
    unfreeze(model, printed.getvalue())
    assert trainable(model) == before


@pytest.fixture(scope="module")
def deep():
    return tiny_llama(num_hidden_layers=12, hidden_size=8, intermediate_size=8)


@pytest.mark.parametrize(
    ("pattern", "in_a_shell"),
    [
        ("model.layers.1", ["model.layers.1.*"]),
        ("*.layers.1", ["model.layers.1.*"]),
        ("*.[1,10-11].mlp", ["*.1.mlp.*", "*.10.mlp.*", "*.11.mlp.*"]),
        ("model.layers.[9-99999999999]", ["*.9.*", "*.1?.*"]),
        ("model.layers.[10]", ["*.10.*"]),
        ("model.layers.[01]", ["*.0.*", "*.1.*"]),
        ("*.[qv]_proj", ["*.q_proj.*", "*.v_proj.*"]),
        ("*norm*", ["*norm*"]),
        ("model.layers.?", ["model.layers.?.*"]),
        ("*", ["*"]),
    ],
)
def test_patterns(deep, pattern, in_a_shell):
    names = [name for name, _ in deep.requires_grad_(False).named_parameters()]
    expected = [name for name in names if any(fnmatch.fnmatchcase(name, shell) for shell in in_a_shell)]
    assert unfreeze(torch.nn.DataParallel(deep), pattern) == expected
    assert trainable(deep) == set(expected)


@pytest.mark.parametrize("seed", range(5))
def test_many_wildcards_match_as_in_a_shell(deep, seed):
    """Enough of them for the names to be indexed."""
    draw, names = random.Random(seed), [name for name, _ in deep.named_parameters()]

    def blurred(name):
        return ".".join(draw.choice([part] * 4 + [f"{part[0]}*", f"?{part[1:]}"]) for part in name.split(".")[2:])

    patterns = ["*.norm.weigh?"] * 20 + [f"*.{blurred(name)}" for name in draw.sample(names[1:-2], 12)]
    expected = [name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)]
    assert freeze(deep, *patterns) == expected


@pytest.mark.parametrize(
    ("pattern", "advice"),
    [
        ("model.layers.0.self_atn", "nearest names are model.layers.0.self_attn,"),
        ("q_proj", r"'\*.q_proj' would match model.layers.\[0-1\].self_attn.q_proj.weight"),
        ("model.layers.[2-5]", "nearest names are model.layers"),
        ("model.lay", "nearest names are model.layers"),
        ("", "nearest"),
    ],
)
def test_a_pattern_that_matches_nothing_changes_nothing(pattern, advice):
    model = tiny_llama()
    with pytest.raises(ValueError, match=advice):
        freeze(model, "lm_head", pattern)
    assert model.lm_head.weight.requires_grad


@pytest.mark.parametrize(("patterns", "advice"), [((), "at least one"), ((["bias"],), r"unpack it with \*")])
def test_patterns_are_strings(patterns, advice):
    with pytest.raises(TypeError, match=advice):
        freeze(nn.Linear(1, 1), *patterns)


@pytest.mark.parametrize("name", ["lm_head", "model.embed_tokens"])
def test_a_tied_weight_answers_to_both_names_and_stops_moving(name):
    model = tiny_llama(tie_word_embeddings=True)
    optimizer = torch.optim.AdamW(model.parameters())
    loss_of(model).backward()
    assert freeze(model, name) == [f"{name}.weight"]
    before = model.lm_head.weight.clone()
    optimizer.step()
    assert torch.equal(model.lm_head.weight, before)


@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_a_quantised_weight_cannot_be_unfrozen(bits):
    pytest.importorskip("bitsandbytes")
    model = with_lora(bitsandbytes_llama(**{bits: True}))
    before = trainable(model)
    with pytest.raises(UnsupportedModelError, match=r"cannot unfreeze .*q_proj.* quantised"):
        unfreeze(model, "*.norm", "*.self_attn")
    assert trainable(model) == before
    freeze(model, "*")
    assert set(unfreeze(model, "*.lora_?")) == trainable(model) == before


def test_the_tree_shows_what_is_trainable_once_something_is_frozen():
    model = nn.Sequential(*[nn.Linear(3, 2) for _ in range(4)])
    assert "trainable" not in display_parameters(model)[0]
    freeze(model, "[0-1]", "3.bias")
    table, root = display_parameters(model, max_level=1)
    assert [line.split()[-1] for line in table.splitlines()] == ["trainable", "frozen", "8", "6", "14"]
    assert (root.trainable, root["3"].to_dict()["trainable"]) == (14, 6)
    assert "trainable" not in display_parameters(model.state_dict())[0]


@pytest.mark.parametrize("change", [freeze, unfreeze])
def test_ctrl_c_at_any_line_changes_all_or_nothing(change):
    def make():
        model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2))
        model(torch.ones(2)).sum().backward()
        return (model,)

    def observe(model):
        return [(parameter.requires_grad, parameter.grad is None) for parameter in model.parameters()]

    assert_all_or_nothing(make, lambda model: change(model, "*"), observe, "toolkit.params")
