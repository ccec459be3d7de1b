"""Models on the meta device, which take no memory: built from a config, or as the unsharded twin of a sharded one."""

import copy
import functools
import warnings
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch.nn import Module, Parameter
from torch.overrides import TorchFunctionMode

from toolkit._architecture.values import has_own_output_matrix, named_class
from toolkit._backends.torch.module_copies import copy_without_parameters, put_parameter
from toolkit._backends.torch.nn import own_buffers, own_children
from toolkit._backends.transformers import constructor_of, default_constructor, set_attention
from toolkit._backends.wrappers import CHECKPOINTED, WRAPPER_KEYS, child_prefix, unwrapped
from toolkit._inventory import Entry, Inventory
from toolkit._tracing.sandbox import preserved_randomness
from toolkit.errors import UnsupportedModelError

_BUILD_IT = (
    "Build the model with its own code or a newer transformers, under `with torch.device('meta')`, "
    "and pass that instead of the config"
)


class StandIn(NamedTuple):
    """How to make a model that stands in for the real one. By default it is as like the real one as it can be."""

    dtype: torch.dtype | None = None  # None keeps that of the config, or of each tensor
    keep_ties: bool = True  # in a twin; a config says for itself what is tied
    attention: str | None = None  # in a model built from a config; with None, transformers chooses


def build_without_memory(model_class: Callable[[Any], Module], config: Any) -> Module:
    """`model_class(config)` on the meta device, with no warnings and no change to the random state."""
    with preserved_randomness(), warnings.catch_warnings(action="ignore"), torch.device("meta"), _Uninitialised():
        model = model_class(config)
    # A few models make parameters with constructors that ignore the default device.
    is_all_meta = all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    return model if is_all_meta else model.to("meta")


class _Uninitialised(TorchFunctionMode):
    """Passes over `torch.nn.init`. On the meta device it changes nothing, and takes much of the time of a build."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) == "torch.nn.init" and kwargs["tensor"].is_meta:
            return kwargs["tensor"]
        return func(*args, **kwargs)


def build_from_values(values: dict[str, Any], stand_in: StandIn) -> Module:
    """The unquantised model that a config's values describe. No code from a model's repo is run."""
    import transformers

    library = f"transformers {transformers.__version__}"
    class_name = named_class(values)
    model_type = _as_spelt_in(transformers.CONFIG_MAPPING.keys(), values["model_type"])
    if model_type not in transformers.CONFIG_MAPPING:
        raise UnsupportedModelError(f"{library} has no model_type {model_type!r}. {_BUILD_IT}")
    values = {key: value for key, value in values.items() if key not in ("quantization_config", "auto_map")}
    with warnings.catch_warnings(action="ignore"):
        config = transformers.CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(values))
    set_attention(config, stand_in.attention)

    if class_name is None:
        constructor: Callable[..., Module] | None = default_constructor(config)
    else:
        spelling = class_name if hasattr(transformers, class_name) else _as_spelt_in(dir(transformers), class_name)
        constructor = constructor_of(getattr(transformers, spelling, None))
    if constructor is None:
        raise UnsupportedModelError(f"{library} has no model {class_name!r}, which the config names. {_BUILD_IT}")
    model = build_without_memory(functools.partial(constructor, dtype=stand_in.dtype or config.dtype), config)
    head: Any = getattr(model, "lm_head", None)
    if model_type.endswith("t5") and has_own_output_matrix(values) and head is not None:
        head.weight = Parameter(torch.empty_like(head.weight))
    return model


def _as_spelt_in(names: Collection[str], name: str) -> str:
    """`name` as `names` spells it. Early Llama checkpoints say LLaMAForCausalLM, and Kimi's omit an underscore."""
    if name in names:
        return name
    letters = name.lower().replace("_", "")
    return next((other for other in names if other.lower().replace("_", "") == letters), name)


def unsharded_twin(model: Module, inventory: Inventory, stand_in: StandIn) -> Module:
    """The same modules with whole, unpacked meta parameters, and without the hooks that talk to other ranks."""
    twins: dict[str, Module] = {}  # by the prefix of their parameters' names
    meta_buffer = functools.cache(_meta_buffer)  # a buffer that several modules share stays one

    def copy_tree(module: Module, prefix: str) -> Module:
        module = unwrapped(module, WRAPPER_KEYS - {CHECKPOINTED})  # checkpointing changes the work, so it stays
        children = {}
        for key, child in own_children(module).items():
            children[key] = None if child is None else copy_tree(child, child_prefix(module, prefix, key))
        buffers = {key: meta_buffer(buffer, stand_in.dtype) for key, buffer in own_buffers(module).items()}
        # A checkpointing wrapper has the same prefix as its child, which came first and is the parameters' owner.
        twin = copy_without_parameters(module, children, buffers)
        twins.setdefault(prefix, twin)
        return twin

    root = copy_tree(model, "")
    # A packed weight's own dtype is that of its codes, so its twin takes the dtype of the model's other weights.
    unpacked_dtype = next((entry.tensor.dtype for entry in inventory.parameters if not entry.packed), torch.float32)
    parameters: dict[Entry, Parameter] = {}
    for entry in inventory.entries:
        first = entry.original if stand_in.keep_ties else entry
        if first not in parameters:
            dtype = stand_in.dtype or (unpacked_dtype if entry.packed else entry.tensor.dtype)
            parameters[first] = Parameter(torch.empty(entry.shape, dtype=dtype, device="meta"), entry.trainable)
        key = entry.name.rpartition(".")[2]
        owner = twins[entry.name.removesuffix(key)]
        if entry.packed and hasattr(owner, "in_features"):
            owner.__class__ = torch.nn.Linear
        put_parameter(owner, key, parameters[first])
    return root


def _meta_buffer(buffer: torch.Tensor | None, float_dtype: torch.dtype | None) -> torch.Tensor | None:
    if buffer is None:
        return None
    dtype = float_dtype if float_dtype and buffer.is_floating_point() else buffer.dtype
    return torch.empty(buffer.shape, dtype=dtype, device="meta")
