"""Decoding labels, generations and beams."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any, TypeVar, cast

from toolkit._base.imports import is_tensor
from toolkit._base.text import abridge
from toolkit.tokenizer._add import AddedTokens
from toolkit.tokenizer._decoders import AnyTokenizer, Decoder, decoder_of
from toolkit.tokenizer._ids import IdsLike, Nested, Row, Texts, read_ids, rows_of, shaped_like, without

Ids = TypeVar("Ids")


def post_process_generate_ids(tokenizer: AnyTokenizer, ids: Ids) -> Ids:
    """A copy of `ids`, in the same container, with negative ids replaced by the pad id, or else the eos id.

    >>> from transformers import AutoTokenizer
    >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    >>> post_process_generate_ids(tokenizer, [-100, 15496])
    [50256, 15496]

    Args:
        tokenizer: As in `decode_generate_ids`.
        ids: A tensor on any device, an array, or lists, which may be ragged.

    Returns:
        The copy, which the tokenizer can decode.

    Raises:
        TypeError: `ids` holds anything but integers.
        ValueError: The tokenizer has neither token.
    """
    decoder = decoder_of(tokenizer)
    filler = next((token_id for token_id in (decoder.pad_id(), *decoder.end_ids()) if token_id is not None), None)
    if filler is None:
        raise ValueError(
            "the tokenizer has neither a pad token nor an eos token to put in place of negative ids; "
            "set one, or use decode_generate_ids, which drops them"
        )
    read_ids(ids)  # raises unless they are integers in a container that `_filled` knows
    return cast("Ids", _filled(ids, filler))


def _filled(ids: Any, filler: int) -> Any:
    import numpy as np

    if isinstance(ids, list | tuple):
        items = [_filled(item, filler) for item in ids]
        return tuple(items) if isinstance(ids, tuple) else items
    if is_tensor(ids):
        return ids.masked_fill(ids < 0, filler) if ids.is_signed() else ids.clone()
    if not isinstance(ids, np.ndarray):
        return filler if ids < 0 else ids
    result = ids.copy()
    if ids.dtype == object:
        result.flat[:] = np.fromiter((_filled(item, filler) for item in ids.flat), object)
    elif (ids < 0).any():  # an unsigned array has none, and may be too narrow to be assigned the filler
        result[ids < 0] = filler
    return result


def decode_generate_ids(
    tokenizer: AnyTokenizer,
    ids: IdsLike,
    *,
    keep: str | Iterable[str] | AddedTokens = (),
    prompt_length: IdsLike = 0,
    stop_at_eos: bool | str = False,
    skip_special_tokens: bool = True,
    clean_up_tokenization_spaces: bool | None = None,
) -> Texts:
    """Decode one sequence to a string, a batch to a list, and beams to nested lists. Negative ids are dropped.

    >>> from transformers import AutoTokenizer
    >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    >>> decode_generate_ids(tokenizer, [[-100, 15496], [15496, 995, 50256, 13]], stop_at_eos=True)
    ['Hello', 'Hello world']

    Args:
        tokenizer: A transformers tokenizer or processor, a `tokenizers.Tokenizer` or a tiktoken encoding. Ids that
            it lacks are dropped with a warning.
        ids: A tensor on any device, an array, or lists, which may be ragged.
        keep: Special tokens to leave in, or what `add_tokens` returned.
        prompt_length: Positions to cut from the front: one number, or one for each row or each sample's beams.
        stop_at_eos: Cut at the first eos token after the prompt, once the text has begun. A string names the token
            to cut at instead.
        skip_special_tokens: Drop the special tokens that are not in `keep`.
        clean_up_tokenization_spaces: By default, the tokenizer's own setting.

    Returns:
        A string in the place of each sequence.

    Raises:
        TypeError: `tokenizer` is not one, or `ids` holds anything but integers.
        ValueError: `keep` names no token, `prompt_length` does not fit the rows, or there is no end token to stop at.
    """
    decoder = decoder_of(tokenizer)
    nested = read_ids(ids)
    if isinstance(keep, AddedTokens):
        keep = keep.ids
    kept = {_id_of(decoder, token, "keep") for token in ([keep] if isinstance(keep, str) else keep)}
    eos, pad = (_eos_id(decoder, stop_at_eos), decoder.pad_id()) if stop_at_eos else (None, None)

    rows = []
    for row, start in zip(rows_of(nested), _prompt_lengths(prompt_length, nested), strict=True):
        answer = row[start : None if eos is None else _end_of_text(row, start, eos, pad, kept)]
        rows.append(answer[answer >= 0])
    dropped = decoder.unknown(rows)
    if dropped:
        message = f"left out ids that are not among the tokenizer's {len(decoder):,} tokens: {abridge(dropped)}"
        warnings.warn(message, stacklevel=2)
    if kept and skip_special_tokens:  # a tokenizer skips all special tokens or none, so the others are dropped here
        dropped += _skipped_ids(decoder, rows, kept)
        skip_special_tokens = False
    texts = decoder.decode([without(row, dropped) for row in rows], skip_special_tokens, clean_up_tokenization_spaces)
    return shaped_like(nested, iter(texts))


def _id_of(decoder: Decoder, token: str, argument: str) -> int:
    if not isinstance(token, str):
        raise TypeError(f"{argument} takes tokens as strings, got {token!r}")
    token_id = decoder.id_of(token)
    if token_id is None:
        raise ValueError(f"{argument} names {token!r}, which is not one of the tokenizer's tokens")
    return token_id


def _eos_id(decoder: Decoder, stop_at_eos: bool | str) -> int:
    if isinstance(stop_at_eos, str):
        return _id_of(decoder, stop_at_eos, "stop_at_eos")
    candidates = decoder.end_ids()
    if len(candidates) != 1:
        tokens = [decoder.piece(token_id) for token_id in candidates]
        raise ValueError(
            f"stop_at_eos needs an end token, and the tokenizer has {abridge(tokens) if tokens else 'none'}; "
            f"name the one to stop at, as in stop_at_eos={tokens[0] if tokens else '</s>'!r}"
        )
    return candidates[0]


def _prompt_lengths(prompt_length: IdsLike, nested: Nested) -> list[int]:
    """One length for each row."""
    rows = list(rows_of(nested))
    given: list[int] = []
    for numbers in rows_of(read_ids(prompt_length, "prompt_length")):
        given += numbers.tolist()
    lengths = given
    if len(given) == 1:
        lengths = given * len(rows)
    elif isinstance(nested, list) and len(given) == len(nested):  # one for each sample, which its beams share
        lengths = []
        for length, sample in zip(given, nested, strict=True):
            lengths += [length for _ in rows_of(sample)]
    if len(lengths) != len(rows):
        raise ValueError(f"prompt_length has {len(given)} numbers for {len(rows)} rows; expected one, or one for each")
    if min(lengths, default=0) < 0:
        raise ValueError(f"prompt_length is {min(lengths)}; expected a length that is not negative")
    if any(length > len(row) for length, row in zip(lengths, rows, strict=True)):
        warnings.warn("prompt_length is longer than a row; an encoder-decoder's output has no prompt", stacklevel=3)
    return lengths


def _end_of_text(row: Row, start: int, eos: int, pad: int | None, kept: set[int]) -> int | None:
    """Where to cut a row: at its first end token from `start`, or just after it if it is kept. None if it has none."""
    is_eos = row == eos
    is_text = (row >= 0) & ~is_eos & (row != pad)
    # An end token before any text is left padding, or the token that some decoders start with.
    ends_text = is_eos & (is_text.cumsum() > 0)
    if not ends_text[start:].any():
        return None
    end = start + int(ends_text[start:].argmax())
    return end + 1 if eos in kept else end


def _skipped_ids(decoder: Decoder, rows: list[Row], kept: set[int]) -> list[int]:
    """The ids that `skip_special_tokens` would drop. We decode to see: an ordinary token used as pad is not dropped."""
    import numpy as np

    present = {token_id for row in rows for token_id in row.tolist()}
    candidates = list(present.intersection(decoder.special) - kept)
    texts = decoder.decode([np.array([token_id]) for token_id in candidates], skip_special=True)
    return [token_id for token_id, text in zip(candidates, texts, strict=True) if not text]
