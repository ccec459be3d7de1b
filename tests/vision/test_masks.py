import functools
import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from tests.vision.looking import RED, blank, changed, extent, where
from toolkit.vision import draw_boxes, draw_heatmap, draw_keypoints, draw_masks

BLUE = (0, 0, 255)
SEEDS = 14
YS, XS = np.mgrid[:100, :200]
LARGE = (XS >= 20) & (XS < 180) & (YS >= 10) & (YS < 90)
SMALL = (XS >= 90) & (XS < 110) & (YS >= 40) & (YS < 60)
STACK = np.stack([SMALL, LARGE])


def test_a_small_mask_lies_over_a_large_one_and_each_has_an_outline():
    drawn = draw_masks(blank(level=100), STACK, colors=["red", "blue"], opacity=0.2, width=2)
    assert drawn[50, 100].tolist() == [131, 80, 80]
    assert drawn[50, 50].tolist() == [80, 80, 131]
    assert (where(drawn, RED).sum(), where(drawn, BLUE).sum()) == (20 * 20 - 16 * 16, 160 * 80 - 156 * 76)
    assert np.array_equal(changed(drawn, 100), LARGE)


@pytest.mark.parametrize(
    "masks",
    [
        list(STACK),
        STACK.astype(np.int64),
        STACK.astype(np.uint8) * 255,
        [Image.fromarray(mask) for mask in STACK],
        torch.tensor(np.where(STACK, 0.6, 0.4))[:, None].bfloat16(),
        np.where(STACK, 0.3, -4)[None],
        np.where(STACK, np.inf, np.nan),
        STACK[:, ::2, ::10],
        {"masks": STACK},
        [{"segmentation": mask, "area": mask.sum()} for mask in STACK],
        STACK[:, ::2, ::2, None],
    ],
)
def test_every_kind_of_stack_gives_one_picture(masks):
    assert np.array_equal(draw_masks(blank(), masks, fit="stretch"), draw_masks(blank(), STACK))


@pytest.mark.parametrize(
    "mask",
    [
        SMALL.astype(np.uint8),
        SMALL[..., None],
        SMALL[::2, ::2, None],
        SMALL * 255,
        SMALL * 1.0,
        np.where(SMALL, 5.0, -5.0),
    ],
)
def test_one_mask_of_two_levels_is_no_label_map(mask):
    assert np.array_equal(changed(draw_masks(blank(), mask)), SMALL)


@pytest.mark.parametrize("seed", range(5))
def test_coarse_logits_are_resized_as_torch_does(seed):
    logits = torch.randn(1, 1, 13, 17, generator=torch.Generator().manual_seed(seed)) - 1.5
    expected = torch.nn.functional.interpolate(logits, (100, 200), mode="bilinear")[0, 0].numpy() > 0
    assert (changed(draw_masks(blank(), logits, fit="stretch")) != expected).sum() <= 1


@pytest.mark.parametrize("count", [5, 200, 400])
def test_a_label_map_is_resized_by_nearest_neighbour(count):
    rng = np.random.default_rng(0)
    ids, palette = rng.integers(-1, count, (23, 31)), rng.integers(0, 256, (count, 3))
    resized = torch.nn.functional.interpolate(torch.tensor(ids)[None, None].float(), (100, 200), mode="nearest-exact")
    resized = resized[0, 0].long().numpy()
    expected = np.where(np.isin(resized, (-1, 3))[..., None], 128, palette[resized])
    assert np.array_equal(draw_masks(blank(), ids, colors=palette, opacity=1, ignore=3, fit="stretch"), expected)


def test_a_palette_file_is_read_as_class_ids_with_the_colours_of_boxes(tmp_path):
    picture = Image.fromarray(np.array([[0, 1, 255]], np.uint8))
    picture.putpalette(np.random.default_rng(0).bytes(768))
    picture.save(tmp_path / "map.png")
    drawn = draw_masks(blank(), tmp_path / "map.png", names=["a", "b"], ignore=255)
    assert not changed(drawn)[:, 134:].any()
    assert (drawn[99, 100] == draw_boxes(blank(), [5, 50, 90, 90], 1, names=["a", "b"])[90, 50]).all()


def test_a_stack_of_one_float_mask_is_no_label_map_even_with_names():
    assert np.array_equal(changed(draw_masks(blank(), SMALL[None] * 1.0, names=["a", "b"])), SMALL)


