"""The tokenizer's side of adding tokens."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias, cast

from toolkit._base.imports import is_instance

if TYPE_CHECKING:
    from transformers import AddedToken, PreTrainedTokenizerBase, ProcessorMixin

Token: TypeAlias = "str | AddedToken"
TokenizerLike: TypeAlias = "PreTrainedTokenizerBase | ProcessorMixin"

# The roles that hold a list of tokens. transformers 4 takes the first name, and 5 takes both.
_LIST_ROLES = ("additional_special_tokens", "extra_special_tokens")
_MARKUP = re.compile(r"[<\[].*\w.*[>\]]")  # such as <unused0> or [unused0], which vocabularies hold in reserve


def tokenizer_of(given: object, expected: str = "a transformers tokenizer or processor") -> PreTrainedTokenizerBase:
    """The tokenizer itself, or the one in a processor."""
    for candidate in (given, getattr(given, "tokenizer", None)):
        if hasattr(candidate, "convert_ids_to_tokens"):
            return cast("PreTrainedTokenizerBase", candidate)
    raise TypeError(f"expected {expected}, got {type(given).__name__}")


@dataclass(frozen=True)
class Request:
    """Tokens to add, checked and sorted by kind."""

    roles: dict[str, Token] = field(default_factory=dict)
    special: list[Token] = field(default_factory=list)
    ordinary: list[Token] = field(default_factory=list)
    descriptions: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of_tokens(cls, tokens: Token | Iterable[Token] | Mapping[Token, str | None], special: bool) -> Request:
        descriptions = {}
        if isinstance(tokens, Mapping):
            descriptions = {str(token): text for token, text in tokens.items() if text is not None}
        for key in descriptions:
            if key in ("pad_token", "eos_token", "bos_token", *_LIST_ROLES):
                raise ValueError(f"{key!r} is a role, not a token; smart_tokenizer_and_embedding_resize takes roles")
        if special:
            return cls(special=_distinct(tokens), descriptions=descriptions)
        return cls(ordinary=_distinct(tokens), descriptions=descriptions)

    @classmethod
    def of_roles(cls, tokens: Mapping[str, Token | Iterable[Token]], tokenizer: PreTrainedTokenizerBase) -> Request:
        if not isinstance(tokens, Mapping):
            raise TypeError(
                f"expected a mapping such as {{'pad_token': '[PAD]'}}, got {tokens!r}; add_tokens takes a list"
            )
        allowed = dict.fromkeys([*tokenizer.SPECIAL_TOKENS_ATTRIBUTES, *_LIST_ROLES])
        for key in tokens:
            if key not in allowed:
                raise ValueError(f"{key!r} is not a role of a special token; expected one of {', '.join(allowed)}")
        roles = {key: _checked(token) for key, token in tokens.items() if key not in _LIST_ROLES}
        special = []
        for key in _LIST_ROLES:
            special += _distinct(tokens.get(key, []))
        return cls(roles=roles, special=_distinct(special))

    def known_words(self, tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
        """The ids of the requested tokens that the vocabulary has as ordinary text, and which must not be added again.

        An added token is cut out wherever it occurs, so adding "cat" would split "education". An `AddedToken` says
        how it is to be matched, and is added as the user made it.
        """
        already_added = {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens}
        known = {}
        for token in [*self.special, *self.ordinary]:
            if not isinstance(token, str) or token in already_added or _MARKUP.fullmatch(token):
                continue
            token_id = cast("int | None", tokenizer.convert_tokens_to_ids(token))
            if token_id is None or token_id == tokenizer.unk_token_id:
                continue
            # A byte-level vocabulary spells each byte as a character, so its "é" is a byte and not the letter.
            ids = tokenizer.encode(token, add_special_tokens=False)
            text = tokenizer.decode([token_id])
            if len(ids) > 1 and text != token and (len(token) == 1 or "\ufffd" in text):
                raise ValueError(
                    f"{token!r} cannot be added: the vocabulary uses that spelling for raw bytes (id {token_id}), so "
                    f"the two would share an id. Leave it out: the tokenizer writes it in {len(ids)} tokens"
                )
            known[token] = ids[0] if len(ids) == 1 else token_id
        return known

    def apply(self, tokenizer: PreTrainedTokenizerBase, known_words: Mapping[str, int]) -> dict[str, int]:
        """Add the tokens other than `known_words`, and return the id of each that was asked for."""
        special_before = list(tokenizer.all_special_tokens)
        tokenizer.add_special_tokens({**self.roles})
        left_alone = {*tokenizer.all_special_tokens, *known_words}
        # Adding a token again by its text would reset settings such as `lstrip`, which its AddedToken keeps.
        special_objects = {str(token): token for token in tokenizer.added_tokens_decoder.values() if token.special}
        # A token that has just lost its role would stop being special, so it joins the list with the new ones.
        earlier = [special_objects.get(token, token) for token in special_before if token]
        to_list = [token for token in _distinct([*earlier, *self.special]) if str(token) not in left_alone]
        if to_list:
            # False extends the list instead of replacing it. Its keyword differs between transformers 4 and 5.
            tokenizer.add_special_tokens({"additional_special_tokens": to_list}, False)
        left_alone = {*special_objects, *known_words}
        tokenizer.add_tokens([token for token in self.ordinary if str(token) not in left_alone])
        texts = map(str, [*self.roles.values(), *self.special, *self.ordinary])
        return {text: cast("int", known_words.get(text, tokenizer.convert_tokens_to_ids(text))) for text in texts}

    def description_ids(self, tokenizer: PreTrainedTokenizerBase, rows: int) -> dict[str, list[int]]:
        """For each described token, the ids of its description that have one of the model's `rows`."""
        ids = {}
        for token, text in self.descriptions.items():
            if not isinstance(text, str):
                raise TypeError(f"the description of {token!r} is {text!r}; expected a string or None")
            ids[token] = [token_id for token_id in tokenizer.encode(text, add_special_tokens=False) if token_id < rows]
            if not ids[token]:
                raise ValueError(f"the description of {token!r}, {text!r}, has no tokens; give some words, or None")
        return ids


def _is_token(value: object) -> bool:
    return isinstance(value, str) or is_instance(value, "tokenizers", "AddedToken")


def _checked(token: object) -> Token:
    if not _is_token(token):
        raise TypeError(f"expected a token, as a string or an AddedToken, got {token!r}")
    if not str(token):
        raise ValueError("a token cannot be the empty string")
    return cast("Token", token)


def _distinct(tokens: object) -> list[Token]:
    """One token or a collection of them, as a checked list without repeats."""
    if _is_token(tokens) or not isinstance(tokens, Iterable):
        tokens = [tokens]
    elif isinstance(tokens, set | frozenset):
        tokens = sorted(tokens, key=str)  # a set's order, and so the ids, would differ between processes
    by_text = {str(token): _checked(token) for token in tokens}
    return list(by_text.values())
