"""`compare_outputs`, against bugs that the tests put in known places, and against pairs that are one function."""

import collections
import copy
import dataclasses
import functools
import json
import random

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

from tests.support.models import tiny_llama
from toolkit.checks import compare_outputs
from toolkit.checks._outputs.sketch import sketch_of
from toolkit.errors import UnsupportedModelError

IDS = torch.randint(3, 100, (2, 16), generator=torch.Generator().manual_seed(0))
X = torch.randn(2, 12, 32, generator=torch.Generator().manual_seed(0))


def language_model(kind, **settings):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(kind, vocab_size=100, initializer_range=0.2, **sizes | settings)
    return transformers.AutoModelForCausalLM.from_config(config), IDS


def convnet():
    def stage(width):
        return nn.Sequential(nn.Conv2d(width, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True))

    return nn.Sequential(stage(3), stage(8), nn.Flatten(), nn.Dropout(), nn.Linear(128, 20)), torch.randn(4, 3, 8, 8)


FAMILIES = {
    "qwen2": lambda: language_model("qwen2", num_key_value_heads=2),
    "neox": lambda: language_model("gpt_neox"),
    "mixtral": lambda: language_model("mixtral", num_key_value_heads=2, num_local_experts=8),
    "convnet": convnet,
    "encoder": lambda: (nn.Sequential(*(Block(fused=False) for _ in range(3))), X),
}


class Block(nn.Module):
    """Attention and an MLP, with separate projections, or with one whose heads are interleaved."""

    def __init__(self, fused):
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.projections = nn.ModuleList([nn.Linear(32, 96)] if fused else [nn.Linear(32, 32) for _ in "qkv"])
        self.out, self.mlp = nn.Linear(32, 32), nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, x):
        normed = self.norm(x)
        heads = torch.cat([layer(normed).unflatten(-1, (4, -1)) for layer in self.projections], -1).transpose(1, 2)
        x = x + self.out(F.scaled_dot_product_attention(*heads.chunk(3, -1)).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def fused_port(model):
    """The same function under other names."""
    port = nn.Sequential(nn.Identity(), *copy.deepcopy(model))
    for block in port[1:]:
        fused = nn.Linear(32, 96)
        for name, value in fused.named_parameters():
            value.data = torch.cat([getattr(p, name).unflatten(0, (4, 8)) for p in block.projections], 1).flatten(0, 1)
        block.projections = nn.ModuleList([fused])
    return port


class Function(nn.Module):
    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner = function, inner or nn.Identity()

    def forward(self, *args, **kwargs):
        return self.function(self.inner(*args, **kwargs))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_bug_at_any_depth_is_named(family):
    model, inputs = FAMILIES[family]()
    layers = [name for name, module in model.named_modules() if type(module) in (nn.Linear, nn.Conv2d, nn.LayerNorm)]
    draw = random.Random(family)
    for dtype, size in (torch.float32, 1e-3), (torch.float32, 1), (torch.bfloat16, 3):
        faulty, name = copy.deepcopy(model), draw.choice(layers)
        weight = faulty.get_submodule(name).weight.data
        weight += size * weight.abs().mean() * torch.randn_like(weight)
        assert compare_outputs(model, Function(lambda output: output, faulty.to(dtype)), inputs).module == name


@pytest.mark.parametrize("family", FAMILIES)
def test_another_dtype_is_no_difference(family):
    model, inputs = FAMILIES[family]()
    assert compare_outputs(copy.deepcopy(model).half(), model, inputs).same
    diff = compare_outputs(model, copy.deepcopy(model).bfloat16(), inputs, gradients=True)
    assert diff.same, diff


def test_the_figures_agree_with_the_real_ones():
    model = tiny_llama()
    rounded = copy.deepcopy(model).bfloat16()
    exact = model(IDS).logits
    error = ((rounded(IDS).logits - exact).norm() / exact.norm()).item()
    (row,) = compare_outputs(model, rounded, IDS).outputs
    assert row.error == pytest.approx(error, rel=0.2)
    assert error < row.rounding < 3 * error


def test_eager_attention_is_sdpa():
    inputs = {"input_ids": IDS, "attention_mask": (torch.arange(16) < torch.tensor([[16], [9]])).long(), "labels": IDS}
    assert compare_outputs(tiny_llama(), tiny_llama(attn_implementation="eager"), inputs, gradients=True).same


def test_a_port_with_fused_projections():
    model, _ = FAMILIES["encoder"]()
    port = fused_port(model)
    assert compare_outputs(model, port, X).same
    port[2].projections[0].bias.data[16:24] = port[2].projections[0].bias.data[40:48] = 0  # of the values
    diff = compare_outputs(model, port, X)
    assert (diff.module, "bias" in diff.symptoms[0]) == ("1.projections.2", True)
    assert compare_outputs(port, model, X).module == "2.projections.0"


def test_a_difference_that_cancels_out_is_not_blamed():
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 32))
    other = copy.deepcopy(model)
    other[0].weight.data *= 4
    other[0].bias.data *= 4
    other[2].weight.data /= 4
    assert compare_outputs(model, other, X).same
    other[3].eps = 1e-4
    diff = compare_outputs(model, other, X)
    assert (diff.module, diff.symptoms[-1]) == ("3", "eps is 1e-05 in the first model and 0.0001 in the second")


