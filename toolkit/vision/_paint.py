"""Painting shapes on a contiguous HWC canvas, in place. Whatever passes the edge is cut off."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from toolkit.vision._cache import ArrayCache
from toolkit.vision._types import Array, Colour, Pixels, Point, Rectangle, Segment

_FILL_OPACITY = 100  # of 255, as in torchvision
_BATCH = 1 << 15  # pixels of lines that are computed at once; few enough to stay in the CPU's cache


def lines(canvas: Pixels, segments: Array | Sequence[Segment], colours: Array | Sequence[Colour], width: float) -> None:
    """Antialiased lines with round ends, each from x0, y0 to x1, y1 in its own colour. A line of no length is a disc.

    Pillow does not antialias, and supersampling costs the whole rectangle around a line. Here each line is walked along
    its longer axis, u, and at each step only a short run of pixels across it, along v, is looked at. A pixel's opacity
    follows from its distance to the line. Many lines are computed in one batch, since numpy's overhead would dominate a
    short one. Where the lines of a batch overlap, the most opaque wins, so joints are not blended twice.
    """
    ends = np.array(segments, np.float64).reshape(-1, 2, 2)
    dx, dy = np.abs(ends[:, 1] - ends[:, 0]).T
    is_steep = dy > dx
    ends[is_steep] = ends[is_steep, :, ::-1]
    is_backwards = ends[:, 0, 0] > ends[:, 1, 0]
    ends[is_backwards] = ends[is_backwards, ::-1]
    u0, v0, u1, v1 = ends.reshape(-1, 4).T
    slope = (v1 - v0) / np.maximum(u1 - u0, 1e-9)
    secant = np.hypot(1, slope)
    reach = width / 2 + 0.5  # the distance at which the opacity falls to 0
    u_size, v_size = np.where(is_steep[:, None], canvas.shape[:2], canvas.shape[1::-1]).T
    first_u = np.ceil(u0 - reach).clip(0, u_size).astype(int)
    steps = np.ceil(u1 + reach).clip(0, u_size).astype(int) - first_u
    across = np.arange(min(math.ceil(2 * reach * secant.max(initial=1)), max(canvas.shape)))[:, None]
    offsets, length = across.astype(np.float32), (u1 - u0) * secant
    strides = np.where(is_steep[:, None], (canvas.shape[1], 1), (1, canvas.shape[1]))  # along u and v, in pixels
    palette = np.asarray(colours, np.uint8).reshape(-1, 3)

    batch_of = np.cumsum(steps) * len(across) // _BATCH
    for batch in np.split(np.arange(len(steps)), np.flatnonzero(np.diff(batch_of)) + 1):
        line = batch.repeat(steps[batch])  # for each step, the line that it belongs to
        u = first_u[line] + np.arange(len(line)) - (np.cumsum(steps[batch]) - steps[batch]).repeat(steps[batch])
        du, rise, cosine = u - u0[line], slope[line], 1 / secant[line]
        v = np.ceil(v0[line] + du * rise - reach / cosine).clip(0, v_size[line]).astype(int)
        dv = v - v0[line]
        # For the first pixel of each run: how far it is beside its line, before its start and after its end. From
        # there on the distances that matter are small, so float32 will do.
        along = (du + dv * rise) * cosine
        measures = [(dv - du * rise) * cosine, -along, along - length[line], cosine, rise * cosine]
        beside, before, after, cosine, sine = np.array(measures, np.float32)
        advance = offsets * sine
        beyond = np.maximum(np.maximum(before - advance, after + advance), 0)
        distance = np.sqrt(np.square(beside + offsets * cosine) + np.square(beyond))
        opacity = (255 * reach + 0.5 - 255 * distance).clip(0, 255).astype(np.uint8)
        opacity *= across < v_size[line] - v
        u_stride, v_stride = strides[line].T
        pixels = across * v_stride + (u * u_stride + v * v_stride)
        _blend_pixels(canvas, pixels, palette.take(line, axis=0), opacity)


def _blend_pixels(canvas: Pixels, pixels: Array, colours: Pixels, opacity: Pixels) -> None:
    """`pixels` are flat indices, with a colour for each column. Of several writes to one, the most opaque wins."""
    whole = canvas.view("V3").ravel()  # numpy moves whole pixels faster than their channels
    each_colour = np.tile(colours, (len(pixels), 1)).view("V3").ravel()
    opacity = opacity.ravel()
    partial = np.flatnonzero((opacity > 0) & (opacity < 255))
    partial = partial.take(opacity.take(partial).argsort(kind="stable"))
    places = pixels.take(partial)
    under, over = whole.take(places).view(np.uint8), each_colour.take(partial).view(np.uint8)
    whole.put(places, blend(under, over, opacity.take(partial).repeat(3)).view("V3"))
    opaque = np.flatnonzero(opacity == 255)
    whole.put(pixels.take(opaque), each_colour.take(opaque))


def rectangle(canvas: Pixels, box: Rectangle, colour: Colour, width: int, fill: bool) -> None:
    """The outline grows inwards from the box's own pixels."""
    left, top, right, bottom = box
    area = _area(canvas, left, top, right, bottom)
    row = _row(colour, canvas.shape[1])[: area.shape[1]]
    if fill:
        area[...] = blend(area, row, _FILL_OPACITY)
    # The inside of the outline, relative to the part of the box that is on the canvas.
    x0, y0, x1, y1 = width, width, right - left + 1 - width, bottom - top + 1 - width
    if left < 0 or top < 0 or x1 < 0 or y1 < 0:
        x0, x1 = (max(x + min(left, 0), 0) for x in (x0, x1))
        y0, y1 = (max(y + min(top, 0), 0) for y in (y0, y1))
    area[:y0] = area[y1:] = row
    area[y0:y1, :x0] = row[:x0]
    area[y0:y1, x1:] = row[x1:]


