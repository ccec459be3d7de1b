"""Deciding what the numbers in `masks` mean: class ids, a 0/255 mask, probabilities or logits.

The hard case is one plane of integers within 0-255. It may be a label map, or a 0/255 mask to which JPEG or a smooth
resize has added grey levels. The values alone cannot tell, since label maps use 255 too, but their layout can: a class
fills an area, whereas a grey level occurs only along edges. So we count the levels with few interior pixels, which are
those that equal their neighbours. A coarse label map has few of those either, so we also ask for a trace of the cause:
JPEG's ringing just below 255, or mid-tones that lie between a darker and a brighter neighbour. At a few pixels across
the two can look the same; `threshold=` or `ignore=` then says which it is.
"""

import os

import numpy as np
from PIL import Image

from toolkit.vision._inputs import PendingWarnings, as_array
from toolkit.vision._overlays.fit import has_aspect_of
from toolkit.vision._types import Array, Size

_OVERSHOOT = 0.4  # of the range; bicubic and Lanczos resizing overshoot most at a mask's corners


def read_masks(masks: object, size: Size, *, has_classes: bool) -> Array:
    """The values as (H, W) or (N, H, W). `has_classes` says that a palette's indices are meant, whatever it shows."""
    if isinstance(masks, str | os.PathLike):
        with Image.open(masks) as opened:
            return read_masks(opened, size, has_classes=has_classes)
    if isinstance(masks, Image.Image) and len(masks.getbands()) > 1:
        raise ValueError(f"masks is a picture in mode {masks.mode}; expected one channel of class ids, as in L or P")
    if not has_classes:
        masks = list(map(_as_it_looks, masks)) if isinstance(masks, list | tuple) else _as_it_looks(masks)
    values = as_array(masks, "masks")  # of a palette image, these are the indices
    shape = values.shape
    if shape == (0,):
        return np.zeros((0, 1, 1), bool)
    if values.ndim > 2 and shape[-1] == 1 and shape[-2:] != size[::-1]:  # one channel, last
        values = values[..., 0]
    if values.ndim == 4 and 1 in shape[:2]:  # a batch of one, or Mask R-CNN's channel axis
        values = values[:, 0] if shape[1] == 1 else values[0]
    is_channels_last = values.ndim == 3 and _is_channels_last(values, size)
    if values.ndim not in (2, 3) or 0 in values.shape[-2:] or is_channels_last:
        raise ValueError(
            f"masks has shape {shape}; expected those of one image, as (N, H, W), (N, 1, H, W) or (H, W)"
            + (", so move the last axis to the front" if is_channels_last else "")
        )
    return values


def undo_to_tensor(values: Array) -> Array:
    """torchvision's `to_tensor` divides class ids by 255, which as probabilities would all be cut off."""
    if values.dtype.kind != "f" or not values.size or not 0 <= values.min() <= values.max() <= 1:
        return values
    highest = 255 * float(values.max(where=values < 1, initial=0))  # 1 is the id 255, of pixels to ignore
    # 0.2 and 0.4 are whole numbers of 255ths too.
    if not 0.5 < highest < 127.5 or abs(highest - round(highest)) > 0.001 or round(highest) % 51 == 0:
        return values
    scaled = values.astype(np.float32) * 255
    if np.allclose(scaled, np.rint(scaled), atol=0.001):
        return np.rint(scaled).astype(np.uint8)
    return scaled if scaled.max() < 1.001 else values  # a 0/1 mask that was then resized


def as_label_map(values: Array, pending: PendingWarnings, *, expected: bool) -> Array | None:
    """`values` as a map of class ids, or None if they are masks. Unless a map is `expected`, 0/255 is a mask."""
    if values.dtype.kind == "b" or (values.ndim == 3 and len(values) != 1):
        return None
    plane = values.reshape(values.shape[-2:])
    if plane.dtype.kind == "f":  # resizing in torch leaves class ids as floats
        is_whole = np.isfinite(plane).all() and (plane == np.rint(plane)).all()
        if not is_whole or plane.min() < -1:
            return None
        plane = plane.astype(np.int64)
        expected = expected and values.ndim == 2  # a stack of probabilities may happen to hold one mask
    if expected:
        return plane
    return None if is_binary(plane) or _is_softened(plane, pending) else plane


def default_threshold(stack: Array, pending: PendingWarnings) -> float | None:
    """The value above which a pixel is in its mask, or None if the masks are binary."""
    if stack.dtype.kind == "f":
        low, high = np.fmin.reduce(stack, axis=None, initial=0), np.fmax.reduce(stack, axis=None, initial=0)
        white = 255 if high > 127.5 else 1
        are_logits = low < -_OVERSHOOT * white or high > (1 + _OVERSHOOT) * white
        return 0 if are_logits else white / 2
    graded = [] if stack.dtype.kind == "b" else [mask for mask in stack if not is_binary(mask)]
    if graded and not any(_is_softened(mask, pending) for mask in graded):
        raise ValueError(
            f"a stack of integer masks holds 0 and 1, or 0 and 255, but one runs from {graded[0].min()} to "
            f"{graded[0].max()}; pass one label map of shape (H, W), or give threshold="
        )
    return 127.5 if graded else None


