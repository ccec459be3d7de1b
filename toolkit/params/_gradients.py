"""Gradient health."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from toolkit._backends.deepspeed import loss_scale
from toolkit._backends.torch.amp import unscaled_parameters
from toolkit._backends.torch.dtensor import shards_of_gathered
from toolkit._base.imports import default_group, is_instance
from toolkit._base.results import Result, TabularResult
from toolkit._base.text import Table, abridge
from toolkit._inventory import Inventory, inventory
from toolkit._names.patterns import fold
from toolkit.errors import NonFiniteGradientError
from toolkit.params._plots import plot_gradients
from toolkit.params._sources import unknown_notice
from toolkit.params._statistics import ShardedTensors, measure_columns

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import Tensor
    from torch.amp import GradScaler
    from torch.distributed import ProcessGroup
    from torch.nn import Module

_MOST_ROWS = 12


@dataclass(frozen=True, init=False)
class GradientRow(Result):
    """One trainable parameter's gradient. The numbers are `None` where it is missing."""

    name: str
    norm: float | None
    min: float | None
    max: float | None

    def __init__(self, name: str, norm: float | None, min: float | None, max: float | None) -> None:
        fields = self.__dict__  # a frozen dataclass's own way takes twice as long, and there may be many thousands
        fields["name"], fields["norm"], fields["min"], fields["max"] = name, norm, min, max


@dataclass(frozen=True, repr=False)
class GradientReport(TabularResult):
    """Every trainable parameter's gradient, and the names of those that are NaN, infinite, missing or all zero."""

    total_norm: float
    rows: tuple[GradientRow, ...]
    nan: tuple[str, ...]
    inf: tuple[str, ...]
    missing: tuple[str, ...]
    zero: tuple[str, ...]
    unknown: tuple[str, ...]
    """As in `ParameterCount`."""
    frozen: tuple[str, ...] = ()
    """Frozen parameters that still hold a gradient, so that an optimizer goes on moving them. They have no rows."""

    def raise_if_nonfinite(self) -> None:
        """Raise `NonFiniteGradientError`, naming the parameters, if any gradient is NaN or infinite."""
        faults = {"NaN": self.nan, "infinity": self.inf}
        found = [f"{kind} in {abridge(names)}" for kind, names in faults.items() if names]
        if found:
            count = len(self.nan) + len(self.inf)
            raise NonFiniteGradientError(f"{count} of {len(self.rows)} gradients are not finite: {'; '.join(found)}")

    def plot(self) -> Figure:
        """Gradient norm by depth, with a line for each kind of parameter and faults marked on the edges."""
        norms = {row.name: row.norm for row in self.rows}
        return plot_gradients(norms, self._faults(), self.total_norm)

    def __repr__(self) -> str:
        counts = ", ".join(f"{len(names)} {kind}" for kind, names in self._faults().items())
        if self.frozen:
            counts += f", {len(self.frozen)} frozen with a gradient"
        return f"GradientReport(total_norm={self.total_norm:.4g}, {len(self.rows)} rows, {counts})"

    def _faults(self) -> dict[str, tuple[str, ...]]:
        return {"NaN": self.nan, "infinite": self.inf, "missing": self.missing, "all zero": self.zero}

    def _table(self) -> Table:
        above = []
        for kind, names in self._faults().items():
            if names:
                above.append(f"{kind} ({len(names)}): {abridge(fold(names), 4)}")
        if self.frozen:
            patterns = abridge(fold(self.frozen), 4)
            above.append(f"frozen, but with a gradient that an optimizer will apply ({len(self.frozen)}): {patterns}")
        above.append(f"total norm {self.total_norm:.4g} over {len(self.rows):,} trainable tensors")
        finite = [row for row in self.rows if row.norm is not None and math.isfinite(row.norm)]
        largest = sorted(finite, key=lambda row: -(row.norm or 0))[:_MOST_ROWS]
        cells = [[row.name, f"{row.norm:.4g}", f"{row.min:.4g}", f"{row.max:.4g}"] for row in largest]
        below = unknown_notice(self.unknown)
        if len(finite) > len(largest):
            below.insert(0, f"and {len(finite) - len(largest):,} smaller, in .rows")
        return Table(["largest finite", "norm", "min", "max"], cells, "<>>>", above, below)


