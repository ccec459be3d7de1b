"""What every drawing function starts and ends with: a copy of the image to paint on, and the result."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, cast

import numpy as np
from PIL import Image

from toolkit._base.arguments import check_integer, check_number
from toolkit._base.imports import is_tensor
from toolkit.vision._inputs import PendingWarnings
from toolkit.vision._pictures.images import is_pil_or_path, pixels_to_pil, read_image
from toolkit.vision._pictures.levels import Normalisation
from toolkit.vision._types import Array, FilePath, ImageLike, Pixels

if TYPE_CHECKING:
    import torch

    from toolkit.vision._types import ImageT


def new_canvas(image: ImageLike, normalisation: Normalisation | None, pending: PendingWarnings) -> Pixels:
    pixels = read_image(image, normalisation, pending, is_background=True)
    if pixels.flags.c_contiguous:
        return pixels.copy()
    planes = [pixels[..., channel] for channel in range(3)]  # stacking them is faster than a strided copy
    return np.stack(planes, axis=-1, out=np.empty(pixels.shape, np.uint8))


def as_kind_of(image: ImageT | FilePath, canvas: Pixels) -> ImageT:
    convert = pixels_to_pil if is_pil_or_path(image) else as_tensor if is_tensor(image) else np.asarray
    return cast("ImageT", convert(canvas))


def as_tensor(canvas: Pixels) -> torch.Tensor:
    import torch

    return torch.from_numpy(np.ascontiguousarray(canvas.transpose(2, 0, 1)))


def line_width(canvas: Pixels, given: int | None, least: int = 1) -> int:
    """Unless it is given, 2 pixels from 224×224 to 640×480, 4 at 1080p and 7 at 4K."""
    return round(1.2 + _mean_side(canvas) / 500) if given is None else check_integer("width", given, least=least)


def text_size(canvas: Pixels, given: int | None) -> int:
    """Unless it is given, 11 pixels at 224×224, 16 at 640×480, 29 at 1080p and 49 at 4K."""
    return round(8 + _mean_side(canvas) / 70) if given is None else given


def read_opacity(opacity: float) -> int:
    """Convert an opacity in 0-1 to an alpha in 0-255."""
    fraction = check_number("opacity", opacity, allow_zero=True)
    if fraction > 1:
        raise ValueError(f"opacity is {opacity!r}; expected a number from 0 to 1")
    return round(255 * fraction)


def from_palette(keys: Array, palette: Pixels) -> Image.Image:
    """The RGBA picture in which each key has the colour of that row of the palette."""
    words = palette.view(np.uint32).ravel()  # numpy looks up one word much faster than four bytes
    return Image.fromarray(words.take(keys).view(np.uint8).reshape(*keys.shape, 4))


def composite(canvas: Pixels, overlay: Image.Image) -> None:
    """Blend an RGBA picture of the same size into the canvas. Pillow blends several times as fast as numpy."""
    picture = Image.fromarray(canvas)
    picture.paste(overlay, mask=overlay)
    canvas[...] = np.asarray(picture)


def _mean_side(canvas: Pixels) -> float:
    return math.sqrt(canvas.size / 3)
