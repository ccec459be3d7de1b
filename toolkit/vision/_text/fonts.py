"""Finding a font for each character. A font is the path of its file, or None for the one inside Pillow."""

import functools
import importlib.util
import os
import unicodedata
from pathlib import Path
from typing import TypeAlias, cast

from PIL import ImageFont

from toolkit.vision._types import FilePath

Font: TypeAlias = str | None

_STYLED = ("bold", "italic", "oblique", "light", "thin", "black", "medium", "condensed", "mono", "serif")


def read_font(font: FilePath | None) -> Font:
    if font is None:
        return _default_font()
    if not isinstance(font, str | os.PathLike):
        raise TypeError(f"font must be the path or file name of a font; got {type(font).__name__}")
    try:
        return cast(str, load(os.fspath(font), 16).path)  # Pillow looks up a bare file name in the system's folders
    except OSError as error:
        raise OSError(f"cannot open the font {os.fspath(font)!r} ({error}); pass a .ttf, .otf or .ttc file") from None


@functools.lru_cache(maxsize=32)
def load(font: Font, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(font, size) if font else cast(ImageFont.FreeTypeFont, ImageFont.load_default(size))


def split_by_font(text: str, font: Font) -> tuple[list[tuple[Font, str]], str]:
    """`text` as runs that one font can draw, preferring `font`; and the characters that no font has."""
    fonts = [font]
    runs: list[tuple[Font, str]] = []
    run_font, run, missing = font, "", ""
    for character in text:
        # Spaces, joiners and variation selectors draw nothing, and belong with what they follow.
        if unicodedata.category(character) in ("Zs", "Cf") or "\ufe00" <= character <= "\ufe0f":
            run += character
            continue
        able = [known for known in fonts if _has(known, character)]
        installed = None if able else _find_installed(character)
        if installed:
            fonts.append(installed)
            able = [installed]
        if not able:
            missing += character
        chosen = able[0] if able else font
        if run and chosen != run_font:
            runs.append((run_font, run))
            run = ""
        run_font = chosen
        run += character
    if run:
        runs.append((run_font, run))
    return runs, missing


@functools.cache
def _default_font() -> Font:
    """The DejaVu Sans that matplotlib ships, so that text has the same face on every machine."""
    spec = importlib.util.find_spec("matplotlib")  # which does not import it
    if spec is None or spec.origin is None:
        return None
    bundled = Path(spec.origin).with_name("mpl-data") / "fonts/ttf/DejaVuSans.ttf"
    return str(bundled) if bundled.is_file() else None


@functools.cache
def _installed() -> list[str]:
    """The font files of this machine, plain sans-serif faces first."""
    from matplotlib.font_manager import findSystemFonts

    found = findSystemFonts()
    if "CONDA_PREFIX" in os.environ:  # matplotlib finds conda's fonts only where conda's fontconfig is installed too
        found += findSystemFonts([str(Path(os.environ["CONDA_PREFIX"], "fonts"))])
    files = {Path(file) for file in found}

    def rank(path: Path) -> tuple[int, bool, Path]:
        name = path.name.lower()
        return sum(style in name for style in _STYLED), "sans" not in name, path

    # A last-resort font has every character, and draws each as a placeholder.
    return [str(path) for path in sorted(files, key=rank) if "lastresort" not in path.name.lower()]


@functools.lru_cache(maxsize=4096)
def _find_installed(character: str) -> Font:
    return next((font for font in _installed() if _has(font, character)), None)


@functools.lru_cache(maxsize=16384)
def _has(font: Font, character: str) -> bool:
    """Pillow shows no character map, but a font draws whatever it lacks as it draws U+FFFF, which none has."""
    try:
        face = load(font, 16).font_variant(layout_engine=ImageFont.Layout.BASIC) if font else load(None, 16)
        glyph = bytes(face.getmask(character))
        placeholder = bytes(face.getmask("\uffff"))
    except OSError:  # a damaged file, or bitmap emoji that come in one size
        return False
    return glyph != placeholder and any(glyph)
