"""One interface for turning ids into text, over transformers' tokenizers, the tokenizers library and tiktoken."""

from __future__ import annotations

import abc
import functools
import re
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from toolkit._backends.tokenizers import rust_decoder
from toolkit._base.imports import is_instance
from toolkit.tokenizer._ids import Row, special_ids, without
from toolkit.tokenizer._vocabulary import tokenizer_of

if TYPE_CHECKING:
    from tiktoken import Encoding
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

AnyTokenizer: TypeAlias = "PreTrainedTokenizerBase | ProcessorMixin | Tokenizer | Encoding"

# Only transformers gives tokens a role. In the other libraries, the spelling of a special token has to tell.
_PAD = re.compile(r"(?i)[<\[]\|?pad(ding)?\|?[>\]]")
_END = re.compile(r"(?i)[<\[]\|?(/s|eos|end_?of_?(text|turn)|eot_id|im_end|end|return)\|?[>\]]")


class Decoder(abc.ABC):
    @functools.cached_property
    @abc.abstractmethod
    def special(self) -> Collection[int]: ...

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def id_of(self, token: str) -> int | None: ...

    @abc.abstractmethod
    def piece(self, token_id: int) -> str | None:
        """The vocabulary's spelling of a token, or None for an id that it lacks."""

    @abc.abstractmethod
    def join(self, ids: Sequence[int]) -> str:
        """The text of these tokens in the middle of a sentence."""

    @abc.abstractmethod
    def decode(self, rows: Sequence[Row], skip_special: bool, clean_up: bool | None = None) -> list[str]: ...

    def pad_id(self) -> int | None:
        return next(iter(self._spelt_like(_PAD)), None)

    def end_ids(self) -> list[int]:
        """The eos token, or all the tokens that might be it."""
        return self._spelt_like(_END)

    def unknown(self, rows: Sequence[Row]) -> list[int]:
        """The ids that have no token. A vocabulary with gaps has some tokens past its length."""
        size = len(self)
        beyond = {token_id for row in rows for token_id in row[row >= size].tolist()}
        return sorted(self._lacking(beyond)) if beyond else []

    def _lacking(self, ids: set[int]) -> set[int]:
        return {token_id for token_id in ids if self.piece(token_id) is None}

    def _spelt_like(self, pattern: re.Pattern[str]) -> list[int]:
        return sorted(token_id for token_id in self.special if pattern.fullmatch(self.piece(token_id) or ""))


def decoder_of(tokenizer: Any) -> Decoder:
    if is_instance(tokenizer, "tiktoken", "Encoding"):
        return _tiktoken_decoder(tokenizer)
    if hasattr(tokenizer, "id_to_token") and hasattr(tokenizer, "decode_batch"):  # also ByteLevelBPETokenizer and kin
        return _Rust(tokenizer)
    expected = "a transformers tokenizer or processor, a tokenizers.Tokenizer or a tiktoken encoding"
    return _Transformers(tokenizer_of(tokenizer, expected))


