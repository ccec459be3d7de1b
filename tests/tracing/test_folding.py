"""One layer of each kind stands for the others, and the count is that of running them all."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.flops.reference import TINY_LLAMA, TRANSFORMERS_5
from tests.support.models import tiny_llama
from tests.tracing.tracing import trace_of
from toolkit.flops import estimate_flops, trace_flops


def layers_run(trace):
    names = dict.fromkeys(segment.layer for segment in trace.segments if segment.layer)
    skipped = {segment.layer for segment in trace.segments if segment.layer != segment.traced_layer}
    return [index for index, name in enumerate(names) if name not in skipped]


DEEP = TINY_LLAMA | {"num_hidden_layers": 12}
MIXTURE = {"moe_intermediate_size": 8, "num_experts": 4, "num_experts_per_tok": 2, "mlp_only_layers": [0, 1, 2, 3, 4]}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (DEEP, [0, 1, 11]),
        (DEEP | {"num_hidden_layers": 100}, [0, 1, 99]),
        (DEEP | {"model_type": "gemma2", "sliding_window": 4, "head_dim": 8}, [0, 1, 2, 11]),
        pytest.param(
            DEEP | MIXTURE | {"model_type": "qwen3_moe"},
            [0, 1, 4, 5, 11],
            marks=pytest.mark.skipif(not TRANSFORMERS_5, reason="transformers 4 returns each router's logits"),
        ),
        ({"model_type": "t5", "num_layers": 6, "num_decoder_layers": 6}, [0, 1, 5, 6, 7, 11]),
    ],
    ids=["llama", "deeper", "alternating windows", "dense then mixture", "two stacks"],
)
def test_one_layer_of_each_kind_runs(values, expected):
    assert layers_run(trace_of(values, 8)) == expected
    assert trace_flops(values, 8).total == estimate_flops(values, 8).total


class Block(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.layer_idx, self.linear = index, nn.Linear(4, 4)

    def forward(self, x, *_):
        return self.linear(x)


class ActsOnItsIndex(Block):
    def forward(self, x):
        return self.linear(self.linear(x) if self.layer_idx % 3 == 0 else x)


class LooksUpItsIndex(Block):
    def forward(self, x):
        return self.linear(self.linear(x) if [0, 0, 0, 1, 0, 1, 1, 0, 0][self.layer_idx] else x)


class DividesItsIndex(Block):
    def forward(self, x):
        return self.linear(self.linear(x) if self.layer_idx // 5 else x)


class LeavesALoss(Block):
    def forward(self, x):
        self.loss = x @ x.T
        return self.linear(x)


class Stack(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        self.layers = nn.ModuleList(block(index) for index in range(9))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class WorksBetweenLayers(Stack):
    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x) @ torch.ones(4, 4, device=x.device)
        return x


class CheckpointsFromOutside(Stack):
    reentrant = False

    def forward(self, x):
        x = self.layers[0](x)
        for layer in self.layers[1:]:
            x = checkpoint(layer, x, use_reentrant=self.reentrant)
        return x


class CheckpointsReentrantly(CheckpointsFromOutside):
    reentrant = True


class StopsEarly(Stack):
    def forward(self, x):
        states = []
        for layer in self.layers:
            states.append(x := layer(x))
        return states[5]


class SumsLosses(Stack):
    def forward(self, x):
        return super().forward(x).sum() + sum(layer.loss.sum() for layer in self.layers)


class ReturnsScores(Block):
    def forward(self, x):
        return self.linear(x), x @ x.T


class UsesScores(Stack):
    def forward(self, x):
        total = 0
        for layer in self.layers:
            x, scores = layer(x)
            total = total + scores.sum()
        return x.sum() + total


def half_frozen():
    model = Stack()
    model.layers[:4].requires_grad_(False)
    return model


@pytest.mark.parametrize(
    "make",
    [
        Stack,
        half_frozen,
        WorksBetweenLayers,
        CheckpointsFromOutside,
        CheckpointsReentrantly,
        StopsEarly,
        lambda: Stack(ActsOnItsIndex),
        lambda: Stack(LooksUpItsIndex),
        lambda: Stack(DividesItsIndex),
        lambda: UsesScores(ReturnsScores),
        lambda: SumsLosses(LeavesALoss),
    ],
)
def test_any_loop_over_layers_counts_as_torch_counts_it(make):
    with FlopCounterMode(display=False) as counter:
        make()(torch.ones(3, 4)).sum().backward()
    assert trace_flops(make().to("meta"), inputs=torch.ones(3, 4)).total == counter.get_total_flops()


def test_the_layers_are_as_they_were():
    model = Stack().to("meta")
    before = [(type(module), list(vars(module))) for module in model.modules()]
    assert layers_run(trace_of(model, torch.ones(3, 4))) == [0, 1, 8]
    assert [(type(module), list(vars(module))) for module in model.modules()] == before


def test_a_live_model_with_adapters_is_folded():
    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(tiny_llama(num_hidden_layers=8), peft.LoraConfig(r=2, target_modules="all-linear"))
    assert any(segment.layer != segment.traced_layer for segment in trace_of(adapted, 2).segments)
