"""`compare_outputs` on ports with another order of axes, casts of their own, or another split of a gradient."""

import copy

import pytest
import torch
from torch import nn
from transformers.models.bert.modeling_bert import BertAttention, BertConfig

from tests.checks.outputs.test_compare_outputs import IDS, Function, HalvedGradient, X
from tests.support.models import tiny_llama
from toolkit.checks import compare_outputs


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Encoder(nn.Module):
    def __init__(self, *, batch_first):
        super().__init__()
        self.embed, self.axes = nn.Linear(32, 32), (0, 0 if batch_first else 1)
        layers = (nn.TransformerEncoderLayer(32, 4, 48, activation="gelu", batch_first=batch_first) for _ in range(3))
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return self.layers(self.embed(x).transpose(*self.axes)).transpose(*self.axes)


@pytest.mark.parametrize("order", [1, -1])
def test_a_port_that_puts_the_sequence_first(order):
    model, port = Encoder(batch_first=True), Encoder(batch_first=False)
    port.load_state_dict(model.state_dict())
    pair = (model, port)[::order]
    assert compare_outputs(*pair, X, gradients=True).same
    port.layers[1].norm1.register_forward_pre_hook(lambda _, args: HalvedGradient.apply(*args))
    assert compare_outputs(*pair, X, gradients=True).module == "layers.1"
    port.layers[2].linear2.bias.data.zero_()
    assert compare_outputs(*pair, X).module == "layers.2.linear2"


def test_an_output_that_is_left_with_the_sequence_first():
    model = nn.Sequential(nn.Linear(32, 32), Function(torch.sin), nn.GELU())
    diff = compare_outputs(model, nn.Sequential(model[0], Function(lambda x: x.sin().transpose(0, 1)), model[2]), X)
    assert diff.module == "1"
    assert diff.symptoms[-1] == "a transposition: the same values, with the axes in another order"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("order", [1, -1])
def test_a_buffer_in_half_precision_is_a_bug_in_a_float32_model(dtype, order):
    model = tiny_llama()
    port = copy.deepcopy(model)
    port.model.rotary_emb.to(dtype)
    diff = compare_outputs(*(model, port)[::order], IDS)
    assert diff.module == "model.rotary_emb"
    assert "casts to a lower precision" in diff.notes[-1]


def test_a_cast_hides_no_earlier_bug():
    model = tiny_llama()
    port = copy.deepcopy(model)
    port.lm_head.register_forward_hook(lambda _, __, logits: logits.bfloat16().float())
    assert compare_outputs(model, port, IDS).module == "lm_head"
    port.model.layers[1].input_layernorm.variance_epsilon *= 2
    assert compare_outputs(model, port, IDS).module == "model.layers.1.input_layernorm"


def test_a_cast_is_rounding_if_both_models_have_one_or_it_is_under_autocast():
    def gelu(cast):
        return nn.Sequential(layer, Function(lambda x: cast(nn.functional.gelu, x).float()))

    layer = nn.Linear(32, 32)
    plain, early, late = gelu(lambda f, x: f(x)), gelu(lambda f, x: f(x.bfloat16())), gelu(lambda f, x: f(x).bfloat16())
    assert compare_outputs(early, late, X).same
    assert not compare_outputs(plain, late, X).same
    with torch.autocast("cpu", torch.bfloat16):
        assert compare_outputs(plain, late, X).same
    mixed = copy.deepcopy(plain)
    mixed[0].__class__ = type("Mixed", (nn.Linear,), {"forward": torch.autocast("cpu")(nn.Linear.forward)})
    assert compare_outputs(plain, mixed, X).same


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_a_scripted_model_that_differs(is_frozen, order):
    model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 4)).eval()
    port = copy.deepcopy(model)
    port[0].bias.data += 0.5
    port = torch.jit.freeze(torch.jit.script(port)) if is_frozen else torch.jit.script(port)
    assert compare_outputs(*(model, port)[::order], X).module == ""


