"""Finding a model's config in whatever the user passed."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from toolkit._architecture.advice import how_to_trace_diffusers
from toolkit._architecture.limits import MAX_NESTING, check_limits
from toolkit._architecture.renamed import under_own_type
from toolkit._architecture.unread import warn_of_unread_keys
from toolkit._architecture.values import Values
from toolkit._base.imports import is_config, is_module, transformers_class, transformers_in
from toolkit._base.json import JsonObject, parse_object
from toolkit.errors import MissingFileError, UnsupportedModelError

if TYPE_CHECKING:
    from torch import nn
    from transformers import PretrainedConfig

ConfigLike: TypeAlias = "Values | str | os.PathLike[str] | PretrainedConfig | nn.Module"

MAX_FILE_BYTES = 32 * 2**20  # room for a label or a quantisation setting on each of some 100,000 lines


def load_config(source: object) -> JsonObject:
    """The keys of a dict, a config.json or its folder, a config object, or a model that has one.

    `model_type` is in lower case. Where it is only another name for a class that we know, it is that class's own.
    Keys that the model ignores draw a warning, unless the model is already built.
    """
    values = _find_values(source)
    if not isinstance(values.get("model_type"), str) or not values["model_type"]:
        if "_class_name" in values:
            raise UnsupportedModelError(how_to_trace_diffusers(source, values))
        raise UnsupportedModelError(
            "the config has no model_type, such as 'llama', to say how its keys are read. "
            "Add one, or pass the model itself to trace_flops"
        )
    values = _normalised(values | {"model_type": values["model_type"].lower()})
    if not is_module(source):
        warn_of_unread_keys(values)
    return values


def _find_values(source: object) -> JsonObject:
    if isinstance(source, str | os.PathLike):
        return read_config_file(Path(source).expanduser())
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
            _copy_tie_flag_outward(values)
        return values
    if hasattr(source, "model_type"):
        return dict(vars(source))
    raise TypeError(
        f"config is a {type(source).__name__}; expected a dict, a config.json or its folder, a config object, "
        "or a model that has one. trace_flops(model, inputs=...) counts any module"
    )


def _copy_tie_flag_outward(values: JsonObject) -> None:
    """In a multimodal config object of transformers 4, the text's flag is obeyed and the outer one is a default."""
    outer = values.get("thinker_config") or values
    text = outer.get("text_config")
    if isinstance(text, Mapping) and "tie_word_embeddings" in text:
        outer["tie_word_embeddings"] = text["tie_word_embeddings"]


def read_config_file(path: Path) -> JsonObject:
    """The JSON in a file, or in a folder's config.json."""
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


def _normalised(values: Values, depth: int = 0) -> JsonObject:
    """A copy of a config, and of those nested in it, as plain dicts that each have their own class's `model_type`."""
    copy = dict(values)
    for key, value in values.items():
        is_nested = is_config(value) or (str(key).endswith("_config") and isinstance(value, Mapping))
        if is_nested and depth <= MAX_NESTING:
            copy[key] = _normalised(_find_values(value), depth + 1)
    check_limits(copy)
    return dict(under_own_type(copy))
