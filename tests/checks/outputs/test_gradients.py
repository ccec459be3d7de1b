"""`compare_outputs(gradients=True)` on fused kernels, losses and unusual arguments."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.checks.outputs.test_compare_outputs import (
    FAMILIES,
    IDS,
    Function,
    HalvedGradient,
    PreNormBlock,
    X,
    drop_the_key_biases,
    fused_port,
    reorder_queries_and_keys,
)
from tests.support.models import tiny_llama
from toolkit.checks import compare_outputs


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class ScaledWeightGradient(nn.Linear):
    """A kernel whose input gradient is right."""

    def forward(self, x):
        return F.linear(x, HalvedGradient.apply(self.weight), self.bias)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_weight_gradient_of_a_fused_projection(dtype):
    model, _ = FAMILIES["encoder"]()
    port = fused_port(model).to(dtype)
    for first, second in (model, port), (port, model):
        diff = compare_outputs(first, second, X, gradients=True)
        assert (diff.same, diff.notes) == (True, ())
    port[2].projections[0].__class__ = ScaledWeightGradient
    assert compare_outputs(model, port, X, gradients=True).module == "1"
    diff = compare_outputs(port, model, X, gradients=True)
    assert (diff.module, "hold the same weights" in str(diff)) == ("2", True)


class Experts(nn.Module):
    """Eight matrices in a list, or in one tensor as `arrange` makes it and `restore` reads it."""

    def __init__(self, weights, arrange=list, restore=list):
        super().__init__()
        self.restore, self.kernels = restore, [torch.clone] * len(weights)
        arranged = arrange(weights)
        self.weights = nn.ParameterList(arranged) if arrange is list else nn.Parameter(arranged.contiguous())

    def forward(self, x):
        weights = [kernel(weight) for kernel, weight in zip(self.kernels, self.restore(self.weights), strict=True)]
        return sum(0.3**index * F.linear(x, weight).tanh() for index, weight in enumerate(weights))


ARRANGEMENTS = {
    "stacked": (lambda w: w, list),
    "transposed": (lambda w: w.mT, lambda w: list(w.mT)),
    "concatenated": (lambda w: w.flatten(0, 1), lambda w: w.chunk(8)),
    "interleaved": (lambda w: w.transpose(0, 1).flatten(0, 1), lambda w: [w[index::8] for index in range(8)]),
    "side by side": (lambda w: torch.cat(list(w), 1), lambda w: w.chunk(8, 1)),
}


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_small_wrong_part_in_any_arrangement(arrangement, dtype):
    weights = torch.randn(8, 24, 32) / 6
    model, port = Experts(weights), Experts(weights, *ARRANGEMENTS[arrangement]).to(dtype)
    for wrong in None, random.Random(arrangement).randrange(4, 8):
        if wrong:
            port.kernels[wrong] = HalvedGradient.apply
        diff, reverse = compare_outputs(model, port, X, gradients=True), compare_outputs(port, model, X, gradients=True)
        differing = [row.tensor for row in diff.rows if row.status != "same"]
        assert (differing, diff.notes) == ([f"gradient of weights.{wrong}"] if wrong else [], ())
        assert reverse.same == (not wrong)


def test_a_weight_that_the_parent_gives_to_a_kernel():
    class FusedHead(nn.Module):
        def __init__(self, model, of_weight, of_input):
            super().__init__()
            self.model, self.lm_head, self.kernels = model.model, model.lm_head, (of_weight, of_input)

        def forward(self, ids):
            return F.linear(self.kernels[1](self.model(ids)[0]), self.kernels[0](self.lm_head.weight))

    model, halved = tiny_llama(), HalvedGradient.apply
    assert compare_outputs(model, FusedHead(model, halved, torch.clone), IDS, gradients=True).module == "lm_head"
    assert compare_outputs(model, FusedHead(model, torch.clone, halved), IDS, gradients=True).module == ""


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_changes_no_answer(is_reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = checkpoint(layer, x, use_reentrant=is_reentrant)
            return x

    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3)))
    port = Checkpointed(*copy.deepcopy(model))
    assert compare_outputs(port, model, X, gradients=True).notes == ()
    port[0].__class__ = ScaledWeightGradient
    assert [compare_outputs(*pair, X, gradients=True).module for pair in ((model, port), (port, model))] == ["0", "0"]


def test_gradients_that_underflow_in_float16_are_scaled():
    model = Function(lambda y: y.float().square().mean() / 1e5, nn.Linear(32, 32))
    diff = compare_outputs(model, copy.deepcopy(model).half(), X, gradients=True)
    assert (diff.same, diff.notes) == (True, ("some float16 gradients underflow unless the loss is scaled",))


@pytest.mark.parametrize("kernel", [torch.detach, HalvedGradient.apply])
def test_the_gradient_of_a_loss_beside_the_logits(kernel):
    model, batch = tiny_llama(), {"input_ids": IDS, "labels": IDS}
    assert compare_outputs(model, copy.deepcopy(model).bfloat16(), batch, gradients=True).same
    port = Function(lambda output: {"loss": kernel(output.loss), "logits": output.logits}, model)
    diff = compare_outputs(model, port, batch, gradients=True)
    assert (diff.module, diff.symptoms[0].startswith("only the gradient of loss")) == ("", True)


def test_modules_get_their_arguments_as_the_caller_made_them():
    class Collector(nn.Module):
        def forward(self, seen, x):
            seen.append(x.sin())
            return x

    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.collect, self.lstm = Collector(), nn.LSTM(32, 8, batch_first=True)

        def forward(self, x):
            self.collect(seen := [], x)
            return self.lstm(nn.utils.rnn.pack_padded_sequence(seen[0], [12, 7], batch_first=True))[0].data

    model = Packed()
    assert compare_outputs(model, copy.deepcopy(model), X, gradients=True).same


@pytest.mark.parametrize("rewrite", [drop_the_key_biases, reorder_queries_and_keys])
@pytest.mark.parametrize("is_new", [False, True])
def test_a_harmless_rewrite_has_the_same_gradients(rewrite, is_new):
    model = nn.Sequential(*(PreNormBlock() for _ in range(2)))
    for name, weight in model.named_parameters():
        weight.data *= not (is_new and name.endswith("bias"))
    port = copy.deepcopy(model)
    rewrite(port)
    assert compare_outputs(model, port, X, gradients=True).same


def test_weights_that_were_fused_and_kept_are_no_difference():
    model, _ = FAMILIES["encoder"]()
    port = fused_port(model)
    for block, original in zip(port[1:], model, strict=True):
        block.unused = copy.deepcopy(original.projections)
    assert [compare_outputs(*pair, X, gradients=True).same for pair in ((model, port), (port, model))] == [True] * 2


@pytest.mark.parametrize("first_dtype", [torch.float32, torch.float16])
def test_a_loss_scale_that_overflows_hides_no_bug(first_dtype):
    layer = nn.Linear(32, 32)
    right, wrong = (
        Function(lambda y, f=f: 100 * f(y), copy.deepcopy(layer)) for f in (torch.clone, HalvedGradient.apply)
    )
    diff = compare_outputs(right.to(first_dtype), wrong.half(), X, gradients=True)
    assert (diff.same, "0.5 times" in str(diff)) == (False, True)
