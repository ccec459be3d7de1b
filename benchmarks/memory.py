"""Estimates of training memory beside accelerate's rule, and what an estimate costs."""

import functools
import statistics

import torch
from torch.distributed._tools.mem_tracker import MemTracker

from benchmarks.harness import format_seconds, growth, median_times, peak_memory, race
from tests.flops.reference import config_dict
from tests.memory import real
from tests.planning import published
from toolkit._base.text import Table, format_bytes
from toolkit.memory import estimate_memory, largest_batch, measure_memory
from toolkit.testing import CaptureStd

LLAMA = config_dict("llama-3-8b")


def accelerates_rule(arguments):
    """`accelerate estimate-memory` takes training with Adam to need four times the model's size."""
    with torch.device("meta"):
        model = real.make_model(arguments["model_or_config"], arguments.get("precision"))
    return 4 * sum(parameter.nbytes for parameter in model.parameters())


def errors(title, data, figure, device):
    found = {"estimate_memory": [], "accelerate: 4 × weights": []}
    for arguments, measured in real.recorded(data).values():
        estimate = estimate_memory(**real.for_estimate(arguments), device=device)
        found["estimate_memory"].append(estimate.peak / measured[figure] - 1)
        found["accelerate: 4 × weights"].append(accelerates_rule(arguments) / measured[figure] - 1)
    rows = [
        [rule, f"{statistics.median(map(abs, shares)):.2%}", f"{min(shares):+.2%}", f"{max(shares):+.2%}"]
        for rule, shares in found.items()
    ]
    above = [f"{len(found['estimate_memory'])} {title}"]
    print(Table(["", "median error", "lowest", "highest"], rows, "<>>>", above).text(), end="\n\n")


def published_errors():
    """These ran model code of their own, FSDP1 or a compiler, none of which is modelled."""
    rows = []
    for figure, field in ("allocated_gib", "peak"), ("reserved_gib", "required"):
        errors = []
        for run in (run for run in published.RUNS if figure in run):
            setup = {
                name: value
                for name, value in published.arguments_of(run).items()
                if name not in published.FOR_TIME_ONLY
            }
            errors.append(getattr(estimate_memory(**setup), field) / 2**30 / run[figure] - 1)
            source = run["source"]
        title = f"{len(errors)} runs of {source}: {field} against {figure.removesuffix('_gib')}"
        rows.append([title, f"{statistics.median(map(abs, errors)):.1%}", f"{min(errors):+.1%}", f"{max(errors):+.1%}"])
    print(Table(["", "median error", "lowest", "highest"], rows, "<>>>").text(), end="\n\n")


def at_depth(layers, **setup):
    return functools.partial(estimate_memory, LLAMA | {"num_hidden_layers": layers}, 4096, **setup)


def measuring():
    """`measure_memory` beside torch's own tracker, and beside the same steps unwatched."""
    model = real.make_model(real.SMALL_LLAMA, "32-true")
    train = functools.partial(real.train, model, real.make_optimizer(model), real.text_batch(128), precision="32-true")

    def inside(make_block, steps=1):
        with CaptureStd(replay=False), make_block():  # torch's profiler logs as it starts and stops
            train(steps=steps)

    ours = functools.partial(inside, functools.partial(measure_memory, "cpu"))
    contenders = {"measure_memory": ours, "torch's MemTracker": functools.partial(inside, MemTracker)}
    race("The peak of a small Llama's step", contenders | {"not measured": functools.partial(train, steps=1)})
    growth("measure_memory, steps", lambda steps: functools.partial(ours, steps), 1)


def main():
    errors("set-ups on a CPU", "cpu", "peak", "cpu")
    errors("set-ups on an H200", "h200", "allocated", "H200")
    errors("published runs on an L40S, against reserved memory", "l40s", "reserved", "L40S")
    published_errors()

    for name, goal in {"llama-3-8b": 5, "deepseek-v3": 15}.items():
        call = functools.partial(estimate_memory, config_dict(name), 4096)
        [seconds] = median_times([call], repeat=1)
        verdict = "met" if seconds < goal else "NOT MET"
        rise = format_bytes(peak_memory(call) or 0)
        print(f"{name} at 4,096 tokens: {format_seconds(seconds)} and {rise}; goal {goal} s: {verdict}")
    for title, setup in {"estimate_memory": {}, "estimate_memory with LoRA": {"lora": 16}}.items():
        growth(f"{title}, layers", functools.partial(at_depth, **setup), 12, repeat=3)
    growth("estimate_memory, tokens", lambda length: functools.partial(estimate_memory, LLAMA, length), 4096, repeat=3)
    plan = functools.partial(largest_batch, LLAMA, 512, lora=16, recompute="full")
    growth("largest_batch, GiB", lambda size: functools.partial(plan, capacity=f"{size}GiB"), 80, repeat=2)
    measuring()


if __name__ == "__main__":
    main()
