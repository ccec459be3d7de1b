"""The monitor, the optimizer's report and freezing on two real ranks, against the same model unsharded."""

import os
import tempfile
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.params.test_nonfinite import Apply
from tests.support import backends
from tests.support.models import LLAMA_PARAMETERS, loss_of, tiny_llama
from tests.support.ranks import init_deepspeed, run_ranks
from toolkit import params
from toolkit.errors import NonFiniteError, TrainingWarning, UnsupportedModelError

TORCH = ["ddp", "fsdp1", "fsdp1_orig", "fsdp2", "tensor_parallel"]
ZERO = ["zero1", "zero2", "zero3"]
CULPRIT = "model.layers.1.mlp.act_fn"


def each(names):
    marks = {name: pytest.mark.skipif(not backends.is_available(name), reason=backends.UNAVAILABLE) for name in names}
    return pytest.mark.parametrize("backend", [pytest.param(name, marks=mark) for name, mark in marks.items()])


def backward(model):
    loss = loss_of(model)
    model.backward(loss) if hasattr(model, "backward") else loss.backward()


def raised(kind, function, *args):
    with pytest.raises(kind) as error:
        function(*args)
    return error.value


def monitored(backend):
    """The norm of a sound step, and the error of a step whose forward pass goes wrong on rank 1 alone."""
    bare, factor = tiny_llama(), [1.0]
    bare.model.layers[1].mlp.act_fn = Apply(lambda x: torch.nn.functional.silu(x) * factor[0])
    bare.gradient_checkpointing_enable({"use_reentrant": True})
    model = backends.wrap(backend, bare)
    with params.GradientMonitor(model) as monitor:
        with params.find_nonfinite(model):
            backward(model)
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad.mul_(0.01)  # as clipping does
        norm = monitor.check()
        model.step() if backend in ZERO else model.zero_grad()
        factor[0] = torch.nan if dist.get_rank() == 1 else 1.0
        backward(model)
        return norm, raised(NonFiniteError, monitor.check)


def clipped_and_spoilt(backend):
    model = backends.wrap(backend, tiny_llama())
    with params.GradientMonitor(model) as monitor:
        backward(model)
        norms = monitor.check(max_norm=0.01), params.gradient_report(model).total_norm
    model.zero_grad()
    with params.GradientMonitor(model) as monitor:
        backward(model)
        for name, parameter in model.named_parameters():
            if parameter.grad is not None and ("mlp" in name or "flat" in name):
                parameter.grad.mul_(torch.nan)
        return norms, raised(NonFiniteError, monitor.check)


def two_groups(model):
    vectors = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    matrices = [p for name, p in model.named_parameters() if p.ndim == 2 and "lm_head" not in name]
    return torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}])


def optimizers(backend):
    model = tiny_llama()
    early = two_groups(model)
    if backend in ZERO:
        config = backends.zero_config(int(backend[-1]))
        config["zero_optimization"]["sub_group_size"] = 5000
        if backend == "zero1":  # this brings DeepSpeed's bf16 optimizer
            config |= {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
        engine, wrapped, *_ = init_deepspeed().initialize(model=model, optimizer=early, config=config)
        reports = [params.optimizer_report(engine, wrapped), params.optimizer_report(engine, early)]
        return reports, raised(UnsupportedModelError, params.freeze, engine, "model.norm")
    model = backends.wrap(backend, model)
    late = torch.optim.AdamW(model.parameters())
    with torch.no_grad():
        loss_of(model)  # FSDP2 leaves the outermost module gathered
    return params.optimizer_report(model, early), params.optimizer_report(model, late)


def trained_with(backend, *, is_early):
    """The monitor's warnings, if the optimizer is made before the model is sharded, or after."""
    model = tiny_llama()
    early = torch.optim.AdamW(model.parameters())
    model = backends.wrap(backend, model)
    optimizer = early if is_early else torch.optim.AdamW(model.parameters())
    with (
        warnings.catch_warnings(record=True, action="always") as seen,
        params.GradientMonitor(model, optimizer=optimizer, patience=12) as monitor,
    ):
        for _ in range(12):
            model.zero_grad()
            backward(model)
            monitor.check()
            optimizer.step()
    return [str(warning.message) for warning in seen if warning.category is TrainingWarning]


def frozen(backend):
    model = backends.wrap(backend, tiny_llama())
    if backend == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(tiny_llama(), find_unused_parameters=True)
    if backend == "fsdp1":
        return raised(UnsupportedModelError, params.freeze, model, "lm_head")
    backward(model)
    with torch.no_grad():
        loss_of(model)
    params.freeze(model, "lm_head")
    backward(model)
    report = params.gradient_report(model)
    return params.count_parameters(model).frozen, report.frozen, len(report.rows)


def swapped_out():
    """NVMe offload needs libaio, so this does to each slice what DeepSpeed's swapper does when it releases one."""
    engine = backends.wrap("zero3", tiny_llama())
    backward(engine)
    for parameter in engine.parameters():
        parameter.ds_tensor.data = torch.tensor(1, dtype=parameter.dtype)
    return params.gradient_report(engine).total_norm, params.count_parameters(engine)


def trained_in_fp16(stage):
    """A Trainer whose fp16 is set in DeepSpeed's config alone, from a scale at which the first steps overflow."""
    import accelerate

    from tests.trainer.runs import make_trainer, sequences
    from toolkit.trainer import GradientCallback

    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}  # accelerate wants them, though the group exists
    type(init_deepspeed().get_accelerator()).is_fp16_supported = lambda self: True
    config = backends.zero_config(stage) | {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto"}
    config["fp16"] = {"enabled": True, "initial_scale_power": 20, "hysteresis": 1}
    settings = {"deepspeed": config, "use_cpu": False, "optim": "adamw_torch", "callbacks": [GradientCallback()]}
    settings["fp16_full_eval"] = True  # without this or fp16=, the Trainer refuses such a config when given directly
    on_cpus = ("gloo", accelerate.DistributedType.MULTI_CPU)  # accelerate offers DeepSpeed only to accelerators
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="error", category=TrainingWarning):
        with mock.patch.object(accelerate.PartialState, "_prepare_backend", return_value=on_cpus):
            trainer = make_trainer(folder, tiny_llama(), sequences([8] * 20), **settings)
        trainer.train()
    return trainer.state.global_step, trainer.model_wrapped.skipped_steps


