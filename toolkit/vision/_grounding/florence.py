"""Florence-2's runs of location tokens.

The model writes boxes, OCR quadrilaterals and polygons alike, as a label and then a run of x and y. Its processor is
told the task. We are not, so we use geometry: every box ends below and to the right of its start, whereas an outline
must turn back to close. Read four numbers at a time, an outline therefore gives reversed boxes.
"""

import re
from collections.abc import Iterator, Sequence

from toolkit.vision._grounding.syntax import CUT_OR_MALFORMED, FOREIGN, STRAY, Entry, Mention, by_label

_RUN = re.compile(r"(?:<poly>)?(?:<loc_[0-9]*>? ?|<sep>)+")
_TOKEN = re.compile(r"<loc_([0-9]{1,4})>")
_SPECIAL_TOKEN = re.compile(r"</?s>|<pad>|</poly>")


class LocationRuns:
    writes_boxes = True
    writes_points = False

    def read(self, text: str) -> Iterator[Mention]:
        runs = [(run, [float(number) for number in _TOKEN.findall(run[0])]) for run in _RUN.finditer(text)]
        is_ocr = any(_is_quadrilateral(numbers) for _, numbers in runs)
        end = 0
        for run, numbers in runs:
            prose, _, line = _SPECIAL_TOKEN.sub("", text[end : run.start()]).rstrip().rpartition("\n")
            label, end = line.strip("\ufeff \t") or None, run.end()
            yield from _strays(prose)
            boxes = _in_fours(numbers)
            is_malformed = run[0].count("<loc_") != len(numbers)
            if "<poly>" in run[0] or "<sep>" in run[0] or (len(boxes) > 2 and _is_outline(boxes)):
                yield Mention(run[0], fault="a polygon, which is not read")
            elif is_ocr and len(numbers) == 8:
                xs, ys = numbers[0::2], numbers[1::2]
                yield Mention(run[0], label, [min(xs), min(ys), max(xs), max(ys)])
            elif is_ocr or (end < len(text) and (is_malformed or len(numbers) % 4)):
                yield Mention(run[0], fault=CUT_OR_MALFORMED)  # a token is missing, and any box may be out of step
            else:
                yield from (Mention(_tokens([f"{number:g}" for number in box]), label, box) for box in boxes)
                if is_malformed or len(numbers) % 4:
                    yield Mention(run[0], fault=CUT_OR_MALFORMED)
        yield from _strays(text[end:])

    def write(self, entries: Sequence[Entry]) -> str:
        return "".join((label or "") + "".join(map(_tokens, boxes)) for label, boxes in by_label(entries))


def _tokens(numbers: Sequence[str]) -> str:
    return "".join(f"<loc_{number}>" for number in numbers)


def _strays(text: str) -> list[Mention]:
    return [Mention(stray, fault=FOREIGN) for stray in re.findall(STRAY, text)]


def _in_fours(numbers: list[float]) -> list[list[float]]:
    return [numbers[start : start + 4] for start in range(0, len(numbers) - 3, 4)]


def _count_reversed(boxes: list[list[float]]) -> int:
    return sum(right < left or bottom < top for left, top, right, bottom in boxes)


def _is_outline(boxes: list[list[float]]) -> bool:
    """One reversed box among many is the model's mistake, and does not make the rest a polygon."""
    return _count_reversed(boxes) >= max(2, len(boxes) / 3)


def _is_quadrilateral(numbers: list[float]) -> bool:
    """Whether these are four corners, of which the first two and the last two make sides that run opposite ways."""
    if len(numbers) != 8 or not _count_reversed(_in_fours(numbers)):
        return False
    x1, y1, x2, y2, x3, y3, x4, y4 = numbers
    return (x2 - x1) * (x4 - x3) + (y2 - y1) * (y4 - y3) < 0
