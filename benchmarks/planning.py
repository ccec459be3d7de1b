"""What a forecast and a plan cost. `fit_time` has their errors."""

import functools
import statistics

from benchmarks.harness import format_seconds, seconds_of
from tests.flops.reference import config_dict
from toolkit.planning import estimate_time, plan_training

SIZES_OF_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}


def main():
    small = config_dict("llama-3-8b")
    machine = {"device": "H100", "devices": 8}
    for name, config in {"Llama-3-8B": small, "Llama-3-70B": small | SIZES_OF_70B}.items():
        forecast = functools.partial(estimate_time, config, 4096, sharding="fsdp", **machine)
        plan = functools.partial(plan_training, config, 4096, **machine)
        for title, call, goal in ("estimate_time", forecast, 0.5), ("plan_training", plan, 10):
            seconds = statistics.median(seconds_of(call) for _ in range(3))
            print(
                f"{title}, {name}: {format_seconds(seconds)}; goal {goal} s: {'met' if seconds < goal else 'NOT MET'}"
            )


if __name__ == "__main__":
    main()
