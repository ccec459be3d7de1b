"""Colours: those that users name, and a stable default for each label."""

from __future__ import annotations

import functools
import numbers
import zlib
from collections.abc import Mapping, Sequence

from PIL import ImageColor

from toolkit.vision._inputs import as_array, is_collection, to_builtin
from toolkit.vision._types import Colour, ColoursLike, Label

BLACK, WHITE = (0, 0, 0), (255, 255, 255)

# A ring of hues that stand out from photographs, in steps that look about equal.
_WHEEL = (
    (36, 110, 240),
    (0, 180, 230),
    (0, 200, 160),
    (60, 190, 70),
    (170, 215, 30),
    (255, 205, 20),
    (255, 135, 20),
    (235, 50, 50),
    (240, 60, 150),
    (190, 60, 220),
    (115, 75, 240),
)
_TONES = ((BLACK, 0.0), (WHITE, 0.3), (BLACK, 0.12))  # what each tone mixes in, and how much
_GOLDEN = 0.3819660112501051  # steps of this fraction of a turn keep neighbouring class ids furthest apart
_SEED = 1204  # chosen so that the commonest COCO classes look unlike one another


@functools.lru_cache(maxsize=4096)
def colour_of(label: str | int) -> Colour:
    if isinstance(label, str):
        label = zlib.crc32(label.encode(errors="surrogatepass"), _SEED)  # hash() differs between processes
    turns = label % 2**32 * _GOLDEN % 1
    step, fraction = divmod(turns * len(_WHEEL), 1)
    hue = _mix(_WHEEL[int(step)], _WHEEL[(int(step) + 1) % len(_WHEEL)], fraction)
    tint, strength = _TONES[label // 4 % len(_TONES)]
    colour = _mix(hue, tint, strength)
    while 0.175 < _luminance(colour) < 0.27:  # neither black nor white reads well on these
        colour = _mix(colour, BLACK, 0.04)
    return colour


@functools.lru_cache(maxsize=4096)
def text_colour_on(colour: Colour) -> Colour:
    """Black or white, whichever has the higher contrast ratio by WCAG 2. That is never below 4.5."""
    against_black = (_luminance(colour) + 0.05) / 0.05
    against_white = 1.05 / (_luminance(colour) + 0.05)
    return BLACK if against_black > against_white else WHITE


def read_colours(
    colors: ColoursLike | None, labels: Sequence[Label], name: str = "colors", noun: str = "boxes"
) -> list[Colour]:
    """A colour for each label, from None, one colour, one for each (spares are fine), or a mapping from labels."""
    if colors is None or isinstance(colors, Mapping):
        chosen = {to_builtin(label): _parse(colour, name) for label, colour in (colors or {}).items()}
        keys = [index if label is None else label for index, label in enumerate(labels)]  # unlabelled boxes differ too
        return [chosen.get(label) or colour_of(key) for label, key in zip(labels, keys, strict=True)]
    if not is_collection(colors):
        return [_parse(colors, name)] * len(labels)
    items = list(to_builtin(colors))
    if items and isinstance(items[0], numbers.Real):  # the channels of one colour
        return [_parse(items, name)] * len(labels)
    if len(items) < len(labels):
        raise ValueError(f"got {len(items)} {name} for {len(labels)} {noun}; give one colour, or one for each")
    return [_parse(colour, name) for colour in items[: len(labels)]]


def _parse(colour: object, name: str) -> Colour:
    try:
        values = as_array(ImageColor.getrgb(colour) if isinstance(colour, str) else colour, name)
    except (TypeError, ValueError):
        values = None
    if values is None or values.shape not in ((3,), (4,)) or not ((values >= 0) & (values <= 255)).all():
        raise ValueError(
            f"{colour!r} in {name} is not a colour; expected a name, '#rrggbb', "
            "or red, green and blue as ints in 0-255 or floats in 0-1"
        )
    white = 1 if values.dtype.kind == "f" and values.max() <= 1 else 255
    return tuple(round(value * 255 / white) for value in values[:3].tolist())


def _luminance(colour: Colour) -> float:
    """Relative luminance, as WCAG 2 defines it for sRGB."""
    red, green, blue = (_linear(channel / 255) for channel in colour)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def _linear(level: float) -> float:
    return level / 12.92 if level <= 0.04045 else ((level + 0.055) / 1.055) ** 2.4


def _mix(a: Colour, b: Colour, fraction: float) -> Colour:
    return tuple(round(x + (y - x) * fraction) for x, y in zip(a, b, strict=True))
