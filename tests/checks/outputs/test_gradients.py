"""`compare_outputs(gradients=True)` on fused kernels, losses and unusual arguments."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.checks.outputs.test_compare_outputs import FAMILIES, IDS, Function, HalvedGradient, X, fused_port
from tests.support.models import tiny_llama
from toolkit.checks import compare_outputs
from toolkit.checks._outputs.fused import by_value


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
    assert compare_outputs(model, port, X, gradients=True).module.startswith("1.projections.")
    diff = compare_outputs(port, model, X, gradients=True)
    assert (diff.module, "fused or reordered" in str(diff)) == ("2.projections.0", True)


@pytest.mark.parametrize("seed", range(5))
def test_sums_by_value_keep_distances_in_any_arrangement(seed):
    torch.manual_seed(seed)
    weight, gradient, error = torch.randn(3, 90, 70)
    order = torch.randperm(weight.numel())
    pieces = zip(
        *(tensor.flatten()[order].chunk(3) for tensor in (weight.bfloat16(), gradient + error / 10)), strict=True
    )
    difference = sum(by_value(*piece, 2**-7) for piece in pieces) - by_value(weight, gradient, 2**-7)
    assert np.sqrt(np.square(difference).mean()) == pytest.approx(float(error.norm()) / 10, rel=0.4)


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
