"""`compare_outputs` on the operators and data structures of detection, graphs, audio and diffusion."""

import copy
import dataclasses
import types

import pytest
import torch
from torch import distributions, nn

from tests.checks.outputs.test_compare_outputs import Function, HalvedGradient
from tests.testing.test_settings import python
from toolkit.checks import compare_outputs


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Detector(nn.Module):
    """Its scores are all tied, as in a blank part of an image."""

    def __init__(self, rank):
        super().__init__()
        self.rank, self.score, self.corner, self.finish = rank, nn.Linear(8, 1), nn.Linear(8, 2), nn.Identity()

    def forward(self, x):
        corners = 100 * self.corner(x)
        boxes = torch.cat([corners, corners + 30], 1)
        return self.finish(boxes[self.rank(boxes, self.score(x.new_ones(x.shape)).flatten())])


@pytest.mark.parametrize("suppresses", [False, True])
def test_tied_scores_neither_hide_a_bug_nor_make_one(suppresses):
    nms = suppresses and pytest.importorskip("torchvision").ops.nms

    def rank(boxes, scores):
        return nms(boxes, scores, 0.5) if nms else scores.argsort(descending=True)

    model, x = Detector(rank), torch.randn(50, 8)
    port = copy.deepcopy(model).double()
    assert compare_outputs(model, port, x).same
    port.finish = Function(lambda boxes: boxes + 0.1)
    assert not compare_outputs(model, port, x).same


def test_sorting_the_other_way_is_no_tie():
    ascending, descending = (Function(lambda x, way=way: x.sort(descending=way).values) for way in (False, True))
    assert not compare_outputs(ascending, descending, torch.randn(4, 32)).same


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("operator", ["index_add", "scatter_add"])
def test_a_long_sum_in_another_order(operator, seed):
    def readout(order):
        index = graphs[order] if operator == "index_add" else graphs[order, None].expand(-1, 16)
        return Function(lambda nodes: getattr(nodes.new_zeros(4, 16), operator)(0, index, nodes[order]))

    torch.manual_seed(seed)
    graphs, nodes = torch.randint(4, (40_000,)), torch.rand(40_000, 16)
    model, port = readout(torch.arange(40_000)), readout(torch.randperm(40_000))
    assert compare_outputs(model, port, nodes).same
    assert not compare_outputs(model, readout(torch.arange(39_990)), nodes).same


class Graph(nn.Linear):
    def forward(self, graph):
        return graph.edges @ super().forward(graph.nodes)


BATCHES = [dataclasses.make_dataclass("Batch", ["nodes", "edges"], slots=slots) for slots in (False, True)]


@pytest.mark.parametrize("kind", [*BATCHES, types.SimpleNamespace])
@pytest.mark.parametrize("layout", [torch.Tensor.clone, torch.Tensor.to_sparse])
def test_tensors_in_an_object_take_each_models_dtype(kind, layout):
    model, graph = Graph(8, 4), kind(nodes=torch.randn(10, 8), edges=layout(torch.eye(10)))
    assert compare_outputs(model, copy.deepcopy(model).double(), graph, gradients=True).same
    assert graph.nodes.dtype is graph.edges.dtype is torch.float32


def test_complex_inputs_take_each_models_precision():
    model, port = nn.Linear(4, 4, dtype=torch.cfloat), nn.Linear(4, 4, dtype=torch.cdouble)
    port.load_state_dict(model.state_dict())
    assert compare_outputs(model, port, torch.randn(8, 4, dtype=torch.cfloat)).same


def test_unix_times_stay_in_float64():
    def series(cast):
        return nn.Sequential(Function(lambda times: cast(times).diff(dim=1).float()), head)

    head, times = nn.Linear(1, 4), 1.7e9 + 10 * torch.rand(2, 20, 1, dtype=torch.float64).cumsum(1)
    assert compare_outputs(series(torch.clone), series(lambda times: times - 1e9), times).same
    assert compare_outputs(series(torch.clone), series(torch.Tensor.float), times).module == "0"


@pytest.mark.parametrize(
    "settings", [{"mode": "bilinear"}, {"mode": "bicubic"}, {"mode": "bicubic", "antialias": True}]
)
def test_a_resize_rounds_its_coordinates(settings):
    def resized(**more):
        return Function(lambda images: nn.functional.interpolate(images, (224, 224), **settings, **more))

    model, images = nn.Sequential(resized(), nn.Conv2d(3, 4, 3)), torch.rand(1, 3, 300, 400)
    assert compare_outputs(model, copy.deepcopy(model).double(), images).same
    assert compare_outputs(model, nn.Sequential(resized(align_corners=True), model[1]), images).module == "0"


