"""Drawing masks and label maps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from toolkit._base.arguments import as_integer
from toolkit.vision._inputs import PendingWarnings, is_collection, to_builtin
from toolkit.vision._overlays.coco_masks import decode_coco
from toolkit.vision._overlays.fit import read_fit
from toolkit.vision._overlays.legend import Legend, read_legend, read_threshold
from toolkit.vision._overlays.mask_labels import label_masks
from toolkit.vision._overlays.mask_layers import LabelMap, Layers, stack_layers
from toolkit.vision._overlays.mask_values import as_label_map, default_threshold, is_binary, read_masks, undo_to_tensor
from toolkit.vision._overlays.results import read_result
from toolkit.vision._pictures.canvas import (
    as_kind_of,
    composite,
    from_palette,
    line_width,
    new_canvas,
    read_opacity,
    text_size,
)
from toolkit.vision._pictures.levels import Normalisation
from toolkit.vision._text.renderer import TextRenderer
from toolkit.vision._types import (
    Array,
    Colour,
    ColoursLike,
    FilePath,
    LabelsLike,
    MasksLike,
    NamesLike,
    NumbersLike,
    Pixels,
    ResultLike,
    ScoresLike,
    size_of,
)

if TYPE_CHECKING:
    from toolkit.vision._types import ImageT

_BAND = 64  # rows painted at once; few enough to stay in the CPU's cache, which halves the time at 1080p


def draw_masks(
    image: ImageT | FilePath,
    masks: MasksLike | ResultLike,
    labels: LabelsLike | None = None,
    scores: ScoresLike | None = None,
    *,
    names: NamesLike | None = None,
    colors: ColoursLike | None = None,
    opacity: float = 0.5,
    ignore: int | Iterable[int] | None = None,
    threshold: float | None = None,
    min_score: float | None = None,
    width: int | None = None,
    font: FilePath | None = None,
    font_size: int | None = None,
    mean: NumbersLike | None = None,
    std: NumbersLike | None = None,
    fit: str | None = None,
) -> ImageT:
    """Tint, outline and label masks on a copy of an image, with small masks over large ones.

    >>> import numpy as np
    >>> label_map = np.array([[0, 1], [255, 1]])
    >>> drawn = draw_masks(np.zeros((240, 320, 3)), label_map, names=["sky", "tree"], ignore=255)
    >>> drawn[180, 80].tolist()
    [0, 0, 0]

    Args:
        image: As in `draw_boxes`, like every argument that is not listed here.
        masks: One mask or a stack, as booleans, probabilities or logits; one map of class ids, also as a PIL image or
            a file; COCO's run-length masks or polygons; a result dict with `masks`, or with `segmentation` and
            `segments_info`; or a list of records from COCO, SAM or a transformers pipeline.
            Any resolution is resized to the image's.
        labels: One for each mask of a stack, like `scores`. The classes of a label map are labelled by `names`.
        opacity: Of the tint, from 0 to 1. Outlines are opaque, and `width=0` leaves them out.
        ignore: A class id, or several, to leave clear. Negative ids in a label map always are.
        threshold: The value above which a pixel is in its mask. By default 0.5 for values within 0-1, 127.5 for a
            0/255 mask, and otherwise 0.
        fit: How the image was made into the model's input, if the masks have another aspect ratio: `stretch`,
            `letterbox` (padded on both sides) or `pad` (at the right and bottom). Without it they are stretched, with
            a warning.

    Returns:
        The kind of image that `draw_boxes` returns.

    Raises:
        ValueError: The masks are not those of one image, or the labels, scores, names or colours do not suit them.
        TypeError, OSError: As in `draw_boxes`.
    """
    with PendingWarnings() as pending:
        canvas = new_canvas(image, Normalisation.read(mean, std), pending)
        size = size_of(canvas)
        width = line_width(canvas, width, least=0)
        alpha = read_opacity(opacity)
        ignored = _read_ignored(ignore)
        threshold = None if threshold is None else read_threshold("threshold", threshold)
        renderer = TextRenderer(font, text_size(canvas, font_size), pending)

        result = read_result(masks, "masks", size, pending, labels=labels, scores=scores)
        labels, scores, segments = result["labels"], result["scores"], result.get("ids")
        values = decode_coco(result["masks"], size, pending, in_records="are_instances" in result)
        if values is None:
            has_classes = segments is not None or names is not None or bool(ignored - {0})
            values = read_masks(result["masks"], size, has_classes=has_classes)
        values = undo_to_tensor(values) if threshold is None else values
        frame = read_fit(fit, values, size, pending)
        if segments is None:
            # `ignore=0` clears the background of a mask too, so it does not make grey edges class ids.
            ignores_classes = ignore is not None and (ignored != {0} or is_binary(values))
            expects_classes = labels is None and scores is None and (names is not None or ignores_classes)
        else:
            expects_classes = values.ndim == 2
        plane = as_label_map(values, pending, expected=expects_classes) if threshold is None else None

        if plane is None:
            stack = values.reshape(-1, *values.shape[-2:])
            legend = read_legend(len(stack), "masks", labels, scores, names, colors, ignored)
            if names is not None and labels is None and len(stack) > 1:
                advice = "pass labels=, or for a semantic model's logits pass logits.argmax(0)"
                pending.add("names", f"names was not used, since these {len(stack)} masks have no labels; {advice}")
            threshold = default_threshold(stack, pending) if threshold is None else threshold
            layers = stack_layers(stack, legend.indices_to_draw(min_score), threshold, frame)
        else:
            label_map = LabelMap(plane, frame)
            if segments is None:
                ids = [class_id for class_id in label_map.ids if class_id >= 0 and class_id not in ignored]
                legend = _legend_of_classes(ids, labels, scores, names, colors)
            else:
                ids = segments
                legend = read_legend(len(ids), "segments", labels, scores, names, colors, ignored)
            layers = label_map.layers(ids, legend.indices_to_draw(min_score))

        _paint_layers(canvas, layers, legend.colours, alpha, width, side_by_side=plane is not None)
        label_masks(canvas, layers, legend, renderer)
    return as_kind_of(image, canvas)


def _read_ignored(ignore: object) -> set[int]:
    given = [] if ignore is None else to_builtin(ignore)
    ids = [as_integer(item) for item in (given if is_collection(given) else [given])]
    if None in ids:
        raise TypeError(f"ignore is {ignore!r}; expected a class id, or a list of them")
    return {class_id for class_id in ids if class_id is not None}


def _legend_of_classes(
    ids: list[int], labels: object, scores: object, names: NamesLike | None, colors: ColoursLike | None
) -> Legend:
    if labels is not None or scores is not None:
        raise ValueError(
            "masks is a map of class ids, which takes no labels or scores; pass names= to label its classes, "
            "or pass boolean masks"
        )
    palette = to_builtin(colors)
    if isinstance(palette, list | tuple) and palette and not isinstance(palette[0], int | float):
        colors = dict(enumerate(palette))  # a palette goes by class id, whichever classes this picture holds
    legend = read_legend(len(ids), "classes", ids, None, names, colors)
    return legend if names is not None else Legend([None] * len(ids), legend.scores, legend.colours)


def _paint_layers(
    canvas: Pixels, layers: Layers, colours: Sequence[Colour], alpha: int, width: int, side_by_side: bool
) -> None:
    """Outline a mask where it meets a lower layer. Classes lie `side_by_side`, so both sides of a border get one."""
    tints = [(0, 0, 0, 0), *((*colours[index], alpha) for index in layers.order)]
    edges = [(0, 0, 0, 0), *((*colours[index], 255) for index in layers.order)]
    palette = np.array(tints + edges, np.uint8)
    first_edge = np.min_scalar_type(len(palette) - 1).type(len(tints))
    padded = np.pad(layers.depths, width)
    for top in range(0, len(canvas), _BAND):
        columns = np.flatnonzero(layers.depths[top : top + _BAND].any(axis=0))
        if not columns.size:
            continue
        left, right = columns[0], columns[-1] + 1
        depths = layers.depths[top : top + _BAND, left:right]
        surroundings = padded[top : top + _BAND + 2 * width, left : right + 2 * width]
        is_edge = _filter(surroundings, width, np.minimum) != depths
        if side_by_side:
            is_edge |= _filter(surroundings, width, np.maximum) != depths
        composite(canvas[top : top + _BAND, left:right], from_palette(depths + is_edge * first_edge, palette))


def _filter(values: Array, reach: int, pick: Callable[[Array, Array], Array]) -> Array:
    """A min or max filter over a square of radius `reach`. The result lacks a border of that width."""
    covered = 1
    while covered < 2 * reach + 1:  # each step at most doubles the side of the square
        step = min(covered, 2 * reach + 1 - covered)
        values = pick(values[step:], values[:-step])
        values = pick(values[:, step:], values[:, :-step])
        covered += step
    return values
