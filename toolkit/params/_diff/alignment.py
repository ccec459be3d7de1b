"""Giving both sides' tensors the same names, where one is a training checkpoint or has the model under a prefix."""

from collections.abc import Iterator, Mapping

from toolkit._base.text import abridge
from toolkit._names.matching import NEUTRAL_PREFIX, Shapes, match_names

Prefixes = tuple[str, str]


def find_entries(before: Shapes, after: Shapes, key: str) -> Prefixes:
    """`key` as a prefix, for each side that it is meant for. A bare model may well have a child of the same name."""
    entry = f"{key.removesuffix('.')}."
    options = [
        (old, new)
        for old, new in [(entry, entry), (entry, ""), ("", entry)]
        if inside(before, old) and inside(after, new)
    ]
    if not options:
        entries = list(dict.fromkeys(name.partition(".")[0] for name in [*before, *after]))
        raise ValueError(f"neither side has tensors under key={key!r}; their entries are {abridge(entries)}")
    return max(options, key=lambda starts: len(inside(before, starts[0]).keys() & inside(after, starts[1]).keys()))


def mostly_agree(before: Mapping[str, object], after: Mapping[str, object]) -> bool:
    return 2 * len(before.keys() & after.keys()) > min(len(before), len(after))


def find_prefixes(before: Shapes, after: Shapes) -> Prefixes:
    """The start of the names under which each side has the model."""
    options = [(len(before.keys() & after.keys()), ("", "")), *_matches(before, after)]
    options += [(count, (old, new)) for count, (new, old) in _matches(after, before)]
    return max(options, key=lambda option: option[0])[1]


def inside(shapes: Shapes, prefix: str) -> Shapes:
    return {name[len(prefix) :]: shape for name, shape in shapes.items() if name.startswith(prefix)}


def _matches(saved: Shapes, other: Shapes) -> Iterator[tuple[int, Prefixes]]:
    """Where `saved` has the model that `other` is, or that `other` has under a key such as `state_dict`."""
    entries = dict.fromkeys(f"{name.partition('.')[0]}." for name in other)
    for entry in ["", *filter(NEUTRAL_PREFIX.fullmatch, entries)]:
        match = match_names(saved, inside(other, entry))
        yield len(match.pairs), (match.saved_prefix, entry + match.model_prefix)


def ignored_parts(written: Mapping[str, str]) -> list[str]:
    """What was taken out of names such as `module.fc.weight`, which are given by their bare ones."""
    parts = (
        name.removesuffix(bare).rstrip(".")
        if name.endswith(bare)
        else ".".join(part for part in name.split(".") if part not in bare.split("."))
        for bare, name in written.items()
    )
    return list(filter(None, dict.fromkeys(parts)))