def is_binary(values: Array) -> bool:
    highest = values.max(initial=0)
    return bool(highest in (0, 1, 255) and np.count_nonzero(values) == np.count_nonzero(values == (highest or 1)))


def _as_it_looks(mask: object) -> object:
    """A palette image that shows a mask on black, as its levels: `quantize` and GIF number colours in any order."""
    if not (isinstance(mask, Image.Image) and mask.mode == "P"):
        return mask
    used = np.flatnonzero(mask.histogram())
    palette = np.reshape(mask.getpalette() or [], (-1, 3))
    if not used.size or used[-1] >= len(palette):
        return mask
    levels = palette.max(axis=1).astype(np.uint8)
    if (palette[used] == used[:, None]).all():  # it came from mode L
        return mask
    is_black = levels[used] < 32
    is_black_and_white = not np.ptp(palette[used], axis=1).any() and levels[used].max() >= 200
    if len(used) == 2 and is_black.sum() == 1 and (is_black_and_white or np.count_nonzero(levels >= 32) == 1):
        return np.asarray(mask) == used[~is_black][0]
    return levels[np.asarray(mask)] if is_black_and_white and (is_black.any() or len(palette) == 1) else mask


def _is_channels_last(values: Array, size: Size) -> bool:
    first, second, last = values.shape
    if (second, last) == size[::-1]:
        return False
    is_likelier = 4 * last <= min(first, second) and not has_aspect_of(second, last, size)
    return (first, second) == size[::-1] or (is_likelier and (first == second or has_aspect_of(first, second, size)))


def _is_softened(plane: Array, pending: PendingWarnings) -> bool:
    """Whether this is a 0/255 mask with added grey levels. Warns of a plane that has them and is not clearly one."""
    if min(plane.shape) < 3 or plane.min() < 0 or plane.max() > 255:
        return False
    grey = plane.astype(np.uint8, copy=False)
    inner = grey[1:-1, 1:-1]
    is_interior = np.logical_and.reduce([inner == neighbour for neighbour in _neighbours(grey)])
    picture = Image.fromarray(inner)
    areas, interiors = np.array(picture.histogram()), np.array(picture.histogram(Image.fromarray(is_interior)))
    levels = np.count_nonzero(areas[1:255])
    edge_levels = np.count_nonzero((interiors < 0.25 * areas)[1:255])
    if edge_levels <= 2 * levels / 3:
        return False
    has_grey_area = (interiors[5:251] > np.maximum(0.5 * areas[5:251], 0.01 * inner.size)).any()
    if areas[200:].any() and not has_grey_area and _has_soft_edges(grey, areas, interiors):
        return True
    has_flat_areas = min(plane.shape) >= 64 and interiors.sum() > inner.size / 4
    may_be_thin_mask = min(plane.shape) >= 16 and edge_levels >= 24 and areas[:8].sum() > inner.size / 4
    if may_be_thin_mask or (has_flat_areas and edge_levels >= 12):
        pending.add(
            "blended",
            f"masks was drawn as a label map, but {edge_levels} of its ids occur only along edges, as after JPEG or a "
            "smooth resize; if it is one mask, pass threshold=, and if it is a label map, pass names= or ignore=[]",
        )
    return False


def _has_soft_edges(grey: Array, areas: Array, interiors: Array) -> bool:
    """`areas` and `interiors` count the pixels of each level."""
    mid_tones = areas[32:224].sum()
    if np.count_nonzero(areas[224:255]) >= 6 and mid_tones < areas.sum() / 2:  # ringing
        return True
    if min(grey.shape) < 16:
        return False
    if not mid_tones:  # JPEG of a high quality moves a few pixels by a few levels
        return bool(areas[224:255].any() or not interiors[1:255].any())
    inner, (above, below, left, right) = grey[1:-1, 1:-1], _neighbours(grey)
    is_on_slope = (np.minimum(above, below) < inner) & (inner < np.maximum(above, below))
    is_on_slope |= (np.minimum(left, right) < inner) & (inner < np.maximum(left, right))
    return bool(is_on_slope[(inner >= 32) & (inner < 224)].mean() > 0.65)


def _neighbours(plane: Array) -> list[Array]:
    """The pixels above, below, left and right of each one that is not on the border."""
    return [plane[:-2, 1:-1], plane[2:, 1:-1], plane[1:-1, :-2], plane[1:-1, 2:]]
