"""Drawing labelled boxes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from toolkit._base.arguments import check_integer
from toolkit.vision import _paint
from toolkit.vision._colours import BLACK, read_colours
from toolkit.vision._inputs import PendingWarnings
from toolkit.vision._overlays.box_shapes import Boxes, read_boxes
from toolkit.vision._overlays.legend import read_legend
from toolkit.vision._overlays.results import read_result
from toolkit.vision._pictures.canvas import as_kind_of, as_tensor, line_width, new_canvas, text_size
from toolkit.vision._pictures.levels import Normalisation
from toolkit.vision._text.labels import draw_labels, read_labels
from toolkit.vision._text.renderer import TextRenderer
from toolkit.vision._types import (
    Colour,
    ColoursLike,
    FilePath,
    ImageLike,
    LabelsLike,
    NamesLike,
    NumbersLike,
    Pixels,
    ResultLike,
    ScaleLike,
    ScoresLike,
    size_of,
)

if TYPE_CHECKING:
    import torch

    from toolkit.vision._types import ImageT


def draw_boxes(
    image: ImageT | FilePath,
    boxes: NumbersLike | ResultLike,
    labels: LabelsLike | None = None,
    scores: ScoresLike | None = None,
    *,
    format: str | None = None,
    scale: ScaleLike | None = None,
    colors: ColoursLike | None = None,
    width: int | None = None,
    fill: bool = False,
    font: FilePath | None = None,
    font_size: int | None = None,
    mean: NumbersLike | None = None,
    std: NumbersLike | None = None,
    names: NamesLike | None = None,
    min_score: float | None = None,
    dashed: bool = False,
    angles: str | None = None,
) -> ImageT:
    """Draw labelled boxes on a copy of an image.

    >>> import numpy as np
    >>> image = np.zeros((240, 320, 3))
    >>> drawn = draw_boxes(image, [[0.5, 0.5, 0.4, 0.6]], ["cat"], [0.93], format="cxcywh", scale=1)
    >>> drawn.shape, drawn.dtype.name
    ((240, 320, 3), 'uint8')

    Args:
        image: Whatever `to_pil` takes, with its `mean` and `std`.
        boxes: One box or any number, as a list, array, tensor or torchvision `BoundingBoxes`; a detector's
            result dict or DETR's target; or a list of records from COCO, SAM or a transformers pipeline. Their
            labels, scores and format are used unless you pass your own.
        labels: A string or class id for each box.
        scores: A number for each box, written after its label.
        format: `xyxy` (the default), `xywh`, `cxcywh` or `yxyx`; or, rotated, `xywhr`, `cxcywhr` or `xyxyxyxy`.
        scale: The coordinate of the image's far edges, such as 1 or 1000, or the (width, height) of the resized
            frame that the boxes were found in. Without it, coordinates are pixels.
        colors: One colour, one for each box, or a mapping from labels. By default each label has its own.
        width: Of the lines, in pixels. Like `font_size`, it follows the size of the image unless given.
        fill: Whether to tint the inside of each box.
        font: A font file. Characters that it lacks come from the installed fonts.
        font_size: In pixels.
        names: What to write for each class id: a list, or a mapping such as `id2label`. The classes then get
            colours that are far apart.
        min_score: Boxes with a lower score are left out.
        dashed: Whether the outlines are dashed, as for ground truth under predictions.
        angles: The unit and direction of `xywhr` and `cxcywhr`: `degrees-ccw` (the default, as in torchvision),
            `degrees-cw`, `radians-ccw` or `radians-cw` (as in Ultralytics, whose boxes are `cxcywhr`).

    Returns:
        uint8 RGB: a PIL image for a PIL image or a path, HWC for an array, and CHW on the CPU for a tensor.

    Raises:
        ValueError: The boxes do not suit their format, or the labels, scores or colours differ from them in number.
        TypeError: An argument is of a kind that cannot be read.
        OSError: The image or the font cannot be opened.
    """
    with PendingWarnings() as pending:
        canvas = new_canvas(image, Normalisation.read(mean, std), pending)
        width = line_width(canvas, width)
        renderer = TextRenderer(font, text_size(canvas, font_size), pending)
        size = size_of(canvas)
        result = read_result(boxes, "boxes", size, pending, labels=labels, scores=scores, format=format, scale=scale)
        shapes = read_boxes(result["boxes"], result["format"], angles, result["scale"], size, pending)
        legend = read_legend(shapes.count, "boxes", result["labels"], result["scores"], names, colors)
        shapes = shapes.select(legend.indices_to_draw(min_score), size, pending)
        _draw_shapes(canvas, shapes, legend.colours, width, fill, dashed)
        legend.write(canvas, shapes.anchors(), shapes.rectangles.values(), renderer)
    return as_kind_of(image, canvas)


def draw_bounding_boxes(
    image: ImageLike,
    boxes: NumbersLike,
    labels: LabelsLike | None = None,
    colors: ColoursLike | None = None,
    fill: bool | None = False,
    width: int = 1,
    font: FilePath | None = None,
    font_size: int | None = None,
    label_colors: ColoursLike | None = None,
    label_background_colors: ColoursLike | None = None,
    fill_labels: bool = False,
    *,
    format: str | None = None,
    scale: ScaleLike | None = None,
    mean: NumbersLike | None = None,
    std: NumbersLike | None = None,
    angles: str | None = None,
) -> torch.Tensor:
    """Draw boxes with the arguments of torchvision's function, and return a uint8 CHW tensor.

    >>> from PIL import Image
    >>> draw_bounding_boxes(Image.new("RGB", (64, 48)), [[8, 8, 40, 30]], colors="red", width=2)[:, 8, 8]
    tensor([255,   0,   0], dtype=torch.uint8)

    Outlines and fills are torchvision's, pixel for pixel. Labels are placed as in `draw_boxes`.

    Args:
        image: As in `draw_boxes`, like every argument that is not listed here.
        label_colors: Of the text. By default that is the colour of its box, or black with `fill_labels`.
        label_background_colors: Of the backgrounds that `fill_labels` draws. By default each has the colour of its box.
        fill_labels: Whether to fill the background of each label.

    Returns:
        A uint8 RGB tensor on the CPU, as CHW, whatever kind of image came in.

    Raises:
        ValueError, TypeError, OSError: As in `draw_boxes`.
    """
    with PendingWarnings() as pending:
        canvas = new_canvas(image, Normalisation.read(mean, std), pending)
        width = check_integer("width", width, least=0)
        renderer = TextRenderer(font, text_size(canvas, font_size), pending)
        shapes = read_boxes(boxes, format, angles, scale, size_of(canvas), pending, overhang=width)
        shapes = shapes.select(range(shapes.count), size_of(canvas), pending)
        names = read_labels(labels, shapes.count, "boxes")
        colours = read_colours(colors, names)
        text_colours = [BLACK] * shapes.count if fill_labels else colours
        if label_colors is not None:
            text_colours = read_colours(label_colors, names, "label_colors")
        backgrounds = colours if fill_labels else None
        if fill_labels and label_background_colors is not None:
            backgrounds = read_colours(label_background_colors, names, "label_background_colors")
        no_scores = [None] * shapes.count
        _draw_shapes(canvas, shapes, colours, width, bool(fill))
        draw_labels(
            canvas, shapes.anchors(), shapes.rectangles.values(), names, no_scores, renderer, text_colours, backgrounds
        )
    return as_tensor(canvas)


def _draw_shapes(
    canvas: Pixels, shapes: Boxes, colours: Sequence[Colour], width: int, fill: bool, dashed: bool = False
) -> None:
    coloured = [(rectangle, colours[i]) for i, rectangle in shapes.rectangles.items()]
    _paint.rectangles(canvas, coloured, 0 if dashed else width, fill)
    if dashed:
        for rectangle, colour in coloured:
            _paint.dashed_rectangle(canvas, rectangle, colour, width)
    for i, polygon in shapes.polygons.items():
        if fill:
            _paint.fill_polygon(canvas, polygon, colours[i])
        if width:
            segments = _paint.outline(polygon, width, dashed)
            _paint.lines(canvas, segments, [colours[i]] * len(segments), width)
