"""DTensors, in which FSDP2 and tensor parallelism keep their parameters.

Run on torch 2.6, 2.13 and 2.14.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from toolkit._base.imports import default_group, is_instance

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed.tensor import DTensor
    from torch.nn import Module


class DTensorShard:
    """This rank's part of a DTensor. It is read directly, as `to_local()` would add a step to the autograd graph."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = cast("DTensor", parameter)
        self.shape = tuple(parameter.shape)

    def weight(self) -> Tensor:
        return self.parameter._local_tensor

    def gradient(self) -> Tensor | None:
        """The local gradient; or the DTensor itself if it is a partial sum, which the caller must reduce first."""
        gradient = cast("DTensor | None", self.parameter.grad)
        if gradient is None or any(placement.is_partial() for placement in gradient.placements):
            return gradient
        return gradient._local_tensor


def shards_of_gathered(model: Module) -> dict[int, Tensor]:
    """FSDP2's sharded parameters, which are what optimizers hold, by the id of their gathered copies.

    From a forward pass until the next backward pass, a module may show the copy in the parameter's place.
    """
    shards = {}
    for module in model.modules() if default_group() is not None else ():
        if not is_instance(module, "torch.distributed.fsdp", "FSDPModule"):
            continue
        state = cast("Any", module)._get_fsdp_state()
        # Older releases of torch have at most one group to a module.
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        for group in filter(None, groups):
            for member in group.fsdp_params:
                if hasattr(member, "_unsharded_param"):
                    shards[id(member._unsharded_param)] = member.sharded_param
    return shards
