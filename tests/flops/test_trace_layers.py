"""What a trace makes of unusual layers, of inference, and of models that take no text."""

import pytest
import torch
import transformers
from torch import nn

from tests.flops.reference import TINY_LLAMA, build
from tests.flops.test_model_meter import RecomputingHead
from toolkit.errors import UnsupportedModelError
from toolkit.flops import estimate_flops, trace_flops


class InNumpy(torch.autograd.Function):
    """Stands for any kernel that torch cannot see into."""

    @staticmethod
    def forward(ctx, features, weight, shows_forward):
        ctx.save_for_backward(features, weight)
        if shows_forward:
            return features @ weight.T
        return features.new_zeros(len(features), len(weight))

    @staticmethod
    def backward(ctx, gradient):
        return *map(torch.zeros_like, ctx.saved_tensors), None


class Undeclared(nn.Module):
    def __init__(self, multiply):
        super().__init__()
        self.matrix = nn.Parameter(torch.ones(6, 6))
        self.multiply = multiply

    def forward(self, features):
        return self.multiply(features, self.matrix)


@pytest.mark.parametrize("shows_forward", [False, True])
@pytest.mark.parametrize(("trains_weight", "trains_input"), [(True, True), (True, False), (False, True)])
def test_a_linear_layer_with_its_own_kernel_in_both_passes(shows_forward, trains_weight, trains_input):
    class Layer(nn.Linear):
        def forward(self, features):
            return InNumpy.apply(features, self.weight, shows_forward)

    layer = Layer(6, 5).requires_grad_(trains_weight)
    count = trace_flops(layer, inputs=torch.ones(4, 6, requires_grad=trains_input))
    assert (count.forward, count.backward, count.uncounted) == (240, 240 * (trains_weight + trains_input), ())


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    "multiply",
    [
        lambda features, matrix: InNumpy.apply(features, matrix, False),
        lambda features, matrix: InNumpy.apply(features, matrix, True),
        lambda features, matrix: (features[:, None] * matrix.half()).sum(-1),
        lambda features, matrix: (features[:, None] - matrix).square().sum(-1),
        lambda features, matrix: torch.fft.fft(torch.cat([matrix, matrix]))[:4].real * features,
    ],
    ids=["hidden", "hidden backward", "written out", "distances", "no formula"],
)
def test_a_matrix_that_nothing_accounts_for_is_named(multiply, device):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), Undeclared(multiply)) for _ in range(10))).to(device)
    count = trace_flops(model, inputs=torch.ones(4, 6))
    assert count.uncounted == tuple(f"{index}.1" for index in range(10))
    assert "Uncounted, since their kernels cannot be seen into: 0.1, 1.1," in str(count)


@pytest.mark.parametrize(
    "use",
    [
        lambda features, table: features + table[:4],
        lambda features, table: features * table[:4].sigmoid(),
        lambda features, table: table[features.long()],
        lambda features, table: torch.cat([table, features]),
        lambda features, table: nn.functional.layer_norm(features.repeat(3, 1).view(2, 6, 6), (6, 6), table),
        lambda features, table: ((features[:, None] * table).exp() * features[:, None]).sum(-1),
    ],
    ids=["added", "scale", "lookup", "prefix", "norm", "decay of a state space model"],
)
def test_tables_are_no_fault(use):
    assert trace_flops(Undeclared(use), inputs=torch.ones(4, 6)).uncounted == ()


@pytest.mark.parametrize("name", ["RotaryAttention", "PlainAttention"])
def test_a_name_does_not_decide_what_counts(name):
    mixing = type(name, (nn.Module,), {"forward": lambda _, x: (x @ x.T) @ x})
    count = trace_flops(nn.Sequential(nn.Linear(4, 4), mixing()), inputs=torch.ones(10, 4))
    assert count.forward == 2 * 10 * 4 * 4 + 2 * (2 * 10 * 10 * 4)


def test_a_deformable_convolution():
    ops = pytest.importorskip("torchvision.ops")
    count = trace_flops(
        ops.DeformConv2d(4, 8, 3, groups=2), inputs=(torch.ones(1, 4, 10, 10), torch.zeros(1, 18, 8, 8))
    )
    assert (count.forward, count.backward, count.uncounted) == (2 * 64 * 8 * 18, 2 * 64 * 8 * 18, ())


@pytest.mark.filterwarnings("ignore")
def test_dynamic_int8_layers():
    def quantised(layer):
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(layer))

    count = trace_flops(quantised(nn.Linear(64, 32)), inputs=torch.ones(4, 64))
    assert (count.forward, count.backward, count.uncounted) == (2 * 4 * 64 * 32, 0, ())


