"""What an import and a command cost in a fresh process, beside numpy and Pillow."""

import compileall
import functools
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import toolkit
from benchmarks.harness import format_seconds, median_times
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

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text('{"model_type": "mixtral"}')
        [seconds] = median_times([functools.partial(python, "-m", "toolkit", "flops", folder, "--seq-len", "4096")], 10)
    print(f"python -m toolkit flops, from start to exit: {format_seconds(seconds)}", end="; ")
    print(f"goal 300 ms: {'met' if seconds < 0.3 else 'NOT MET'}")


if __name__ == "__main__":
    main()
