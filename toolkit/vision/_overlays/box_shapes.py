"""Reading boxes in any format as shapes in pixels, clipped to the image."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from toolkit._base.imports import is_instance
from toolkit._base.text import abridge
from toolkit.vision._inputs import PendingWarnings, as_array, to_builtin
from toolkit.vision._overlays.scale import pixels_per_unit
from toolkit.vision._types import Array, NumbersLike, Point, Rectangle, ScaleLike, Size

_COLUMNS = {"xyxy": 4, "xywh": 4, "cxcywh": 4, "yxyx": 4, "xywhr": 5, "cxcywhr": 5, "xyxyxyxy": 8}
# What turns each kind of angle into anticlockwise radians.
_ANGLES = {"degrees-ccw": np.pi / 180, "degrees-cw": -np.pi / 180, "radians-ccw": 1.0, "radians-cw": -1.0}


@dataclass(frozen=True)
class Boxes:
    """The visible boxes, keyed by their index among the `count` given. Rotated ones are polygons."""

    count: int
    rectangles: dict[int, Rectangle]
    polygons: dict[int, list[Point]]
    finite: Array

    def select(self, indices: Sequence[int], size: Size, pending: PendingWarnings) -> "Boxes":
        """Keep only the boxes at `indices`, and warn of those among them that are not visible."""
        skipped = [index for index in indices if index not in self.rectangles and index not in self.polygons]
        if skipped:
            reasons = {
                "not finite": [index for index in skipped if not self.finite[index]],
                f"outside the {size.width}×{size.height} image": [index for index in skipped if self.finite[index]],
            }
            listed = "; ".join(f"{reason}: {abridge(found, 20)}" for reason, found in reasons.items() if found)
            pending.add("skipped", f"skipped boxes, by index ({listed})")
        rectangles = {index: self.rectangles[index] for index in indices if index in self.rectangles}
        polygons = {index: self.polygons[index] for index in indices if index in self.polygons}
        return Boxes(self.count, rectangles, polygons, self.finite)

    def anchors(self) -> dict[int, Rectangle]:
        """What each label should touch: the box itself, or the highest corner of a rotated one."""
        anchors = dict(self.rectangles)
        for index, polygon in self.polygons.items():
            top, left = min((round(y), round(x)) for x, y in polygon)
            anchors[index] = (left, top, left, top)
        return anchors


def read_boxes(
    boxes: NumbersLike,
    format: str | None,
    angles: str | None,
    scale: ScaleLike | None,
    size: Size,
    pending: PendingWarnings,
    *,
    overhang: int | None = None,
) -> Boxes:
    """Rectangles are rounded and clipped. With `overhang`, they are truncated and may pass the edge by that much."""
    carried = _carried_format(boxes, size, pending)
    rows, format = _read_rows(boxes, _read_format(format, carried))
    finite = np.asarray(np.isfinite(rows).all(axis=1))
    rows[~finite] = 0
    rows = rows.clip(-1e12, 1e12)  # so that no sum or product overflows
    if format.endswith("r"):
        rows[:, 4] *= _radians_per_unit(rows[:, 4], format, angles or (carried and "degrees-ccw"), pending)
        if np.ndim(to_builtin(scale)) == 1:  # resizing the frame shears a rotated box, so scale its corners
            rows, format = np.reshape([_corners(row, format) for row in rows], (-1, 8)), "xyxyxyxy"
    elif angles is not None:
        raise ValueError(f"angles is {angles!r}, but {format} boxes have no angle; pass format='cxcywhr' or 'xywhr'")
    _scale_to_pixels(rows, format, scale, size, pending)
    if format in ("xyxy", "yxyx"):
        _warn_of_reversed(rows[finite], format, pending)

    shapes = Boxes(len(rows), {}, {}, finite)
    if _COLUMNS[format] == 4:
        shapes.rectangles.update(_visible_rectangles(_edges(rows, format), finite, size, overhang))
    else:
        for index in np.flatnonzero(finite).tolist():
            polygon = _clip_polygon(_corners(rows[index], format), size)
            if polygon:
                shapes.polygons[index] = polygon
    return shapes


def _radians_per_unit(values: Array, format: str, angles: str | None, pending: PendingWarnings) -> float:
    if angles is not None and angles not in _ANGLES:
        raise ValueError(f"angles is {angles!r}; expected one of {', '.join(_ANGLES)}")
    advice = "for what Ultralytics calls xywhr, pass format='cxcywhr' and angles='radians-cw'"
    if angles is None and (values % 1).any() and np.abs(values).max() <= 6.3:
        message = "every angle is within ±2π and may be in radians, but was drawn as anticlockwise degrees"
        pending.add("angles", f"{message}; pass angles='degrees-ccw' if that is right; {advice}")
    elif (format, angles) == ("xywhr", "radians-cw"):
        pending.add("angles", f"x and y of xywhr boxes were read as a corner, as in torchvision; {advice}")
    return _ANGLES[angles or "degrees-ccw"]


def _scale_to_pixels(rows: Array, format: str, scale: ScaleLike | None, size: Size, pending: PendingWarnings) -> None:
    lengths = rows[:, :4] if format.endswith("r") else rows  # a view that leaves the angle out
    factors = pixels_per_unit(lengths, scale, size, "box", pending)
    if format == "yxyx":
        factors = factors[::-1]
    lengths[:, 0::2] *= factors[0]
    lengths[:, 1::2] *= factors[1]


def _warn_of_reversed(rows: Array, format: str, pending: PendingWarnings) -> None:
    """One reversed box is the model's mistake. Many suggest that widths and heights were read as corners."""
    count = np.count_nonzero((rows[:, 2] < rows[:, 0]) | (rows[:, 3] < rows[:, 1]))
    if count >= max(2, len(rows) / 4):
        pending.add(
            "reversed",
            f"{count} of {len(rows)} {format} boxes end before they start, and were put in order; "
            "if their last two numbers are a width and a height, pass format='xywh' or format='cxcywh'",
        )


