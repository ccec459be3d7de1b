"""Drawing attention or saliency over an image."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from PIL import Image

from toolkit.vision._inputs import PendingWarnings, as_array
from toolkit.vision._overlays.fit import Frame, read_fit
from toolkit.vision._overlays.patch_grids import patch_grid
from toolkit.vision._pictures.canvas import as_kind_of, composite, from_palette, new_canvas, read_opacity
from toolkit.vision._pictures.levels import Normalisation
from toolkit.vision._types import Array, FilePath, NumbersLike, Pixels, Size, size_of

if TYPE_CHECKING:
    from matplotlib.colors import Colormap

    from toolkit.vision._types import ImageT

_CLEAR = 256  # the row of the palette for NaN
_MATRIX_SIDE = 512  # pixels; the least that the longer side of a matrix is drawn at
_MOST_STRETCH = 4  # beyond this factor from the image's aspect ratio and from 1, the rows may be attention heads


def draw_heatmap(
    image: ImageT | FilePath | None,
    values: NumbersLike | None = None,
    *,
    colormap: str | Colormap = "viridis",
    opacity: float | None = None,
    limits: NumbersLike | None = None,
    mean: NumbersLike | None = None,
    std: NumbersLike | None = None,
    fit: str | None = None,
) -> ImageT:
    """Lay a map of values, in colour, over a copy of an image, or draw a matrix by itself.

    >>> import numpy as np
    >>> attention = np.linspace(0, 0.01, 197)  # from the class token of a ViT, to itself and to 14×14 patches
    >>> draw_heatmap(np.zeros((224, 224, 3)), attention[1:], opacity=1)[-1, -1].tolist()
    [253, 231, 36]
    >>> draw_heatmap(None, np.tri(16)).size
    (512, 512)

    Args:
        image: Whatever `to_pil` takes, with its `mean` and `std`. With None, each value is drawn as a square of one
            colour. `draw_heatmap(matrix)` does the same.
        values: A map of any resolution, which is resized to the image's, or a flat vector of patches in rows
            from the top left. Where it is NaN, the image is left clear.
        colormap: One of matplotlib's, or its name.
        opacity: From 0 to 1. By default 0.5 over an image, and 1 without one.
        limits: The values at the two ends of the colormap, to make pictures comparable. By default, the least and the
            greatest finite value.
        fit: As in `draw_masks`, for a map whose aspect ratio is not the image's.

    Returns:
        The kind of image that `draw_boxes` returns, or a PIL image if there is no image.

    Raises:
        ValueError: `values` is not one map, the grid of its patches is in doubt, or it seems to hold a class token;
            or the colormap, opacity or limits are invalid.
        TypeError, OSError: As in `to_pil`.
    """
    with PendingWarnings() as pending:
        if image is None or values is None:
            plane = np.atleast_2d(_read_values(image if values is None else values))
            palette = _read_palette(colormap, read_opacity(1 if opacity is None else opacity))
            keys = _palette_keys(_normalised(plane, limits, pending))
            keys[np.isnan(plane)] = _CLEAR
            picture: Any = _as_squares(from_palette(keys, palette))  # `ImageT` is a PIL image by default
            return cast("ImageT", picture)
        canvas = new_canvas(image, Normalisation.read(mean, std), pending)
        size = size_of(canvas)
        palette = _read_palette(colormap, read_opacity(0.5 if opacity is None else opacity))
        plane = _as_plane(_read_values(values), size, pending)
        frame = read_fit(fit, plane, size, pending)
        known = ~np.isnan(plane)
        keys = _palette_keys(_resize(_normalised(plane, limits, pending), known, frame))
        if not known.all():
            keys[frame.resize(~known, smooth=False)] = _CLEAR
        composite(canvas, from_palette(keys, palette))
    return as_kind_of(image, canvas)


def _as_squares(cells: Image.Image) -> Image.Image:
    """An RGBA picture over white, enlarged by a whole factor."""
    picture = Image.new("RGB", cells.size, "white")
    picture.paste(cells, mask=cells)
    zoom = math.ceil(_MATRIX_SIDE / max(cells.size))
    return picture.resize((zoom * cells.width, zoom * cells.height), Image.Resampling.NEAREST)


def _palette_keys(fractions: Array) -> Array:
    return np.asarray((fractions * 256).clip(0, 255), np.uint16)


def _read_palette(colormap: str | Colormap, alpha: int) -> Pixels:
    """256 RGBA colours, and then a clear one."""
    from matplotlib import colormaps

    if isinstance(colormap, str) and colormap not in colormaps:
        raise ValueError(f"unknown colormap {colormap!r}; expected one of matplotlib's, such as 'viridis' or 'magma'")
    palette = np.array(colormaps.get_cmap(colormap)((np.arange(256) + 0.5) / 256, bytes=True), np.uint8)
    palette[:, 3] = palette[:, 3].astype(int) * alpha // 255
    return np.vstack([palette, np.zeros(4, np.uint8)])


def _read_values(values: object) -> Array:
    array = as_array(values, "values").astype(np.float64)
    if isinstance(values, np.ma.MaskedArray):
        array[np.ma.getmaskarray(values)] = np.nan
    shape = array.shape
    while array.ndim > 2 and 1 in (array.shape[0], array.shape[-1]):  # a batch of one, or one channel
        array = array[0] if len(array) == 1 else array[..., 0]
    if array.ndim not in (1, 2) or not array.size:
        raise ValueError(
            f"values has shape {shape}; expected one map as (H, W), or a flat vector of patches. "
            "Pick one head or channel, or take their mean"
        )
    return array


def _as_plane(array: Array, size: Size, pending: PendingWarnings) -> Array:
    if array.shape == size[::-1]:
        return array
    is_vector = array.ndim == 1 or (1 in array.shape and array.size >= 16)  # a shorter row or column is a small map
    if is_vector:
        return array.reshape(patch_grid(array.size, size))
    aspect = array.shape[1] / array.shape[0]
    if all(max(aspect / usual, usual / aspect) > _MOST_STRETCH for usual in (1, size.width / size.height)):
        pending.add(
            "shape",
            f"values of shape {array.shape} were stretched over a {size.width}×{size.height} image; "
            "if the rows are attention heads, pick one or pass values.mean(0)",
        )
    return array


def _without_mask(values: Array) -> Array:
    """Attention's mask adds -1e9, or a dtype's lowest number, which would leave one colour for all other logits."""
    if not values.size or (lowest := values.min()) > -6e4:
        return values
    rest = values[values > lowest / 2]
    return rest if rest.size and np.ptp(rest) and np.abs(rest).max() < -lowest / 1000 else values


def _normalised(plane: Array, limits: NumbersLike | None, pending: PendingWarnings) -> Array:
    """How far along the colormap each value is. NaN becomes 0, and the infinities the two ends."""
    if np.isnan(plane).all():
        pending.add("nan", "every value is NaN, so no heat map was drawn")
    if limits is None:
        finite = _without_mask(plane[np.isfinite(plane)])
        low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    else:
        ends = as_array(limits, "limits").astype(np.float64)
        if ends.shape != (2,) or not np.isfinite(ends).all() or ends[0] >= ends[1]:
            raise ValueError(f"limits is {limits!r}; expected two finite numbers, the lower first")
        low, high = ends
    with np.errstate(over="ignore"):
        fractions = (plane - low) / (high - low or 1)
    return np.asarray(np.nan_to_num(fractions.clip(0, 1)), np.float32)


def _resize(fractions: Array, known: Array, frame: Frame) -> Array:
    """Resize bilinearly, using only the known values, so that a NaN does not darken its neighbours."""
    resized = frame.resize(fractions)
    if known.all():
        return resized
    weights = frame.resize(known.astype(np.float32))
    return np.asarray(resized / weights.clip(min=1e-6))