def on_each_rank():
    seen = {}
    for backend in filter(backends.is_available, TORCH + ZERO):
        seen["monitor", backend] = monitored(backend)
        seen["optimizers", backend] = optimizers(backend)
        if backend in TORCH:
            seen["clipped", backend], seen["spoilt", backend] = clipped_and_spoilt(backend)
        if backend.startswith("fsdp"):
            seen["frozen", backend] = frozen(backend)
            seen["healthy", backend] = trained_with(backend, is_early=False)
    if backends.is_available("fsdp2"):
        seen["early", "fsdp2"] = trained_with("fsdp2", is_early=True)
    if backends.is_available("zero3"):
        seen["nvme", "zero3"] = swapped_out()
        seen["fp16", "zero2"] = trained_in_fp16(2)
    return seen


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(on_each_rank)


@pytest.fixture(scope="module")
def true_norm():
    model = tiny_llama()
    backward(model)
    return torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()


@each(TORCH)
def test_max_norm_clips_the_whole_model(ranks, true_norm, backend):
    assert [rank["clipped", backend] for rank in ranks] == [pytest.approx((true_norm, 0.01), rel=1e-4)] * 2


@each(TORCH + ZERO)
def test_the_norm_is_the_unsharded_models_and_all_ranks_raise_alike(ranks, true_norm, backend):
    (norm, error), (other_norm, other_error) = [rank["monitor", backend] for rank in ranks]
    assert norm == other_norm == pytest.approx(true_norm, rel=1e-4)
    assert str(error) == str(other_error)
    assert "The loss was already NaN" in str(error)
    assert error.module == (CULPRIT if backend == "ddp" else None)
    assert ("on rank 1" if backend == "ddp" else "not safe to run a batch again") in str(error)


@each(TORCH)
def test_a_gradient_that_is_spoilt_after_the_backward_pass_is_seen(ranks, backend):
    assert "after reduction and clipping" in str(ranks[0]["spoilt", backend])


@each(TORCH)
def test_an_optimizer_made_before_and_after_wrapping(ranks, backend):
    early, late = ranks[0]["optimizers", backend]
    assert late.ok
    assert (late.groups[0].tensors, late.groups[0].parameters) == (21, LLAMA_PARAMETERS)
    replaced = {"ddp": 0, "fsdp1_orig": 0, "tensor_parallel": 6, "fsdp1": 20, "fsdp2": 20}[backend]
    assert (early.foreign, len(early.missing)) == (replaced, replaced + 1)


@each(ZERO)
def test_zero_optimizers_show_the_groups_that_they_were_given(ranks, backend):
    model = tiny_llama()
    reports, refusal = ranks[0]["optimizers", backend]
    assert reports == [params.optimizer_report(model, two_groups(model))] * 2
    assert reports[0].missing == ("lm_head.weight",)
    assert "before deepspeed.initialize" in str(refusal)


@each(["fsdp1_orig", "fsdp2"])
def test_freezing_a_sharded_model(ranks, backend):
    assert [rank["frozen", backend] for rank in ranks] == [(6400, (), 20)] * 2


def test_part_of_a_flat_parameter_cannot_be_frozen(ranks):
    assert "use_orig_params=True" in str(ranks[0]["frozen", "fsdp1"])


@each(["zero3"])
def test_weights_that_are_swapped_out(ranks, true_norm, backend):
    norm, count = ranks[0]["nvme", backend]
    assert norm == pytest.approx(true_norm, rel=1e-4)
    assert (count.total, count.bytes, count.local_bytes) == (LLAMA_PARAMETERS, 4 * LLAMA_PARAMETERS, 0)


@each(["zero2"])
def test_fp16_in_deepspeeds_config_is_loss_scaling(ranks, backend):
    steps, skipped = ranks[0]["fp16", backend]
    assert 0 < skipped < steps == 10


@each(["fsdp1", "fsdp1_orig", "fsdp2"])
def test_a_healthy_sharded_run_gets_no_warning(ranks, backend):
    assert ranks[0]["healthy", backend] == []


@each(["fsdp2"])
def test_an_optimizer_that_was_made_before_sharding(ranks, backend):
    [message], on_other_rank = (rank["early", backend] for rank in ranks)
    assert ("the optimizer lacks 21 of 21" in message, on_other_rank) == (True, [])
