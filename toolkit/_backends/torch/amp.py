"""What a `GradScaler` has done to the gradients so far, which it offers no public way to ask.

Run on torch 2.6, 2.11, 2.13 and 2.14.
"""

from __future__ import annotations

from typing import Any


def has_unscaled(scaler: Any) -> bool:
    """Whether `unscale_` or `step` has been called, for any optimizer, since the last `update`."""
    if not scaler.is_enabled():
        return True
    return any(state["stage"].name != "READY" for state in scaler._per_optimizer_states.values())