def test_a_gradient_that_is_only_split_differently_is_not_blamed():
    class Experts(nn.Linear):
        def forward(self, x, share):
            return super().forward(x) * share

    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.experts = nn.Linear(32, 1), Experts(32, 32)

        def forward(self, x):
            return self.experts(x, self.router(x).sigmoid())

    class Inlined(Mixture):
        def forward(self, x):
            return self.experts.forward(x, self.router(x).sigmoid())

    model = nn.Sequential(nn.Linear(32, 32), Function(torch.clone), nn.Linear(32, 32), Mixture())
    port = copy.deepcopy(model)
    port[1], port[3].__class__ = Function(HalvedGradient.apply), Inlined
    assert compare_outputs(model, port, X, gradients=True).module == "1"


def test_a_gradient_that_is_three_percent_off_in_bfloat16():
    model = nn.Sequential(nn.Linear(32, 32), Function(torch.clone), nn.Linear(32, 32)).bfloat16()
    port = copy.deepcopy(model)
    port[1] = Function(lambda x: x + (x - x.detach()) / 32)
    assert compare_outputs(model, port, X, gradients=True).module == "1"


def test_a_layer_scale_that_is_subnormal_in_float16():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.branch, self.scale = nn.Linear(32, 32), nn.Parameter(torch.full((32,), 1e-6))

        def forward(self, x):
            return x + self.scale * self.branch(x)

    model = Scaled()
    assert compare_outputs(model, copy.deepcopy(model).half(), X, gradients=True).same


class BertLike(nn.Module):
    """Its projections are in two modules, and the second holds a norm too."""

    def __init__(self):
        super().__init__()
        self.attention = BertAttention(BertConfig(hidden_size=32, num_attention_heads=4, attn_implementation="sdpa"))

    def forward(self, x):
        return self.attention(x)[0]


class FusedBert(nn.Module):
    def __init__(self, bert, *, norm_first=False):
        super().__init__()
        self.fused, self.norm = nn.MultiheadAttention(32, 4, batch_first=True), nn.LayerNorm(32, 1e-12)
        self.norm_first = norm_first
        parts = bert.self.query, bert.self.key, bert.self.value
        self.fused.in_proj_weight.data = torch.cat([part.weight.data for part in parts])
        self.fused.in_proj_bias.data = torch.cat([part.bias.data for part in parts])
        self.fused.out_proj.load_state_dict(bert.output.dense.state_dict())

    def forward(self, x):
        y = self.norm(x) if self.norm_first else x
        y = x + self.fused(y, y, y, need_weights=False)[0]
        return y if self.norm_first else self.norm(y)


@pytest.mark.parametrize("bug", ["transposed", "no bias", "sequence first", "norm first"])
def test_a_correct_query_is_not_blamed_for_a_fused_attention(bug):
    model = BertLike()
    assert compare_outputs(model, FusedBert(model.attention), X).same
    port = FusedBert(model.attention, norm_first=bug == "norm first")
    port.fused.batch_first = bug != "sequence first"
    if bug == "transposed":
        port.fused.out_proj.weight.data = port.fused.out_proj.weight.data.T.contiguous()
    if bug == "no bias":
        port.fused.out_proj.bias.data.zero_()
    assert compare_outputs(model, port, X).module == "attention"


def test_a_wrapper_that_changes_the_logits():
    model = tiny_llama()
    plain, changed = (Function(lambda ids: model(ids).logits), Function(lambda ids: model(ids).logits.log_softmax(-1)))
    plain.model = changed.model = model
    assert compare_outputs(plain, changed, IDS).module == ""


def test_chaos_at_padded_positions_hides_no_bug():
    class Padded(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)

        def forward(self, x, attention_mask):
            y = self.first(x)
            return self.second(torch.where(attention_mask[..., None].bool(), y, (999 * y).sin()))

    model = Padded()
    inputs = {"x": torch.randn(2, 12, 32), "attention_mask": torch.arange(12) >= torch.tensor([[0], [6]])}
    port = copy.deepcopy(model).bfloat16()
    diff = compare_outputs(model, port, inputs)
    assert diff.same
    assert diff.notes[-1].startswith("padded positions were left out")
    port.second.weight.data.mul_(1.2)
    assert compare_outputs(model, port, inputs).module == "second"
