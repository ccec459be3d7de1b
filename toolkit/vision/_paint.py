"""Painting shapes on a contiguous HWC canvas, in place. Whatever passes the edge is cut off."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image, ImageDraw

from toolkit.vision._types import Array, Colour, Pixels, Point, Rectangle, Segment

_FILL_OPACITY = 100  # of 255, as in torchvision
_BATCH = 1 << 15  # pixels of lines that are computed at once; few enough to stay in the CPU's cache


def lines(canvas: Pixels, segments: Array | Sequence[Segment], colours: Array | Sequence[Colour], width: float) -> None:
    """Antialiased lines with round ends, each from x0, y0 to x1, y1 in its own colour.

    Pillow does not antialias, and supersampling costs the whole rectangle around a line. Here each line is walked along
    its longer axis, u, and at each step only a short run of pixels across it, along v, is looked at. A pixel's opacity
    follows from its distance to the line. Many lines are computed in one batch, since numpy's overhead would dominate a
    short one. Where the lines of a batch overlap, the most opaque wins, so joints are not blended twice.
    """
    height, row = canvas.shape[:2]
    x0, y0, x1, y1 = np.array(segments, np.float64).reshape(-1, 4).T
    is_steep = np.abs(y1 - y0) > np.abs(x1 - x0)
    ends = np.where(is_steep, (y0, x0, y1, x1), (x0, y0, x1, y1))
    u0, v0, u1, v1 = np.where(ends[0] > ends[2], ends[[2, 3, 0, 1]], ends)
    sizes_and_strides = np.where(is_steep, [[height], [row], [row], [1]], [[row], [height], [1], [row]])
    slope = (v1 - v0) / np.maximum(u1 - u0, 1e-9)
    secant = np.sqrt(1 + slope * slope)
    reach = width / 2 + 0.5  # the distance at which the opacity falls to 0
    first_u, end_u = _ceil_within(np.array([u0 - reach, u1 + reach]), sizes_and_strides[0])
    steps = end_u - first_u
    across = np.arange(min(math.ceil(2 * reach * secant.max(initial=1)), max(height, row)))[:, None]
    offsets = across.astype(np.float32)
    geometry = np.array([u0, v0, slope, 1 / secant, (u1 - u0) * secant])
    palette = np.asarray(colours, np.uint8).reshape(-1, 3)

    # The steps of all lines in one sequence, each with the line that it belongs to.
    all_lines = np.arange(len(steps)).repeat(steps)
    all_u = np.arange(len(all_lines)) + (end_u - steps.cumsum()).repeat(steps)
    batch = _BATCH // len(across) + 1
    for start in range(0, len(all_lines), batch):
        line, u = all_lines[start : start + batch], all_u[start : start + batch]
        start_u, start_v, rise, cosine, length = geometry.take(line, axis=1)
        _, v_size, u_stride, v_stride = sizes_and_strides.take(line, axis=1)
        du = u - start_u
        v = _ceil_within(start_v + du * rise - reach / cosine, v_size)
        dv = v - start_v
        # For the first pixel of each run: how far it is beside its line, before its start and after its end. From
        # there on the distances that matter are small, so float32 will do.
        along = (du + dv * rise) * cosine
        measures = [(dv - du * rise) * cosine, -along, along - length, cosine, rise * cosine]
        beside, before, after, cosine, sine = np.array(measures, np.float32)
        advance = offsets * sine
        beyond = np.maximum(np.maximum(before - advance, after + advance), 0)
        distance = np.sqrt(np.square(beside + offsets * cosine) + np.square(beyond))
        opacity = _opacity(distance, reach)
        opacity *= across < v_size - v
        _blend_pixels(canvas, across * v_stride + (u * u_stride + v * v_stride), palette.take(line, axis=0), opacity)


def discs(canvas: Pixels, centres: Array, fills: Array, rims: Array, radius: float) -> None:
    """Antialiased discs at x and y, each with a rim one pixel wide around it."""
    height, row = canvas.shape[:2]
    reach = radius + 1.5  # the distance at which the opacity of the rim falls to 0
    across, down = (np.arange(min(math.ceil(2 * reach), side))[:, None] for side in (row, height))
    batch = _BATCH // (len(across) * len(down)) + 1
    for start in range(0, len(centres), batch):
        x, y = centres[start : start + batch].T
        xs, ys = _ceil_within(x - reach, row) + across, _ceil_within(y - reach, height) + down
        dx, dy = (np.where(at < side, at - centre, np.inf) for at, centre, side in ((xs, x, row), (ys, y, height)))
        distance = np.sqrt(np.square(dy, dtype=np.float32)[:, None] + np.square(dx, dtype=np.float32))
        pixels = (ys[:, None] * row + xs).reshape(-1, len(x))
        for colours, edge in ((rims, reach), (fills, reach - 1)):
            _blend_pixels(canvas, pixels, colours[start : start + batch], _opacity(distance, edge))


def _opacity(distance: Array, reach: float) -> Pixels:
    return np.asarray(np.minimum(np.maximum(255 * reach + 0.5 - 255 * distance, 0), 255), np.uint8)


def _ceil_within(values: Array, limits: Array | int) -> Array:
    whole: Array = np.minimum(np.maximum(np.ceil(values), 0), limits).astype(int)  # `clip` is slow to start
    return whole


def _blend_pixels(canvas: Pixels, pixels: Array, colours: Pixels, opacity: Pixels) -> None:
    """`pixels` are flat indices, with a colour for each column. Of several writes to one, the most opaque wins."""
    whole = canvas.view("V3").ravel()  # numpy moves whole pixels faster than their channels
    each_colour = colours[None].repeat(len(pixels), axis=0).view("V3").ravel()
    opacity = opacity.ravel()
    (partial,) = ((opacity > 0) & (opacity < 255)).nonzero()
    partial = partial.take(opacity.take(partial).argsort(kind="stable"))
    places = pixels.take(partial)
    under, over = whole.take(places).view(np.uint8), each_colour.take(partial).view(np.uint8)
    whole.put(places, blend(under, over, opacity.take(partial).repeat(3)).view("V3"))
    (opaque,) = (opacity == 255).nonzero()
    whole.put(pixels.take(opaque), each_colour.take(opaque))


def thin_line(canvas: Pixels, ends: tuple[int, int, int, int], colour: Colour, width: int) -> None:
    """A line from x0, y0 to x1, y1 that is not antialiased. For a few short lines, `lines` takes ten times as long."""
    x0, y0, x1, y1 = ends
    if abs(y1 - y0) > abs(x1 - x0):
        canvas, x0, y0, x1, y1 = canvas.swapaxes(0, 1), y0, x0, y1, x1
    left, right, above = max(min(x0, x1), 0), min(max(x0, x1) + 1, canvas.shape[1]), (width - 1) // 2
    if y0 == y1:
        canvas[max(y0 - above, 0) : max(y0 - above + width, 0), left : max(right, 0)] = _row(colour, 1)
        return
    xs = np.arange(left, right)
    ys = (xs - x0) * (y1 - y0) // (x1 - x0) + (y0 - above + np.arange(width)[:, None])
    canvas[np.minimum(np.maximum(ys, 0), len(canvas) - 1), xs] = colour


def rectangles(canvas: Pixels, boxes: Iterable[tuple[Rectangle, Colour]], width: int, fill: bool) -> None:
    """Each outline grows inwards from its box's own pixels."""
    height, length = canvas.shape[:2]
    # `strokes[x, y]` is the `width` pixels from x on, as one item. numpy fills an upright side twice as fast that way.
    strokes = np.ndarray((max(length - width + 1, 0), height), f"V{3 * width}", canvas, strides=(3, 3 * length))
    for (left, top, right, bottom), colour in boxes:
        row = _row(colour, length)
        if fill:
            area = _area(canvas, left, top, right, bottom)
            area[...] = blend(area, row[: area.shape[1]], _FILL_OPACITY)
        # x0 to x3 are the edges of the left and the right side, and y0 to y3 those of the top and the bottom.
        x0, x1, x2, x3 = left, left + width, right + 1 - width, right + 1
        y0, y1, y2, y3 = top, top + width, bottom + 1 - width, bottom + 1
        if 0 <= x0 <= x2 < x3 <= length and 0 <= y0 <= y2:
            strokes[x0, y1:y2] = strokes[x2, y1:y2] = _stroke(colour, width)
        else:
            x0, x1, x2, x3 = (min(max(x, left, 0), right + 1, length) for x in (x0, x1, x2, x3))
            y0, y1, y2, y3 = (min(max(y, top, 0), bottom + 1) for y in (y0, y1, y2, y3))
            canvas[y1:y2, x0:x1] = canvas[y1:y2, x2:x3] = colour
        canvas[y0:y1, x0:x3] = canvas[y2:y3, x0:x3] = row[x0:x3]


def fill_polygon(canvas: Pixels, corners: list[Point], colour: Colour) -> None:
    xs, ys = np.rint(corners).astype(int).T.tolist()
    area = _area(canvas, min(xs), min(ys), max(xs), max(ys))
    mask = Image.new("1", area.shape[1::-1])
    points = [(x - min(xs), y - min(ys)) for x, y in zip(xs, ys, strict=True)]
    ImageDraw.Draw(mask).polygon(points + points[:1], 1)
    inside = np.asarray(mask)
    area[inside] = blend(area[inside], colour, _FILL_OPACITY)


def dashed_rectangle(canvas: Pixels, box: Rectangle, colour: Colour, width: int) -> None:
    """The outline of `rectangles` with gaps, for a box that lies within the canvas."""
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


@functools.lru_cache(maxsize=256)
def _stroke(colour: Colour, width: int) -> Array:
    return np.array(bytes(colour) * width, f"V{3 * width}")


@functools.lru_cache(maxsize=256)
def _row(colour: Colour, length: int) -> Pixels:
    """numpy copies a row of pixels several times as fast as it broadcasts one."""
    return np.tile(np.array(colour, np.uint8), (length, 1))
