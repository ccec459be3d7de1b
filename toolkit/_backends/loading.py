"""The rules by which transformers and diffusers load a checkpoint: renames, fused tensors, and optional keys.

The rules are the libraries' own objects. Only the loop around them is ours, since theirs draws a progress bar, starts
threads, and writes into the model as it goes.

Run on transformers 4.57 and 5.27, and diffusers 0.44.
"""

from __future__ import annotations

import copy
import functools
import re
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from toolkit._base.imports import is_instance, transformers_in

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module


@dataclass(frozen=True)
class Converted:
    """A tensor under the model's name for it, and the saved tensors that it is made of."""

    shape: tuple[int, ...]
    sources: list[str]
    fuse: Callable[[Callable[[str], Tensor]], Tensor] | None = None
    """Computes it, given a function that reads a saved tensor. None if it is only renamed."""

    def reading(self, names: Mapping[str, str]) -> Converted:
        """The same, for a checkpoint in which the sources have these other names."""
        fuse = self.fuse
        renamed = None if fuse is None else lambda read: fuse(lambda source: read(names[source]))
        return Converted(self.shape, [names[source] for source in self.sources], renamed)


def as_the_library_loads(model: Module, saved: Mapping[str, tuple[int, ...]]) -> dict[str, Converted]:
    """What `from_pretrained` would make of the saved tensors. Those that it cannot fuse keep their saved names."""
    library_model: Any = model
    names = {name: name for name in saved}
    if is_instance(model, "diffusers.models.modeling_utils", "ModelMixin"):
        library_model._fix_state_dict_keys_on_load(names)
    elif hasattr(model, "_get_key_renaming_mapping"):
        names = _rename_as_transformers_4(library_model, list(saved))
    elif _is_transformers(model):
        return _convert_as_transformers_5(library_model, saved)
    return {name: Converted(saved[source], [source]) for name, source in names.items()}


def _is_transformers(model: Module) -> bool:
    return is_instance(model, "transformers.modeling_utils", "PreTrainedModel")


def _rename_as_transformers_4(model: Any, saved: list[str]) -> dict[str, str]:
    prefix = model.base_model_prefix
    has_prefix = bool(prefix) and any(name.startswith(prefix) for name in saved)
    expects_prefix = bool(prefix) and hasattr(model, prefix)
    try:
        new_names = model._get_key_renaming_mapping(
            saved, model._checkpoint_conversion_mapping, has_prefix > expects_prefix, expects_prefix > has_prefix
        )
    except ValueError:  # it has a head, and no prefix on the rest
        new_names = {}
    return {new_names.get(name, name): name for name in saved}


def _convert_as_transformers_5(model: Any, saved: Mapping[str, tuple[int, ...]]) -> dict[str, Converted]:
    import torch
    from transformers import core_model_loading as core
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, core.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, core.WeightConverter)]
    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    expected, prefix = model.state_dict(), model.base_model_prefix

    converted = {}
    groups: dict[str, dict[str, str]] = defaultdict(dict)  # by target, the pattern that each of its sources matched
    for source in sorted(saved, key=core.dot_natural_key):
        name, pattern = core.rename_source_key(source, renamings, converters, prefix, expected)
        if name not in expected and source in expected:
            name, pattern = core.rename_source_key(source, [], [], prefix, expected)
        if pattern is not None and name in expected:
            groups[name][source] = pattern
        else:
            converted[source if pattern else name] = Converted(saved[source], [source])

    def convert(target: str, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter: Any = copy.deepcopy(converter_of[next(iter(groups[target].values()))])
        for source, pattern in groups[target].items():
            converter.add_tensor(target, source, pattern, functools.partial(read, source))
        results = converter.convert(target, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}

    def fuse(target: str, name: str, read: Callable[[str], Tensor]) -> Tensor:
        return convert(target, read)[name]

    for target, sources in groups.items():
        try:
            results = convert(target, lambda source: torch.empty(saved[source], device="meta"))
        except (AssertionError, LookupError, RuntimeError, ValueError):  # as when one expert lacks a matrix
            converted |= {source: Converted(saved[source], [source]) for source in sources}
            continue
        for name, result in results.items():
            converted[name] = Converted(tuple(result.shape), list(sources), functools.partial(fuse, target, name))
    return converted


def without_optional(
    model: Module, missing: Collection[str], unexpected: Collection[str]
) -> tuple[list[str], list[str]]:
    """The missing and the unexpected names that the model's library would complain of."""
    library_model: Any = model
    if hasattr(model, "_get_key_renaming_mapping"):
        missing, unexpected = library_model._adjust_missing_and_unexpected_keys(missing, unexpected, False)
    elif _is_transformers(model):
        info = types.SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
        library_model._adjust_missing_and_unexpected_keys(info)
        missing = [name for name in missing if name in info.missing_keys]
        unexpected = [name for name in unexpected if name in info.unexpected_keys]
    unsaved_buffers = {name for name, _ in model.named_buffers()}  # which older releases did save
    unexpected = [name for name in unexpected if name not in unsaved_buffers]
    for pattern in getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ():
        unexpected = [name for name in unexpected if not re.search(pattern, name)]
    return list(missing), list(unexpected)


def compute_buffers(model: Module, names: Collection[str]) -> None:
    """Give values to these buffers on the meta device, where transformers knows how, as for rotary frequencies.

    `_init_weights` does that, and initialises the module's parameters too. So it runs only while those are on meta.
    """
    import torch

    owners = {module: owner for owner in transformers_in(model) for module in owner.modules()}  # the innermost
    by_module = defaultdict(list)
    for path, _, name in (name.rpartition(".") for name in names):
        by_module[model.get_submodule(path)].append(name)
    for module, buffer_names in by_module.items():
        if module in owners and all(parameter.is_meta for parameter in module.parameters()):
            trial = copy.copy(module)
            blanks = {name: torch.empty_like(module.get_buffer(name), device="cpu") for name in buffer_names}
            trial._buffers = module._buffers | blanks
            with torch.no_grad():
                owners[module]._init_weights(trial)
            module._buffers.update({name: blank for name, blank in blanks.items() if blank._version})


def holds_weights_elsewhere(model: Module) -> bool:
    """Whether the parameters are placeholders, as under ZeRO-3 or Accelerate's offloading."""
    is_offloaded = any(getattr(getattr(module, "_hf_hook", None), "offload", False) for module in model.modules())
    return is_offloaded or any(hasattr(parameter, "ds_id") for parameter in model.parameters())


def is_read_only(key: str) -> bool:
    """Whether this entry of a state dict cannot be loaded. bitsandbytes writes an offset there, and never reads it."""
    return ".quant_state.bitsandbytes__" in key
