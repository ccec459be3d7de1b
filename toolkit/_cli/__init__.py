"""The command line: questions about a model that people ask before they write code.

Each subcommand is a file with a `SUMMARY`, an `add_arguments(parser)` and a `run(args)` that returns an `Answer`.
Parsing, errors, warnings and printing are done here, once for all of them.
"""

import argparse
import atexit
import contextlib
import functools
import gc
import json
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import NoReturn

from toolkit import __version__
from toolkit._base.text import encodable, printable
from toolkit._cli import diff, flops, latest, memory, params, plan, verify
from toolkit._cli.common import Answer, Status, in_the_commands_terms
from toolkit.errors import ToolkitError

_PROGRAM = "training-toolkit"
_COMMANDS = {
    "plan": plan,
    "params": params,
    "flops": flops,
    "memory": memory,
    "verify": verify,
    "latest": latest,
    "diff": diff,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command.

    >>> main(["verify", "distilbert/distilgpt2"])
    distilbert/distilgpt2: ok
    ...
    0

    Args:
        argv: The arguments after the program's name; by default the process's own.

    Returns:
        The exit status: 0, 1 for a damaged checkpoint or a difference, or 2 for trouble.
    """
    if argv is None:  # the process is ours, and collecting garbage is a third of the time that torch takes to import
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    try:
        args = _parser().parse_args(argv)
        with _notices_on_stderr():
            answer: Answer = args.run(args)
        text = _as_json(answer) if args.json else answer.text
    except (ToolkitError, OSError, ValueError) as error:
        _tell("error", error)
        return Status.FAILED.value
    except KeyboardInterrupt:
        return Status.INTERRUPTED.value
    _print(text)
    return answer.status.value


def _as_json(answer: Answer) -> str:
    try:
        return json.dumps(answer.data(), indent=2)
    except RecursionError:  # a tree has a level for each part of a name
        raise ValueError("the result is nested too deeply for JSON; leave out --json") from None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}; see {self.prog} --help")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog=_PROGRAM, description="Look at a model without loading it.")
    parser.add_argument("--version", action="version", version=f"{_PROGRAM} {__version__}")
    subparsers = parser.add_subparsers(required=True, title="commands")
    for name, command in _COMMANDS.items():
        # An abbreviation that works today would break when a flag is added.
        subparser = subparsers.add_parser(name, help=command.SUMMARY, description=command.SUMMARY, allow_abbrev=False)
        command.add_arguments(subparser)
        subparser.add_argument("--json", action="store_true", help="print the whole result as JSON")
        subparser.set_defaults(run=command.run)
    return parser


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.name != "toolkit.hub.retries":  # quick retries would only precede the error
            _tell("note", record.getMessage())


@contextlib.contextmanager
def _notices_on_stderr() -> Iterator[None]:
    """Show warnings, and what `toolkit.hub` logs, in a line each."""
    logger = logging.getLogger("toolkit.hub")
    handler = _NoteHandler()
    with contextlib.ExitStack() as stack:
        stack.callback(logger.removeHandler, handler)
        logger.addHandler(handler)
        stack.enter_context(warnings.catch_warnings())
        tell_once = functools.cache(_tell)  # a command may read one config many times
        warnings.showwarning = lambda message, *_, **__: tell_once("warning", str(message))
        yield


def _tell(kind: str, message: object) -> None:
    """One line; and below it, as they are, any indented lines of code that the message ends with."""
    prose, separator, code = in_the_commands_terms(message).partition(":\n    ")
    lines = [f"{_PROGRAM}: {kind}: {' '.join(prose.split())}"]
    if separator:
        lines = f"{lines[0]}{separator}{code}".split("\n")
    for line in lines:
        print(encodable(printable(line), sys.stderr), file=sys.stderr)


def _print(text: str) -> None:
    try:
        print(encodable(text), flush=True)
    except BrokenPipeError:  # as under `| head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
