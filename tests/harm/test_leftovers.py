"""Nothing of ours stays in a cache, a copy, a saved file or a finished run."""

import copy
import functools
import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

from tests.trainer.runs import make_trainer, sequences, tiny_llama
from toolkit.errors import ToolkitError, UnsupportedModelError
from toolkit.flops import ThroughputMeter, trace_flops
from toolkit.memory import estimate_memory
from toolkit.params import GradientMonitor, find_nonfinite
from toolkit.trainer import GradientCallback, ThroughputCallback

WATCHERS = [functools.partial(ThroughputMeter.for_model, peak=1e15), GradientMonitor, find_nonfinite]


def count_hooks(model):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules())


@pytest.mark.parametrize("ask", [functools.partial(estimate_memory, precision="32-true"), trace_flops])
def test_a_cached_constant_becomes_real_and_a_cached_activation_raises(ask):
    class Caching(nn.Embedding):
        mask = last = None

        def forward(self, ids):
            Caching.mask = torch.ones(3, 3).tril()
            Caching.last = Caching.mask @ super().forward(ids)
            return Caching.last

    ask(Caching(4, 2), 3)
    assert type(Caching.mask) is torch.Tensor
    assert Caching.mask.tolist() == [[1, 0, 0], [1, 1, 0], [1, 1, 1]]
    with pytest.raises(ToolkitError, match="Clear that cache"):
        Caching.last + 1


def test_a_table_whose_precision_is_the_plans_is_never_passed_off_as_the_runs():
    class Rotary(nn.Linear):
        def forward(self, x):
            Rotary.table = (torch.arange(4096.0)[:, None] @ torch.ones(1, 2)).cos()
            return super().forward(x) * Rotary.table[-1]

    estimate_memory(Rotary(2, 2), inputs=torch.ones(2), precision="bf16-mixed")
    with pytest.raises(ToolkitError, match="Clear that cache"):
        Rotary.table + 1


def test_an_optimizer_over_the_real_weights_is_counted_and_not_stepped():
    model, batch = nn.Linear(64, 64), torch.ones(2, 64)
    model(batch).sum().backward()
    before = model.weight.clone()
    estimate = estimate_memory(model, inputs=batch, optimizer=lambda _: torch.optim.AdamW(model.parameters()))
    assert estimate.optimizer == 2 * 4 * (64 * 64 + 64)
    assert torch.equal(model.weight, before)
    with pytest.raises(UnsupportedModelError, match="ignores the parameters that it is given"):
        estimate_memory(model, inputs=batch, optimizer=lambda _: torch.optim.AdamW(nn.Linear(3, 3).parameters()))


def test_a_huge_batch_takes_no_memory_and_an_absurd_one_is_refused():
    script = """
import resource
from toolkit.memory import estimate_memory
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
estimate_memory({"model_type": "llama"}, 16)
before = peak()
estimate_memory({"model_type": "llama"}, 2048, batch_size=30_000)
print(peak() - before)
"""
    assert int(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout) < 50
    with pytest.raises(ValueError, match="seq_len is 1,000,000,000; expected at most"):
        estimate_memory({"model_type": "llama"}, 10**9)


@pytest.mark.parametrize("watch", WATCHERS)
def test_no_copy_or_save_names_us(watch):
    model, file, called = nn.Sequential(nn.Linear(2, 2)), io.BytesIO(), []
    with watch(model):
        model(torch.ones(1, 2)).sum().backward()
        torch.save(model, file)
        best = copy.deepcopy(model)
        assert torch.equal(torch.jit.script(model)(torch.ones(2)), model(torch.ones(2)))
        model.register_forward_hook(lambda *_: called.append(True))
        with_users_hook = copy.deepcopy(model)
    assert b"toolkit" not in file.getvalue()
    assert (count_hooks(best), count_hooks(with_users_hook), count_hooks(model)) == (0, 1, 1)


def test_a_model_that_version_0_1_saved_under_its_hooks_loads_and_trains():
    model = torch.load(Path(__file__).with_name("saved_under_hooks.pt"), weights_only=False)
    output = model(torch.ones(1, 2))
    output.sum().backward()
    assert output.tolist() == [[3.5, 7.5]]
    assert model[0].weight.grad.tolist() == [[1, 1], [1, 1]]


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("route", ["attach", "callbacks", "add_callback"])
def test_no_hook_outlives_a_failed_run(route, error, tmp_path):
    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 2:
                assert count_hooks(model)
                raise error

    model, ours = tiny_llama(), [ThroughputCallback(peak=1e15), GradientCallback()]
    trainer = make_trainer(
        tmp_path, model, sequences([8] * 4), callbacks=[Stop(), *(ours if route == "callbacks" else ())]
    )
    for callback in ours if route != "callbacks" else ():
        callback.attach(trainer) if route == "attach" else trainer.add_callback(callback)
    with pytest.raises(error):
        trainer.train()
    assert count_hooks(model) == 0
    assert "GenericMode" not in str(torch._C._dispatch_tls_local_include_set())
