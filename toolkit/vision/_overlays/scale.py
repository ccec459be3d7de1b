"""Turning coordinates into pixels by the `scale=` of a call."""

import numpy as np

from toolkit._base.arguments import check_number
from toolkit.vision._inputs import PendingWarnings, to_builtin
from toolkit.vision._types import Array, ScaleLike, Size


def pixels_per_unit(
    coordinates: Array, scale: ScaleLike | None, size: Size, thing: str, pending: PendingWarnings
) -> Array:
    """What to multiply x and y by. The `coordinates`, all finite, are only checked for a forgotten scale."""
    far_edges = None if scale is None else _read_scale(scale)
    look_like_fractions = 0 < np.abs(coordinates).max(initial=0) <= 1.1  # detectors overshoot a little
    if look_like_fractions and (far_edges is None or min(far_edges) >= 100):
        unit = "pixels" if scale is None else f"of {scale}"
        message = f"every {thing} lies within 0-1 {unit}; if these are fractions of the image, pass scale=1"
        pending.add("fractions", message)
    return np.ones(2) if far_edges is None else np.divide(size, far_edges)


def _read_scale(scale: ScaleLike) -> tuple[float, float]:
    given = to_builtin(1 if scale is True else scale)
    try:
        width, height = given if isinstance(given, list | tuple) else (given, given)
        return check_number("scale", width), check_number("scale", height)
    except (TypeError, ValueError):
        raise ValueError(
            "scale is the coordinate of the image's far edge, such as 1 or 1000, "
            f"or the (width, height) of the frame that the coordinates refer to; got {scale!r}"
        ) from None
