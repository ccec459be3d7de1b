import colorsys
import enum
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFilter, ImageFont, features

from tests.vision.looking import RED, blank, changed, extent, where
from toolkit.vision import _paint, draw_boxes
from toolkit.vision._cache import ArrayCache
from toolkit.vision._text import fonts as _fonts
from toolkit.vision._text import renderer as _renderer
from toolkit.vision._text.placement import Placer

BOX = (20, 50, 120, 90)


def colour(label, **kwargs):
    return tuple(draw_boxes(blank(), BOX, [label], **kwargs)[90, 70].tolist())


def plate(label, score=None, **kwargs):
    """The label alone, cut out from above its box."""
    above = draw_boxes(blank(400), BOX, [label], [score], **{"colors": "black", "font_size": 20} | kwargs)[:50]
    left, top, right, bottom = extent(changed(above))
    return above[top : bottom + 1, left : right + 1]


def contains(picture, part):
    """Whether `part` stands in `picture`, whole and unchanged."""
    height, width = part.shape[:2]
    starts = where(picture[: len(picture) - height + 1, : picture.shape[1] - width + 1], part[0, 0])
    return any((picture[y : y + height, x : x + width] == part).all() for y, x in np.argwhere(starts))


def test_text_is_what_pillow_draws():
    drawn = plate("Hedgehog")[..., 0]
    reference = Image.new("L", (200, 60))
    ImageDraw.Draw(reference).text((10, 10), "Hedgehog", 255, ImageFont.truetype(_fonts.read_font(None), 20))
    ours = Image.fromarray(drawn)
    assert ours.crop(ours.getbbox()).tobytes() == reference.crop(reference.getbbox()).tobytes()


@pytest.mark.parametrize(
    ("given", "written"),
    [
        (("cat", 0.934), "cat 0.93"),
        ((None, torch.tensor(0.5)), "0.50"),
        (("cat", 0), "cat 0.00"),
        ((0,), "0"),
        ((torch.tensor(7),), "7"),
        ((np.float32(7),), "7"),
        ((b"cat",), "cat"),
        ((enum.IntEnum("Kind", "cat").cat,), "cat"),
        ((enum.Enum("Kind", {"CAT": "cat"}, type=str).CAT,), "cat"),
        (("two\r\nlines",), "two lines"),
        (("cafe\u0301",), "caf\u00e9"),
        (("\x1b[0m",), r"\x1b[0m"),
    ],
)
def test_what_a_label_says(given, written):
    np.testing.assert_array_equal(plate(*given), plate(written))


@pytest.mark.parametrize("shape", [(1, 2), (2, 1)])
def test_labels_and_scores_may_be_a_batch_of_one_or_a_column(shape):
    boxes = [BOX, (150, 50, 190, 90)]
    drawn = draw_boxes(blank(), [boxes], torch.tensor([3, 7]).view(shape), np.reshape([0.1, 0.9], shape))
    assert (drawn == draw_boxes(blank(), boxes, [3, 7], [0.1, 0.9])).all()


def test_a_label_keeps_its_colour_whatever_else_is_drawn():
    drawn = draw_boxes(blank(), [(150, 50, 190, 90), BOX], ["dog", "cat"], [0.1, 0.9])
    assert tuple(drawn[90, 70]) == colour("cat") != colour("dog")
    assert colour(3) == colour(torch.tensor(3.0))


def test_neighbouring_class_ids_differ_in_hue():
    hues = np.array([colorsys.rgb_to_hsv(*colour(i))[0] for i in range(40)])
    assert np.abs((np.diff(hues) + 0.5) % 1 - 0.5).min() > 0.15


@pytest.mark.parametrize(
    "colors", ["red", "#f00", RED, [255, 0, 0], (1.0, 0.0, 0.0, 1.0), ["red", "blue"], np.array([RED]), {"cat": "red"}]
)
def test_ways_to_give_a_colour(colors):
    assert colour("cat", colors=colors) == RED


@pytest.mark.parametrize("label", [enum.Enum("Kind", "cat").cat, enum.IntEnum("Kind", "cat").cat, b"cat", np.int64(3)])
def test_whatever_is_a_label_is_a_key_of_the_mapping(label):
    assert colour(label, colors={label: "red"}) == RED


def test_a_label_that_the_mapping_lacks_keeps_its_own_colour():
    assert colour("dog", colors={"cat": "red"}) == colour("dog")


@given(st.tuples(*[st.integers(0, 255)] * 3).filter(lambda c: c != (128, 128, 128)))
def test_text_meets_the_wcag_contrast_for_any_plate(paper):
    levels = plate("HH", colors=paper) / 255
    linear = np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    luminance = linear @ (0.2126, 0.7152, 0.0722) + 0.05
    assert luminance.max() / luminance.min() >= 4.5


