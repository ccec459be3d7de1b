"""Writing the objects' states into a draft, on any number of ranks.

Which tensors the ranks share is found out and not assumed. Under DDP nearly all are equal, and rank 0 writes them
once. Any that differ, such as an optimizer's that shards its own state, go into a file of their rank. DTensors go to
`torch.distributed.checkpoint`, which can shard them anew.
"""

from __future__ import annotations

import io
import json
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from toolkit import hub
from toolkit._backends.random_state import RandomState
from toolkit._backends.torch.distributed_checkpoint import save_sharded
from toolkit._backends.wrappers import bare_keys
from toolkit._base.imports import is_dtensor, is_instance, is_module
from toolkit.checkpoints._folder import write_synced
from toolkit.checkpoints._ranks import on_every_rank, rank_and_world_size
from toolkit.checkpoints._states import Stateful, as_safetensors, fingerprint, leaves, take_apart
from toolkit.errors import CorruptFileError, UnsupportedModelError

if TYPE_CHECKING:
    from torch import Tensor

WEIGHTS = "model.safetensors"
SHARED = "state/shared.safetensors"
_SHARDED = "/"  # the key of the fingerprint of all DTensors, which no tensor has as its name


class Saving:
    """One rank's side of a save."""

    def __init__(self, objects: Mapping[str, Stateful], extra: object) -> None:
        self._objects = objects
        self._extra = extra
        self._rank, self._world_size = rank_and_world_size()
        self._weights: dict[str, Tensor] = {}  # the model's, under their bare names
        self._others: dict[str, Tensor] = {}  # under `object/name`
        self._skeleton: dict[str, Any] = {}

    def write(self, draft: Path) -> dict[str, int]:
        """A collective. Returns the size of each file."""
        fingerprints = on_every_rank(self._collect)
        if len({of_a_rank[_SHARDED] for of_a_rank in fingerprints}) > 1:
            raise UnsupportedModelError(
                "the ranks hold different DTensors, as under pipeline parallelism, and their optimizer states would "
                "overwrite one another. Save with torch.distributed.checkpoint and its get_state_dict"
            )
        own = [name for name, value in fingerprints[self._rank].items() if value != fingerprints[0].get(name)]
        sharded_state = {name: tensor for name, tensor in self._others.items() if is_dtensor(tensor)}
        is_model_sharded = any(map(is_dtensor, self._weights.values()))
        tensors = self._weights | self._others
        files = {f"state/rank-{self._rank}.safetensors": {name: tensors[name] for name in own}}
        if self._rank == 0:
            files[WEIGHTS] = {} if is_model_sharded else self._weights
            files[SHARED] = {name: tensor for name, tensor in self._others.items() if name not in sharded_state}
        elif is_model_sharded:  # torch has any one rank write a plain tensor, and it must be rank 0's
            self._weights = {name: tensor for name, tensor in self._weights.items() if is_dtensor(tensor)}

        on_every_rank(lambda: self._write_skeleton(draft / f"state/rank-{self._rank}.pt"))
        if is_model_sharded:
            save_sharded(self._weights, draft)
        if sharded_state:
            save_sharded(sharded_state, draft / "state")

        def write_files() -> dict[str, int]:
            for name, content in files.items():
                if content:
                    write_synced(draft / name, as_safetensors(content))
            ours = [*filter(files.get, files), f"state/rank-{self._rank}.pt"]
            ours += [path.relative_to(draft).as_posix() for path in draft.rglob(f"__{self._rank}_*.distcp")]
            ours += [path.relative_to(draft).as_posix() for path in draft.rglob(".metadata") if self._rank == 0]
            return {name: (draft / name).stat().st_size for name in ours}

        return dict(sorted(item for sizes in on_every_rank(write_files) for item in sizes.items()))

    def _collect(self) -> dict[str, object]:
        """Take each state apart. Returns what the ranks have to compare."""
        modules = [name for name, value in self._objects.items() if is_module(value)]
        model = "model" if "model" in modules else next(iter(modules), None)
        self._skeleton = {"random": RandomState.of_the_process().state_dict(), "extra": self._extra, "model": model}
        self._skeleton["objects"], self._skeleton["parameter_shapes"] = {}, {}
        for name, value in self._objects.items():
            state = bare_state(value)
            skeleton, tensors = take_apart(state, str if name == model else f"{name}/".__add__)
            self._skeleton["objects"][name] = skeleton
            self._skeleton["parameter_shapes"][name] = parameter_shapes(value)
            (self._weights if name == model else self._others).update(tensors)
        tensors = self._weights | self._others if self._world_size > 1 else {}
        sharded = [(name, tensor.shape) for name, tensor in tensors.items() if is_dtensor(tensor)]
        return {
            _SHARDED: frozenset(sharded),
            **{name: fingerprint(tensor) for name, tensor in tensors.items() if not is_dtensor(tensor)},
        }

    def _write_skeleton(self, path: Path) -> None:
        """What could not be resumed should show now and not after the crash, so its unusual parts are read back."""
        if not _survives(self._skeleton, path):
            parts = leaves({**self._skeleton["objects"], "extra": self._extra})
            culprit = next((name for name in parts if not _survives(parts[name], path)), None)
            what = f"{culprit} is a {type(parts[culprit]).__name__}, which" if culprit else "a part of the state"
            raise TypeError(
                f"{what} could be loaded only by running code, so nothing was saved. Use tensors, arrays, numbers and "
                "strings, in plain dicts, lists and tuples"
            )
        write_synced(path, [_pickled(self._skeleton)])


def _pickled(value: object) -> bytes:
    import torch

    torch.save(value, pickled := io.BytesIO())
    return pickled.getvalue()


def _survives(value: object, scratch: Path) -> bool:
    try:
        pickled = _pickled({"parts": _unusual([value])})
    except Exception:  # pickling runs the object's own code
        return False
    scratch.write_bytes(pickled)
    try:
        hub.load_checkpoint(scratch)
    except CorruptFileError:
        return False
    return True


def _unusual(values: Iterable[Any]) -> list[object]:
    """All that is nested in `values` but text, small numbers and plain containers, which always load."""
    found = []
    for value in values:
        kind = type(value)
        if kind is dict or kind is OrderedDict:
            found += _unusual([*value, *value.values(), *getattr(value, "__dict__", {}).values()])
        elif kind is list or kind is tuple:
            found += _unusual(value)
        elif not (kind is str or kind is float or value is None or (kind is int and abs(value) < 2**64)):
            found.append(value)
    return found


def bare_state(value: Stateful) -> Any:
    """An object's state; a module's under the names that it has without DDP, compile and the like."""
    if not is_module(value):
        return value.state_dict()
    state = value.state_dict(keep_vars=True)
    return {bare: state[name] for name, bare in bare_keys(value, state).items()}


def parameters_of(value: Any) -> list[Tensor]:
    """An optimizer's parameters, in the order that numbers them in its state. Other objects have none."""
    is_optimizer = is_instance(value, "torch.optim", "Optimizer")
    return [parameter for group in value.param_groups for parameter in group["params"]] if is_optimizer else []


def parameter_shapes(value: object) -> str:
    return json.dumps([parameter.shape for parameter in parameters_of(value)])
