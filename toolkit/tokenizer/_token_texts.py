"""The text of each token of a sample, for people to read."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PART_OF_A_CHARACTER = "\ufffd"  # what decoding gives for bytes that are no whole character
_LONGEST_GROUP = 64  # of tokens whose borders all fall inside characters


class TokenTexts:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, special: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._special = special
        self._pieces: dict[int, str | None] = {}
        self._texts: dict[int, str] = {}

    def alone(self, token_id: int) -> str:
        """A token's text, or the vocabulary's spelling of it where that is no whole character."""
        text = self._decoded(token_id)
        return text if text and _PART_OF_A_CHARACTER not in text else str(self._piece(token_id))

    def in_context(self, ids: Sequence[int]) -> list[str]:
        """The text of each token. A character that is spread over several goes to the one that completes it."""
        texts: list[str] = []
        while len(texts) < len(ids):
            position = len(texts)
            group = []
            if _PART_OF_A_CHARACTER in self._decoded(ids[position]):
                group = self._group(ids[position : position + _LONGEST_GROUP])
            texts += group or [self.alone(ids[position])]
        return texts

    def _group(self, ids: Sequence[int]) -> list[str]:
        """The texts of the first tokens that together make whole characters; none if no such tokens do."""
        pieces = []
        texts = []
        shown = ""
        for token_id in ids:
            piece = self._piece(token_id)
            if piece is None or token_id in self._special:
                break
            pieces.append(piece)
            text = self._join(pieces)
            whole = text.rstrip(_PART_OF_A_CHARACTER)
            if _PART_OF_A_CHARACTER in whole:
                break
            texts.append(whole[len(shown) :])
            shown = max(shown, whole, key=len)
            if whole == text:
                return texts
        return []

    def _decoded(self, token_id: int) -> str:
        if token_id not in self._texts:
            piece = self._piece(token_id)
            if piece is None:
                self._texts[token_id] = f"<id {token_id}>"
            else:
                self._texts[token_id] = piece if token_id in self._special else self._join([piece])
        return self._texts[token_id]

    def _piece(self, token_id: int) -> str | None:
        """The vocabulary's spelling, or None for an id that it lacks."""
        if token_id not in self._pieces:
            try:
                self._pieces[token_id] = cast("str", self._tokenizer.convert_ids_to_tokens(token_id)) or None
            except (IndexError, KeyError, OverflowError):  # SentencePiece's, tiktoken's and Rust's ways to say so
                self._pieces[token_id] = None
        return self._pieces[token_id]

    def _join(self, pieces: list[str]) -> str:
        # The pieces are decoded after a letter, since decoders strip the space from a text's first token.
        return str(self._tokenizer.convert_tokens_to_string(["a", *pieces])).removeprefix("a")
