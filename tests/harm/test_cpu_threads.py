"""A sandbox lets the caller's OpenMP workers go. The caller's own work must be the same afterwards."""

import subprocess
import sys

SCRIPT = """
import os, signal, threading, torch
from toolkit.checks import compare_outputs

torch.set_num_threads(3)
model, numbers, denormals = torch.nn.Linear(8, 8), torch.rand(2**20), torch.full([2**20], 1e-40)

def figures():
    return torch.get_num_threads(), numbers.sum().item(), (denormals * 2).view(torch.int32).count_nonzero().item()

for flushes in False, True:
    figures()  # the workers start
    torch.set_flush_denormal(flushes)
    before = figures()
    assert compare_outputs(model, model, torch.rand(4, 8)).same
    assert figures() == before
torch.set_flush_denormal(False)

is_inside, may_end = threading.Event(), threading.Event()
slow = torch.nn.Linear(8, 8)
slow.register_forward_hook(lambda *_: is_inside.set() or may_end.wait() and None)
threading.Thread(target=compare_outputs, args=[slow, slow, torch.rand(4, 8)]).start()
is_inside.wait()
if not os.fork():
    signal.alarm(30)
    os._exit(not compare_outputs(model, model, torch.rand(4, 8)).same)
may_end.set()
assert os.wait()[1] == 0, "a forked process hangs or fails"
"""


def test_threads_compute_the_same_afterwards_and_a_forked_process_does_not_hang():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
