"""Decoding labels, generations and beams."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar, cast

from toolkit._backends.tokenizers import rust_decoder
from toolkit._base.imports import is_tensor
from toolkit._base.text import abridge
from toolkit.tokenizer._add import AddedTokens
from toolkit.tokenizer._ids import IdsLike, Nested, Row, Texts, read_ids, rows_of, shaped_like, special_ids, unknown_ids
from toolkit.tokenizer._vocabulary import TokenizerLike, tokenizer_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Ids = TypeVar("Ids")


def post_process_generate_ids(tokenizer: TokenizerLike, ids: Ids) -> Ids:
    """A copy of `ids`, in the same container, with negative ids replaced by the pad id, or else the eos id.

    >>> from transformers import AutoTokenizer
    >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    >>> post_process_generate_ids(tokenizer, [-100, 15496])
    [50256, 15496]

    Args:
        tokenizer: The tokenizer whose pad or eos id to use.
        ids: A tensor on any device, an array, or lists, which may be ragged.

    Returns:
        The copy, which `tokenizer.batch_decode` accepts.

    Raises:
        TypeError: `ids` holds anything but integers.
        ValueError: The tokenizer has neither token.
    """
    owner = (
        cast("PreTrainedTokenizerBase", tokenizer) if hasattr(tokenizer, "eos_token_id") else tokenizer_of(tokenizer)
    )
    filler = owner.eos_token_id if owner.pad_token_id is None else owner.pad_token_id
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
    tokenizer: TokenizerLike,
    ids: IdsLike,
    *,
    keep: str | Iterable[str] | AddedTokens = (),
    prompt_length: IdsLike = 0,
    stop_at_eos: bool = False,
    skip_special_tokens: bool = True,
    clean_up_tokenization_spaces: bool | None = None,
) -> Texts:
    """Decode one sequence to a string, a batch to a list, and beams to nested lists. Negative ids are dropped.

    >>> from transformers import AutoTokenizer
    >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    >>> decode_generate_ids(tokenizer, [[-100, 15496], [15496, 995, 50256, 13]], stop_at_eos=True)
    ['Hello', 'Hello world']

    Args:
        tokenizer: The tokenizer or processor of the ids. Those beyond its vocabulary are dropped with a warning.
        ids: A tensor on any device, an array, or lists, which may be ragged.
        keep: Special tokens to leave in, or what `add_tokens` returned.
        prompt_length: Positions to cut from the front: one number, or one for each row or each sample's beams.
        stop_at_eos: Cut at the first end token after the prompt, once the text has begun.
        skip_special_tokens: Drop the special tokens that are not in `keep`.
        clean_up_tokenization_spaces: By default, the tokenizer's own setting.

    Returns:
        A string in the place of each sequence.

    Raises:
        TypeError: `tokenizer` is not one, or `ids` holds anything but integers.
        ValueError: `keep` names no token, `prompt_length` does not fit the rows, or there is no end token to stop at.
    """
    tokenizer = tokenizer_of(tokenizer)
    nested = read_ids(ids)
    if isinstance(keep, AddedTokens):
        keep = keep.ids
    kept = _ids_of(tokenizer, [keep] if isinstance(keep, str) else keep)
    if stop_at_eos and tokenizer.eos_token_id is None:
        raise ValueError("stop_at_eos needs an end token, and tokenizer.eos_token is not set")

    rows = []
    for row, start in zip(rows_of(nested), _prompt_lengths(prompt_length, nested), strict=True):
        end = _end_of_text(tokenizer, row, start, kept) if stop_at_eos else None
        answer = row[start:end]
        rows.append(answer[answer >= 0])
    dropped = unknown_ids(tokenizer, rows)
    if dropped:
        message = f"left out ids that are beyond the tokenizer's {len(tokenizer):,} tokens: {abridge(dropped)}"
        warnings.warn(message, stacklevel=2)
    if kept and skip_special_tokens:  # a tokenizer skips all special tokens or none, so the others are dropped here
        dropped += _skipped_ids(tokenizer, rows, kept)
        skip_special_tokens = False

    lists = [_without(row, dropped).tolist() for row in rows]
    texts = _decode(tokenizer, lists, skip_special_tokens, clean_up_tokenization_spaces)
    return shaped_like(nested, iter(texts))


def _ids_of(tokenizer: PreTrainedTokenizerBase, tokens: Iterable[str]) -> set[int]:
    ids = set()
    for token in tokens:
        if not isinstance(token, str):
            raise TypeError(f"keep takes tokens as strings, got {token!r}")
        token_id = cast("int | None", tokenizer.convert_tokens_to_ids(token))
        if token_id is None or (token_id == tokenizer.unk_token_id and token != tokenizer.unk_token):
            raise ValueError(f"keep names {token!r}, which is not one of the tokenizer's tokens")
        ids.add(token_id)
    return ids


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


def _end_of_text(tokenizer: PreTrainedTokenizerBase, row: Row, start: int, kept: set[int]) -> int | None:
    """Where to cut a row: at its first end token from `start`, or just after it if it is kept. None if it has none."""
    is_eos = row == tokenizer.eos_token_id
    is_text = (row >= 0) & ~is_eos & (row != tokenizer.pad_token_id)
    # An end token before any text is left padding, or the token that some decoders start with.
    ends_text = is_eos & (is_text.cumsum() > 0)
    if not ends_text[start:].any():
        return None
    end = start + int(ends_text[start:].argmax())
    return end + 1 if tokenizer.eos_token_id in kept else end


def _skipped_ids(tokenizer: PreTrainedTokenizerBase, rows: list[Row], kept: set[int]) -> list[int]:
    """The ids that `skip_special_tokens` would drop. It is asked, as it keeps an ordinary token in the role of pad."""
    present: set[int] = set()
    for row in rows:
        present.update(row.tolist())
    candidates = (present & special_ids(tokenizer)) - kept
    return [token_id for token_id in candidates if not tokenizer.decode([token_id], skip_special_tokens=True)]


def _without(row: Row, ids: list[int]) -> Row:
    import numpy as np

    return row[~np.isin(row, ids)] if ids else row


def _decode(
    tokenizer: PreTrainedTokenizerBase, rows: list[list[int]], skip_special_tokens: bool, clean_up: bool | None
) -> list[str]:
    cleans_up = tokenizer.clean_up_tokenization_spaces if clean_up is None else clean_up
    decoder = rust_decoder(tokenizer)
    # Whether BPE output is cleaned up depends on the version of transformers, so that case is left to it.
    if decoder is None or (cleans_up and type(decoder.model).__name__ == "BPE"):
        options = {} if clean_up is None else {"clean_up_tokenization_spaces": clean_up}
        return [str(tokenizer.decode(row, skip_special_tokens=skip_special_tokens, **options)) for row in rows]
    texts: list[str] = decoder.decode_batch(rows, skip_special_tokens=skip_special_tokens)
    return [tokenizer.clean_up_tokenization(text) for text in texts] if cleans_up else texts