class _Transformers(Decoder):
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer

    @functools.cached_property
    def special(self) -> Collection[int]:
        return special_ids(self._tokenizer)

    def __len__(self) -> int:
        return len(self._tokenizer)

    def id_of(self, token: str) -> int | None:
        token_id = cast("int | None", self._tokenizer.convert_tokens_to_ids(token))
        return None if token_id == self._tokenizer.unk_token_id and token != self._tokenizer.unk_token else token_id

    def piece(self, token_id: int) -> str | None:
        try:
            return cast("str", self._tokenizer.convert_ids_to_tokens(token_id)) or None
        except (IndexError, KeyError, OverflowError):  # SentencePiece's, tiktoken's and Rust's ways to say so
            return None

    def join(self, ids: Sequence[int]) -> str:
        # The pieces are decoded after a letter, since decoders strip the space from a text's first token.
        pieces = ["a", *self._tokenizer.convert_ids_to_tokens(list(ids))]
        return str(self._tokenizer.convert_tokens_to_string(pieces)).removeprefix("a")

    def decode(self, rows: Sequence[Row], skip_special: bool, clean_up: bool | None = None) -> list[str]:
        tokenizer, lists = self._tokenizer, [row.tolist() for row in rows]
        cleans_up = tokenizer.clean_up_tokenization_spaces if clean_up is None else clean_up
        rust = rust_decoder(tokenizer)
        # Whether BPE output is cleaned up depends on the version of transformers, so that case is left to it.
        if rust is None or (cleans_up and type(rust.model).__name__ == "BPE"):
            options = {} if clean_up is None else {"clean_up_tokenization_spaces": clean_up}
            return [str(tokenizer.decode(ids, skip_special_tokens=skip_special, **options)) for ids in lists]
        texts: list[str] = rust.decode_batch(lists, skip_special_tokens=skip_special)
        return [tokenizer.clean_up_tokenization(text) for text in texts] if cleans_up else texts

    def pad_id(self) -> int | None:
        return cast("int | None", self._tokenizer.pad_token_id)

    def end_ids(self) -> list[int]:
        return [] if self._tokenizer.eos_token_id is None else [self._tokenizer.eos_token_id]

    def _lacking(self, ids: set[int]) -> set[int]:
        """A tokenizer that is written in Python may spell any id as its unknown token."""
        return ids.difference(self._tokenizer.get_vocab().values())


class _Rust(Decoder):
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @functools.cached_property
    def special(self) -> Collection[int]:
        return {token_id for token_id, token in self._tokenizer.get_added_tokens_decoder().items() if token.special}

    def __len__(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    def id_of(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def piece(self, token_id: int) -> str | None:
        return self._tokenizer.id_to_token(token_id) if token_id < 2**32 else None

    def join(self, ids: Sequence[int]) -> str:
        pieces, decoder = ["a", *filter(None, map(self.piece, ids))], self._tokenizer.decoder
        return str(" ".join(pieces) if decoder is None else decoder.decode(pieces)).removeprefix("a")

    def decode(self, rows: Sequence[Row], skip_special: bool, clean_up: bool | None = None) -> list[str]:
        _refuse_clean_up(clean_up)
        return list(self._tokenizer.decode_batch([row.tolist() for row in rows], skip_special_tokens=skip_special))

    def pad_id(self) -> int | None:
        padding = self._tokenizer.padding
        # `enable_padding()` without arguments pads with id 0, whichever token that is.
        return padding["pad_id"] if padding and padding["pad_id"] in self.special else super().pad_id()


class _Tiktoken(Decoder):
    def __init__(self, encoding: Encoding) -> None:
        self._encoding = encoding

    @functools.cached_property
    def special(self) -> Collection[int]:
        return set(map(self._encoding.encode_single_token, self._encoding.special_tokens_set))

    @functools.cached_property
    def _first_gap(self) -> int:
        return next(token_id for token_id in range(self._encoding.n_vocab + 1) if self.piece(token_id) is None)

    def __len__(self) -> int:
        """The tokens before the first unused id. cl100k_base has such ids below its special tokens."""
        return self._first_gap

    def id_of(self, token: str) -> int | None:
        try:
            return self._encoding.encode_single_token(token)
        except KeyError:
            return None

    def piece(self, token_id: int) -> str | None:
        try:
            return self._encoding.decode_single_token_bytes(token_id).decode(errors="backslashreplace")
        except (KeyError, OverflowError):
            return None

    def join(self, ids: Sequence[int]) -> str:
        return self._encoding.decode(ids)

    def decode(self, rows: Sequence[Row], skip_special: bool, clean_up: bool | None = None) -> list[str]:
        _refuse_clean_up(clean_up)
        skipped = self.special if skip_special else ()
        return [self._encoding.decode(without(row, skipped).tolist()) for row in rows]


_tiktoken_decoder = functools.lru_cache(maxsize=4)(_Tiktoken)  # an encoding never changes, and is slow to search


def _refuse_clean_up(clean_up: bool | None) -> None:
    if clean_up:
        raise ValueError("only transformers' tokenizers have clean_up_tokenization_spaces; leave it out")
