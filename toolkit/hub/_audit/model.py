"""Checking the saved names and shapes against the model that the config beside them describes.

The model is built on the meta device, and its library's own rules say where each saved tensor would go. What then has
no value would be left random by `from_pretrained`, which only logs it. One comparison thus finds a compile prefix, a
lost layer or expert, and a stale config.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from toolkit._backends.loading import Converted, as_the_library_loads, without_optional
from toolkit._backends.transformers import requested_attention
from toolkit._backends.wrappers import COMPILED
from toolkit._base.text import counted, printable
from toolkit._inventory.ties import first_names
from toolkit._names.matching import Shapes, still_missing
from toolkit._names.misfit import Mismatches, describe_mismatches, folded
from toolkit._names.renames import suggest_rename
from toolkit.errors import UnsupportedModelError
from toolkit.hub._audit.findings import Findings, Use

if TYPE_CHECKING:
    from torch.nn import Module

Config = Mapping[str, Any]
# With any other error, building the model failed because of this machine or of the meta device, and not of the config.
_FAULTS_OF_A_CONFIG = (ArithmeticError, AssertionError, LookupError, TypeError, ValueError)
_MOST_LAYERS = 10_000
_is_silenced = contextvars.ContextVar("is_silenced", default=False)  # it reaches the thread that builds the model


@dataclass(frozen=True)
class Misfit:
    missing: Shapes
    unexpected: Shapes
    mismatched: Mismatches

    def report(self, findings: Findings, model: str, *, is_certain: bool = True) -> None:
        add = findings.add_problem if is_certain else findings.cannot_check
        if self.missing:
            problem = f"{counted(len(self.missing), 'weight')} of {model} would be left random: {folded(self.missing)}"
            if self.unexpected:
                problem += f". The checkpoint has {folded(self.unexpected, 2)} instead"
            if rename := suggest_rename(self.unexpected, self.missing):
                problem += f", which the rename {rename} would mend"
            add(problem, Use.BOTH)
        elif self.unexpected:
            findings.notes.append(f"{model} has no place for {folded(self.unexpected)}, which loading ignores")
        if self.mismatched:  # a trainer builds its model in code, so a stale config does not stop a resume
            add(f"the shapes do not fit {model}: {describe_mismatches(self.mismatched)}", Use.LOADING)


def describes_a_model(config: Config) -> bool:
    return isinstance(config.get("model_type"), str) or "_diffusers_version" in config


def names_an_installed_class(config: Config) -> bool:
    with libraries_silenced():
        import transformers

        return any(hasattr(transformers, str(name)) for name in config.get("architectures") or ())


def check_model(config: Config, name: str, saved: Shapes, findings: Findings) -> Module | None:
    """Check the weights against the config called `name`. Returns the model, if it could be built."""
    has_own_code = any(key.startswith("AutoModel") for key in config.get("auto_map") or ())
    if not has_own_code and (refusal := _refusal(config)):
        findings.add_problem(f"{name} describes no model that can be built: {refusal}", Use.LOADING)
        return None
    try:
        model = build(config)
    except UnsupportedModelError as error:
        cause = error.__cause__
        is_invalid = isinstance(cause, _FAULTS_OF_A_CONFIG) or "Validation" in type(cause).__name__
        if is_invalid and not has_own_code:
            findings.add_problem(f"{name} describes no model that can be built: {one_line(cause)}", Use.LOADING)
        else:
            reason = one_line(cause) if cause else str(error).partition(". ")[0]
            findings.notes.append(f"names and shapes were not checked against {name}: {reason}")
            check_not_compiled(saved, findings)
        return None
    if not has_own_code and config.get("architectures") and _is_of_another_type(model, config):
        # The Auto classes go by `model_type`, and not by the class that the config names.
        return check_model({**config, "architectures": None}, name, saved, findings)
    with libraries_silenced():
        converted = as_the_library_loads(model, saved)
    findings.loaded_shapes.update(tensor.shape for tensor in converted.values())
    misfit = _compare(model, config, converted)
    if config.get("quantization_config"):
        findings.notes.append("quantised layers were checked by name only, since their shapes are the quantiser's")
    described = f"the {type(model).__name__} of {name}"
    if has_own_code:
        described += " (transformers' class, since the repo's own code is not run)"
    misfit.report(findings, described, is_certain=not has_own_code)
    return model


def _refusal(config: Config) -> str | None:
    """Why `from_pretrained` would fail before it builds anything. A class that is not installed is no such reason."""
    if "_diffusers_version" in config:
        return None
    with libraries_silenced():
        import transformers

        if config["model_type"] not in transformers.CONFIG_MAPPING:
            reason = f"transformers knows its class, but no model_type {config['model_type']!r}"
            return reason if names_an_installed_class(config) else None
        try:
            _check_depth(config)
            transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(dict(config)))
            if config.get("quantization_config") is not None:
                from transformers.quantizers.auto import AutoHfQuantizer

                AutoHfQuantizer.supports_quant_method(config["quantization_config"])
        except (AttributeError, *_FAULTS_OF_A_CONFIG) as error:
            return one_line(error)
        except Exception:  # building the model raises it again, and judges it
            return None
    return None


def _attention_in(config: Config) -> str:
    """The attention that the config asks for, unless it depends on the machine or would be fetched from the Hub."""
    import transformers

    if "attn_implementation" not in config or config["model_type"] not in transformers.CONFIG_MAPPING:
        return "eager"
    asked = requested_attention(
        transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(dict(config)))
    )
    return asked if isinstance(asked, str) and not re.search("flash|flex|/", asked) else "eager"


def _is_of_another_type(model: Module, config: Config) -> bool:
    """A part of a model has a type that starts like the whole's, as `gemma3_text` does."""
    own, given = getattr(getattr(model, "config_class", None), "model_type", ""), config.get("model_type", "")
    return not (own.startswith(given) or given.startswith(own))


