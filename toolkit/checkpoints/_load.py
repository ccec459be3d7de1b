"""`load_weights`: plan where each saved tensor goes, check the plan, and only then copy."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from toolkit import hub
from toolkit._backends.loading import (
    Converted,
    as_the_library_loads,
    compute_buffers,
    holds_weights_elsewhere,
    without_optional,
)
from toolkit._backends.torch.nn import EXTRA_STATE_SUFFIX
from toolkit._backends.wrappers import unwrapped
from toolkit._base.imports import is_dtensor, is_module, is_tensor, transformers_in
from toolkit._base.text import printable
from toolkit._inventory.ties import first_names
from toolkit._names.matching import Match, Shapes, match_names, splits, still_missing, without_wrappers
from toolkit._names.misfit import folded
from toolkit._names.renames import Rename, suggest_rename
from toolkit.checkpoints._report import LoadReport, details
from toolkit.checkpoints._source import SavedTensors, copy_whole, is_lazy, shape_of
from toolkit.errors import TrainingWarning, UnsupportedModelError

if TYPE_CHECKING:
    from torch.nn import Module

    from toolkit._backends.torch.own_loaders import Trial

State = dict[str, Any]


class _Location(TypedDict, total=False):
    filename: str | None
    revision: str | None
    subfolder: str | None
    token: str | bool | None
    cache_dir: str | os.PathLike[str] | None
    local_files_only: bool


@dataclass(frozen=True)
class _Plan:
    sources: dict[str, Converted]
    """For each of the model's names that the checkpoint fits."""
    report: LoadReport
    loaders: dict[str, Trial | None]
    """By prefix, the modules that load their sources themselves, and what each said if it had to be tried."""


def load_weights(
    model: Module,
    source: str | os.PathLike[str] | Mapping[str, object],
    *,
    key: str | None = None,
    rename: Rename | None = None,
    strict: bool = True,
    **where: Unpack[_Location],
) -> LoadReport:
    """Copy a checkpoint's weights into a model, whatever wraps either. Nothing is copied until all has been checked.

    >>> import torch
    >>> trained, model = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    >>> print(load_weights(model, {"step": 7, "model": torch.nn.DataParallel(trained).state_dict()}))
    2 of 2 tensors loaded
      note: they were saved under model.module

    Args:
        model: A module, which keeps its dtypes, devices and ties. Tensors on the meta device are made on the CPU, or
            on their mesh. Under FSDP, every rank must call this.
        source: A folder, a file, a Hub repo, a URL prefix, or a mapping, which may be nested.
        key: The dotted name of the entry that holds the weights, if more than one fits.
        rename: Parts of the saved names and their replacements, such as `{"backbone": "encoder"}`. Or a function
            that gives each new name, or None to leave a tensor out.
        strict: With False, what fits is loaded, and the report has the rest.
        **where: The keywords of `hub.open_checkpoint`, such as `filename=` and `revision=`.

    Returns:
        What was loaded, and what was not.

    Raises:
        ValueError: The checkpoint does not fit, none of it fits, or several entries do.
        KeyError: It has no entry `key`.
        HubError: It cannot be found or fetched, or is damaged.
    """
    if not is_module(model):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch module")
    refuse_placeholders(model, "load_weights cannot fill it. Load the weights before you wrap or offload it")
    state = model.state_dict(keep_vars=True)
    if not isinstance(source, Mapping):
        has_extra_state = not all(map(is_tensor, state.values()))  # which is no tensor, and so cannot be streamed
        tensors = None if has_extra_state else hub.open_checkpoint(source, **where)
        source = tensors or hub.load_checkpoint(source, **where)  # nor can numpy's arrays
    elif where:
        raise TypeError(f"{', '.join(where)} cannot be used when the source is a mapping")
    saved = SavedTensors(source)
    plan = _best_plan(model, state, saved, key, rename)
    _check(plan, state, saved, strict=strict)
    _copy(model, state, plan, saved)
    return plan.report


def refuse_placeholders(model: Module, consequence: str) -> None:
    if holds_weights_elsewhere(model):
        raise UnsupportedModelError(f"the model's weights are held by ZeRO-3 or offloaded, so {consequence}")