@pytest.mark.parametrize("offset", [3, 10, 30, 100])
def test_an_offset_that_cancels_out_and_makes_rounding_coarser(offset):
    plain = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 32))
    shifted = copy.deepcopy(plain)
    shifted[0].bias.data += offset
    assert compare_outputs(plain, shifted, X).same
    assert compare_outputs(shifted, plain, X).same


class PreNormBlock(Block):
    def __init__(self):
        super().__init__(fused=False)
        self.second_norm, self.attend = nn.LayerNorm(32), F.scaled_dot_product_attention

    def forward(self, x):
        normed = self.norm(x)
        x = x + self.out(self.attend(*(layer(normed) for layer in self.projections)))
        return x + self.mlp(self.second_norm(x))


def centre_the_residual_stream(model):
    for layer in [model[0], *(layer for block in model[1:-1] for layer in (block.out, block.mlp[2]))]:
        layer.weight.data -= layer.weight.mean(0)
        layer.bias.data -= layer.bias.mean()


def drop_the_key_biases(model):
    for block in model[1:-1]:
        block.projections[1].bias.data.zero_()


def reorder_queries_and_keys(model):
    for block in model[1:-1]:
        for weight in block.projections[:2].parameters():
            weight.data = weight.data.flip(0)


@pytest.mark.parametrize("rewrite", [centre_the_residual_stream, drop_the_key_biases, reorder_queries_and_keys])
@pytest.mark.parametrize(
    ("bug", "module"),
    [
        (lambda model: model[3].mlp[2].bias.data.zero_(), "3.mlp.2"),
        (lambda model: setattr(model[2].mlp[1], "approximate", "tanh"), "2.mlp.1"),
        (lambda model: setattr(model[2], "attend", functools.partial(model[2].attend, is_causal=True)), "2"),
        (lambda model: [each.data.mul_(4) for each in model[0].parameters()], "0"),  # which the first norm hides
    ],
)
def test_a_bug_behind_a_harmless_rewrite(rewrite, bug, module):
    model = nn.Sequential(nn.Linear(32, 32), *(PreNormBlock() for _ in range(3)), nn.LayerNorm(32))
    other = copy.deepcopy(model)
    rewrite(other)
    assert compare_outputs(model, other, X).same
    bug(other)
    assert compare_outputs(model, other, X).module == compare_outputs(other, model, X).module == module


def test_a_rewrite_that_hides_a_faint_bug_is_said_to_cancel_out():
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8, bias=False))
    other = nn.Sequential(copy.deepcopy(model[0]), nn.GELU("tanh"), copy.deepcopy(model[2]))
    for weight, dim in (other[0].weight, 0), (other[0].bias, 0), (other[2].weight, 1):
        weight.data = weight.data.flip(dim)
    assert "cancels out later" in compare_outputs(model, other, X).notes[0]


