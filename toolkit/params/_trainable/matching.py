"""Finding the parameters that a pattern names: the reverse of `_names.patterns.fold`.

A pattern is first read as `fold` writes one, with nothing special in it but sets of indices such as `[0,2,5-7]`. Only
if that finds nothing are `*`, `?` and `[abc]` read as a shell would, so a name that contains them still finds itself.
"""

from __future__ import annotations

import bisect
import difflib
import fnmatch
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from toolkit._base.text import abridge, printable
from toolkit._names.patterns import fold, is_index

_NUMBER = r"(?:0|[1-9][0-9]*)"
_RUN = rf" *{_NUMBER}(?:-{_NUMBER})? *"
_INDEX_SET = re.compile(rf"\[{_RUN}(?:,{_RUN})*\]")
# Stands for a set of indices while fnmatch translates the rest. `printable` has removed it from names and patterns.
_GAP = "\0"
_MOST_SUGGESTIONS = 3
_SCANS_PER_INDEX = 16  # indexing the names costs about as much as matching them this many times


def _lines_of(patterns: Sequence[object]) -> list[str]:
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


class NameIndex:
    """Finds names by pattern, in a time that follows the names found and not the size of the model.

    A path is a name as it prints, with a dot after it, so that "layers.1." is no prefix of "layers.10.". The paths are
    sorted, and those under a module are a range that bisection finds. That does not help a pattern that starts with a
    wildcard, so if there are many of those, the paths are also indexed by the parts that they contain.
    """

    def __init__(self, names: Sequence[str]) -> None:
        is_printable = "".join(names).isprintable()
        paths = [f"{name if is_printable else printable(name)}." for name in names]
        self._positions = sorted(range(len(names)), key=paths.__getitem__)
        self._paths = [paths[position] for position in self._positions]
        self._scanned = 0

    def find(self, patterns: Sequence[object]) -> list[int]:
        """The positions in `names` that any pattern matches, in order. One that matches none raises `ValueError`."""
        matched: set[int] = set()
        for pattern in _lines_of(patterns):
            found = self._literal_matches(pattern) or self._wildcard_matches(pattern)
            if not found:
                raise ValueError(f"the pattern {pattern!r} matches no parameter or module; {self._advice(pattern)}")
            matched.update(found)
        return sorted([self._positions[rank] for rank in matched])

    def _starting_with(self, prefix: str) -> range:
        first = bisect.bisect_left(self._paths, prefix)
        return range(first, bisect.bisect_left(self._paths, prefix + "\U0010ffff", first))

    def _literal_matches(self, pattern: str) -> list[int]:
        prefixes = [""]
        for part in pattern.split("."):
            longer = []
            for prefix in prefixes:
                if self._starting_with(f"{prefix}{part}."):
                    longer.append(f"{prefix}{part}.")
                elif _INDEX_SET.fullmatch(part):
                    longer += [f"{prefix}{index}." for index in self._members(part)]
            prefixes = longer
        return [rank for prefix in prefixes for rank in self._starting_with(prefix)]

    def _wildcard_matches(self, pattern: str) -> list[int]:
        parts = pattern.split(".")
        for part in parts:
            if (found := _INDEX_SET.search(part)) and found[0] != part and re.search(r"\d-\d\d", found[0]):
                raise ValueError(
                    f"in {pattern!r}, {found[0]} would match one character, as in a shell. "
                    "For a range of indices, put nothing else between the dots, as in '*.layers.[0-11]'"
                )
        with_gaps = ".".join(_GAP if _INDEX_SET.fullmatch(part) else part for part in parts)
        expression = fnmatch.translate(f"{with_gaps}.*")
        for index_set in filter(_INDEX_SET.fullmatch, parts):
            choices = "|".join(self._members(index_set)) or "(?!)"  # the latter never matches
            expression = expression.replace(_GAP, f"(?:{choices})", 1)
        matches, paths = re.compile(expression).match, self._paths
        return [rank for rank in self._candidates(with_gaps) if matches(paths[rank])]

    def _candidates(self, pattern: str) -> Sequence[int]:
        """Some paths, as few as is cheap to find, that include all which the pattern matches."""
        starred = re.sub(rf"\[.*\]|[?{_GAP}]", "*", pattern)
        options: list[Sequence[int]] = [self._starting_with(starred.partition("*")[0])]
        self._scanned += len(options[0])
        if self._scanned > _SCANS_PER_INDEX * len(self._paths):
            options += [self._containing.get(run, ()) for run in _runs(starred) if "*" not in run]
        return min(options, key=len)

    @functools.cached_property
    def _containing(self) -> dict[str, list[int]]:
        ranks = defaultdict(list)
        for rank, path in enumerate(self._paths):
            for run in set(_runs(path)):
                ranks[run].append(rank)
        return ranks

    @functools.cached_property
    def _indices(self) -> list[int]:
        return sorted(map(int, filter(is_index, set("".join(self._paths).split(".")))))

    def _members(self, index_set: str) -> Iterator[str]:
        """The indices in a set such as `[0,2,5-7]` that any name has."""
        for run in index_set[1:-1].split(","):
            first, _, last = run.partition("-")
            start, stop = (bisect.bisect_left(self._indices, end) for end in (int(first), int(last or first) + 1))
            yield from map(str, self._indices[start:stop])

    def _advice(self, pattern: str) -> str:
        """What the user may have meant by a pattern that matches nothing."""
        deeper = sorted(self._wildcard_matches(f"*.{pattern}"), key=self._positions.__getitem__)
        if deeper:
            examples = abridge(fold(self._paths[rank][:-1] for rank in deeper), _MOST_SUGGESTIONS)
            return f"patterns start at the top of the model, and {'*.' + pattern!r} would match {examples}"
        known = {path[: dot.start()] for path in self._paths for dot in re.finditer(r"\.", path)}
        if not known:
            return "the model has no parameters"
        return f"the nearest names are {abridge(difflib.get_close_matches(pattern, known, _MOST_SUGGESTIONS, 0))}"


def _runs(path: str) -> list[str]:
    """Each part between dots, and each pair of neighbouring parts."""
    parts = path.split(".")
    return parts + [f"{first}.{second}" for first, second in itertools.pairwise(parts)]
