"""Coordinates that stand in running text, as brackets or special tokens.

Finding the numbers is easy; finding their label is not. A label in tags belongs to the next box, unless a new sentence
starts first, as when the answer follows an echoed prompt. Models also leave the tags out, and decoding may drop them.
Then the label is the clause just before the numbers, unless that reads as prose ("it is at"). A box with no words
before it shares the label of the box before.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from toolkit.vision._grounding.syntax import CUT_OR_MALFORMED, FOREIGN, STRAY, Entry, Mention, by_label, numbers_in

_TAG = re.compile(r"<[^<>]*>")
_CLAUSE_END = re.compile(r"[\r\n]|[:!?] |(?<=\w{4})\. ")  # a shorter word before a full stop may be an abbreviation
_SENTENCE_END = re.compile(r"[\r\n。]|[.!?] ")
_LIST_MARKER = re.compile(r"^(?:[0-9]+[.)]|[-*•]) +")
_LINKING_WORD = re.compile(r"(?i)(?:\b(?:is|are|at|in|near|and|or)|在|于|是|为)$")
_PROSE_END = re.compile(r"""(?i)(?:\b(?:here|box|boxes|coordinates|answer|assistant)|[=("'])$""")


@dataclass(frozen=True, kw_only=True)
class Inline:
    """`whole` and `broken` are patterns to read with. The second block of fields holds templates to write with."""

    whole: str  # one box or point; where the label follows, it has the groups `numbers` and `after`
    broken: str  # a cut-off or malformed one, tried where `whole` fails
    label_tags: tuple[str, str] | None = None  # without them, a label is the clause before the numbers
    writes_points: bool = False
    writes_boxes: bool = True

    box: str | None = None  # by default, the numbers with commas between them
    between_boxes: str | None  # of one label; None if each box repeats its label
    phrase: str  # with {label} and {boxes}
    between_phrases: str

    def read(self, text: str) -> Iterator[Mention]:
        label: str | None = None
        is_label_waiting = False  # for its first box, which may come some words later
        end = 0
        for match in re.finditer(self._pattern(), text):
            gap, end = text[end : match.start()], match.end()
            groups = match.groupdict()
            if match.lastgroup == "tagged":
                label, is_label_waiting = groups["label"].strip() or None, True
                continue
            if match.lastgroup == "stray":
                yield Mention(match[0], fault=FOREIGN)
                continue
            label = self._label_after(gap, label, is_label_waiting)
            is_label_waiting = False
            if match.lastgroup == "broken":
                yield Mention(match[0], fault=CUT_OR_MALFORMED)
            elif "after" in groups:
                yield Mention(match[0], groups["after"].strip() or None, numbers_in(groups["numbers"]))
            else:
                yield Mention(match[0], label, numbers_in(match[0]))

    def write(self, entries: Sequence[Entry]) -> str:
        shares_labels = self.between_boxes is not None
        groups = by_label(entries) if shares_labels else [(label, [numbers]) for label, numbers in entries]
        opening, closing = self.label_tags or ("", "")
        phrases = []
        for label, rows in groups:
            boxes = [",".join(row) if self.box is None else self.box.format(*row) for row in rows]
            written = "" if label is None else opening + label + closing
            phrases.append(self.phrase.format(label=written, boxes=(self.between_boxes or "").join(boxes)).strip())
        return self.between_phrases.join(phrases)

    def _pattern(self) -> str:
        pattern = f"(?P<whole>{self.whole})|(?P<broken>{self.broken})|(?P<stray>{STRAY})"
        if self.label_tags is None:
            return pattern
        opening, closing = (re.escape(tag.strip()) for tag in self.label_tags)
        return f"(?P<tagged>{opening}(?P<label>[^<]*){closing})|{pattern}"

    def _label_after(self, gap: str, previous: str | None, is_waiting: bool) -> str | None:
        """The label of a box, given the text between it and the last box or tagged label."""
        words = _TAG.sub("", gap)
        if self.label_tags is None:
            return _last_clause(words) if words.strip() else previous
        if not any(character.isalnum() for character in words):
            return previous
        words = words.rstrip("[")
        clause = _last_clause(words) or ""
        is_linking = _LINKING_WORD.search(clause)
        if gap.rstrip("[")[-1].isalnum() and not is_linking:  # it touches the numbers
            return clause
        if is_waiting and not _SENTENCE_END.search(words):
            return previous
        is_prose = is_linking or len(clause.split()) > 3 or _PROSE_END.search(clause)
        return None if is_prose else clause or None


def _last_clause(words: str) -> str | None:
    clause = _CLAUSE_END.split(words.rstrip(" \t\r\n:"))[-1]
    return _LIST_MARKER.sub("", clause.lstrip("]`.,; \t\ufeff")).strip("* \t") or None