@pytest.mark.parametrize("seed", range(3))
def test_ties_are_broken_alike_among_experts_in_another_order(seed):
    torch.manual_seed(seed)

    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.experts = nn.Parameter(torch.randn(4, 32) / 300), nn.Parameter(torch.randn(4, 32))

        def forward(self, x):
            scores, chosen = (x @ self.router.T).softmax(-1).topk(2)
            return (scores[..., None] * self.experts[chosen]).sum(-2)

    model = Mixture()
    other = copy.deepcopy(model).bfloat16()
    for weight in other.parameters():
        weight.data = weight.data[[2, 0, 3, 1]]
    assert compare_outputs(model, other, torch.randn(200, 32)).same


@pytest.mark.parametrize(
    ("right", "wrong"),
    [(lambda x: x.argmax(-1), lambda x: x.argmin(-1)), (torch.fft.rfft, lambda x: torch.fft.rfft(x, norm="ortho"))],
)
def test_a_child_that_returns_no_floats_is_named(right, wrong):
    layer = nn.Linear(32, 32)
    assert (
        compare_outputs(nn.Sequential(layer, Function(right)), nn.Sequential(layer, Function(wrong)), X).module == "1"
    )


def test_what_was_let_pass_is_noted():
    layer = nn.Linear(32, 32)
    assert "[2, 12, 32] and [24, 32]" in compare_outputs(layer, Function(lambda y: y.flatten(0, 1), layer), X).notes[0]
    autocast = Function(torch.autocast("cpu", torch.bfloat16)(layer.forward))
    assert "counts as rounding" in compare_outputs(layer, autocast, X).notes[0]
    assert not compare_outputs(layer, copy.deepcopy(layer).half(), X, gradients=True).notes
    layer.weight.register_hook(lambda gradient: 2 * gradient)
    assert "register_hook" in compare_outputs(layer, layer, X, gradients=True).notes[0]


def test_batch_norm_folded_into_the_convolution():
    model, images = convnet()
    torch.optim.swa_utils.update_bn([images], model)
    folded = copy.deepcopy(model).eval()
    for stage in folded[:2]:
        stage[0], stage[1] = nn.utils.fuse_conv_bn_eval(stage[0], stage[1]), nn.Identity()
    assert compare_outputs(model, folded, images).same
    folded[4].bias.data += 0.01
    assert compare_outputs(model, folded, images).module == "4"


def test_a_bias_that_came_from_folding_is_not_called_missing():
    plain = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)).eval()
    images = torch.randn(4, 3, 8, 8) + 1
    torch.optim.swa_utils.update_bn([images], plain)
    folded = nn.Sequential(nn.utils.fuse_conv_bn_eval(*plain))
    lacking = copy.deepcopy(folded)
    lacking[0].bias = None
    assert "the bias is missing" in str(compare_outputs(folded, lacking, images))
    folded[0].padding_mode = "reflect"
    diff = compare_outputs(folded, plain, images)
    assert (diff.module, "bias" in str(diff)) == ("0", False)


def test_models_that_were_exported_or_made_in_inference_mode():
    model, images = convnet()
    assert compare_outputs(model, torch.export.export(model.eval(), (images,)).module(), images).same
    with torch.inference_mode():
        other = copy.deepcopy(model)
        assert compare_outputs(model, other, images.clone()).same
        assert compare_outputs(model, other, images.clone(), gradients=True).same


def test_a_merge_in_bfloat16_that_loses_the_adapter():
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, lora_alpha=1e-3)
    tuned = peft.get_peft_model(tiny_llama().bfloat16().float(), config)
    assert compare_outputs(tuned, copy.deepcopy(tuned).merge_and_unload(), IDS).same
    merged = copy.deepcopy(tuned).merge_and_unload().bfloat16().float()
    assert compare_outputs(tuned, merged, IDS).module == "base_model.model.model.layers.0.self_attn.v_proj"


LATE = (torch.arange(12) >= 5)[:, None]


