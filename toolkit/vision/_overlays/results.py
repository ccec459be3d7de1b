"""Reading what detectors and datasets give for one image: a dict of columns, or a list with a record for each object.

Both become a dict with torchvision's keys: `boxes`, `masks`, `keypoints`, `labels` and `scores`. Where the source
fixes how its coordinates are measured, the dict also has a `format` and a `scale`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from toolkit._base.text import abridge
from toolkit.vision._inputs import PendingWarnings, as_array, to_builtin
from toolkit.vision._overlays.fit import has_aspect_of
from toolkit.vision._types import Array, Size

Columns = dict[str, Any]
Record = Mapping[str, Any]

# The keys of each column, best first. Zero-shot detectors have `text_labels`, DETR's targets `class_labels`.
_RESULT_KEYS = {
    "boxes": ("boxes",),
    "masks": ("masks", "segmentation"),
    "keypoints": ("keypoints",),
    "labels": ("text_labels", "labels", "class_labels"),
    "scores": ("scores",),
}
# The same for the records of COCO, SAM and ViTPose, and those of transformers' pipelines.
_RECORD_KEYS = {
    "boxes": ("bbox", "box"),
    "masks": ("segmentation", "mask"),
    "keypoints": ("keypoints",),
    "labels": ("label", "category_id", "label_id"),
    "scores": ("score",),
}
_ONLY_IN_RECORDS = frozenset({"bbox", "box", "mask", "category_id", "area"})
_ONLY_IN_RESULTS = frozenset({"boxes", "masks", "segments_info"})
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_BOX_MODES = {0: "xyxy", 1: "xywh"}  # Detectron2's BoxMode. Its datasets are otherwise like COCO's.


def read_result(value: object, wanted: str, size: Size, pending: PendingWarnings, **given: object) -> Columns:
    """The columns of `value`, which may also be just the `wanted` one. What the caller has `given` comes first."""
    if isinstance(value, Mapping) and "annotations" in value:  # as DETR's processor takes them
        value = value["annotations"]
    items: Sequence[Any] = value if isinstance(value, list | tuple) else [value]
    if not items or not all(isinstance(item, Mapping) and "counts" not in item for item in items):
        columns = {wanted: value}  # `counts` is in a run-length encoded mask
    elif wanted == "boxes" and _is_table(value):
        labels = _first(items[0], ("category", *_RECORD_KEYS["labels"]))
        columns = {"boxes": items[0]["bbox"], "labels": labels, "format": ""}
    elif all(_ONLY_IN_RECORDS & item.keys() and not _ONLY_IN_RESULTS & item.keys() for item in items):
        columns = _read_records(items, wanted)
    elif len(items) == 1:
        columns = _read_columns(items[0], wanted, size, pending)
    else:
        raise ValueError(f"got a list of {len(items)} result dicts; pass the one for this image, as in results[0]")
    columns |= {name: item for name, item in given.items() if item is not None or name not in columns}
    if columns.get("format") == "":
        raise ValueError("a 'bbox' may be corners or a corner and a size; pass format='xyxy' or format='xywh'")
    return columns


def _read_columns(result: Record, wanted: str, size: Size, pending: PendingWarnings) -> Columns:
    if not any(key in result for key in _RESULT_KEYS[wanted]):
        raise ValueError(
            f"the result has no {wanted!r}, only {abridge(list(result))}; pass the {wanted} themselves, "
            "or for a transformers model what its processor's post_process method returns"
        )
    columns = {name: _first(result, keys) for name, keys in _RESULT_KEYS.items()}
    if wanted == "masks" and (segments := result.get("segments_info")) is not None:
        if isinstance(columns["masks"], list):  # which runs belong to which segment is not recorded
            raise ValueError("transformers' run lengths cannot be drawn; post-process without return_coco_annotation")
        columns |= _labels_and_scores(segments) | {"ids": [int(segment["id"]) for segment in segments]}
        columns["masks"] = [] if columns["masks"] is None else columns["masks"]
    elif wanted == "keypoints" and "keypoints_scores" in result:  # Keypoint R-CNN's, which are logits
        logits = as_array(result["keypoints_scores"], "keypoints_scores")
        columns["keypoints"] = _with_scores(result["keypoints"], 1 / (1 + np.exp(-logits.clip(-50, 50))))
    elif wanted == "keypoints" and "orig_size" in result:  # DETR's processor flattens them, and does not resize them
        columns["keypoints"] = as_array(result["keypoints"], "keypoints").reshape(len(result["boxes"]), -1, 3)
        height, width = to_builtin(result["orig_size"])
        if (width, height) != size:  # the target does not record how much of its `size` is padding
            raise ValueError(
                f"DETR's processor leaves keypoints in pixels of the original {width}×{height} image, but this one is "
                f"{size.width}×{size.height}; draw them on the original, or pass the points themselves with scale="
            )
    elif wanted == "keypoints" and "scores" in result and as_array(result["keypoints"], "keypoints").ndim == 2:
        columns = {"keypoints": _keypoints_of(result)}  # SuperPoint's, with a score for each point
    elif wanted == "boxes" and _is_detr_target(result):
        columns |= {"format": "cxcywh", "scale": 1}
        height, width = to_builtin(result.get("size", size[::-1]))
        if not has_aspect_of(height, width, size):
            pending.add(
                "padded",
                f"the target's boxes are fractions of a {width}×{height} input, which may be padded, but the image is "
                f"{size.width}×{size.height}; draw on pixel_values, with the processor's mean= and std=",
            )
    return columns


def _is_table(value: object) -> bool:
    """Whether this has a `bbox` for each object, as `objects` in the Hub's datasets does. Their formats differ."""
    if not isinstance(value, Mapping) or "bbox" not in value or "boxes" in value:
        return False
    return as_array(value["bbox"], "bbox").ndim == 2


