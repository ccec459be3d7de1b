"""Finding the parameters that a pattern names: the reverse of `_patterns.fold`.

A pattern is first read as `fold` writes one, with nothing special in it but sets of indices such as `[0,2,5-7]`. Only
if that finds nothing are `*`, `?` and `[abc]` read as a shell would, so a name that contains them still finds itself.
"""

from __future__ import annotations

import difflib
import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from toolkit._base.text import abridge, printable
from toolkit._names.patterns import fold, is_index

_NUMBER = r"(?:0|[1-9][0-9]*)"
_RUN = rf" *{_NUMBER}(?:-{_NUMBER})? *"
_INDEX_SET = re.compile(rf"\[{_RUN}(?:,{_RUN})*\]")
# Stands for a set of indices while fnmatch translates the rest. `printable` has removed it from names and patterns.
_GAP = "\0"
_MOST_SUGGESTIONS = 3


def match_names(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """Those of `names` that any pattern matches, in order. A pattern that matches none raises `ValueError`."""
    index = _NameIndex(names)
    matched: set[str] = set()
    for pattern in _lines_of(patterns):
        found = index.literal_matches(pattern) or index.wildcard_matches(pattern)
        if not found:
            raise ValueError(f"the pattern {pattern!r} matches no parameter or module; {index.advice(pattern)}")
        matched.update(found)
    return [name for name in names if name in matched]


def _lines_of(patterns: Sequence[str]) -> list[str]:
    """One pattern for each line, so that a whole printout can be pasted as one string."""
    if not patterns:
        raise TypeError("expected at least one pattern, such as 'lm_head', or '*' for the whole model")
    lines = []
    for pattern in patterns:
        if not isinstance(pattern, str):
            hint = "; unpack it with *" if isinstance(pattern, list | tuple | set) else ""
            raise TypeError(f"expected each pattern to be a str, got a {type(pattern).__name__}{hint}")
        stripped = [line.strip() for line in pattern.split("\n") if line.strip()]
        lines += [printable(line) for line in stripped or [""]]
    return lines


class _NameIndex:
    """A model's names as they print. A path is the start of a name up to a dot, such as `"layers.0."`."""

    def __init__(self, names: Sequence[str]) -> None:
        self._full_paths = {name: f"{printable(name)}." for name in names}
        self._names_under: dict[str, list[str]] = defaultdict(list)
        self._indices_after: dict[str, set[str]] = defaultdict(set)
        for name in names:
            path = ""
            for part in printable(name).split("."):
                if is_index(part):
                    self._indices_after[path].add(part)
                path += f"{part}."
                self._names_under[path].append(name)

    def literal_matches(self, pattern: str) -> list[str]:
        paths = [""]
        for part in pattern.split("."):
            longer = []
            for path in paths:
                if f"{path}{part}." in self._names_under:
                    longer.append(f"{path}{part}.")
                elif _INDEX_SET.fullmatch(part):
                    longer += [f"{path}{index}." for index in _members(part, self._indices_after.get(path, ()))]
            paths = longer
        return [name for path in paths for name in self._names_under[path]]

    def wildcard_matches(self, pattern: str) -> list[str]:
        parts = pattern.split(".")
        with_gaps = ".".join(_GAP if _INDEX_SET.fullmatch(part) else part for part in parts)
        # With a dot after both, the pattern ends where a part of the name does: "layers.1." is not in "layers.10.".
        expression = fnmatch.translate(f"{with_gaps}.*")
        indices = set().union(*self._indices_after.values())
        for index_set in filter(_INDEX_SET.fullmatch, parts):
            choices = "|".join(_members(index_set, indices)) or "(?!)"  # the latter never matches
            expression = expression.replace(_GAP, f"(?:{choices})", 1)
        matches = re.compile(expression).match
        return [name for name, path in self._full_paths.items() if matches(path)]

    def advice(self, pattern: str) -> str:
        """What the user may have meant by a pattern that matches nothing."""
        deeper = self.wildcard_matches(f"*.{pattern}")
        if deeper:
            examples = abridge(fold(deeper), _MOST_SUGGESTIONS)
            return f"patterns start at the top of the model, and {'*.' + pattern!r} would match {examples}"
        known = [path.removesuffix(".") for path in self._names_under]
        if not known:
            return "the model has no parameters"
        nearest = difflib.get_close_matches(pattern, known, _MOST_SUGGESTIONS, cutoff=0)
        return f"the nearest names are {abridge(nearest)}"


def _members(index_set: str, indices: Iterable[str]) -> list[str]:
    """Those of `indices` that are in a set such as `[0,2,5-7]`."""
    runs = []
    for run in index_set[1:-1].split(","):
        first, _, last = run.partition("-")
        runs.append(range(int(first), int(last or first) + 1))
    return [index for index in indices if any(int(index) in run for run in runs)]
