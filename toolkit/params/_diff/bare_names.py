"""The names that tensors have in the bare model, given only those that a wrapped one saved them under."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection

from toolkit._backends.wrappers import COMPILED, DATA_PARALLEL
from toolkit._names.matching import without_wrappers

# These can stand before a bare model's own names, but a model may also have a child of that name.
_OUTER_PREFIXES = re.compile(rf"(?:{DATA_PARALLEL}\.|base_model\.model\.)+")
_FROZEN_ORIGINAL = re.compile(r"(?:^|(?<=\.))original_module\.")
_HINTS = (COMPILED, DATA_PARALLEL, "base_", "default")  # the keys of the other wrappers contain one of these


def bare_names(names: Collection[str]) -> dict[str, str]:
    """Each saved name by its bare one. Two names that would become one both stay as they are."""
    everything = " ".join(names)  # one search spares most models the work below
    if not any(hint in everything for hint in _HINTS):
        return dict(zip(names, names, strict=True))
    bare = {name: without_wrappers(name) for name in names}
    # Where peft trains a copy of a whole module, the copy is the module, and the frozen original is not in use.
    trained_copies = set(bare.values())
    for name in [name for name in bare if "original_module." in name]:
        if _FROZEN_ORIGINAL.sub("", bare[name]) in trained_copies:
            del bare[name]

    bare = _without_outer_prefixes(bare, "")
    # A training checkpoint has the model under a key of its own, as in `state_dict.module.layers.0.weight`.
    by_first_part: dict[str, dict[str, str]] = defaultdict(dict)
    for name, candidate in bare.items():
        by_first_part[candidate.partition(".")[0]][name] = candidate
    for first_part, group in by_first_part.items():
        bare.update(_without_outer_prefixes(group, f"{first_part}."))

    uses = Counter(bare.values())
    saved_names = {candidate if uses[candidate] == 1 else name: name for name, candidate in bare.items()}
    kept_name_collides = len(saved_names) < len(bare)
    return {name: name for name in bare} if kept_name_collides else saved_names


def _without_outer_prefixes(bare: dict[str, str], start: str) -> dict[str, str]:
    """Remove each prefix that follows `start` in every one of the names."""
    shared = os.path.commonprefix(list(bare.values()))  # noqa: RUF071 (these are no paths)
    wrappers = _OUTER_PREFIXES.match(shared, len(start)) if shared.startswith(start) else None
    if wrappers is None:
        return bare
    return {name: start + candidate[wrappers.end() :] for name, candidate in bare.items()}
