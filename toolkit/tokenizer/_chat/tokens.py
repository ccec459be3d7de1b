"""Mapping spans of a text to the positions of their tokens."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from toolkit._backends.tokenizers import rust_encoder
from toolkit.tokenizer._ids import IGNORED

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_START = operator.itemgetter(0)  # of a token's offsets in the text
_END = operator.itemgetter(1)


def encode_with_labels(
    tokenizer: PreTrainedTokenizerBase, text: str, spans: Sequence[tuple[int, int]]
) -> tuple[list[int], list[int]]:
    """The ids of `text`, and labels for every token that has a character in one of the spans."""
    if getattr(tokenizer, "is_fast", False):
        encoder = rust_encoder(tokenizer)
        if encoder is None:
            encoding = tokenizer(text, add_special_tokens=False).encodings[0]
        else:
            encoding = encoder.encode(text, add_special_tokens=False)
        ids = encoding.ids
        offsets = encoding.offsets
        runs = [
            (bisect.bisect_right(offsets, start, key=_END), bisect.bisect_left(offsets, end, key=_START))
            for start, end in spans
        ]
    else:  # a tokenizer in Python gives no offsets, so it is asked how many of the ids each start of the text shares
        ids = tokenizer.encode(text, add_special_tokens=False)

        def tokens_before(position: int) -> int:
            return shared_length(tokenizer.encode(text[:position], add_special_tokens=False), ids)

        runs = [(tokens_before(start), tokens_before(end)) for start, end in spans]
    labels = [IGNORED] * len(ids)
    for first, after_last in runs:
        labels[first:after_last] = ids[first:after_last]
    return ids, labels


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """How many items the two have in common at their start."""
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


def carry_labels(ids: list[int], labels: list[int], new_ids: list[int], media_ids: Collection[int]) -> list[int] | None:
    """The labels for `new_ids`, which are `ids` with more tokens put in, as a processor does for an image.

    The n-th place where a run of trained tokens occurs in the one is its n-th place in the other. None if a run does
    not occur equally often in both.
    """
    # As strings, with a character for each id, so that searching is `str`'s.
    old_text = "".join(map(chr, ids))
    new_text = "".join(map(chr, new_ids))
    is_trained = [label != IGNORED and label not in media_ids for label in labels]
    new_labels = [IGNORED] * len(new_ids)
    end = 0
    for run_is_trained, run in itertools.groupby(is_trained):
        start, end = end, end + len(list(run))
        if not run_is_trained:
            continue
        old_places = _places_of(old_text[start:end], old_text)
        new_places = _places_of(old_text[start:end], new_text)
        if len(old_places) != len(new_places):
            return None
        new_start = new_places[old_places.index(start)]
        new_labels[new_start : new_start + end - start] = ids[start:end]
    return new_labels


def _places_of(run: str, text: str) -> list[int]:
    places = []
    place = text.find(run)
    while place >= 0:
        places.append(place)
        place = text.find(run, place + 1)
    return places
