"""Drawing keypoints, and the limbs between them."""

from __future__ import annotations

import numbers
from typing import TYPE_CHECKING

import numpy as np

from toolkit._base.arguments import check_number
from toolkit.vision._colours import text_colour_on
from toolkit.vision._inputs import PendingWarnings, as_array, to_builtin
from toolkit.vision._overlays.legend import read_legend, read_threshold
from toolkit.vision._overlays.results import read_result
from toolkit.vision._overlays.scale import pixels_per_unit
from toolkit.vision._paint import discs, lines
from toolkit.vision._pictures.canvas import as_kind_of, line_width, new_canvas, text_size
from toolkit.vision._pictures.levels import Normalisation
from toolkit.vision._text.renderer import TextRenderer
from toolkit.vision._types import (
    Array,
    Colour,
    ColoursLike,
    FilePath,
    LabelsLike,
    NamesLike,
    NumbersLike,
    Pixels,
    Rectangle,
    ResultLike,
    ScaleLike,
    size_of,
)

if TYPE_CHECKING:
    from toolkit.vision._types import ImageT

# The skeleton of the person category in COCO's keypoint annotations, counted from 0. The points are the nose, and then
# the left and right eye, ear, shoulder, elbow, wrist, hip, knee and ankle.
_COCO_POINTS = 17
_COCO_LEGS = ((15, 13), (13, 11), (16, 14), (14, 12))
_COCO_TRUNK = ((11, 12), (5, 11), (6, 12), (5, 6))
_COCO_ARMS = ((5, 7), (6, 8), (7, 9), (8, 10))
_COCO_HEAD = ((1, 2), (0, 1), (0, 2), (1, 3), (2, 4), (3, 5), (4, 6))


def draw_keypoints(
    image: ImageT | FilePath,
    keypoints: NumbersLike | ResultLike,
    *,
    skeleton: str | NumbersLike | None = None,
    min_score: float | None = None,
    scale: ScaleLike | None = None,
    colors: ColoursLike | None = None,
    labels: LabelsLike | None = None,
    names: NamesLike | None = None,
    radius: float | None = None,
    width: int | None = None,
    font: FilePath | None = None,
    font_size: int | None = None,
    mean: NumbersLike | None = None,
    std: NumbersLike | None = None,
) -> ImageT:
    """Draw points, and the limbs that join them, on a copy of an image.

    >>> import numpy as np
    >>> arm = [[40, 60, 0.9], [120, 60, 0.8], [200, 90, 0]]  # the last point was not found
    >>> drawn = draw_keypoints(np.zeros((240, 320, 3)), arm, skeleton=[(0, 1), (1, 2)], colors="red")
    >>> drawn[60, 80].tolist(), drawn[90, 200].tolist()
    ([255, 0, 0], [0, 0, 0])

    Args:
        image: As in `draw_boxes`, like every argument that is not listed here.
        keypoints: x and y, as (K, 2) for one instance or (N, K, 2) for several. A third column holds scores or COCO's
            visibility. A point with 0 there, or with NaN anywhere, is not drawn, and nor are its limbs.
            Or Keypoint R-CNN's result dict, or a list of records from COCO or ViTPose.
        skeleton: The pairs of points to join, counted from 0, or "coco" for COCO's 17 points of a person.
        min_score: Points with a lower score are left out too, and so are the instances of a result that score less.
        labels: One for each instance, like `colors`. Points of shape (K, 2) with no skeleton may have one each.
        radius: Of the points, in pixels. By default it follows the `width` of the limbs.

    Returns:
        The kind of image that `draw_boxes` returns.

    Raises:
        ValueError: The keypoints have another shape, or the skeleton, labels or colours do not suit them.
        TypeError, OSError: As in `draw_boxes`.
    """
    with PendingWarnings() as pending:
        canvas = new_canvas(image, Normalisation.read(mean, std), pending)
        size = size_of(canvas)
        width = line_width(canvas, width)
        radius = 1.5 * width + 1 if radius is None else check_number("radius", radius)
        renderer = TextRenderer(font, text_size(canvas, font_size), pending)
        result = read_result(keypoints, "keypoints", size, pending, labels=labels, scores=None, scale=scale)
        values, labels, scores = _read_keypoints(result["keypoints"]), result["labels"], result["scores"]
        if values.ndim == 2:
            are_separate = skeleton is None and _has_one_each(labels, colors, len(values))
            values = values[:, None] if are_separate or not len(values) else values[None]
        limbs = _read_skeleton(skeleton, values.shape[1]) if values.size else []
        legend = read_legend(len(values), "instances", labels, scores, names, colors)

        found = _found(values, None if scores is not None and values.shape[-1] == 2 else min_score, pending)
        if scores is not None:
            found[np.isin(range(len(values)), legend.indices_to_draw(min_score), invert=True)] = False
        points = values[..., :2].clip(-1e12, 1e12)  # so that no product overflows
        points *= pixels_per_unit(points[found], result["scale"], size, "keypoint", pending)
        in_frame = found & ((points >= 0) & (points <= size)).all(axis=-1)
        if found.any() and not in_frame.any():
            pending.add(
                "outside",
                f"every keypoint lies outside the {size.width}×{size.height} image; "
                "if they refer to another frame, pass scale=(its width, its height)",
            )

        _draw_instances(canvas, points, found, limbs, legend.colours, width, radius)
        is_labelled = labels is not None or scores is not None
        visible = np.flatnonzero(in_frame.any(axis=-1)).tolist() if is_labelled else []
        anchors = {index: _around_highest(points[index][in_frame[index]], radius) for index in visible}
        legend.write(canvas, anchors, anchors.values(), renderer)
    return as_kind_of(image, canvas)