def test_result_dicts():
    style = {"names": ["a", "b"], "min_score": 0.5}
    expected = draw_masks(blank(), [SMALL], ["b"], [0.9], **style)
    assert np.array_equal(
        draw_masks(blank(), {"masks": STACK, "labels": [1, 0], "scores": [0.9, 0.1]}, **style), expected
    )
    info = [{"id": 0, "label_id": 1, "score": 0.9}, {"id": 1, "label_id": 0, "score": 0.1}]
    for segmentation in (torch.tensor(np.where(SMALL, 0.0, np.where(LARGE, 1, -1))), STACK * 1.0):
        result = {"segmentation": segmentation, "segments_info": info}
        assert np.array_equal(draw_masks(blank(), [result], **style), expected)


@pytest.mark.parametrize(
    "masks", [[], np.zeros((0, 1, 9, 9)), np.zeros((2, 9, 9), bool), {"segmentation": None, "segments_info": []}]
)
def test_nothing_to_draw(masks):
    assert not changed(draw_masks(blank(), masks)).any()


def test_the_label_of_a_ring_lies_on_the_ring():
    distance = np.hypot(*np.mgrid[-150:150, -150:150])
    ring = (distance > 90) & (distance < 140)
    plate = changed(draw_masks(blank(300, 300), ring, "ring", opacity=0, width=0))
    assert plate.any()
    assert ring[plate].all()


def test_a_label_does_not_hide_a_small_mask():
    plate = changed(draw_masks(blank(), SMALL, "a long name", opacity=0, width=0))
    assert extent(plate)[3] == extent(SMALL)[1] - 1


@pytest.mark.parametrize(
    ("draw", "data"), [(draw_masks, STACK * 0.9), (draw_keypoints, np.array([[9.0, 9]])), (draw_heatmap, np.eye(3, 6))]
)
def test_the_kind_of_image_is_kept_and_no_input_changes(draw, data):
    image, kept = blank(), data.copy()
    drawn = draw(image, data)
    assert drawn.flags.writeable
    assert draw(Image.fromarray(image), data).tobytes() == drawn.tobytes()
    assert np.array_equal(draw(torch.zeros(3, 100, 200), data, mean=0.5, std=0.5).permute(1, 2, 0), drawn)
    assert np.array_equal(data, kept)
    assert not changed(image).any()


@pytest.mark.parametrize(
    ("kwargs", "error", "message"),
    [
        ({"masks": np.zeros((2, 2, 9, 9))}, ValueError, "those of one image"),
        ({"masks": STACK.transpose(1, 2, 0)}, ValueError, "move the last axis"),
        ({"masks": STACK[:, ::2, ::2].transpose(1, 2, 0)}, ValueError, "move the last axis"),
        ({"fit": "contain"}, ValueError, "stretch, letterbox, pad"),
        ({"masks": STACK * 7}, ValueError, "one label map"),
        ({"masks": Image.new("RGB", (9, 9))}, ValueError, "mode RGB"),
        ({"masks": [[0, 1, 255]], "names": ["a", "b"]}, ValueError, "no class 255.*ignore="),
        ({"masks": [[0, 1, 2]], "labels": ["a", "b", "c"]}, ValueError, "pass names="),
        ({"labels": ["a"]}, ValueError, "1 labels for 2 masks"),
        ({"opacity": 50}, ValueError, "from 0 to 1"),
        ({"ignore": "void"}, TypeError, "a class id"),
    ],
)
def test_bad_arguments(kwargs, error, message):
    with pytest.raises(error, match=message):
        draw_masks(**{"image": blank(), "masks": STACK} | kwargs)


def blobs(seed, levels):
    rng, picture = np.random.default_rng(seed), Image.new("L", (200, 100))
    for level in levels:
        corner = rng.integers(0, (150, 60))
        shape = ImageDraw.Draw(picture).ellipse if rng.random() < 0.6 else ImageDraw.Draw(picture).rectangle
        shape([*corner.tolist(), *(corner + rng.integers(16, 70, 2)).tolist()], int(level))
    return picture


def as_jpeg(picture, quality):
    picture.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def in_torch(picture, white):
    tensor = torch.tensor(np.array(picture))[None, None] / 255 * white
    return torch.nn.functional.interpolate(tensor, scale_factor=3, mode="bicubic")