def fill_polygon(canvas: Pixels, corners: list[Point], colour: Colour) -> None:
    xs, ys = np.rint(corners).astype(int).T.tolist()
    area = _area(canvas, min(xs), min(ys), max(xs), max(ys))
    mask = Image.new("1", area.shape[1::-1])
    points = [(x - min(xs), y - min(ys)) for x, y in zip(xs, ys, strict=True)]
    ImageDraw.Draw(mask).polygon(points + points[:1], 1)
    inside = np.asarray(mask)
    area[inside] = blend(area[inside], colour, _FILL_OPACITY)


def dashed_rectangle(canvas: Pixels, box: Rectangle, colour: Colour, width: int) -> None:
    """The outline of `rectangle` with gaps, for a box that lies within the canvas."""
    area = _area(canvas, *box)
    for view in (area, area.swapaxes(0, 1)):  # the vertical sides, then the horizontal ones
        for start, end in _dashes(len(view), width):
            rows = view[round(start) : round(end)]
            rows[:, :width] = rows[:, -width:] = colour


def outline(corners: list[Point], width: int, dashed: bool) -> list[Segment]:
    """A polygon's sides, or the dashes along them, for `lines` to draw."""
    segments = []
    for (x0, y0), (x1, y1) in itertools.pairwise(corners + corners[:1]):
        length = math.hypot(x1 - x0, y1 - y0) or 1
        dx, dy = (x1 - x0) / length, (y1 - y0) / length
        for start, end in _dashes(length, width) if dashed else [(0, length)]:
            segments.append((x0 + start * dx, y0 + start * dy, x0 + end * dx, y0 + end * dy))
    return segments


def blend(under: Pixels, colour: Colour | Pixels, opacity: Pixels | int) -> Pixels:
    """`colour` laid over `under`, with `opacity` in 0-255."""
    alpha = np.asarray(opacity, np.uint16)
    mixed = under.astype(np.uint16) * (255 - alpha) + (np.array(colour, np.uint16) * alpha + 127)
    return np.asarray(mixed // 255, np.uint8)


def _dashes(length: float, width: int) -> list[tuple[float, float]]:
    """Where the dashes along a side start and end. They are stretched so that one lies at each corner."""
    gap_fraction = 0.4
    count = max(round(length / (4 * width + 6) + gap_fraction), 1)
    period = length / (count - gap_fraction)
    return [(i * period, (i + 1 - gap_fraction) * period) for i in range(count)]


def _area(canvas: Pixels, left: int, top: int, right: int, bottom: int) -> Pixels:
    if left < 0 or top < 0:  # a negative index would count from the far edge
        left, top = max(left, 0), max(top, 0)
    return canvas[top : bottom + 1, left : right + 1]


@ArrayCache
def _row(colour: Colour, length: int) -> Pixels:
    """numpy copies a row of pixels several times as fast as it broadcasts one."""
    return np.tile(np.array(colour, np.uint8), (length, 1))
