"""Coordinates in JSON objects.

Models cut their JSON short, wrap it in prose, drop commas and braces, repeat keys and use single quotes, so
`json.loads` would reject many usable answers. Instead, one regular expression scans for `key: value` fields and braces,
and files each field under the object that is open. A repeated key starts a new object, which keeps each label with its
own box when braces are missing. Labels are assigned at the end, because one may follow its box or belong to an
enclosing object.
"""

import functools
import itertools
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

from toolkit._base.text import abridge
from toolkit.vision._grounding.point_tags import POINT_TAG, points_in_tag
from toolkit.vision._grounding.syntax import CUT_OR_MALFORMED, FOREIGN, NUMBER, STRAY, Entry, Mention, numbers_in

# The keys that may hold the label, in order of preference. Qwen's OCR answers use `text_content`.
_CLASS_KEYS = ("label", "labels", "class_name", "class", "category")  # these also label the objects nested in theirs
_LABEL_KEYS = (*_CLASS_KEYS, "text_content", "name", "object", "text", "caption", "description")

# A quote ends a string only before a delimiter or the next key, so that `"12" pizza"` stays whole. The closing quote or
# bracket is optional, so that a match never fails after it has read far.
_NEXT_KEY = r"""["']?\w++["']?\s*+:"""
_AFTER_STRING = rf"""[ \t]*+(?:[}}\]\r\n#]|//|\Z|{_NEXT_KEY}|,\s*+(?:[^\w\s]|\Z|{_NEXT_KEY}))"""
_STRING = "|".join(rf"{quote}(?:[^{quote}\\\n]|\\.|{quote}(?!{_AFTER_STRING}))*+{quote}?" for quote in "\"'")
_ARRAY = r"\[(?:[^\[\]{}:]|\[[^\[\]{}:]*\]?)*\]?"
_INNERMOST_ARRAY = re.compile(r"\[(?!\s*\[)[^\[\]]*\]?")
_ITEM = rf"""\s*(?:{NUMBER}|"{NUMBER}"|'{NUMBER}')\s*"""
_NUMBERS = {count: re.compile(rf"\[{','.join([_ITEM] * count)}(?:,\s*)?\]") for count in (2, 4)}
_COLON = r"""["']?\s*:\s*"""
_FULL_WIDTH = re.compile(
    r""""(?:[^"\\\n]|\\.)*+"?|(?<!\w)'[^'\n]*+'|“(?P<curly>[^“”\n]*+)”|(?P<mark>[\uff01-\uff5e])"""
)


@dataclass
class _Object:
    start: int
    parent: Self | None = None
    shapes: dict[str, list[Mention]] = field(default_factory=dict)  # by key
    texts: dict[str, list[str | None]] = field(default_factory=dict)  # the other fields, by key
    nested_label: str | None = None  # for the objects inside this one
    key: str | None = None  # under which it stands in its parent
    last_nested_key: str | None = None

    def mentions(self) -> Iterator[Mention]:
        """The object's boxes and points, with their labels. Call this on the parent first."""
        label_key = next((key for key in _LABEL_KEYS if self.texts.get(key)), "")
        labels = self.texts.get(label_key) or []
        if self.parent:
            is_class = label_key in _CLASS_KEYS and len(labels) == 1
            self.nested_label = labels[0] if is_class else self.parent.nested_label
        for shapes in self.shapes.values():
            if len(labels) in (1, len(shapes)):
                yield from (shape._replace(label=label) for shape, label in zip(shapes, itertools.cycle(labels)))
                continue
            yield from (shape._replace(label=self.nested_label) for shape in shapes)
            unread = [*self.texts, *filter(None, [self.key])]
            if unread and self.nested_label is None and not shapes[0].fault:
                keys = abridge([repr(key) for key in unread])
                yield Mention(shapes[0].text, fault=f"read without a label, since none was recognised in {keys}")


