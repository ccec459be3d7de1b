"""Finding what the user gave that is not in the rendered chat.

Templates print the keys that they know and ignore the rest. Searching the text for each piece would miss one that also
occurs elsewhere, and raise false alarms for one that the template escapes. So the chat is rendered once more, with a
numbered tag after every word of every piece, wherever in a message it is. A piece whose tags do not all come out was
dropped, wholly or in part. No key, role or template needs to be known for this.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from toolkit.tokenizer._chat.marks import Marks
from toolkit.tokenizer._chat.messages import NUMBER, PIECES, TOOL_ROLES, UNUSED, Message, is_parts, is_plain

_TAG = re.compile(r"zQxj(\d+)tjxQz")
# Templates act on markup such as <think> or /no_think, and remove it, so only the words outside it are tagged.
_WORD = re.compile(r"<[^<>\s]*>|\[/?[A-Z_]+\]|[/\\]\w+|(\w+)")
BOOKKEEPING = ("role", "type", "id", "tool_call_id", "index", NUMBER, PIECES)
_CONTAINED = ("function", "name", "arguments", "text")  # these are reported as part of the key that holds them


class Dropped(NamedTuple):
    message: int | None  # None for the tools
    key: str
    text: str


def find_dropped(
    render: Callable[..., str], messages: list[Message], tools: list[object], text: str, marks: Marks
) -> list[Dropped]:
    pieces: list[Dropped] = []
    tag_counts: list[int] = []

    def tagged(value: object, message: int | None, key: str, *, is_data: bool) -> object:
        """In data, which is arguments and results, the keys are the user's text too."""
        if isinstance(value, list):
            return [tagged(item, message, key, is_data=is_data) for item in value]
        if isinstance(value, dict) and is_data:
            keys = [tagged(name, message, key, is_data=True) for name in value]
            return dict(zip(keys, (tagged(item, message, key, is_data=True) for item in value.values()), strict=True))
        if isinstance(value, dict) and not is_media(value):
            return value | {
                name: tagged(item, message, _named(key, name), is_data=name == "arguments")
                for name, item in value.items()
                if name not in BOOKKEEPING
            }
        if not isinstance(value, str):
            return value
        tag = f"zQxj{len(pieces)}tjxQz"
        with_tags = _WORD.sub(lambda word: word[0] + tag if word[1] else word[0], value)
        pieces.append(Dropped(message, key, value))
        tag_counts.append(with_tags.count(tag))
        return with_tags

    tagged_messages = []
    for index, message in enumerate(messages):
        is_a_result = message["role"] in TOOL_ROLES
        is_whole = _is_printed_whole(message["content"], marks, index, text)
        if is_whole and is_plain(message):
            tagged_messages.append(message)
            continue
        skipped = {*BOOKKEEPING, *["name"] * is_a_result, *["content"] * is_whole}
        is_data = is_a_result and not is_parts(message["content"])
        changes = {k: tagged(v, index, k, is_data=is_data) for k, v in message.items() if k not in skipped}
        tagged_messages.append(message | changes)
    # Templates reword schemas freely, so only the name of each tool is looked for.
    tagged_tools = [
        tool | {"function": tool["function"] | {"name": tagged(tool["function"].get("name"), None, "", is_data=False)}}
        if isinstance(tool, dict) and "function" in tool
        else tool
        for tool in tools
    ]
    names = [Dropped(None, "", getattr(tool, "__name__", "")) for tool in tools if callable(tool)]
    dropped = [name for name in names if name.text not in text]
    if not any(tag_counts):
        return dropped
    try:
        found = Counter(map(int, _TAG.findall(render(tagged_messages, tools=tagged_tools or None))))
    except Exception:  # a template may insist on certain values
        return dropped + [piece for piece in pieces if piece.text.strip() not in text]
    return dropped + [piece for number, piece in enumerate(pieces) if found[number] < tag_counts[number]]


def flags_in(value: object, key: str = "") -> Iterator[str]:
    """The keys of numbers and flags at any depth, which cannot be tagged. Arguments and results are data."""
    if isinstance(value, int | float):
        yield key
    elif isinstance(value, list):
        for item in value:
            yield from flags_in(item, key)
    elif isinstance(value, dict) and not is_media(value):
        for name, item in value.items():
            if name not in (*BOOKKEEPING, "arguments") and (name != "content" or is_parts(item)):
                yield from flags_in(item, _named(key, name))


def _named(outer: str, inner: str) -> str:
    """The key to report: one of a message, a part or a call, and not those deeper within its value."""
    is_a_holder = outer in ("content", "tool_calls", UNUSED)
    return inner if not outer or (is_a_holder and inner not in _CONTAINED) else outer


def is_media(part: Message) -> bool:
    return any(kind in str(part.get("type")) for kind in ("image", "video", "audio"))


def strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


def _is_printed_whole(content: object, marks: Marks, index: int, text: str) -> bool:
    """The usual case, which the markers have already shown, and which needs no further rendering."""
    positions = marks.get(index, [])
    return isinstance(content, str) and bool(positions) and text[positions[0] : positions[-1]] == content.strip()
