"""Tiling images into one."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TypeVar

import numpy as np
from PIL import Image

from toolkit._base.arguments import check_integer
from toolkit.vision._colours import BLACK, WHITE
from toolkit.vision._grids.layout import count_columns, median_size, most_lines_by_row, read_captions
from toolkit.vision._inputs import PendingWarnings, to_builtin
from toolkit.vision._pictures.images import are_in_memory, pixels_to_pil, read_images
from toolkit.vision._pictures.levels import Normalisation
from toolkit.vision._text.renderer import TextRenderer
from toolkit.vision._types import FilePath, ImageLike, LabelsLike, NumbersLike, Pixels, Size, size_of

T = TypeVar("T")

_CAPTIONED_WIDTH = 96  # pixels; a narrower cell has no room for a word or two
_MOST_PIXELS = 64_000_000  # under the size at which Pillow warns of a decompression bomb


def image_grid(
    images: ImageLike | Iterable[ImageLike] | None = None,
    captions: LabelsLike | None = None,
    cols: int | None = None,
    resize: int | None = None,
    *,
    rows: int | None = None,
    columns: int | None = None,
    cell_size: int | tuple[int, int] | None = None,
    padding: int | None = None,
    mean: NumbersLike | None = None,
    std: NumbersLike | None = None,
    font: FilePath | None = None,
    font_size: int | None = None,
    imgs: ImageLike | Iterable[ImageLike] | None = None,
) -> Image.Image:
    """Tile a batch, or any iterable of images, into one RGB PIL image.

    >>> import numpy as np
    >>> image_grid(np.zeros((6, 3, 32, 32)), padding=0).size
    (96, 64)
    >>> image_grid(np.zeros((6, 3, 32, 32)), 3, 2).size  # rows and cols, as in the pasted helper
    (64, 96)

    Args:
        images: Each is whatever `to_pil` takes, with its `mean` and `std`. Sizes, modes and ranges may differ.
        captions: One for each image, or None to skip one. A caption wraps to three lines, and is then shortened.
            A number in this place, with `cols` after it, is `rows`.
        cols: With `rows`, the exact shape of the grid; cells that are left over stay white. Either may be left out.
        resize: diffusers' name for `cell_size`.
        rows: See `cols`.
        columns: The most images in a row. By default, about as many as there are rows.
        cell_size: A side, or a width and height, in pixels. Each image is scaled to fit and keeps its aspect ratio.
            By default, the median size of the images, enlarged if captions need the room.
        padding: White pixels between the cells and around them: 2 by default, or 0 with `rows` or `cols`.
        font: A font file for the captions. `font_size` follows the size of the cells unless given.
        imgs: The pasted helper's name for `images`.

    Returns:
        A new RGB image, with the pictures in rows from the top left.

    Raises:
        ValueError: There are no images, they do not fit `rows` and `cols`, or the captions differ from them in number.
        TypeError, OSError: An image cannot be read, as in `to_pil`, or the font cannot be opened.
    """
    images, cell_size = _either(images=images, imgs=imgs), _either(cell_size=cell_size, resize=resize)
    if cols is not None and rows is None and isinstance(to_builtin(captions), int | float):
        rows, captions = check_integer("rows", captions), None
    is_exact = rows is not None or cols is not None
    columns = _either(columns=columns, cols=cols)
    with PendingWarnings() as pending:
        padding = check_integer("padding", (0 if is_exact else 2) if padding is None else padding, least=0)
        cell = None if cell_size is None else _read_cell(cell_size)
        arriving = read_images(images, Normalisation.read(mean, std), pending)
        pictures, sizes = _gather(arriving, cell, math.inf if are_in_memory(images) else 1.5 * _MOST_PIXELS)
        if isinstance(captions, int) and len(pictures) > 1:
            raise ValueError(f"got the number {captions} in place of captions; pass it as rows= or cols=")
        texts = read_captions(captions, len(pictures))
        cell = cell or _default_cell(sizes, any(texts))
        if is_exact:
            rows, columns = _read_shape(len(pictures), rows, columns)
            texts += [""] * (rows * columns - len(texts))
        else:
            columns = count_columns(len(pictures), columns, cell)
        if font_size is None:
            font_size = round(10 + cell.width / 50)
        renderer = TextRenderer(font, font_size, pending)
        for index, size in enumerate(sizes):  # in place, so that each picture is freed before the grid is made
            pictures[index] = _fit(pictures[index], size, cell)
        grid = _tile(pictures, texts, renderer, cell, columns, padding)
        pictures.clear()  # to make room for Pillow's copy of the grid
        return pixels_to_pil(grid)


def _either(**spellings: T | None) -> T | None:
    """The value of an argument that has two names."""
    given = [value for value in spellings.values() if value is not None]
    if len(given) > 1:
        raise TypeError(f"got both {' and '.join(spellings)}, which mean the same; pass one")
    return given[0] if given else None


def _read_shape(count: int, rows: int | None, columns: int | None) -> tuple[int, int]:
    if columns is None:
        columns = math.ceil(count / check_integer("rows", rows))
    columns = check_integer("cols", columns)
    rows = math.ceil(count / columns) if rows is None else check_integer("rows", rows)
    if rows * columns < count:
        raise ValueError(f"{count} images do not fit in {rows} rows of {columns}; give only one of rows= and cols=")
    return rows, columns


def _gather(arriving: Iterable[Pixels], cell: Size | None, most_held: float) -> tuple[list[Pixels], list[Size]]:
    """The pictures and their original sizes. They are shrunk as they arrive, to bound memory.

    Without a given cell, n pictures get cells of at most `_MOST_PIXELS / n`, however many follow, so shrinking them to
    that costs no resolution. It is done only when they pass `most_held` pixels in all, so that it is done seldom.
    """
    pictures: list[Pixels] = []
    sizes: list[Size] = []
    allowance, held = math.inf, 0  # in pixels: for each picture, and in all
    for picture in arriving:
        size = size_of(picture)
        sizes.append(size)
        if cell:
            pictures.append(_fit(picture, size, cell))
            continue
        pictures.append(picture if allowance == math.inf else _shrink(picture, allowance))
        held += pictures[-1].size // 3
        if held > most_held and len(pictures) > 1:
            allowance = _MOST_PIXELS / len(pictures)
            for index, kept in enumerate(pictures):
                pictures[index] = _shrink(kept, allowance)
            held = sum(kept.size // 3 for kept in pictures)
    return pictures, sizes


def _tile(
    pictures: list[Pixels], texts: list[str], renderer: TextRenderer, cell: Size, columns: int, padding: int
) -> Pixels:
    gap = renderer.size // 4
    captions = [renderer.wrap(text, cell.width - gap) if text else [] for text in texts]
    row_tops = [padding]
    for line_count in most_lines_by_row(captions, columns):
        caption_height = line_count * renderer.height + 2 * gap if line_count else 0
        row_tops.append(row_tops[-1] + cell.height + caption_height + padding)
    grid = _blank(columns * (cell.width + padding) + padding, row_tops[-1], like=pictures[0])
    for index, tile in enumerate(pictures):
        row, column = divmod(index, columns)
        left, top = padding + column * (cell.width + padding), row_tops[row]
        height, width, _ = tile.shape
        x, y = left + (cell.width - width) // 2, top + (cell.height - height) // 2
        grid[y : y + height, x : x + width] = tile
        for number, line in enumerate(captions[index]):
            beneath = grid[top + cell.height + gap :, left : left + cell.width]
            indent = max(cell.width - renderer.width(line), 0) // 2
            renderer.write(beneath, line, indent, number * renderer.height, BLACK, WHITE)
    return grid


def _default_cell(sizes: list[Size], captioned: bool) -> Size:
    width, height = median_size(sizes)
    if captioned:
        # A whole factor keeps pixels square. An upright strip gets margins instead, or it would become very tall.
        zoom = math.ceil(_CAPTIONED_WIDTH / max(width, height / 4))
        width, height = max(width * zoom, _CAPTIONED_WIDTH), height * zoom
    total_pixels = len(sizes) * width * height
    if len(sizes) == 1 or total_pixels <= _MOST_PIXELS:
        return Size(width, height)
    factor = math.sqrt(_MOST_PIXELS / total_pixels)
    return Size(max(int(width * factor), 1), max(int(height * factor), 1))


def _read_cell(cell_size: int | tuple[int, int]) -> Size:
    sides = cell_size if isinstance(cell_size, tuple | list) else (cell_size, cell_size)
    if len(sides) != 2:
        raise ValueError(f"cell_size must be one side, or a width and a height; got {cell_size!r}")
    return Size(*(check_integer("cell_size", side) for side in sides))


def _blank(width: int, height: int, like: Pixels) -> Pixels:
    """A white HWC grid in the memory order of `like`, so that pasting is a plain copy."""
    *_, channel_stride = like.strides
    if channel_stride == 1:
        return np.full((height, width, 3), 255, np.uint8)
    return np.full((3, height, width), 255, np.uint8).transpose(1, 2, 0)


def _fit(picture: Pixels, original_size: Size, cell: Size) -> Pixels:
    if original_size == cell and picture.shape[1::-1] == cell:
        return picture
    factor = min(cell.width / original_size.width, cell.height / original_size.height)
    # An enlarged thumbnail shows its pixels as squares, since smoothing would suggest detail that is not there.
    return _resize(
        picture, original_size, factor, Image.Resampling.NEAREST if factor >= 2 else Image.Resampling.LANCZOS
    )


def _shrink(picture: Pixels, most_pixels: float) -> Pixels:
    """A picture may be shrunk several times before it is fitted, so the filter is one that takes half the time."""
    size = size_of(picture)
    factor = min(math.sqrt(most_pixels / (size.width * size.height)), 1)
    return _resize(picture, size, factor, Image.Resampling.HAMMING)


def _resize(picture: Pixels, original_size: Size, factor: float, resampling: Image.Resampling) -> Pixels:
    """`picture` at `factor` times its true size, whether or not it has been shrunk since."""
    size = max(round(original_size.width * factor), 1), max(round(original_size.height * factor), 1)
    if size == size_of(picture):
        return picture
    return np.asarray(pixels_to_pil(picture).resize(size, resampling, reducing_gap=2))  # as in Pillow's `thumbnail`
