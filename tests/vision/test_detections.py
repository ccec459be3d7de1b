import itertools

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

from tests.vision.looking import RED, blank, changed, extent, where
from toolkit.vision import draw_boxes
from toolkit.vision._paint import thin_line
from toolkit.vision._text.labels import _leader_line

BOXES = [[10, 30, 60, 80], [100, 30, 180, 90]]
RESULT = {"boxes": torch.tensor(BOXES), "labels": torch.tensor([1, 0]), "scores": torch.tensor([0.9, 0.25])}


@pytest.mark.parametrize("names", [["dog", "cat"], {1: "cat", 0: "dog"}, {"0": "dog", "1": "cat"}])
@pytest.mark.parametrize("result", [RESULT, [RESULT]])
def test_a_result_dict_with_names(result, names):
    colors = {"cat": "red", 0: "blue"}
    expected = draw_boxes(blank(), BOXES, ["cat", "dog"], [0.9, 0.25], colors=["red", "blue"])
    assert np.array_equal(draw_boxes(blank(), result, names=names, colors=colors), expected)


def test_text_labels_and_given_labels_come_first():
    expected = draw_boxes(blank(), BOXES, ["a", "b"], [0.9, 0.25])
    assert np.array_equal(draw_boxes(blank(), RESULT | {"text_labels": ["a", "b"]}), expected)
    assert np.array_equal(draw_boxes(blank(), RESULT, ["a", "b"]), expected)


def test_min_score_leaves_out_boxes_and_their_warnings():
    drawn = draw_boxes(blank(), [BOXES[0], [900, 900, 950, 950], BOXES[1]], [1, 1, 0], [0.9, 0.1, 0.2], min_score=0.9)
    assert np.array_equal(drawn, draw_boxes(blank(), BOXES[0], 1, 0.9))
    empty = {key: value[:0] for key, value in RESULT.items()}
    assert not changed(draw_boxes(blank(), empty, names=["dog"], min_score=0.5)).any()


@pytest.mark.parametrize(("count", "least"), [(20, 20), (91, 10)])
def test_named_classes_can_be_told_apart(count, least):
    names = [f"class {i}" for i in range(count)]
    colours = [draw_boxes(blank(), BOXES[0], i, names=names)[80, 30] for i in range(count)]
    to_lab = ImageCms.buildTransform(ImageCms.createProfile("sRGB"), ImageCms.createProfile("LAB"), "RGB", "LAB")
    lab = ImageCms.applyTransform(Image.fromarray(np.array([colours])), to_lab)
    places = np.array([lab.getpixel((i, 0)) for i in range(count)]) * (100 / 255, 1, 1)
    assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(places, 2)) > least
    assert (draw_boxes(blank(), BOXES[0], "class 7", names=names)[80, 30] == colours[7]).all()


@pytest.mark.parametrize(("box", "format"), [(BOXES[1], "xyxy"), ([100, 50, 120, 40, 20], "cxcywhr")])
def test_dashes_lie_on_the_solid_outline(box, format):
    solid, dashed = (changed(draw_boxes(blank(), box, format=format, width=2, dashed=on)) for on in (False, True))
    assert 0.5 < dashed.sum() / solid.sum() < 0.85
    assert (dashed & solid).sum() > 0.85 * dashed.sum()
    assert extent(dashed) == pytest.approx(extent(solid), abs=1)


@pytest.mark.parametrize(("box", "format"), [([5, 60, 30, 160], "xyxy"), ([60, 5, 160, 30], "yxyx")])
def test_boxes_from_a_resized_frame(box, format):
    assert extent(changed(draw_boxes(blank(), box, format=format, scale=(100, 200)))) == (10, 30, 60, 80)


def test_many_reversed_boxes_warn():
    with pytest.warns(UserWarning, match="2 of 3 xyxy boxes.*format='xywh'"):
        draw_boxes(blank(), [[100, 50, 20, 20], [60, 10, 30, 40], [5, 5, 50, 50]])


def test_a_label_adrift_in_its_box_is_tied_to_the_nearest_side():
    canvas = blank()
    thin_line(canvas, _leader_line((80, 30, 120, 44), (10, 10, 190, 90)), RED, 1)
    assert extent(where(canvas, RED)) == (100, 10, 100, 30)


@pytest.mark.parametrize(
    ("kwargs", "error", "message"),
    [
        ({"boxes": [RESULT, RESULT]}, ValueError, r"results\[0\]"),
        ({"boxes": {"logits": 0, "pred_boxes": 0}}, ValueError, "post_process"),
        ({"names": ["dog"]}, ValueError, "no class 1"),
        ({"names": {"dog": 0}}, ValueError, "id2label"),
        ({"names": "dog"}, TypeError, "list of class names"),
        ({"boxes": BOXES, "min_score": 0.5}, ValueError, "no scores"),
        ({"min_score": "high"}, TypeError, "expected a number"),
        ({"scale": (1, 2, 3)}, ValueError, "width, height"),
    ],
)
def test_bad_arguments(kwargs, error, message):
    with pytest.raises(error, match=message):
        draw_boxes(**{"image": blank(), "boxes": RESULT} | kwargs)


def test_the_classes_of_detrs_targets_are_labels():
    drawn = draw_boxes(blank(), {"boxes": BOXES, "class_labels": torch.tensor([1, 0])}, names=["dog", "cat"])
    assert np.array_equal(drawn, draw_boxes(blank(), BOXES, [1, 0], names=["dog", "cat"]))


@pytest.mark.parametrize("angles", ["degrees-ccw", "degrees-cw", "radians-ccw", "radians-cw"])
@pytest.mark.parametrize("degrees", [3.5, 30, -100, 200])
@pytest.mark.parametrize("frame", [(200, 100), (300, 300)])
def test_angles_turn_a_box_as_pillow_turns_a_picture(angles, degrees, frame):
    x, y = frame[0] // 2, frame[1] // 2
    picture = Image.new("L", frame)
    picture.paste(255, (x - 40, y - 15, x + 40, y + 15))
    expected = np.asarray(picture.rotate(degrees).resize((200, 100))) > 127
    angle = (np.radians(degrees) if "radians" in angles else degrees) * (1 if "ccw" in angles else -1)
    drawn = draw_boxes(blank(), [x, y, 80, 30, angle], format="cxcywhr", angles=angles, scale=frame, fill=True, width=1)
    assert extent(changed(drawn)) == pytest.approx(extent(expected), abs=3)
    assert changed(drawn)[expected].mean() > 0.97


@pytest.mark.parametrize(("format", "angles"), [("cxcywhr", None), ("xywhr", None), ("xywhr", "radians-cw")])
def test_boxes_that_may_be_ultralytics_warn(format, angles):
    with pytest.warns(UserWarning, match="format='cxcywhr' and angles='radians-cw'"):
        draw_boxes(blank(), [100, 50, 80, 20, 1.2], format=format, angles=angles)


@pytest.mark.parametrize(("format", "message"), [("cxcywhr", "radians-ccw, radians-cw"), ("xyxy", "have no angle")])
def test_bad_angles(format, message):
    with pytest.raises(ValueError, match=message):
        draw_boxes(blank(), [], format=format, angles="radians")
