"""Lining up a mask or a heat map with an image whose aspect ratio it may not share."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from toolkit.vision._inputs import PendingWarnings
from toolkit.vision._types import Array, Size

_FITS = ("stretch", "letterbox", "pad")


class Frame(NamedTuple):
    """The map covers a `padded` area, in which the image starts at `left` and `top`. All are in the image's pixels."""

    image: Size
    padded: Size
    left: int = 0
    top: int = 0

    def resize(self, plane: Array, box: tuple[int, int, int, int] | None = None, *, smooth: bool = True) -> Array:
        """A map at the image's resolution: over the whole image, or a `box` of left, top, right and bottom in it."""
        left, top, right, bottom = box or (0, 0, *self.image)
        corners = np.array([[left, top], [right, bottom]]) + np.array([self.left, self.top])
        source = (corners * plane.shape[::-1] / self.padded).ravel().tolist()
        resampling = Image.Resampling.BILINEAR if smooth else Image.Resampling.NEAREST
        return np.asarray(Image.fromarray(plane).resize((right - left, bottom - top), resampling, tuple(source)))


def has_aspect_of(rows: int, columns: int, size: Size) -> bool:
    """Whether a map has the image's aspect ratio, to within one cell or 2%."""
    aspect = size.width / size.height
    return abs(columns - rows * aspect) < max(aspect, 1, 0.02 * columns)


def read_fit(fit: str | None, values: Array, size: Size, pending: PendingWarnings) -> Frame:
    """Where the image lies in a map, or a stack of maps, by the `fit=` of a call."""
    rows, columns = values.shape[-2:]
    if fit is not None and fit not in _FITS:
        raise ValueError(f"fit is {fit!r}; expected one of {', '.join(_FITS)}")
    if fit is None and not has_aspect_of(rows, columns, size) and values.any():
        pending.add(
            "shape",
            f"a {columns}×{rows} map was stretched over a {size.width}×{size.height} image, whose aspect ratio "
            "differs. Say how the model's input was made: fit='stretch', fit='letterbox' (padded on both sides, as by "
            "YOLO) or fit='pad' (at the right and bottom, as by SAM and DETR). If it was cropped, draw on the crop",
        )
    if fit in (None, "stretch"):
        return Frame(size, size)
    cell = max(size.width / columns, size.height / rows)
    padded = Size(round(cell * columns), round(cell * rows))
    if fit == "pad":
        return Frame(size, padded)
    return Frame(size, padded, (padded.width - size.width) // 2, (padded.height - size.height) // 2)
