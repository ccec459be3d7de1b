"""`compare_parameters`, against differences that the tests put there and against float64 arithmetic."""

import copy
import dataclasses
import json
import math
import random
import types
from pathlib import Path

import numpy as np
import peft
import pytest
import safetensors.torch
import torch

from tests.support.models import loss_of, tiny_llama
from toolkit.hub import open_checkpoint, read_headers
from toolkit.params import compare_parameters
from toolkit.params._diff import compare, side


def row_of(before, after):
    (row,) = compare_parameters({"w": before}, {"w": after}).rows
    return row


@pytest.mark.parametrize("seed", range(12))
def test_differences_agree_with_float64(seed, monkeypatch, tmp_path):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(side, "_PIECE_ELEMENTS", draw.choice([7, 64, 10_000]))
    monkeypatch.setattr(compare, "_SMALL_ELEMENTS", draw.choice([0, 10_000]))
    dtype = draw.choice([torch.float64, torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int32])
    before = (10 * torch.randn(draw.randint(2, 30), 9)).to(dtype)
    after = before.double().clone()
    after[draw.randrange(len(after)) :] += 32
    after = torch.cat([after, torch.ones(grown := draw.choice([0, 3]), 9)]).to(dtype)
    safetensors.torch.save_file({"w": before}, tmp_path / "before.safetensors")
    torch.save({"w": after.T.contiguous().T if seed % 2 else after}, tmp_path / "after.pt")

    difference = after[: len(before)].double() - before.double()
    lazy = map(open_checkpoint, [tmp_path / "before.safetensors", tmp_path / "after.pt"])
    for row in (row_of(before, after), *compare_parameters(*lazy).rows):
        assert row.status == ("reshaped" if grown else "changed")
        assert row.largest_difference == pytest.approx(difference.abs().max().item(), rel=1e-5)
        assert row.relative_difference == pytest.approx((difference.norm() / before.double().norm()).item(), rel=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_small_tensors_get_the_rows_that_they_would_get_one_by_one(seed, monkeypatch):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    usual = [torch.clone, torch.clone, lambda x: x + 1, lambda x: x * 1.001, torch.zeros_like]
    odd = [lambda x: x / 0, lambda x: x * math.nan, lambda x: x * 1e-30, torch.Tensor.double, torch.flatten]
    odd += [torch.Tensor.to_sparse, lambda x: x.t().contiguous().t(), lambda x: torch.nn.Parameter(x.float())]
    before, after = {}, {}
    for name in map(str, range(200)):
        dtype = draw.choice([torch.float32, torch.bfloat16, torch.float64, torch.int64])
        tensor = (9 * torch.randn(draw.choice([(), (3,), (2, 3), (0,)]))).to(dtype)
        before[name], after[name] = (draw.choice(odd if draw.random() < 0.1 else usual)(tensor) for _ in range(2))
    monkeypatch.setattr(compare, "_STACK_ELEMENTS", 24)
    stacked = compare_parameters(before, after, tolerance=0.01).rows
    monkeypatch.setattr(compare, "_SMALL_ELEMENTS", 0)
    for row, expected in zip(stacked, compare_parameters(before, after, tolerance=0.01).rows, strict=True):
        found, wanted = dataclasses.astuple(row), dataclasses.astuple(expected)
        assert found[:-2] == wanted[:-2]
        assert found[-2:] == wanted[-2:] or found[-2:] == pytest.approx(wanted[-2:], rel=1e-5, nan_ok=True)


@pytest.mark.parametrize(
    ("before", "after", "status", "largest"),
    [
        ([math.nan, math.inf, 0.0], [-math.nan, math.inf, -0.0], "unchanged", 0),
        ([math.nan, 1.0], [math.nan, 3.0], "changed", 2),
        ([1.0, 1.0], [math.nan, 9.0], "changed", math.nan),
        ([3e38], [-3e38], "changed", 6e38),
        ([0.0], [1e-30], "changed", 1e-30),
        ([2**60], [2**60 + 1], "changed", 1),
        ([True], [False], "changed", 1),
        ([1j], [1 + 1j], "changed", 1),
        (5.0, 6.0, "changed", 1),
        ([], [], "unchanged", 0),
    ],
)
def test_unusual_values(before, after, status, largest):
    row = row_of(torch.tensor(before), torch.tensor(after))
    assert (row.status, row.largest_difference) == (status, pytest.approx(largest, nan_ok=True, abs=0, rel=1e-6))


def test_a_change_of_dtype_is_told_from_a_change_of_value():
    weight = torch.randn(50)
    before = dict.fromkeys(["rounded", "widened", "trained"], weight)
    diff = compare_parameters(
        before, {"rounded": weight.bfloat16(), "widened": weight.double(), "trained": (weight + 1).half()}
    )
    assert (diff.changed, diff.unchanged, len(diff.converted)) == (("trained",), ("rounded", "widened"), 3)
    assert not compare_parameters({"w": weight}, {"w": weight.double()}).same


def test_frozen_layers_stayed_frozen_and_the_merge_did_something(tmp_path):
    base = tiny_llama()
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    model = peft.get_peft_model(copy.deepcopy(base), config)
    loss_of(model).backward()
    torch.optim.SGD(model.parameters(), lr=1).step()

    diff = compare_parameters(base, model)
    assert (diff.changed, diff.removed) == (("lm_head.weight",), ())
    assert diff.added == tuple(f"model.layers.{n}.self_attn.q_proj.lora_{m}.weight" for n in "01" for m in "AB")
    model.save_pretrained(tmp_path)
    adapter = compare_parameters(model, open_checkpoint(tmp_path))
    assert (len(adapter.unchanged), adapter.changed, adapter.added) == (5, (), ())
    merged = compare_parameters(base, model.merge_and_unload())
    assert merged.changed == (*(f"model.layers.{n}.self_attn.q_proj.weight" for n in "01"), "lm_head.weight")


def test_the_prefixes_of_wrappers_are_no_difference():
    model = tiny_llama()
    wrapped = torch.nn.DataParallel(torch.compile(copy.deepcopy(model)))
    assert compare_parameters(model, wrapped).same
    assert compare_parameters(wrapped.state_dict(), model).same
    assert compare_parameters({"model": model.state_dict(), "step": 3}, {"model": wrapped.state_dict()}).same


def test_a_child_that_is_called_module_keeps_its_name():
    state = {"module.weight": torch.ones(1), "weight": torch.zeros(1), "_orig_mod.weight": torch.ones(2)}
    assert compare_parameters(state, state).unchanged == tuple(state)


def test_a_tied_head_that_a_file_leaves_out_is_no_difference(tmp_path):
    (model := tiny_llama(tie_word_embeddings=True)).save_pretrained(tmp_path / "without")
    copies = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    torch.save(model.state_dict(), tmp_path / "tied.bin")
    without = open_checkpoint(tmp_path / "without")
    assert "lm_head.weight" not in without
    for other in (model, copies, open_checkpoint(tmp_path / "tied.bin")):
        assert compare_parameters(without, other).same
        assert compare_parameters(other, without).same
    copies["lm_head.weight"][0] += 1
    assert compare_parameters(without, copies).added == ("lm_head.weight",)


def test_a_layer_that_was_added_as_a_copy_is_added():
    weight = torch.ones(2, 2)
    diff = compare_parameters({"layers.0.w": weight}, {"layers.0.w": weight, "layers.1.w": weight.clone()})
    assert diff.added == ("layers.1.w",)


def test_arrays_and_sparse_tensors():
    assert compare_parameters({"w": np.eye(3, dtype=np.float32)[::-1]}, {"w": torch.eye(3).flip(0).to_sparse()}).same


def test_the_table():
    before = tiny_llama(num_hidden_layers=4).state_dict()
    before = {name: torch.ones_like(tensor) for name, tensor in before.items() if "mlp" not in name}
    after = copy.deepcopy(before) | {"score.weight": torch.ones(2, 64)}
    del after["lm_head.weight"]
    before["lm_head.weight"] *= 2
    after["model.embed_tokens.weight"] = torch.ones(108, 64)
    after["model.norm.weight"] = after["model.norm.weight"].bfloat16()
    for layer in (0, 2, 3):
        after[f"model.layers.{layer}.self_attn.q_proj.weight"][0] += layer + 1
    diff = compare_parameters(before, after)
    assert f"{diff}\n" == (Path(__file__).parent / "golden/diff.txt").read_text(encoding="utf-8")
    assert json.loads(json.dumps(diff.to_dict()))["added"] == ["score.weight"]
    assert str(compare_parameters(before, before)) == "the same: 27 unchanged"


def test_a_prefix_that_was_ignored_is_mentioned():
    model = tiny_llama()
    assert compare_parameters(model, copy.deepcopy(model)).notes == ()
    assert "ignored state_dict in the names of the second" in str(
        compare_parameters(model, {"state_dict": tiny_llama()})
    )
    assert "ignored module in the names of the first" in str(compare_parameters(torch.nn.DataParallel(model), model))
    other = tiny_llama()
    other.model.layers[0] = torch.compile(other.model.layers[0])
    assert "ignored _orig_mod in the names of the second" in str(compare_parameters(model, other))


def test_the_model_is_found_where_load_weights_finds_it(tmp_path):
    model, trained = tiny_llama(), tiny_llama()
    trained.lm_head.weight.data += 1
    loss_of(trained).backward()
    (optimizer := torch.optim.Adam(trained.parameters(), lr=0)).step()
    state = {"optimizer": optimizer.state_dict(), "rng": torch.get_rng_state()}
    torch.save({"net": trained.state_dict(), **state}, tmp_path / "last.pt")
    sources = [open_checkpoint(tmp_path / "last.pt"), {"state_dict": {"module": trained}, **state}]
    for source in [*sources, torch.optim.swa_utils.AveragedModel(trained)]:
        for diff in compare_parameters(model, source), compare_parameters(source, model):
            assert (diff.changed, len(diff.unchanged), len(diff.rows)) == (("lm_head.weight",), 20, 21)
            assert diff.notes[-1].startswith(("not compared: optimizer, rng", "not compared: n_averaged"))
    assert compare_parameters(sources[0], {"model": model, "rng": state["rng"]}).changed == ("lm_head.weight",)


def test_a_head_beside_the_model_is_still_a_difference():
    diff = compare_parameters(tiny_llama().model, tiny_llama())
    assert (diff.added, len(diff.unchanged)) == (("lm_head.weight",), 20)


def test_key_chooses_between_a_model_and_its_average():
    model, average = tiny_llama(), tiny_llama()
    average.lm_head.weight.data += 1
    saved = {"model": tiny_llama(), "ema": average}
    with pytest.raises(ValueError, match="choose one of 'ema', 'model' with key="):
        compare_parameters(saved, model)
    assert len(compare_parameters(saved, model, key="model").unchanged) == 21  # though it has a child `model` too
    assert compare_parameters(model, saved, key="ema").changed == ("lm_head.weight",)
    assert len(compare_parameters(saved, saved, key="ema").rows) == 21
    with pytest.raises(ValueError, match="neither side has tensors under key='net'"):
        compare_parameters(saved, model, key="net")


def test_rename():
    before, after = {"backbone.w": torch.ones(2), "step": torch.ones(1)}, {"encoder.w": torch.zeros(2)}
    diff = compare_parameters(before, after, rename={"backbone": "encoder"})
    assert (diff.changed, diff.removed, diff.notes) == (("encoder.w",), ("step",), ())
    assert len(compare_parameters(before, after, rename={"backbone.w": "encoder.w"}.get).rows) == 1
    with pytest.raises(ValueError, match="rename has 'trunk'"):
        compare_parameters(before, after, rename={"trunk": "encoder"})


def test_tolerance():
    before = dict.fromkeys(["near", "far", "nan"], torch.zeros(2))
    after = {"near": torch.tensor([0, 0.25]), "far": torch.tensor([0, 0.5]), "nan": torch.tensor([0, math.nan])}
    diff = compare_parameters(before, after, tolerance=0.25)
    assert (diff.unchanged, diff.changed, diff.rows[0].largest_difference) == (("near",), ("far", "nan"), 0.25)
    with pytest.raises(ValueError, match="tolerance is -1"):
        compare_parameters(before, after, tolerance=-1)


def test_names_stay_text():
    diff = compare_parameters({}, {"<b>\x1b[2J": torch.ones(1)})
    assert ("<b>" in diff._repr_html_(), "\x1b" in str(diff)) == (False, False)


def test_what_has_no_values_is_refused(tmp_path):
    (model := tiny_llama()).save_pretrained(tmp_path)
    with pytest.raises(TypeError, match=r"after is a str; .*open_checkpoint"):
        compare_parameters(model, str(tmp_path))
    with pytest.raises(TypeError, match="before holds headers"):
        compare_parameters(read_headers(tmp_path), model)
    with pytest.raises(ValueError, match=r"in after, model\.embed_tokens\.weight is on the meta device"):
        compare_parameters(model, tiny_llama().to("meta"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_a_cast_that_overflows_or_underflows_is_a_change(dtype):
    limits = torch.finfo(dtype)
    usual = torch.linspace(-limits.max, limits.max, 10_001, dtype=torch.float64)
    tiny = torch.full((4,), limits.tiny * limits.eps / 4, dtype=torch.float64)
    overflowing = torch.cat([usual, usual[-1:] * 2])
    statuses = [row_of(values, values.to(dtype)).status for values in (usual, overflowing, tiny)]
    assert statuses == ["unchanged", "changed", "changed"]


def test_an_infinity_that_was_there_survives_a_cast():
    mask = torch.tensor([0.1, -math.inf, math.nan])
    assert row_of(mask, mask.half()).status == "unchanged"


def test_large_unsigned_integers():
    assert row_of(np.array([2**63], np.uint64), np.array([2**63 + 1], np.uint64)).status == "changed"


@pytest.mark.parametrize(
    "nest",
    [
        lambda x, y: {"a": {"b": x}, "a.b": y},
        lambda x, y: {"a.b": x, "a": {"b": y}},
        lambda x, y: {"state": {0: x, "0": y}},
        lambda x, y: {"a": [x], "a.0": y},
        lambda x, y: {"module.w": x, "module._orig_mod.w": y, "module.module.w": y},
    ],
)
def test_tensors_whose_names_collide_are_each_compared(nest):
    zero, one = torch.zeros(1), torch.ones(1)
    assert compare_parameters(nest(zero, one), dict(reversed(nest(zero, one).items()))).same
    for other in nest(one, one), nest(zero, zero), nest(one, zero):
        assert compare_parameters(nest(zero, one), other).changed


def test_nothing_that_holds_values_is_skipped():
    layers = [torch.nn.Linear(2, 2, bias=False) for _ in range(2)]
    assert compare_parameters({"model": layers[0]}, {"model": layers[1]}).changed == ("model.weight",)
    with pytest.raises(TypeError, match="in before, w is a SimpleNamespace of float32"):
        compare_parameters({"w": types.SimpleNamespace(shape=(1,), dtype="float32")}, {})
    with pytest.raises(ValueError, match="neither side has a tensor"):
        compare_parameters({"w": [1.0]}, {"w": [2.0]})


def test_a_state_dict_that_is_no_copy_is_pointed_out():
    model = torch.nn.Linear(2, 2)
    start = model.state_dict()
    model.bias.data += 1
    with pytest.warns(UserWarning, match="shares its memory with the model"):
        compare_parameters(start, model)


def test_names_that_collide_in_a_file(tmp_path):
    states = [{"a": {"b": torch.tensor([value])}, "a.b": torch.ones(1)} for value in (2.0, 3.0)]
    for number, state in enumerate(states):
        torch.save(state, tmp_path / f"{number}.pt")
    first, second = (open_checkpoint(tmp_path / f"{number}.pt") for number in range(2))
    diff = compare_parameters(first, second)
    assert (diff.changed, diff.unchanged) == (("a.b",), ("'a.b'",))
    assert compare_parameters(first, states[0]).same


def test_a_lone_element_with_a_stride():
    column = torch.ones(1, 2)[:, 0]
    assert compare_parameters({"w": column}, {"w": torch.tensor([math.nan])}).changed == ("w",)


def test_a_rename_may_swap_or_shift_names():
    before = {f"layers.{index}.weight": torch.tensor(float(index)) for index in range(2)}
    for shift in ({"0": "1", "1": "0"}, {"0": "1", "1": "2"}):
        after = {f"layers.{shift[str(index)]}.weight": torch.tensor(float(index)) for index in range(2)}
        assert compare_parameters(before, after, rename=shift).same


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch has no 4-bit floats")
def test_packed_4_bit_floats():
    before, after = ({"w": torch.full((4,), code, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)} for code in (1, 2))
    assert compare_parameters(before, after).changed == ("w",)
