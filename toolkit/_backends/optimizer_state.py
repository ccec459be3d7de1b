"""Finding the state that optimizers keep for a parameter, given only the parameter.

Run on torch 2.6 and 2.14.
"""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Collection
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def states_holding(parameters: Collection[Tensor]) -> list[defaultdict[object, object]]:
    """The `state` of every optimizer that has stepped any of them, and perhaps other dicts that hold them."""
    from torch.optim import Optimizer

    if not _was_instantiated(Optimizer):  # which spares a search of the whole heap
        return []
    return [item for item in gc.get_referrers(*parameters) if type(item) is defaultdict]


def _was_instantiated(kind: type) -> bool:
    """torch wraps the `step` of an optimizer class when it makes the first instance."""
    return hasattr(getattr(kind, "step", None), "hooked") or any(map(_was_instantiated, kind.__subclasses__()))
