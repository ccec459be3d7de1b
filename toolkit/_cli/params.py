"""`training-toolkit params`."""

import argparse
import contextlib
import logging
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from toolkit import flops, hub, params
from toolkit._architecture.config import load_config, read_config_file
from toolkit._architecture.values import Values
from toolkit._base.checkpoint_errors import NoWeightsError
from toolkit._base.text import printable
from toolkit._cli.building import quietly
from toolkit._cli.common import Answer, add_checkpoint_arguments, config_path, names_a_config
from toolkit.errors import MissingFileError, UnsupportedModelError

SUMMARY = "the tree of a checkpoint's stored tensors, or of the model that a config describes"


_HOW_TO_GET_A_TREE = "pass a folder or Hub repo that has its weights"


class _ConfigModel(NamedTuple):
    """The model that a config describes: its tree, or where transformers cannot build it, a total by formula."""

    parameters: int
    tree: params.LayerNode | None = None
    why_no_tree: str = ""
    language_model_only: bool = False

    def total_in_words(self) -> str:
        scope = " in its language model; other parts are not counted" if self.language_model_only else ""
        return f"{self.parameters:,} parameters{scope}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    parser.add_argument("--depth", type=_depth, metavar="N", help="how many parts of a name the table shows")


def run(args: argparse.Namespace) -> Answer:
    if names_a_config(args.model) and not args.filename:
        return _from_config(config_path(args), args.depth)
    try:
        headers = hub.read_headers(args.model, filename=args.filename, revision=args.revision, subfolder=args.subfolder)
    except NoWeightsError:
        config = _config_beside(args)
        if config is None:
            raise
        return _from_config(config, args.depth)
    return _from_headers(headers, args)


def _from_headers(headers: Mapping[str, hub.TensorHeader], args: argparse.Namespace) -> Answer:
    training_state = dict(params.count_parameters(headers).training_state)
    prefixes = tuple(f"{group}." for group in training_state)
    model = {name: header for name, header in headers.items() if not f"{name}.".startswith(prefixes)}
    table, root = params.display_parameters(model, args.depth)
    lines = [table, "This counts stored tensors: saved buffers are in it, and packed weights as packed."]
    lines += [printable(f"Not counted: {size:,} values of {group}") for group, size in training_state.items()]
    extras: dict[str, object] = {"training_state": training_state}
    unpacked = _unpacked_model(args)
    if unpacked is not None:
        lines.append(f"Unpacked, the model that config.json describes has {unpacked.total_in_words()}.")
        extras |= {"unpacked_parameters": unpacked.parameters, "language_model_only": unpacked.language_model_only}
    return Answer("\n".join(lines), lambda: root.to_dict() | extras)


def _unpacked_model(args: argparse.Namespace) -> _ConfigModel | None:
    """The model of a quantised checkpoint. The stored tree stands without it, so trouble is only a warning."""
    try:
        config = _config_beside(args)
        if config is None or not _is_quantised(read_config_file(Path(config))):
            return None
        return _describe(config)
    except (OSError, ValueError) as error:
        warnings.warn(f"config.json gives no unpacked total: {error}", stacklevel=1)
        return None


def _from_config(config: str, depth: int | None) -> Answer:
    try:
        model = _describe(config)
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"{error}. For the tree of any model, {_HOW_TO_GET_A_TREE}") from None
    extras = {"from_config": True, "language_model_only": model.language_model_only}
    tree = model.tree
    if tree is None:
        lines = [
            f"By formula, the unquantised model has {model.total_in_words()}.",
            printable(f"There is no tree, since {model.why_no_tree}. For one, {_HOW_TO_GET_A_TREE}."),
        ]
        return Answer("\n".join(lines), lambda: {"parameters": model.parameters, "children": []} | extras)
    text = f"{tree.format(depth)}\nThis is the unquantised model that the config describes; no weights were read."
    return Answer(text, lambda: tree.to_dict() | extras)


def _say_what_takes_time(config: str) -> None:
    """A formula is instant, but the names and shapes in a tree can only come from the model's own code."""
    if "transformers" in sys.modules:
        return
    with warnings.catch_warnings(action="ignore"):  # the build gives them
        load_config(config)  # one that is refused at once needs no note
    note = "importing torch and transformers to build the model from its config, which takes a few seconds"
    with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):  # the build will say what is wrong
        note = f"by formula, the model has {_by_formula(config, '').total_in_words()}. Now {note}"
    logging.getLogger("toolkit.hub").warning(note)  # which the command shows as a note


def _describe(config: str) -> _ConfigModel:
    _say_what_takes_time(config)
    with quietly():
        try:
            _, tree = params.display_parameters(config, max_level=0)
        except UnsupportedModelError as error:
            # The error's own message advises callers in Python. Its cause is what transformers raised, if anything.
            cause = f" ({' '.join(str(error.__cause__).split())})" if error.__cause__ else ""
            return _by_formula(config, f"the installed transformers cannot build the model of {config}{cause}")
    return _ConfigModel(tree.parameters, tree)


def _by_formula(config: str, why_no_tree: str) -> _ConfigModel:
    try:
        count = flops.estimate_flops(config, seq_len=1)
    except UnsupportedModelError:
        raise UnsupportedModelError(why_no_tree) from None
    return _ConfigModel(count.parameters, None, why_no_tree, count.language_model_only)


def _config_beside(args: argparse.Namespace) -> str | None:
    try:
        return config_path(args)
    except MissingFileError:
        return None


def _is_quantised(config: Values) -> bool:
    """A multimodal config may say so in the config of one of its parts."""
    parts = [value for value in config.values() if isinstance(value, dict)]
    return any(part.get("quantization_config") for part in (config, *parts))


def _depth(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number from 0, got {text!r}")
    return int(text)
