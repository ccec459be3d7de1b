"""Finding where each message's text lies in a rendered chat.

The chat is rendered a second time with markers in the texts. They are trusted only if removing them gives back the
real text, which shows that the template treated the marked chat as it treats the real one.
"""

import re
from collections.abc import Callable

from toolkit.tokenizer._chat.messages import ASSISTANT, REASONING_FIELDS, Message, is_parts

Render = Callable[[list[Message]], str]
PutMarks = Callable[[str, str], str]
"""Takes a text and the marker to put in it."""

# Letters and digits alone, which no escaping or stripping touches. The number is that of the message.
_MARK = re.compile(r"zQxj(\d+)mjxQz")

Marks = dict[int, list[int]]
"""For each message that was found, the positions of its markers in the real text, in order."""


def find_marks(render: Render, messages: list[Message], text: str) -> Marks | None:
    """None if the template renders every marked chat differently."""
    # A template may look at how a text starts or ends, as for a tag. Marks at the edges would hide that, so for the
    # assistant's texts and then for all, they are tried nearer the middle.
    for mark_answer, mark_other in (_at_the_edges, _at_the_edges), (_inside, _at_the_edges), (_inside, _inside):
        marked = [
            _marked(message, index, mark_answer if message["role"] == ASSISTANT else mark_other)
            for index, message in enumerate(messages)
        ]
        try:
            pieces = _MARK.split(render(marked))
        except Exception:  # a template may raise anything, and the real chat has rendered
            continue
        if "".join(pieces[::2]) == text:
            marks = _read_marks(pieces)
            if mark_other is _inside:
                _widen(marks, messages, text)
            return marks
    return None


def _read_marks(pieces: list[str]) -> Marks:
    """`pieces` are texts with a message's number between each two."""
    marks: Marks = {}
    position = 0
    for text, digits in zip(pieces[::2], pieces[1::2], strict=False):
        position += len(text)
        marks.setdefault(int(digits), []).append(position)
    return marks


def _marked(message: Message, index: int, put_marks: PutMarks) -> Message:
    mark = f"zQxj{index}mjxQz"
    marked = dict(message)
    content = message["content"]
    if message["role"] != ASSISTANT:
        marked["content"] = _marked_content(content, put_marks, mark)
        return marked
    # Templates ask whether an answer is empty, as one that only calls a tool is, so that stays so.
    if _has_text(content):
        marked["content"] = _marked_content(content, put_marks, mark)
    for name in REASONING_FIELDS:
        if name in message and isinstance(message[name], str) and message[name].strip():
            marked[name] = put_marks(message[name], mark)
    return marked


def _has_text(content: str | list[Message]) -> bool:
    texts = [content] if isinstance(content, str) else [part.get("text", "") for part in content]
    return any(map(str.strip, texts))


def _marked_content(content: object, put_marks: PutMarks, mark: str) -> object:
    if isinstance(content, str):
        return put_marks(content, mark)
    if isinstance(content, list) and is_parts(content):
        if not any("text" in part for part in content):  # only an image, say
            return [*content, {"type": "text", "text": mark * 2}]
        return [part | {"text": put_marks(part["text"], mark)} if "text" in part else part for part in content]

    def marked_data(data: object) -> object:
        """A tool's result, with marks in its keys and strings."""
        if isinstance(data, dict):
            return {marked_data(key): marked_data(value) for key, value in data.items()}
        if isinstance(data, list | tuple):
            return [marked_data(item) for item in data]
        return put_marks(data, mark) if isinstance(data, str) else data

    return marked_data(content)


def _at_the_edges(text: str, mark: str) -> str:
    """Inside any white space at the edges, which templates strip."""
    core = text.strip()
    if len(core) == len(text):
        return mark + text + mark
    leading = len(text) - len(text.lstrip())
    return text[:leading] + mark + core + mark + text[leading + len(core) :]


def _inside(text: str, mark: str) -> str:
    """One mark after the last word that stands by itself, since a word in brackets may be a tag."""
    free_words = list(re.finditer(r"(?<!\S)\w+", text))
    middle = free_words[-1].end() if free_words else len(text) // 2
    return text[:middle] + mark + text[middle:]


def _widen(marks: Marks, messages: list[Message], text: str) -> None:
    """Move a mark inside a text out to that text's edges, wherever the template has kept the text as it is."""
    for index, positions in marks.items():
        content = messages[index]["content"]
        if isinstance(content, str) and len(positions) == 1:
            core = content.strip()
            start = text.find(core, max(0, positions[0] - len(core)), positions[0] + len(core))
            if start >= 0:
                marks[index] = [start, start + len(core)]
