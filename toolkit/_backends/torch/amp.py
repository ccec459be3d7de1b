"""What a `GradScaler` has done to the gradients so far, which it offers no public way to ask.

Run on torch 2.6, 2.11, 2.13 and 2.14.
"""

from __future__ import annotations

import gc
import weakref
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.amp import GradScaler
    from torch.optim import Optimizer

_optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()  # by id


def has_unscaled(scaler: GradScaler) -> bool:
    """Whether `unscale_` or `step` has been called, for any optimizer, since the last `update`."""
    return not scaler.is_enabled() or bool(_unscaled_optimizers(scaler))


def unscaled_parameters(scaler: GradScaler) -> set[int] | None:
    """The ids of the parameters whose gradients have been unscaled, or None if their optimizer cannot be found.

    A scaler keeps only the id of each optimizer, so the garbage collector is asked for the object, once for each.
    """
    ids = _unscaled_optimizers(scaler) if scaler.is_enabled() else set()
    if not ids.issubset(_optimizers):
        _optimizers.update({id(item): item for item in gc.get_objects() if id(item) in ids and hasattr(item, "step")})
    if not ids.issubset(_optimizers):  # as after `gc.freeze()`
        return None
    return {id(tensor) for key in ids for group in _optimizers[key].param_groups for tensor in group["params"]}


def _unscaled_optimizers(scaler: GradScaler) -> set[int]:
    return {key for key, state in scaler._per_optimizer_states.items() if state["stage"].name != "READY"}