def gradient_report(
    model: Module, *, group: ProcessGroup | None = None, scaler: GradScaler | None = None
) -> GradientReport:
    """Measure the gradients, between `backward()` and the optimizer's step. A collective among ranks.

    >>> import torch
    >>> model = torch.nn.Linear(2, 1)
    >>> (model.weight * torch.tensor([3.0, 4.0])).sum().backward()
    >>> report = gradient_report(model)
    >>> report.total_norm, report.missing
    (5.0, ('bias',))

    Args:
        model: The outermost module: under FSDP or DeepSpeed, the wrapper.
        group: The ranks that hold this model between them, which must all make the call. By default, all ranks.
        scaler: The run's `GradScaler`. Its scale is divided out of the figures, except where `unscale_` has done so.

    Returns:
        The report of the unsharded model, the same on every rank.

    Raises:
        TypeError: `model` is not a module, or `scaler` is not a `GradScaler`.
        UnsupportedModelError: The ranks hold different parameters, or FSDP has not reduced the gradients yet.
    """
    import numpy as np

    found = inventory(model)
    check_scaler(scaler)
    scale = _loss_scales(model, found, scaler)
    is_present, norms, lows, highs = measure_columns(_gradients_of(found), group or default_group())
    names = np.array(found.names, object)
    is_trainable = np.array([kind.trainable and kind.tied_to is None for kind in found.kinds], bool)
    is_measured = is_trainable & is_present
    is_missing = is_trainable & ~is_present
    # A parameter with no elements has no gradient to miss, and gets a row of zeros.
    is_missing[is_missing] = [kind.numel > 0 or kind.unknown for kind in itertools.compress(found.kinds, is_missing)]
    figures = np.where(is_measured, np.stack([norms, lows, highs]) / scale, 0.0)
    cells = figures.astype(object)
    cells[:, is_missing] = None
    is_nan = is_measured & np.isnan(norms)
    return GradientReport(
        total_norm=math.nan if is_nan.any() else math.hypot(*figures[0].tolist()),
        rows=tuple(map(GradientRow, names[is_trainable].tolist(), *cells[:, is_trainable].tolist())),
        nan=tuple(names[is_nan]),
        inf=tuple(names[is_measured & ((lows == -math.inf) | (highs == math.inf))]),
        missing=tuple(names[is_missing]),
        zero=tuple(names[is_measured & (lows == 0) & (highs == 0)]),
        unknown=found.unknown,
        frozen=tuple(names[is_present & ~is_trainable]),
    )


def _loss_scales(model: Module, found: Inventory, scaler: GradScaler | None) -> float | list[float]:
    """What the gradients are still multiplied by. `unscale_` reaches only the parameters of one optimizer."""
    scale = loss_scale(model)  # DeepSpeed unscales inside its step, so a user has no `unscale_` to call first
    unscaled = None if scaler is None else unscaled_parameters(scaler)
    if scaler is None or unscaled is None:
        return scale
    shards, scaled = shards_of_gathered(model), scale * scaler.get_scale()
    return [scale if id(shards.get(id(tensor), tensor)) in unscaled else scaled for tensor in found.tensors]


def _gradients_of(found: Inventory) -> ShardedTensors:
    """A tied parameter has its gradient under its first name. This avoids `found.entries`, which is slow to build."""
    kinds, tensors = found.kinds, found.tensors

    def local_part(index: int) -> Tensor | None:
        kind = kinds[index]
        if kind.tied_to is not None:
            return None
        return kind.shard.gradient() if kind.shard else getattr(tensors[index], "grad", None)

    return ShardedTensors(found.names, [kind.numel for kind in kinds], local_part)


def check_scaler(scaler: object) -> None:
    if scaler is not None and not is_instance(scaler, "torch.amp", "GradScaler"):
        raise TypeError(f"scaler is a {type(scaler).__name__}; expected a torch.amp.GradScaler or None")
