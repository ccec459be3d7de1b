"""`training-toolkit memory`."""

import argparse
import sys
from typing import Any, NamedTuple

from toolkit import memory
from toolkit._base.text import Table, format_bytes
from toolkit._cli.building import building_a_model
from toolkit._cli.common import Answer, add_model_arguments, config_path
from toolkit._runs.spec import CHOICES
from toolkit.errors import ToolkitError

SUMMARY = "whether training fits on a device, and the largest batch that does"

# Any of these flags asks for one run. The others describe the machine or the data, and apply to every usual recipe.
_RECIPE_FLAGS = ("batch_size", "precision", "optimizer", "recompute", "lora", "quantize", "sharding", "offload", "args")
_OTHER_FLAGS = (
    "dtype",
    "adapter_dtype",
    "accumulation",
    "loss",
    "attn_implementation",
    "devices",
    "device",
    "capacity",
)

_CHECKPOINTED = {"recompute": "full"}
_LORA = _CHECKPOINTED | {"precision": "bf16-true", "lora": 16}
_RECIPES: dict[str, dict[str, Any]] = {
    "full fine-tuning": {},
    "full, checkpointing": _CHECKPOINTED,
    "LoRA, checkpointing": _LORA,
    "QLoRA, checkpointing": _LORA | {"quantize": "nf4"},
}
_SHARDED_RECIPES: dict[str, dict[str, Any]] = {
    "ZeRO-2, checkpointing": _CHECKPOINTED | {"sharding": "zero2"},
    "ZeRO-3, checkpointing": _CHECKPOINTED | {"sharding": "zero3"},
    "FSDP, checkpointing": _CHECKPOINTED | {"sharding": "fsdp"},
    "FSDP, LoRA, checkpointing": _LORA | {"sharding": "fsdp"},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--seq-len", type=int, metavar="N", help="tokens in a sequence; by default max_length in --args"
    )
    parser.add_argument("--device", help="cuda (the default), cpu, or a name such as 'RTX 4090'")
    parser.add_argument("--capacity", metavar="SIZE", help="the device's memory, such as 24GiB")
    parser.add_argument("--devices", type=int, metavar="N", help="how many devices share the run")
    parser.add_argument("--accumulation", type=int, metavar="N", help="micro-batches in a step")
    parser.add_argument("--loss", choices=_choices("loss"), help="a chunked or tiled loss never holds all the logits")
    parser.add_argument("--dtype", choices=_choices("dtype"), help="of the stored weights")
    parser.add_argument("--adapter-dtype", choices=_choices("adapter_dtype"))
    parser.add_argument("--attn-implementation", choices=_choices("attn_implementation"))

    recipe = parser.add_argument_group("recipe", "With none of these, the usual recipes are compared.")
    recipe.add_argument("--batch-size", type=int, metavar="N", help="sequences in one device's micro-batch")
    recipe.add_argument("--precision", choices=_choices("precision"))
    recipe.add_argument("--optimizer", choices=_choices("optimizer"))
    recipe.add_argument("--recompute", choices=_choices("recompute"), help="checkpoint every layer")
    recipe.add_argument("--lora", type=int, metavar="RANK", help="train adapters on all linear layers")
    recipe.add_argument("--quantize", choices=_choices("quantize"), help="the format of the frozen weights")
    recipe.add_argument("--sharding", choices=_choices("sharding"))
    recipe.add_argument("--offload", choices=_choices("offload"), help="what to keep in the host's memory")
    recipe.add_argument("--args", nargs="+", metavar="FILE", help="a trl YAML, an accelerate YAML, a DeepSpeed JSON")


def _choices(name: str) -> list[str]:
    return [choice for choice in CHOICES[name] if choice is not None]


class _Plan(NamedTuple):
    estimate: memory.MemoryEstimate
    largest_batch: int | None  # None without a known capacity

    def to_dict(self) -> dict[str, Any]:
        return self.estimate.to_dict() | {"largest_batch": self.largest_batch}


def run(args: argparse.Namespace) -> Answer:
    if args.seq_len is None and args.args is None:
        raise ValueError("--seq-len is required, unless a file in --args has max_length")
    config = config_path(args)
    flags = {name: getattr(args, name) for name in (*_RECIPE_FLAGS, *_OTHER_FLAGS)}
    setup = {name: value for name, value in flags.items() if value is not None}
    if setup.keys().isdisjoint(_RECIPE_FLAGS):
        return _compare_recipes(config, args.seq_len, setup)
    plan = _plan(config, args.seq_len, setup)
    largest = "" if plan.largest_batch is None else f"\nLargest batch that fits: {plan.largest_batch:,}"
    return Answer(f"{plan.estimate}{largest}", plan.to_dict)


def _plan(config: str, seq_len: int, setup: dict[str, Any]) -> _Plan:
    with building_a_model("toolkit.memory.estimate_memory"):
        estimate = memory.estimate_memory(config, seq_len, **setup)
        if estimate.fits is None:
            return _Plan(estimate, None)
        if estimate.setup["batch_size"] == 1 and not estimate.fits:
            return _Plan(estimate, 0)
        at_any_size = {name: value for name, value in setup.items() if name != "batch_size"}
        return _Plan(estimate, memory.largest_batch(config, seq_len, **at_any_size))


def _compare_recipes(config: str, seq_len: int, shared: dict[str, Any]) -> Answer:
    recipes = _RECIPES
    if shared.get("devices", 1) > 1:
        recipes = {f"DDP, {name}": recipe | {"sharding": "ddp"} for name, recipe in _RECIPES.items()}
        recipes |= _SHARDED_RECIPES
    plans: dict[str, _Plan] = {}
    refusals: dict[str, str] = {}
    for number, (name, recipe) in enumerate(recipes.items(), 1):
        try:
            plans[name] = _plan(config, seq_len, shared | recipe)
        except (ToolkitError, ValueError) as error:
            if not plans:  # the first recipe is the plainest, so the fault lies with the model or a flag
                raise
            refusals[name] = str(error)
        print(f"traced {number} of {len(recipes)}: {name}", file=sys.stderr, flush=True)

    def data() -> dict[str, Any]:
        return {"recipes": [{"recipe": name} | plan.to_dict() for name, plan in plans.items()], "refused": refusals}

    return Answer(_table(plans, refusals).text(), data)


def _table(plans: dict[str, _Plan], refusals: dict[str, str]) -> Table:
    rows = []
    for name, (estimate, largest) in plans.items():
        batch = "?" if largest is None else f"{largest:,}" if largest else "none"
        rows.append([name, format_bytes(estimate.peak), format_bytes(estimate.required), batch])

    first = next(iter(plans.values())).estimate
    count = f"each of {first.setup['devices']} × " if first.setup["devices"] > 1 else ""
    size = "" if first.capacity is None else f" ({format_bytes(first.capacity)})"
    above = [f"Sequences of {first.setup['seq_len']:,} tokens, on {count}{first.setup['device']}{size}"]
    below = ["With fused AdamW. Full fine-tuning is bf16-mixed; LoRA is rank 16 on all linear layers, bf16-true."]
    if first.required != first.peak:
        below.append("What a run needs includes the CUDA context and the allocator's slack.")
    if first.capacity is None:
        below.append("Pass --device with a GPU's name, or --capacity, for the largest batch.")
    notes = [note for plan in plans.values() for note in plan.estimate.notes]
    below += dict.fromkeys(notes)
    below += [f"No row for {name}: {reason}" for name, reason in refusals.items()]
    return Table(["recipe", "peak at batch 1", "needs", "largest batch"], rows, "<>>>", above, below)