def _best_plan(model: Module, state: State, saved: SavedTensors, key: str | None, rename: Rename | None) -> _Plan:
    """By the saved names, or else by those that the model's library would give them, as for fused experts."""
    from toolkit._backends.torch.own_loaders import own_loaders, try_loading

    shapes = {name: shape_of(name, value) for name, value in state.items()}
    loaders = own_loaders(model, state)
    ties = first_names(state)
    library_model = next(transformers_in(model), unwrapped(model))

    def plan(match: Match, tensors: Mapping[str, Converted], prefix: str) -> _Plan:
        found = {name: tensors[match.pairs[name]] for name in state if name in match.pairs}
        sources = {name: tensor for name, tensor in found.items() if tensor.shape == shapes[name]}
        strays = _by_model_name(match, loaders)
        trials: dict[str, Trial | None] = dict.fromkeys(loaders)
        filled, taken = set(sources), set()
        for start, module in loaders.items():
            own = {name for name in state if name.startswith(start)}
            given = {name: found[name] for name in state if name in own and name in found}
            given |= {name: tensors[old] for name, old in strays.items() if name.startswith(start)}
            if given and not given.keys() == own <= filled:
                trials[start] = trial = try_loading(module, start, {name: given[name].shape for name in given})
                if trial:
                    sources |= {name: tensor for name, tensor in given.items() if name not in trial.unexpected}
                    taken |= {strays[name] for name in given if name in strays and name in sources}
                    filled |= own.difference(trial.missing)
        left_over = [name for name in match.unexpected if name not in taken]
        missing, unexpected = without_optional(library_model, still_missing(ties, {*found, *filled}), left_over)
        unexpected = list(dict.fromkeys(source for name in unexpected for source in tensors[name].sources))
        unfilled = set(still_missing(ties, filled))
        reported = {*unexpected, *(source for tensor in (found | sources).values() for source in tensor.sources)}
        prefixes = {"they were saved under": prefix, "the model has them under": match.model_prefix}
        report = LoadReport(
            loaded=tuple(name for name in state if name not in unfilled),
            missing=tuple(missing),
            unexpected=tuple(unexpected),
            mismatched={name: (tensor.shape, shapes[name]) for name, tensor in found.items() if name not in sources},
            ignored=tuple(name for name in saved.shapes if name not in reported),
            notes=tuple(f"{words} {prefix.removesuffix('.')}" for words, prefix in prefixes.items() if prefix),
        )
        return _Plan(sources, report, trials)

    match = match_names(saved.shapes, shapes, key=key, rename=rename, ties=ties)
    best = plan(match, {name: Converted(shape, [name]) for name, shape in saved.shapes.items()}, match.saved_prefix)
    if not best.report.missing:
        return best
    if not callable(rename) and (rules := _suggestion(match, saved, shapes)):
        best = dataclasses.replace(best, report=dataclasses.replace(best.report, rename={**(rename or {}), **rules}))
    # The names may have agreed best inside a part of the model, such as `language_model.`, so try each level above.
    for prefix, _ in reversed(list(splits(match.saved_prefix))):
        inside = {name.removeprefix(prefix): old for name, old in match.names.items() if name.startswith(prefix)}
        converted = as_the_library_loads(library_model, {name: saved.shapes[old] for name, old in inside.items()})
        if converted.keys() != inside.keys():
            rematch = match_names({name: tensor.shape for name, tensor in converted.items()}, shapes, key="", ties=ties)
            other = plan(rematch, {name: tensor.reading(inside) for name, tensor in converted.items()}, prefix)
            best = other if len(other.report.missing) < len(best.report.missing) else best
    return best


def _by_model_name(match: Match, prefixes: Collection[str]) -> dict[str, str]:
    """The unexpected saved names that lie under one of the model's `prefixes`, by the name that they have there."""
    unexpected = set(match.unexpected)
    bare = {
        match.model_prefix + name.removeprefix(match.saved_prefix): old
        for name, old in match.names.items()
        if old in unexpected
    }
    starts = {prefix: without_wrappers(prefix) for prefix in prefixes}
    return {
        prefix + name.removeprefix(start): old
        for prefix, start in starts.items()
        for name, old in bare.items()
        if name.startswith(start)
    }


