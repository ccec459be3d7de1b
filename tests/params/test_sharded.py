"""Every distributed back end on two real ranks, against the same model unsharded."""

import functools
import importlib.util
import io
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.params import freezing_on_ranks
from tests.support import backends
from tests.support.models import LLAMA_PARAMETERS, loss_of, tiny_llama
from tests.support.quantised import LORA_PARAMETERS
from tests.support.ranks import init_deepspeed, run_ranks
from toolkit import params
from toolkit.errors import UnsupportedModelError

SHARDED = ["fsdp1", "fsdp1_orig", "fsdp2", "zero3"]
BACKENDS = ["ddp", "tensor_parallel", "sequence_parallel", "zero1", "zero2", *SHARDED]
# Odd sizes, so that shards are uneven and padded.
VARIANTS = {"untied": {"vocab_size": 101}, "tied": {"vocab_size": 101, "tie_word_embeddings": True}}
CASES = [(backend, variant) for backend in BACKENDS for variant in VARIANTS]
POISONED = "model.layers.1.mlp.down_proj.weight"


def backward(model):
    loss = loss_of(model)
    model.backward(loss) if hasattr(model, "backward") else loss.backward()


def weight_norms(model):
    params.summary(model, file := io.StringIO(), stats=True)
    rows = [line.split() for line in file.getvalue().partition("\n\n")[2].splitlines()[1:]]
    return {row[0]: float(row[2]) for row in rows}


def observe(model):
    seen = {}
    if dist.get_rank() == 0:  # alone, so that a collective would hang
        seen["alone"] = (
            params.count_parameters(model),
            params.display_parameters(model)[0],
            params.summary(model, io.StringIO()),
        )
    seen["count"] = params.count_parameters(model)
    seen["weights"] = weight_norms(model)
    backward(model)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        seen["report"] = params.gradient_report(model)
    seen["collectives"], seen["count_after"] = all_reduce.call_count, params.count_parameters(model)
    return seen


def grouped(backend, variant):
    """ZeRO-3's parameters are empty, and FSDP1's flat or empty."""
    model = tiny_llama(**VARIANTS[variant])
    if backend == "zero3":
        backends.zero_init(model)
    else:
        model = backends.wrap(backend, model)
    if backend == "fsdp2":
        loss_of(model)  # which leaves gathered copies in the places of the root's parameters
    try:
        return report_of_groups(model)
    except UnsupportedModelError as error:
        return str(error)


def report_of_groups(model):
    groups = params.parameter_groups(model, weight_decay=0.1, lr={"lm_head": 0.5})
    return params.optimizer_report(model, torch.optim.SGD(groups))


def poison(backend):
    """Report after one element of one rank's gradient has become NaN."""
    from toolkit._inventory import inventory
    from toolkit.params._statistics import gradient_of

    model = backends.wrap(backend, tiny_llama())
    backward(model)
    local = gradient_of(next(entry for entry in inventory(model).parameters if entry.name == POISONED))
    if dist.get_rank() == 1:
        local[(0,) * local.ndim] = math.nan
    return params.gradient_report(model)


def error_of(function, *args):
    try:
        function(*args)
    except UnsupportedModelError as error:
        return str(error)
    return None


def torch_specials():
    seen = {}
    stage = torch.nn.ModuleDict({f"stage{dist.get_rank()}": torch.nn.Linear(1, 1)})
    seen["stages"] = error_of(params.gradient_report, stage)
    own_group = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    seen["own_stage"] = params.gradient_report(stage, group=own_group).missing

    model = backends.wrap("fsdp1_orig", tiny_llama())
    seen["inner"] = params.count_parameters(model.module).unknown
    with model.no_sync():
        backward(model)
    seen["no_sync"] = error_of(params.gradient_report, model)

    model = backends.wrap("fsdp2", tiny_llama(pad_token_id=70)).apply(params.initializer_builder(1.0))
    seen["initialised"] = model.model.embed_tokens.weight.full_tensor().detach()
    return seen


def deepspeed_specials():
    from tests.support.quantised import bitsandbytes_llama, with_lora

    seen = {}
    with backends.zero_init():
        model = tiny_llama()
    seen["zero_init"] = params.count_parameters(model)
    model.model.embed_tokens.padding_idx = 70
    model.apply(params.initializer_builder(1.0))
    seen["zero_initialised"] = backends.whole(model.model.embed_tokens.weight)

    for backend in ("zero3", "fsdp1_orig"):
        quantised = bitsandbytes_llama(load_in_4bit=True, bnb_4bit_quant_storage=torch.float32)
        seen["qlora", backend] = params.count_parameters(backends.wrap(backend, with_lora(quantised)))

    # DeepSpeed asks whether this CPU has fast fp16; torch runs it on any.
    type(init_deepspeed().get_accelerator()).is_fp16_supported = lambda self: True
    settings = {
        "bf16": ("zero2", {"bf16": {"enabled": True}}),
        "bf16_accumulating": ("zero1", {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}),
        "fp16": ("zero2", {"fp16": {"enabled": True, "loss_scale": 128}}),
        "fp16_zero3": ("zero3", {"fp16": {"enabled": True, "loss_scale": 128}}),
    }
    for name, (backend, extra) in settings.items():
        engine = backends.wrap(backend, tiny_llama(), **extra)
        backward(engine)
        seen[name] = params.gradient_report(engine).total_norm
    return seen


