"""What the label of each shape says, and drawing it."""

import math
import numbers
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from toolkit.vision._inputs import one_for_each
from toolkit.vision._paint import lines
from toolkit.vision._types import Colour, Label, Pixels, Rectangle, Segment, size_of
from toolkit.vision._writing.lettering import Lettering, one_line
from toolkit.vision._writing.placement import Placer


def read_labels(labels: object, count: int, things: str) -> list[Label]:
    return [_label(item) for item in one_for_each(labels, "labels", count, things)]


def read_scores(scores: object, count: int, things: str) -> list[float | None]:
    items = one_for_each(scores, "scores", count, things)
    for item in items:
        if item is not None and not isinstance(item, float | numbers.Real):
            raise TypeError(f"scores must be one number for each box; got {item!r}")
    return items


def draw_labels(
    canvas: Pixels,
    anchors: Mapping[int, Rectangle],
    obstacles: Iterable[Rectangle],
    labels: Sequence[Label],
    scores: Sequence[float | None],
    lettering: Lettering,
    inks: Sequence[Colour],
    papers: Sequence[Colour] | None,
    centred: Container[int] = (),
) -> None:
    """Put each label at the anchor of the same index, clear of the other labels and of small obstacles.

    A label goes along the edge of its anchor, or over its middle if its index is among the `centred`.
    """
    labelled = [i for i in anchors if labels[i] not in (None, "") or scores[i] is not None]
    if not labelled:
        return
    frame, height = size_of(canvas), lettering.height
    margin = round(lettering.size / 4)
    placer = Placer(frame, height)
    for left, top, right, bottom in obstacles:
        if bottom - top < 3 * height and right - left < 5 * height:  # small enough for a label to hide
            placer.reserve(left, top, right, bottom)

    # The highest score picks its spot first, and is written last, so that it lies on top if labels must overlap.
    labelled.sort(key=lambda i: -(scores[i] or 0))
    placed, leaders, leader_colours = [], [], []
    for i in labelled:
        text, width = _fitted_text(labels[i], scores[i], lettering, frame.width - 2 * margin)
        x, y = placer.place(anchors[i], width + 2 * margin, centred=i in centred)
        plate = (x, y, x + width + 2 * margin - 1, y + height - 1)
        if leader := _leader_line(plate, anchors[i]):
            leaders.append(leader)
            leader_colours.append((papers or inks)[i])
        placed.append((i, text, x, y))
    if leaders:
        thickness = max(1, lettering.size // 12)
        lines(canvas, np.add(leaders, (thickness - 1) % 2 / 2), leader_colours, thickness)  # on whole pixels
    for i, text, x, y in reversed(placed):
        lettering.write(canvas, text, x, y, inks[i], papers[i] if papers else None, margin)


def _label(value: Any) -> Label:
    if value is None or type(value) is str:
        return value
    if isinstance(value, list | tuple | dict):
        raise TypeError(f"labels must be one string or class id for each box; got {value!r}")
    if type(value) is int or (isinstance(value, float) and value.is_integer()):  # YOLO's class ids are floats
        return int(value)
    return str(value)


def _fitted_text(label: Label, score: float | None, lettering: Lettering, room: int) -> tuple[str, int]:
    """What to write in `room` pixels, and its width. A long name gives way to the score."""
    name = "" if label is None else one_line(str(label))
    name = name[: max(room, 1)]  # no character is narrower than a pixel, so the rest need not be measured
    suffix = "" if score is None else f" {score:.2f}"
    text = (name + suffix).lstrip()
    width = lettering.width(text)
    if width <= room:
        return text, width
    room_for_name = room - lettering.width(suffix)
    if room_for_name > 3 * lettering.size:
        text = lettering.shorten(name, room_for_name) + suffix
    else:
        text = lettering.shorten(name or text, room)
    return text, lettering.width(text)


def _leader_line(plate: Rectangle, anchor: Rectangle) -> Segment | None:
    """The line from a label to its anchor's outline, if the label had to move away from the anchor or into it."""
    left, top, right, bottom = anchor
    plate_left, plate_top, plate_right, plate_bottom = plate
    touches_across = plate_left - 2 <= right and left <= plate_right + 2
    touches_down = plate_top - 1 <= bottom and top <= plate_bottom + 1
    if not (touches_across and touches_down):
        start = _closest_point(plate, (left + right) // 2, (top + bottom) // 2)
        return *start, *_closest_point(anchor, *start)
    if left < plate_left and plate_right < right and top < plate_top and plate_bottom < bottom:
        # In the middle of its box, a label could be taken for that of any object that the box encloses.
        x, y = (plate_left + plate_right) // 2, (plate_top + plate_bottom) // 2
        ways_out = [
            (plate_left, y, left, y),
            (plate_right, y, right, y),
            (x, plate_top, x, top),
            (x, plate_bottom, x, bottom),
        ]
        return min(ways_out, key=lambda way: math.dist(way[:2], way[2:]))
    return None


def _closest_point(rectangle: Rectangle, x: int, y: int) -> tuple[int, int]:
    left, top, right, bottom = rectangle
    return min(max(x, left), right), min(max(y, top), bottom)
