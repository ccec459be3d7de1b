"""Reading `args=`: a trainer's arguments, and the files of trl, Accelerate and DeepSpeed.

Nothing is instantiated, since a `TrainingArguments` sets environment variables and joins the process group as it is
made, and refuses settings that this machine cannot run.
"""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from toolkit._base.imports import is_instance
from toolkit._runs.parallel_settings import is_accelerate_config, is_deepspeed_config, read_accelerate, read_deepspeed
from toolkit._runs.settings import Found, Values, load_values
from toolkit._runs.trainer_settings import read_model, read_training, with_trl_defaults

_Source: TypeAlias = object | Mapping[str, object] | str | os.PathLike[str]
Arguments: TypeAlias = _Source | Sequence[_Source]
"""`TrainingArguments` or one of trl's configs; the same as a dict; or the path of a YAML or JSON file. Or a list."""


def read_arguments(args: Arguments) -> Found:
    """The fields of a `RunSpec` that `args` set, with "batch_size" and "seq_len". Later sources win."""
    training: Values = {}
    launcher: list[Values] = []
    is_trl = False
    found = Found(uses_trainer=True)
    for source in args if isinstance(args, list | tuple) else [args]:
        values = values_of(source)
        if is_accelerate_config(values) or is_deepspeed_config(values):
            launcher.append(values)
        else:
            training |= values
            is_trl |= not is_instance(source, "transformers", "TrainingArguments") or "max_length" in values
    if training:
        training = with_trl_defaults(training, found) if is_trl else training
        read_training(training, found)
        read_model(training, found)
    for values in sorted(launcher, key=is_deepspeed_config):  # DeepSpeed's own file has the last word
        (read_deepspeed if is_deepspeed_config(values) else read_accelerate)(values, found)
    return found


def values_of(source: _Source) -> Values:
    if dataclasses.is_dataclass(source) and not isinstance(source, type):
        return {field.name: getattr(source, field.name) for field in dataclasses.fields(source)}
    if isinstance(source, Mapping | str | os.PathLike):
        return load_values(source)
    raise TypeError(
        f"args holds a {type(source).__name__}; expected TrainingArguments, one of trl's configs, a dict, "
        "or the path of a YAML or JSON file"
    )
