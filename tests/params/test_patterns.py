import itertools

from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.support.models import tiny_llama
from toolkit._names.patterns import fold
from toolkit.params import pretty_print_trainable_parameters


def expand(pattern):
    def choices(part):
        if not part.startswith("["):
            return [part]
        runs = [run.split("-") for run in part[1:-1].split(",")]
        return [str(i) for run in runs for i in range(int(run[0]), int(run[-1]) + 1)]

    return [".".join(parts) for parts in itertools.product(*map(choices, pattern.split(".")))]


PARTS = st.sampled_from(["layers", "w2", "007", "²", "0", "1", "2", "3", "10"])


@given(st.sets(st.lists(PARTS, min_size=1, max_size=3).map(".".join), max_size=80))
def test_patterns_expand_to_exactly_the_names(names):
    assert sorted(name for pattern in fold(names) for name in expand(pattern)) == sorted(names)


@given(st.sets(st.tuples(*[st.integers(0, 3)] * 3), min_size=1))
def test_nested_indices_imply_no_absent_combination(indices):
    names = ["l.{}.e.{}.{}".format(*index) for index in indices]
    assert sorted(name for pattern in fold(names) for name in expand(pattern)) == sorted(names)


def test_a_full_grid_is_one_pattern():
    assert fold(f"l.{i}.e.{j}.w" for i in range(32) for j in range(8)) == ["l.[0-31].e.[0-7].w"]


def test_the_printout(capsys):
    model = tiny_llama(num_hidden_layers=6).requires_grad_(False)
    for layer in (0, 2, 5):
        model.model.layers[layer].mlp.up_proj.weight.requires_grad = True
    pretty_print_trainable_parameters(model)
    pretty_print_trainable_parameters(nn.ReLU())
    assert capsys.readouterr().out == "model.layers.[0,2,5].mlp.up_proj.weight\nno trainable parameters\n"
