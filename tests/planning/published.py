"""Published training runs, each as the arguments of `estimate_time` and what was measured."""

import json
from pathlib import Path

_DATA = json.loads(Path(__file__).with_name("published.json").read_text())
RUNS = _DATA["runs"]
FOR_TIME_ONLY = ("interconnect", "devices_per_node", "compile")


def arguments_of(run):
    setup = dict(run["setup"])
    if "lora" in setup:
        from peft import LoraConfig

        setup["lora"] = LoraConfig(**setup["lora"])
    model = _DATA["models"][run["model"]]
    return {"model_or_config": model, "seq_len": run["seq_len"], "batch_size": run["batch_size"], **setup}
