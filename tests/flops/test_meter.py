"""`ThroughputMeter`, on a clock that the tests control."""

import types
from unittest import mock

import pytest
import torch

from tests.flops.reference import TINY_LLAMA
from toolkit.errors import TrainingWarning
from toolkit.flops import Throughput, ThroughputMeter, estimate_flops, peak_flops

# Round figures are easier to check than real ones, and some of them exceed the peak.
pytestmark = pytest.mark.filterwarnings("ignore:MFU is")


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr("toolkit.flops._window.time", clock)
    return clock


@pytest.fixture
def step(clock):
    def run(meter, tokens, seconds):
        clock.now += seconds
        return meter.step(tokens)

    return run


def test_the_first_step_is_a_warm_up(step):
    meter = ThroughputMeter(1000, peak=1e5)
    assert step(meter, 999, 60) == Throughput(None, None, None, None)
    assert step(meter, 100, 2) == Throughput(50, 50_000, 0.5, 0.5)


def test_the_figures_are_totals_over_the_window_and_not_a_mean_of_rates(step):
    meter = ThroughputMeter(1, peak=1, window=2)
    rates = [step(meter, *work).tokens_per_second for work in [(1, 1), (10, 1), (10, 4), (60, 3), (0, 1)]]
    assert rates == [None, 10, 20 / 5, 70 / 7, 60 / 4]


def test_recomputation_counts_for_hfu_alone(step):
    count = estimate_flops(TINY_LLAMA, 16, recompute="full")
    meter = ThroughputMeter(count, peak=1e7)
    step(meter, 16, 1)
    model = count.forward + count.backward
    assert step(meter, 16, 1).to_log() == pytest.approx(
        {"tokens_per_second": 16, "flops_per_second": model, "mfu": model / 1e7, "hfu": count.total / 1e7}
    )


def test_paused_time_is_left_out_even_if_nested_or_ended_by_an_error(clock, step):
    meter = ThroughputMeter(1, peak=1)
    with meter.pause():  # before the first step, it must not start the clock
        clock.now += 100
    assert step(meter, 12, 100).mfu is None

    def evaluate():
        with meter.pause():
            with meter.pause():
                clock.now += 100
            clock.now += 100
            raise KeyError

    clock.now += 1
    with pytest.raises(KeyError):
        evaluate()
    assert step(meter, 12, 2).tokens_per_second == 12 / 3


def test_an_asynchronous_device_is_timed_by_its_events_and_never_waited_for(clock, step):
    """No GPU is at hand, so these events stand in for CUDA's: each happens when the queued work is done."""
    queued_until = 0.0

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.moment = max(queued_until, clock.now)

        def query(self):
            return self.moment <= clock.now

        def elapsed_time(self, end):
            assert end.query()
            return 1000 * (end.moment - self.moment)

    meter, rates = ThroughputMeter(1, peak=1), []
    with mock.patch.multiple(torch.cuda, is_initialized=lambda: True, Event=Event, synchronize=None):
        for _ in range(6):  # the host queues a step in one second, and the device needs three
            queued_until += 3
            rates.append(step(meter, 30, 1).tokens_per_second)
    assert rates == [None] * 5 + [10]


def test_the_default_peak_is_the_current_devices(step):
    with mock.patch.object(torch.cuda, "is_available", return_value=False):
        meter = ThroughputMeter(1e6)
    step(meter, 1, 1)
    assert step(meter, torch.tensor(8), 1).mfu == 8e6 / peak_flops("cpu", "float32")


def test_an_unknown_device_warns_and_gives_the_rates(step):
    with (
        mock.patch.multiple(torch.cuda, is_available=lambda: True, get_device_name=lambda index: "NVIDIA Z1"),
        pytest.warns(UserWarning, match="NVIDIA Z1.*peak=") as caught,
    ):
        meter = ThroughputMeter(1e9)
    assert caught[0].filename == __file__
    step(meter, 1, 1)
    assert str(step(meter, 8, 2)) == "4 tokens/s, 4 GFLOP/s"


@pytest.mark.parametrize("settings", [{"flops": 0}, {"peak": -1}, {"window": 0}], ids=str)
def test_bad_settings(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        ThroughputMeter(**{"flops": 1} | settings)


def test_an_impossible_mfu_gets_one_warning_that_names_the_causes(step):
    meter = ThroughputMeter(1e9, peak=312)
    with pytest.warns(TrainingWarning, match="no device can reach.*precision.*all devices") as caught:
        rates = [step(meter, 1, 1) for _ in range(4)]
    assert [warning.filename for warning in caught] == [__file__]
    assert rates[-1].mfu > 1


def test_a_refused_step_changes_nothing(step):
    meter = ThroughputMeter(1, peak=1)
    step(meter, 1, 1)
    with pytest.raises(ValueError, match="tokens is -1"):
        step(meter, -1, 1)
    assert step(meter, 6, 1).tokens_per_second == 3
