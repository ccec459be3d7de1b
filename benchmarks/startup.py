"""What an import and a command cost in a fresh process, beside numpy and Pillow."""

import compileall
import functools
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import toolkit
from benchmarks.harness import format_seconds, seconds_of
from tests.support.api import MODULES
from toolkit._base.text import Table

YARDSTICK = "import numpy, PIL.Image"
CALLBACKS = {"toolkit.trainer", "toolkit.lightning"}  # these subclass their frameworks' classes, and so import torch
GOALS = {f"import {module}": 1.5 if module == "toolkit.vision" else 1 for module in MODULES if module not in CALLBACKS}
PEERS = ["from transformers.testing_utils import CaptureStd", "from torchvision.utils import draw_bounding_boxes"]


def python(*arguments: str) -> str:
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stdout


def import_seconds(statement: str) -> float:
    """Timed inside the process, so that the interpreter's own start does not flatter the ratios."""
    return float(python("-c", f"from time import perf_counter as t; start = t(); {statement}; print(t() - start)"))


def main() -> None:
    compileall.compile_dir(toolkit.__path__[0], quiet=1)  # as pip has done for the others
    rounds = [{statement: import_seconds(statement) for statement in (YARDSTICK, *GOALS)} for _ in range(15)]
    medians = {statement: statistics.median(times[statement] for times in rounds) for statement in rounds[0]}
    medians |= {statement: statistics.median(import_seconds(statement) for _ in range(3)) for statement in PEERS}
    rows = []
    for statement, seconds in medians.items():
        ratio, goal = seconds / medians[YARDSTICK], GOALS.get(statement)
        verdict = "" if goal is None else f"goal {goal}×: {'met' if ratio <= goal else 'NOT MET'}"
        rows.append([statement, format_seconds(seconds), f"{ratio:.2f}×", verdict])
    print(Table(["", "time", "against the first", ""], rows, "<>><").text(), end="\n\n")

    time_commands()


def time_commands() -> None:
    with tempfile.TemporaryDirectory() as folder:
        config, weights, run = (str(Path(folder, name)) for name in ("mixtral.json", "weights.safetensors", "run"))
        Path(config).write_text('{"model_type": "mixtral"}')
        save_file({f"layers.{index}.weight": np.ones((64, 64), np.float32) for index in range(100)}, weights)
        machine = ["--seq-len", "4k", "--device", "H100", "--devices", "8"]
        commands = {
            "flops, a config": (["flops", config, "--seq-len", "4k"], 9),
            "params, a file of weights": (["params", weights], 9),
            "verify, that file": (["verify", weights], 9),
            "latest, no saves": (["latest", run], 9),
            "diff, that file": (["diff", weights, weights], 3),
            "params, a config": (["params", config], 3),
            "memory, the usual recipes": (["memory", config, *machine], 1),
            "plan": (["plan", config, *machine], 1),
        }
        rows = []
        for name, (arguments, repeat) in commands.items():
            call = functools.partial(python, "-m", "toolkit", *arguments)
            rows.append([name, format_seconds(statistics.median(seconds_of(call) for _ in range(repeat)))])
    print(Table(["command", "from start to exit"], rows, "<>").text())


if __name__ == "__main__":
    main()
