"""The layout that `image_grid` and `show` share: the cell, the rows and columns, and the captions."""

import math
from collections.abc import Sequence

from toolkit._base.arguments import check_integer
from toolkit.vision._inputs import one_for_each
from toolkit.vision._types import Size


def median_size(sizes: Sequence[Size]) -> Size:
    """The median width and height, so that one outlier neither shrinks nor inflates the rest."""
    widths, heights = zip(*sizes, strict=True)
    middle = len(sizes) // 2
    return Size(sorted(widths)[middle], sorted(heights)[middle])


def count_columns(count: int, columns: int | None, cell: Size) -> int:
    """As many columns as rows unless they are given, or the cells are strips."""
    if columns is not None:
        return min(check_integer("columns", columns), count)
    tallness = cell.height / cell.width
    is_strip = not 0.5 <= tallness <= 2
    columns = math.ceil(math.sqrt(count * tallness if is_strip else count))
    rows = math.ceil(count / columns)
    return math.ceil(count / rows)  # the fewest that need no further row


def most_lines_by_row(captions: Sequence[Sequence[str]], columns: int) -> list[int]:
    """For each row of images, the number of lines in its longest caption."""
    line_counts = [len(lines) for lines in captions]
    return [max(line_counts[start : start + columns]) for start in range(0, len(captions), columns)]


def read_captions(captions: object, count: int) -> list[str]:
    return [_caption(item) for item in one_for_each(captions, "captions", count, "images")]


def _caption(item: object) -> str:
    if item is None:
        return ""
    return f"{item:g}" if isinstance(item, float) else str(item)
