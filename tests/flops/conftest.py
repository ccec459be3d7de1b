import types

import pytest
import torch

from tests.flops.counting import PEAK
from toolkit.flops import ThroughputMeter


@pytest.fixture
def run(monkeypatch):
    """Runs the first of some steps as a warm-up, then each of them, and returns their rates."""
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr("toolkit.flops._window.time", clock)

    def run(model, *steps, **settings):
        rates = []
        with ThroughputMeter.for_model(model, **{"peak": PEAK, "window": 1} | settings) as meter:
            for step in (steps[0], *steps):
                step(meter) if getattr(step, "takes_meter", False) else step()
                clock.now += 1
                rates.append(meter.step())
        return rates[1:] if len(steps) > 1 else rates[1]

    return run


@pytest.fixture
def forecast(monkeypatch):
    """Forecasts even for a window of one step, and however slow the machine is."""
    monkeypatch.setattr("toolkit.flops._watching.forecast._SHORTEST_WINDOW", 1)
    monkeypatch.setattr("toolkit.flops._watching.forecast._SECONDS_PER_MATMUL", 1)
    monkeypatch.setattr("toolkit.flops._watching.forecast._LONGEST_GAP", 5)
    monkeypatch.setattr("toolkit.flops._watching.forecast._UNUSUAL_RATE", 1e9)
    torch.manual_seed(0)
