"""When missing gradients or updates are a fault, and what to tell the user."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from toolkit._base.text import abridge, counted
from toolkit._names.patterns import fold

if TYPE_CHECKING:
    from torch import Tensor

LEAST_UNTRAINED = 0.1  # the share that a live run is warned of. Many healthy models have an unused pooler.
_EXPERTS = re.compile(r"(.*?experts?[._])\w*?\d+\.")


def no_gradient(
    sizes: Mapping[str, int], reached: Collection[str], routed: Collection[str] = ()
) -> tuple[float, str] | None:
    """The share of the trainable weights or tensors that get no gradient, and a message. `sizes` is by name.

    An expert may be idle while another beside it learns. `routed` names further parameters that may be idle.
    """
    busy = {match[1] for match in map(_EXPERTS.match, reached) if match}
    missing = [
        name
        for name in sizes
        if name not in reached and name not in routed and not ((match := _EXPERTS.match(name)) and match[1] in busy)
    ]
    if not missing:
        return None
    # A bias can cancel out of a healthy loss, as in `score(chosen) - score(rejected)`.
    cut_off = [name for name in missing if not (name.endswith("bias") and name.replace("bias", "weight") in reached)]
    return max(_share(cut_off, sizes), len(cut_off) / len(sizes)), (
        f"No gradient reaches {_described(missing, sizes)}. Unless later batches use them, they will keep their first "
        "values. Look for a detach(), a no_grad(), dead ReLUs or checkpointing with use_reentrant=True between them "
        "and the loss. If they are not needed, freeze them."
    )


def not_optimized(sizes: Mapping[str, int], missing: Collection[str], foreign: int) -> str | None:
    """`missing` get gradients and are in no optimizer. `foreign` counts the optimizer's tensors outside the model."""
    if not missing:
        return None
    instead = f" It holds {counted(foreign, 'tensor')} that the model does not." if foreign else ""
    return (
        f"The optimizer lacks {_described(missing, sizes)}.{instead} They get gradients, and will never move. Make the "
        "optimizer after the last change to the model, such as a new head or adapters; or freeze them."
    )


def peak_rate(group: Mapping[str, Any]) -> float | None:
    """A parameter group's learning rate after warm-up. torch's schedulers leave it in the group."""
    rates = [float(group[key]) for key in ("lr", "initial_lr", "max_lr") if group.get(key) is not None]
    return max(rates, default=None)


def zero_rate(sizes: Mapping[str, int], still: Collection[str]) -> str:
    """`still` are in parameter groups whose `peak_rate` is 0."""
    return (
        f"The learning rate is 0 for {_described(still, sizes)}. No scheduler has recorded a higher one, so they will "
        "never move. Check how the rate is computed and parsed; if your loop sets it at each step, make the optimizer "
        "with the peak rate. If they are not to learn, freeze them."
    )


def lost_share(steps: Iterable[tuple[Tensor, Tensor, Tensor]]) -> float:
    """Of the weights with a gradient, the share that stayed. Each item is (before, after, gradient)."""
    stayed = [(before == after)[gradient != 0] for before, after, gradient in steps]
    return sum(int(part.sum()) for part in stayed) / max(1, sum(map(len, stayed)))


def updates_lost(share: float, dtype: str, rate: float | None, names: Collection[str] = ()) -> str | None:
    """`share` is from `lost_share`, for all weights of this dtype or those named. Some updates are too small in any."""
    is_16_bit = dtype in ("bfloat16", "float16")
    if share <= (0.5 if is_16_bit else 0.95):
        return None
    at_rate = "" if rate is None else f" at a learning rate of {rate:g}"
    fix = "Keep the trained weights in float32, and compute in 16 bits under autocast (bf16=True)."
    which = f"in {abridge(fold(names), 2)}" if names else "that have a gradient"
    return (
        f"A step{at_rate} leaves {share:.0%} of the {dtype} weights {which} unchanged: their updates are rounded away, "
        f"and the model will learn far less than it should. {fix if is_16_bit else 'Raise the rate.'}"
    )


def _share(names: Iterable[str], sizes: Mapping[str, int]) -> float:
    return sum(sizes[name] for name in names) / max(1, sum(sizes.values()))


def _described(names: Collection[str], sizes: Mapping[str, int]) -> str:
    tensors = counted(len(sizes), "trainable tensor")
    return f"{len(names):,} of {tensors}, {_share(names, sizes):.1%} of the weights: {abridge(fold(names), 4)}"
