"""What the label of each shape says, and drawing it."""

import math
import numbers
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import cast

from toolkit.vision._inputs import one_for_each
from toolkit.vision._paint import thin_line
from toolkit.vision._text.placement import Placer
from toolkit.vision._text.renderer import TextRenderer, one_line
from toolkit.vision._types import Colour, Label, Pixels, Rectangle, size_of


def read_labels(labels: object, count: int, noun: str) -> list[Label]:
    return [_label(item) for item in one_for_each(labels, "labels", count, noun)]


def read_scores(scores: object, count: int, noun: str) -> list[float | None]:
    items = [scores] if isinstance(scores, str) else one_for_each(scores, "scores", count, noun)
    for item in items:
        if type(item) is not float and item is not None and not isinstance(item, numbers.Real):
            raise TypeError(f"scores must be one number for each box; got {item!r}")
    return cast("list[float | None]", items)


def draw_labels(
    canvas: Pixels,
    anchors: Mapping[int, Rectangle],
    obstacles: Iterable[Rectangle],
    labels: Sequence[Label],
    scores: Sequence[float | None],
    renderer: TextRenderer,
    text_colours: Sequence[Colour],
    backgrounds: Sequence[Colour] | None,
    centred: Container[int] = (),
) -> None:
    """Put each label at the anchor of the same index, clear of the other labels and of small obstacles.

    A label goes along the edge of its anchor, or over its middle if its index is among the `centred`.
    """
    labelled = [i for i in anchors if labels[i] not in (None, "") or scores[i] is not None]
    if not labelled:
        return
    frame, height = size_of(canvas), renderer.height
    margin = round(renderer.size / 4)
    placer = Placer(frame, height)
    for left, top, right, bottom in obstacles:
        if bottom - top < 3 * height and right - left < 5 * height:  # small enough for a label to hide
            placer.reserve(left, top, right, bottom)

    # The highest score picks its spot first, and is written last, so that it lies on top if labels must overlap.
    labelled.sort(key=lambda i: -(scores[i] or 0))
    placed, thickness = [], max(1, renderer.size // 12)
    for i in labelled:
        text, width = _fitted_text(labels[i], scores[i], renderer, frame.width - 2 * margin)
        x, y = placer.place(anchors[i], width + 2 * margin, centred=i in centred)
        label_box = (x, y, x + width + 2 * margin - 1, y + height - 1)
        if leader := _leader_line(label_box, anchors[i]):
            thin_line(canvas, leader, (backgrounds or text_colours)[i], thickness)
        placed.append((i, text, x, y))
    for i, text, x, y in reversed(placed):
        renderer.write(canvas, text, x, y, text_colours[i], backgrounds[i] if backgrounds else None, margin)


def _label(value: object) -> Label:
    if value is None or type(value) is str:
        return value
    if isinstance(value, list | tuple | dict):
        raise TypeError(f"labels must be one string or class id for each box; got {value!r}")
    if type(value) is int or (isinstance(value, float) and value.is_integer()):  # YOLO's class ids are floats
        return int(value)
    return str(value)


def _fitted_text(label: Label, score: float | None, renderer: TextRenderer, room: int) -> tuple[str, int]:
    """What to write in `room` pixels, and its width. A long name is shortened to keep the score."""
    name = "" if label is None else one_line(str(label))
    name = name[: max(room, 1)]  # no character is narrower than a pixel, so the rest need not be measured
    suffix = "" if score is None else f" {score:.2f}"
    text = (name + suffix).lstrip()
    width = renderer.width(text)
    if width <= room:
        return text, width
    room_for_name = room - renderer.width(suffix)
    if room_for_name > 3 * renderer.size:
        text = renderer.shorten(name, room_for_name) + suffix
    else:
        text = renderer.shorten(name or text, room)
    return text, renderer.width(text)


def _leader_line(label_box: Rectangle, anchor: Rectangle) -> Rectangle | None:
    """The line from a label to its anchor's outline, if the label had to move away from the anchor or into it."""
    left, top, right, bottom = anchor
    label_left, label_top, label_right, label_bottom = label_box
    touches_across = label_left - 2 <= right and left <= label_right + 2
    touches_down = label_top - 1 <= bottom and top <= label_bottom + 1
    if not (touches_across and touches_down):
        start = _closest_point(label_box, (left + right) // 2, (top + bottom) // 2)
        return *start, *_closest_point(anchor, *start)
    if left < label_left and label_right < right and top < label_top and label_bottom < bottom:
        # In the middle of its box, a label could be taken for that of any object that the box encloses.
        x, y = (label_left + label_right) // 2, (label_top + label_bottom) // 2
        ways_out = [
            (label_left, y, left, y),
            (label_right, y, right, y),
            (x, label_top, x, top),
            (x, label_bottom, x, bottom),
        ]
        return min(ways_out, key=lambda way: math.dist(way[:2], way[2:]))
    return None


def _closest_point(rectangle: Rectangle, x: int, y: int) -> tuple[int, int]:
    left, top, right, bottom = rectangle
    return min(max(x, left), right), min(max(y, top), bottom)
