"""Converting messages from the formats that datasets use into the one that a template takes.

`read_messages` gives one standard form, and `Dialect` adapts that to a template. The caller's messages never change.
A key that is not understood here is passed on to the template, and `dropped` reports it if the template ignores it.
"""

import json
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

Message = dict[str, Any]
T = TypeVar("T")

ASSISTANT = "assistant"
INSTRUCTION_ROLES = ("system", "developer")
TOOL_ROLES = ("tool", "ipython", "function", "observation")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
NUMBER = "_number"  # the key of a message's position in the user's list, once joining messages has shifted it
_CALL = "tool_call"  # the role of a message that is one call in JSON, as ms-swift and LLaMA-Factory write it
_ROLES = {role: role for role in ("user", ASSISTANT, *INSTRUCTION_ROLES, *TOOL_ROLES, _CALL)} | {
    "human": "user",
    "function_call": _CALL,
    **dict.fromkeys(["gpt", "chatgpt", "bot", "chatbot", "model", "ai"], ASSISTANT),
    **dict.fromkeys(["function_response", "tool_response"], "tool"),
}
_TEXT_TYPES = ("text", "input_text", "output_text")
_PART_TYPES = (*_TEXT_TYPES, "image", "image_url", "video", "audio")
# The keys with which trainers switch a turn's loss on or off, and the value that means on.
_LOSS_SWITCHES = {"weight": 1, "loss": 1, "loss_weight": 1, "train": 1, "training": 1, "masked": 0}


@dataclass
class Dialect:
    """The forms that a template prints properly. Given another, it may drop it or print Python's spelling of it."""

    takes_strings: bool = True
    takes_parts: bool = True
    arguments_as_text: bool = False
    results_as_text: list[type] = field(default_factory=list)
    renamed_roles: dict[str, str] = field(default_factory=dict)

    def convert(self, messages: list[Message]) -> list[Message]:
        converted = []
        for index, message in enumerate(messages):
            content = message["content"]
            if type(content) in self.results_as_text and not is_parts(content):
                content = _as_json(content)
            if not self.takes_strings and isinstance(content, str):
                content = [{"type": "text", "text": content}]
            elif not self.takes_parts and is_parts(content):
                for part in content:
                    if "text" not in part:
                        fault = f"has a part of type {part['type']!r}, and the template takes only text"
                        raise message_error(index, messages, f"{fault}; for images or sound, pass a processor")
                content = "".join(part["text"] for part in content)
            message = message | {"role": self.renamed_roles.get(message["role"], message["role"]), "content": content}
            if self.arguments_as_text and "tool_calls" in message:
                message["tool_calls"] = list(map(_with_arguments_as_text, message["tool_calls"]))
            converted.append(message)
        return converted


def message_name(index: int, messages: Sequence[Message]) -> str:
    return f"message {messages[index].get(NUMBER, index)}"


def message_error(index: int, messages: Sequence[Message], fault: str) -> ValueError:
    role, content = messages[index]["role"], reprlib.repr(messages[index]["content"])
    return ValueError(f"{message_name(index, messages)} ({role}: {content}) {fault}")


def read_tools(tools: object) -> list[object]:
    """The schemas in the wrapping that templates expect; functions are left to transformers."""
    if isinstance(tools, str):
        try:
            tools = json.loads(tools or "null")
        except ValueError as error:
            raise ValueError(f"tools is {reprlib.repr(tools)}, which is not JSON: {error}") from None
    listed = _without_nones(_as_list(tools))
    return [_wrapped(tool) if isinstance(tool, dict) and "parameters" in tool else tool for tool in listed]


def read_messages(messages: object, tools: list[object]) -> tuple[list[Message], set[int]]:
    """The messages in the standard form, and the positions of those of the assistant that are to be trained."""
    if not (isinstance(messages, list | tuple) or hasattr(messages, "tolist")):
        example = "[{'role': ..., 'content': ...}]"
        raise TypeError(f"messages is {reprlib.repr(messages)}; expected a list such as {example}")
    read: list[Message] = []
    trained = set()
    for number, given in enumerate(_as_list(messages)):
        message = _read_message(number, given, tools)
        is_trained = _pop_loss_switches(number, message)
        if message["role"] == _CALL:
            message["role"] = ASSISTANT
            # Calls in a row, and the text before them, are one turn.
            is_same_turn = read and read[-1]["role"] == ASSISTANT and (len(read) - 1 in trained) == is_trained
            if is_same_turn and message.keys() == {"role", "content", "tool_calls"}:
                read[-1]["tool_calls"] = read[-1].get("tool_calls", []) + message["tool_calls"]
                continue
        if is_trained and message["role"] == ASSISTANT:
            trained.add(len(read))
        read.append(message if number == len(read) else message | {NUMBER: number})
    roles = dict.fromkeys(message["role"] for message in read)
    if ASSISTANT not in roles:
        listed = ", ".join(roles) or "none"
        raise ValueError(f"the chat has no assistant message, so there is nothing to train on; its roles are: {listed}")
    return read, trained


