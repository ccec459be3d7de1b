"""Building a model on the meta device, where it takes no memory."""

import copy
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from toolkit._architecture.values import has_own_output_matrix, named_class
from toolkit._backends.torch.dispatch import modes_suspended
from toolkit._backends.torch.nn import own_buffers, own_parameters
from toolkit._backends.transformers import build_default_class, constructor_of, set_attention
from toolkit._tracing.failures import explained
from toolkit._tracing.isolation.fake import MetaSandbox
from toolkit._tracing.isolation.values import meta_like
from toolkit.errors import UnsupportedModelError

_BUILD_IT = (
    "Build the model with its own code or a newer transformers, under `with torch.device('meta')`, "
    "and pass that instead of the config"
)


def build_without_memory(build: Callable[..., Module], *arguments: object) -> Module:
    """`build(*arguments)` on the meta device, with no warnings and no change to the process."""
    return MetaSandbox().run(lambda: _with_tensors_of_its_own(build(*arguments)))


def _with_tensors_of_its_own(model: Module) -> Module:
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


def model_from_config(
    values: Mapping[str, Any], dtype: torch.dtype | None = None, attention: str | None = None
) -> Module:
    """The unquantised model that a config's values describe. No code from a model's repo is run.

    By default it has the config's dtype, and the attention that transformers chooses.
    """
    import transformers

    library = f"transformers {transformers.__version__}"
    class_name = named_class(values)
    model_type = _as_spelt_in(transformers.CONFIG_MAPPING.keys(), values["model_type"])
    if model_type not in transformers.CONFIG_MAPPING:
        raise UnsupportedModelError(f"{library} has no model_type {model_type!r}. {_BUILD_IT}")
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
            spelling = class_name if hasattr(transformers, class_name) else _as_spelt_in(dir(transformers), class_name)
            constructor = constructor_of(getattr(transformers, spelling, None))
        if constructor is None:
            raise UnsupportedModelError(f"{library} has no model {class_name!r}, which the config names. {_BUILD_IT}")
        return build_without_memory(build, transformers.CONFIG_MAPPING[model_type], constructor)


def _as_spelt_in(names: Collection[str], name: str) -> str:
    """`name` as `names` spells it. Early Llama checkpoints say LLaMAForCausalLM, and Kimi's omit an underscore."""
    if name in names:
        return name
    letters = name.lower().replace("_", "")
    return next((other for other in names if other.lower().replace("_", "") == letters), name)
