"""From a model's answer to pixels, and from boxes to training text."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from toolkit._base.arguments import check_integer
from toolkit._base.results import Result
from toolkit._base.text import abridge
from toolkit.vision._grounding.dialects import DIALECTS, Dialect
from toolkit.vision._grounding.syntax import FOREIGN, Mention, Syntax
from toolkit.vision._grounding.units import InputPixels, NotABoxError
from toolkit.vision._inputs import as_array, to_builtin
from toolkit.vision._text.labels import read_labels
from toolkit.vision._types import Array, Label, LabelsLike, NumbersLike, Size

_QUOTED = 80  # characters of the text that a problem repeats
# A thought may be cut off, or have been opened by the prompt.
_THOUGHT = re.compile(r"(?s)<think(?:ing)?>.*?(?:</think(?:ing)?>|\Z)|\A(?:(?!</?think(?:ing)?>).)*+</think(?:ing)?>")
_FOUR_NUMBERS = re.compile(
    r"(?<![\w.])\d[\d.]{0,24}+(?:[^\w.]{1,24}+(?:[A-Za-z_]{1,12}+\d?[^\w.]{2,8}+)?\d[\d.]{0,24}+){3}"
)


@dataclass(frozen=True)
class ParsedBoxes(Result):
    """What `parse_boxes` found, in the order of the text and in the image's pixels.

    Attributes:
        boxes: Left, top, right and bottom.
        labels: One for each box; None where the text gives none.
        points: x and y.
        point_labels: One for each point.
        problems: Each piece of the text that looked like a box, a point or a label and was not read, with the reason.
    """

    boxes: list[list[float]]
    labels: list[str | None]
    points: list[list[float]]
    point_labels: list[str | None]
    problems: list[str]


def parse_boxes(
    text: str, dialect: str, size: Sequence[int], *, input_size: Sequence[int] | None = None
) -> ParsedBoxes:
    """Read the boxes and points in a vision-language model's answer.

    >>> found = parse_boxes('Here: [{"box_2d": [100, 250, 500, 750], "label": "cat"}]', "gemini", (640, 480))
    >>> found.boxes, found.labels, found.problems
    ([[160.0, 48.0, 480.0, 240.0]], ['cat'], [])

    Args:
        text: The answer, decoded with its special tokens. It may have prose around it, or be cut off.
        dialect: shikra, qwen-vl, qwen2-vl, qwen2.5-vl, qwen3-vl, internvl, gemini, paligemma, florence-2, kosmos-2 or
            molmo (which reads Molmo 2 as well).
        size: The image's width and height.
        input_size: The width and height to which the processor resized the image. Only qwen2.5-vl needs it.

    Returns:
        The boxes and points, clipped to the image, and the problems. Malformed text never raises.

    Raises:
        ValueError: The dialect is unknown, or a size is missing or invalid.
        TypeError: `text` is not a string, or a size does not hold ints.
    """
    if not isinstance(text, str):
        raise TypeError(f"text must be one decoded answer, as a string; got {type(text).__name__}")
    (syntax, units), frame, input_frame = _read_arguments(dialect, size, input_size)
    found = ParsedBoxes([], [], [], [], [])
    to_pixels = units.reader(frame, input_frame)
    for source, label, numbers, fault in _mentions(syntax, text):
        try:
            if fault:
                raise NotABoxError(fault)
            pixels = to_pixels(numbers)
        except NotABoxError as error:
            ellipsis = "…" if len(source) > _QUOTED else ""
            found.problems.append(f"{source[:_QUOTED] + ellipsis!r}: {error}")
            continue
        shapes, labels = (found.boxes, found.labels) if len(pixels) == 4 else (found.points, found.point_labels)
        shapes.append(pixels)
        labels.append(label)
    return found


def format_boxes(
    boxes: NumbersLike,
    labels: LabelsLike | None,
    dialect: str,
    size: Sequence[int],
    *,
    input_size: Sequence[int] | None = None,
) -> str:
    """Write boxes or points as a vision-language model would, to train it on them.

    >>> format_boxes([[160, 48, 480, 240]], ["cat"], "qwen-vl", (640, 480))
    '<ref>cat</ref><box>(250,100),(750,500)</box>'

    Args:
        boxes: xyxy in pixels, as (N, 4); or, for a dialect that has points, x and y as (N, 2). They are clipped to the
            image, and keep their order.
        labels: One for each, or None.
        dialect: As in `parse_boxes`, like `size` and `input_size`.

    Returns:
        Text from which `parse_boxes` reads the same labels, and the same boxes to within the dialect's precision.

    Raises:
        ValueError: A box is reversed, not finite or outside the image; the dialect has no way to write the shapes or a
            label; or as in `parse_boxes`.
        TypeError: An argument is of a kind that cannot be read.
    """
    (syntax, units), frame, input_frame = _read_arguments(dialect, size, input_size)
    rows = _read_shapes(boxes, frame)
    if len(rows) and rows.shape[1] == 4 and not syntax.writes_boxes:
        raise ValueError(f"{dialect} has points only; pass (N, 2) points, such as the centres of the boxes")
    if len(rows) and rows.shape[1] == 2 and not syntax.writes_points:
        raise ValueError(f"{dialect} has boxes only; pass (N, 4) boxes as xyxy")
    texts = [_as_text(label) for label in read_labels(labels, len(rows), "boxes")]
    numbers = [units.to_text(row, frame, input_frame) for row in rows.tolist()]
    text = syntax.write(list(zip(texts, numbers, strict=True)))

    # Most dialects cannot escape their own marks. Reading the text back finds every label that would corrupt it.
    read_back = [mention.label if mention.fault is None else "" for mention in _mentions(syntax, text)]
    if read_back != texts:
        index = next((i for i, label in enumerate(texts) if read_back[i : i + 1] != [label]), len(texts) - 1)
        raise ValueError(
            f"{dialect} cannot carry the label {texts[index]!r} of box {index}, which would be read back otherwise; "
            "label every box, in words without the dialect's own marks"
        )
    return text


def _mentions(syntax: Syntax, text: str) -> list[Mention]:
    """Those of the answer, without the drafts in its reasoning. If there are none, whatever might have been one."""
    if mentions := list(syntax.read(_THOUGHT.sub("", text) if "think" in text else text)):
        return mentions
    drafts = [Mention(draft.text, fault="it is only in the reasoning") for draft in syntax.read(text)]
    return drafts or [Mention(numbers, fault=FOREIGN) for numbers in _FOUR_NUMBERS.findall(text)]


def _as_text(label: Label) -> str | None:
    """None for a blank label too, which is how it would be read back."""
    text = "" if label is None else str(label).strip()
    return text or None


def _read_arguments(dialect: str, size: Sequence[int], input_size: Sequence[int] | None) -> tuple[Dialect, Size, Size]:
    row = DIALECTS.get(str(dialect).lower())
    if row is None:
        raise ValueError(f"unknown dialect {dialect!r}; expected one of {', '.join(DIALECTS)}")
    if input_size is None and isinstance(row.units, InputPixels):
        raise ValueError(
            f"{dialect} counts in pixels of the resized image, so pass input_size=(14 * w, 14 * h), "
            "where t, h, w is the image's row of the processor's image_grid_thw"
        )
    frame = _read_size("size", size)
    return row, frame, frame if input_size is None else _read_size("input_size", input_size)


def _read_size(name: str, size: Sequence[int]) -> Size:
    sides = to_builtin(size)
    if not isinstance(sides, list | tuple) or len(sides) != 2:
        raise ValueError(f"{name} is {size!r}; expected (width, height)")
    return Size(*(check_integer(name, side) for side in sides))


def _read_shapes(boxes: NumbersLike, size: Size) -> Array:
    """Boxes or points in rows, clipped to the image."""
    carried_format = getattr(boxes, "format", None)  # torchvision's boxes have one, as an enum
    format_name = getattr(carried_format, "value", "XYXY")
    if format_name != "XYXY":
        raise ValueError(f"these BoundingBoxes are {format_name}; convert them to XYXY")
    values = as_array(boxes, "boxes").astype(np.float64)
    if values.shape == (0,):
        return values.reshape(0, 4)
    if values.ndim not in (1, 2) or values.shape[-1] not in (2, 4):
        raise ValueError(f"boxes has shape {values.shape}; expected (N, 4) as xyxy in pixels, or (N, 2) for points")
    rows = np.atleast_2d(values)
    start, end = rows[:, :2], rows[:, -2:]
    faults = {
        "are not finite": ~np.isfinite(rows),
        "end before they start; if they are xywh, convert them to xyxy": end < start,
        f"lie outside the {size.width}×{size.height} image; size is (width, height)": (start > size) | (end < 0),
    }
    for fault, found in faults.items():
        if found.any():
            raise ValueError(f"boxes {abridge(np.flatnonzero(found.any(axis=1)).tolist())} (by index) {fault}")
    if rows.shape[1] == 4 and min(size) > 8 and rows.max(initial=0) <= 1 and (rows % 1).any():
        raise ValueError("every box lies within 0-1, but boxes are in pixels; multiply fractions by the image's size")
    return np.asarray(rows.clip(0, np.resize(size, rows.shape[1])))
