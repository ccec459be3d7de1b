"""Finding the assistant's turns in a rendered chat.

Between the texts of two other messages lies a gap: the end of the first, any turns of the assistant, and the start of
the second. A turn starts after the header, where the text stops agreeing with the generation prompt, and it ends with
the gap's last stop token. Earlier stop tokens are the turn's own: it may quote one, or end its reasoning with one.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from toolkit.tokenizer._chat.marks import Marks
from toolkit.tokenizer._chat.messages import ASSISTANT, INSTRUCTION_ROLES, PIECES, TOOL_ROLES, Message, message_error
from toolkit.tokenizer._chat.probes import Header, TurnFormat
from toolkit.tokenizer._chat.tokens import shared_length


class Turn(NamedTuple):
    message: int
    start: int
    end: int
    lacks_stop: bool = False
    """Whether it ends the chat with no stop token."""


class _Gap(NamedTuple):
    start: int
    end: int
    follows_a_tool: bool


class _Span(NamedTuple):
    start: int
    end: int


def trained_spans(text: str, messages: list[Message], marks: Marks, turn: Turn) -> Iterator[tuple[int, int]]:
    """The turn without the parts of its message that are switched off."""
    start = turn.start
    pieces = messages[turn.message].get(PIECES, ())
    reached = marks.get(turn.message, [start])[0]
    if not any(text.startswith(piece.strip(), reached) for _, piece, _ in pieces):  # the mark is not at a text's edge
        reached = start
    for is_reasoning, piece, is_trained in pieces:
        at = text.find(piece.strip(), reached, turn.end)
        if at < 0 and is_reasoning:  # the template has left it out, which is reported
            continue
        if at < 0:
            fault = "is to be trained in part, but the chat template rewrites its parts; give reasoning its own field"
            raise message_error(turn.message, messages, fault)
        with_spaces = at - (len(piece) - len(piece.lstrip()))
        at, length = (with_spaces, len(piece)) if text.startswith(piece, with_spaces) else (at, len(piece.strip()))
        reached = at + length
        if not is_trained:
            if at > start:
                yield start, at
            start = max(start, reached)
    yield start, turn.end


class TurnFinder:
    def __init__(
        self, text: str, messages: list[Message], marks: Marks, form: TurnFormat, stops: Sequence[str] | None
    ) -> None:
        self._text = text
        self._messages = messages
        self._marks = marks
        self._format = form
        self._given_stops = stops

    def find(self) -> list[Turn]:
        """The turns in order. A message has two if the template puts its text after the result of its call."""
        others = [index for index in self._marks if self._messages[index]["role"] != ASSISTANT]
        borders = sorted((position, index) for index in others for position in self._marks[index])
        positions = [position for position, _ in borders]
        speakers: dict[int, set[int]] = defaultdict(set)  # by the number of borders before their gap
        for index, place in self._places_of_answers():
            speakers[bisect.bisect_right(positions, place)].add(index)

        turns: list[Turn] = []
        for number in sorted(speakers):
            start, previous = borders[number - 1] if number else (0, None)
            end = positions[number] if number < len(positions) else len(self._text)
            follows_a_tool = previous is not None and self._messages[previous]["role"] in TOOL_ROLES
            turns += self._turns_in(_Gap(start, end, follows_a_tool), sorted(speakers[number]))
        if any("tool_calls" in message for message in self._messages):
            self._check_calls(turns)
        return turns

    def _check_calls(self, turns: list[Turn]) -> None:
        """A template without tools leaves a call out, and the model would learn to give an empty answer."""
        first_turns = {turn.message: turn for turn in reversed(turns)}
        for index, turn in first_turns.items():
            for call in self._messages[index].get("tool_calls", ())[:1]:
                name = call["function"]["name"]
                if self._text.find(name, turn.start, turn.end) < 0:
                    raise message_error(index, self._messages, "calls a tool, and the chat template leaves that out")

    def _places_of_answers(self) -> Iterator[tuple[int, int]]:
        """For each of the assistant's messages, the end of the texts before it, and wherever its own text is."""
        spoken = [marks[0] for index, marks in self._marks.items() if not self._is_instruction(index)]
        first_spoken = min(spoken, default=0)
        reached = 0
        for index, message in enumerate(self._messages):
            marks = self._marks.get(index, [])
            if message["role"] == ASSISTANT:
                yield from ((index, place) for place in (reached, *marks))
            elif self._is_instruction(index):
                was_moved_down = index == 0 and marks and marks[-1] > first_spoken
                if marks and not was_moved_down:
                    reached = max(reached, marks[-1])
            elif marks:
                reached = max(reached, marks[-1])
            else:
                raise message_error(index, self._messages, "does not appear in what the chat template renders")

    def _is_instruction(self, index: int) -> bool:
        """Templates move these messages about, or leave them out."""
        return self._messages[index]["role"] in INSTRUCTION_ROLES

    def _turns_in(self, gap: _Gap, speakers: list[int]) -> Iterator[Turn]:
        said = {index: self._own_text(index, gap) for index in speakers}
        header = self._format.after_tool if gap.follows_a_tool else self._format.after_user
        first_text = said[speakers[0]]
        limit = first_text.start if first_text else gap.end
        found = self._find_header(header, gap.start, limit)
        if found is not None:
            start = found.end
            if gap.follows_a_tool:  # after a result, a finished chat may have a header that the prompt lacks
                start = self._past_header(start, limit)
        elif first_text and (gap.start == 0 or gap.follows_a_tool):
            start = first_text.start  # there is no header: the chat starts here, or the answer goes on after a result
        else:
            raise message_error(speakers[0], self._messages, "does not start as the chat template starts an answer")

        for index, following in itertools.pairwise(speakers):
            own_text, next_text = said[index], said[following]
            after_own_text = own_text.end if own_text else start
            limit = next_text.start if next_text else gap.end
            stop = self._find_stop(index, after_own_text, limit, last=False)
            found = self._find_header(self._format.after_user, stop.end if stop else after_own_text, limit)
            if stop:
                end = stop.end
            elif found:
                end = found.start
            else:  # the template has joined the two messages into one turn
                end = after_own_text
            yield Turn(index, start, end)
            start = found.end if found else end
            if next_text and self._text[start : next_text.start].isspace() and stop and not found:
                start = next_text.start  # only a line break that followed the stop

        index = speakers[-1]
        last_text = said[index]
        stop = self._find_stop(index, last_text.end if last_text else start, gap.end, last=True)
        ends_the_chat = gap.end == len(self._text)
        if stop is not None and (self._stops(index) or not ends_the_chat or self._text[stop.end :].strip()):
            yield Turn(index, start, stop.end)
        elif ends_the_chat:
            yield Turn(index, start, gap.end, lacks_stop=True)
        else:
            expected = " or ".join(map(repr, self._stops(index) or [self._format.separator]))
            fault = f"does not end with {expected}; name what ends it in end_of_turn="
            raise message_error(index, self._messages, fault)

    def _own_text(self, index: int, gap: _Gap) -> _Span | None:
        """From the message's first mark in the gap to its last. A call has none, and a template may cut some off."""
        marks = [position for position in self._marks.get(index, ()) if gap.start <= position <= gap.end]
        return _Span(marks[0], marks[-1]) if marks else None

    def _find_header(self, header: Header, start: int, limit: int) -> _Span | None:
        """The longest suffix of the header that is there, with as much of the prefill as follows it."""
        for suffix in header.suffixes:
            # It may reach into the answer's own text, if that opens its thought as the template would have.
            position = self._text.find(suffix, start, limit + max(0, len(suffix) - 1))
            if position >= 0:
                end = position + len(suffix)
                return _Span(position, end + shared_length(header.prefill, self._text[end:limit]))
        return None

    def _past_header(self, start: int, limit: int) -> int:
        headers = (suffix for suffix in self._format.after_user.suffixes if self._text.startswith(suffix, start, limit))
        return start + len(next(headers, ""))

    def _stops(self, index: int) -> Sequence[str]:
        """What may end a message. Nothing, in a template of plain text."""
        if self._given_stops is not None:
            return self._given_stops
        has_own_stop = "tool_calls" in self._messages[index] and self._format.call_stop
        return [*self._format.stops, str(self._format.call_stop)] if has_own_stop else self._format.stops

    def _find_stop(self, index: int, start: int, limit: int, *, last: bool) -> _Span | None:
        stops = self._stops(index)
        if not stops:  # the next header has line breaks too, so the first one after the message's own is the end
            content = self._messages[index]["content"]
            own_spaces = content[len(content.rstrip()) :] if isinstance(content, str) else ""
            if self._text.startswith(own_spaces + self._format.separator, start):
                start += len(own_spaces)
            stops, last = [self._format.separator], False
        search = self._text.rfind if last else self._text.find
        spans = [_Span(at, at + len(stop)) for stop in stops if (at := search(stop, start, limit)) >= 0]
        if not last or not spans:
            return min(spans, default=None)
        stop = max(spans)
        for trailer in self._format.trailers:
            if self._text.endswith(tuple(earlier + trailer for earlier in stops), start, stop.end):
                return self._find_stop(index, start, stop.end - len(trailer), last=True)
        return stop