def _read_format(format: object, carried: str | None) -> str | None:
    """The format that the caller named, as a string or torchvision's enum, or that the boxes carry."""
    if format is None:
        return carried
    name = str(getattr(format, "value", format)).lower()
    if name not in _COLUMNS:
        raise ValueError(f"unknown box format {format!r}; expected one of {', '.join(_COLUMNS)}")
    if carried not in (None, name):
        raise ValueError(f"format={format!r} contradicts these BoundingBoxes, which are {carried}; leave format out")
    return name


def _carried_format(boxes: Any, size: Size, pending: PendingWarnings) -> str | None:
    """The format of torchvision's `BoundingBoxes`, whose canvas size is checked too. None for other boxes."""
    if isinstance(boxes, list | tuple) and len(boxes) == 1:  # a batch of one
        boxes = boxes[0]
    if not is_instance(boxes, "torchvision.tv_tensors", "BoundingBoxes"):
        return None
    height, width = boxes.canvas_size
    if (width, height) != size:
        pending.add(
            "canvas",
            f"the boxes were made for a {width}×{height} canvas, but the image is {size.width}×{size.height}; "
            "resize the two together",
        )
    return str(boxes.format.value).lower()


def _read_rows(boxes: NumbersLike, format: str | None) -> tuple[Array, str]:
    """A float copy of the boxes with one row each, and its format."""
    values = as_array(boxes, "boxes").astype(np.float64)
    shape = values.shape
    if format is None:
        format = "xyxyxyxy" if shape[-1:] == (8,) else "xyxy"
    columns = _COLUMNS[format]
    is_one_image = values.ndim in (1, 2) or (values.ndim == 3 and len(values) == 1)
    has_no_boxes = shape in ((0,), (1, 0)) or shape[-2:-1] == (0,)
    if not is_one_image or not (has_no_boxes or shape[-1] == columns):
        raise ValueError(
            f"{format} boxes have shape (N, {columns}), or ({columns},) for one; got {shape}. "
            "Pass the boxes of one image, with their scores and labels apart, or name another format="
        )
    return values.reshape(-1, columns), format


def _edges(values: Array, format: str) -> Array:
    """Left, top, right and bottom."""
    start, end = values[:, :2], values[:, 2:]
    if format == "xywh":
        end = start + end
    elif format == "cxcywh":
        start, end = start - end / 2, start + end / 2
    elif format == "yxyx":
        start, end = start[:, ::-1], end[:, ::-1]
    return np.hstack([np.minimum(start, end), np.maximum(start, end)])


def _visible_rectangles(edges: Array, finite: Array, size: Size, overhang: int | None) -> dict[int, Rectangle]:
    left, top, right, bottom = edges.T
    reaches_in = ((right > 0) | (left >= 0)) & ((bottom > 0) | (top >= 0))  # a box of no width may lie on the edge
    visible = finite & reaches_in & (left < size.width) & (top < size.height)
    last_pixel = np.array([size.width - 1, size.height - 1] * 2, np.float64)
    if overhang is None:
        edges = np.rint(edges).clip(0, last_pixel)
    else:
        edges = np.trunc(edges).clip(-overhang, last_pixel + overhang)
    rectangles = map(tuple, edges[visible].astype(int).tolist())
    return dict(zip(np.flatnonzero(visible).tolist(), rectangles, strict=True))


def _corners(box: Array, format: str) -> list[Point]:
    if format == "xyxyxyxy":
        return [(x, y) for x, y in box.reshape(4, 2).tolist()]
    x, y, width, height, radians = box
    # As in torchvision, a positive angle turns the box anticlockwise on the screen, about the point given.
    # Points are complex numbers here, since multiplying those turns them.
    offsets = np.array([0, width, complex(width, height), complex(0, height)])
    if format == "cxcywhr":
        offsets -= complex(width, height) / 2
    corners = complex(x, y) + offsets * np.exp(-1j * radians)
    return [(corner.real, corner.imag) for corner in corners.tolist()]


def _clip_polygon(polygon: list[Point], size: Size) -> list[Point]:
    """The part of `polygon` inside the frame, by cutting along each side in turn (Sutherland and Hodgman)."""
    polygon = _clip_to_side(polygon, lambda x, y: x)
    polygon = _clip_to_side(polygon, lambda x, y: y)
    polygon = _clip_to_side(polygon, lambda x, y: size.width - 1 - x)
    return _clip_to_side(polygon, lambda x, y: size.height - 1 - y)


def _clip_to_side(polygon: list[Point], depth_inside: Callable[[float, float], float]) -> list[Point]:
    kept = []
    for (x0, y0), (x1, y1) in itertools.pairwise(polygon + polygon[:1]):
        depth0, depth1 = depth_inside(x0, y0), depth_inside(x1, y1)
        if depth0 >= 0:
            kept.append((x0, y0))
        if depth0 * depth1 < 0:  # this side crosses the frame's edge
            fraction = depth0 / (depth0 - depth1)
            kept.append((x0 + fraction * (x1 - x0), y0 + fraction * (y1 - y0)))
    return kept
