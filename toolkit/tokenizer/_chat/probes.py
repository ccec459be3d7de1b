"""Learning a chat template's format by rendering tiny chats with it.

The problem: to label a chat we must know where the template's header for an answer stops, and which token ends the
answer. Few templates declare this, and their source is arbitrary Jinja.

The idea: render chats whose texts are unique words, and compare what the template writes between those words.

- The *header* is the text before an answer that the generation prompt also has. The model is given it, so it is not
  trained. Whatever differs among answers, such as a think block or a tool call, comes after it.
- The *stop* is in what follows an answer both at the end of a chat and before the next question. If the two have
  nothing in common, as in GLM, the next header's first token is the stop; in plain text, the line break before it.
- A tool call gets the same treatment, since it often has a stop of its own and its result a different header.
- The same chats show which form of content, arguments and results the template prints properly.

Texts are compared in pieces: an added token, one white space character, or a run of anything else. Different tokens
often start with the same characters, so a common prefix of characters could end inside one.

What would break it: a template whose header or stop depends on what is said, or on the turn's number, in a way that no
probe shows. `turns` then does not find the header or the stop in the real chat, and raises.
"""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from toolkit.tokenizer._chat.dialect import Dialect
from toolkit.tokenizer._chat.messages import ASSISTANT, REASONING_FIELDS, Message

Render = Callable[..., str]
"""Renders messages, and takes `tools=` and `add_generation_prompt=`."""
Pieces = list[str]

_QUESTION, _ANSWER, _FOLLOW_UP, _THOUGHT, _ARGUMENT, _RESULT = (f"probe{letter}" for letter in "QAFTGR")
_CALL_ID = "probe0000"  # some templates insist on nine letters and digits
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_TOOLS = [{"type": "function", "function": {"name": "f", "description": "f", "parameters": _PARAMETERS}}]


@dataclass(frozen=True)
class Header:
    """What stands between another message's text and the assistant's answer to it."""

    suffixes: list[str]
    """All of it, and then ever shorter suffixes: its start closes the message before, and varies with that."""
    prefill: str
    """The rest of the generation prompt, which a finished turn may or may not have, such as an opened think block."""


@dataclass
class TurnFormat:
    dialect: Dialect
    after_user: Header
    after_tool: Header
    stops: list[str]
    """The tokens that end an answer, the usual one first. Empty if the template is plain text."""
    separator: str
    """The line breaks that follow an answer, which end it if there is no stop."""
    call_stop: str | None
    trailers: list[str]
    """Text that the template puts after a turn's stop and that ends in a stop too, such as a last system message."""
    control_tokens: list[str] = field(default_factory=list)
    """The special tokens that would change a chat's structure if a message quoted them."""
    announced: set[bool] = field(default_factory=set)
    """Whether a warning has said that reasoning is left out: True for that of a last turn, False for an earlier one."""


def learn_format(
    render: Render, added_tokens: Collection[str], eos: str | None, *, with_tools: bool, needs_parts: bool
) -> TurnFormat:
    probe = _Prober(render, added_tokens, with_tools=with_tools, needs_parts=needs_parts)
    question, answer = _message("user", _QUESTION), _message(ASSISTANT, _ANSWER)
    next_round = [_message("user", _FOLLOW_UP), _message(ASSISTANT, "probe")]
    call, result = probe.tool_round()
    probe.learn_reasoning([answer, call] if call else [answer])
    replies = [[answer], [answer, *next_round], [answer | dict.fromkeys(REASONING_FIELDS, _THOUGHT)]]
    replies += [[call]] if call else []

    after_user = probe.header([question], _QUESTION, replies)
    if after_user is None:
        raise ValueError(f"the chat template does not render a plain question and answer: {probe.last_error}")
    after_tool = probe.header([question, call, result], _RESULT, replies) if call and result else None

    # The tokens that a chat starts with open a turn, so they cannot be what closes one.
    start = itertools.takewhile(added_tokens.__contains__, _visible(probe.pieces(probe.text([question, answer]))))
    openers = set(start) - {eos}
    at_end = probe.between([question, answer], _ANSWER, None) or []
    before_next = probe.between([question, answer, *next_round], _ANSWER, _FOLLOW_UP) or at_end
    if "".join(at_end) == after_user.suffixes[0] + after_user.prefill:  # the template adds the prompt unasked
        at_end = _first_token(at_end, added_tokens)
    closing = _closing_token(_before(_common_prefix([at_end, before_next]), openers), added_tokens, eos)
    stops = [closing] if closing else _first_token(before_next, added_tokens) + _first_token(at_end, added_tokens)
    separator = "".join(itertools.takewhile(str.isspace, before_next)).strip(" ")
    trailers = [_trailer(at_end, stops)]

    call_stop = None
    if call and result:
        call_at_end = probe.between([question, call], _ARGUMENT, None) or []
        before_result = probe.between([question, call, result, answer], _ARGUMENT, _RESULT) or []
        shared = _common_prefix([call_at_end, before_result])
        candidates = [
            *(piece for piece in before_result if piece in stops),
            *([] if _visible(at_end) else _first_token(before_result[len(shared) :], added_tokens)),
            *(piece for piece in shared if piece in openers),  # nothing closes the call, and the next turn opens
            *(piece for piece in reversed(shared) if piece in added_tokens),
            *reversed(_visible(shared)),
        ]
        call_stop = next(iter(candidates), None)
        trailers += [_trailer(pieces, [*stops, call_stop]) for pieces in (call_at_end, before_result)]
    stops, trailers = list(dict.fromkeys(stops)), [trailer for trailer in trailers if trailer]
    return TurnFormat(probe.dialect, after_user, after_tool or after_user, stops, separator, call_stop, trailers)


