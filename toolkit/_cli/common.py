"""What the subcommands share: their kind of answer, and the arguments that name a model."""

import argparse
import enum
import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from toolkit import hub

_WEIGHTS_OR_INDEX = re.compile(
    r"(?i)\.(safetensors|pdparams|bin|pth?|ckpt|tar|gguf|metadata)((\.\w+)?\.index(\.\w+)?\.json)?$"
)


class Status(enum.Enum):
    OK = 0
    NEGATIVE = 1  # the question was answered, and the answer is bad news: the checkpoint is damaged, say
    FAILED = 2
    INTERRUPTED = 130  # as a shell reports Ctrl-C


@dataclass(frozen=True)
class Answer:
    text: str
    data: Callable[[], Mapping[str, object]]
    """Gives what `--json` prints; usually a result's `to_dict`."""
    status: Status = Status.OK


def length(text: str) -> int:
    """A number of positions, in which k is 1,024 as it is for a context length."""
    return _number(text, {"k": 2**10, "m": 2**20})


def count(text: str) -> int:
    """A number such as 2B or 1.5e9."""
    return _number(text, {"k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12})


def _number(text: str, units: Mapping[str, int]) -> int:
    digits = text.strip().lower().replace(",", "")
    number = float(digits[:-1]) * units[digits[-1]] if digits[-1:] in units else float(digits)
    if not (math.isfinite(number) and math.isclose(number, round(number))):
        raise ValueError(text)  # argparse words the message
    return round(number)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, a file or a Hub id")
    parser.add_argument("--revision", help="a branch, tag or commit of a Hub repo")
    parser.add_argument("--subfolder", default="", help="where the model is inside MODEL")


def add_checkpoint_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--filename", help="the file or index to take, where MODEL has several")


def in_the_commands_terms(message: object) -> str:
    """A message from the library, with the arguments that it advises turned into flags and variables."""
    text = re.sub(r"(?<= )(filename|subfolder|revision)=(?=[\s,.]|$)", r"--\1", str(message))
    text = re.sub(r"(?<= )(subfolder|revision)=", r"--\1=", text)  # with a value
    text = re.sub(r"(?<![^ ])seq_len(?= |$)", "--seq-len", text)  # but not in a call, as in f(model, seq_len)
    text = text.replace("pass token=", "set HF_TOKEN").replace("pass another token=", "change HF_TOKEN")
    return text.replace(" or cache_dir=", "")


def names_a_config(model: str) -> bool:
    """Whether MODEL is a config file, under whatever name, and not a folder, a repo, weights or their index."""
    name = _file_name(model)
    path = Path(model).expanduser()
    if path.is_dir() or _WEIGHTS_OR_INDEX.search(name):
        return False
    if not path.is_file():
        return name.lower().endswith(".json")
    with path.open("rb") as file:
        start = file.read(2**16)
    text = start.decode(json.detect_encoding(start), "replace")
    return "\0" not in text and '"weight_map"' not in text


def config_path(args: argparse.Namespace) -> str:
    """The config of MODEL on disk: MODEL itself if it is one, and otherwise the config.json beside the weights."""
    if not names_a_config(args.model):
        return str(hub.cached_file(args.model, "config.json", revision=args.revision, subfolder=args.subfolder))
    if args.subfolder:
        raise ValueError(f"{_file_name(args.model)} is a file, so it has no --subfolder; pass one or the other")
    return str(hub.cached_file(args.model, _file_name(args.model), revision=args.revision))


def _file_name(model: str) -> str:
    return Path(unquote(urlsplit(model).path) if "://" in model else model).name
