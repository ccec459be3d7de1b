"""`Throughput.waiting`, on a clock that only the test moves."""

import types
import warnings

import pytest
import torch
from torch import nn

from tests.flops.counting import is_torch_untouched
from toolkit.errors import TrainingWarning
from toolkit.flops import ThroughputMeter


@pytest.fixture
def spend(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr("toolkit.flops._window.time", clock)
    return lambda seconds: setattr(clock, "now", clock.now + seconds)


@pytest.mark.parametrize(("loading", "warned"), [(0, 0), (1, 0), (9, 1)])
def test_only_the_time_before_a_batch_counts(spend, loading, warned):
    model, encoder = nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)
    model.register_forward_hook(lambda *_: spend(2))
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: spend(3))
    with (
        warnings.catch_warnings(record=True, action="always") as seen,
        ThroughputMeter.for_model(model, peak=1e15) as meter,
    ):
        for _ in range(12):
            for _ in range(2):
                spend(loading)
                latents = encoder(torch.ones(1, 4))
                spend(1)
                model(latents).sum().backward()
            optimizer.step()
            rates = meter.step()
            with meter.pause():
                spend(100)
    assert rates.waiting == pytest.approx(2 * loading / (2 * loading + 9))
    assert rates.peak_memory is None
    assert ["waits for data in 67%" in str(warning.message) for warning in seen] == [True] * warned
    assert str(rates).startswith(f"{2 / (2 * loading + 9):.2g} examples/s")


@pytest.mark.parametrize("batches", [1, 2])
def test_steps_that_are_not_counted_are_timed_too(spend, forecast, batches):
    model, untouched = nn.Linear(4, 4), []
    model.register_forward_hook(lambda *_: spend(9) or untouched.append(is_torch_untouched()))
    with ThroughputMeter.for_model(model, peak=1e15, window=1) as meter:
        for step in range(30):
            for _ in range(batches):
                spend(step % 3)
                model(torch.ones(1, 4)).sum().backward()
            assert meter.step().waiting == (pytest.approx(step % 3 / (step % 3 + 9)) if step else None)
    assert any(untouched)


def test_a_meter_that_saw_no_step_says_so():
    model = nn.Linear(2, 1)
    with pytest.warns(TrainingWarning, match="20 batches and no step"), ThroughputMeter.for_model(model):  # noqa: PT031
        for _ in range(20):
            model(torch.ones(1, 2)).backward()


@pytest.mark.parametrize(("period", "warned"), [(4, 1), (16, 1), (32, 1), (60, 0)])
def test_stalls_that_keep_coming_are_told_and_a_few_are_not(spend, period, warned):
    model = nn.Linear(4, 4)
    model.register_forward_hook(lambda *_: spend(0.1))
    with (
        warnings.catch_warnings(record=True, action="always") as seen,
        ThroughputMeter.for_model(model, peak=1e15) as meter,
    ):
        for step in range(1, 200):
            spend(0 if step % period else 10)
            model(torch.ones(1, 4)).sum().backward()
            meter.step()
    assert ["waits for data" in str(warning.message) for warning in seen] == [True] * warned


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_model_that_is_compiled_from_outside(spend, backend):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    compiled = torch.compile(model, backend=backend)
    with ThroughputMeter.for_model(model, peak=1e15) as meter:
        for _ in range(6):
            spend(1)
            loss = compiled(torch.ones(2, 4)).sum()
            spend(3)
            loss.backward()
            rates = meter.step()
    torch.compiler.reset()
    assert rates.waiting == pytest.approx(1 / 4)


def test_augmenting_a_recorded_batch_is_no_wait(spend):
    model = nn.Linear(4, 4)
    with ThroughputMeter.for_model(model, peak=1e15) as meter:
        for _ in range(12):
            spend(1)
            meter.record(batch := torch.ones(1, 4))
            spend(9)
            model(batch).sum().backward()
            rates = meter.step()
    assert rates.waiting == pytest.approx(0.1)