class _Prober:
    def __init__(self, render: Render, added_tokens: Collection[str], *, with_tools: bool, needs_parts: bool) -> None:
        self._render = render
        self._added_tokens = added_tokens
        self._tools = _TOOLS if with_tools else None
        self.last_error = "it leaves out their text"
        self.dialect = Dialect()
        for opening in ([], [_message("system", "probe")]):  # a template may insist on a system message
            self._opening = opening
            takes_strings = self._takes(Dialect(takes_parts=False))
            takes_parts = self._takes(Dialect(takes_strings=False))
            if takes_strings or takes_parts:
                self.dialect = Dialect(takes_strings and not (needs_parts and takes_parts), takes_parts)
                break
        if _RESULT not in self.text([_message("developer", _RESULT), _message("user", _QUESTION)], with_opening=False):
            self.dialect.renamed_roles["developer"] = "system"
        self._learn_parts("system", lambda last: [last, _message("user", _QUESTION)])

    def learn_reasoning(self, answers: list[Message]) -> None:
        """Some templates print reasoning only beside a call."""
        for answer, key in itertools.product(answers, (*REASONING_FIELDS, "content")):
            self.dialect.reasoning_field = key
            text = self.text([_message("user", _QUESTION), answer | {"reasoning": _THOUGHT}])
            if _THOUGHT in text and not re.search(f"thinking['\"]: ?['\"]{_THOUGHT}", text):
                return
        self.dialect.reasoning_field = None

    def _learn_parts(self, role: str, chat_with: Callable[[Message], list[Message]]) -> None:
        """A template that takes parts from the user may still take only text from a tool, or as the system's."""
        message = {"role": role, "content": [{"type": "text", "text": _RESULT}], "name": "f", "tool_call_id": _CALL_ID}
        if not _prints(_RESULT, self.text(chat_with(message), with_opening=role != "system")):
            self.dialect.text_only_roles.append(role)
            if not _prints(_RESULT, self.text(chat_with(message), with_opening=role != "system")):
                self.dialect.text_only_roles.remove(role)

    def tool_round(self) -> tuple[Message | None, Message | None]:
        """A call and its result, or two Nones if the template has no tools. This completes `dialect`."""
        function = {"name": "f", "arguments": {"x": _ARGUMENT}}
        call = _message(ASSISTANT, "") | {"tool_calls": [{"id": _CALL_ID, "type": "function", "function": function}]}
        result = _message("tool", _RESULT) | {"name": "f", "tool_call_id": _CALL_ID}

        def shows(word: str, last: Message) -> bool:
            """Whether the word is rendered, and not within Python's own spelling of a dict or a list."""
            text = self.text([_message("user", _QUESTION), call, last])
            return word in text and f"{{'x': '{word}'}}" not in text and f"['{word}']" not in text

        if not shows(_ARGUMENT, result):
            self.dialect.arguments_as_text = True
            self.dialect.arguments_as_text = shows(_ARGUMENT, result)
        self._learn_parts("tool", lambda last: [_message("user", _QUESTION), call, last])
        samples = [{"x": _RESULT}, [_RESULT]]
        self.dialect.results_as_text = [type(s) for s in samples if not shows(_RESULT, result | {"content": s})]
        if not shows(_RESULT, result):
            return None, None
        for role in ("function", "ipython", "observation"):
            if not shows(_RESULT, result | {"role": role}):
                self.dialect.renamed_roles[role] = "tool"
        return call, result

    def header(self, history: list[Message], last_text: str, replies: list[list[Message]]) -> Header | None:
        prompt = self.between(history, last_text, None, add_generation_prompt=True)
        turns = [self.between([*history, *reply], last_text, None) for reply in replies]
        if prompt is None or turns[0] is None:
            return None
        finished = [turn for turn in turns if turn is not None]
        # Templates are careless with white space, which often differs between a prompt and a finished turn.
        always = _before(_common_prefix(list(map(_visible, finished))), [_ANSWER])
        prompted = _visible(prompt)
        length = len(_common_prefix([always, prompted]))
        prompt_rest = prompt[_end_of(prompt, length) :]
        is_only_a_start = length == len(prompted) < len(always) and last_text == _QUESTION
        if is_only_a_start and prompt == self.between(history, last_text, None):  # there is no generation prompt
            length = len(always)
            prompt_rest = list(itertools.takewhile(str.isspace, finished[0][_end_of(finished[0], length) :]))
        elif length < len(prompted) and prompted[-1] in always[length:]:  # it has more, in front of the same header
            length = always.index(prompted[-1], length) + 1
            prompt_rest = prompt[_end_of(prompt, len(prompted)) :]
        rests = [prompt_rest, *(turn[_end_of(turn, length) :] for turn in finished)]
        spaces = list(itertools.takewhile(str.isspace, _common_prefix(rests)))
        header = finished[0][: _end_of(finished[0], length)] + spaces
        suffixes = ["".join(header[start:]) for start in range(len(header))]
        prefill = "".join(prompt_rest[len(spaces) :])
        return Header([suffix for suffix in suffixes if suffix.strip()] or ["".join(header)], prefill)

    def between(self, messages: list[Message], after: str, before: str | None, **options: bool) -> Pieces | None:
        """What the template puts from the end of one probe text up to another, or to the end; None if it fails."""
        _, found, rest = self.text(messages, **options).rpartition(after)
        if not found or (before is not None and before not in rest):
            return None
        return self.pieces(rest if before is None else rest.partition(before)[0])

    def pieces(self, text: str) -> Pieces:
        tokens = sorted((token for token in self._added_tokens if token in text and token.strip()), key=len)
        any_token = "|".join([*map(re.escape, reversed(tokens)), _ANSWER])
        return re.findall(rf"{any_token}|\s|(?:(?!{any_token})\S)+", text)

    def text(self, messages: list[Message], with_opening: bool = True, **options: bool) -> str:
        """The rendered chat, or nothing if the template refuses it."""
        try:
            converted = self.dialect.convert(self._opening * with_opening + messages)
            return self._render(converted, tools=self._tools, **options)
        except Exception as error:  # a template may raise anything for what it does not support
            self.last_error = str(error)
            return ""

    def _takes(self, dialect: Dialect) -> bool:
        self.dialect = dialect
        text = self.text([_message("user", _QUESTION), _message(ASSISTANT, _ANSWER)])
        return _prints(_QUESTION, text) and _prints(_ANSWER, text)


