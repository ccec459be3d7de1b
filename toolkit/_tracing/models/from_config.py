"""Building a model on the meta device, where it takes no memory."""

import copy
import functools
import inspect
import re
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from toolkit._architecture import unread
from toolkit._architecture.families import FAMILIES
from toolkit._architecture.multimodal import WRAPPERS
from toolkit._architecture.values import Values, has_own_output_matrix, named_class
from toolkit._backends.torch.dispatch import modes_suspended
from toolkit._backends.torch.nn import own_buffers, own_parameters
from toolkit._backends.transformers import build_default_class, constructor_of, set_attention
from toolkit._base.imports import is_config
from toolkit._tracing.failures import explained
from toolkit._tracing.isolation.fake import MetaSandbox
from toolkit._tracing.isolation.values import meta_like
from toolkit.errors import UnsupportedModelError

_BUILD_ADVICE = (
    "Build the model with its own code or a newer transformers, under `with torch.device('meta')`, "
    "and pass that instead of the config"
)


def build_without_memory(build: Callable[..., Module], *arguments: object) -> Module:
    """`build(*arguments)` on the meta device, with no warnings and no change to the process."""
    return MetaSandbox().run(lambda: _with_own_tensors(build(*arguments)))


def _with_own_tensors(model: Module) -> Module:
    """A constructor may take a buffer from a cache. That tensor will become real, and the model's must not."""

    @functools.cache
    def own(tensor: Tensor) -> Tensor:
        meta = meta_like(tensor, is_constant=True)
        return Parameter(meta, tensor.requires_grad) if isinstance(tensor, Parameter) else meta

    with modes_suspended():
        for module in model.modules():
            states: tuple[Any, ...] = vars(module), own_buffers(module), own_parameters(module)
            for state in states:
                for name, value in state.items():
                    # A few models make parameters with constructors that ignore the default device.
                    if isinstance(value, Tensor) and not (isinstance(value, Parameter) and value.is_meta):
                        state[name] = own(value)
    return model


def model_from_config(values: Values, dtype: torch.dtype | None = None, attention: str | None = None) -> Module:
    """The unquantised model that a config's values describe. No code from a model's repo is run.

    By default it has the config's dtype, and the attention that transformers chooses.
    """
    import transformers

    library = f"transformers {transformers.__version__}"
    class_name = named_class(values)
    model_type = _match_spelling(transformers.CONFIG_MAPPING.keys(), values["model_type"])
    if model_type not in transformers.CONFIG_MAPPING:
        raise UnsupportedModelError(f"{library} has no model_type {model_type!r}. {_BUILD_ADVICE}")
    kept = {key: value for key, value in values.items() if key not in ("quantization_config", "auto_map")}

    def build(config_class: "type[transformers.PreTrainedConfig]", constructor: Callable[..., Module]) -> Module:
        config = config_class.from_dict(copy.deepcopy(kept))
        set_attention(config, attention)
        model = constructor(config, dtype=dtype or config.dtype)
        head = getattr(model, "lm_head", None)
        if model_type.endswith("t5") and has_own_output_matrix(values) and head is not None:
            head.weight = Parameter(torch.empty_like(head.weight))
        return model

    with explained(f"build a {values['model_type']} model from this config", "Pass a live model instead"):
        constructor: Callable[..., Module] | None = build_default_class
        if class_name is not None:
            spelling = (
                class_name if hasattr(transformers, class_name) else _match_spelling(dir(transformers), class_name)
            )
            constructor = constructor_of(getattr(transformers, spelling, None))
        if constructor is None:
            raise UnsupportedModelError(
                f"{library} has no model {class_name!r}, which the config names. {_BUILD_ADVICE}"
            )
        model = build_without_memory(build, transformers.CONFIG_MAPPING[model_type], constructor)
    _warn_of_unread_keys(kept, model.config, model)
    return model


def _warn_of_unread_keys(values: Values, config: object, model: Module) -> None:
    """`unread.warn_of_unread_keys` for the configs that have no formula, whose class has to say which keys it has."""
    model_type = getattr(config, "model_type", "")
    if model_type in FAMILIES:
        return
    for key, nested in values.items():
        has_formula = model_type in WRAPPERS and key == "text_config"
        if isinstance(nested, Mapping) and is_config(vars(config).get(key)) and not has_formula:
            _warn_of_unread_keys(nested, vars(config)[key], model)
    if model_type in WRAPPERS:
        return
    declared = inspect.signature(type(config).__init__).parameters
    aliases = getattr(config, "attribute_map", {})
    given = {aliases.get(key, key) for key in values}
    absent = {key: _if_size(key, vars(config).get(key)) for key in declared if key not in given}
    known = {*declared, *aliases, *aliases.values(), *vars(type(config))}
    undeclared = {key: value for key, value in values.items() if key not in known}
    keys = unread.suspects(undeclared, absent, has_defaults=any(absent.values()))
    if keys:
        used = _keys_in_code(config, model)
        unread.report(model_type, [key for key in keys if key not in used], absent)


def _keys_in_code(config: object, model: Module) -> set[str]:
    """transformers also uses keys that no class declares: older names, derived sizes, and some that layers look up."""
    used: set[str] = set()
    for name in {type(part).__module__ for part in (config, *model.modules())}:
        if name.startswith("transformers."):
            owner = "(?:self|config)" if name == type(config).__module__ else "config"
            lookup = rf'(?:{owner}\.|{owner}, "|pop\("|get\(")(\w+)'
            used.update(re.findall(lookup, inspect.getsource(sys.modules[name])))
    return used


def _if_size(key: str, value: object) -> object:
    first = value[0] if isinstance(value, list | tuple) and value else value
    return value if type(first) is int and unread.SIZE_NAME.search(key) else None


def _match_spelling(names: Collection[str], name: str) -> str:
    """`name` as `names` spells it. Early Llama checkpoints say LLaMAForCausalLM, and Kimi's omit an underscore."""
    if name in names:
        return name
    letters = name.lower().replace("_", "")
    return next((other for other in names if other.lower().replace("_", "") == letters), name)
