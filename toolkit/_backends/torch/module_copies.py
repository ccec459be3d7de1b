"""The parts of copying a module that take the internals of `nn.Module`, FSDP2 or Accelerate.

Run on torch 2.6 and 2.14, with accelerate 1.16, deepspeed 0.20 and transformers 4.57 and 5.27.
"""

from collections import OrderedDict

from torch.nn import Module, Parameter

from toolkit._backends.torch.hooks import Hooks, users_hooks

MODULE_ATTRIBUTES = frozenset(vars(Module()))
"""Those that every module has."""
_HOOK_DICTS = frozenset(name for name in MODULE_ATTRIBUTES if "_hooks" in name)
# The packages whose hooks gather, scatter or move tensors.
_PARALLELISM = ("torch.distributed", "deepspeed", "accelerate", "transformers.distributed", "transformers.integrations")


def blank_like(module: Module) -> Module:
    """An instance with no attributes. FSDP2 gives a module a subclass of its own class, which is left out."""
    return object.__new__(next(base for base in type(module).__mro__ if not _is_fsdp2_class(base)))


def split_state(module: Module) -> tuple[dict[str, object], dict[str, Hooks]]:
    """A module's attributes; and copies of its dicts of hooks, without ours and those that talk to other ranks."""
    attributes = dict(vars(module))
    attributes.pop("_compiled_call_impl", None)  # what `module.compile()` made, bound to the original
    if type(module._parameters) is not dict:  # ZeRO-3's subclass of dict gathers a parameter that is read
        attributes["_parameters"] = dict(dict.items(module._parameters))
    hooks: dict[str, Hooks] = {}
    for name in _HOOK_DICTS.intersection(attributes):
        own = attributes.pop(name)
        kept = (
            [(key, hook) for key, hook in users_hooks(own).items() if not belongs_to_parallelism(hook)] if own else ()
        )
        hooks[name] = OrderedDict(kept)
    return attributes, hooks


def belongs_to_parallelism(value: object) -> bool:
    """Whether a hook or an object is from a library that spreads a model over devices."""
    function = getattr(value, "func", value)  # a hook may be a functools.partial
    return str(getattr(function, "__module__", "")).startswith(_PARALLELISM)


def remove_accelerate_wrappers(module: Module) -> None:
    """Undo the `forward` with which Accelerate moves a module's tensors between devices, or adds autocast."""
    state = vars(module)
    for name in ("_original_forward", "_old_forward"):
        if name in state:
            state["forward"] = state.pop(name)


def remove_parameters(module: Module) -> None:
    """An absent bias stays, as None."""
    module._parameters = {key: None for key, value in module._parameters.items() if value is None}


def put_parameter(module: Module, key: str, parameter: Parameter) -> None:
    """As `register_parameter`, but without the checks and the global hooks, which libraries use to move or shard it."""
    vars(module).pop(key, None)  # FSDP1 leaves a view of its flat parameter under this name
    module._parameters[key] = parameter


def _is_fsdp2_class(module_class: type) -> bool:
    return any(base.__name__ == "FSDPModule" for base in module_class.__mro__)
