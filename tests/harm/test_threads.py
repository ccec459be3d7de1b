"""Other threads neither suffer from our calls nor count in them."""

import os
import random
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from tests.flops.reference import TINY_LLAMA
from tests.harm.world import Tripwire, World, process_state, second_thread
from tests.support.models import tiny_llama
from toolkit.flops import ThroughputMeter, trace_flops
from toolkit.memory import estimate_memory

CHURN = """
import sys, threading, time, torch
from toolkit.flops import ThroughputMeter

def augment():
    matrix, image, kernel = torch.ones(64, 64), torch.ones(1, 3, 32, 32), torch.ones(3, 3, 3, 3)
    while time.monotonic() < end:
        assert (matrix @ matrix)[0, 0] == 64 and torch.conv2d(image, kernel)[0, 0, 0, 0] == 27

model, counts = torch.nn.Linear(16, 16), set()
end = time.monotonic() + float(sys.argv[1])
threads = [threading.Thread(target=augment) for _ in range(3)]
for thread in threads:
    thread.start()
while time.monotonic() < end:
    with ThroughputMeter.for_model(model, peak=1e15) as meter:
        for _ in range(3):
            model(torch.ones(4, 16)).sum().backward()
            rates = meter.step()
            with meter.pause():
                pass
    counts.add(round(rates.hfu * 1e15 / rates.tokens_per_second))
print(counts)
"""


def test_meters_open_pause_and_close_beside_three_busy_threads():
    seconds = os.environ.get("CHURN_SECONDS", "60")
    done = subprocess.run([sys.executable, "-c", CHURN, seconds], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (0, f"{{{2 * 2 * 16 * 16}}}\n"), done.stderr
    assert "Traceback" not in done.stderr


def test_threads_that_run_the_model_count_as_data_parallels_do():
    model = torch.nn.Linear(16, 16)
    with ThroughputMeter.for_model(model, peak=1e15) as meter, second_thread():
        for _ in range(3):
            with ThreadPoolExecutor(2) as replicas:
                outputs = list(replicas.map(model, torch.ones(2, 4, 16)))
            torch.cat(outputs).sum().backward()
            rates = meter.step()
    assert round(rates.flops_per_second / rates.tokens_per_second) == 2 * 2 * 16 * 16
    assert rates.hfu == rates.mfu


def test_overlapping_calls_agree_and_leave_the_process_alone():
    model = tiny_llama()
    questions = [lambda: trace_flops(model, inputs=torch.ones(1, 8).long()), lambda: estimate_memory(TINY_LLAMA, 16)]
    alone = [ask() for ask in questions]
    before = process_state(), list(map(id, model.parameters()))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda ask: ask(), questions * 4)) == alone * 4
    assert (process_state(), list(map(id, model.parameters()))) == before


def test_during_a_trace_another_thread_draws_warns_and_compiles_as_ever(tmp_path):
    def draws():
        return torch.rand(()).item(), random.random(), np.random.rand()

    def meanwhile():
        seen.append(draws())
        warnings.warn("the user's own", stacklevel=1)
        torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(2))

    def on_another_thread():
        thread = threading.Thread(target=meanwhile)
        thread.start()
        thread.join()

    seen, graphs = [], []
    World(tmp_path)
    expected = [draws(), draws()]
    world = World(tmp_path)
    Tripwire.action = on_another_thread
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        estimate_memory(world.model, 9)
    assert [*seen, draws()] == expected
    assert len(graphs) == 1
    assert "the user's own" in [str(warning.message) for warning in caught]
