"""`training-toolkit diff`."""

import argparse

from toolkit import hub, params
from toolkit._cli.common import Answer, Status

SUMMARY = "which tensors differ between two checkpoints, and exit with 1 if any does"
_SIDES = ("before", "after")
_FLAGS = {
    "revision": "a branch, tag or commit of a Hub repo",
    "subfolder": "where the checkpoint is inside it",
    "filename": "the file or index to take, where there are several",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="A", help="a folder, a file or a Hub id")
    parser.add_argument("after", metavar="B", help="another")
    for flag, meaning in _FLAGS.items():
        parser.add_argument(f"--{flag}", action="append", help=f"{meaning}; once for both, or twice for A and B")
    parser.add_argument(
        "--rename", action="append", default=[], metavar="OLD=NEW", help="replace a part of A's names; may be repeated"
    )
    parser.add_argument("--tolerance", type=float, default=0.0, help="how far an element may move and be unchanged")
    parser.add_argument("--key", help="the entry that holds the weights, where a checkpoint has several that fit")


def run(args: argparse.Namespace) -> Answer:
    for rule in args.rename:
        if "=" not in rule:
            raise ValueError(f"--rename is {rule!r}; expected OLD=NEW, such as backbone=encoder")
    rename = dict(rule.split("=", 1) for rule in args.rename)
    before_options = {}
    after_options = {}
    for flag in _FLAGS:
        values = getattr(args, flag) or [None]
        if len(values) > len(_SIDES):
            raise ValueError(f"--{flag} is given {len(values)} times; expected once for both, or twice for A and B")
        before_options[flag] = values[0]
        after_options[flag] = values[-1]
    with (
        hub.open_checkpoint(args.before, **before_options) as before,
        hub.open_checkpoint(args.after, **after_options) as after,
    ):
        diff = params.compare_parameters(before, after, rename=rename, tolerance=args.tolerance, key=args.key)
    return Answer(str(diff), diff.to_dict, Status.OK if diff.same else Status.NEGATIVE)
