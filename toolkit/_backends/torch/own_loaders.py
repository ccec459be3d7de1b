"""Modules that decide for themselves how a state dict is loaded, in `_load_from_state_dict` or in a hook.

They take old names, resize their buffers or transpose a weight, so their own state dict does not say what fits. Their
loader does: it is tried on a copy without memory, and is later given the saved tensors themselves.

Run on torch 2.6 and 2.14.
"""

import collections
import copy
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy

from toolkit._backends.torch.module_copies import belongs_to_parallelism
from toolkit._backends.torch.nn import EXTRA_STATE_SUFFIX

_LEFT_OUT_OF_KEYS = re.compile(r"_(checkpoint|fsdp)_wrapped_module\.")


class Trial(NamedTuple):
    """What a loader said of the names that it was given."""

    missing: list[str]
    unexpected: list[str]
    is_old: bool
    """Whether it was told that an older release of the module saved them."""


def own_loaders(model: Module, keys: Collection[str]) -> dict[str, Module]:
    """The outermost such modules, by their prefix in the model's `keys`. Sharded and quantised ones are left out."""
    found: dict[str, Module] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = _LEFT_OUT_OF_KEYS.sub("", f"{path}.") if path else ""
        if _has_own_loader(module) and not prefix.startswith(tuple(found)):
            state = module.state_dict(keep_vars=True)
            if all(prefix + key in keys and _is_plain(key, value) for key, value in state.items()):
                found[prefix] = module
    return found


def _has_own_loader(module: Module) -> bool:
    hooks = [*module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values()]
    is_overridden = type(module)._load_from_state_dict is not Module._load_from_state_dict
    return is_overridden or not all(belongs_to_parallelism(getattr(hook, "hook", hook)) for hook in hooks)


def _is_plain(key: str, value: Any) -> bool:
    return key.endswith(EXTRA_STATE_SUFFIX) or type(value) in (torch.Tensor, Parameter) or is_lazy(value)


def try_loading(module: Module, prefix: str, shapes: Mapping[str, tuple[int, ...]]) -> Trial | None:
    """What the module at `prefix` would make of tensors with these names and shapes; None if it would raise."""
    current = _try_loading(module, prefix, shapes, is_old=False)
    if current and not (current.missing or current.unexpected):
        return current
    trials = filter(None, [current, _try_loading(module, prefix, shapes, is_old=True)])
    return min(trials, key=lambda trial: len(trial.missing) + len(trial.unexpected), default=None)


def _try_loading(module: Module, prefix: str, shapes: Mapping[str, tuple[int, ...]], *, is_old: bool) -> Trial | None:
    live: Any = module.state_dict(keep_vars=True)
    state: Any = collections.OrderedDict()
    state._metadata = {} if is_old else live._metadata
    for name, shape in shapes.items():
        key = name.removeprefix(prefix)
        state[key] = live.get(key) if key.endswith(EXTRA_STATE_SUFFIX) else torch.empty(shape, device="meta")
    try:
        missing, unexpected = _without_memory(module).load_state_dict(state, strict=False)
    except Exception:  # the loader is the user's code
        return None
    return Trial([prefix + key for key in missing], [prefix + key for key in unexpected], is_old)


def _without_memory(module: Module) -> Module:
    attributes = [value for part in module.modules() for value in vars(part).values() if torch.is_tensor(value)]
    replacements: dict[int, Any] = {}
    tensor: Any
    for tensor in [*module.parameters(), *module.buffers(), *attributes]:
        if is_lazy(tensor):
            replacements[id(tensor)] = type(tensor)(device="meta")  # type: ignore[call-arg]
        else:
            blank = torch.empty_like(tensor, device="meta")
            replacements[id(tensor)] = Parameter(blank, False) if isinstance(tensor, Parameter) else blank
    return copy.deepcopy(module, replacements)


def mark_as_old(state: Any, prefix: str) -> None:
    """Drop the versions that a state dict records for the module at `prefix`, and for those in it."""
    state._metadata = {path: entry for path, entry in state._metadata.items() if not f"{path}.".startswith(prefix)}