@dataclass(frozen=True)
class Records:
    box_key: str
    point_key: str
    reads_point_tags: bool = False
    writes_boxes: bool = True
    writes_points: bool = True

    def read(self, text: str) -> Iterator[Mention]:
        text = text if text.isascii() else _FULL_WIDTH.sub(_in_ascii, text)
        outside = current = _Object(0)  # takes the fields that stand outside any braces
        found: list[_Object | Mention] = [outside]
        for match in self._pattern.finditer(text):
            kind = match.lastgroup
            if kind == "usual":
                before, source, x0, y0, x1, y1, after = match.group(2, 3, 4, 5, 6, 7, 8)
                found.append(Mention(source, before or after, (float(x0), float(y0), float(x1), float(y1))))
            elif kind == "open":
                current = _Object(match.start(), current, key=current.last_nested_key)
                found.append(current)
            elif kind == "close":
                current = current.parent or outside
            elif kind in ("array", "label"):
                key = match["key"] or match["label_key"].lower()
                if key in current.shapes or current.texts.get(key):
                    current = _Object(match.start(), current.parent)
                    found.append(current)
                if kind == "array":
                    current.shapes[key] = list(self._coordinates(match))
                else:
                    current.texts[key], problems = _read_labels(match)
                    found += problems
            elif kind == "nested_key":
                current.last_nested_key = match["nested_key"]
                current.texts.setdefault(match["nested_key"], [])
            elif kind == "tag":
                found += points_in_tag(match)
            elif kind == "stray" or re.search(STRAY, match[0]):
                found.append(Mention(match[0], fault=FOREIGN))
            else:
                current.texts.setdefault(match["other_key"], [])
        for item in found:
            if isinstance(item, _Object):
                yield from item.mentions()
            else:
                yield item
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

    @functools.cached_property
    def _pattern(self) -> re.Pattern[str]:
        # Nearly all objects are well formed, with a label before or after the numbers. Reading those in one match gives
        # the same result as reading them field by field, several times as fast.
        digits, plain_label = r"\s*+([0-9]{1,12}+)\s*+", r'"label":\s*+"([^"\\\n]++)"'
        box = rf'"{self.box_key}":\s*+\[{digits},{digits},{digits},{digits}\]'
        usual = rf"(?P<usual>\{{\s*+(?:{plain_label},\s*+)?({box})(?(2)|,\s*+{plain_label})\s*+\}}[,\s]*+)"
        label_key = rf"""(?i:label|(?:{"|".join(_LABEL_KEYS)})(?=["']))"""
        label = rf"""{_STRING}|\[\s*["'][^\[\]{{}}:]*\]?|[^\[\]{{}},:\n]++(?!:)"""
        alternatives = [
            usual,
            r"(?P<open>\{)|(?P<close>\})",
            rf"""["']?\b(?P<key>{self.box_key}|{self.point_key}(?=["'])){_COLON}(?P<array>{_ARRAY}|[^{{}}\n,]*)""",
            rf"""["']?\b(?P<label_key>{label_key}){_COLON}(?!\s)(?P<label>{label})""",
            rf"""["'](?P<other_key>\w+)["']\s*:\s*(?P<other>{_STRING})""",
            r"""["'](?P<nested_key>[\w ]{1,80})["']\s*+:(?=[\[\s]*+\{)""",
            *([POINT_TAG] if self.reads_point_tags else []),
            f"(?P<stray>{STRAY})",
        ]
        return re.compile(rf"(?![\s,])(?:{'|'.join(alternatives)})")  # the lookahead only saves time

    def _coordinates(self, match: re.Match[str]) -> Iterator[Mention]:
        count = 4 if match["key"] == self.box_key else 2
        arrays = _INNERMOST_ARRAY.findall(match["array"]) or [match["array"]]
        for array in arrays:
            text = match[0] if len(arrays) == 1 else array
            if _NUMBERS[count].fullmatch(array):
                yield Mention(text, numbers=numbers_in(array))
            else:
                yield Mention(text, fault=f"{CUT_OR_MALFORMED}, as it should be {count} numbers")


def _in_ascii(match: re.Match[str]) -> str:
    """Models that answer in Chinese slip into its punctuation. What is inside a string stays as it is."""
    if match["curly"] is not None:
        return f'"{match["curly"]}"'
    return unicodedata.normalize("NFKC", match[0]) if match["mark"] else match[0]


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
        return str(json.loads(f'"{value[1:-1]}"', strict=False)) or None
    except ValueError:  # an escape that JSON does not have, or an unescaped quote
        return value[1:-1].replace("\\'", "'")
