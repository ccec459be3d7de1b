"""The flags that describe a run, which `memory` and `plan` share."""

import argparse
from typing import Any

from toolkit._runs.spec import CHOICES

# Any of these describes one run. The others describe the machine or the data, and apply to every usual recipe.
RECIPE = ("batch_size", "precision", "optimizer", "recompute", "lora", "quantize", "sharding", "offload")
_OTHERS = ("device", "capacity", "devices", "accumulation", "loss", "dtype", "adapter_dtype", "attn_implementation")
_HELP = {
    "device": "cuda (the default), cpu, or a name such as 'RTX 4090'",
    "capacity": "the device's memory, such as 24GiB",
    "devices": "how many devices share the run",
    "accumulation": "micro-batches in a step",
    "loss": "a chunked or tiled loss never holds all the logits",
    "dtype": "of the stored weights",
    "batch_size": "sequences in one device's micro-batch",
    "recompute": "checkpoint every layer",
    "lora": "train adapters of this rank on all linear layers",
    "quantize": "the format of the frozen weights",
    "offload": "what to keep in the host's memory",
}


def add_setup_flags(parser: argparse.ArgumentParser, recipe_help: str) -> None:
    recipe = parser.add_argument_group("recipe", recipe_help)
    for name in (*_OTHERS, *RECIPE):
        is_number = name in ("devices", "accumulation", "batch_size", "lora")
        kind: dict[str, Any] = {"type": int, "metavar": "N"} if is_number else {}
        if name in CHOICES:
            kind["choices"] = [choice for choice in CHOICES[name] if choice is not None]
        (recipe if name in RECIPE else parser).add_argument(f"--{name.replace('_', '-')}", help=_HELP.get(name), **kind)


def given_setup(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in (*_OTHERS, *RECIPE) if getattr(args, name) is not None}