def _read_keypoints(keypoints: NumbersLike) -> Array:
    values = as_array(keypoints, "keypoints").astype(np.float64)
    shape = values.shape
    if values.ndim == 4 and len(values) == 1:  # a batch of one
        values = values[0]
    if values.ndim == 1:
        values = values[None] if values.size else values.reshape(0, 2)
    if values.ndim not in (2, 3) or values.shape[-1] not in (2, 3):
        raise ValueError(
            f"keypoints has shape {shape}; expected (K, 2) or (N, K, 2), or 3 columns with a score in the last. "
            "Reshape COCO's flat lists to (-1, 17, 3), or pass the annotations that hold them"
        )
    return values


def _has_one_each(labels: object, colors: object, count: int) -> bool:
    """Whether there are `count` labels or colours."""
    labels, colors = to_builtin(labels), to_builtin(colors)
    if isinstance(labels, list | tuple) and len(labels) == count:
        return True
    is_list = isinstance(colors, list | tuple) and len(colors) == count
    return is_list and not any(isinstance(item, numbers.Real) for item in colors)  # numbers make up one colour


def _read_skeleton(skeleton: str | NumbersLike | None, count: int) -> list[list[int]]:
    if isinstance(skeleton, str):
        if skeleton.lower() != "coco":
            raise ValueError(f"unknown skeleton {skeleton!r}; expected 'coco', or a list of pairs of indices")
        if count != _COCO_POINTS:
            raise ValueError(f"the 'coco' skeleton joins 17 keypoints, but there are {count}; pass a list of pairs")
        skeleton = _COCO_LEGS + _COCO_TRUNK + _COCO_ARMS + _COCO_HEAD
    if isinstance(skeleton, set | frozenset):  # as MediaPipe's connections are
        skeleton = sorted(skeleton)
    pairs = as_array([] if skeleton is None else skeleton, "skeleton")
    if not pairs.size:
        return []
    if pairs.ndim != 2 or pairs.shape[1] != 2 or pairs.dtype.kind not in "iu":
        raise ValueError(f"skeleton must be pairs of integer indices; got shape {pairs.shape} of {pairs.dtype}")
    if pairs.min() < 0 or pairs.max() >= count:
        raise ValueError(
            f"skeleton has indices from {pairs.min()} to {pairs.max()}, but the keypoints run from 0 to {count - 1}; "
            "if it counts from 1, as COCO's files do, subtract 1"
        )
    limbs: list[list[int]] = pairs.tolist()
    return limbs


def _found(values: Array, min_score: float | None, pending: PendingWarnings) -> Array:
    """Which of the points to draw."""
    found = np.asarray(np.isfinite(values).all(axis=-1))
    has_scores = values.shape[-1] == 3
    if has_scores:
        if min_score is None and (found & (values[..., 2] < 0) & (values[..., :2] > 0).all(axis=-1)).any():
            pending.add(
                "negative",
                "keypoints with a negative score were left out; if the third column is depth or a logit, "
                "pass keypoints[..., :2], and otherwise min_score=0",
            )
        found &= values[..., 2] > 0
    if min_score is not None and values.size:
        if not has_scores:
            raise ValueError(f"min_score is {min_score}, but the keypoints have no scores; add them as a third column")
        found &= values[..., 2] >= read_threshold("min_score", min_score)
    return found


def _draw_instances(
    canvas: Pixels,
    points: Array,
    found: Array,
    limbs: list[list[int]],
    colours: list[Colour],
    width: int,
    radius: float,
) -> None:
    fills = np.array(colours, np.uint8)
    rims = np.array([text_colour_on(colour) for colour in colours], np.uint8)  # to stand out from limbs and background
    pairs = np.array(limbs, int).reshape(-1, 2)
    has_both_ends = found[:, pairs[:, 0]] & found[:, pairs[:, 1]]
    lines(canvas, points[:, pairs][has_both_ends], fills[has_both_ends.nonzero()[0]], width)
    owners = found.nonzero()[0]
    discs(canvas, points[found], fills[owners], rims[owners], radius)


def _around_highest(points: Array, radius: float) -> Rectangle:
    x, y = points[points[:, 1].argmin()].tolist()
    reach = radius + 1
    return round(x - reach), round(y - reach), round(x + reach), round(y + reach)
