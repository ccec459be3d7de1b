"""Reaching the Rust tokenizer under a transformers tokenizer, which spares the Python around each call.

Run on transformers 4.57 and 5.27, with tokenizers 0.22 and 0.23.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase

_DECODING_METHODS = ("decode", "batch_decode", "_decode")
_ENCODING_METHODS = ("__call__", "_encode_plus")
# The modules of the base classes, whose methods only hand over to the Rust tokenizer, and clean up decoded spaces.
_BASE_MODULES = {
    "transformers.tokenization_utils_base",
    "transformers.tokenization_utils_fast",
    "transformers.tokenization_utils_tokenizers",
}


def rust_decoder(tokenizer: object) -> Tokenizer | None:
    """The Rust tokenizer; None if there is none, or if the class or the instance adds a step to its decoding."""
    return _unless_overridden(tokenizer, _DECODING_METHODS)


def rust_encoder(tokenizer: PreTrainedTokenizerBase) -> Tokenizer | None:
    """The same for encoding; None too if an earlier call has left it set to pad, truncate or split differently."""
    encoder = _unless_overridden(tokenizer, _ENCODING_METHODS)
    if encoder is None or encoder.padding or encoder.truncation:
        return None
    return encoder if encoder.encode_special_tokens == tokenizer.split_special_tokens else None


def _unless_overridden(tokenizer: object, methods: tuple[str, ...]) -> Tokenizer | None:
    for name in methods:
        if getattr(getattr(tokenizer, name, None), "__module__", None) not in _BASE_MODULES:
            return None
    return getattr(tokenizer, "backend_tokenizer", None)
