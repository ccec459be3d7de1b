"""What real detectors, processors and datasets give, against the same shapes passed as plain arrays."""

import numpy as np
import pytest
import torch
from PIL import Image

from tests.vision.looking import blank, changed, extent
from toolkit.vision import draw_boxes, draw_keypoints, draw_masks

NAMES = {1: "person", 18: "dog"}
PEOPLE = np.dstack([np.random.default_rng(0).integers(10, 90, (2, 17, 2)), np.arange(34).reshape(2, 17) % 3])
ANNOTATIONS = [
    {"bbox": [20, 30, 40, 50], "category_id": 1, "segmentation": [[20, 30, 60, 30, 60, 80, 20, 80]]},
    {"bbox": [100, 40, 80, 20], "category_id": 18, "segmentation": [[100, 40, 180, 40, 180, 60, 100, 60]]},
]
for annotation, person in zip(ANNOTATIONS, PEOPLE, strict=True):
    annotation |= {"image_id": 7, "area": 1, "iscrowd": 0, "keypoints": person.ravel().tolist()}
CORNERS = [[20, 30, 60, 80], [100, 40, 180, 60]]
MASKS = np.zeros((2, 100, 200), bool)
MASKS[0, 30:80, 20:60] = MASKS[1, 40:60, 100:180] = True


@pytest.fixture
def coco():
    return pytest.importorskip("pycocotools.mask", reason="pycocotools is the oracle")


def same(first, second):
    return np.array_equal(first, second) and changed(first).any()


def tinted(masks):
    return changed(draw_masks(blank(), masks, width=0))


@pytest.mark.parametrize("records", [ANNOTATIONS, {"image_id": 7, "annotations": ANNOTATIONS}])
def test_coco_annotations(records):
    assert same(draw_boxes(blank(), records, names=NAMES), draw_boxes(blank(), CORNERS, [1, 18], names=NAMES))
    assert same(draw_masks(blank(), records, names=NAMES), draw_masks(blank(), MASKS, [1, 18], names=NAMES))
    expected = draw_keypoints(blank(), PEOPLE, skeleton="coco", labels=[1, 18])
    assert same(draw_keypoints(blank(), records, skeleton="coco"), expected)


def test_coco_results_have_scores_and_may_come_alone():
    results = [record | {"score": score} for record, score in zip(ANNOTATIONS, (0.9, 0.2), strict=True)]
    for draw in (draw_boxes, draw_masks, draw_keypoints):
        assert same(draw(blank(), results, min_score=0.5), draw(blank(), results[0]))
    assert same(draw_boxes(blank(), results[0]), draw_boxes(blank(), CORNERS[0], 1, 0.9))


def test_other_records_of_boxes():
    expected = draw_boxes(blank(), CORNERS, ["a", "a"])
    pipeline = [{"label": "a", "box": dict(zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True))} for box in CORNERS]
    detectron = [{"label": "a", "bbox": box, "bbox_mode": 0, "category_id": 1} for box in CORNERS]
    assert same(draw_boxes(blank(), pipeline), expected)
    assert same(draw_boxes(blank(), detectron), expected)
    assert same(draw_boxes(blank(), {"bbox": CORNERS, "category": ["a", "a"], "area": [1, 1]}, format="xyxy"), expected)
    assert same(draw_boxes(blank(), [{"label": "a", "bbox": box} for box in CORNERS], format="xyxy"), expected)


@pytest.mark.parametrize("count", [1, 2])
def test_the_records_of_a_segmentation_pipeline(count):
    records = [{"label": "a", "score": None, "mask": Image.fromarray(mask).convert("L")} for mask in MASKS[:count]]
    assert same(draw_masks(blank(), records), draw_masks(blank(), MASKS[:count], ["a"] * count))


