"""Coordinates in JSON objects.

Models cut their JSON short, wrap it in prose, drop commas and braces, repeat keys and use single quotes, so
`json.loads` would reject many usable answers. Instead, one regular expression scans for `key: value` fields and braces,
and files each field under the object that is open. A repeated key starts a new object, which keeps each label with its
own box when braces are missing. Labels are assigned at the end, because one may follow its box or belong to an
enclosing object.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

from toolkit.vision._grounding.point_tags import POINT_TAG, points_in_tag
from toolkit.vision._grounding.syntax import CUT_OR_MALFORMED, FOREIGN, NUMBER, STRAY, Entry, Mention, numbers_in

# The keys that may hold the label, in order of preference. Qwen's OCR answers use `text_content`.
_LABEL_KEYS = ("label", "labels", "text_content", "name", "class_name", "class", "category", "object", "text")
_LABEL_KEYS += ("caption", "description")

# A quote ends a string only before a delimiter or the next key, so that `"12" pizza"` stays whole. The closing quote or
# bracket is optional, so that a match never fails after it has read far.
_AFTER_STRING = r"""[ \t]*+(?:[,}\]\r\n]|\Z|["']?\w++["']?\s*+:)"""
_STRING = "|".join(rf"{quote}(?:[^{quote}\\\n]|\\.|{quote}(?!{_AFTER_STRING}))*+{quote}?" for quote in "\"'")
_ARRAY = r"\[(?:[^\[\]{}:]|\[[^\[\]{}:]*\]?)*\]?"
_INNERMOST_ARRAY = re.compile(r"\[(?!\s*\[)[^\[\]]*\]?")
_ITEM = rf"""\s*(?:{NUMBER}|"{NUMBER}"|'{NUMBER}')\s*"""
_NUMBERS = {count: re.compile(rf"\[{','.join([_ITEM] * count)}(?:,\s*)?\]") for count in (2, 4)}
_COLON = r"""["']?\s*:\s*"""


@dataclass
class _Object:
    start: int
    parent: Self | None = None
    shapes: dict[str, list[Mention]] = field(default_factory=dict)  # by key
    texts: dict[str, list[str | None]] = field(default_factory=dict)  # the other fields, by key
    label: str | None = None

    def mentions(self) -> Iterator[Mention]:
        """The object's boxes and points, with their labels. Call this on the parent first."""
        labels = next((self.texts[key] for key in _LABEL_KEYS if key in self.texts), None)
        inherited = self.parent.label if self.parent else None
        self.label = inherited if labels is None else labels[0] if len(labels) == 1 else None
        for shapes in self.shapes.values():
            has_one_each = labels is not None and len(labels) == len(shapes)
            for index, shape in enumerate(shapes):
                yield shape._replace(label=labels[index] if labels and has_one_each else self.label)
            if self.label is None and not has_one_each and self.texts and not shapes[0].fault:
                keys = ", ".join(map(repr, list(self.texts)[:5]))
                yield Mention(shapes[0].text, fault=f"read without a label, since none was recognised in {keys}")


@dataclass(frozen=True)
class Records:
    box_key: str
    point_key: str
    reads_point_tags: bool = False
    writes_boxes: bool = True
    writes_points: bool = True

    def read(self, text: str) -> Iterator[Mention]:
        outside = current = _Object(0)  # takes the fields that stand outside any braces
        found: list[_Object | Mention] = [outside]
        for match in re.finditer(self._pattern(), text):
            kind = match.lastgroup
            if kind == "open":
                current = _Object(match.start(), current)
                found.append(current)
            elif kind == "close":
                current = current.parent or outside
            elif kind in ("array", "label"):
                key = match["key"] or match["label_key"].lower()
                if key in current.shapes or key in current.texts:
                    current = _Object(match.start(), current.parent)
                    found.append(current)
                if kind == "array":
                    current.shapes[key] = list(self._coordinates(match))
                else:
                    current.texts[key], problems = _read_labels(match)
                    found += problems
            elif kind == "tag":
                found += points_in_tag(match)
            elif kind == "stray" or re.search(STRAY, match[0]):
                found.append(Mention(match[0], fault=FOREIGN))
            else:
                current.texts.setdefault(match["other_key"], [])
        for item in found:
            yield from item.mentions() if isinstance(item, _Object) else [item]
        is_reported = any(shape.fault for shapes in current.shapes.values() for shape in shapes)
        if current.parent and not is_reported:
            yield Mention(text[current.start :], fault="the object is never closed, so the answer may be cut off")

    def write(self, entries: Sequence[Entry]) -> str:
        records = []
        for label, numbers in entries:
            key = self.box_key if len(numbers) == 4 else self.point_key
            coordinates = {key: [int(number) for number in numbers]}
            records.append(coordinates if label is None else {**coordinates, "label": label})
        return json.dumps(records, ensure_ascii=False)

    def _pattern(self) -> str:
        label_key = rf"""(?i:label|(?:{"|".join(_LABEL_KEYS)})(?=["']))"""
        label = rf"""{_STRING}|\[\s*["'][^\[\]{{}}:]*\]?|[^\[\]{{}},:\n]++(?!:)"""
        alternatives = [
            r"(?P<open>\{)|(?P<close>\})",
            rf"""["']?\b(?P<key>{self.box_key}|{self.point_key}(?=["'])){_COLON}(?P<array>{_ARRAY}|[^{{}}\n,]*)""",
            rf"""["']?\b(?P<label_key>{label_key}){_COLON}(?P<label>{label})""",
            rf"""["'](?P<other_key>\w+)["']\s*:\s*(?P<other>{_STRING})""",
            *([POINT_TAG] if self.reads_point_tags else []),
            f"(?P<stray>{STRAY})",
        ]
        return rf"(?![\s,])(?:{'|'.join(alternatives)})"  # the lookahead only saves time

    def _coordinates(self, match: re.Match[str]) -> Iterator[Mention]:
        count = 4 if match["key"] == self.box_key else 2
        arrays = _INNERMOST_ARRAY.findall(match["array"]) or [match["array"]]
        for array in arrays:
            text = match[0] if len(arrays) == 1 else array
            if _NUMBERS[count].fullmatch(array):
                yield Mention(text, numbers=numbers_in(array))
            else:
                yield Mention(text, fault=f"{CUT_OR_MALFORMED}, as it should be {count} numbers")


def _read_labels(match: re.Match[str]) -> tuple[list[str | None], list[Mention]]:
    """The labels in a field, which may hold a list of them, and a problem if a closing quote is missing."""
    value = match["label"].strip()
    runs_into_next_key = match.string[match.end() : match.end() + 1].isalnum()
    if runs_into_next_key:
        return [None], [Mention(match[0], fault=CUT_OR_MALFORMED)]
    return [_unquote(item) for item in (re.findall(_STRING, value) if value.startswith("[") else [value])], []


def _unquote(value: str) -> str | None:
    """The text of a string, a bare word or a class id. None for null, and for a string that is cut off."""
    if not value.startswith(("'", '"')):
        return None if value in ("", "null", "None") else value.rstrip("\"'")
    if len(value) < 2 or value[-1] != value[0]:
        return None
    try:
        return str(json.loads(f'"{value[1:-1]}"', strict=False))
    except ValueError:  # an escape that JSON does not have, or an unescaped quote
        return value[1:-1].replace("\\'", "'")