@pytest.mark.parametrize(
    ("bug", "words"),
    [
        (lambda x: x * 0.125, "the second is 0.125 times the first"),
        (lambda x: x * 1.0002, "the second is 1.0002 times the first"),
        (lambda x: x + torch.linspace(0, 1, 32), "missing or wrong bias"),
        (lambda x: x.roll(3, -1), "the same features in another order"),
        (lambda x: x.transpose(1, 2).reshape(x.shape), "a transposition or a permutation"),
        (lambda x: x.transpose(1, 2), "a transposition: "),
        (lambda x: x.transpose(0, 1), "a transposition: "),
        (lambda x: x.log_softmax(-1), "a constant offset for each position"),
        (lambda x: x.view(12, 2, 32), "a wrong view or reshape"),
        (lambda x: x[..., :8], "the shapes are [2, 12, 32] and [2, 12, 8]"),
        (lambda x: x + LATE * x.sin(), "from position 5 on"),
        (lambda x: x.log(), "NaN in the second model only"),
    ],
)
def test_what_it_looks_like(bug, words):
    layer = nn.Linear(32, 32)
    diff = compare_outputs(nn.Sequential(layer, Function(torch.clone)), nn.Sequential(layer, Function(bug)), X)
    assert (diff.module, words in str(diff)) == ("1", True), diff


def test_only_padded_positions():
    mask = torch.arange(16) < torch.tensor([[16], [9]])
    zeroed = Function(lambda output: output.logits * mask[..., None], tiny_llama())
    diff = compare_outputs(tiny_llama(), zeroed, {"input_ids": IDS, "attention_mask": mask})
    assert diff.symptoms == ("only padded positions differ",)


