"""Decoding COCO's masks: run-length encodings (RLE) and polygons.

COCO numbers the pixels down each column in turn, and an RLE gives the lengths of the runs that are alternately outside
and inside the mask. A polygon is brought to the same form: a run starts or ends wherever one of its sides crosses the
middle of a column. (Pillow would also fill every pixel that a side touches, which makes small masks too large.)
"""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from toolkit._base.text import abridge
from toolkit.vision._inputs import PendingWarnings, as_array
from toolkit.vision._overlays.fit import has_aspect_of
from toolkit.vision._types import Array, Size


def decode_coco(masks: Any, size: Size, pending: PendingWarnings, *, in_records: bool) -> Array | None:
    """One segmentation or a list of them as (N, H, W) booleans, or None if `masks` is something else."""
    if isinstance(masks, Mapping) or _looks_like_polygons(masks, size):
        masks = [masks]
    if not isinstance(masks, list | tuple) or not masks:
        return None
    encodings = [mask for mask in masks if isinstance(mask, Mapping)]
    is_polygons = _is_polygons if in_records else _looks_like_polygons
    if not encodings and not all(is_polygons(mask, size) for mask in masks):
        return None
    shapes = {tuple(map(int, encoding.get("size", ()))) for encoding in encodings} or {size[::-1]}
    if len(shapes) > 1 or len(min(shapes)) != 2:
        raise ValueError(f"run-length masks need one size, as [height, width]; got {abridge(sorted(shapes))}")
    height, width = shapes.pop()
    stack = np.zeros((len(masks), width * height), bool)
    empty = []
    for index, mask in enumerate(masks):
        if isinstance(mask, Mapping):
            _fill_runs(stack[index], _run_borders(mask["counts"], height * width))
        elif not _is_polygons(mask, size):
            raise ValueError(f"mask {index} is neither run-length encoded nor a list of polygons, as the others are")
        elif not sum(_fill_runs(stack[index], _crossings(polygon, height, width)) for polygon in mask):
            empty.append(index)
    if empty:
        message = f"masks {abridge(empty)} (by index) have no polygon that covers a pixel of the {width}×{height} image"
        pending.add("polygons", f"{message}; their coordinates must be in its pixels")
    return stack.reshape(-1, width, height).swapaxes(1, 2)


def _is_polygons(value: Any, size: Size) -> bool:
    """Whether this is a list of flat lists of x and y, and not the rows of a mask of the image's size."""
    if not isinstance(value, list | tuple) or not all(map(_is_flat, value)):
        return False
    return len(value) != size.height or len(value[0]) != size.width


def _is_flat(row: Any) -> bool:
    return isinstance(row, list | tuple | np.ndarray) and len(row) > 0 and isinstance(row[0], numbers.Real)


def _looks_like_polygons(value: Any, size: Size) -> bool:
    """Outside a record, nested lists may also be a small mask. Polygons are ragged, or few and long."""
    if not (_is_polygons(value, size) and value and all(len(row) >= 6 and len(row) % 2 == 0 for row in value)):
        return False
    rows, columns = len(value), len(value[0])
    is_strip = columns >= 3 * rows and not has_aspect_of(rows, columns, size) and max(map(max, value)) > 1
    return is_strip or any(len(row) != columns for row in value)


def _fill_runs(pixels: Array, borders: Array) -> int:
    """Set the pixels from the first border to the second, from the third to the fourth, and so on. Returns how many."""
    lengths = np.diff(borders)
    if lengths.size:
        pixels[borders[0] : borders[-1]] |= (np.arange(lengths.size) % 2 == 0).repeat(lengths)
    return int(lengths[::2].sum())


def _run_borders(counts: str | bytes | Sequence[int], area: int) -> Array:
    counts = counts.encode() if isinstance(counts, str) else counts
    lengths = as_array(_decompress(counts) if isinstance(counts, bytes) else counts, "counts").astype(np.int64)
    if lengths.sum() != area or (lengths < 0).any():
        raise ValueError(f"a run-length mask is damaged: its counts do not add up to the {area:,} pixels of its size")
    return lengths.cumsum()[: lengths.size // 2 * 2]


def _decompress(text: bytes) -> list[int]:
    """The string format of cocoapi's `rleToString`.

    Each character is 48 plus six bits: five of a two's complement number, lowest first, and one that says that more
    follow. From the fourth on, a number is the difference from the last run of the same kind.
    """
    lengths: list[int] = []
    number = shift = 0
    for character in text:
        more, bits = divmod(character - 48, 32)
        number, shift = number | bits << shift, shift + 5
        if more not in (0, 1) or shift > 40:
            raise ValueError(f"a run-length mask is damaged: its counts, {text[:20]!r}…, are not in COCO's format")
        if not more:
            number -= 1 << shift if bits >= 16 else 0
            lengths.append(number + lengths[-2] if len(lengths) > 2 else number)
            number = shift = 0
    return lengths


def _crossings(polygon: Sequence[float], height: int, width: int) -> Array:
    """The borders of a polygon's runs. A pixel is inside if its centre is."""
    values = as_array(polygon, "a polygon").astype(np.float64)
    if values.size % 2 or not np.isfinite(values).all():
        raise ValueError(f"a polygon is a flat list of finite x and y; got {abridge(values.tolist())}")
    x, y = (values.reshape(-1, 2).clip(-1e12, 1e12) - 0.5).T  # so that the centres lie on whole numbers
    next_x, next_y = np.roll(x, -1), np.roll(y, -1)
    first, end = np.ceil(np.sort([x, next_x], axis=0)).clip(0, width).astype(int)
    side = np.arange(len(x)).repeat(end - first)
    columns = np.arange(len(side)) + (end - (end - first).cumsum())[side]
    rows = y[side] + (columns - x[side]) * (next_y - y)[side] / (next_x - x)[side]
    return np.sort(columns * height + np.ceil(rows).clip(0, height).astype(int))
