"""Finding a model's tensors in a checkpoint that nests them, or that was saved through other wrappers.

Both sides lose the parts that only a wrapper adds, such as `_orig_mod`. What may still differ is the start of the
names: `state_dict.module.` in the file, `base_model.model.` in the model. So every pair of a saved prefix and a model's
prefix is scored by how many tensors then agree in name and shape, and the best pair wins. No list of keys decides where
the weights are. A second entry that fits at least half as well, such as an EMA, is a question for the user.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from toolkit._backends.wrappers import DATA_PARALLEL, WRAPPER_KEYS
from toolkit._base.text import abridge
from toolkit._names.renames import Rename, renamed

Shapes = Mapping[str, tuple[int, ...]]

_WRAPPERS = "|".join(sorted(WRAPPER_KEYS - {DATA_PARALLEL}))
# Parts that only a wrapper adds, anywhere in a name. peft also names its adapter in a model, but not in a saved file.
_WRAPPER_PART = re.compile(
    rf"(?:^|(?<=\.))(?:{_WRAPPERS}|base_layer|token_adapter(?=\.base_layer\.)|modules_to_save\.default)\."
)
_ADAPTER_NAME = re.compile(r"\b((?:lora|ia3|trainable_tokens)_\w+)\.default\b")
# Prefixes that say nothing about which module is meant.
NEUTRAL_PREFIX = re.compile(r"((module|base_model|model|(model_)?state(_dict)?)\.)*")


@dataclass(frozen=True)
class Match:
    """`pairs` gives the saved name for each of the model's names that has one, whether or not the shapes agree."""

    pairs: dict[str, str]
    saved_prefix: str
    model_prefix: str
    unexpected: list[str]
    """Saved beside the model's tensors, with no place in the model."""
    names: dict[str, str]
    """Every saved name that was considered, by its name after `rename` and without wrappers."""


def without_wrappers(name: str) -> str:
    return _ADAPTER_NAME.sub(r"\1", _WRAPPER_PART.sub("", name))


def match_names(
    saved: Shapes,
    model: Shapes,
    *,
    key: str | None = None,
    rename: Rename | None = None,
    ties: Mapping[str, str] | None = None,
) -> Match:
    """Pair the tensors of a checkpoint with those of a model.

    `key` is the entry to look in. `ties` gives tied names of the model one common name, so that they count once.
    """
    start = f"{key.removesuffix('.')}." if key else ""
    chosen = [name for name in saved if name.startswith(start)]
    if key and not chosen:
        entries = list(dict.fromkeys(name.partition(".")[0] for name in saved))
        raise KeyError(f"the checkpoint has no tensors under key={key!r}; its entries are {abridge(entries)}")
    sources, targets = _by_bare_name(renamed(chosen, rename)), _by_bare_name({name: name for name in model})

    shared = os.path.commonprefix(list(targets))  # noqa: RUF071 (these are no paths)
    candidates: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    model_prefixes = [prefix for prefix, _ in splits(shared)]
    for name, original in sources.items():
        for saved_prefix, rest in splits(name):
            for model_prefix in model_prefixes:
                if model_prefix + rest in targets:
                    candidates[saved_prefix, model_prefix][targets[model_prefix + rest]] = original

    def score(prefixes: tuple[str, str]) -> tuple[int, int]:
        pairs = candidates[prefixes]
        fitting = [name for name in pairs if model[name] == saved[pairs[name]]]
        first_names = ties or {}
        return len({first_names.get(name, name) for name in fitting}), len({first_names.get(n, n) for n in pairs})

    # To drop `head.` on one side and `fc.` on the other would be a rename, which is for the user to ask for.
    start = without_wrappers(start)
    scores = {
        (saved_prefix, model_prefix): score((saved_prefix, model_prefix))
        for saved_prefix, model_prefix in sorted(candidates, key=lambda prefixes: len("".join(prefixes)))
        if NEUTRAL_PREFIX.fullmatch(saved_prefix.removeprefix(start)) or NEUTRAL_PREFIX.fullmatch(model_prefix)
    }
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)
    most_fitting, most_named = scores[ranked[0]] if ranked else (0, 0)
    winners = [
        prefixes
        for prefixes in ranked
        if (2 * scores[prefixes][0] >= most_fitting if most_fitting else scores[prefixes][1] == most_named)
    ] or [(start, "")]
    named = [prefixes for prefixes in winners if key is not None and prefixes[0] == start]
    saved_prefix, model_prefix = winners[0]
    if named and set(candidates[named[0]].values()).isdisjoint(candidates[winners[0]].values()):
        saved_prefix, model_prefix = named[0]
    pairs = candidates[saved_prefix, model_prefix]
    used = set(pairs.values())
    rivals = [prefix for prefix, other in winners if used.isdisjoint(candidates[prefix, other].values())]
    if pairs and rivals and not (key is not None and saved_prefix == start):
        keys = [repr(prefix.removesuffix(".")) for prefix in dict.fromkeys([saved_prefix, *rivals])]
        raise ValueError(
            f"{len(keys)} entries of the checkpoint fit the model; choose one of {abridge(keys)} with key="
        )
    inside = {original for name, original in sources.items() if name.startswith(saved_prefix)}
    unexpected = [name for name in saved if name in inside and name not in used]
    return Match(pairs, saved_prefix, model_prefix, unexpected, sources)


def _by_bare_name(new_names: Mapping[str, str]) -> dict[str, str]:
    """Each original name by its new one without wrappers. Two names that would become one both keep theirs."""
    bare = {original: without_wrappers(name) for original, name in new_names.items()}
    uses = Counter(bare.values())
    return {name if uses[name] == 1 else new_names[original]: original for original, name in bare.items()}


def splits(name: str) -> Iterator[tuple[str, str]]:
    """`a.b` as `("", "a.b")` and `("a.", "b")`."""
    yield "", name
    for dot in re.finditer(r"\.", name):
        yield name[: dot.end()], name[dot.end() :]


def still_missing(ties: Mapping[str, str], found: Collection[str]) -> list[str]:
    """The model's names that got no value, either directly or through a tensor that they are tied to."""
    filled = {ties[name] for name in found if name in ties}
    return [name for name, first_name in ties.items() if first_name not in filled]
