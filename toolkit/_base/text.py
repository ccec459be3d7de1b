"""Text for terminals, logs and notebooks, in which a user's strings stay text."""

import html
import os
import re
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import IO

# Control codes, line separators, bidirectional overrides and lone surrogates: all can disguise or break a printout.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# The characters that printouts draw with, and what replaces each where the stream's encoding lacks it.
_ASCII_FALLBACKS = {"├": "+", "└": "`", "│": "|", "─": "-", "×": "x", "…": "...", "→": "->", "«": "{", "»": "}"}
_LONGEST_NAME = 300
_COLUMN_CHARACTERS = 100_000  # every row is padded to the longest cell, so a long table allows no long names


def printable(text: str) -> str:
    """`text` on one line, with whatever a terminal would obey written as its Python escape."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def encodable(text: str, stream: IO[str] | None = None) -> str:
    """`text` as `stream`, by default stdout, can write it. Redirected output is cp1252 on Windows, for example.

    Lines and signs that the encoding lacks become their nearest ASCII, and any other character its Python escape.
    """
    if text.isascii():
        return text
    encoding = getattr(sys.stdout if stream is None else stream, "encoding", None)
    if not isinstance(encoding, str):  # as of a StringIO, which takes any text
        return text
    for character, fallback in _ASCII_FALLBACKS.items():
        if character in text and not character.encode(encoding, "ignore"):
            text = text.replace(character, fallback)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def print_lines(lines: Iterable[str], stream: IO[str] | None = None) -> None:
    """Print to `stream`, by default stdout, whatever its encoding."""
    print(encodable("\n".join(lines), stream), file=stream)


def escape_html(text: str) -> str:
    # Notebooks hand text between dollar signs to MathJax, which does not look across elements.
    return html.escape(printable(text)).replace("$", "<span>$</span>")


def wants_colour(stream: IO[str] | None) -> bool:
    """Whether `stream` is a terminal whose user has not opted out (https://no-color.org)."""
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    isatty = getattr(stream, "isatty", None)
    return isatty is not None and bool(isatty())


def format_bytes(size: float) -> str:
    """A size in binary units: `format_bytes(1536)` is `'1.5 KiB'`."""
    if size < 1024:
        return f"{size:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB"):  # noqa: B007
        size /= 1024
        if round(size, 1) < 1024:
            break
    return f"{size:.1f} {unit}"


def shorten(text: str, limit: int = _LONGEST_NAME) -> str:
    """`text`, without its middle if it is too long for a table's cell or a message."""
    half = limit // 2
    return text if len(text) <= limit else f"{text[:half]}…{text[-half:]}"


def abridge(items: Sequence[object], limit: int = 8) -> str:
    """The first few items for a message: `'a, b and 3 more'`."""
    shown = ", ".join(printable(shorten(str(item))) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def counted(number: int, noun: str) -> str:
    """`'1 file'`, or `'1,024 files'`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _width(text: str) -> int:
    """The columns that `text` takes in a terminal."""
    if text.isascii():
        return len(text)
    spacing = [character for character in text if not unicodedata.combining(character)]
    wide = [character for character in spacing if unicodedata.east_asian_width(character) in ("W", "F")]
    return len(spacing) + len(wide)


@dataclass(frozen=True)
class Table:
    """Cells with lines of prose above and below. `align` has a `<` or `>` for each column."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    align: str
    above: Sequence[str] = ()
    below: Sequence[str] = ()

    def text(self, stream: IO[str] | None = None) -> str:
        """The table in characters that `stream`, by default stdout, can write."""

        def shown(text: str) -> str:
            return encodable(printable(text), stream)

        rows = [self.header, *self.rows] if self.rows else []
        limit = max(_LONGEST_NAME, _COLUMN_CHARACTERS // (len(rows) + 1))
        grid = [[shown(shorten(cell, limit)) for cell in row] for row in rows]  # escapes count for the widths
        widths = [max(map(_width, column)) for column in zip(*grid, strict=True)]

        def pad(cell: str, width: int, side: str) -> str:
            space = " " * (width - _width(cell))
            return cell + space if side == "<" else space + cell

        lines = ["  ".join(map(pad, row, widths, self.align)).rstrip() for row in grid]
        return "\n".join([*map(shown, self.above), *lines, *map(shown, self.below)])

    def html(self) -> str:
        sides = ["left" if side == "<" else "right" for side in self.align]

        def row(tag: str, cells: Sequence[str]) -> str:
            inner = "".join(
                f'<{tag} style="text-align:{side};white-space:pre;padding:0 .6em">{escape_html(cell)}</{tag}>'
                for cell, side in zip(cells, sides, strict=True)
            )
            return f"<tr>{inner}</tr>"

        def prose(lines: Sequence[str]) -> str:
            return "".join(f"<div>{escape_html(line)}</div>" for line in lines)

        body = "".join(row("td", cells) for cells in self.rows)
        table = f"<table><thead>{row('th', self.header)}</thead><tbody>{body}</tbody></table>" if body else ""
        return f'<div style="font-family:monospace">{prose(self.above)}{table}{prose(self.below)}</div>'