def test_lines_and_text_grow_with_the_image():
    for width, height in [(640, 480), (1920, 1080), (3840, 2160)]:
        drawn = draw_boxes(blank(width, height), (0.2, 0.5, 0.8, 0.9), "cat", scale=1)
        line = changed(drawn[height * 7 // 10, : width // 2]).sum()
        text = changed(drawn[: height // 2, width // 5]).sum()
        assert height / 350 < line < height / 200
        assert height / 40 < text < height / 20


@pytest.mark.parametrize("box", [(0, 0, 30, 9), (390, 0, 399, 99), (-50, -50, 500, 500), (380, 90, 450, 150)])
def test_a_label_is_whole_at_every_edge(box):
    drawn = draw_boxes(blank(400), box, "traffic light", 0.5, colors="black", font_size=20)
    assert contains(drawn, plate("traffic light", 0.5))


@pytest.mark.parametrize("box", [(150, 150, 250, 250), (0, 0, 10, 10), (385, 385, 399, 399)])
def test_labels_of_one_spot_are_all_whole(box):
    labels = [f"label {i}" for i in range(10)]
    drawn = draw_boxes(blank(400, 400), [box] * 10, labels, font_size=20)
    assert all(contains(drawn, plate(label, colors=None)) for label in labels)


@pytest.mark.parametrize("corner", [(0, 0), (280, 200), (560, 400)])
def test_the_labels_of_a_cluster_spread_out_and_are_all_whole(corner):
    rng, labels = np.random.default_rng(0), [f"label {i}" for i in range(20)]
    boxes = np.hstack([corner + rng.uniform(0, 40, (20, 2)), rng.uniform(12, 40, (20, 2))])
    drawn = draw_boxes(blank(640, 480), boxes, labels, format="xywh", font_size=20)
    assert all(contains(drawn, plate(label, colors=None)) for label in labels)


@pytest.mark.parametrize("size", [(25, 400), (400, 20), (150, 150)], ids=["below", "beside", "aslant"])
def test_a_label_that_leaves_its_box_is_tied_to_it(size):
    boxes = [(0, 0, 70, 15), (0, 0, 20, 45), (0, 0, 9, 9)]  # the first two are unseen, and in the way
    drawn = draw_boxes(blank(*size), boxes, [None, None, "II"], colors=["gray", "gray", "red"], font_size=12)
    red = drawn[..., 0] > drawn[..., 1]
    assert max(extent(red)) > 35
    joined = Image.fromarray(red).convert("L").filter(ImageFilter.MaxFilter())  # so that diagonal steps connect
    ImageDraw.floodfill(joined, (0, 0), 1)
    assert (np.asarray(joined)[red] == 1).all()


def test_a_label_does_not_hide_a_small_box():
    drawn = draw_boxes(blank(), [BOX, (25, 38, 35, 47)], ["large", None], colors=["blue", "red"], width=1)
    assert where(drawn, RED).sum() == 2 * 11 + 2 * 8


def test_the_surest_label_is_on_top_when_there_is_no_room():
    drawn = draw_boxes(blank(110, 30), [(0, 0, 99, 29)] * 3, ["cat", "dog", "cow"], [0.1, 0.9, 0.2], font_size=20)
    assert contains(drawn, plate("dog", 0.9, colors=None))


def test_a_long_label_gives_way_to_its_score():
    drawn = draw_boxes(blank(300), BOX, "long " * 10_000, 0.25, colors="black", font_size=20)
    assert contains(drawn, plate("0.25")[:, 5:])


@given(
    st.lists(st.tuples(st.integers(0, 999), st.integers(0, 999), st.integers(0, 99), st.integers(5, 90)), max_size=9)
)
def test_placed_labels_are_inside_the_frame_and_apart(requests):
    placer, covered = Placer((1000, 1000), 14), np.zeros((1000, 1000), np.uint8)
    for left, top, side, width in requests:
        x, y = placer.place((left, top, min(left + side, 999), min(top + side, 999)), width)
        covered[y : y + 14, x : x + width] += 1
    assert (covered == 1).sum() == sum(14 * width for *_, width in requests)


@pytest.mark.usefixtures("cjk_font")
def test_chinese_uses_an_installed_font():
    one, three = (plate(character)[..., 0] > 128 for character in "一三")  # one stroke across, and three
    assert [np.diff(glyph[:, glyph.shape[1] // 2]).sum() // 2 for glyph in (one, three)] == [1, 3]
    assert contains(plate("cat 猫"), plate("cat")[:, :-5])


def test_a_character_that_no_font_has_warns_at_every_call():
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"U\+10FFFE.*font=.*fonts-noto-cjk") as caught:
            draw_boxes(blank(), [BOX, BOX], ["a\U0010fffe", "b\U0010fffe"])
        assert len(caught) == 1


def test_right_to_left_text_warns_where_pillow_cannot_lay_it_out(monkeypatch):
    monkeypatch.setattr(features, "check_feature", lambda _: False)
    plate("луна")
    with pytest.warns(UserWarning, match="drawn backwards.*libfribidi0"):
        plate("قمر")


def test_another_font(tmp_path):
    mono = _fonts.read_font(None).replace("Sans", "SansMono")
    assert abs(plate("iiii", font=mono).shape[1] - plate("MMMM", font=mono).shape[1]) <= 1
    (tmp_path / "broken.ttf").write_text("not a font")
    with pytest.raises(OSError, match=r"broken\.ttf"):
        plate("cat", font=tmp_path / "broken.ttf")


def test_pillows_font_serves_where_matplotlib_ships_none(monkeypatch):
    monkeypatch.setattr(_fonts, "_default_font", lambda: None)
    assert (plate("cat") > 200).sum() > 100


def test_threads_draw_alike():
    def draw(i):
        return draw_boxes(blank(), BOX, f"track {i}", font_size=13)

    with ThreadPoolExecutor(4) as pool:
        assert all((drawn == draw(i)).all() for i, drawn in enumerate(pool.map(draw, range(40))))


def test_the_cache_keeps_to_its_bytes():
    cache = ArrayCache(lambda size, _: np.zeros(size, np.uint8), limit=100_000)
    assert cache[10, "same"] is cache[10, "same"]
    for i in range(100):
        assert len(cache[1500 * i, i]) == 1500 * i
        assert sum(array.nbytes for array in cache.values()) <= 100_000


def test_cached_words_are_what_drawing_afresh_gives(monkeypatch):
    def draw():
        return [plate(label, 0.5, colors=colors) for label in ("cat", "a cat", "cat a") for colors in ("black", "gold")]

    draw()
    cached = draw()
    for name in ("_mask", "_tile"):
        monkeypatch.setattr(_renderer, name, ArrayCache(getattr(_renderer, name)._function, limit=0))
    for ours, afresh in zip(cached, draw(), strict=True):
        np.testing.assert_array_equal(ours, afresh)


@pytest.mark.parametrize("width", [1, 2, 4])
@pytest.mark.parametrize("end", [(50, 90), (90, 50), (70, 92), (15, 85), (8, 30), (61, 5), (93, 44)])
def test_a_smoothed_line_agrees_with_pillows_drawn_large_and_reduced(end, width):
    start, zoom = np.array([50, 50]), 16
    canvas = blank(100, 100, level=0)
    _paint.lines(canvas, [(*start, *end)], [(255, 255, 255)], width)

    large = Image.new("L", (100 * zoom, 100 * zoom))
    ImageDraw.Draw(large).line(
        [tuple((np.add(point, 0.5) * zoom).tolist()) for point in (start, end)], 255, width * zoom
    )
    expected = np.asarray(large.reduce(zoom), int)

    ys, xs = np.indices(expected.shape)
    away_from_the_ends = np.minimum(np.hypot(xs - 50, ys - 50), np.hypot(xs - end[0], ys - end[1])) > 2 * width + 1
    assert expected[away_from_the_ends].max() > 200
    assert np.abs(canvas[..., 0] - expected)[away_from_the_ends].max() < 64


@pytest.mark.parametrize("seed", range(8))
def test_a_lines_opacity_is_that_of_its_distance_at_every_pixel(seed):
    rng = np.random.default_rng(seed)
    ends, width = rng.uniform(-30, 110, (6, 2, 1, 1, 2)), rng.uniform(1, 12)
    ends[0, 1] = ends[0, 0]
    canvas = blank(90, 60, level=0)
    _paint.lines(canvas, ends.reshape(-1, 4), [(255, 255, 255)] * 6, width)
    offsets, directions = np.stack(np.meshgrid(range(90), range(60)), -1) - ends[:, 0], ends[:, 1] - ends[:, 0]
    along = ((offsets * directions).sum(-1) / ((directions**2).sum(-1) + 1e-12)).clip(0, 1)
    distance = np.linalg.norm(offsets - along[..., None] * directions, axis=-1).min(0)
    assert np.abs(canvas[..., 0] - 255 * (width / 2 + 0.5 - distance).clip(0, 1)).max() < 1


@pytest.mark.parametrize("seed", range(8))
def test_a_thin_line_is_within_a_pixel_of_pillows(seed):
    ends = np.random.default_rng(seed).integers(0, 60, 4).tolist()
    canvas, expected = blank(60, 60, level=0), Image.new("L", (60, 60))
    _paint.thin_line(canvas, ends, (255, 255, 255), 1)
    ImageDraw.Draw(expected).line(ends, 255)
    ours, theirs = np.argwhere(canvas[..., 0]), np.argwhere(np.asarray(expected))
    assert len(ours) == len(theirs)
    assert np.abs(ours[:, None] - theirs).sum(axis=-1).min(axis=1).max() <= 1
