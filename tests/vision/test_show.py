import itertools
import os
import subprocess
import sys
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from matplotlib.font_manager import findfont, get_font

from tests.vision.looking import blank
from toolkit.vision import show
from toolkit.vision._text import fonts as _fonts


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def render(figure):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # matplotlib's "glyph missing"
        figure.canvas.draw()
    return np.asarray(figure.canvas.buffer_rgba())[..., :3]


def test_one_image_without_ticks(rgb):
    (axes,) = show(torch.tensor(rgb).permute(2, 0, 1) / 127.5 - 1, mean=0.5, std=0.5).axes
    assert (axes.images[0].get_array() == rgb).all()
    assert len(axes.get_xticks()) == len(axes.get_yticks()) == 0


@pytest.mark.parametrize(("count", "columns", "expected"), [(4, None, (1, 4)), (4, 2, (2, 2)), (64, None, (8, 8))])
def test_a_few_stand_in_a_row_and_many_stay_readable(count, columns, expected):
    boxes = [axes.get_window_extent() for axes in show(np.zeros((count, 32, 32, 3)), columns=columns).axes]
    assert (len({round(box.y0) for box in boxes}), len({round(box.x0) for box in boxes})) == expected
    assert len(boxes) == count
    assert min(box.width for box in boxes) > 128


@pytest.mark.parametrize(("size", "inches"), [((28, 28), 5), ((700, 700), 7), ((3000, 3000), 8), ((1920, 1080), 10.67)])
def test_a_large_image_gets_a_large_figure(size, inches):
    figure = show(blank(*size))
    assert figure.axes[0].get_window_extent().width / figure.dpi == pytest.approx(inches, abs=0.01)


def test_grey_is_grey_at_its_own_level():
    pixels = render(show(np.full((8, 8), 0.25)))
    assert pixels[len(pixels) // 2, pixels.shape[1] // 2].tolist() == [64, 64, 64]


def test_captions_are_plain_text():
    caption = r"$5 or $\bad_{"
    with plt.rc_context({"text.usetex": True, "figure.autolayout": True}):
        figure = show(blank(), caption)
    render(figure)
    assert figure.axes[0].get_title() == caption


def test_long_captions_touch_nothing():
    figure = show([blank(50, 50)] * 9, ["Wide Words Will Wrap " * 20] * 9)
    render(figure)
    boxes = [artist.get_window_extent() for axes in figure.axes for artist in (axes, axes.title)]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert all(figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max) for box in boxes)


@pytest.mark.usefixtures("cjk_font")
def test_chinese_captions_have_their_glyphs():
    assert (render(show(blank(), "一只猫")) != render(show(blank(), "两条狗"))).any()


@pytest.mark.parametrize("name", ["DejaVuSans-Bold", "DejaVuSerif-Italic", "DejaVuSansMono"])
def test_captions_use_the_face_of_the_font_given(name):
    (axes,) = show(blank(), "cat", font=_fonts.read_font(None).replace("DejaVuSans", name)).axes
    assert get_font(findfont(axes.title.get_fontproperties())).postscript_name == name


def test_a_refused_call_leaves_no_figure_open():
    with pytest.raises(ValueError, match="got 2 captions for 1 images"):
        show(blank(), ["a", "b"])
    assert not plt.get_fignums()


def test_without_a_display(tmp_path):
    code = "import numpy, sys; from toolkit.vision import show; show(numpy.eye(8)).savefig(sys.argv[1])"
    env = {key: value for key, value in os.environ.items() if key not in ("DISPLAY", "WAYLAND_DISPLAY", "MPLBACKEND")}
    result = subprocess.run([sys.executable, "-c", code, tmp_path / "a.png"], env=env, capture_output=True, check=True)
    assert b"Warning" not in result.stderr
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_a_pdf_keeps_every_pixel_and_a_png_is_smoothed(tmp_path):
    stripes = np.zeros((540, 1920), np.uint8)
    stripes[:, ::2] = 255
    figure = show([stripes] * 4)
    figure.savefig(tmp_path / "a.pdf")
    assert b"/Width 1920" in (tmp_path / "a.pdf").read_bytes()
    pixels, box = render(figure), figure.axes[0].get_window_extent()
    row = pixels[-int(box.y0 + box.height / 2), int(box.x0) + 5 : int(box.x1) - 5]
    assert np.abs(row.astype(int) - 128).max() < 20


@pytest.mark.parametrize(("backend", "left_open"), [("module://matplotlib_inline.backend_inline", 0), ("agg", 1)])
def test_a_figure_that_a_notebook_has_displayed_is_not_left_to_be_shown_again(monkeypatch, backend, left_open):
    figure = show(blank())
    monkeypatch.setattr(plt, "get_backend", lambda: backend)
    assert len(plt.get_fignums()) == 1
    figure._repr_html_()
    assert len(plt.get_fignums()) == left_open
