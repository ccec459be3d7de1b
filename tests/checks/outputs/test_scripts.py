"""`compare_outputs` on TorchScript. The truth is what it says of the eager model that was scripted."""

import copy
import io

import pytest
import torch
from torch import nn

from toolkit.checks import compare_outputs

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

IDS = torch.randint(50, (12, 3), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def loaded(model):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(model), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def traced(model):
    return torch.jit.trace(model, IDS, check_trace=False)


def frozen(model):
    return torch.jit.freeze(torch.jit.script(model))


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(16, 16, bias=False)
        self.is_detached = False

    def forward(self, x):
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        return x + nn.functional.linear(x, self.weight.detach() if self.is_detached else self.weight)


def network(depth=3):
    return nn.Sequential(nn.Embedding(50, 16), *(Layer() for _ in range(depth))).eval()


@pytest.mark.parametrize("export", [torch.jit.script, traced, loaded])
@pytest.mark.parametrize("order", [1, -1])
def test_gradients_inside_a_script_are_compared(export, order):
    model = network()
    port = copy.deepcopy(model)
    diff = compare_outputs(*(model, export(port))[::order], IDS, gradients=True)
    assert (diff.same, diff.notes) == (True, ())
    port[2].is_detached = True
    script = export(port)
    assert not compare_outputs(*(model, script)[::order], IDS, gradients=True).same
    assert all(weight.grad is None for weight in [*model.parameters(), *script.parameters()])
    assert torch.allclose(script(IDS), model(IDS), atol=1e-5)


@pytest.mark.parametrize("export", [torch.jit.script, traced, frozen])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_inside_a_script_is_measured(export, dtype):
    model = network(24)
    port = copy.deepcopy(model).to(dtype)
    assert compare_outputs(model, export(port), IDS).same
    port[9].weight.data.mul_(2)
    assert not compare_outputs(model, export(port), IDS).same


def test_a_script_inside_an_eager_model_is_named():
    model = network()
    port = copy.deepcopy(model)
    port[2].weight.data.mul_(2)
    port[2] = torch.jit.script(port[2])
    assert compare_outputs(port, model, IDS).module == "2"


def test_a_frozen_attention():
    model = nn.TransformerEncoderLayer(8, 2, 16).eval()
    assert compare_outputs(model, frozen(model), torch.randn(5, 2, 8)).same


@pytest.mark.parametrize("export", [torch.jit.script, loaded])
def test_an_lstm_which_holds_its_weights_twice(export):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.rnn = nn.Embedding(50, 16), nn.LSTM(16, 16)

        def forward(self, ids):
            return self.rnn(self.embed(ids))[0]

    model = Tagger()
    diff = compare_outputs(model, export(copy.deepcopy(model)), IDS, gradients=True)
    assert (diff.same, diff.notes) == (True, ())


def test_a_script_that_was_loaded_in_inference_mode():
    with torch.inference_mode():
        script = loaded(model := network())
        assert compare_outputs(model, script, IDS, gradients=True).same
