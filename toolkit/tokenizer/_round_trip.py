"""Trying new tokens in sentences: text must come back from encoding and decoding as well as it did before.

An added token is cut out of the text before the tokenizer's own pipeline runs, but is decoded by that pipeline, and
the two disagree in places. A byte-level decoder reads the ü of an added "Prüfung" as a lone byte. SentencePiece keeps
a space as part of the next word, so the space before an added word is lost. Both are mended in the decoder here.
"""

from __future__ import annotations

import re
import tempfile
from collections.abc import Collection
from typing import TYPE_CHECKING

from toolkit._base.text import abridge
from toolkit.tokenizer._ids import special_ids

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SENTENCES = ("we met {0} {0} today", "so ({0}) is {0}, then")
_MOST_TRIED = 256  # of each kind, since an audio codebook adds tens of thousands of tokens that differ only in a number
_NO_BYTE = "\ufdd0"  # a Unicode noncharacter. A byte-level decoder passes a token that has one through as it is.


def mend_and_check(
    before: PreTrainedTokenizerBase, after: PreTrainedTokenizerBase, tokens: dict[str, int]
) -> list[str]:
    """Mend the decoder of `after`, which has gained `tokens`, and return a warning for what still decodes wrongly."""
    special = special_ids(after)
    # Markup such as <box> stands outside the text, so the spaces around it do not matter.
    markup = {token for token, token_id in tokens.items() if token_id in special and not token.isalnum()}
    is_mended = _mend(after, tokens, markup)
    kinds = [[t for t in tokens if t.isascii()], [t for t in tokens if not t.isascii()]]
    tried = [token for kind in kinds for token in kind[:: len(kind) // _MOST_TRIED + 1]]
    sentences = {token: [sentence.format(token) for sentence in _SENTENCES] for token in tried}
    known_words = " ".join(sorted(before.get_vocab())) if any(token.isalnum() for token in tried) else ""
    for token in filter(str.isalnum, tried):
        # An added token also matches inside longer words, as "duca" does in "education".
        if token in known_words and (word := re.search(rf"[a-z]{token}[a-z]+", known_words)):
            start = len(known_words[: word.start()].rstrip("abcdefghijklmnopqrstuvwxyz"))
            sentences[token].append(known_words[start : word.end()])

    faults = _faults(before, after, sentences, markup)
    messages = _warning(faults, "")
    if is_mended:
        with tempfile.TemporaryDirectory() as folder:
            after.save_pretrained(folder)
            reloaded = _faults(before, type(after).from_pretrained(folder), sentences, markup)
        when = f" once it is saved and loaded, since {type(after).__name__} then builds its decoder anew"
        messages += _warning({token: fault for token, fault in reloaded.items() if fault != faults.get(token)}, when)
    return messages


def _warning(faults: dict[str, tuple[str, str]], when: str) -> list[str]:
    return [
        f"with {abridge(list(map(repr, faults)), 5)} added, this tokenizer decodes {sentence!r} as {decoded!r}{when}. "
        "If the model is to write such text, leave these tokens out: the tokenizer can spell it without them"
        for sentence, decoded in list(faults.values())[:1]
    ]


def _mend(tokenizer: PreTrainedTokenizerBase, tokens: Collection[str], markup: set[str]) -> bool:
    """Put a step before the decoder that prefixes the tokens that it gets wrong. False if there are none."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or backend.decoder is None:
        return False
    from tokenizers import Regex, decoders

    def prefixing(words: list[str], prefix: str) -> decoders.Decoder:
        return decoders.Replace(Regex(rf"\A(?=(?:{'|'.join(map(re.escape, words))})\z)"), prefix)

    decoder = backend.decoder
    garbled = [t for t in tokens if t not in decoder.decode([t]) and decoder.decode([_NO_BYTE + t]) == _NO_BYTE + t]
    garbled = [token for token in garbled if "▁" not in token and not token.startswith(("Ġ", "##"))]  # spelt as pieces
    if garbled:
        backend.decoder = decoders.Sequence([prefixing(garbled, _NO_BYTE), decoder, decoders.Replace(_NO_BYTE, "")])
        return True
    if decoder.decode(["a", "▁b"]) != "a b":
        return False
    # Chinese and the like have no capitals, and no spaces between words.
    words = [token for token in tokens if token not in markup and token[0].lower() != token[0].upper()]
    joined = [word for word in words if _round_trip(tokenizer, f"a {word}") == f"a{word}"]
    if joined:
        backend.decoder = decoders.Sequence([prefixing(joined, "▁"), decoder])
    return bool(joined)


def _faults(
    before: PreTrainedTokenizerBase, after: PreTrainedTokenizerBase, sentences: dict[str, list[str]], markup: set[str]
) -> dict[str, tuple[str, str]]:
    """For each token that breaks a sentence, the sentence and what it decodes as."""
    faults: dict[str, tuple[str, str]] = {}
    knows_english = "today" in _round_trip(before, "we met today").lower()  # a vocabulary of proteins does not
    for token, own_sentences in sentences.items():
        for number, sentence in enumerate(own_sentences):
            is_a_known_word = number >= len(_SENTENCES)
            decoded = _round_trip(after, sentence, skip_special_tokens=is_a_known_word)
            if not knows_english and decoded.count(token) >= sentence.count(token):
                continue
            # A tokenizer may lower the case or move spaces in any text, so its treatment of a plain word is right too.
            as_a_plain_word = _round_trip(before, sentence.replace(token, "x")).replace("x", token)
            accepted = [sentence, _round_trip(before, sentence), as_a_plain_word]
            ignored = r"\s" if token in markup or token != token.strip() else "(?!)"
            if re.sub(ignored, "", decoded.lower()) not in (re.sub(ignored, "", text.lower()) for text in accepted):
                faults.setdefault(token, (sentence, decoded))
    return faults


def _round_trip(tokenizer: PreTrainedTokenizerBase, text: str, *, skip_special_tokens: bool = False) -> str:
    ids = tokenizer.encode(text, add_special_tokens=False)
    return str(tokenizer.decode(ids, skip_special_tokens=skip_special_tokens))
