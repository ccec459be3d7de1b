"""Resizing a stack of masks, or a label map, to regions in the image's own pixels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from toolkit.vision._overlays.fit import Frame
from toolkit.vision._types import Array


class Region(NamedTuple):
    """A boolean mask, cut down to the rows and columns that it reaches."""

    window: tuple[slice, slice]
    pixels: Array


_STRIP = 32  # rows
_NOWHERE = Region((slice(0, 0), slice(0, 0)), np.zeros((0, 0), bool))


@dataclass(frozen=True)
class Layers:
    """Masks laid over one another.

    `depths` holds 0 where there is no mask, and elsewhere n for the mask whose index is `order[n - 1]`. Painting from
    this one map costs the same however many masks there are.
    """

    depths: Array
    order: list[int]  # from the largest mask to the smallest, without the empty ones
    region: Callable[[int], Region]  # the whole of a mask, by its index


def stack_layers(stack: Array, shown: Sequence[int], threshold: float | None, frame: Frame) -> Layers:
    """The layers of the masks that are `shown`. Without a `threshold`, the masks are binary."""
    if threshold is None:
        regions = {index: _crop(_nearest(stack[index], frame).astype(bool, copy=False)) for index in shown}
    else:
        regions = {index: _soft_region(stack[index], threshold, frame) for index in shown}
    order = _largest_first({index: int(np.count_nonzero(region.pixels)) for index, region in regions.items()})
    depths = np.zeros(frame.image[::-1], np.min_scalar_type(len(order)))
    for depth, index in enumerate(order, 1):
        window, pixels = regions[index]
        np.maximum(depths[window], pixels * depths.dtype.type(depth), out=depths[window])
    return Layers(depths, order, regions.__getitem__)


class LabelMap:
    """A map of class ids, run-length encoded along its rows, since there are far fewer runs than pixels."""

    def __init__(self, plane: Array, frame: Frame) -> None:
        self._plane = _nearest(plane, frame)
        is_start = np.ones(self._plane.shape, bool)
        is_start[:, 1:] = self._plane[:, 1:] != self._plane[:, :-1]
        starts = np.flatnonzero(is_start)
        self._rows, self._columns = np.divmod(starts, frame.image.width)
        self._lengths = np.diff(starts, append=self._plane.size)
        ids, self._run_classes = np.unique(self._plane[self._rows, self._columns], return_inverse=True)
        self.ids: list[int] = ids.tolist()

    def layers(self, ids: Sequence[int], shown: Sequence[int]) -> Layers:
        """The layers of `ids[index]` for each index that is shown."""
        place_of = {class_id: place for place, class_id in enumerate(self.ids)}
        places = {index: place_of[ids[index]] for index in shown if ids[index] in place_of}
        areas = np.bincount(self._run_classes, self._lengths)
        order = _largest_first({index: int(areas[place]) for index, place in places.items()})
        class_depths = np.zeros(len(self.ids), np.min_scalar_type(len(order)))
        class_depths[[places[index] for index in order]] = range(1, len(order) + 1)
        depths = class_depths[self._run_classes].repeat(self._lengths).reshape(self._plane.shape)

        firsts = np.full((len(self.ids), 2), self._plane.size)
        ends = np.zeros((len(self.ids), 2), int)
        np.minimum.at(firsts, self._run_classes, np.stack([self._rows, self._columns], axis=1))
        np.maximum.at(ends, self._run_classes, np.stack([self._rows + 1, self._columns + self._lengths], axis=1))

        def region(index: int) -> Region:
            (top, left), (bottom, right) = firsts[places[index]].tolist(), ends[places[index]].tolist()
            window = slice(top, bottom), slice(left, right)
            return Region(window, self._plane[window] == ids[index])

        return Layers(depths, order, region)


def _largest_first(areas: dict[int, int]) -> list[int]:
    return sorted((index for index, area in areas.items() if area), key=lambda index: -areas[index])


def _crop(mask: Array) -> Region:
    if mask.flags.f_contiguous and not mask.flags.c_contiguous:  # as COCO's masks are
        (columns, rows), pixels = _crop(mask.T)
        return Region((rows, columns), pixels.T)
    # Most of a mask is empty, and numpy searches a few long strips three times as fast as many rows.
    strips = np.logical_or.reduceat(mask.ravel(), np.arange(0, mask.size, _STRIP * mask.shape[1]))
    if not strips.any():
        return _NOWHERE
    band = _extent(strips)
    top = band.start * _STRIP
    rest = mask[top : band.stop * _STRIP]
    columns = _extent(rest.any(axis=0))
    rows = _extent(rest[:, columns].any(axis=1))
    return Region((slice(top + rows.start, top + rows.stop), columns), rest[rows, columns])


def _extent(flags: Any) -> slice:
    """From the first true flag to the last."""
    return slice(int(flags.argmax()), len(flags) - int(flags[::-1].argmax()))


def _nearest(plane: Array, frame: Frame) -> Array:
    """Each pixel of the image takes the value that lies under its centre."""
    size, padded = frame.image, frame.padded
    if plane.shape == size[::-1]:
        return plane
    rows = (2 * (frame.top + np.arange(size.height)) + 1) * plane.shape[0] // (2 * padded.height)
    columns = (2 * (frame.left + np.arange(size.width)) + 1) * plane.shape[1] // (2 * padded.width)
    return np.asarray(plane.take(columns, axis=1).take(rows, axis=0))


def _soft_region(mask: Array, threshold: float, frame: Frame) -> Region:
    """Resize first and threshold afterwards, which gives a smooth edge."""
    coarse = _crop(mask > threshold)
    if mask.shape == frame.image[::-1] or not coarse.pixels.size:
        return coarse
    # Only the pixels within one cell of the coarse mask can pass the threshold, so only they are computed.
    rows = _pixels_near(coarse.window[0], frame.padded.height / mask.shape[0], frame.top, frame.image.height)
    columns = _pixels_near(coarse.window[1], frame.padded.width / mask.shape[1], frame.left, frame.image.width)
    if rows.start >= rows.stop or columns.start >= columns.stop:  # it lies in the padding
        return _NOWHERE
    finite = np.nan_to_num(mask, nan=threshold - 1).astype(np.float64).clip(-1e30, 1e30).astype(np.float32)
    return Region(
        (rows, columns), frame.resize(finite, (columns.start, rows.start, columns.stop, rows.stop)) > threshold
    )


def _pixels_near(cells: slice, zoom: float, padding: int, side: int) -> slice:
    """The image's pixels under some cells of a mask, and under one more cell on each side."""
    start = math.floor((cells.start - 1) * zoom) - padding
    stop = math.ceil((cells.stop + 1) * zoom) - padding
    return slice(max(start, 0), min(stop, side))
