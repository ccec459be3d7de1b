"""The `rename=` argument: applying one, and finding the one that would make two sets of names agree."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping

from toolkit._base.text import abridge

Rename = Mapping[str, str] | Callable[[str], str | None]
"""Old parts of a name and their replacements, or a function that gives the new name, or None to leave a tensor out."""

_MOST_SUGGESTIONS = 12


def renamed(names: Collection[str], rename: Rename | None) -> dict[str, str]:
    """The new name of each of `names`.

    A rule applies to the names that were saved with its old parts, so two parts can be swapped. If there are none, it
    applies to what earlier rules have made.
    """
    if callable(rename):
        new_names = {name: new for name in names if (new := rename(name)) is not None}
    else:
        new_names = {name: name for name in names}
        for old, new in (rename or {}).items():
            before, new_names = new_names, _with_rule(new_names, old, new)
            if new_names == before and old != new:
                if any(_between_dots(old) in f".{name}." for name in names):
                    raise ValueError(f"rename has {old!r}, which an earlier rule has changed. Put this rule first")
                raise ValueError(
                    f"rename has {old!r}, which is in no saved name. It takes whole parts between dots, such as "
                    f"'encoder.layers', or a function; the names are {abridge(list(names), 3)}"
                )
    doubles = [name for name, count in Counter(new_names.values()).items() if count > 1]
    if doubles:
        raise ValueError(f"rename gives several tensors the same name: {abridge(doubles, 3)}")
    return new_names


def _with_rule(new_names: dict[str, str], old: str, new: str) -> dict[str, str]:
    """`new_names`, by their saved names, after one more rule."""
    parts = _between_dots(old)
    targets = [name for name in new_names if parts in f".{name}."] or new_names
    return new_names | {name: _replaced(new_names[name], old, new) for name in targets}


def _between_dots(parts: str) -> str:
    return f".{parts.strip('.')}." if parts.strip(".") else "."


def _replaced(name: str, old: str, new: str) -> str:
    """`name` with the first run of the parts `old` replaced. If `old` is empty, `new` becomes a prefix."""
    return f".{name}.".replace(_between_dots(old), _between_dots(new), 1)[1:-1]


def suggest_rename(saved: Mapping[str, tuple[int, ...]], wanted: Mapping[str, tuple[int, ...]]) -> dict[str, str]:
    """Rules that make more of the saved names agree with wanted ones of the same shape, the most useful first.

    A name with two equally likely partners gives no rule: a guess could swap `gate` and `up`, and load without error.
    """

    def agreeing(rule: tuple[str, str]) -> int:
        return len({new for name, new in _with_rule(new_names, *rule).items() if wanted.get(new) == saved[name]})

    rules: dict[str, str] = {}
    new_names = {name: name for name in saved}
    while len(rules) < _MOST_SUGGESTIONS:
        shapes = {new: saved[name] for name, new in new_names.items()}
        unexpected = [name for name in shapes if name not in wanted]
        missing = [name for name in wanted if name not in shapes]
        one_of_each_kind = {re.sub(r"\d+", "", name): name for name in unexpected}
        candidates = [("", "")]  # which changes nothing, and wins unless another does better
        for name in itertools.islice(one_of_each_kind.values(), 2 * _MOST_SUGGESTIONS):
            partner = _most_alike(name, [other for other in missing if wanted[other] == shapes[name]])
            rivals = [other for other in unexpected if shapes[other] == shapes[name]]
            if partner and name == _most_alike(partner, rivals):
                candidates += [rule for rule in _differences(name, partner) if rule[0] not in rules]
        old, new = max(dict.fromkeys(candidates), key=agreeing)
        if old == new:
            break
        rules[old] = new
        new_names = _with_rule(new_names, old, new)
    return rules


def _most_alike(name: str, others: list[str]) -> str | None:
    """The one name that shares the most with `name` at its two ends, if there is just one."""
    likeness = {other: sum(_shared_ends(name.split("."), other.split("."))) for other in others}
    most = max(likeness.values(), default=0)
    best = [other for other in others if likeness[other] == most]
    return best[0] if len(best) == 1 and most else None


def _shared_ends(first: list[str], second: list[str]) -> tuple[int, int]:
    """How many parts two names share at their start, and at their end."""
    end = len(os.path.commonprefix([first[::-1], second[::-1]]))  # noqa: RUF071 (these are no paths)
    start = len(os.path.commonprefix([first[: len(first) - end], second[: len(second) - end]]))  # noqa: RUF071
    return start, end


def _differences(name: str, other: str) -> list[tuple[str, str]]:
    """The shortest rule that turns `name` into `other`, and the same with one more part, which fewer names have."""
    old, new = name.split("."), other.split(".")
    start, end = _shared_ends(old, new)
    if start and start + end == len(old):  # parts are inserted, so the rule needs the part before them
        start -= 1
    return [
        (".".join(old[start : len(old) - kept]), ".".join(new[start : len(new) - kept]))
        for kept in (end, max(0, end - 1))
    ]
