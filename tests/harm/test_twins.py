"""After any question, however it ends, the process trains as a twin that never asked it.

Each public call that is given a live model, and promises to leave it alone, has a row in `QUESTIONS`. Those that change
it are interrupted at every line in their own tests, with `tests.support.interrupts`.
"""

import contextlib
import io
import itertools
import signal
import sys
import threading

import pytest
import torch

from tests.harm.world import Tripwire, World, second_thread
from toolkit import checks, flops, memory, params
from toolkit.errors import UnsupportedModelError
from toolkit.trainer import check_trainer


def _adamw_of(world):
    return lambda _: torch.optim.AdamW(world.model.parameters())


def _step(model, batch):
    return model(**batch).loss


QUESTIONS = {
    "estimate_flops": lambda w: flops.estimate_flops(w.model.config, 9),
    "trace_flops, by length": lambda w: flops.trace_flops(w.model, 9),
    "trace_flops, with values": lambda w: flops.trace_flops(w.model, inputs=w.batch()),
    "trace_flops, in inference": lambda w: flops.trace_flops(w.model, inputs=w.batch(), training=False),
    "estimate_memory, of a config": lambda w: memory.estimate_memory(w.model.config, 9, precision="bf16-true"),
    "estimate_memory": lambda w: memory.estimate_memory(w.model, 9, recompute="full", lora=2),
    "estimate_memory, with its own optimizer": lambda w: memory.estimate_memory(w.model, 9, optimizer=_adamw_of(w)),
    "estimate_memory, with the live optimizer": lambda w: memory.estimate_memory(
        w.model, 9, optimizer=lambda _: w.optimizer
    ),
    "estimate_memory, of a step": lambda w: memory.estimate_memory(w.model, inputs=w.batch(), step=_step),
    "estimate_memory, of a trainer": lambda w: memory.estimate_memory(w.trainer, batch_size=3),
    "trace_flops, of a step": lambda w: flops.trace_flops(w.model, inputs=w.batch(), step=_step),
    "largest_batch": lambda w: memory.largest_batch(w.model, 9, device="cpu", capacity="200KiB"),
    "check_run": lambda w: checks.check_run(w.model, [w.batch(), w.batch(7)], optimizer=w.optimizer),
    "check_trainer": lambda w: check_trainer(w.trainer),
    "count_parameters": lambda w: params.count_parameters(w.model),
    "summary": lambda w: params.summary(w.model, io.StringIO(), stats=True),
    "gradient_report": lambda w: params.gradient_report(w.model),
    "optimizer_report": lambda w: params.optimizer_report(w.model, w.optimizer),
    "compare_parameters": lambda w: params.compare_parameters(w.model, w.model.state_dict()),
    "compare_outputs": lambda w: checks.compare_outputs(w.model, w.model, w.batch(), gradients=True),
}

# Each wraps training steps, and yields what to call after each backward pass.
WATCHERS = {
    "ThroughputMeter": (lambda w: flops.ThroughputMeter.for_model(w.model, peak=1e15), lambda meter: meter.step()),
    "GradientMonitor": (
        lambda w: params.GradientMonitor(w.model, optimizer=w.optimizer),
        lambda monitor: monitor.check(),
    ),
    "find_nonfinite": (lambda w: params.find_nonfinite(w.model), lambda _: None),
}


def _fail():
    raise ArithmeticError("the model's own")


def _press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@contextlib.contextmanager
def tripping(action):
    Tripwire.action = action
    try:
        with contextlib.suppress(UnsupportedModelError, ArithmeticError, KeyboardInterrupt):
            yield
    finally:
        Tripwire.action = None


@contextlib.contextmanager
def each_line_of_ours(on_line):
    def trace(frame, event, _):
        if event == "line":
            on_line()
        return trace if frame.f_globals.get("__name__", "").startswith("toolkit") else None

    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        sys.settrace(None)


def interrupted_at(line):
    counter = itertools.count()
    return each_line_of_ours(lambda: next(counter) == line and signal.raise_signal(signal.SIGINT))


def outcome(folder, ask):
    world = World(folder)
    ask(world)
    at_once = world.state()
    world.train(3)
    return at_once, world.state()


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_question_leaves_no_mark(name, tmp_path):
    ask, lines = QUESTIONS[name], []
    ask(World(tmp_path))  # libraries add filters and functions as they are imported
    world = World(tmp_path)
    with each_line_of_ours(lambda: lines.append(1)):
        ask(world)
    endings = {
        "normally": contextlib.nullcontext(),
        "beside a thread": second_thread(),
        "by an error": tripping(_fail),
        "by Ctrl-C in the model": tripping(_press_ctrl_c),
        **{f"by Ctrl-C at {share:.0%}": interrupted_at(int(share * len(lines))) for share in (0.3, 0.6, 0.9)},
    }
    twin = outcome(tmp_path, lambda world: None)
    for ending, context in endings.items():
        assert outcome(tmp_path, context_call(context, ask)) == twin, f"ended {ending}"


def context_call(context, ask):
    def call(world):
        with context:
            ask(world)

    return call


@pytest.mark.parametrize("name", WATCHERS)
@pytest.mark.parametrize("action", [None, _fail, _press_ctrl_c])
def test_a_watcher_changes_nothing_and_leaves_nothing(name, action, tmp_path):
    def run(start, after_backward):
        def steps(world):
            with second_thread(), tripping(None), start(world) as watcher:
                for last in (False, False, True):
                    Tripwire.action = action if last else None
                    world.model(**world.batch()).loss.backward()
                    after_backward(watcher)
                    world.optimizer.step()

        return outcome(tmp_path, steps)

    run(*WATCHERS[name])
    assert run(*WATCHERS[name]) == run(lambda _: contextlib.nullcontext(), lambda _: None)
