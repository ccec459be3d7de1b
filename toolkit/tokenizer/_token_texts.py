"""The text of each token of a sample, for people to read."""

import functools
from collections.abc import Sequence

from toolkit.tokenizer._decoders import Decoder

_PART_OF_A_CHARACTER = "\ufffd"  # what decoding gives for bytes that are no whole character
_LONGEST_GROUP = 64  # of tokens whose borders all fall inside characters


class TokenTexts:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._piece = functools.cache(decoder.piece)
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
        texts = []
        shown = ""
        for count, token_id in enumerate(ids, 1):
            if self._piece(token_id) is None or token_id in self._decoder.special:
                break
            text = self._decoder.join(ids[:count])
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
                self._texts[token_id] = piece if token_id in self._decoder.special else self._decoder.join([token_id])
        return self._texts[token_id]
