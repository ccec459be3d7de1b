"""Ids that a model reserves for a use of its own, although the tokenizer has no token for them.

A new token gets the next free id of the tokenizer, which cannot be chosen. Where the token could not work there, or
would overwrite something learnt, the call is refused. Where the user may intend the meaning, there is a warning.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING

from toolkit.tokenizer._config_sizes import nested_configs, planned_shapes
from toolkit.tokenizer._roles import RoleUpdate
from toolkit.tokenizer._tables import TokenTables, refusal

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

# The words in a config's key, such as `image_token_index`, that say nothing of what the id stands for.
_GENERIC_WORDS = {"token", "id", "ids", "index"}
# These text encoders take the largest id in a text for its end token, whose state then stands for the whole text.
_END_AT_THE_LARGEST_ID = ("owlvit_text_model", "owlv2_text_model", "xclip_text_model", "sam3_lite_text_text_model")
# These do so only with the wrong `eos_token_id` of 2, which the first published configs have, such as OpenAI's.
_END_AT_THE_LARGEST_ID_IF_OLD = ("clip_text_model", "clipseg_text_model", "groupvit_text_model")


def check_unreserved(tables: TokenTables, rows: Collection[int]) -> None:
    """Refuse to write any of `rows` that the model uses for something other than the token of that id."""
    for first, last, use in _reserved_ranges(tables):
        if any(row >= first and (last is None or row <= last) for row in rows):
            span = f"every id from {first:,} on" if last is None else f"the ids from {first:,} to {last:,}"
            raise refusal(
                f"they need ids up to {max(rows):,}, but {type(tables.model).__name__} takes {span} {use}",
                "give the new meaning to a token that the tokenizer already has, such as a reserved or unused one",
            )


def id_clashes(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, new_tokens: Mapping[int, str]) -> list[str]:
    """A warning for each meaning that new tokens would take on. `tokenizer` is a copy that has them already."""
    messages = []
    for token_id, key in _named_ids(model).items():
        token = new_tokens.get(token_id)
        if token is not None and not _is_meant_as(token, token_id, key, tokenizer):
            messages.append(
                f"{token!r} gets id {token_id:,}, which the model's config names as {key}, so the model will take it "
                "for that. If this is not meant, load the tokenizer that belongs to the model, or put the token "
                f"for {key} before it in the list"
            )
    if not new_tokens:
        return messages
    advice = _advice_on_argmax_pooling(model, tokenizer)
    if advice is not None:
        messages.append(
            f"{type(model).__name__} takes the largest id in a text for its end, and new tokens have the largest. "
            f"Each token's state is right, but the pooled output ignores whatever follows a new token; {advice}"
        )
    if _last_id_before_timestamps(model) is not None or hasattr(tokenizer, "timestamp_ids"):
        first = min(new_tokens)
        messages.append(
            f"Whisper takes every id after <|notimestamps|> for a timestamp, and new tokens start at {first:,}. "
            "Training and plain decoding work, but generate() may end a segment at a new token, and decoding "
            "with timestamps goes wrong. To keep those, reuse a token that you do not need, such as a language's"
        )
    return messages


def clip_eos_updates(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[RoleUpdate]:
    """Have an old CLIP pool at its end token, and not at the largest id, which a new token is about to be.

    So far the two are the same token, so the outputs for old texts stay. `tokenizer` does not have the new ones yet.
    """
    configs = [config for config in nested_configs(model.config) if _has_old_clip_eos(config)]
    if not configs or tokenizer.eos_token_id != tokenizer.vocab_size - 1:
        return []
    modules = [module for module in model.modules() if vars(module).get("eos_token_id") == 2]
    return [RoleUpdate(holder, "eos_token_id", tokenizer.eos_token_id) for holder in (*configs, *modules)]


def _has_old_clip_eos(config: PretrainedConfig) -> bool:
    return config.model_type in _END_AT_THE_LARGEST_ID_IF_OLD and config.eos_token_id == 2


def uncrop_logits(model: PreTrainedModel, last_id: int) -> None:
    """Inkling cuts the logits of its spare rows off, so a token that moves into one could never be predicted."""
    for config in nested_configs(model.config):
        kept = getattr(config, "unpadded_vocab_size", None)
        if kept is not None and kept <= last_id:
            config.unpadded_vocab_size = last_id + 1


def _reserved_ranges(tables: TokenTables) -> Iterator[tuple[int, int | None, str]]:
    """The first and last id of each range, and its use. A range without a last id has no end."""
    for module in tables.model.modules():
        offset = vars(module).get("vocab_offset")  # of Gemma 3n's embedders of images and sound
        if isinstance(offset, int):
            yield offset, None, "for an image or a sound (a model of its text alone can grow)"
    if tables.rows_elsewhere:
        yield tables.rows, None, "from a second table, which would be hidden if the first one grew"
    before_timestamps = _last_id_before_timestamps(tables.model)
    if before_timestamps is not None:
        # There is one for each of the encoder's positions, and one for its end. Later rows are padding.
        count = getattr(tables.model.config, "max_source_positions", tables.rows) + 1
        last = min(before_timestamps + count, tables.rows - 1)
        yield before_timestamps + 1, last, "for timestamps, whose tokens this tokenizer lacks"
    vocab_size = _size_before_own_rows(tables)
    if vocab_size is not None:
        yield vocab_size, None, "for inputs of its own, such as prompts or audio codes, which it finds by vocab_size"


def _advice_on_argmax_pooling(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> str | None:
    """What to do if the model finds the end of a text by its largest id; None if it does not."""
    for config in nested_configs(model.config):
        if config.model_type in _END_AT_THE_LARGEST_ID:
            return "reuse a token that you do not need"
        if _has_old_clip_eos(config) and tokenizer.eos_token_id != tokenizer.vocab_size - 1:
            return f"load the model with eos_token_id={tokenizer.eos_token_id} in its text config"
    return None


def _size_before_own_rows(tables: TokenTables) -> int | None:
    """The config's `vocab_size`, if the model makes its embedding longer than that for its own use, as CPM-Ant does."""
    sizes = []
    for config in nested_configs(tables.model.config):
        sizes += [value for key, value in vars(config).items() if "vocab_size" in key]
    vocab_size = getattr(tables.model.config.get_text_config(), "vocab_size", None)
    is_longer = isinstance(vocab_size, int) and vocab_size < tables.rows
    if not is_longer or tables.input_only_rows or tables.rows in sizes:
        return None
    # A config that is merely out of date, since the user replaced the embedding, builds one of another size.
    planned = planned_shapes(tables, {}).get(f"{tables.embedding}.weight", ())
    return vocab_size if planned[:1] == (tables.rows,) else None


def _last_id_before_timestamps(model: PreTrainedModel) -> int | None:
    return getattr(getattr(model, "generation_config", None), "no_timestamps_token_id", None)


def _named_ids(model: PreTrainedModel) -> dict[int, str]:
    """The ids that the model's configs name, each with the first key that does."""
    generation = getattr(model, "generation_config", None)
    named: dict[int, str] = {}
    for config in filter(None, [*nested_configs(model.config), generation]):
        for key, value in vars(config).items():
            if key.endswith(("_id", "_ids", "token_index")):
                for token_id in value if isinstance(value, list | tuple) else [value]:
                    if isinstance(token_id, int):
                        named.setdefault(token_id, key)
    return named


def _is_meant_as(token: str, token_id: int, key: str, tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether the token has the role that `key` names, or is spelt like it, as `<image>` is like `image_token_id`."""
    words = set(key.split("_")) - _GENERIC_WORDS
    return getattr(tokenizer, key, None) == token_id or any(word in token.lower() for word in words if word)
