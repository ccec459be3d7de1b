"""Adapting messages in the standard form to what one template takes."""

from dataclasses import dataclass, field

from toolkit.tokenizer._chat.messages import (
    ASSISTANT,
    REASONING_FIELDS,
    TOOL_ROLES,
    Message,
    as_json,
    is_parts,
    message_error,
    with_unused,
)
from toolkit.tokenizer._chat.parts import THOUGHT, other_keys, read_part


@dataclass
class Dialect:
    """The forms that a template prints properly. Given another, it may drop it or print Python's spelling of it."""

    takes_strings: bool = True
    takes_parts: bool = True
    text_only_roles: list[str] = field(default_factory=list)
    reasoning_field: str | None = None
    """Where the template looks for reasoning: a key of the message, or "content" for a part."""
    arguments_as_text: bool = False
    results_as_text: list[type] = field(default_factory=list)
    renamed_roles: dict[str, str] = field(default_factory=dict)

    def convert(self, messages: list[Message]) -> list[Message]:
        converted = []
        for index, message in enumerate(messages):
            role = self.renamed_roles.get(message["role"], message["role"])
            if role == ASSISTANT:
                message = self._with_reasoning_in_place(message)
            content = message["content"]
            if type(content) in self.results_as_text and not is_parts(content):
                content = as_json(content)
            takes_only_text = not self.takes_parts or role in self.text_only_roles
            if not (self.takes_strings or takes_only_text) and isinstance(content, str):
                content = [{"type": "text", "text": content}]
            elif takes_only_text and is_parts(content):
                for part in content:
                    if "text" not in part:
                        fault = f"has a part of type {part['type']!r}, and the template takes only text"
                        raise message_error(index, messages, f"{fault}; for images or sound, pass a processor")
                message = with_unused(message, other_keys(content))
                content = "".join(part["text"] for part in content)
            message = message | {"role": role, "content": content}
            if self.arguments_as_text and "tool_calls" in message:
                message["tool_calls"] = list(map(_with_arguments_as_text, message["tool_calls"]))
            converted.append(message)
        return converted

    def _with_reasoning_in_place(self, message: Message) -> Message:
        key = next((key for key in REASONING_FIELDS if isinstance(message.get(key), str) and message[key]), None)
        if key is None or self.reasoning_field is None:
            return message
        rest = {name: value for name, value in message.items() if name != key}
        if self.reasoning_field != "content":
            return message if message.get(self.reasoning_field) else rest | {self.reasoning_field: message[key]}
        parts = message["content"] if is_parts(message["content"]) else [read_part(message["content"])]
        return rest | {"content": [{"type": THOUGHT, THOUGHT: message[key]}, *parts]}


def with_numbered_calls(messages: list[Message]) -> list[Message]:
    """Calls with ids of nine characters, and results with their call's id and name, as some templates insist."""
    numbered = []
    waiting: list[tuple[object, Message]] = []  # the calls that have no result yet, by the id that they came with
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            waiting = [(call.get("id"), call | {"id": f"c{index:05}{n:03}"}) for n, call in enumerate(calls)]
            message = message | {"tool_calls": [call for _, call in waiting]}
        elif message["role"] in TOOL_ROLES and waiting:
            ids = [given_id for given_id, _ in waiting]
            _, call = waiting.pop(ids.index(message.get("tool_call_id")) if message.get("tool_call_id") in ids else 0)
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
        numbered.append(message)
    return numbered


def _with_arguments_as_text(call: Message) -> Message:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else as_json(arguments)
    return call | {"function": call["function"] | {"arguments": text}}
