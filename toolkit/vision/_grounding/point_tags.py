"""Points as the attributes of a tag: `<point x= y=>`, `<points x1= y1= x2= y2=>`, and Molmo 2's `<points coords=>`."""

import re
from collections.abc import Iterator, Sequence

from toolkit.vision._grounding.syntax import CUT_OR_MALFORMED, FOREIGN, NUMBER, STRAY, Entry, Mention, by_label

POINT_TAG = r"(?P<tag><(?:points?|tracks)\b(?P<attributes>[^<>]*)(?:>(?P<inner>[^<]*)(?P<closed></[pt])?)?)"
_VALUE = rf"""\s*=\s*["']\s*({NUMBER})\s*["'](?![0-9.])"""
_PAIR_OR_HALF = re.compile(rf"\bx([0-9]*){_VALUE}\s*y\1{_VALUE}|\b[xy][0-9]*\s*(?:=\S*|\Z)")
_ALT = re.compile(r'\balt="([^"]*)"')
_COORDS = re.compile(r"""\bcoords=["'](?P<frames>[^"']*)(?P<closed>["'](?![\w"']))?""")
_FRAME = re.compile(r"[0-9.]+(?: [0-9]+ [0-9]{1,4} [0-9]{1,4})+")  # its number or time, then each point's id, x and y


class PointTags:
    writes_boxes = False
    writes_points = True

    def read(self, text: str) -> Iterator[Mention]:
        for tag in re.finditer(f"{POINT_TAG}|{STRAY}", text):
            if not tag["tag"]:
                yield Mention(tag[0], fault=FOREIGN)
            elif coords := _COORDS.search(tag["attributes"]):
                yield from _molmo2_points(coords, _label(tag))
            else:
                yield from points_in_tag(tag)

    def write(self, entries: Sequence[Entry]) -> str:
        elements = []
        for label, points in by_label(entries):
            tag, suffixes = ("point", [""]) if len(points) == 1 else ("points", map(str, range(1, len(points) + 1)))
            attributes = " ".join(f'x{n}="{x}" y{n}="{y}"' for n, (x, y) in zip(suffixes, points, strict=True))
            elements.append(f'<{tag} {attributes} alt="{label or ""}">{label or ""}</{tag}>')
        return " ".join(elements)


def points_in_tag(tag: re.Match[str]) -> Iterator[Mention]:
    """The points in the x and y attributes of a match of `POINT_TAG`."""
    label = _label(tag)
    pairs = list(_PAIR_OR_HALF.finditer(_ALT.sub("", tag["attributes"])))
    for pair in pairs:
        if pair[2]:
            yield Mention(pair[0], label, (float(pair[2]), float(pair[3])))
        else:
            yield Mention(pair[0], fault=CUT_OR_MALFORMED)
    is_cut = tag["inner"] is None and all(pair[2] for pair in pairs)
    if is_cut or not pairs:
        yield Mention(tag[0], fault=FOREIGN if "coords=" in tag[0] else CUT_OR_MALFORMED)


def _label(tag: re.Match[str]) -> str | None:
    """The alt attribute describes the points. The inner text may be no more than a word of the sentence."""
    alt = _ALT.search(tag["attributes"])
    inner_text = tag["inner"] if tag["closed"] else ""
    return (alt[1] if alt else inner_text).strip() or None


def _molmo2_points(coords: re.Match[str], label: str | None) -> Iterator[Mention]:
    """Molmo 2 counts from 0 to 1000. Its numbers are converted to Molmo's, which count from 0 to 100."""
    frames = re.split(r"[\t:;,]", coords["frames"].strip())
    frame = _FRAME.match(frames[0])
    if len(frames) > 1:
        yield Mention(coords[0], fault="Molmo 2's points on several images or video frames, which are not read")
        return
    is_whole = frame is not None and frame[0] == frames[0] and coords["closed"]
    is_cut = coords.end() == len(coords.string) and not coords["closed"]
    if frame and (is_whole or is_cut):
        numbers = frame[0].split()[1:]
        if is_cut and frame[0] == frames[0]:  # the last y may have lost digits
            del numbers[-3:]
        for x, y in zip(numbers[1::3], numbers[2::3], strict=True):
            yield Mention(f"{x} {y}", label, (int(x) / 10, int(y) / 10))
    if not is_whole:
        yield Mention(coords[0], fault=CUT_OR_MALFORMED)
