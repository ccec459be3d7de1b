"""The norms before clipping, of gradients that have been changed since the backward pass.

Clipping only shrinks, and may be applied to any part of a model, so a gradient that has shrunk keeps its earlier norm.
One that has grown or has been repaired counts as it is now, and one that has been removed does not count. Clipping of
the whole model may have followed the edit. The gradients that were written least often show its factor.
"""

from collections.abc import Sequence

import numpy as np
import torch

from toolkit.params._health.norms import Norms
from toolkit.params._health.reading import to_device


def with_edits(before: Norms, now: Norms, writes: Sequence[float]) -> Norms:
    """Both norms are without the loss scale. `writes` counts the changes to each parameter's gradient in between."""
    if not len(now.indices):  # nothing is left, which the monitor reports with the earlier norm
        return before
    device = now.values.device
    positions = np.full(len(writes), -1)
    positions[before.indices] = np.arange(len(before.indices))
    padded = torch.nn.functional.pad(before.values.to(device), (0, 1))  # a new gradient was zero
    old, new = padded[to_device(positions[now.indices], device)], now.values

    counts = np.array(writes)[now.indices]
    ratios = (new / old).nan_to_num(nan=0, posinf=0) * to_device(counts == counts.min(), device)
    factor = ratios.max().clamp(max=1)
    unclipped = new / factor.where(factor > 0, 1)

    # If all are zero now, an infinite norm had overflowed and was clipped. That is no repair.
    is_repaired = old.isnan() | (old.isinf() & new.any())
    # A gradient that is not finite now keeps its earlier norm, which tells whether it is the cause or a victim.
    return now._replace(values=unclipped.where(new.isfinite() & (is_repaired | (unclipped > old)), old))