def _suggestion(match: Match, saved: SavedTensors, shapes: Shapes) -> dict[str, str]:
    prefix = match.saved_prefix
    return suggest_rename(
        {name: saved.shapes[old] for name, old in match.names.items() if name.startswith(prefix)},
        {prefix + without_wrappers(name).removeprefix(match.model_prefix): shape for name, shape in shapes.items()},
    )


def _check(plan: _Plan, state: State, saved: SavedTensors, *, strict: bool) -> None:
    import torch

    report = plan.report
    if not report.loaded or (strict and (report.missing or report.unexpected or report.mismatched)):
        verdict = (
            "The checkpoint does not fit the model" if report.loaded else "No tensor of the checkpoint fits the model"
        )
        advice = [f"Pass strict=False to load the {len(report.loaded):,} that fit"] if report.loaded else []
        raise ValueError("\n".join(map(printable, [f"{verdict}, and nothing was loaded", *details(report), *advice])))
    ties = first_names(state)
    chosen: dict[str, str] = {}
    for name, tensor in plan.sources.items():
        for source in tensor.sources:
            saved.check_readable(source)
        if name.endswith(EXTRA_STATE_SUFFIX) or name not in state or is_lazy(state[name]):
            continue
        target, source = state[name], tensor.sources[0]
        saved.check_settable(source, target)
        is_quantised = target.element_size() == 1 and isinstance(target, torch.nn.Parameter)
        if is_quantised and saved.is_wide_float(source):  # a cast would round the weights, and ignore the scales
            raise ValueError(f"{name} is quantised to {target.dtype} in the model. Load first, and quantise afterwards")
        first = chosen.setdefault(ties[name], source)
        if first != source and not (tensor.fuse or saved.are_equal(first, source)):
            raise ValueError(
                f"the model ties {name} to {ties[name]}, but {source} and {first} were saved with different values. "
                "Untie them, or leave one out with a function as rename="
            )


def _copy(model: Module, state: State, plan: _Plan, saved: SavedTensors) -> None:
    """Into the state dict's own tensors, so that loading it costs nothing. A module's loader gets the saved ones."""
    import torch

    from toolkit._backends.torch.own_loaders import mark_as_old

    ties, loaders = first_names(state), tuple(plan.loaders)
    sources = {name if name.startswith(loaders) else ties[name]: tensor for name, tensor in plan.sources.items()}
    to_fill = dict.fromkeys(ties[name] for name in plan.report.loaded)
    on_meta = [name for name in to_fill if is_tensor(state[name]) and state[name].is_meta]
    if on_meta:
        unsaved = {id(buffer): name for name, buffer in model.named_buffers() if buffer.is_meta}
        for value in state.values():
            unsaved.pop(id(value), None)
        compute_buffers(model, list(unsaved.values()))
    with torch.no_grad():
        for name in on_meta:
            _give_memory(state[name])
            if name.startswith(loaders):
                state[name].zero_()  # its loader may keep it, as batch norm does with a count that was not saved
        for name in [name for name in state if name.startswith(loaders)]:
            del state[name]
        for name, tensor in sources.items():
            if name.endswith(EXTRA_STATE_SUFFIX) or name.startswith(loaders):
                state[name] = tensor.fuse(saved.read) if tensor.fuse else saved.read(tensor.sources[0])
            elif tensor.fuse:
                copy_whole(tensor.fuse(saved.read), state[name])
            else:
                saved.copy_into(tensor.sources[0], state[name])
    for prefix, trial in plan.loaders.items():
        if trial and trial.is_old:
            mark_as_old(state, prefix)
    model.load_state_dict(state, strict=False)
    left = [name for name, tensor in [*model.named_parameters(), *model.named_buffers()] if tensor.is_meta]
    if on_meta and left:
        message = f"{folded(left)} got no values, and stayed on the meta device. Set them before you use the model"
        warnings.warn(message, TrainingWarning, stacklevel=3)


def _give_memory(tensor: Any) -> None:
    """The object stays the same, so ties hold, and so does an optimizer that was made already."""
    import torch

    real = torch.empty_like(tensor, device=tensor.device_mesh.device_type if is_dtensor(tensor) else "cpu")
    if isinstance(tensor, torch.nn.Parameter):
        real = torch.nn.Parameter(real, tensor.requires_grad)
    vars(real).update(vars(tensor) | vars(real))
    torch.utils.swap_tensors(tensor, real)