def _prints(said: str, text: str) -> bool:
    """Whether it appears, and not inside Python's or JSON's spelling of a list of parts."""
    return said in text and not re.search(f"text['\"]: ?['\"]{said}", text)


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _common_prefix(texts: Sequence[Pieces]) -> Pieces:
    columns = zip(*texts, strict=False)
    return [column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns)]


def _visible(pieces: Iterable[str]) -> Pieces:
    return [piece for piece in pieces if not piece.isspace()]


def _before(pieces: Pieces, ends: Collection[str]) -> Pieces:
    return list(itertools.takewhile(lambda piece: piece not in ends, pieces))


def _end_of(pieces: Pieces, count: int) -> int:
    """The index just past the first `count` visible pieces."""
    return [0, *(index + 1 for index, piece in enumerate(pieces) if not piece.isspace())][count]


def _first_token(pieces: Pieces, added_tokens: Collection[str]) -> list[str]:
    """The first visible piece, in a list, if it is an added token."""
    return [piece for piece in _visible(pieces)[:1] if piece in added_tokens]


def _closing_token(closing: Pieces, added_tokens: Collection[str], eos: str | None) -> str | None:
    """A turn may close with several tokens in a row, of a block and then of the turn. The model stops at the last."""
    from_first_token = itertools.dropwhile(lambda piece: piece not in added_tokens, closing)
    run = list(itertools.takewhile(lambda piece: not piece.isspace(), from_first_token)) or _visible(closing)
    return eos if eos in run else next(reversed(run), None)


def _trailer(pieces: Pieces, stops: Collection[str | None]) -> str:
    """What follows the first stop, up to and with the last."""
    places = [index for index, piece in enumerate(pieces) if piece in stops]
    return "".join(pieces[places[0] + 1 : places[-1] + 1]) if places else ""
