"""What every syntax shares: its interface, and the pieces of its patterns.

The text may be hostile, so each pattern takes linear time. A repeat of unbounded length is either followed only by
optional parts, so that the match cannot fail, or cannot run over the character with which the pattern starts.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

NUMBER = r"-?(?:[0-9]{1,12}(?:\.[0-9]{0,24})?|\.[0-9]{1,24})"
CUT_OR_MALFORMED = "cut off or malformed"
FOREIGN = "not in this dialect"

# What looks like coordinates in any dialect. Each syntax tries this last, so that a wrong `dialect=` is reported.
_AXIS = r"[xyXY]_?(?:[0-9]|min|max|center)?|c[xy]|left|top"
_VALUE = rf"""["']?\s*+[:=]\s*+["']?{NUMBER}[\s,"']*+"""
STRAY = "|".join(
    [
        rf"(?<![0-9.]){NUMBER}(?:[\s()\[\]]*[,\uff0c、][\s()\[\]]*{NUMBER}){{3,}}",
        rf"\[{NUMBER}(?:\s+{NUMBER}){{3}}\]",
        rf"[(\[]\s*{NUMBER}\s*,\s*{NUMBER}\s*[)\]]",
        r"""(?:box|point)["']\s*:\s*\[[^{}\]]*""",
        r"(?:<(?:loc_?|patch_index_)[0-9]+>)+",
        r"<(?:points?|tracks)\b[^<>]*",
        r"""\bx[0-9]*=["'][0-9][^<>]*""",
        rf"""["']?\b(?:{_AXIS}){_VALUE}(?:(?:{_AXIS}|right|bottom|width|height|w|h){_VALUE})+""",
        r"(?:box|point)_2d\W{0,3}:[^{}\]]*",
    ]
)


class Mention(NamedTuple):
    """A box or a point in the text. With a `fault`, it is text that looked like one and could not be read."""

    text: str
    label: str | None = None
    numbers: Sequence[float] = ()
    fault: str | None = None


Entry = tuple[str | None, Sequence[str]]  # a label, and the numbers to write with it


class Syntax(Protocol):
    @property
    def writes_boxes(self) -> bool: ...

    @property
    def writes_points(self) -> bool: ...

    def read(self, text: str) -> Iterator[Mention]: ...

    def write(self, entries: Sequence[Entry]) -> str: ...


def listed(count: int) -> str:
    """A pattern for `count` comma-separated numbers."""
    return r"\s*" + r"\s*,\s*".join([NUMBER] * count) + r"\s*"


def numbers_in(text: str) -> list[float]:
    return [float(number) for number in re.findall(NUMBER, text)]


def by_label(entries: Sequence[Entry]) -> Iterator[tuple[str | None, list[Sequence[str]]]]:
    """Group consecutive entries that have the same label."""
    for label, group in itertools.groupby(entries, key=lambda entry: entry[0]):
        yield label, [numbers for _, numbers in group]
