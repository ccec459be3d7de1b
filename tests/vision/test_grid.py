import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.vision.looking import RED, blank, changed, extent, where
from toolkit.vision import image_grid, to_pil
from toolkit.vision._grids import grid as _grid
from toolkit.vision._inputs import PendingWarnings
from toolkit.vision._text.renderer import TextRenderer


@pytest.mark.parametrize(
    ("count", "shape"), [(1, (1, 1)), (2, (2, 1)), (3, (2, 2)), (9, (3, 3)), (10, (4, 3)), (64, (8, 8))]
)
def test_the_default_layout_is_near_square(count, shape):
    assert image_grid(np.zeros((count, 30, 40, 3)), padding=0).size == (40 * shape[0], 30 * shape[1])


def test_strips_are_stacked():
    assert image_grid(np.zeros((8, 10, 200, 3)), padding=0).size == (200, 80)


def test_any_iterable_of_any_images_in_order(tmp_path):
    Image.new("L", (8, 8), 10).save(tmp_path / "first.png")
    images = [
        tmp_path / "first.png",
        Image.new("RGBA", (8, 8), (20, 20, 20, 255)),
        np.full((8, 8), 30 / 255),
        torch.full((3, 8, 8), 40.0),
        torch.tensor([50, 60], dtype=torch.uint8).view(2, 1, 1, 1).expand(2, 3, 8, 8),  # a batch among them
    ]
    grid = np.asarray(image_grid(iter(images), columns=3, padding=0))
    assert (grid == np.kron([[10, 20, 30], [40, 50, 60]], np.ones((8, 8)))[..., None]).all()


def test_a_generator_may_refill_one_buffer():
    def frames():
        buffer = blank(8, 8)
        for level in (10, 20, 30):
            buffer[:] = level
            yield buffer

    assert np.asarray(image_grid(frames(), columns=3, padding=0))[0, ::8, 0].tolist() == [10, 20, 30]


def test_with_a_cell_size_large_images_do_not_pile_up():
    tracemalloc.start()
    try:
        image_grid((blank(500, 500) for _ in range(40)), cell_size=20)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10 * blank(500, 500).nbytes


def test_lone_images_and_stacks_of_grey_ones(tmp_path):
    Image.new("L", (9, 8)).save(path := tmp_path / "a.png")
    assert image_grid(str(path), padding=0).size == image_grid(torch.zeros(3, 8, 9), padding=0).size == (9, 8)
    assert image_grid(torch.zeros(6, 8, 9), padding=0).size == (27, 16)
    assert image_grid(np.array([str(path)] * 2), padding=0).size == (18, 8)


@pytest.mark.parametrize(("size", "box"), [((400, 100), (0, 15, 79, 34)), ((5, 10), (27, 0, 51, 49))])
def test_aspect_ratios_are_kept(size, box):
    assert extent(where(image_grid([Image.new("RGB", size, "red")], cell_size=(80, 50), padding=0), RED)) == box


def test_one_large_image_does_not_inflate_the_cells():
    assert image_grid([blank(20, 20)] * 3 + [blank(900, 900)], padding=0).size == (40, 40)


def test_default_cells_shrink_to_keep_the_sheet_within_bounds(monkeypatch):
    monkeypatch.setattr(_grid, "_MOST_PIXELS", 10_000)
    assert image_grid([blank(100, 100)] * 4, padding=0).size == (100, 100)


def test_a_batch_has_one_range_and_a_call_one_warning():
    batch = np.array([-2.0, 0.5, 3]).reshape(3, 1, 1, 1) * np.ones((8, 8, 3))
    with pytest.warns(UserWarning, match="from -2 to 3"):
        assert np.asarray(image_grid(batch, columns=3, padding=0))[0, ::8, 0].tolist() == [0, 128, 255]
    with pytest.warns(UserWarning, match="mean= and std=") as caught:
        image_grid([batch[0] - i for i in range(5)])
    assert len(caught) == 1


def test_captions_wrap_below_their_own_image():
    def ink(caption):
        grid = np.asarray(image_grid([blank(100, 40)] * 2, [None, caption], columns=2, padding=0, font_size=10))
        assert where(grid[:40], 128).all()
        return extent(changed(grid[40:], 255))

    short, two, essay = ink("cat"), ink("cat\ndog"), ink("many words " * 5000)
    assert (short[0] + short[2]) / 2 == pytest.approx(150, abs=2)
    assert [round(bottom / 13) for *_, bottom in (short, two, essay)] == [1, 2, 3]
    assert essay[0] >= 100


def test_captions_enlarge_thumbnails_pixel_for_pixel(rgb):
    grid = np.asarray(image_grid([rgb[:32, :32]], torch.tensor([3]), padding=0))
    assert (grid[:96] == rgb[:32, :32].repeat(3, axis=0).repeat(3, axis=1)).all()


def test_captions_give_an_upright_strip_margins():
    grid = image_grid([Image.new("RGB", (6, 500), "red")], "strip", padding=0)
    assert grid.width == 96
    assert extent(where(grid, RED)) == (45, 0, 50, 499)


@pytest.mark.parametrize(("given", "written"), [(b"cat", "cat"), (torch.tensor(3), "3"), (np.float32(0.1), "0.1")])
def test_what_a_caption_says(given, written):
    assert image_grid([blank()], [given]) == image_grid([blank()], [written])


