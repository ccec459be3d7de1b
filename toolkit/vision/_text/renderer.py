"""Measuring, shortening, wrapping and drawing text. Words are cached, since labels repeat them with new scores."""

import bisect
import functools
import math
import unicodedata
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, features

from toolkit._base.arguments import check_integer
from toolkit._base.text import abridge, printable
from toolkit.vision._cache import ArrayCache
from toolkit.vision._inputs import PendingWarnings
from toolkit.vision._paint import blend
from toolkit.vision._text.fonts import Font, load, read_font, split_by_font
from toolkit.vision._types import Colour, FilePath, Pixels

_ELLIPSIS = "…"
_MOST_LINES = 3


class _Word(NamedTuple):
    runs: list[tuple[Font, str, float]]  # each with the x at which it starts
    width: int
    missing: str  # the characters that no font has


class TextRenderer:
    """One font at one size. Its lines are `height` pixels high, whatever they hold."""

    def __init__(self, font: FilePath | None, size: int, pending: PendingWarnings) -> None:
        self.font = read_font(font)
        self.size = check_integer("font_size", size)
        self.height = _line_height(self.size)
        self._pending = pending

    def width(self, text: str) -> int:
        width, missing = _measure(text, self.font, self.size)
        if missing:
            self._warn_of_missing(missing)
        return width

    def fonts(self, text: str) -> list[Font]:
        words = [_lay_out(word, self.font, self.size) for word in _words(text)]
        return [font for word in words for font, _, _ in word.runs]

    def shorten(self, text: str, width: int) -> str:
        """`text`, or as much of it as fits in `width` with an ellipsis."""
        if self._fits(text, width):
            return text
        return text[: self._characters_that_fit(text, width, _ELLIPSIS)].rstrip() + _ELLIPSIS

    def wrap(self, text: str, width: int) -> list[str]:
        """`text` in a few lines, broken at its own line ends, and at spaces where it has them."""
        remaining = [line for line in map(one_line, text.splitlines()) if line]
        lines: list[str] = []
        while remaining and len(lines) < _MOST_LINES - 1:
            line = remaining.pop(0)
            if not self._fits(line, width):
                end = max(1, self._characters_that_fit(line, width))
                last_space = line.rfind(" ", 0, end + 1)
                if last_space > 0:
                    end = last_space
                overflow = line[end:].lstrip()
                if overflow:
                    remaining.insert(0, overflow)
                line = line[:end]
            lines.append(line)
        if remaining:
            lines.append(self.shorten(" ".join(remaining), width))
        return lines

    def write(
        self, canvas: Pixels, text: str, x: int, y: int, colour: Colour, background: Colour | None, margin: int = 0
    ) -> None:
        """Draw a line from its top left corner, with a `margin` at each end, on a `background` if there is one."""
        if _right_to_left(text) and not features.check_feature("raqm"):
            self._pending.add(
                "layout",
                f"{text!r} is drawn backwards, since Pillow lays out right-to-left scripts only with Raqm; "
                "its wheels need FriBiDi for that (on Debian and Ubuntu: apt install libfribidi0)",
            )
        for part, before, after in _parts(text, margin):
            if background is None:
                tile = _line_mask(part, self.font, self.size, before, after)
            else:
                tile = _tile[part, self.font, self.size, before, after, colour, background]
            area = canvas[y : y + self.height, x : x + tile.shape[1]]
            x += tile.shape[1]
            if tile.size != area.size:
                tile = tile[: area.shape[0], : area.shape[1]]
            area[...] = blend(area, colour, tile[..., None]) if background is None else tile

    def _warn_of_missing(self, missing: str) -> None:
        characters = abridge([f"{c!r} (U+{ord(c):04X})" for c in dict.fromkeys(missing)], 3)
        self._pending.add(
            "font",
            f"no installed font has {characters}; pass font= the path of one that does. For Chinese, Japanese "
            "and Korean, that is Noto Sans CJK (on Debian and Ubuntu: apt install fonts-noto-cjk)",
        )

    def _fits(self, text: str, width: int) -> bool:
        # No character is narrower than a pixel, so a very long text is refused without being laid out.
        return len(text) <= width and self.width(text) <= width

    def _characters_that_fit(self, text: str, width: int, suffix: str = "") -> int:
        """How many characters of `text` fit in `width`, with `suffix` after them."""
        counts = range(1, min(len(text), width) + 1)
        return bisect.bisect_right(counts, width, key=lambda count: self.width(text[:count] + suffix))


