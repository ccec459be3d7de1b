import pytest
import torch
import transformers
from torch import nn

from tests.support.models import tiny_llama
from toolkit.errors import UnsupportedModelError
from toolkit.params import initializer_builder


def test_weights_biases_and_everything_else():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(300, 200, padding_idx=7), nn.Linear(200, 300), nn.LayerNorm(300))
    model.apply(initializer_builder(0.5))
    for weight in (model[0].weight, model[1].weight):
        assert weight.std().item() == pytest.approx(0.5, rel=0.02)
    assert not model[0].weight[7].any()
    assert not model[1].bias.any()
    assert model[2].weight.eq(1).all()


def test_a_tied_head_leaves_the_padding_row_zero():
    model = tiny_llama(tie_word_embeddings=True, pad_token_id=3).apply(initializer_builder(1.0))
    assert model.lm_head.weight.any(dim=1).logical_not().nonzero().tolist() == [[3]]


@pytest.mark.parametrize("std", [-1, float("nan"), float("inf")])
def test_a_bad_std(std):
    with pytest.raises(ValueError, match="std is"):
        initializer_builder(std)


def test_a_weight_that_could_not_keep_its_values():
    with pytest.raises(UnsupportedModelError, match="before quantising, pruning or parametrizing"):
        nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)).apply(initializer_builder(0.02))


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "qwen3_moe", "gpt_oss"])
def test_every_weight_that_transformers_draws_is_drawn(family):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 8, "num_experts": 8}
    config = transformers.AutoConfig.for_model(family, vocab_size=64, pad_token_id=None, **sizes)
    model = transformers.AutoModel.from_config(config)
    matrices = {name: p for name, p in model.named_parameters() if p.ndim > 1 and "bias" not in name}
    model.apply(initializer_builder(1.0))
    assert {name for name, weight in matrices.items() if not 0.8 < weight.std() < 1.2} == set()
    assert not any(p.any() for name, p in model.named_parameters() if "bias" in name)


def test_torchs_attention():
    attention = nn.MultiheadAttention(64, 2).apply(initializer_builder(1.0))
    assert attention.in_proj_weight.std().item() == pytest.approx(1, rel=0.05)
