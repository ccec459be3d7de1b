"""`training-toolkit memory`."""

import argparse
import sys
from typing import Any, NamedTuple

from toolkit import memory
from toolkit._base.text import Table, format_bytes
from toolkit._cli.building import building_a_model
from toolkit._cli.common import Answer, add_model_arguments, config_path, length
from toolkit._cli.setup_flags import RECIPE, add_setup_flags, given_setup
from toolkit._runs import recipes
from toolkit.errors import ToolkitError

SUMMARY = "whether training fits on a device, and the largest batch that does"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--seq-len", type=length, metavar="N", help="tokens in a sequence, such as 2048 or 4k")
    parser.add_argument("--args", nargs="+", metavar="FILE", help="a trl YAML, an accelerate YAML, a DeepSpeed JSON")
    add_setup_flags(parser, "With none of these, and no --args, the usual recipes are compared.")


class _Plan(NamedTuple):
    estimate: memory.MemoryEstimate
    largest_batch: int | None  # None without a known capacity

    def to_dict(self) -> dict[str, Any]:
        return self.estimate.to_dict() | {"largest_batch": self.largest_batch}


def run(args: argparse.Namespace) -> Answer:
    if args.seq_len is None and args.args is None:
        raise ValueError("--seq-len is required, unless a file in --args has max_length")
    config = config_path(args)
    setup = given_setup(args) | ({"args": args.args} if args.args else {})
    if setup.keys().isdisjoint([*RECIPE, "args"]):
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


def _usual_recipes(device: object, devices: int) -> dict[str, dict[str, Any]]:
    """Those that `plan` searches on the devices alone, by name. The plainest comes first."""
    usual = {}
    for method, keywords in recipes.methods(device).items():
        placements, _ = recipes.placements(method, devices)
        for placement in placements:
            is_plainest = method == recipes.FULL and placement is placements[0]
            for recompute in [None, "full"] if is_plainest else ["full"]:
                recipe = keywords | placement._asdict() | {"recompute": recompute}
                name = f"{method}, {recipes.describe(recipe)}" if recipes.describe(recipe) else "full fine-tuning"
                usual[name] = recipe
    return usual


def _compare_recipes(config: str, seq_len: int, shared: dict[str, Any]) -> Answer:
    usual = _usual_recipes(shared.get("device"), shared.get("devices", 1))
    plans: dict[str, _Plan] = {}
    refusals: dict[str, str] = {}
    for number, (name, recipe) in enumerate(usual.items(), 1):
        try:
            plans[name] = _plan(config, seq_len, recipe | shared)
        except (ToolkitError, ValueError) as error:
            if not plans:  # the first recipe is the plainest, so the fault lies with the model or a flag
                raise
            refusals[name] = str(error)
        print(f"traced {number} of {len(usual)}: {name}", file=sys.stderr, flush=True)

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
    full, *_, frozen = (keywords["precision"] for keywords in recipes.methods(first.setup["device"]).values())
    below = [f"With fused AdamW. Full fine-tuning is {full}; LoRA is rank 16 on all linear layers, {frozen}."]
    if first.required != first.peak:
        below.append("What a run needs includes the CUDA context and the allocator's slack.")
    if first.capacity is None:
        below.append("Pass --device with a GPU's name, or --capacity, for the largest batch.")
    notes = [note for plan in plans.values() for note in plan.estimate.notes]
    below += dict.fromkeys(notes)
    below += [f"No row for {name}: {reason}" for name, reason in refusals.items()]
    return Table(["recipe", "peak at batch 1", "needs", "largest batch"], rows, "<>>>", above, below)