def check_generation_config(values: Config, name: str, model: Module | None, findings: Findings) -> None:
    """`from_pretrained` reads it for a model that can generate, and fails on a value that it refuses."""
    if getattr(model, "can_generate", bool)():
        import transformers

        try:
            with libraries_silenced():
                transformers.GenerationConfig.from_dict(dict(values))
        except (AttributeError, *_FAULTS_OF_A_CONFIG) as error:
            findings.add_problem(f"transformers refuses {name}: {one_line(error)}", Use.LOADING)


def build(config: Config) -> Module:
    """The model of a transformers or diffusers config, without memory."""
    from toolkit._tracing.failures import explained
    from toolkit._tracing.models.from_config import build_without_memory, model_from_config

    with libraries_silenced(), explained("build the model", ""):
        _check_depth(config)
        if "_diffusers_version" not in config:
            return model_from_config(config, attention=_attention_in(config))
        import diffusers

        settings = {key: value for key, value in config.items() if key != "quantization_config"}
        return build_without_memory(getattr(diffusers, config["_class_name"]).from_config, settings)


def _check_depth(config: Config) -> None:
    """A damaged count would be built for hours."""
    for key, value in config.items():
        if isinstance(value, dict):
            _check_depth(value)
        elif key.endswith(("layers", "n_layer")) and isinstance(value, int) and value > _MOST_LAYERS:
            raise ValueError(f"{key} is {value:,}, and the limit is {_MOST_LAYERS:,}")


def _compare(model: Module, config: Config, converted: Mapping[str, Converted]) -> Misfit:
    found = {name: tensor.shape for name, tensor in converted.items()}
    state = model.state_dict(keep_vars=True)
    expected = {name: tuple(getattr(value, "shape", ())) for name, value in state.items()}
    missing, unexpected = without_optional(
        model, still_missing(first_names(state), found), [name for name in found if name not in state]
    )
    mismatched = [name for name in state if found.get(name, expected[name]) != expected[name]]
    if "model_type" in config and not config.get("architectures") and model.base_model is not model:
        missing = [name for name in missing if name.startswith(f"{model.base_model_prefix}.")]  # the head is a guess
    if config.get("quantization_config"):
        # A quantiser replaces a layer's weight with tensors of its own, under the layer's name.
        packed = {".".join(name.split(".")[:-depth]) for name in unexpected for depth in (1, 2, 3)}
        missing, mismatched = (
            [n for n in names if n.rpartition(".")[0] not in packed] for names in (missing, mismatched)
        )
        unexpected = unexpected if missing else []
    return Misfit(
        {name: expected[name] for name in missing},
        {converted[name].sources[0]: found[name] for name in unexpected},
        {name: (found[name], expected[name]) for name in mismatched},
    )


def check_not_compiled(saved: Shapes, findings: Findings) -> None:
    """The one misfit that shows without the model."""
    compiled = [name for name in saved if COMPILED in name.split(".")]
    if compiled:
        findings.add_problem(f"torch.compile's {COMPILED} is in names that no loader then finds: {folded(compiled, 2)}")


@contextlib.contextmanager
def libraries_silenced() -> Iterator[None]:
    """Drop this thread's warnings and log records, which would read as if the user's own model had been loaded."""
    from toolkit._tracing.isolation.switches import replaced, warnings_off

    token = _is_silenced.set(True)
    try:
        with (
            warnings_off(),
            replaced([(logging.Logger, "callHandlers", lambda logger, record: None)], _is_silenced.get),
        ):
            yield
    finally:
        _is_silenced.reset(token)


def one_line(error: BaseException | None) -> str:
    return printable(f"{type(error).__name__}: {' '.join(str(error).split())}"[:240])
