"""Reading a save back into live objects: first check and read, then change them.

Modules are filled in place, which takes no memory and cannot be undone, so they come last. Every other object gets a
whole new state, and gets its old one back if any of them refuses.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from toolkit import hub
from toolkit._backends.random_state import RandomState
from toolkit._backends.torch.distributed_checkpoint import load_sharded, read_metadata
from toolkit._backends.torch.nn import EXTRA_STATE_SUFFIX
from toolkit._backends.wrappers import bare_keys
from toolkit._base.imports import is_dtensor, is_module, is_tensor
from toolkit._names.saves import Manifest
from toolkit.checkpoints._ranks import on_every_rank, rank_and_world_size
from toolkit.checkpoints._report import LoadReport, details
from toolkit.checkpoints._saving import SHARED, WEIGHTS, bare_state, parameter_shapes, parameters_of
from toolkit.checkpoints._source import SavedTensors, is_lazy, shape_of
from toolkit.checkpoints._states import Slot, Stateful, leaves, map_leaves, with_slots

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module


def _own_loaders(model: Any) -> list[tuple[str, str, Module]]:
    """Each module that has a loader of its own, after its prefix in the model and its prefix in a save."""
    from toolkit._backends.torch.own_loaders import own_loaders

    loaders = own_loaders(model, model.state_dict(keep_vars=True))
    return [(prefix, start, loaders[prefix]) for prefix, start in bare_keys(model, loaders).items()]


class Resuming:
    """One rank's side of a resume."""

    def __init__(self, objects: Mapping[str, Stateful], folder: Path, manifest: Manifest) -> None:
        self._objects = objects
        self._folder = folder
        self._manifest = manifest
        self._rank, world_size = rank_and_world_size()
        self.has_same_ranks = world_size == manifest.world_size
        self._skeleton: dict[str, Any] = {}
        self._resized: dict[str, dict[str, str]] = {}  # by module, the saved name of each key that its loader shapes
        self._files: dict[str, SavedTensors] = {}  # by the name of a tensor
        self._sharded: dict[Path, dict[str, Tensor]] = {}  # what is still to be filled, by folder

    def run(self) -> object:
        """A collective. Returns the `extra` that was saved."""
        random = RandomState.of_the_process()
        others = {name: value for name, value in self._objects.items() if not is_module(value)}
        with contextlib.ExitStack() as undo:
            undo.callback(random.load_state_dict, random.state_dict())
            on_every_rank(self._open_and_check)
            states: dict[str, object] = {}
            on_every_rank(
                lambda: states.update(
                    {
                        name: self._read(name, self._skeleton["objects"][name], leaves(value.state_dict()))
                        for name, value in others.items()
                    }
                )
            )
            self._fill_sharded()

            def load_others() -> None:
                for name, value in others.items():
                    before = value.state_dict()  # an optimizer replaces its tensors, and others may write into theirs
                    undo.callback(value.load_state_dict, before if parameters_of(value) else copy.deepcopy(before))
                    value.load_state_dict(states.pop(name))

            on_every_rank(load_others)
            undo.pop_all()
        for name, value in self._objects.items():
            if is_module(value):
                self._fill_module(name, value)
        if self._rank < self._manifest.world_size:
            random.load_state_dict(self._skeleton["random"])
        return self._skeleton["extra"]

    def _open_and_check(self) -> None:
        if set(self._objects) != set(self._manifest.objects):
            raise ValueError(
                f"{self._folder} holds {', '.join(self._manifest.objects)}, and this manager was given "
                f"{', '.join(self._objects)}. Give it the same names, or take only the weights with load_weights"
            )
        rank = self._rank if self.has_same_ranks else self._rank % self._manifest.world_size
        self._skeleton = hub.load_checkpoint(self._folder / f"state/rank-{rank}.pt")
        self._skeleton["objects"] = with_slots(self._skeleton["objects"])
        own_file = f"state/rank-{rank}.safetensors"
        for name in filter(self._manifest.files.__contains__, (WEIGHTS, SHARED, own_file)):  # a later one wins
            tensors = SavedTensors(hub.open_checkpoint(self._folder / name))
            self._files |= dict.fromkeys(tensors.shapes, tensors)
        if ".metadata" in self._manifest.files:  # which is otherwise first read when nothing can be undone
            read_metadata(self._folder)
        for name, value in self._objects.items():
            if is_module(value):
                self._check_module(name)
            elif parameter_shapes(value) != self._skeleton["parameter_shapes"][name]:
                raise ValueError(f"{name} has other parameters, or another order of them, than in {self._folder}")
        if not self.has_same_ranks:
            self._check_can_be_resharded()

    def _check_module(self, name: str) -> None:
        from toolkit._backends.torch.own_loaders import try_loading

        state = bare_state(self._objects[name])
        if any(is_tensor(value) and value.is_meta for value in state.values()):
            raise ValueError(f"{name} is on the meta device. Give it memory first, with to_empty()")
        for key, slot in self._skeleton["objects"][name].items():
            if key in state and isinstance(slot, Slot) and slot.name in self._files:
                self._files[slot.name].check_settable(slot.name, state[key])
        live = {key: shape_of(key, value) for key, value in state.items()}
        saved = {key: shape_of(key, value) for key, value in self._skeleton["objects"][name].items()}
        self._resized[name] = {}
        for prefix, start, loader in _own_loaders(self._objects[name]) if saved != live else ():
            own = {prefix + key.removeprefix(start): key for key in saved if key.startswith(start)}
            trial = try_loading(loader, prefix, {key: saved[bare] for key, bare in own.items()})
            if trial == ([], [], False):
                self._resized[name] |= {
                    key: bare for key, bare in own.items() if live.get(bare) != saved[bare] or is_lazy(state[bare])
                }
                live = {key: shape for key, shape in live.items() if not key.startswith(start)}
                live |= {bare: saved[bare] for bare in own.values()}
        if saved != live:
            misfit = LoadReport(
                missing=tuple(key for key in live if key not in saved),
                unexpected=tuple(key for key in saved if key not in live),
                mismatched={key: (saved[key], live[key]) for key in live if saved.get(key, live[key]) != live[key]},
            )
            raise ValueError(
                "\n".join([f"{name} does not fit {self._folder}, and nothing was loaded", *details(misfit)])
            )

    def _check_can_be_resharded(self) -> None:
        """Ranks may differ in their buffers, such as batch norm's, and in their data, but not in what they train."""
        trained = set()
        for name, value in self._objects.items():
            slots = leaves(self._skeleton["objects"][name])
            if is_module(value):
                slots = {
                    key: slots.get(key)
                    for key, tensor in bare_state(value).items()
                    if getattr(tensor, "requires_grad", False)
                }
            if is_module(value) or parameters_of(value):
                trained |= {slot.name for slot in slots.values() if isinstance(slot, Slot)}
        for file in self._manifest.files:
            if file.startswith("state/rank-") and file.endswith(".safetensors"):
                differing = sorted(trained & hub.read_headers(self._folder / file).keys())
                if differing:
                    raise ValueError(
                        f"the ranks that saved {self._folder} each had their own {differing[0]}, which is no DTensor "
                        f"and cannot be sharded anew. Resume on {self._manifest.world_size} ranks"
                    )

    def _read(self, name: str, skeleton: object, live: Mapping[str, object]) -> object:
        """A new state for an object, laid out like its `live` one. The sharded tensors are still empty."""
        import torch

        parameters = parameters_of(self._objects[name])
        made: dict[str, Tensor] = {}

        def make(path: str, slot: Slot) -> Tensor:
            section, index, *_ = [*path.split("."), ""]
            # A new optimizer has no state yet, so its parameters show how that is to be sharded.
            like: Any = (
                parameters[int(index)] if parameters and section == "state" and index.isdigit() else live.get(path)
            )
            dtype = getattr(torch, slot.dtype)
            if is_dtensor(like) and tuple(like.shape) == slot.shape:
                return torch.empty_like(like, dtype=dtype)
            if is_dtensor(like) and slot.is_sharded:  # such as a factored second moment
                return torch.distributed.tensor.empty(slot.shape, dtype=dtype, device_mesh=like.device_mesh)
            accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
            device = "cpu" if slot.device == "cpu" else like.device if is_tensor(like) else accelerator
            return torch.empty(slot.shape, dtype=dtype, device=device)

        def read(path: str, value: object) -> object:
            if not isinstance(value, Slot):
                return value
            if value.name not in made:
                made[value.name] = make(path, value)
                self._fill(name, value, made[value.name])
            return made[value.name]

        return map_leaves(read, skeleton)

    def _fill_module(self, name: str, module: Module) -> None:
        import torch

        state, resized = module.state_dict(), self._resized[name]
        saved = self._skeleton["objects"][name]
        names = {key: bare for key, bare in bare_keys(module, state).items() if bare in saved} | resized

        def fill() -> None:
            for key, bare in names.items():
                value = saved[bare]
                if isinstance(value, Slot) and not (key.endswith(EXTRA_STATE_SUFFIX) or key in resized):
                    self._fill(name, value, state[key])
                else:
                    state[key] = self._read(name, value, {})

        on_every_rank(fill)
        self._fill_sharded()
        loaders = tuple(prefix for prefix, _, _ in _own_loaders(module))
        for key in names:
            if key.startswith(loaders) and is_tensor(state[key]):
                state[key] = state[key].clone()  # a loader may write to the module before it has read all
        with torch.no_grad():
            module.load_state_dict(state, strict=False)  # the names agree; bitsandbytes would refuse its own

    def _fill(self, name: str, slot: Slot, target: Tensor) -> None:
        """Now if the tensor is in a safetensors file, and otherwise at the next `_fill_sharded`."""
        key = slot.name
        if key in self._files:
            self._files[key].copy_into(key, target.detach())
        else:
            folder = self._folder if name == self._skeleton["model"] else self._folder / "state"
            self._sharded.setdefault(folder, {})[key] = target.detach()

    def _fill_sharded(self) -> None:
        for folder in sorted({folder for folders in on_every_rank(lambda: list(self._sharded)) for folder in folders}):
            from toolkit._tracing.isolation.switches import warnings_off

            with warnings_off():  # in one process, torch warns that there are no ranks
                load_sharded(self._sharded.pop(folder, {}), folder)
