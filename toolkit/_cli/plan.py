"""`training-toolkit plan`."""

import argparse
import sys

from toolkit._cli.building import building_a_model
from toolkit._cli.common import Answer, add_model_arguments, config_path, count, length
from toolkit._cli.setup_flags import add_setup_flags, given_setup
from toolkit.planning import plan_training

SUMMARY = "the set-ups that fit, with their speed, hours and cost"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--seq-len", type=length, required=True, metavar="N", help="tokens in a sequence, such as 4k")
    parser.add_argument("--tokens", type=count, metavar="N", help="tokens in the whole run, such as 2B")
    parser.add_argument("--price", type=float, help="of one device for an hour")
    parser.add_argument("--interconnect", choices=["nvlink", "pcie"], help="by default the card's usual")
    parser.add_argument("--devices-per-node", type=int, default=8, metavar="N")
    parser.add_argument("--compile", action="store_true", help="the model runs under torch.compile")
    add_setup_flags(parser, "These fix what you have decided. The rest is searched.")


def run(args: argparse.Namespace) -> Answer:
    if args.device is None:
        raise ValueError("--device is required: the name of a GPU, such as H100 or 'RTX 4090'")
    if args.price is not None and args.tokens is None:
        raise ValueError("--price needs --tokens too")
    config = config_path(args)
    names = ("tokens", "price", "interconnect", "devices_per_node", "compile")
    with building_a_model("toolkit.planning.estimate_time", shows_stderr=sys.stderr.isatty()):  # the progress bar
        plan = plan_training(config, args.seq_len, **given_setup(args), **{name: getattr(args, name) for name in names})
    return Answer(str(plan), plan.to_dict)
