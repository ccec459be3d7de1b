"""Finding where the label of each mask belongs."""

import math

import numpy as np

from toolkit.vision._overlays.legend import Legend
from toolkit.vision._overlays.mask_layers import Layers
from toolkit.vision._text.renderer import TextRenderer
from toolkit.vision._types import Array, Pixels, Rectangle


def label_masks(canvas: Pixels, layers: Layers, legend: Legend, renderer: TextRenderer) -> None:
    """A label lies on its mask, unless it would hide much of it. Then it goes beside the mask, as for a box."""
    anchors: dict[int, Rectangle] = {}
    centred = set()
    for depth, index in enumerate(layers.order, 1):
        label, score = legend.labels[index], legend.scores[index]
        if label is None and score is None:
            continue
        (rows, columns), with_hidden_parts = layers.region(index)
        visible = layers.depths[rows, columns] == depth
        pixels = visible if visible.any() else with_hidden_parts
        area = int(np.count_nonzero(pixels))
        x, y = _innermost(pixels, area)
        x, y = x + columns.start, y + rows.start
        characters = len(str(label or "")) + (0 if score is None else len(" 0.00"))
        label_area = 0.6 * renderer.size * (characters + 1) * renderer.height  # a letter is about 0.6 em wide
        if area > 2 * label_area:
            anchors[index] = (x, y, x, y)
            centred.add(index)
        else:
            reach = math.ceil(0.6 * math.sqrt(area))  # a little over the radius of a disc of this area
            left, right = max(x - reach, columns.start), min(x + reach, columns.stop - 1)
            top, bottom = max(y - reach, rows.start), min(y + reach, rows.stop - 1)
            anchors[index] = (left, top, right, bottom)
    small_masks = [anchor for index, anchor in anchors.items() if index not in centred]
    legend.write(canvas, anchors, small_masks, renderer, centred)


def _innermost(pixels: Array, area: int) -> tuple[int, int]:
    """The x and y of a pixel that is deep inside the mask, found by eroding it until nothing is left."""
    y_step = max(math.isqrt(area) // 24, 1)
    x_step = 2 * y_step  # a label needs more room across than down
    core = pixels[::y_step, ::x_step]
    if not core.any():  # a thin mask can slip between the samples
        core, x_step, y_step = pixels, 1, 1
    erosions = 0
    while True:
        inner = core[1:-1, 1:-1] & core[:-2, 1:-1] & core[2:, 1:-1] & core[1:-1, :-2] & core[1:-1, 2:]
        if not inner.any():
            break
        core, erosions = inner, erosions + 1
    ys, xs = core.nonzero()
    middle = np.hypot(xs - xs.mean(), ys - ys.mean()).argmin()
    return int(xs[middle] + erosions) * x_step, int(ys[middle] + erosions) * y_step