class HalvedGradient(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return gradient / 2


@pytest.mark.parametrize(
    ("kernel", "module", "words"),
    [
        (HalvedGradient.apply, "model.layers.1.input_layernorm", "0.5 times"),
        (torch.detach, "model.layers.1", "no gradient"),
    ],
)
def test_a_wrong_backward_pass(kernel, module, words):
    model, other = tiny_llama().requires_grad_(False), tiny_llama()
    other.model.layers[1].input_layernorm = Function(kernel, other.model.layers[1].input_layernorm)
    assert compare_outputs(model, other, IDS).same
    diff = compare_outputs(model, other, IDS, gradients=True)
    assert (diff.module, words in diff.symptoms[0]) == (module, True), diff
    assert all(parameter.grad is None for parameter in other.parameters())


def test_outputs_of_other_types():
    result = dataclasses.make_dataclass("Result", ["extra", "scores"])
    model = tiny_llama()
    for convert in (lambda out: out.logits.flatten(0, 1)), (lambda out: result(torch.ones(3), [out.logits])):
        assert compare_outputs(model, Function(convert, model), IDS).same
    assert "only the first model has" in str(compare_outputs(Function(convert, model), model, IDS))
    pair, swapped = Function(lambda x: (x.sin(), x.cos())), Function(lambda x: (x.cos(), x.sin()))
    assert not compare_outputs(pair, swapped, X).same
    assert not compare_outputs(Function(lambda x: x.argmax(-1)), Function(lambda x: x.argmin(-1)), X).same


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fill", [-1e3, -1e4, -1e9, -torch.inf, "min"])
def test_a_mask_hides_nothing(fill, dtype):
    def masked(y):
        is_hidden = torch.ones(12, 32, dtype=torch.bool).triu()  # most of each row, and all of the first
        return torch.where(is_hidden, torch.tensor(torch.finfo(y.dtype).min if fill == "min" else fill).to(y), y)

    logits = nn.Sequential(nn.Linear(32, 32), Function(masked))
    for model in logits, nn.Sequential(*logits, nn.Softmax(-1)):
        other = copy.deepcopy(model).to(dtype)
        if (fill, dtype) != (-1e9, torch.float16):  # which overflows
            diff = compare_outputs(model, other, X)
            assert diff.same, diff
            assert diff.outputs[0].rounding < 5 * torch.finfo(dtype).eps
        other[0].reset_parameters()
        assert compare_outputs(model, other, X).module == "0"


def test_huge_values_are_compared_too():
    first, second = (Function(lambda x, fill=fill: x.masked_fill(x > 2, fill)) for fill in (1e4, 2e4))
    assert not compare_outputs(first, second, X).same


@pytest.mark.parametrize(
    "bug",
    [
        lambda y: y * 2,
        lambda y: y.mul_(2),
        lambda y: y.flip(-1),
        lambda y: y.transpose(0, 1),
        lambda y: y[:, :5],
        lambda y: y + (torch.arange(y.numel()) == 40).view(y.shape),
    ],
)
def test_a_bug_after_the_last_child_is_the_parents(bug):
    layer, head = nn.Linear(32, 32), nn.Linear(32, 8)
    right, wrong = Function(lambda y: y, layer), Function(bug, layer)
    for wrap, name in (lambda m: m, ""), (nn.Sequential, "0"), (lambda m: nn.Sequential(m, head), "0"):
        assert compare_outputs(wrap(right), wrap(wrong), X).module == name
        assert compare_outputs(wrap(wrong), wrap(right), X).module == name


def test_outputs_that_are_no_tensors():
    layer = nn.Linear(32, 32)

    def compare(first, second, dtype=torch.float32):
        other = Function(lambda y: (y, second(y)), copy.deepcopy(layer).to(dtype))
        return compare_outputs(Function(lambda y: (y, first(y)), layer), other, X)

    for one, other in (1.0, 6.0), (10**9, 10**9 + 1), (True, False), (X.numpy(), X.numpy()[::-1]):
        assert compare(lambda _, one=one: one, lambda _, one=one: one).same
        assert compare(lambda _, one=one: one, lambda _, other=other: other).module == ""
    for convert in (lambda y: y.std().item()), (lambda y: y.detach().float().numpy()):
        diff = compare(convert, convert, torch.bfloat16)
        assert (diff.same, len(diff.outputs), diff.notes) == (True, 2, ())
    assert compare(lambda _: "cat", lambda _: "dog").notes[0].endswith("were not compared: 1 (str)")


def test_names_are_those_of_the_wrapped_model():
    model, other = (nn.Sequential(nn.ReLU(inplace=True), nn.Linear(32, 32)) for _ in range(2))
    inputs = X.clone()
    assert compare_outputs(nn.DataParallel(torch.compile(model)), other, inputs).module == "module._orig_mod.1"
    assert torch.equal(inputs, X)


def test_a_kernel_that_works_in_a_lower_precision_inside():
    first, second = Function(F.gelu), Function(lambda x: F.gelu(x.bfloat16()).float())
    assert compare_outputs(first, second, X).same


def test_a_sketch_is_small_and_misses_no_element():
    values = torch.randn(50_000, 64)
    sketch = sketch_of(values)
    assert sketch.projections.nbytes + sketch.squares.nbytes + sketch.sample.nbytes < 2**17
    values[31_234, 7] += 1
    assert sketch.distance(sketch_of(values)) > 1e-4


def test_the_result_is_data_a_table_and_a_plot():
    model, other = tiny_llama(num_hidden_layers=4), tiny_llama(num_hidden_layers=4)
    other.model.layers[3].mlp.act_fn = nn.GELU()
    diff = compare_outputs(model, other, IDS)
    assert json.loads(json.dumps(diff.to_dict()))["module"] == "model.layers.3.mlp.act_fn"
    assert "model.layers.[0-3].mlp.gate_proj" in str(diff)
    assert len(str(diff).splitlines()) < 14
    assert len(diff.plot().axes[0].lines[1].get_ydata()) == len(diff.rows)


def test_an_empty_input_beside_others():
    class WithoutImages(nn.Linear):
        def forward(self, text, images):
            return super().forward(torch.cat([text, images]))

    model = WithoutImages(32, 32)
    assert compare_outputs(model, copy.deepcopy(model).bfloat16(), (X, X[:0])).same


def test_what_cannot_be_compared():
    with pytest.raises(TypeError, match="second is a builtin_function_or_method"):
        compare_outputs(nn.ReLU(), torch.relu, X)
    with pytest.raises(TypeError, match="first returns no tensor"):
        compare_outputs(Function(str), nn.ReLU(), X)
    with pytest.raises(UnsupportedModelError, match="meta device"):
        compare_outputs(nn.Linear(32, 2, device="meta"), nn.ReLU(), X)


def test_whole_numbers_that_half_precision_cannot_hold():
    def embed(timesteps):
        return (timesteps.float()[:, None] * torch.linspace(0.1, 1, 32)).sin().to(timesteps.dtype)

    model = nn.Sequential(Function(embed), nn.Linear(32, 32))
    assert compare_outputs(model, copy.deepcopy(model).bfloat16(), torch.arange(901.0, 999, 6)).same


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_equal_gradients_by_other_means():
    layer = nn.Linear(32, 32)
    model = nn.Sequential(nn.ReLU(), layer)
    assert compare_outputs(model, nn.Sequential(nn.ReLU(inplace=True), layer), X, gradients=True).same
    for weight_norm in nn.utils.weight_norm, nn.utils.parametrizations.weight_norm:
        assert compare_outputs(layer, weight_norm(copy.deepcopy(layer)), X, gradients=True).same


def test_a_wrong_backward_pass_behind_the_second_output():
    layer = nn.Linear(32, 32)
    right, wrong = (Function(lambda y, f=f: (y.sin(), f(y).cos()), layer) for f in (torch.clone, HalvedGradient.apply))
    assert compare_outputs(right, wrong, X).same
    assert not compare_outputs(right, wrong, X, gradients=True).same


def test_a_module_is_not_blamed_for_its_input():
    class WithoutResidual(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.attend, self.up, self.down = layer.self_attn, layer.linear1, layer.linear2
            self.first, self.second = layer.norm1, layer.norm2

        def forward(self, x):
            return self.second(self.down(self.up(self.first(x + self.attend(x, x, x)[0])).relu()))

    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    port = WithoutResidual(layer)
    assert (compare_outputs(layer, port, X).module, compare_outputs(port, layer, X).module) == ("", "")


def test_an_embedding_is_not_blamed_for_its_indices():
    config = transformers.T5Config(vocab_size=256, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4)
    model = transformers.T5EncoderModel(config)
    port = copy.deepcopy(model)
    port.encoder.block[0].layer[0].SelfAttention.relative_attention_max_distance = 16
    diff = compare_outputs(model, port, IDS)
    assert diff.module == "encoder.block.0.layer.0.SelfAttention"
    assert "relative_attention_max_distance is 128" in str(diff)


def test_one_wrong_element_is_no_permutation():
    layer = nn.Linear(32, 200)
    for value in (5, -1e9, torch.inf):
        port = Function(
            lambda y, value=value: y.index_put(tuple(torch.tensor([[0], [1], [7]])), y.new_tensor(value)), layer
        )
        diff = compare_outputs(layer, port, X[:1, :4])
        assert (diff.same, "permutation" in str(diff)) == (False, False)


def test_no_verdict_rests_on_nan_or_on_noise():
    with pytest.raises(ValueError, match="nothing but NaN"):
        compare_outputs(nn.Linear(32, 32), nn.Linear(32, 32), X * torch.nan)
    chaotic = nn.Sequential(nn.Linear(32, 32), Function(lambda y: (300 * y).sin()), Function(lambda y: y + 100))
    with pytest.warns(UserWarning, match="inconclusive"):
        diff = compare_outputs(chaotic, copy.deepcopy(chaotic).bfloat16(), X)
    assert "rounding alone moves the output of 1" in diff.notes[0]


def test_a_whole_attention_is_blamed_though_the_port_ends_it_with_a_projection():
    attention = nn.MultiheadAttention(32, 1, batch_first=True)

    class Unscaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.out = nn.Linear(32, 32)
            self.out.load_state_dict(attention.out_proj.state_dict())

        def forward(self, x):
            parts = F.linear(x, attention.in_proj_weight, attention.in_proj_bias).chunk(3, -1)
            return self.out(F.scaled_dot_product_attention(*parts, scale=0.2))

    class Original(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = attention

        def forward(self, x):
            return self.attention(x, x, x, need_weights=False)[0]

    assert compare_outputs(Original(), Unscaled(), X).module == "attention"


def test_a_merge_in_place_is_refused():
    tuned = peft.get_peft_model(tiny_llama(), peft.LoraConfig(init_lora_weights=False))
    with pytest.raises(ValueError, match="compared with itself"):
        compare_outputs(tuned, tuned.merge_and_unload(), IDS)


class SeparateProjections(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.parts, self.out = nn.ModuleList(nn.Linear(32, 32) for _ in "qkv"), nn.Linear(32, 32)
        self.out.load_state_dict(attention.out_proj.state_dict())
        for part, weight, bias in zip(
            self.parts, attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3), strict=True
        ):
            part.load_state_dict({"weight": weight, "bias": bias})

    def forward(self, x):
        return self.out(F.scaled_dot_product_attention(*(part(x) for part in self.parts)))


class PostNormLayer(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.attend, self.norms = SeparateProjections(layer.self_attn), nn.ModuleList([layer.norm1, layer.norm2])
        self.mlp, self.skip = nn.Sequential(layer.linear1, nn.ReLU(), layer.linear2), torch.clone

    def forward(self, x):
        x = self.norms[0](x + self.attend(x))
        return self.norms[1](self.skip(x) + self.mlp(x))


def test_correct_code_beside_a_fused_attention_is_not_blamed():
    model = nn.Sequential(*(nn.TransformerEncoderLayer(32, 1, 64, batch_first=True) for _ in range(3)))
    port = nn.Sequential(*map(PostNormLayer, model))
    port[0].skip = torch.detach
    assert compare_outputs(model, port, X, gradients=True).module == "0"
    port[1].attend.out.weight.data = port[1].attend.out.weight.data.T
    assert compare_outputs(port, model, X).module == "1.attend"


def test_a_changed_input_is_not_blamed_on_the_layers_behind_it():
    model, images = convnet()

    class Bgr(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(*model[0], *model[1], *model[2:])

        def forward(self, x):
            return self.net(x.flip(1))

    assert compare_outputs(model, Bgr(), images).module == ""


def test_the_name_covers_all_that_could_not_be_paired():
    model = nn.Sequential(nn.Linear(32, 32), nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)))
    up, down = model[1][0], model[1][2]
    port = Function(lambda x: F.linear(F.linear(x, up.weight, up.bias).relu(), down.weight, down.bias), model[0])
    diff = compare_outputs(model, port, X)
    assert (diff.module, "may be in any of 1.[0-2]" in diff.notes[0]) == ("1", True), diff


def test_a_tuple_against_a_mapping():
    layer = nn.Linear(32, 32)
    model = Function(lambda y: {"hidden": y, "pooled": y.mean(1)}, layer)
    assert "[2, 32] and [2, 12]" in str(compare_outputs(model, Function(lambda y: (y, y.mean(2)), layer), X))
    assert "another order" in compare_outputs(model, Function(lambda y: (y.mean(1), y), layer), X).notes[0]
    assert not compare_outputs(model, Function(lambda y: (y, y.mean(1)), layer), X).notes


def test_a_norm_is_not_paired_with_a_later_one_that_resembles_it():
    class Residual(nn.Module):
        def __init__(self, **parts):
            super().__init__()
            self.parts = nn.ModuleDict(parts)

        def forward(self, x):
            first, body, last = self.parts.values()
            return last(x + body(first(x))).sum(1)

    body = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(14)))
    for layer in body:
        nn.init.orthogonal_(layer.weight, gain=1.08)
    model = Residual(first=nn.LayerNorm(32), body=body, last=nn.LayerNorm(32))
    renamed = nn.Sequential(collections.OrderedDict(zip("defghijklmnopq", body, strict=True)))
    port = Residual(a=nn.LayerNorm(32), b=renamed, c=nn.LayerNorm(32))
    port.parts.a.weight.data.normal_(0, 0.15)
    assert compare_outputs(model, port, 2 * X).module == "parts.first"


@pytest.mark.filterwarnings("ignore:.*inconclusive")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("seed", range(4))
def test_the_loss_of_logits_with_a_large_offset(dtype, seed):
    torch.manual_seed(seed)
    head, labels = nn.Linear(32, 200), torch.randint(200, (24,))
    head.weight.data *= 5
    head.bias.data += 1000
    model = Function(lambda logits: F.cross_entropy(logits.float().flatten(0, 1), labels), head)
    assert compare_outputs(model, copy.deepcopy(model).to(dtype), X).same


def test_a_module_is_blamed_though_another_layer_computes_what_it_should():
    class Conditioned(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Sequential(Function(torch.sin), nn.Linear(32, 32)) for _ in range(2))

        def forward(self, time):
            return sum(layer(time) for layer in self.layers)

    model = Conditioned()
    port = copy.deepcopy(model)
    port.layers[1][0].function = torch.cos
    assert compare_outputs(model, port, X).module == "layers.1.0"
