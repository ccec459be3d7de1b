import numpy as np
import pytest
import torch

from tests.vision.looking import RED, blank, changed, extent, where
from toolkit.vision import draw_keypoints

ARM = np.array([[20, 50], [100, 50], [180, 20]])
LIMBS = [(0, 1), (1, 2)]


def test_points_and_limbs_are_centred_on_their_coordinates():
    drawn = draw_keypoints(blank(), ARM[:2], skeleton=LIMBS[:1], colors="red", width=3, radius=4.5)
    assert extent(where(drawn, RED)) == (16, 46, 104, 54)
    assert changed(drawn)[:, 60].nonzero()[0].tolist() == [49, 50, 51]


@pytest.mark.parametrize(("last", "min_score"), [([180, 20, 0], None), ([np.nan, 20, 2], None), ([180, 20, 0.4], 0.5)])
def test_a_missing_point_takes_its_limbs_along(last, min_score):
    points = torch.tensor([[[20, 50, 2], [100, 50, 0.5], last]])
    drawn = draw_keypoints(blank(), points, skeleton=LIMBS, min_score=min_score)
    assert np.array_equal(drawn, draw_keypoints(blank(), ARM[:2], skeleton=LIMBS[:1]))


@pytest.mark.parametrize(("points", "scale"), [(ARM / (200, 100), 1), (ARM * (2, 4), (400, 400))])
def test_scale(points, scale):
    assert np.array_equal(draw_keypoints(blank(), points, scale=scale), draw_keypoints(blank(), ARM))


def test_the_coco_skeleton_is_that_of_the_annotations():
    from_one = [16, 14, 14, 12, 17, 15, 15, 13, 12, 13, 6, 12, 7, 13, 6, 7, 6, 8, 7, 9]
    from_one += [8, 10, 9, 11, 2, 3, 1, 2, 1, 3, 2, 4, 3, 5, 4, 6, 5, 7]
    people = np.random.default_rng(0).uniform(0, 100, (2, 17, 2))
    expected = draw_keypoints(blank(), people, skeleton=np.reshape(from_one, (-1, 2)) - 1)
    assert np.array_equal(draw_keypoints(blank(), people, skeleton="coco"), expected)


def test_lone_points_take_a_label_and_a_colour_each():
    drawn = draw_keypoints(blank(), ARM, labels=["a", "b", "a"], colors={"a": "red", "b": "blue"})
    assert [drawn[y, x].tolist() for x, y in ARM] == [[255, 0, 0], [0, 0, 255], [255, 0, 0]]
    assert changed(drawn)[30:44, 95:110].any()
    assert where(draw_keypoints(blank(), ARM, colors=RED), RED)[ARM[:, 1], ARM[:, 0]].all()


def test_a_limb_is_cut_at_the_frame():
    drawn = draw_keypoints(blank(), [[100, 50], [-1e30, 50]], skeleton=[(0, 1)], width=1, radius=1)
    assert extent(changed(drawn)) == (0, 48, 102, 52)


@pytest.mark.parametrize("points", [[], np.zeros((0, 2)), np.zeros((0, 17, 3)), np.zeros((17, 3))])
def test_nothing_to_draw(points):
    assert not changed(draw_keypoints(blank(), points, skeleton="coco", min_score=0.3)).any()


@pytest.mark.parametrize(("points", "message"), [(ARM / 200, "pass scale=1"), (ARM + 500, "outside the 200×100")])
def test_a_forgotten_scale_warns(points, message):
    with pytest.warns(UserWarning, match=message):
        draw_keypoints(blank(), points)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"keypoints": [0] * 51}, "Reshape COCO's flat lists"),
        ({"skeleton": "coco"}, "there are 3"),
        ({"skeleton": "hand"}, "unknown skeleton"),
        ({"skeleton": [(1, 2), (2, 3)]}, "subtract 1"),
        ({"skeleton": [0, 1, 2]}, "pairs"),
        ({"min_score": 0.5}, "third column"),
    ],
)
def test_bad_arguments(kwargs, message):
    with pytest.raises(ValueError, match=message):
        draw_keypoints(**{"image": blank(), "keypoints": ARM} | kwargs)


def test_a_third_column_that_may_be_depth_warns():
    with pytest.warns(UserWarning, match="depth or a logit"):
        draw_keypoints(blank(), [[20, 50, 0.3], [100, 50, -0.2]])


def test_the_memory_order_of_the_image_does_not_matter():
    expected = draw_keypoints(blank(), ARM, skeleton=LIMBS)
    assert np.array_equal(draw_keypoints(np.asfortranarray(blank()), ARM, skeleton=LIMBS), expected)


@pytest.mark.parametrize("seed", range(6))
def test_a_points_opacity_is_that_of_its_distance_at_every_pixel(seed):
    rng = np.random.default_rng(seed)
    (x, y), radius = rng.uniform(0, (40, 30)), rng.uniform(1, 30)
    distance = np.hypot(*np.meshgrid(np.arange(40) - x, np.arange(30) - y))
    rim, fill = ((radius + extra - distance).clip(0, 1) for extra in (1.5, 0.5))
    drawn = draw_keypoints(blank(40, 30, level=0), [x, y], colors="black", radius=radius)
    assert np.abs(drawn[..., 0] - 255 * rim * (1 - fill)).max() < 1.5