def _is_detr_target(result: Record) -> bool:
    """With `do_convert_annotations=False`, a target has the same keys, but corners in pixels."""
    has_keys = "class_labels" in result or "orig_size" in result
    is_plain = not hasattr(result["boxes"], "format")  # torchvision's BoundingBoxes know their own
    return has_keys and is_plain and not (as_array(result["boxes"], "boxes") > 1.1).any()


def _read_records(records: Sequence[Record], wanted: str) -> Columns:
    images = list(dict.fromkeys(str(record["image_id"]) for record in records if "image_id" in record))
    if len(images) > 1:
        raise ValueError(f"the records are of {len(images)} images (image_id {abridge(images)}); pass those of one")
    shapes = [_first(record, _RECORD_KEYS[wanted]) for record in records]
    if missing := [index for index, shape in enumerate(shapes) if shape is None]:
        keys = " or ".join(map(repr, _RECORD_KEYS[wanted]))
        raise ValueError(f"records {abridge(missing)} (by index) have no {keys}; leave them out")
    columns = _labels_and_scores(records) | {wanted: shapes, "are_instances": True}
    if wanted == "keypoints":
        columns["keypoints"] = [_keypoints_of(record) for record in records]
    elif wanted == "boxes" and isinstance(shapes[0], Mapping):
        if not all(corner in box for box in shapes for corner in _CORNERS):
            raise ValueError(f"a box has the keys {abridge(list(shapes[0]))}; expected {', '.join(_CORNERS)}")
        columns["boxes"] = [[box[corner] for corner in _CORNERS] for box in shapes]
    elif wanted == "boxes":
        formats = {_box_format(record) for record in records}
        columns["format"] = formats.pop() if len(formats) == 1 else ""
    return columns


def _box_format(record: Record) -> str:
    """Empty if the record does not tell."""
    if "bbox_mode" in record:
        return _BOX_MODES.get(record["bbox_mode"], "")
    return "xywh" if record.keys() & {"category_id", "segmentation", "area"} else ""


def _keypoints_of(record: Record) -> Array:
    """COCO has one flat list of x, y and visibility. ViTPose has rows of x and y, with the scores apart."""
    points = as_array(record["keypoints"], "keypoints")
    if points.ndim == 1 and points.size % 3 == 0:
        return points.reshape(-1, 3)
    return _with_scores(points, as_array(record["scores"], "scores")) if "scores" in record else points


def _with_scores(keypoints: object, scores: Array) -> Array:
    """The scores as the third column. A point that is marked invisible stays so."""
    points = as_array(keypoints, "keypoints")
    if points.shape[:-1] != scores.shape:
        raise ValueError(f"keypoints of shape {points.shape} have scores of shape {scores.shape}; expected one each")
    is_visible = (points[..., 2:] > 0).all(axis=-1)
    return np.concatenate([points[..., :2], (scores * is_visible)[..., None]], axis=-1)


def _labels_and_scores(records: Sequence[Record]) -> Columns:
    columns = {name: [_first(record, _RECORD_KEYS[name]) for record in records] for name in ("labels", "scores")}
    return {name: items if any(item is not None for item in items) else None for name, items in columns.items()}


def _first(mapping: Record, keys: Sequence[str]) -> Any:
    return next((mapping[key] for key in keys if mapping.get(key) is not None), None)