@given(st.text("aW. \n", max_size=60), st.integers(20, 200))
def test_wrapping_fits_and_loses_text_only_to_an_ellipsis(text, width):
    renderer = TextRenderer(None, 12, PendingWarnings())
    lines = renderer.wrap(text, width)
    kept, whole = "".join("".join(lines).split()), "".join(text.split())
    assert len(lines) <= 3
    assert all(renderer.width(line) <= width for line in lines)
    assert kept == whole or (kept.endswith("…") and whole.startswith(kept[:-1]))


@pytest.mark.parametrize(
    ("kwargs", "error", "message"),
    [
        ({"images": []}, ValueError, "no images"),
        ({"images": torch.zeros(0, 3, 8, 8)}, ValueError, "no images"),
        ({"images": {"pixel_values": blank()}}, TypeError, "got dict"),
        ({"images": [(blank(), 3)]}, TypeError, "got tuple"),
        ({"captions": ["one"]}, ValueError, "got 1 captions for 2 images"),
        ({"columns": 0}, ValueError, "columns must be at least 1"),
        ({"padding": -1}, ValueError, "padding must be at least 0"),
        ({"cell_size": (1, 2, 3)}, ValueError, "a width and a height"),
    ],
)
def test_bad_arguments(kwargs, error, message):
    with pytest.raises(error, match=message):
        image_grid(**{"images": [blank(), blank()]} | kwargs)


@pytest.mark.parametrize("count", [1, 10, 11, 64])
def test_every_image_of_a_float_batch_keeps_its_own_values(count):
    batch = np.random.default_rng(0).integers(0, 256, (count, 32, 32, 3), dtype=np.uint8)
    assert np.array_equal(image_grid(batch / 255, columns=1, padding=0), np.vstack(batch))


def test_arrays_that_the_caller_holds_are_resized_only_once(monkeypatch, rgb):
    monkeypatch.setattr(_grid, "_MOST_PIXELS", 16 * 16 * 12)
    assert image_grid([rgb] * 16) == image_grid([rgb] * 16, cell_size=(16, 12))


def test_without_a_cell_size_memory_follows_the_grid(monkeypatch):
    monkeypatch.setattr(_grid, "_MOST_PIXELS", 400_000)
    tracemalloc.start()
    try:
        grid = image_grid((blank(200, 200, level) for level in range(250)), columns=25, padding=0)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * 3 * 400_000  # all the frames would take 25 times the grid
    assert np.asarray(grid)[20::40, 20::40, 0].ravel().tolist() == list(range(250))


@pytest.mark.parametrize(
    ("image", "function"),
    [
        (np.eye(16, dtype=np.uint8), "draw_masks"),
        (torch.arange(256).view(16, 16) % 21, "draw_masks"),
        (Image.fromarray(np.array([[0, 3], [255, 12]], np.uint8)), "draw_masks"),
        (torch.linspace(0, 3, 196).softmax(0).view(14, 14), "draw_heatmap"),
        (torch.eye(196)[0].mul(6).softmax(0).view(14, 14), "draw_heatmap"),
    ],
)
@pytest.mark.parametrize("draw", [image_grid, to_pil])
def test_a_map_that_comes_out_black_names_its_function(draw, image, function):
    with pytest.warns(UserWarning, match=f"almost all black.*{function}"):
        draw(image)


@pytest.mark.parametrize("image", [np.eye(16), np.eye(16, dtype=int), 255 * np.eye(16, dtype=np.uint8)])
def test_a_mask_that_shows_gets_no_warning(image):
    assert image_grid(image, padding=0).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(("rows", "cols"), [(1, 1), (1, 4), (4, 1), (2, 3)])
def test_the_pasted_call_gives_the_pasted_picture(rows, cols):
    pixels = np.random.default_rng(0).integers(0, 256, (rows, cols, 10, 14, 3), dtype=np.uint8)
    images = [Image.fromarray(image) for row in pixels for image in row]
    expected = Image.fromarray(np.vstack([np.hstack(row) for row in pixels]))
    assert image_grid(images, rows, cols) == image_grid(images, np.int64(rows), cols=cols) == expected
    assert image_grid(imgs=images, rows=rows, cols=cols) == expected
    assert image_grid(images, rows=rows) == image_grid(images, cols=cols) == expected
    assert image_grid(images, rows, cols, resize=7).size == (7 * cols, 7 * rows)


def test_spare_cells_stay_white():
    grid = image_grid([blank(10, 10)] * 2, 2, 3)
    assert (grid.size, extent(changed(grid, 255))) == ((30, 20), (0, 0, 19, 9))


def test_a_number_is_still_the_caption_of_one_image():
    assert image_grid(blank(), 3) == image_grid(blank(), ["3"])
    assert image_grid([blank()] * 2, [1, 2], rows=1, cols=2, padding=2) == image_grid([blank()] * 2, ["1", "2"])


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        ((2, 2), {}, ValueError, "5 images do not fit in 2 rows of 2"),
        ((2,), {}, ValueError, "rows= or cols="),
        ((0, 5), {}, ValueError, "rows"),
        ((), {"cols": 2, "columns": 3}, TypeError, "both columns and cols"),
    ],
)
def test_bad_shapes(args, kwargs, error, message):
    with pytest.raises(error, match=message):
        image_grid([blank()] * 5, *args, **kwargs)


def test_rows_by_position_may_be_any_integer():
    images = np.zeros((6, 3, 8, 8))
    assert image_grid(images, torch.tensor(2), 3).size == (24, 16)
    with pytest.raises(TypeError, match=r"rows is 2\.0"):
        image_grid(images, 6 / 3, 3)