def on_each_rank():
    available = [backend for backend in BACKENDS if backends.is_available(backend)]
    seen = freezing_on_ranks.on_each_rank()
    seen |= {(b, v): observe(backends.wrap(b, tiny_llama(**VARIANTS[v]))) for b, v in CASES if b in available}
    seen |= {(backend, "nan"): poison(backend) for backend in available}
    seen |= {(b, v, "groups"): grouped(b, v) for b, v in CASES if b in available and b not in ("zero1", "zero2")}
    seen |= torch_specials()
    if "zero3" in available and importlib.util.find_spec("bitsandbytes"):
        seen |= deepspeed_specials()
    return seen


@pytest.fixture(scope="module")
def seen():
    ranks = run_ranks(on_each_rank)
    is_complete = all(map(backends.is_available, BACKENDS)) and importlib.util.find_spec("bitsandbytes")

    def on_both_ranks(*key):
        key = key if len(key) > 1 else key[0]
        if key not in ranks[0]:
            assert not is_complete, f"{key} was not run, though every back end is installed"
            pytest.skip(backends.UNAVAILABLE)
        return [rank[key] for rank in ranks]

    return on_both_ranks


@functools.cache
def reference(variant=None):
    model = tiny_llama(**VARIANTS.get(variant, {}))
    backward(model)
    return model


def total_norm(model):
    return torch.cat([p.grad.flatten() for p in model.parameters()]).double().norm().item()


@pytest.mark.parametrize(("backend", "variant"), CASES)
def test_counts_are_the_unsharded_models(seen, backend, variant):
    ranks, model = seen(backend, variant), reference(variant)
    total = sum(p.numel() for p in model.parameters())
    for count in [rank[key] for rank in ranks for key in ("count", "count_after")]:
        assert (count.total, count.trainable, count.bytes, count.unknown) == (total, total, 4 * total, ())
    count, table, returned = ranks[0]["alone"]
    assert count.total == returned == total
    assert sorted(table.replace("└", "├").splitlines()) == sorted(
        params.display_parameters(model)[0].replace("└", "├").splitlines()
    )
    local = [rank["count"].local_bytes for rank in ranks]
    if backend in SHARDED:
        assert sum(local) == 4 * total
    elif not backend.endswith("parallel"):
        assert local == [4 * total] * 2


@pytest.mark.parametrize(("backend", "variant"), CASES)
def test_gradients_and_weights_are_the_unsharded_models(seen, backend, variant):
    (first, second), model = seen(backend, variant), reference(variant)
    report = first["report"]
    assert report == second["report"]
    assert first["collectives"] == 2
    assert report.total_norm == pytest.approx(total_norm(model), rel=1e-4)
    assert sorted(row.name for row in report.rows) == sorted(dict(model.named_parameters()))
    for row in report.rows:
        gradient = model.get_parameter(row.name).grad
        expected = [gradient.norm().item(), gradient.min().item(), gradient.max().item()]
        assert [row.norm, row.min, row.max] == pytest.approx(expected, rel=1e-3), row.name
    assert first["weights"] == pytest.approx({name: p.norm().item() for name, p in model.named_parameters()}, rel=1e-3)


@pytest.mark.parametrize(("backend", "variant"), [case for case in CASES if case[0] not in ("zero1", "zero2")])
def test_parameter_groups_are_the_unsharded_models(seen, backend, variant):
    expected = report_of_groups(reference(variant))
    for report in seen(backend, variant, "groups"):
        if backend == "fsdp1":
            assert "use_orig_params=True" in report
        else:
            assert report.ok
            assert report == expected


@pytest.mark.parametrize("name", freezing_on_ranks.CASES)
def test_the_ranks_follow_a_freeze_or_it_is_refused(seen, name):
    is_refused, expected = freezing_on_ranks.expected(name)
    for was_refused, logits in seen(name):
        assert was_refused == is_refused
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_nan_on_one_rank_is_seen_on_all(seen, backend):
    assert [report.nan for report in seen(backend, "nan")] == [(POISONED,)] * 2


@pytest.mark.parametrize("precision", ["bf16", "bf16_accumulating", "fp16", "fp16_zero3"])
def test_deepspeed_mixed_precision(seen, precision):
    assert seen(precision) == pytest.approx([total_norm(reference())] * 2, rel=1e-2 if "bf16" in precision else 1e-3)


def test_zero_init(seen):
    assert [(count.total, count.local_bytes) for count in seen("zero_init")] == [
        (LLAMA_PARAMETERS, 2 * LLAMA_PARAMETERS)
    ] * 2


@pytest.mark.parametrize("backend", ["zero3", "fsdp1_orig"])
def test_sharded_qlora(seen, backend):
    for count in seen("qlora", backend):
        assert (count.trainable, count.frozen, count.unknown) == (LORA_PARAMETERS, LLAMA_PARAMETERS, ())
        assert count.local_bytes < count.bytes


@pytest.mark.parametrize("key", ["initialised", "zero_initialised"])
def test_initialising_a_sharded_model(seen, key):
    first, second = seen(key)
    assert torch.equal(first, second)
    assert first.std().item() == pytest.approx(1, rel=0.05)
    assert first.any(dim=1).logical_not().nonzero().tolist() == [[70]]


def test_pipeline_stages_need_their_own_group(seen):
    assert all("pass group=" in message for message in seen("stages"))
    assert seen("own_stage") == [(f"stage{rank}.weight", f"stage{rank}.bias") for rank in range(2)]


def test_fsdp1_states_without_a_right_answer_are_loud(seen):
    assert all("lm_head.weight" in unknown for unknown in seen("inner"))
    assert all("no_sync" in message for message in seen("no_sync"))
