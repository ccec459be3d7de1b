"""DistributedDataParallel, which fixes the parameters that it averages, and their shapes, when it wraps a model.

Run on torch 2.6 and 2.14.
"""

from __future__ import annotations

import gc
from collections.abc import Iterable
from typing import TYPE_CHECKING

from toolkit._base.imports import default_group

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn.parallel import DistributedDataParallel

    from toolkit._backends.torch.dispatch import Args, Function, Kwargs


def wrappers_of(tensors: Iterable[Tensor]) -> list[DistributedDataParallel]:
    """The live wrappers around any of these parameters.

    DDP leaves no mark on the model inside it, and users often pass that model, so the garbage collector is asked.
    """
    ids = set(map(id, tensors))
    if not ids or default_group() is None:
        return []
    from torch.nn.parallel import DistributedDataParallel

    def find() -> list[DistributedDataParallel]:
        found = [item for item in gc.get_objects() if issubclass(type(item), DistributedDataParallel)]
        return [ddp for ddp in found if "reducer" in vars(ddp) and not ids.isdisjoint(map(id, ddp.parameters()))]

    if not find():
        return []
    gc.collect()  # a wrapper that the user has dropped may linger in a reference cycle
    return find()


def averaged_parameters(ddp: DistributedDataParallel) -> list[Tensor]:
    """Those that were trainable when the model was wrapped."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class WithoutMemory(TorchDispatchMode):
        """The only way to list the buckets also makes a zeroed copy of each, which is as large as the gradients."""

        def __torch_dispatch__(
            self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
        ) -> object:
            if func is torch.ops.aten.zeros_like.default:
                return args[0].new_zeros(()).expand(args[0].shape)
            return func(*args, **(kwargs or {}))

    with WithoutMemory():  # type: ignore[no-untyped-call]
        buckets = ddp.reducer._get_zeros_like_grad_buckets()
    return [parameter for bucket in buckets for parameter in bucket.parameters()]