SOFTENINGS = {
    **{f"JPEG {quality}": lambda mask, q=quality: as_jpeg(mask, q) for quality in (15, 20, 75, 100)},
    **{f"{how.name} down": lambda mask, how=how: mask.resize((66, 33), how) for how in Image.Resampling},
    **{f"{how.name} up": lambda mask, how=how: mask.resize((500, 250), how) for how in Image.Resampling},
    "down and up": lambda mask: mask.resize((50, 25)).resize((800, 400)),
    "blurred": lambda mask: mask.filter(ImageFilter.GaussianBlur(2)),
    "JPEG as floats": lambda mask: np.asarray(as_jpeg(mask, 75), np.float32),
    "a list of JPEGs": lambda mask: [as_jpeg(mask, 75), Image.new("L", mask.size)],
    "torch, 0-255": lambda mask: in_torch(mask, 255),
    "torch, 0-1": lambda mask: in_torch(mask, 1),
}


@pytest.mark.parametrize("how", SOFTENINGS)
def test_a_softened_mask_tints_what_the_sharp_one_does(how):
    for seed in range(SEEDS):
        mask = blobs(seed, [255] * (1 + seed % 4))
        tinted = changed(draw_masks(blank(), SOFTENINGS[how](mask), colors="red", ignore=0 if seed % 2 else None))
        assert (tinted >= np.array(mask.filter(ImageFilter.MinFilter(7)), bool)).all(), seed
        assert (tinted <= np.array(mask.filter(ImageFilter.MaxFilter(7)), bool)).all(), seed


@pytest.mark.parametrize("ids", [[15, 255], [1, 2, 255], [128, 255], [85, 170, 255], [3, 140, 254], range(5, 256, 10)])
@pytest.mark.parametrize("step", [1, 4, 10])
def test_a_label_map_is_not_taken_for_a_softened_mask(ids, step):
    for seed in range(SEEDS):
        label_map = np.array(blobs(seed, ids))[::step, ::step]
        if len(np.unique(label_map)) > 2:
            assert np.array_equal(draw_masks(blank(), label_map), draw_masks(blank(), label_map, ignore=[])), seed


@pytest.mark.parametrize("ids", [[30, 90], [11, 26, 255]])
def test_blended_class_ids_warn(ids):
    with pytest.warns(UserWarning, match="only along edges"):
        draw_masks(blank(), blobs(0, ids).resize((400, 200)))


def test_a_thin_mask_that_shrinking_has_faded_warns():
    outlines = blobs(0, [255] * 4).filter(ImageFilter.FIND_EDGES)
    with pytest.warns(UserWarning, match="pass threshold="):
        draw_masks(blank(), outlines.resize((50, 25)))


def test_names_that_nothing_uses_warn():
    with pytest.warns(UserWarning, match=r"argmax\(0\)"):
        draw_masks(blank(), np.where(STACK, 3.0, -3), names=["sky", "road"])


@pytest.mark.parametrize(("fit", "centering"), [("letterbox", (0.5, 0.5)), ("pad", (0, 0))])
@pytest.mark.parametrize("side", [(160, 160), (300, 100), (512, 288)])
@pytest.mark.parametrize("kind", ["mask", "logits", "label map", "heat map"])
def test_padding_is_undone(fit, centering, side, kind):
    padded = np.array(ImageOps.pad(Image.fromarray(SMALL), side, Image.Resampling.NEAREST, centering=centering))
    if kind == "heat map":
        draw = functools.partial(draw_heatmap, blank(), np.where(padded, 1, np.nan))
    else:
        values = {"mask": padded, "logits": np.where(padded, 4.0, -4), "label map": np.where(padded, 7, -1)}[kind]
        draw = functools.partial(draw_masks, blank(), values)
    assert extent(changed(draw(fit=fit))) == pytest.approx(extent(SMALL), abs=1)
    with pytest.warns(UserWarning, match="fit='letterbox'"):
        draw()


@pytest.mark.parametrize("colour", [(255, 255, 255), RED])
@pytest.mark.parametrize("mask", [SMALL, LARGE], ids=["small", "large"])
def test_a_palette_of_one_colour_on_black_is_that_mask_whatever_its_indices(mask, colour):
    picture = Image.fromarray((mask[..., None] * colour).astype(np.uint8))
    for masks in picture.quantize(2), [picture.quantize()]:
        assert np.array_equal(draw_masks(blank(), masks), draw_masks(blank(), mask))


@pytest.mark.parametrize("ids", [SMALL * 1, SMALL * 2 + LARGE, np.where(LARGE, SMALL * 7, 255)])
def test_class_ids_that_to_tensor_has_divided_by_255(ids):
    tensor = torch.from_numpy(ids.astype(np.uint8))[None].div(255)
    assert np.array_equal(draw_masks(blank(), tensor), draw_masks(blank(), ids))
    assert np.array_equal(draw_masks(blank(), SMALL * 0.2), blank())
