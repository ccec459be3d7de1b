"""`training-toolkit verify`."""

import argparse

from toolkit import hub
from toolkit._cli.common import Answer, Status, add_checkpoint_arguments, in_the_commands_terms

SUMMARY = "list what is wrong with a checkpoint; exit with 1 if anything is, and 2 if it cannot be checked"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    parser.add_argument("--hashes", action="store_true", help="also compare cached files with the Hub's hashes")
    parser.add_argument("--values", action="store_true", help="also read every tensor, for NaN and infinity")
    parser.add_argument("--step", type=int, help="the save to check among numbered files; by default the newest")


def run(args: argparse.Namespace) -> Answer:
    report = hub.verify_checkpoint(
        args.model,
        hashes=args.hashes,
        values=args.values,
        step=args.step,
        filename=args.filename,
        revision=args.revision,
        subfolder=args.subfolder,
    )
    status = Status.OK
    if report.problems:
        status = Status.NEGATIVE
    elif not report.conclusive:
        status = Status.FAILED
    return Answer(in_the_commands_terms(report), report.to_dict, status)
