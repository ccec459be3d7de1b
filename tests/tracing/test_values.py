"""Models that ask for values, on the meta device beside the same models with real weights."""

import copy
import random

import pytest
import torch
import transformers

from tests.tracing.tracing import weights, without_memory
from toolkit.flops import trace_flops

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}


def jetmoe():
    config = transformers.JetMoeConfig(**SIZES | {"num_attention_heads": 4}, vocab_size=16, num_key_value_heads=2)
    return transformers.JetMoeForCausalLM(config), {"input_ids": torch.randint(16, (1, 12))}


def detr():
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    by_config = {"backbone": None, "use_timm_backbone": False, "use_pretrained_backbone": False}
    config = transformers.DetrConfig(backbone_config=backbone, d_model=16, encoder_layers=1, **by_config)
    return transformers.DetrModel(config), {"pixel_values": torch.rand(1, 3, 32, 40)}


def tiles_of_which_one_is_blank():
    text = SIZES | {"model_type": "llama", "vocab_size": 10, "pad_token_id": 0}
    vision = SIZES | {"image_size": 8, "patch_size": 4}
    config = transformers.Idefics3Config(text_config=text, vision_config=vision, image_token_id=9, pad_token_id=0)
    tiles = torch.rand(1, 3, 3, 8, 8)
    tiles[0, 2] = 0
    return transformers.Idefics3Model(config), {"input_ids": torch.tensor([[9, 9, 1, 2]]), "pixel_values": tiles}


@pytest.mark.parametrize("make", [jetmoe, detr, tiles_of_which_one_is_blank])
def test_a_count_needs_no_weights(make):
    model, inputs = make()
    real, meta = trace_flops(model, inputs=inputs), trace_flops(copy.deepcopy(model).to("meta"), inputs=inputs)
    assert (meta.forward, meta.backward) == (real.forward, real.backward)


def test_a_value_is_that_of_the_moment_when_it_was_made():
    def work():
        integers = torch.arange(3)
        floats = integers.float()
        doubled = 2 * floats
        integers[0] = 7
        floats += 1
        assert [tensor.tolist() for tensor in (integers, floats, doubled)] == [[7, 1, 2], [1, 2, 3], [0, 2, 4]]
        integers += doubled.long()
        return integers.tolist()

    assert without_memory(work) == [7, 3, 6]


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a.T,
    lambda a, b: a[:1].expand(4, 4),
    lambda a, b: a.flip(0).cumsum(1) % 5,
    lambda a, b: torch.where(a > b, a, 2),
    lambda a, b: torch.ones_like(a),
    lambda a, b: a.new_full((4, 1), 3).expand(4, 4) * b.sum(),
    lambda a, b: a.float().mul(1.5).long(),
    lambda a, b: a.new_empty(4, 4).copy_(b[0]),
    lambda a, b: a + len(a[b > 1]) + len(b.nonzero()),
    lambda a, b: (c := a.clone(), c[1:3].add_(b[:2]))[0],
    lambda a, b: (c := a.clone(), c.T[2].fill_(9), c.masked_fill_(b > 2, 1))[0],
    lambda a, b: (c := a.clone(), d := c + 1, c.zero_(), d.diagonal().copy_(b[1]))[1],
    lambda a, b: a.reshape(2, 8).sort().values.reshape(4, 4) + (a.all() + b.max()),
]


@pytest.mark.parametrize("seed", range(30))
def test_any_program_on_known_values_gives_what_it_does_on_real_ones(seed):
    def work(first):
        rng, tensors = random.Random(seed), [first, torch.zeros(4, 4, dtype=torch.long)]
        for _ in range(12):
            tensors.append(rng.choice(STEPS)(rng.choice(tensors), rng.choice(tensors)))
        return [tensor.tolist() for tensor in reversed(tensors)]

    start = torch.arange(16).view(4, 4) % 5
    assert without_memory(work, start) == work(start)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda known, weights: known.add_(weights),
        lambda known, weights: known[1:].copy_(weights[1:]),
        lambda known, weights: torch.add(weights, 1, out=known),
    ],
)
def test_no_stale_value_is_given(spoil):
    def work(weights):
        known = torch.ones(3)
        spoil(known, weights)
        return known.sum().item()

    with pytest.raises(RuntimeError, match="depends on its weights"):
        without_memory(work, weights(3))


@pytest.mark.parametrize("write", [lambda known: known[1:].zero_(), lambda known: known.normal_()])
def test_a_value_follows_a_write_of_known_or_random_numbers(write):
    def work():
        known = torch.ones(3)
        write(known)
        return known.sum().item()

    assert without_memory(work) != 3


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_no_layer_is_dropped_by_chance(device):
    front = {"conv_dim": [4], "conv_stride": [5], "conv_kernel": [10], "mask_time_prob": 0.0}
    with torch.device(device):
        model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**SIZES, **front, layerdrop=0.9))
    model.encoder.pos_conv_embed.requires_grad_(False)  # torch 2.6 has no meta kernel for its gradient
    training, inference = (trace_flops(model, inputs=torch.ones(1, 100), training=flag) for flag in (True, False))
    assert training.forward == inference.forward
    assert model.config.layerdrop == 0.9


def test_a_video_has_the_size_of_its_crop():
    assert "64×3×256×256, as in the config" in trace_flops({"model_type": "vjepa2"}, training=False).convention