def is_parts(content: object) -> bool:
    """Whether this is a list of parts, and not a tool's result that happens to be a list."""
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _read_message(number: int, given: object, tools: list[object]) -> Message:
    if not isinstance(given, Mapping):
        raise ValueError(f"message {number} is {reprlib.repr(given)}; expected a dict with a role and a content")
    message = {key: value for key, value in given.items() if value is not None}
    is_sharegpt = "role" not in message
    role = message.pop("from" if is_sharegpt else "role", None)
    if not isinstance(role, str):
        raise ValueError(f"message {number} has no role; its keys are {list(given)}")
    role = "tool" if is_sharegpt and role == "observation" else _ROLES.get(role.strip().lower(), role)
    key = next((key for key in ("content", "value", "text", "parts") if key in message), "content")
    content = message.pop(key, "")
    if not isinstance(content, str):
        content = _read_content(number, role, content)
    calls = message.pop("tool_calls", None)
    if role == _CALL and calls is None:
        calls, content = content[0]["text"] if is_parts(content) and len(content) == 1 else content, ""
    elif calls is None:
        calls = message.pop("function_call", None)  # OpenAI's older format
    message = {"role": role, "content": content} | message
    if calls is not None and (calls := _read_calls(number, calls, tools)):
        message["tool_calls"] = calls  # an empty list would still send many templates down their branch for calls
    return message


def _read_content(number: int, role: str, content: object) -> object:
    content = _as_list(content) if isinstance(content, tuple) or hasattr(content, "ndim") else content
    is_data = role in (*TOOL_ROLES, _CALL)
    if isinstance(content, list):
        if is_data and not (content and is_parts(content) and all(p["type"] in _PART_TYPES for p in content)):
            # A result that is empty, or whose records have a "type", would pass for a list of parts.
            return _as_json(content) if is_parts(content) else content
        parts = list(map(_read_part, _without_nones(content)))
        if is_parts(parts):
            return parts
    elif is_data:
        return content if isinstance(content, dict) else _as_json(content)
    raise ValueError(f"message {number} has the content {reprlib.repr(content)}; expected text or a list of parts")


def _read_part(part: object) -> object:
    """Text as Gemini, OpenAI's Responses API and LLaMA-Factory write it."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, dict) and part.get("type", "text") in _TEXT_TYPES:
        for key in ("text", "value", "content"):
            if isinstance(part.get(key), str) and ("type" in part or len(part) == 1):
                return {name: item for name, item in part.items() if name != key} | {"type": "text", "text": part[key]}
    return part


def _read_calls(number: int, given: object, tools: list[object]) -> list[Message]:
    """Calls in OpenAI's wrapping, with their arguments as a dict wherever they are JSON."""
    calls = []
    for call in _as_list(_parsed(given) if given != "" else None):
        call = _wrapped(call) if isinstance(call, dict) else {}
        function = call.get("function")
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError(f"message {number} has the tool call {reprlib.repr(given)}; expected a name and arguments")
        arguments = function.get("arguments")
        if isinstance(arguments, dict):  # None is a dataset's filler, unless the tool cannot do without the argument
            required = _required_arguments(function["name"], tools)
            arguments = {k: _without_nones(v) for k, v in arguments.items() if v is not None or k in required}
        elif isinstance(parsed := _parsed(arguments or "{}"), dict):
            arguments = parsed
        call = _without_nones(call)
        call["function"]["arguments"] = arguments
        calls.append(call)
    return calls


def _required_arguments(name: str, tools: list[object]) -> list[str]:
    functions = [tool.get("function", {}) for tool in tools if isinstance(tool, dict)]
    return [key for f in functions if f.get("name") == name for key in f.get("parameters", {}).get("required", [])]


def _pop_loss_switches(number: int, message: Message) -> bool:
    is_trained = True
    for key in [key for key in message if key in _LOSS_SWITCHES]:
        value = message.pop(key)
        if value not in (0, 1):
            raise message_error(0, [message | {NUMBER: number}], f"has the {key} {value!r}; expected 0 or 1")
        is_trained &= value == _LOSS_SWITCHES[key]
    return is_trained


def _wrapped(function: Message) -> Message:
    """A bare schema or call as OpenAI wraps it."""
    if function.get("function") is not None:
        return function
    inner = {key: value for key, value in function.items() if key not in ("id", "type", "function")}
    return {key: function[key] for key in function.keys() & {"id"}} | {"type": "function", "function": inner}


def _with_arguments_as_text(call: Message) -> Message:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else _as_json(arguments)
    return call | {"function": call["function"] | {"arguments": text}}


def _without_nones(value: T) -> T:
    """A dataset gives every record the keys of all the others, filled with None, and templates take those for data."""
    if isinstance(value, dict):
        # In a tool's schema, a default of null is meant.
        return cast("T", {k: _without_nones(item) for k, item in value.items() if item is not None or k == "default"})
    if isinstance(value, list | tuple):
        return cast("T", [_without_nones(item) for item in value])
    return value


def _as_list(value: object) -> list[object]:
    value = value.tolist() if hasattr(value, "tolist") else value  # pandas holds a list as an array
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _parsed(value: object) -> object:
    """What JSON text stands for; anything else as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
