"""Each printout against its file in `golden/`."""

import contextlib
import io
import math
import pickle
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from toolkit import params

HERE = Path(__file__).parent


def block():
    experts = nn.ModuleList(nn.Linear(16, 16, bias=False) for _ in range(4))
    layers = nn.ModuleDict({"norm": nn.PReLU(16), "attention": nn.Linear(16, 48), "experts": experts})
    layers.top_k = 1
    return layers


def model():
    """Tied, partly frozen, of two dtypes, with experts, a buffer and a packed weight; no value is random."""
    net = nn.ModuleDict({"embed": nn.Embedding(100, 16), "layers": nn.ModuleList(block() for _ in range(3))})
    net["head"] = nn.Linear(16, 100, bias=False)
    net.head.weight = net.embed.weight
    net.layers[1].attention.requires_grad_(False).bfloat16()
    net.register_buffer("positions", torch.zeros(512))
    for number, parameter in enumerate(net.parameters(), start=1):
        parameter.data.fill_(number / 8)
        if parameter.requires_grad:
            parameter.grad = torch.full_like(parameter, -number / 32)
    net.codes = nn.Parameter(torch.zeros(8, 2, dtype=torch.uint8), requires_grad=False)
    return net


def faulty_model():
    net = model()
    for layer in net.layers:
        layer.experts[3].weight.grad = None
    net.layers[0].norm.weight.grad[0] = math.nan
    net.layers[1].norm.weight.grad[0] = math.inf
    net.layers[2].norm.weight.grad.zero_()
    return net


def frozen_late():
    net = model()
    net.layers[2].requires_grad_(False)
    return net


def optimizers():
    """Two optimizers that between them lack a norm, share a bias, and hold frozen weights and a stranger."""
    net = model()
    matrices = [parameter for parameter in net.layers.parameters() if parameter.ndim == 2]
    vectors = [net.layers[0].norm.weight, net.layers[1].norm.weight, net.layers[0].attention.bias]
    adam = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], lr=3e-4)
    rest = [net.embed.weight, net.layers[0].attention.bias, net.layers[2].attention.bias, nn.Parameter(torch.ones(1))]
    return params.optimizer_report(net, [adam, torch.optim.SGD(rest, lr=0.1)])


PRINTOUTS = {
    "optimizers": lambda: print(optimizers()),
    "gradients_of_frozen_weights": lambda: print(params.gradient_report(frozen_late())),
    "count": lambda: print(params.count_parameters(model())),
    "trainable_line": lambda: params.print_trainable_params(model()),
    "trainable_patterns": lambda: params.pretty_print_trainable_parameters(model()),
    "tree": lambda: print(params.display_parameters(model())[0]),
    "tree_of_a_state_dict": lambda: print(params.display_parameters(model().state_dict(), max_level=2)[0]),
    "summary": lambda: params.summary(model(), sys.stdout),
    "summary_with_statistics": lambda: params.summary(model(), sys.stdout, stats=True),
    "gradients": lambda: print(params.gradient_report(model())),
    "gradients_with_faults": lambda: print(params.gradient_report(faulty_model())),
}
RESULTS = {
    "ParameterCount": lambda: params.count_parameters(model()),
    "LayerNode": lambda: params.display_parameters(model())[1],
    "GradientReport": lambda: params.gradient_report(faulty_model()),
    "GradientRow": lambda: params.gradient_report(model()).rows[0],
}


def printed(name):
    with contextlib.redirect_stdout(io.StringIO()) as stream:
        PRINTOUTS[name]()
    return stream.getvalue()


@pytest.mark.parametrize("name", PRINTOUTS)
def test_printouts(name):
    assert printed(name) == (HERE / f"golden/{name}.txt").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", RESULTS)
def test_results_survive_pickling(name):
    result = RESULTS[name]()
    loaded = pickle.loads(pickle.dumps(result))
    assert (str(loaded), loaded.to_dict()) == (str(result), result.to_dict())
