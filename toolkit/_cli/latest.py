"""`training-toolkit latest`."""

import argparse

from toolkit._cli.common import Answer
from toolkit.checkpoints import latest_checkpoint

SUMMARY = "print the newest save that can be resumed, or nothing if there is no save; exit with 2 if all are broken"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_folder", metavar="RUN", help="the folder that the run saves into")


def run(args: argparse.Namespace) -> Answer:
    path = latest_checkpoint(args.run_folder)
    return Answer(path or "", lambda: {"checkpoint": path})
