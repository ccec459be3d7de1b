"""Folding parameter names into patterns that claim exactly those names.

Names that differ only in their indices share a template, such as `layers.{}.experts.{}.weight`. A pattern puts a set
of indices in each gap, and so claims every combination of them: a template needs several if some are absent.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

Indices = tuple[int, ...]
Template = tuple[str, ...]  # the text around the gaps

_INDEX = re.compile(r"\.(0|[1-9][0-9]*)(?=\.)")


def fold(names: Iterable[str]) -> list[str]:
    """Patterns that expand to exactly `names`, in order of first appearance."""
    return [_filled(template, map(format_indices, product)) for template, product in _folded(names)]


def fold_with_members(names: Iterable[str]) -> dict[str, list[str]]:
    """Each of `fold`'s patterns, with the names that it stands for."""
    return {
        _filled(template, map(format_indices, product)): [
            _filled(template, map(str, indices)) for indices in itertools.product(*product)
        ]
        for template, product in _folded(names)
    }


def _folded(names: Iterable[str]) -> Iterator[tuple[Template, list[list[int]]]]:
    templates: dict[Template, list[list[str]]] = defaultdict(list)
    for name in names:
        pieces = _INDEX.split(f".{name}.")
        templates[tuple(pieces[::2])].append(pieces[1::2])
    for template, combinations in templates.items():
        for product in _products(frozenset([tuple(map(int, indices)) for indices in combinations])):
            yield template, product


def _filled(template: Template, fillings: Iterator[str]) -> str:
    first, *others = template
    return "".join([first, *(f".{next(fillings)}{text}" for text in others)])[1:-1]


def is_index(part: str) -> bool:
    """Whether this is a number as `str` writes one. "007" is not: a pattern would turn it into "7"."""
    return part.isascii() and part.isdigit() and (part == "0" or part[0] != "0")


def format_indices(indices: Iterable[int]) -> str:
    """`3` for one index, `[0-2,5]` for several."""
    ordered = sorted(indices)
    if len(ordered) == 1:
        return str(ordered[0])
    present = set(ordered)
    firsts = [index for index in ordered if index - 1 not in present]
    lasts = [index for index in ordered if index + 1 not in present]
    runs = [str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True)]
    return f"[{','.join(runs)}]"


def _products(combinations: frozenset[Indices]) -> Iterator[list[list[int]]]:
    """Split index tuples into Cartesian products: first indices merge only if the same tails follow them."""
    stack: list[tuple[list[list[int]], frozenset[Indices]]] = [([], combinations)]
    while stack:
        factors, rest = stack.pop()
        if len(rest) == 1:
            yield factors + [[index] for index in next(iter(rest))]
            continue
        if len(next(iter(rest))) == 1:
            yield [*factors, sorted([index for (index,) in rest])]
            continue
        tails: dict[int, set[Indices]] = defaultdict(set)
        for indices in rest:
            tails[indices[0]].add(indices[1:])
        heads: dict[frozenset[Indices], list[int]] = defaultdict(list)
        for head in sorted(tails):
            heads[frozenset(tails[head])].append(head)
        stack += [([*factors, merged], shared_tails) for shared_tails, merged in reversed(heads.items())]
