"""Limits on a config's numbers. transformers loops over some of them, and would fill memory before it failed."""

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

from toolkit._architecture.values import MAX_SIZE, invalid_value, is_number

MAX_LAYERS = 10_000
MAX_EXPERTS = 200_000  # over all layers, since each expert may be a module. Kimi-K2 has 23,000
MAX_NESTING = 16


class Limit(NamedTuple):
    keys: re.Pattern[str]
    most: int
    expected: str


def _limit(keys: str, most: int, what: str) -> Limit:
    return Limit(re.compile(keys), most, f"at most {most:,} {what}")


_NOT_A_WIDTH = r"(?!.*(size|dim|width|channels|heads|capacity|tokens))"
_ANY_SIZE = re.compile(r"(num|n|d)_.*|.*(sizes?|dims?|heads|rank|channels)")
_LAYERS = _limit(rf"{_NOT_A_WIDTH}(.*_)?(layers?|depths?|blocks?|stages|repeats)(_(per|in)_.*)?", MAX_LAYERS, "layers")
_EXPERTS = _limit(rf"{_NOT_A_WIDTH}(.*_)?(experts|num_expert)", MAX_EXPERTS, "experts")
# The first that matches a key applies. Other numbers are left alone: a cap on logits may well be infinite.
_LIMITS = (
    _LAYERS,
    _EXPERTS,
    _limit(r"(.*_)?(codebooks|quantizers|levels|flows|groups|group_num|networks|cycles|passes)", MAX_LAYERS, "of them"),
    _limit(r"(.*_)?(num|n)_(\w+_)?(labels|classes)", 1_000_000, "labels"),
    _limit(r"(.*_)?(vocab_size|positions|position_embeddings)", 2**31 - 1, "tokens"),
    Limit(_ANY_SIZE, MAX_SIZE, "a whole number that fits in 64 bits"),
)
# A list under such a key has a count for each stage. Under others, such as `mlp_only_layers`, it has indices.
_COUNTS_PER_STAGE = re.compile(r"depth|blocks|repeats|_per_|(^|_)(num|n)_")
_LABEL_MAPS = ("id2label", "label2id")  # their keys are the user's words


def check_limits(values: Mapping[str, object], depth: int = 0) -> None:
    """Raise a ValueError for a number in a config, or in one nested in it, that is past its limit."""
    if depth > MAX_NESTING:
        raise ValueError(f"the config is nested more than {MAX_NESTING} deep, which is the limit")
    largest = {_LAYERS: 1, _EXPERTS: 0}
    for key, value in values.items():
        limit = _limit_for(str(key))
        items = value if isinstance(value, list | tuple) else [value]
        for item in items:
            if isinstance(item, Mapping) and key not in _LABEL_MAPS:
                check_limits(item, depth + 1)
        if limit is None:
            continue
        sizes = [abs(item) for item in items if is_number(item)]
        if limit is _LAYERS:
            sizes.append(sum(sizes) if _COUNTS_PER_STAGE.search(key) else len(items))
        if not all(size <= limit.most for size in sizes):  # written so that NaN fails too
            raise invalid_value(key, value, limit.expected)
        if limit in largest:
            largest[limit] = int(max([largest[limit], *sizes]))
    experts_are_modules = values.get("model_type") != "doge"  # its experts are the rows of one table
    if experts_are_modules and largest[_LAYERS] * largest[_EXPERTS] > MAX_EXPERTS:
        raise ValueError(
            f"the config has {largest[_EXPERTS]:,} experts in each of {largest[_LAYERS]:,} layers; "
            f"expected {_EXPERTS.expected} in all"
        )


@functools.lru_cache(maxsize=1024)
def _limit_for(key: str) -> Limit | None:
    is_a_name = len(key) <= 100  # the patterns backtrack
    return next((limit for limit in _LIMITS if is_a_name and limit.keys.fullmatch(key)), None)
