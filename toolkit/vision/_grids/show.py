"""Laying images out in a matplotlib figure."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from toolkit.vision._grids.layout import count_columns, median_size, most_lines_by_row, read_captions
from toolkit.vision._inputs import PendingWarnings
from toolkit.vision._pictures.images import read_images
from toolkit.vision._pictures.levels import Normalisation
from toolkit.vision._text.fonts import Font
from toolkit.vision._text.renderer import TextRenderer
from toolkit.vision._types import FilePath, ImageLike, LabelsLike, NumbersLike, Size, size_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Lengths are in inches.
_PAGE = 12
_SMALLEST_CELL, _USUAL_CELL, _LARGEST_CELL = 1.4, 5, 8
_GAP = 0.1
_PIXELS_PER_INCH = 100  # matplotlib's default
_MOST_IN_ONE_ROW = 5
_CAPTION_POINTS = 10
_MEASURING_DPI = 288  # fine enough that hinting does not skew the width of a caption


def show(
    imgs: ImageLike | Iterable[ImageLike],
    captions: LabelsLike | None = None,
    *,
    columns: int | None = None,
    mean: NumbersLike | None = None,
    std: NumbersLike | None = None,
    font: FilePath | None = None,
) -> Figure:
    """Lay one image or many out in a new pyplot figure, and return it.

    >>> import matplotlib.pyplot as plt, numpy as np
    >>> figure = show(np.zeros((2, 3, 32, 32)), ["before", "after"])
    >>> [axes.get_title() for axes in figure.axes]
    ['before', 'after']
    >>> plt.close(figure)

    Args:
        imgs: As the images of `image_grid`, like every argument that is not listed here.
        columns: By default up to five images stand in a row; more wrap, and the figure grows to keep them readable.

    Returns:
        The figure. A notebook displays it; a script calls `plt.show()` or `figure.savefig(...)`.

    Raises:
        ValueError, TypeError, OSError: As in `image_grid`.
    """
    with PendingWarnings() as pending:
        pictures = list(read_images(imgs, Normalisation.read(mean, std), pending))
        count, size = len(pictures), median_size([size_of(picture) for picture in pictures])
        if columns is None and count <= _MOST_IN_ONE_ROW and size.width <= 2 * size.height:
            columns = count
        columns = count_columns(count, columns, size)
        width, height = _cell_inches(size, columns)
        renderer = TextRenderer(font, _CAPTION_POINTS * _MEASURING_DPI // 72, pending)
        wrapped = [renderer.wrap(text, int(width * _MEASURING_DPI)) for text in read_captions(captions, count)]
        fonts = [renderer.font]
        for line in itertools.chain.from_iterable(wrapped):
            fonts += renderer.fonts(line)

    import matplotlib.pyplot as plt

    from toolkit.vision._grids.figure import ShownOnceFigure, add_picture

    typeface = _typeface(fonts, chosen=font is not None)
    row_tops = [_GAP]
    for line_count in most_lines_by_row(wrapped, columns):
        caption_height = (line_count * 1.3 + 0.5) * _CAPTION_POINTS / 72 if line_count else 0
        row_tops.append(row_tops[-1] + (height + _GAP + caption_height))
    page_width, page_height = _GAP + columns * (width + _GAP), row_tops[-1]
    figure = plt.figure(figsize=(page_width, page_height), layout="none", FigureClass=ShownOnceFigure)
    for i, picture in enumerate(pictures):
        row, column = divmod(i, columns)
        left = _GAP + column * (width + _GAP)
        bottom = page_height - row_tops[row] - height
        axes = figure.add_axes((left / page_width, bottom / page_height, width / page_width, height / page_height))
        add_picture(axes, picture)
        axes.set(xticks=[], yticks=[], frame_on=False)
        caption = "\n".join(wrapped[i])
        axes.set_title(caption, y=0, pad=-4, va="top", size=_CAPTION_POINTS, parse_math=False, usetex=False, **typeface)
    return figure


def _cell_inches(size: Size, columns: int) -> tuple[float, float]:
    """The width and height of a cell that divide the page evenly, within readable bounds."""
    tallness = size.height / size.width
    side = min(max(size.height / _PIXELS_PER_INCH, _USUAL_CELL), _LARGEST_CELL)  # a large image has fine detail to show
    widest = side / tallness if tallness > 1 else min(side / tallness**0.5, _PAGE)
    width = max(min(_PAGE / columns, widest), _SMALLEST_CELL)
    return width, min(width * tallness, _PAGE)


def _typeface(fonts: list[Font], chosen: bool) -> dict[str, Any]:
    """Text properties that select these files: the first if it was `chosen`, or else behind the user's own style."""
    from matplotlib import rcParams
    from matplotlib.font_manager import fontManager, get_font, ttfFontProperty

    files = [font for font in dict.fromkeys(fonts) if font]
    for file in {*files} - {entry.fname for entry in fontManager.ttflist}:
        fontManager.addfont(file)  # matplotlib's cached list misses the fonts installed since
    faces = [ttfFontProperty(get_font(file)) for file in files]
    families = [face.name for face in faces]
    if chosen:
        return {"family": families, "weight": faces[0].weight, "style": faces[0].style, "stretch": faces[0].stretch}
    return {"family": [*rcParams["font.family"], *families]}
