"""FLOP counts beside the usual rules of thumb and torch's own counter, and the cost of metering a step."""

import functools
import statistics

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.harness import format_seconds, growth, median_times, race
from tests.flops.reference import TRUTH, build, config_dict
from toolkit._base.text import Table
from toolkit.flops import ThroughputMeter, estimate_flops, trace_flops

LLAMA = config_dict("llama-3-8b")


def errors():
    """Relative errors against torch's counter on the real models, as recorded in the tests' data."""
    found = {"estimate_flops": [], "6 × parameters": []}
    for name, truth in TRUTH.items():
        count = estimate_flops(config_dict(name), truth["seq_len"])
        found["estimate_flops"].append(count.total / truth["forward_backward_flops"] - 1)
        found["6 × parameters"].append(
            6 * truth["total_params"] * truth["seq_len"] / truth["forward_backward_flops"] - 1
        )
    rows = [
        [rule, str(shares.count(0)), f"{statistics.median(map(abs, shares)):.1%}", f"{max(shares, key=abs):+.1%}"]
        for rule, shares in found.items()
    ]
    title = f"Training FLOPs of {len(TRUTH)} real architectures"
    print(Table(["", "exact", "median error", "worst"], rows, "<>>>", [title]).text(), end="\n\n")


def counted_by_torch(config, seq_len):
    """The counter needs a prepared mask on the meta device, where transformers cannot look for packed documents."""
    model, ids = build(config, device="meta"), torch.ones(1, seq_len, dtype=torch.long, device="meta")
    with FlopCounterMode(display=False) as counter:
        model(ids, attention_mask=torch.zeros(1, 1, seq_len, seq_len, device="meta")).logits.sum().backward()
    return counter.get_total_flops()


def main():
    errors()
    calls = [functools.partial(estimate_flops, config_dict(name), 512) for name in TRUTH]
    slowest = max(median_times(calls, repeat=3))
    print(f"estimate_flops, the slowest of those: {format_seconds(slowest)}", end="; ")
    print(f"goal 1 ms: {'met' if slowest < 1e-3 else 'NOT MET'}", end="\n\n")

    race(
        "Llama-3-8B at 4,096 tokens, from its config",
        {
            "estimate_flops": functools.partial(estimate_flops, LLAMA, 4096),
            "trace_flops": functools.partial(trace_flops, LLAMA, 4096),
            "FlopCounterMode on the meta device": functools.partial(counted_by_torch, LLAMA, 4096),
        },
        repeat=2,
    )
    for function in (estimate_flops, trace_flops):
        growth(
            f"{function.__name__}, layers",
            lambda layers, f=function: functools.partial(f, LLAMA | {"num_hidden_layers": layers}, 4096),
            12,
            repeat=2,
        )

    meter, steps = ThroughputMeter(1, peak=989e12), 10_000
    [seconds] = median_times([lambda: [meter.step(4096) for _ in range(steps)]], repeat=3)
    print(f"ThroughputMeter.step: {format_seconds(seconds / steps)}")


if __name__ == "__main__":
    main()
