"""Adding tokens to a tokenizer and its model together.

A tokenizer cannot forget a token, so the request is applied to a copy. That tells what the ids will be, and every check
runs on those. Then the model changes, each step noting how to undo it, and last the tokenizer takes on the copy's
state in one assignment. So an error or Ctrl-C at any point leaves both as they were.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from toolkit._base.arguments import as_integer
from toolkit._base.imports import transformers_in
from toolkit._base.results import TabularResult
from toolkit._base.text import Table, abridge
from toolkit.tokenizer._config_sizes import nested_configs
from toolkit.tokenizer._growth import check_growable, grow, restore_on_failure
from toolkit.tokenizer._reserved_ids import check_unreserved, clip_eos_updates, id_clashes, uncrop_logits
from toolkit.tokenizer._roles import role_updates
from toolkit.tokenizer._round_trip import mend_and_check
from toolkit.tokenizer._rows import write_means
from toolkit.tokenizer._tables import TokenTables
from toolkit.tokenizer._vocabulary import Request, Token, TokenizerLike, tokenizer_of

if TYPE_CHECKING:
    from torch.nn import Module
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class AddedTokens(TabularResult):
    """What a call asked for, and where it now is."""

    ids: dict[str, int]
    """Every token that was asked for, new or not."""
    rows_before: int
    rows_after: int
    trainable_token_indices: dict[str, list[int]]
    """Those ids under the names of the embedding and the head, for `peft.LoraConfig`."""

    def _table(self) -> Table:
        cells = [[token, str(token_id)] for token, token_id in self.ids.items()]
        change = "as before" if self.rows_after == self.rows_before else f"up from {self.rows_before:,}"
        return Table(["token", "id"], cells, "<>", below=[f"{self.rows_after:,} embedding rows, {change}"])


def add_tokens(
    tokens: Token | Iterable[Token] | Mapping[Token, str | None],
    tokenizer: TokenizerLike,
    model: Module,
    *,
    special: bool = True,
    pad_to_multiple_of: int | None = None,
) -> AddedTokens:
    """Add tokens to the tokenizer, and start their rows in the model at the mean of the old tokens' rows.

    >>> from transformers import AutoModelForCausalLM, AutoTokenizer
    >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    >>> model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    >>> add_tokens(["<box>", "</box>"], tokenizer, model).ids
    {'<box>': 50257, '</box>': 50258}
    >>> add_tokens({"<cat>": "a small furry pet"}, tokenizer, model).rows_after  # starts at its description's mean
    50260

    Spare rows, those past the tokenizer's last id, are used first, and the matrices never shrink. A token that exists
    keeps its rows, and an existing word stays an ordinary one. On a sharded model, call it on every rank. It warns,
    before changing anything, if a sentence with a new token would not decode as it was written, or if a new id has a
    meaning for the model, as Whisper's timestamps do. After an error or Ctrl-C nothing has changed.

    Args:
        tokens: One token, several, or a mapping from each to a description of it, or to None.
        tokenizer: The model's tokenizer or processor, which is changed in place.
        model: A transformers model or a wrapper around one, which is changed in place.
        special: Whether `skip_special_tokens` drops the tokens.
        pad_to_multiple_of: Round the number of rows up to a multiple of this.

    Returns:
        The id of each token, and the number of rows before and after.

    Raises:
        TypeError: An argument is not of the kind described.
        ValueError: A token or a description is empty, a token is spelt like one of the tokenizer's bytes, or
            `pad_to_multiple_of` is not a positive integer.
        UnsupportedModelError: The rows cannot be written or added in the model's state, or it reserves the ids.
    """
    tokenizer = tokenizer_of(tokenizer)
    return _add(Request.of_tokens(tokens, special), tokenizer, model, pad_to_multiple_of)


def smart_tokenizer_and_embedding_resize(
    special_tokens_dict: Mapping[str, Token | Iterable[Token]],
    tokenizer: TokenizerLike,
    model: Module,
    *,
    pad_to_multiple_of: int | None = None,
) -> AddedTokens:
    """`add_tokens` for tokens with roles, whose ids also reach the model's config and generation config.

    >>> from transformers import AutoModelForCausalLM, AutoTokenizer
    >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    >>> model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    >>> smart_tokenizer_and_embedding_resize({"pad_token": "[PAD]"}, tokenizer, model).ids
    {'[PAD]': 50257}
    >>> model.generation_config.pad_token_id
    50257

    Args:
        special_tokens_dict: The token for each role, such as `pad_token`; a list for `additional_special_tokens`.
        tokenizer: As in `add_tokens`, and so are `model` and `pad_to_multiple_of`.

    Returns:
        The id of each token, and the number of rows before and after.

    Raises:
        ValueError: A key is not a role. The errors of `add_tokens` apply too.
    """
    tokenizer = tokenizer_of(tokenizer)
    return _add(Request.of_roles(special_tokens_dict, tokenizer), tokenizer, model, pad_to_multiple_of)


def _add(
    request: Request, tokenizer: PreTrainedTokenizerBase, model: Module, pad_to_multiple_of: int | None
) -> AddedTokens:
    multiple = 1 if pad_to_multiple_of is None else as_integer(pad_to_multiple_of)
    if multiple is None or multiple < 1:
        raise ValueError(f"pad_to_multiple_of is {pad_to_multiple_of!r}; expected a positive integer or None")
    tables = TokenTables(model)
    rows_before = tables.rows
    # Two tokens may share an id. Grouping the sorted ids drops the repeats in less memory than a set would.
    vocabulary = [token_id for token_id, _ in itertools.groupby(sorted(tokenizer.get_vocab().values()))]
    old_ids = [token_id for token_id in vocabulary if token_id < rows_before + tables.rows_elsewhere]
    ids_without_rows = vocabulary[len(old_ids) :]

    known_words = request.known_words(tokenizer)
    trial_tokenizer = copy.deepcopy(tokenizer)
    ids = request.apply(trial_tokenizer, known_words)
    new_ids = {*ids_without_rows, *trial_tokenizer.added_tokens_decoder, *ids.values()}.difference(old_ids)
    updates = role_updates(tables.model, trial_tokenizer, request.roles, new_ids)
    updates += clip_eos_updates(tables.model, tokenizer) if new_ids else []
    ids_new_to_tokenizer = new_ids.difference(ids_without_rows)
    new_tokens = {token_id: token for token, token_id in ids.items() if token_id in ids_new_to_tokenizer}
    messages = id_clashes(tables.model, trial_tokenizer, new_tokens)
    messages += mend_and_check(tokenizer, trial_tokenizer, {t: n for t, n in ids.items() if t not in known_words})
    if stay_ordinary := [repr(token) for token in map(str, request.special) if token in known_words]:
        messages.append(
            f"the tokenizer already has {abridge(stay_ordinary, 5)} as ordinary text, so it was not made special. "
            "That would split longer words, and decoding would drop it. For a marker, use a form such as '<word>'"
        )

    lengths = tables.lengths()
    shortest = min(lengths.values(), default=rows_before)
    last_id = max(new_ids, default=-1)
    outgrows_a_table = last_id >= shortest
    rows_needed = max(rows_before, last_id + 1 + tables.input_only_rows) if outgrows_a_table else rows_before
    rows_after = math.ceil(rows_needed / multiple) * multiple
    must_grow = rows_after > rows_before or outgrows_a_table
    rows_to_write = new_ids.union(range(rows_before, rows_after))
    descriptions = request.description_ids(tokenizer, shortest)
    sources = {ids[token]: words for token, words in descriptions.items() if ids[token] in new_ids}

    for update in updates:
        update.check(tables.model)
    if rows_to_write:
        check_unreserved(tables, rows_to_write)
        tables.check_writable()
    if must_grow:
        check_growable(tables, rows_after)
    for message in messages:
        warnings.warn(message, stacklevel=3)  # the caller of the public function

    with contextlib.ExitStack() as undo:
        configs = [config for model in transformers_in(tables.model) for config in nested_configs(model.config)]
        for holder in [*tables.model.modules(), *configs, *(update.config for update in updates)]:
            restore_on_failure(holder, undo)
        if must_grow:
            grow(tables, rows_after, undo)
        if rows_to_write:
            write_means(tables, lengths, new_ids, old_ids, sources, undo)
            uncrop_logits(tables.model, last_id)
        for update in updates:
            update.apply()
        undo.callback(setattr, tokenizer, "__dict__", vars(tokenizer))
        tokenizer.__dict__ = vars(trial_tokenizer)
        undo.pop_all()

    trainable = new_ids.union(ids.values())
    return AddedTokens(ids, rows_before, rows_after, {name: sorted(trainable) for name in tables.embedding_and_head})
