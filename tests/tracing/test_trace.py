"""A trace and its stand-ins, apart from the results that are made of them."""

import pickle
import pickletools
from collections import Counter

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tests.flops.reference import TINY_LLAMA, build, config_object
from tests.tracing.tracing import trace_of
from toolkit._inventory import inventory
from toolkit._tracing.calls import as_call
from toolkit._tracing.models.from_config import build_without_memory, model_from_config
from toolkit._tracing.models.meta_copy import meta_copy
from toolkit._tracing.step import trace_with_values
from toolkit.flops import estimate_flops, trace_flops

TIED = TINY_LLAMA | {"tie_word_embeddings": True}
DEEP = TINY_LLAMA | {"num_hidden_layers": 9}


def flops_by_phase(trace):
    totals = Counter()
    for operator, repeats, _ in trace.operators():
        totals[operator.phase] += repeats * operator.flops
    return totals


@pytest.mark.parametrize("has_values", [True, False])
def test_a_trace_has_the_whole_step(has_values):
    model, inputs = nn.Sequential(nn.Linear(3, 5, bias=False)), torch.ones(2, 3)
    trace = (
        trace_with_values(model, inventory(model), as_call(inputs), made_up=False)
        if has_values
        else trace_of(model, inputs)
    )
    matmuls = [
        (op.outputs[0].shape, op.phase, op.module, op.flops) for op, _, _ in trace.operators() if op.name == "aten.mm"
    ]
    assert matmuls == [((2, 5), "forward", "0", 60), ((5, 3), "backward", "0", 60)]


def test_a_trace_is_plain_data():
    trace = trace_of(DEEP, 16, device="H100", precision="bf16-mixed", lora=2, recompute="full")
    data = pickle.dumps(trace)
    assert not [
        text for _, text, _ in pickletools.genops(data) if str(text).startswith(("torch", "transformers", "peft"))
    ]
    assert list(pickle.loads(data).operators()) == list(trace.operators())
    assert {repeats for _, repeats, _ in trace.operators()} == {1, 7}


@pytest.mark.parametrize(
    "setup",
    [
        {},
        {"device": "H100", "precision": "bf16-mixed"},
        {"device": "H100", "precision": "bf16-true", "attn_implementation": "flash_attention_2", "loss": "chunked"},
    ],
    ids=str,
)
def test_the_trace_of_a_run_has_its_flops_as_well_as_its_memory(setup):
    trace, expected = trace_of(DEEP, 24, **setup), estimate_flops(DEEP, 24)
    assert +flops_by_phase(trace) == {"forward": expected.forward, "backward": expected.backward}
    assert all(
        operator.allocated for operator, _, _ in trace.operators() if operator.flops and operator.phase == "forward"
    )


@pytest.mark.parametrize("scheme", ["nf4", "int8"])
def test_quantised_stand_ins_have_the_flops_of_the_layers_that_they_replace(scheme):
    setup = {"device": "H100", "precision": "bf16-true", "lora": 2, "recompute": "full"}
    quantised, plain = (flops_by_phase(trace_of(DEEP, 24, quantize=quantize, **setup)) for quantize in (scheme, None))
    assert (quantised["forward"], quantised["backward"]) == (plain["forward"], plain["backward"])
    assert quantised["recompute"] == pytest.approx(plain["recompute"], rel=0.2)  # they stop at different places


@pytest.mark.parametrize(
    ("options", "dtype", "attention"),
    [({}, torch.bfloat16, "sdpa"), ({"dtype": torch.float16, "attention": "eager"}, torch.float16, "eager")],
)
def test_a_config_is_built_as_the_caller_chooses(options, dtype, attention):
    model = model_from_config(TIED | {"dtype": "bfloat16"}, **options)
    assert {(parameter.dtype, parameter.is_meta) for parameter in model.parameters()} == {(dtype, True)}
    assert model.config._attn_implementation == attention
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert trace_flops(model, 4).total == estimate_flops(TIED, 4).total


def test_a_meta_copy_keeps_dtypes_ties_and_names():
    model = build(TIED).bfloat16()
    model.lm_head = checkpoint_wrapper(model.lm_head)
    copy = meta_copy(model, inventory(model))
    assert {(tensor.dtype, tensor.is_meta) for tensor in (*copy.parameters(), *copy.buffers())} == {
        (torch.bfloat16, True)
    }
    assert copy.lm_head.weight is copy.model.embed_tokens.weight
    assert copy.state_dict().keys() == {name for name, _ in model.named_parameters(remove_duplicate=False)}


def test_building_takes_no_memory_and_no_random_numbers():
    def construct(config):
        torch.rand(1, device="cpu")
        return transformers.LlamaForCausalLM(config)

    state = torch.get_rng_state()
    model = build_without_memory(construct, config_object(TINY_LLAMA))
    assert (model.lm_head.weight.shape, model.lm_head.weight.is_meta) == ((100, 32), True)
    assert torch.equal(torch.get_rng_state(), state)


class FromRepo(nn.Linear):
    """Switches autocast off as transformers 4 does, which torch refuses for the meta device."""

    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x)


def test_a_model_on_the_meta_device_may_use_autocast():
    model, original, seen = nn.Sequential(nn.Embedding(2, 3), FromRepo(3, 3)).to("meta"), torch.autocast, []
    model.register_forward_pre_hook(lambda *_: seen.append(torch.autocast is original))
    assert trace_flops(model, 4).forward == 2 * 4 * 3 * 3
    assert seen == [True]
