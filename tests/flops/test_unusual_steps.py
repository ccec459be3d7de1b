"""Steps that differ from the rest, beside torch's counter in every step and a clock that only the test moves."""

import types

import pytest
import torch
from torch import nn

from tests.flops.counting import PEAK, counted_by_torch, is_torch_untouched
from toolkit.flops import ThroughputMeter

WINDOW, START, STEPS = 20, 45, 130


class Run:
    """A step takes a second, and `delay` more if it does the extra work."""

    def __init__(self, extra, delay, period, *, varies=False):
        self.model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
        self.forward, self.teacher = self.model, nn.Linear(64, 64)
        self.extra, self.delay, self.varies = extra, delay, varies
        self.has_extra = lambda number: number >= START and number % period == 0
        self.now, self.untouched = 0.0, []

    def rows(self, number):
        return 8 + self.varies * (number * number % 7)

    def step(self, number):
        extra = self.extra if self.has_extra(number) else None
        self.now += 1 + self.delay * (extra is not None)
        inputs = torch.ones(self.rows(number), 16, requires_grad=True)
        self.teach(extra == "teacher first")
        outputs = self.forward(inputs)
        self.teach(extra == "teacher second")
        loss = outputs.square().sum()
        if extra == "penalty":
            loss = loss + torch.autograd.grad(loss, inputs, create_graph=True)[0].square().sum()
        if extra == "branch":
            loss = loss + self.model[1](outputs).sum()
        if extra == "backward":
            loss.backward(retain_graph=True)
        if extra == "gradient":
            torch.autograd.grad(loss, inputs, retain_graph=True)
        loss.backward()
        self.teach(extra == "teacher last")

    @torch.no_grad()
    def teach(self, should_run):
        if should_run:
            self.teacher(torch.ones(8, 64))

    def wrong_steps(self, monkeypatch, *, compiles=False):
        """Those whose FLOP/s are wrong. The rate of examples must be right in all."""
        costs = [counted_by_torch(lambda: self.step(number)) for number in range(STEPS)]  # noqa: B023
        clock = types.SimpleNamespace(perf_counter=lambda: self.now)
        monkeypatch.setattr("toolkit.flops._window.time", clock)
        monkeypatch.setattr("toolkit.flops._watching.watcher.time", clock)
        monkeypatch.setattr("toolkit.flops._watching.forecast._SECONDS_PER_MATMUL", 1)
        if compiles:
            torch.compiler.reset()
            self.forward = torch.compile(self.model, backend="aot_eager")
        else:
            self.model[0].register_forward_hook(lambda *_: self.untouched.append(is_torch_untouched()))
        ends, wrong = [], []
        with ThroughputMeter.for_model(self.model, peak=PEAK, window=WINDOW) as meter:
            for number in range(STEPS):
                self.step(number)
                rates = meter.step()
                ends.append(self.now)
                if number >= WINDOW:
                    window, seconds = range(number - WINDOW + 1, number + 1), self.now - ends[number - WINDOW]
                    assert rates.tokens_per_second == pytest.approx(sum(map(self.rows, window)) / seconds)
                    if rates.hfu * PEAK != pytest.approx(sum(costs[each] for each in window) / seconds):
                        wrong.append(number)
        return wrong


WITH_A_SIGN = ["penalty", "branch", "backward", "gradient", "teacher first", "teacher second"]


@pytest.mark.parametrize("extra", WITH_A_SIGN)
def test_work_that_starts_late_is_corrected_in_the_next_step(monkeypatch, extra):
    assert Run(extra, delay=0, period=1).wrong_steps(monkeypatch) == [START]


@pytest.mark.parametrize("varies", [False, True])
@pytest.mark.parametrize("extra", WITH_A_SIGN)
def test_work_that_recurs_is_counted_from_its_second_time(monkeypatch, extra, varies):
    wrong = Run(extra, delay=15, period=16, varies=varies).wrong_steps(monkeypatch)
    # A call of a child has shapes of its own, and it takes two sizes to learn how the cost follows from them.
    last = 64 if not varies else 96 if extra == "branch" else 48 + WINDOW
    assert set(wrong) <= set(range(48, last))


@pytest.mark.parametrize(("period", "wrong"), [(1, range(START, START + 3)), (16, range(48, 100))])
def test_work_that_shows_only_in_the_time_is_found(monkeypatch, period, wrong):
    assert set(Run("teacher last", delay=0.5, period=period).wrong_steps(monkeypatch)) <= set(wrong)


def test_any_new_matmul_in_a_compiled_run_is_noticed(monkeypatch):
    assert Run("teacher last", delay=0, period=1).wrong_steps(monkeypatch, compiles=True) == [START]


def test_a_regular_wait_is_no_reason_to_count(monkeypatch):
    run = Run("waiting", delay=3, period=5)
    assert run.wrong_steps(monkeypatch) == []
    assert run.untouched[START:].count(False) <= 5


def test_a_wait_now_and_then_is_no_reason_to_count(monkeypatch):
    run = Run("waiting", delay=3, period=1)
    run.has_extra = {47, 58, 64, 83, 91, 112}.__contains__
    assert run.wrong_steps(monkeypatch) == []
    assert run.untouched[START:].count(False) == 1  # one step in 100 is counted anyway


def test_two_kinds_of_step_are_both_forecast_in_the_end(monkeypatch):
    run = Run("penalty", delay=1, period=2)
    assert run.wrong_steps(monkeypatch) == [46, 47]
    assert all(run.untouched[-40:])


@pytest.mark.parametrize("frozen", range(5))
def test_the_step_in_which_a_layer_is_frozen_is_corrected(monkeypatch, frozen):
    monkeypatch.setattr(
        "toolkit.flops._watching.watcher._FLAGS_IN_A_STEP", 1
    )  # so that it may be noticed in a later step
    run = Run(None, delay=0, period=1)
    step = run.step
    run.step = lambda number: (run.model[0].requires_grad_(number < START + frozen), step(number))
    assert run.wrong_steps(monkeypatch) == [START + frozen]