def test_the_one_kernel_that_mps_has_for_a_linear_layers_gradients():
    class AsOnMps(torch.autograd.Function):
        @staticmethod
        def forward(ctx, features, weight):
            ctx.save_for_backward(features, weight)
            return features @ weight.T

        @staticmethod
        def backward(ctx, gradient):
            features, weight = ctx.saved_tensors
            return torch.ops.aten.linear_backward(features, gradient, weight, [*ctx.needs_input_grad, False])[:2]

    model = Undeclared(AsOnMps.apply).to("meta")
    for trains_input in (False, True):
        count = trace_flops(model, inputs=torch.ones(4, 6, requires_grad=trains_input))
        assert (count.backward, count.uncounted) == (288 * (1 + trains_input), ())


def test_a_head_that_is_computed_again_in_a_custom_backward():
    count = trace_flops(Undeclared(RecomputingHead.apply), inputs=torch.ones(4, 6, requires_grad=True))
    assert (count.forward, count.backward, count.recompute) == (288, 576, 288)


def test_inference_is_one_pass_in_eval_mode():
    layer = nn.TransformerEncoderLayer(16, 2, 40, batch_first=True)
    modes = []
    layer.norm1.register_forward_hook(lambda module, *_: modes.append((module.training, torch.is_grad_enabled())))
    for model in (layer, nn.TransformerEncoderLayer(16, 2, 40, batch_first=True)):  # a hook stops torch's fast path
        count = trace_flops(model, inputs=torch.ones(1, 9, 16), training=False)
        assert count.total == 2 * count.macs == 2 * 9 * (4 * 16 * 16 + 2 * 9 * 16 + 2 * 16 * 40)
    assert (modes, layer.training, torch.backends.mha.get_fastpath_enabled()) == ([(False, False)], True, True)


def test_flops_by_module_hold_for_the_layers_that_were_skipped():
    values = TINY_LLAMA | {"num_hidden_layers": 12}
    count = trace_flops(values, [7, 7, 9])
    assert count.by_module == trace_flops(torch.compile(build(values)), [7, 7, 9]).by_module
    assert count.by_module["model.layers.7.mlp.up_proj"] == 2 * 23 * 32 * 48
    assert count.by_module["model.layers"] + count.by_module["lm_head"] == count.by_module[""] == count.forward


VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 28, "patch_size": 14}


def test_a_vision_tower_is_told_from_its_language_model():
    values = {"model_type": "llava", "text_config": TINY_LLAMA, "vision_config": VISION, "image_token_index": 7}
    text_alone = trace_flops(values, 10)
    assert text_alone.forward == estimate_flops(TINY_LLAMA, 10).forward
    assert "language model only" in str(text_alone)

    batch = {"input_ids": torch.tensor([[7] * 4 + [3] * 6]), "pixel_values": torch.ones(1, 3, 28, 28)}
    count = trace_flops(values, inputs=batch)
    tower = 2 * 4 * 16 * 3 * 14 * 14 + 2 * 2 * 5 * (4 * 16 * 16 + 2 * 5 * 16 + 2 * 16 * 24)
    assert count.by_module["model.vision_tower"] == tower
    assert count.by_module["model.language_model"] == text_alone.by_module["model.language_model"]
    assert not count.language_model_only


@pytest.mark.parametrize(
    ("head", "billions", "described"),
    [
        ("ViTForImageClassification", 17.56, "pixel_values of 3×224×224, as in the config"),
        ("ResNetForImageClassification", 4.09, "3×224×224, since the config gives no size"),
        ("SwinForImageClassification", 4.49, "3×224×224"),
        ("ConvNextForImageClassification", 4.46, "3×224×224"),
    ],
)
def test_published_multiply_adds(head, billions, described):
    config = getattr(transformers, head).config_class(architectures=[head], num_labels=1000)
    count = trace_flops(config, training=False)
    assert (round(count.macs / 1e9, 2), count.tokens, count.uncounted) == (billions, 1, ())
    assert described in str(count)


def test_whisper_hears_its_whole_window_and_writes_seq_len_tokens():
    config = transformers.WhisperConfig()
    batch = {"input_features": torch.ones(1, 80, 3000), "decoder_input_ids": torch.ones(1, 448, dtype=torch.long)}
    assert trace_flops(config).total == trace_flops(config, inputs=batch).total
    batch["decoder_input_ids"] = batch["decoder_input_ids"][:, :20]
    assert trace_flops(config, 20).total == trace_flops(config, inputs=batch).total


def test_clip_is_given_an_image_and_a_text():
    count = trace_flops(transformers.CLIPConfig(), training=False)
    assert round(count.by_module["vision_model"] / 2e9, 2) == 4.41  # ViT-B/32
    assert "with 77 input_ids" in count.convention


def test_a_waveform_has_no_size_in_its_config():
    with pytest.raises(UnsupportedModelError, match=r"pass inputs=\{'input_values'"):
        trace_flops({"model_type": "wav2vec2", "num_hidden_layers": 1})
