"""Finding a model's config in whatever the user passed."""

from __future__ import annotations

import numbers
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from toolkit._architecture.advice import how_to_trace_diffusers
from toolkit._architecture.renamed import under_own_type
from toolkit._architecture.values import MAX_SIZE, invalid_value
from toolkit._base.imports import is_config, is_module, transformers_class, transformers_in
from toolkit._base.json import parse_object
from toolkit.errors import MissingFileError, UnsupportedModelError

if TYPE_CHECKING:
    from torch import nn
    from transformers import PretrainedConfig

ConfigLike: TypeAlias = "Mapping[str, Any] | str | os.PathLike[str] | PretrainedConfig | nn.Module"

MAX_FILE_BYTES = 32 * 2**20  # room for a label or a quantisation setting on each of some 100,000 lines
MAX_LAYERS = 10_000  # reading and building take time for each layer
_MAX_NESTING = 8

_LAYER_COUNT = re.compile(r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|depth")
_SIZE = re.compile(r"(num|n|d)_.*|.*(size|dim|heads|experts|rank|channels|position_embeddings)")


def load_config(source: Any) -> dict[str, Any]:
    """The keys of a dict, a config.json or its folder, a config object, or a model that has one.

    `model_type` is in lower case. Where it is only another name for a class that we know, it is that class's own.
    """
    values = _find_values(source)
    if not isinstance(values.get("model_type"), str) or not values["model_type"]:
        if "_class_name" in values:
            raise UnsupportedModelError(how_to_trace_diffusers(source, values))
        raise UnsupportedModelError(
            "the config has no model_type, such as 'llama', to say how its keys are read. "
            "Add one, or pass the model itself to trace_flops"
        )
    return _checked(values | {"model_type": values["model_type"].lower()})


def _find_values(source: Any) -> dict[str, Any]:
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source).expanduser())
    if isinstance(source, Mapping):
        return dict(source)
    model = next(transformers_in(source), None) if is_module(source) else None
    if model is not None:
        # `architectures` names the checkpoint's class, which need not be the one that was loaded from it.
        model_class = transformers_class(model) or type(model)
        return _find_values(model.config) | {"architectures": [model_class.__name__]}
    if hasattr(source, "config"):
        return _find_values(source.config)
    if hasattr(source, "to_dict"):
        values = dict(source.to_dict())
        if str(values.get("transformers_version")).startswith("4."):
            _lift_tie(values)
        return values
    if hasattr(source, "model_type"):
        return dict(vars(source))
    raise TypeError(
        f"config is a {type(source).__name__}; expected a dict, a config.json or its folder, a config object, "
        "or a model that has one. trace_flops(model, inputs=...) counts any module"
    )


def _lift_tie(values: dict[str, Any]) -> None:
    """In a multimodal config object of transformers 4, the text's flag is obeyed and the outer one is a default."""
    outer = values.get("thinker_config") or values
    text = outer.get("text_config")
    if isinstance(text, Mapping) and "tie_word_embeddings" in text:
        outer["tie_word_embeddings"] = text["tie_word_embeddings"]


def _read_file(path: Path) -> dict[str, Any]:
    file = path / "config.json" if path.is_dir() else path
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)  # a pipe has no size to ask for
    except FileNotFoundError:
        raise MissingFileError(
            f"{file} does not exist; expected a config.json or its folder. "
            "For a Hub repo, pass toolkit.hub.cached_file(repo, 'config.json')"
        ) from None
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(
            f"{file} is larger than {MAX_FILE_BYTES // 2**20} MiB, the limit for a config. "
            "If it holds weights, pass the config.json beside it"
        )
    return parse_object(data, file)


def _checked(values: Mapping[str, Any], depth: int = 0) -> dict[str, Any]:
    """A copy of a config and of those nested in it, each with sizes that can be built and under its own type."""
    checked = dict(values)
    for key, value in values.items():
        if isinstance(value, numbers.Real):
            _check_size(str(key), value)
        elif str(key).endswith("_config") and depth < _MAX_NESTING and (isinstance(value, Mapping) or is_config(value)):
            checked[key] = _checked(_find_values(value), depth + 1)
    return under_own_type(checked)


def _check_size(key: str, value: Any) -> None:
    # Other numbers are left alone: a limit or a cap may well be infinite.
    if _SIZE.fullmatch(key) and not abs(value) <= MAX_SIZE:  # written so that NaN fails too
        raise invalid_value(key, value, "a whole number that fits in 64 bits")
    if _LAYER_COUNT.fullmatch(key) and not value <= MAX_LAYERS:
        raise invalid_value(key, value, f"at most {MAX_LAYERS:,} layers")