@pytest.mark.parametrize(
    "policy",
    [
        lambda x: (distributions.Categorical(logits=x), x.new_ones(1)),
        lambda x: distributions.Independent(distributions.Normal(x, x.exp()), 1),
        lambda x: distributions.Normal(x, 0.5).rsample(),
        lambda x: distributions.Normal(x, 0.5).sample(),
    ],
)
def test_a_policy_that_returns_a_distribution_or_a_sample(policy):
    model, states = nn.Sequential(nn.Linear(8, 4), Function(policy)), torch.randn(64, 8)
    port = copy.deepcopy(model).double()
    assert compare_outputs(model, port, states, gradients=True).same
    port[0].bias.data[0] += 0.01
    assert compare_outputs(model, port, states).module == "0"


class Top1(nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.choose, self.router = choose, nn.Linear(32, 4)
        self.experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))

    def forward(self, x):
        chosen, result = self.choose(self.router(x)), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            result[chosen == number] = expert(x[chosen == number])
        return result


@pytest.mark.parametrize("choose", [lambda x: x.argmax(-1), lambda x: x.min(1, keepdim=True).indices.flatten()])
def test_top_1_routing_in_bfloat16(choose):
    model, tokens = nn.Sequential(Top1(choose), Top1(choose)), torch.randn(2000, 32)
    port = copy.deepcopy(model).bfloat16()
    assert not choose(model[0].router(tokens)).equal(choose(port[0].router(tokens.bfloat16())))
    diff = compare_outputs(model, port, tokens, gradients=True)
    assert diff.same
    assert diff.outputs[0].error < 0.01
    port[1].experts[2].weight.data *= 1.2
    assert compare_outputs(model, port, tokens).module == "1.experts.2"


def test_a_packed_sequence_is_one_argument():
    model, packed = nn.GRU(8, 4), nn.utils.rnn.pack_sequence([torch.randn(5, 8), torch.randn(3, 8)])
    assert compare_outputs(model, copy.deepcopy(model).double(), packed).same


def test_weights_that_are_stored_in_another_dtype_than_they_are_used_in():
    class Upcasting(nn.Sequential):
        dtype = torch.float32

        def forward(self, x):
            return self[1](nn.functional.linear(x, self[0].weight.float()))

    model = Upcasting(nn.Linear(8, 8, bias=False), nn.LayerNorm(8)).bfloat16().float()
    port = copy.deepcopy(model)
    port[0].bfloat16()
    assert compare_outputs(model, port, torch.randn(16, 8)).same


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [(torch.fft.fft, torch.abs), (lambda x: types.SimpleNamespace(images=x * 2), lambda batch: batch.images + 1)],
)
def test_a_module_that_returns_complex_numbers_or_an_object_is_named(wrap, unwrap):
    model = nn.Sequential(Function(wrap), Function(unwrap), nn.Linear(16, 4))
    port = nn.Sequential(Function(lambda x: wrap(x * 1.01)), *model[1:])
    assert compare_outputs(model, port, torch.randn(8, 16)).module == "0"


def test_a_wrong_gradient_in_place_of_an_in_place_activation():
    model = nn.Sequential(nn.Linear(8, 8), nn.SiLU(inplace=True), nn.Linear(8, 8))
    port = nn.Sequential(model[0], Function(lambda x: HalvedGradient.apply(nn.functional.silu(x))), model[2])
    assert compare_outputs(model, port, torch.randn(16, 8), gradients=True).module == "1"


def test_a_switch_that_did_no_harm_in_an_earlier_layer_is_no_symptom():
    model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.LayerNorm(8))
    port = copy.deepcopy(model)
    model[0].is_fused = model[2].is_fused = False
    port[0].is_fused = port[2].is_fused = True
    port[2].eps = 0.1
    symptoms = compare_outputs(model, port, torch.randn(16, 8)).symptoms
    assert [symptom.split()[0] for symptom in symptoms if "first model" in symptom] == ["eps"]


def test_an_overwritten_view_raises_torchs_error_and_does_not_hang():
    code = """
import torch
from toolkit.checks import compare_outputs

class Recurrent(torch.nn.Linear):
    def forward(self, x):
        state = torch.zeros(4, 8, 2)
        state[..., 0] = output = state[..., 0] * super().forward(x)
        return output

try:
    compare_outputs(*[Recurrent(8, 8)] * 2, torch.randn(4, 8), gradients=True)
except RuntimeError as error:
    print(error)
"""
    assert "modified by an inplace operation" in python("-c", code).stdout
