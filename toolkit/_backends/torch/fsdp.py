"""FSDP1, the `FullyShardedDataParallel` wrapper. FSDP2 keeps its parameters in DTensors instead.

Each wrapper joins the parameters under it into one flat parameter, and cuts that across the ranks without regard to
its members. Only the flat parameter knows their shapes, and the public ways to ask are collectives.

Run on torch 2.13 and 2.14; FSDP1 on 2.6 too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from toolkit.errors import UnsupportedModelError

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

PARAMETER_MARKS = frozenset({"_fsdp_flattened", "_is_flat_param"})
MODULE_MARKS = frozenset({"_handle"})


class FlatShard:
    """This rank's part of one member of a flat parameter."""

    def __init__(self, flat: Any, index: int) -> None:
        self.flat = flat
        self.index = index
        # Under tensor parallelism the flat parameter holds one slice, and the extension knows the whole shape.
        self.shape = tuple(getattr(flat._param_extensions[index], "shape", flat._shapes[index]))
        # What the optimizer is given: the member itself only with `use_orig_params=True`.
        self.parameter: Tensor = flat if flat._params is None else flat._params[index]

    def weight(self) -> Tensor:
        return self._slice(getattr(self.flat, "_local_shard", self.flat).detach())

    def gradient(self) -> Tensor | None:
        if self.flat.grad is not None and self.flat.grad.shape != self.flat._sharded_size:
            raise UnsupportedModelError("FSDP has not reduced these gradients; call after a backward outside no_sync()")
        if self.parameter is not self.flat:
            return self.parameter.grad
        return None if self.flat.grad is None else self._slice(self.flat.grad)

    def _slice(self, local: Tensor) -> Tensor:
        place = self.flat._shard_param_infos[self.index]
        if not place.in_shard:
            return local[:0]
        return local[place.offset_in_shard : place.offset_in_shard + place.numel_in_shard]


def is_flattened(parameter: Tensor) -> bool:
    """Whether this parameter shows only a rank's slice of itself, its shape being known to a flat parameter."""
    return hasattr(parameter, "_fsdp_flattened")


def flat_parameter(module: Module) -> Any:
    """The flat parameter that a wrapper owns, or that it registered on the module inside it; else None."""
    flat = getattr(vars(module).get("_handle"), "flat_param", None)
    if flat is None and "_flat_param" in module._parameters:
        return module._parameters["_flat_param"]
    return flat


def flat_members(flat: Any) -> Iterator[tuple[Module, str, FlatShard]]:
    """The module, attribute and shard of every name that was folded into `flat`. Tied names yield the same shard."""
    shards = {}
    for index, member in enumerate(flat._param_infos):
        shard = FlatShard(flat, index)
        shards[member.module, member.param_name] = shard
        yield member.module, member.param_name, shard
    for tied in flat._shared_param_infos:
        yield tied.module, tied.param_name, shards[tied.prim_module, tied.prim_param_name]


@contextlib.contextmanager
def summoned(model: Module, shards: Sequence[object]) -> Iterator[None]:
    """A collective block in which the wrappers that own any of `shards` are whole, and keep what is written."""
    flats = {id(shard.flat) for shard in shards if isinstance(shard, FlatShard)}
    with contextlib.ExitStack() as stack:
        if flats:
            from torch.distributed.fsdp import FullyShardedDataParallel

            root, *inner = FullyShardedDataParallel.fsdp_modules(model)
            owners = [wrapper for wrapper in inner if id(wrapper._flat_param) in flats]
            # The root goes first in any case, or an inner wrapper would take itself for the root.
            for wrapper in (root, *owners):
                stack.enter_context(FullyShardedDataParallel.summon_full_params(wrapper, recurse=False))
        yield