def test_sams_records_in_each_output_mode(coco):
    for masks in (MASKS, coco.encode(np.asfortranarray(MASKS.transpose(1, 2, 0), np.uint8))):
        pairs = zip(masks, ANNOTATIONS, strict=True)
        records = [{"segmentation": mask, "bbox": a["bbox"], "area": 1, "predicted_iou": 0.9} for mask, a in pairs]
        assert same(draw_masks(blank(), records), draw_masks(blank(), MASKS))
        assert same(draw_boxes(blank(), records), draw_boxes(blank(), CORNERS))


@pytest.mark.parametrize("seed", range(8))
def test_run_length_masks_are_those_of_pycocotools(coco, seed):
    rng = np.random.default_rng(seed)
    cell = rng.choice([1, 4, 25])
    mask = np.kron(rng.random((100 // cell, 200 // cell)) < seed / 7, np.ones((cell, cell), np.uint8))
    compressed = coco.encode(np.asfortranarray(mask))
    borders = np.flatnonzero(np.diff(mask.T.ravel(), prepend=0))
    plain = {"size": [100, 200], "counts": np.diff([0, *borders, mask.size]).tolist()}
    assert coco.frPyObjects(plain, 100, 200) == compressed
    for encoded in (compressed, [compressed], compressed | {"counts": compressed["counts"].decode()}, plain):
        assert np.array_equal(tinted(encoded), mask)


@pytest.mark.filterwarnings("ignore:__array__ implementation")
@pytest.mark.parametrize("seed", range(12))
def test_polygons_are_those_of_pycocotools(coco, seed):
    """It rounds to a fifth of a pixel, so pixels whose centres lie that close to a side may differ."""
    rng = np.random.default_rng(seed)
    polygons = [rng.uniform(-20, (220, 120), (rng.integers(3, 9), 2)).ravel().tolist() for _ in range(1 + seed % 2)]
    expected = coco.decode(coco.merge(coco.frPyObjects(polygons, 100, 200))).astype(bool)
    corners = [np.array(polygon).view(complex) for polygon in polygons]
    starts, sides = np.concatenate(corners), np.concatenate([np.roll(points, -1) - points for points in corners])
    ys, xs = (tinted(polygons) != expected).nonzero()
    offsets = (xs + 0.5 + 1j * (ys + 0.5))[:, None] - starts
    distances = np.abs(offsets - (offsets / sides).real.clip(0, 1) * sides).min(axis=1)
    assert distances.max(initial=0) < 0.4
    assert np.array_equal(tinted([polygons]), tinted(polygons))


def test_polygons_beside_a_crowds_run_lengths_share_its_frame():
    crowd = {"category_id": 1, "segmentation": {"size": [200, 400], "counts": [80_000]}}
    assert extent(tinted([ANNOTATIONS[0]["segmentation"], crowd["segmentation"]])) == (10, 15, 29, 39)


def test_a_record_may_hold_polygons_as_arrays_or_a_mask_as_lists():
    for segmentation in (list(np.float32(ANNOTATIONS[0]["segmentation"])), MASKS[0].astype(int).tolist()):
        assert np.array_equal(tinted({"area": 1, "segmentation": segmentation}), MASKS[0])


@pytest.mark.parametrize("draw", [draw_boxes, draw_masks, draw_keypoints])
def test_an_image_without_annotations(draw):
    assert not changed(draw(blank(), {"image_id": 7, "annotations": []}, names=NAMES)).any()


def test_polygons_in_fractions_warn():
    with pytest.warns(UserWarning, match="must be in its pixels"):
        draw_masks(blank(), [{"category_id": 1, "segmentation": [[0.1, 0.1, 0.4, 0.1, 0.4, 0.4]]}])


@pytest.mark.parametrize("convert", [True, False])
def test_the_targets_of_detrs_processor(convert):
    from transformers import DetrImageProcessor

    processor = DetrImageProcessor(size={"shortest_edge": 200, "longest_edge": 400}, do_convert_annotations=convert)
    target = processor(blank(), annotations={"image_id": 7, "annotations": ANNOTATIONS}, return_tensors="pt")["labels"][
        0
    ]
    image = blank(400, 200)
    assert same(draw_boxes(image, target, names=NAMES), draw_boxes(image, 2 * np.array(CORNERS), [1, 18], names=NAMES))
    assert same(draw_keypoints(blank(), target), draw_keypoints(blank(), PEOPLE, labels=[1, 18]))
    with pytest.raises(ValueError, match="draw them on the original"):  # any part of it may be padding
        draw_keypoints(image, target)
    if convert:
        with pytest.warns(UserWarning, match="draw on pixel_values"):
            draw_boxes(blank(200, 200), target)


def test_cocos_categories_as_names():
    categories = [{"id": key, "name": name, "supercategory": "any"} for key, name in NAMES.items()]
    expected = draw_boxes(blank(), ANNOTATIONS, names=NAMES)
    for names in (categories, {category["id"]: category for category in categories}):
        assert same(draw_boxes(blank(), ANNOTATIONS, names=names), expected)


def test_transformers_own_run_lengths_are_refused():
    result = {"segmentation": [[1, 4], [5, 2]], "segments_info": [{"id": 0, "label_id": 1}]}
    with pytest.raises(ValueError, match="without return_coco_annotation"):
        draw_masks(blank(), result)


def test_keypoint_rcnns_result():
    heads = pytest.importorskip("torchvision.models.detection.roi_heads", reason="needs torchvision")
    heatmaps = torch.randn(2, 17, 8, 8, generator=torch.Generator().manual_seed(0)) - 2
    boxes = torch.tensor(CORNERS, dtype=torch.float32)
    (points,), (logits,) = heads.keypointrcnn_inference(heatmaps, [boxes])
    result = {"boxes": boxes, "scores": torch.tensor([0.9, 0.1]), "keypoints": points, "keypoints_scores": logits}
    assert 0 < (logits[0].sigmoid() >= 0.7).sum() < 17
    kept = torch.cat([points[..., :2], (logits.sigmoid() >= 0.7)[..., None]], -1)
    expected = draw_keypoints(blank(), {"keypoints": kept[:1], "scores": [0.9]}, skeleton="coco")
    assert same(draw_keypoints(blank(), [result], skeleton="coco", min_score=0.7), expected)
    assert not changed(draw_keypoints(blank(), {key: value[:0] for key, value in result.items()}, min_score=0.5)).any()


def test_vitposes_records():
    records = [{"keypoints": p[:, :2], "scores": p[:, 2] / 2, "labels": np.arange(17), "bbox": [0] * 4} for p in PEOPLE]
    assert same(draw_keypoints(blank(), records, min_score=0.7), draw_keypoints(blank(), PEOPLE, min_score=2))
    alone = {"keypoints": records[0]["keypoints"], "scores": records[0]["scores"]}
    assert same(draw_keypoints(blank(), alone, min_score=0.7), draw_keypoints(blank(), PEOPLE[0], min_score=2))


@pytest.mark.parametrize(
    ("draw", "given", "message"),
    [
        (draw_boxes, [ANNOTATIONS[0], ANNOTATIONS[1] | {"image_id": 8}], "of 2 images"),
        (draw_boxes, [{"bbox": CORNERS[0]}], "pass format="),
        (draw_boxes, {"bbox": CORNERS, "area": [1, 1]}, "pass format="),
        (draw_boxes, [{"box": {"x1": 1}}], "expected xmin"),
        (draw_keypoints, [ANNOTATIONS[0], {"bbox": CORNERS[0]}], r"records 1 \(by index\) have no 'keypoints'"),
        (draw_masks, {"size": [100, 200], "counts": [5, 5]}, "do not add up"),
        (draw_masks, {"size": [100, 200], "counts": "not an RLE"}, "not in COCO's format"),
        (draw_masks, {"counts": [5, 5]}, "need one size"),
        (draw_masks, {"category_id": 1, "segmentation": [[1, 2, 3]]}, "flat list of finite x and y"),
    ],
)
def test_bad_records(draw, given, message):
    with pytest.raises(ValueError, match=message):
        draw(blank(), given)
