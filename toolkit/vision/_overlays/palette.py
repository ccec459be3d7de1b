"""Colours for a known list of classes, each as far as possible from all those before it.

This is farthest-point sampling of the RGB cube, in a space where distance follows perceived difference. It is greedy,
so a class keeps its colour when more are added after it.
"""

import functools

import numpy as np

from toolkit.vision._types import Array, Colour

# Blue, orange, green, red, purple and yellow come first, since the search below would begin with garish extremes.
_FIRST = ((30, 100, 235), (255, 135, 20), (60, 190, 70), (215, 35, 45), (165, 50, 205), (250, 215, 30))
_COUNT = 256
# From linear sRGB to XYZ, with each row divided by the D65 white (IEC 61966-2-1).
_TO_XYZ = np.array([[0.4339, 0.3762, 0.1899], [0.2126, 0.7152, 0.0722], [0.0177, 0.1095, 0.8728]])


def class_colour(position: int) -> Colour:
    return _palette()[position % _COUNT]


@functools.cache
def _palette() -> list[Colour]:
    levels = np.arange(15, 256, 16)
    cube = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(-1, 3)
    lightness, a, b = _perceptual(cube).T
    stands_out = (lightness > 32) & (lightness < 90) & (np.hypot(a, b) > 17)  # not dark, pale or grey
    candidates = np.vstack([_FIRST, cube[stands_out]])
    places = _perceptual(candidates)
    distance_to_chosen = np.full(len(candidates), np.inf)
    colours = []
    for position in range(_COUNT):
        choice = position if position < len(_FIRST) else int(distance_to_chosen.argmax())
        colours.append(tuple(candidates[choice].tolist()))
        distance_to_chosen = np.minimum(distance_to_chosen, np.linalg.norm(places - places[choice], axis=1))
    return colours


def _perceptual(colours: Array) -> Array:
    """CIELAB with its chroma compressed by CIE94's weight, since the eye tells vivid colours apart less well."""
    levels = colours / 255  # none is dark enough for the linear parts of sRGB and CIELAB to matter
    x, y, z = np.cbrt(((levels + 0.055) / 1.055) ** 2.4 @ _TO_XYZ.T).T
    a, b = 500 * (x - y), 200 * (y - z)
    weighted_chroma = 0.045 * np.hypot(a, b) + 1e-9
    compression = np.log1p(weighted_chroma) / weighted_chroma
    return np.stack([116 * y - 16, a * compression, b * compression], axis=1)
