"""A chat template with the arguments of one call: rendering a chat, and locating its turns in the text."""

from __future__ import annotations

import inspect
import re
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from toolkit.tokenizer._chat.dialect import with_numbered_calls
from toolkit.tokenizer._chat.marks import Marks, find_marks
from toolkit.tokenizer._chat.messages import Message, message_error
from toolkit.tokenizer._chat.probes import TurnFormat, learn_format
from toolkit.tokenizer._chat.turns import Turn, TurnFinder
from toolkit.tokenizer._vocabulary import TokenizerLike, tokenizer_of

if TYPE_CHECKING:
    from transformers import BatchEncoding

_MOST_FORMATS_KEPT = 64  # for one tokenizer, since an argument of the template may differ in every sample
_formats: weakref.WeakKeyDictionary[object, dict[object, TurnFormat]] = weakref.WeakKeyDictionary()


class RenderedChat(NamedTuple):
    messages: list[Message]
    text: str
    marks: Marks
    turns: list[Turn]


class Template:
    """`owner` is the tokenizer or processor whose `apply_chat_template` is used."""

    def __init__(self, owner: TokenizerLike, tools: list[object], arguments: dict[str, object]) -> None:
        self._owner: Any = owner  # `apply_chat_template` is typed too narrowly to pass a template's own arguments on
        self._tokenizer = tokenizer_of(owner)
        self._arguments = {"tools": tools or None, **arguments}
        source = arguments.get("chat_template") or owner.chat_template
        if not source and self._tokenizer.chat_template:  # some processors leave the template to their tokenizer
            source = self._arguments["chat_template"] = self._tokenizer.chat_template
        if not source:
            raise ValueError(
                f"this {type(owner).__name__} has no chat template, as is usual for a base model. Set its "
                "chat_template or pass chat_template=, such as that of the model's instruction-tuned version"
            )
        self._source = source if isinstance(source, str) else repr(source)
        self.format = self._learn_format()

    def reads(self, name: str) -> bool:
        """Whether the template, or the method that renders it, mentions a variable or a key."""
        sources = f"{self._source} {self._owner.chat_template}" if self._source.isidentifier() else self._source
        is_mentioned = re.search(rf"\b{re.escape(name)}\b", sources) is not None
        return is_mentioned or name in inspect.signature(self._owner.apply_chat_template).parameters

    @property
    def encodes_as_its_text(self) -> bool:
        """False for a processor, which puts in tokens for images, and where control tokens in texts are spelt out."""
        default = getattr(self._tokenizer, "sanitize_control_tokens", False)
        return self._owner is self._tokenizer and not self._arguments.get("sanitize_control_tokens", default)

    def render(self, messages: list[Message], **options: object) -> str:
        options = self._arguments | options
        options.pop("sanitize_control_tokens", None)  # it concerns the ids, and is refused for text
        return str(self._owner.apply_chat_template(messages, tokenize=False, **options))

    def encode(self, messages: list[Message]) -> BatchEncoding:
        encoded = self._owner.apply_chat_template(messages, tokenize=True, return_dict=True, **self._arguments)
        return cast("BatchEncoding", encoded)

    def locate_turns(self, chat: list[Message], stops: Sequence[str] | None) -> RenderedChat:
        messages = self.format.dialect.convert(chat)
        try:
            text = self.render(messages)
        except Exception as error:  # a template may raise anything
            refusal, numbered = str(error), with_numbered_calls(chat)
            if numbered != chat and self.error_for(self.format.dialect.convert(numbered)) is None:
                return self.locate_turns(numbered, stops)
            culprit = _first_failing(messages, lambda start: self.error_for(start) == refusal)
            raise message_error(culprit, messages, f"is refused by the chat template: {refusal}") from error
        marks = find_marks(self.render, messages, text)
        if marks is None:
            culprit = _first_failing(messages, self._cannot_be_marked)
            raise message_error(culprit, messages, "cannot be told apart from the chat template's own text")
        return RenderedChat(messages, text, marks, TurnFinder(text, messages, marks, self.format, stops).find())

    def error_for(self, messages: list[Message]) -> str | None:
        try:
            self.render(messages)
        except Exception as error:
            return str(error)
        return None

    def _cannot_be_marked(self, messages: list[Message]) -> bool:
        return not self.error_for(messages) and find_marks(self.render, messages, self.render(messages)) is None

    def _learn_format(self) -> TurnFormat:
        """Learnt once for each template and each setting of its switches. Data such as documents do not change it."""
        switches = [(name, value) for name, value in self._arguments.items() if isinstance(value, bool | int | str)]
        given = [name for name, value in self._arguments.items() if value is not None]
        eos = self._tokenizer.eos_token
        key = (self._source, eos, *switches, *given)
        known = _formats.setdefault(self._owner, {})
        if key not in known:
            if len(known) >= _MOST_FORMATS_KEPT:
                known.clear()
            added_tokens = {*self._tokenizer.get_added_vocab(), *self._tokenizer.all_special_tokens}
            is_processor = self._owner is not self._tokenizer
            known[key] = learn_format(
                self.render, added_tokens, eos, with_tools="tools" in given, needs_parts=is_processor
            )
            known[key].control_tokens = self._control_tokens(known[key])
        return known[key]

    def _control_tokens(self, form: TurnFormat) -> list[str]:
        """The special tokens that the template writes or that have a role. Others, such as <box>, belong in texts."""
        tokenizer = self._tokenizer
        if tokenizer.split_special_tokens:
            return []
        written = "".join([self._source, form.after_user.suffixes[0], *form.stops])
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        roles = [tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token]
        # A template that looks for a token in a text, as for </think>, expects it there. So do processors an image's.
        expected = re.findall(r"""split\(['"](.+?)['"]""", self._source)
        expected += [token.replace("/", "") for token in expected]
        tokens = {token for token in special if token in written or token in roles}.difference(expected)
        return sorted(token for token in tokens if not re.search("image|video|audio|vision", token, re.IGNORECASE))


def _first_failing(messages: list[Message], fails: Callable[[list[Message]], bool]) -> int:
    """The first message that makes the template fail."""
    return next((index for index in range(len(messages)) if fails(messages[: index + 1])), len(messages) - 1)
