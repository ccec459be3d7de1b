"""The ids that have a role, and their text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.nn import Module

from toolkit._base.imports import transformers_in
from toolkit._checking.data import Array
from toolkit.tokenizer import show_tokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_EXAMPLE_TOKENS = 12


class Vocabulary:
    """From the tokenizer. Without one, from the model's config, and the pad token from the data."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase | None, model: Module, matrices: Iterable[Array]) -> None:
        outermost = next(transformers_in(model), None)
        config = getattr(outermost, "config", None)
        source: Any = config if tokenizer is None else tokenizer
        self.tokenizer = tokenizer
        self.bos: int | None = _first_id(source, "bos_token_id", "cls_token_id")
        self.eos: int | None = _first_id(source, "eos_token_id")
        self.pad: int | None = _first_id(tokenizer, "pad_token_id")
        if self.pad is None:
            self.pad = _pad_in(matrices)
        generation = getattr(outermost, "generation_config", None)
        self.stops = {*_ids(source, "eos_token_id"), *_ids(generation, "eos_token_id")}
        # The model puts an image's or a sound's features in their places, so their embeddings are never used.
        self.placeholders = {
            getattr(config, f"{kind}_token_{suffix}", None)
            for kind in ("image", "video", "audio")
            for suffix in ("id", "index")
        }
        added = getattr(tokenizer, "added_tokens_decoder", {})
        self.special = {id_ for id_, token in added.items() if token.special} - {self.bos, self.pad}
        template = str(getattr(tokenizer, "chat_template", ""))  # it may end a turn with a token other than eos
        self.turn_ends = {id_ for id_ in self.special if added[id_].content in template}
        loaded = getattr(tokenizer, "init_kwargs", {}).get("added_tokens_decoder") or added
        known = max([getattr(tokenizer, "vocab_size", 0) - 1, *map(int, loaded)])
        self.added = {id_ for id_ in added if id_ > known}  # since the tokenizer was loaded

    def name(self, id_: int | None) -> str:
        if self.tokenizer is None or id_ is None or not 0 <= id_ < len(self.tokenizer):
            return f"id {id_}"
        return f"`{self.tokenizer.convert_ids_to_tokens(int(id_))}`"

    def example(self, ids: Array, labels: Array) -> str:
        """The end of a row, as lines to append to a message."""
        ids, labels = ids[ids >= 0], labels[ids >= 0]
        if self.tokenizer is None or not len(ids):
            return ""
        view = show_tokens(self.tokenizer, ids[-_EXAMPLE_TOKENS:].tolist(), labels[-_EXAMPLE_TOKENS:].tolist())
        return "\n".join(["", "One such row ends:", *str(view).splitlines()[1:]])


def _ids(source: object, name: str) -> list[int]:
    """A config may give one id, several or none."""
    value = getattr(source, name, None)
    return [] if value is None else np.ravel(value).tolist()


def _first_id(source: object, *names: str) -> int | None:
    return next((id_ for name in names for id_ in _ids(source, name)), None)


def _pad_in(matrices: Iterable[Array]) -> int | None:
    """The id that fills the ends of many rows, and is never followed by another."""
    matrices = [ids for ids in matrices if ids.shape[1] > 2 and ids.min() >= 0 and ids.max() > 2]
    ends = Counter(int(row[-1]) for ids in matrices for row in ids if row[-1] == row[-2])
    for pad, count in ends.most_common(1):
        is_followed = any(((ids[:, :-1] == pad) & (ids[:, 1:] != pad)).any() for ids in matrices)
        if count >= sum(map(len, matrices)) / 5 and not is_followed:
            return pad
    return None