@functools.lru_cache(maxsize=256)
def one_line(text: str) -> str:
    """`text` with single spaces for its white space, accents composed, and control codes spelt out."""
    line = " ".join(text.split())
    return line if line.isascii() and line.isprintable() else printable(unicodedata.normalize("NFC", line))


def _line_height(size: int) -> int:
    return round(size * 1.3)


def _space(size: int) -> int:
    return round(size * 0.3)


@functools.lru_cache(maxsize=4096)
def _parts(text: str, margin: int) -> list[tuple[str, int, int]]:
    """The parts of a line that are cached in colour, each with the blank columns before and after it.

    The last digit of a score is a part of its own, so that a class needs 20 tiles for its 100 scores.
    """
    if text[-3:-2] == "." and text[-2:].isdigit() and text.isascii():
        return [(text[:-1], margin, 0), (text[-1], 0, margin)]
    return [(text, margin, margin)]


def _right_to_left(text: str) -> bool:
    return not text.isascii() and any(unicodedata.bidirectional(c) in ("R", "AL") for c in text)


def _words(text: str) -> list[str]:
    """The pieces to cache. A right-to-left line stays in one piece, since its words are not drawn in their order."""
    return [text] if _right_to_left(text) else text.split(" ")


@functools.lru_cache(maxsize=4096)
def _measure(text: str, font: Font, size: int) -> tuple[int, str]:
    """The width of a line, and the characters in it that no font has."""
    width, missing = 0, ""
    for part, _, _ in _parts(text, 0):
        width -= _space(size)
        for word in _words(part):
            _, word_width, word_missing = _lay_out(word, font, size)
            width, missing = width + _space(size) + word_width, missing + word_missing
    return width, missing


@functools.lru_cache(maxsize=4096)
def _lay_out(word: str, font: Font, size: int) -> _Word:
    pieces, missing = split_by_font(word, font)
    runs, x, right = [], 0.0, 0.0
    for run_font, run in pieces:
        face = load(run_font, size)
        ink_left, _, ink_right, _ = face.getbbox(run)
        x = max(x, -ink_left)  # a j reaches to the left of where it starts
        runs.append((run_font, run, x))
        right = x + ink_right
        x += face.getlength(run)
    return _Word(runs, math.ceil(max(x, right)), missing)


@ArrayCache
def _mask(word: str, font: Font, size: int) -> Pixels:
    runs, width, _ = _lay_out(word, font, size)
    mask = Image.new("L", (width, _line_height(size)))
    baseline = round(size * 0.98)
    for run_font, run, x in runs:
        ImageDraw.Draw(mask).text((x, baseline), run, 255, load(run_font, size), anchor="ls")
    return np.frombuffer(mask.tobytes(), np.uint8).reshape(mask.height, mask.width)


def _line_mask(text: str, font: Font, size: int, before: int, after: int) -> Pixels:
    masks = [_mask[word, font, size] for word in _words(text)]
    width = sum(mask.shape[1] for mask in masks) + _space(size) * (len(masks) - 1)
    line = np.zeros((_line_height(size), before + width + after), np.uint8)
    x = before
    for mask in masks:
        line[:, x : x + mask.shape[1]] = mask
        x += mask.shape[1] + _space(size)
    return line


@ArrayCache
def _tile(text: str, font: Font, size: int, before: int, after: int, colour: Colour, background: Colour) -> Pixels:
    return _ramp(colour, background).take(_line_mask(text, font, size, before, after), axis=0)


@functools.lru_cache(maxsize=4096)
def _ramp(colour: Colour, background: Colour) -> Pixels:
    """The colour for each of a mask's 256 levels, from the background's to the text's."""
    return blend(np.array(background, np.uint8), colour, np.arange(256, dtype=np.uint8)[:, None])
