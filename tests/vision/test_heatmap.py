import functools

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib import colormaps

from tests.vision.looking import blank, changed, where
from toolkit import vision

draw_heatmap = functools.partial(vision.draw_heatmap, fit="stretch")


def test_the_colours_are_matplotlibs_over_torchs_resizing():
    values = torch.rand(1, 1, 5, 7, generator=torch.Generator().manual_seed(0))
    resized = torch.nn.functional.interpolate(values, (100, 200), mode="bilinear")[0, 0].numpy()
    expected = 0.25 * 128 + 0.75 * colormaps["magma"](resized / 2, bytes=True)[..., :3]
    assert np.abs(draw_heatmap(blank(), values, colormap="magma", opacity=0.75, limits=(0, 2)) - expected).max() < 2.5


def test_without_limits_the_finite_values_span_the_colormap():
    drawn = draw_heatmap(blank(5, 1), [[-np.inf, 1e-9, 2e-9, 3e-9, np.inf]], colormap="gray", opacity=1)
    assert drawn[0, :, 0].tolist() == pytest.approx([0, 0, 128, 255, 255], abs=1)


def test_nan_is_clear_and_leaves_its_neighbours_alone():
    drawn = draw_heatmap(blank(), [[1, np.nan], [1, 1]], colormap="gray", opacity=1, limits=(0, 1))
    assert not changed(drawn)[:50, 100:].any()
    assert where(drawn, 255).sum() == 3 * 50 * 100
    masked = np.ma.masked_equal([[1, 7], [1, 1]], 7)
    assert np.array_equal(draw_heatmap(blank(), masked, colormap="gray", opacity=1, limits=(0, 1)), drawn)
    with pytest.warns(UserWarning, match="every value is NaN"):
        assert not changed(draw_heatmap(blank(), np.full((2, 2), np.nan))).any()


@pytest.mark.parametrize(
    ("size", "grid"), [((224, 224), (14, 14)), ((512, 600), (14, 14)), ((512, 600), (37, 32)), ((640, 480), (34, 45))]
)
def test_a_flat_vector_finds_its_grid(size, grid):
    values = np.random.default_rng(0).random(grid)
    for flat in (values.ravel(), values.reshape(1, -1), values.reshape(-1, 1)):
        assert np.array_equal(draw_heatmap(blank(*size), flat), draw_heatmap(blank(*size), values))


def test_a_row_for_each_head_warns():
    with pytest.warns(UserWarning, match="attention heads"):
        draw_heatmap(blank(), np.ones((12, 196)))


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"values": np.ones(197)}, r"a class token before 14×14 patches; pass values\[1:\]"),
        ({"values": np.ones(50)}, "a class token before 7×7"),  # although 5×10 suits the image
        ({"values": np.ones(261)}, r"four registers before 16×16 patches; pass values\[5:\]"),
        ({"values": np.ones(144), "image": blank(160, 90)}, "9×16 or 12×12"),
        ({"values": np.ones(1009)}, "no likely grid"),
        ({"values": np.ones((12, 14, 14))}, "Pick one head"),
        ({"limits": (1, 0)}, "the lower first"),
        ({"colormap": "heat"}, "unknown colormap"),
    ],
)
def test_bad_arguments(kwargs, message):
    with pytest.raises(ValueError, match=message):
        draw_heatmap(**{"image": blank(), "values": np.eye(3)} | kwargs)


@pytest.mark.parametrize(("shape", "zoom"), [((7, 7), 74), ((3, 40), 13), ((600, 20), 1)])
def test_a_matrix_alone_has_matplotlibs_colours_in_square_cells(shape, zoom):
    matrix = np.random.default_rng(0).integers(0, 100, shape) / 99.01
    matrix[0, 1] = np.nan
    expected = matplotlib.colormaps["magma"](matrix, bytes=True)[..., :3]
    expected[0, 1] = 255
    for args in [(None, matrix), (matrix[None],)]:
        drawn = draw_heatmap(*args, colormap="magma", limits=(0, 1))
        assert np.array_equal(drawn, expected.repeat(zoom, axis=0).repeat(zoom, axis=1))


@pytest.mark.parametrize("mask", [-1e9, torch.finfo(torch.float32).min, torch.finfo(torch.float16).min])
def test_masked_logits_are_drawn_as_minus_infinity_is(mask):
    logits, future = torch.randn(8, 8, generator=torch.Generator().manual_seed(0)), torch.ones(8, 8).triu(1).bool()
    assert vision.draw_heatmap(logits + future * mask) == vision.draw_heatmap(logits.masked_fill(future, -torch.inf))
    assert len(vision.draw_heatmap(future * mask).getcolors()) == 2
