"""Boxes, masks, keypoints, heat maps and grids, right and legible on any image that a training loop holds.

Importing loads only numpy and Pillow. Tensors are understood when you pass them; `show` and `draw_heatmap` load
matplotlib.
"""

from toolkit.vision._grids.grid import image_grid
from toolkit.vision._grids.show import show
from toolkit.vision._grounding.convert import ParsedBoxes, format_boxes, parse_boxes
from toolkit.vision._overlays.boxes import draw_bounding_boxes, draw_boxes
from toolkit.vision._overlays.heatmap import draw_heatmap
from toolkit.vision._overlays.keypoints import draw_keypoints
from toolkit.vision._overlays.masks import draw_masks
from toolkit.vision._pictures.images import to_pil

__all__ = [
    "ParsedBoxes",
    "draw_bounding_boxes",
    "draw_boxes",
    "draw_heatmap",
    "draw_keypoints",
    "draw_masks",
    "format_boxes",
    "image_grid",
    "parse_boxes",
    "show",
    "to_pil",
]
