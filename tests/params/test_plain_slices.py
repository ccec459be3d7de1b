"""Tensor parallelism that slices plain tensors, on two ranks, against the same model in one process."""

import pytest
import torch

from tests.support import backends
from tests.support.models import tiny_llama
from tests.support.ranks import init_deepspeed, run_ranks
from toolkit.params import count_parameters, gradient_report, initializer_builder

IDS = torch.tensor([[3, 4, 5, 6]])


def on_each_rank():
    init_deepspeed()
    from deepspeed.module_inject.layers import LinearAllreduce, LinearLayer, set_autotp_mode
    from deepspeed.moe.experts import Experts

    set_autotp_mode(training=True)
    model, group = tiny_llama(), torch.distributed.group.WORLD
    for mlp in (layer.mlp for layer in model.model.layers):
        mlp.gate_proj, mlp.up_proj = LinearLayer(mlp.gate_proj, group), LinearLayer(mlp.up_proj, group)
        mlp.down_proj = LinearAllreduce(mlp.down_proj, group)
    model(input_ids=IDS, labels=IDS).loss.backward()
    experts = [Experts(torch.nn.Linear(2, 2, bias=False), 1, f"ep_size_{size}") for size in (1, 2)]
    assert not next(experts[1].apply(initializer_builder(0)).parameters()).any()
    return count_parameters(model), gradient_report(model).total_norm, [count_parameters(e).unknown for e in experts]


@pytest.mark.skipif(not backends.is_available("zero2"), reason=backends.UNAVAILABLE)
def test_autotp_is_counted_whole_and_split_experts_are_flagged():
    twin = tiny_llama()
    twin(input_ids=IDS, labels=IDS).loss.backward()
    for count, norm, flagged in run_ranks(on_each_rank):
        assert (count.total, count.unknown) == (twin.num_parameters(), ())
        assert count.local_bytes < count.bytes == 4 * count.total
        assert norm == pytest.approx(torch.nn.utils.clip_grad_norm_(twin.parameters(), 1e9).item(), rel=1e-4)
        assert flagged == [(), ("deepspeed_experts.0.weight",)]
