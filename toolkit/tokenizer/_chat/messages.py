"""Converting messages from the formats that datasets use into one standard form.

`dialect` adapts that form to a template. The caller's messages never change.
A key that is not understood here is passed on to the template, and `dropped` reports it if the template ignores it.
"""

import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, cast

from toolkit.tokenizer._chat.parts import CALL, RESULT, TEXT_TYPES, THOUGHT, other_keys, read_part

Message = dict[str, Any]
T = TypeVar("T")

ASSISTANT = "assistant"
INSTRUCTION_ROLES = ("system", "developer")
TOOL_ROLES = ("tool", "ipython", "function", "observation")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
NUMBER = "_number"  # the key of a message's position in the user's list, once joining messages has shifted it
PIECES = "_pieces"  # the key of each text and whether it is trained, in a message that is trained only in part
UNUSED = "_unused"  # the key of what was taken out of a message with no place to go, so that it is reported
_CALL = "tool_call"  # the role of a message that is one call in JSON, as ms-swift and LLaMA-Factory write it
_ROLES = {role: role for role in ("user", ASSISTANT, *INSTRUCTION_ROLES, *TOOL_ROLES, _CALL)} | {
    "human": "user",
    "function_call": _CALL,
    **dict.fromkeys(["gpt", "chatgpt", "bot", "chatbot", "model", "ai"], ASSISTANT),
    **dict.fromkeys(["function_response", "tool_response", "function_call_output"], "tool"),
}
_ARGUMENT_KEYS = ("arguments", "args", "input", "parameters")
_PART_TYPES = (*TEXT_TYPES, "image", "image_url", "video", "audio")
# The keys with which trainers switch the loss of a turn or a part on or off, and the value that means on.
_LOSS_SWITCHES = {"masked": 0} | dict.fromkeys(
    ["weight", "loss", "loss_weight", "loss_mask", "step_loss_mask", "train", "training"], 1
)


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
    for tool in listed:
        if isinstance(tool, dict) and "input_schema" in tool:  # Anthropic's
            tool["parameters"] = tool.pop("input_schema")
    return [_wrapped(tool) if isinstance(tool, dict) and "parameters" in tool else tool for tool in listed]


def read_messages(messages: object, tools: list[object]) -> tuple[list[Message], set[int]]:
    """The messages in the standard form, and the positions of those of the assistant that are to be trained."""
    if not (isinstance(messages, list | tuple) or hasattr(messages, "tolist")):
        example = "[{'role': ..., 'content': ...}]"
        raise TypeError(f"messages is {reprlib.repr(messages)}; expected a list such as {example}")
    read: list[Message] = []
    trained = set()
    for number, given in enumerate(_as_list(messages)):
        *results, message = _read_message(number, given, tools)
        for result in results:  # Anthropic and Bedrock name the tool only in the call
            calls = (call for earlier in reversed(read) for call in earlier.get("tool_calls", ()))
            call = next((call for call in calls if call.get("id", "") == result.get("tool_call_id")), None)
            read.append(({"name": call["function"]["name"]} if call else {}) | result | {NUMBER: number})
        if results and message.keys() == {"role", "content"} and not message["content"]:
            continue
        is_trained = message.pop("train", True) if message["role"] in (ASSISTANT, _CALL) else False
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


def is_plain(message: Message) -> bool:
    """Whether a message is only a role and a text. Most are, and they can skip the search for anything else."""
    return len(message) == 2 and isinstance(message.get("content"), str)


def is_parts(content: object) -> bool:
    """Whether this is a list of parts, and not a tool's result that happens to be a list."""
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _read_message(number: int, given: object, tools: list[object]) -> list[Message]:
    """Any tool results that were among its parts, and then the message. An untrained answer has `"train": False`."""
    if type(given) is dict and is_plain(given) and given.get("role") in ("system", "user", ASSISTANT):
        return [{"role": given["role"], "content": given["content"]}]
    if not isinstance(given, Mapping):
        raise ValueError(f"message {number} is {reprlib.repr(given)}; expected a dict with a role and a content")
    message = {key: value for key, value in given.items() if value is not None}
    is_sharegpt = "role" not in message and "from" in message
    # LangChain's messages, and the calls and results of OpenAI's Responses API, have only a type.
    role = message.pop(next((key for key in ("role", "from", "type") if key in message), "role"), None)
    if "call_id" in message and role == "function_call":
        message["content"] = {"id": message.pop("call_id"), "name": message.pop("name", None)}
        message["content"]["arguments"] = message.pop("arguments", None)
        message.pop("id", None)
    elif "call_id" in message and role == "function_call_output":
        message |= {"tool_call_id": message.pop("call_id"), "content": message.pop("output", "")}
    elif list(message) == ["data"] and isinstance(message["data"], dict):  # `messages_to_dict`
        return _read_message(number, message["data"] | {"role": role}, tools)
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
    calls = [] if calls is None else _read_calls(number, calls, tools)
    results = []
    if role in (ASSISTANT, _CALL):
        calls += _read_calls(number, _pop_parts(message, CALL), tools)
        message = _read_answer(number, message, has_calls=bool(calls))
    else:
        # A switch that is off says what holds anyway. One that is on cannot be followed.
        switches = {key: message.pop(key) for key in _LOSS_SWITCHES if key in message}
        message = with_unused(message, [{key: on} for key, on in switches.items() if on != 1 - _LOSS_SWITCHES[key]])
        for part in _pop_parts(message, RESULT):
            results += _read_message(number, part | {"role": "tool"}, tools)
    if calls:
        message["tool_calls"] = calls  # an empty list would still send many templates down their branch for calls
    return [*results, message]


def _pop_parts(message: Message, kind: str) -> list[Message]:
    """Take the parts of one type out of the message, and return them without their type."""
    parts = message["content"] if is_parts(message["content"]) else []
    popped = [{key: item for key, item in part.items() if key != "type"} for part in parts if part["type"] == kind]
    if popped:
        message["content"] = [part for part in parts if part["type"] != kind] or ""
    return popped


def _read_answer(number: int, message: Message, *, has_calls: bool) -> Message:
    """Follow the loss switches, of which a part's overrides the message's, and move reasoning out of the parts."""
    is_trained = _pop_loss_switches(number, message, message, default=True)
    parts = message["content"] if is_parts(message["content"]) else []
    pieces = [(True, message[key], is_trained) for key in REASONING_FIELDS if isinstance(message.get(key), str)][:1]
    for part in sorted(parts, key=lambda part: part["type"] != THOUGHT):
        if isinstance(part.get("text"), str):
            is_on = _pop_loss_switches(number, message, part, default=is_trained)
            pieces.append((part["type"] == THOUGHT, part["text"], is_on))
    states = {is_on for _, _, is_on in pieces} | ({is_trained} if has_calls or not pieces else set())
    if len(states) > 1:
        if has_calls and not is_trained:
            fault = "is switched off, with a part that is switched on and a call; switch off single parts instead"
            raise message_error(0, [message | {NUMBER: number}], fault)
        message[PIECES] = tuple(pieces)
    if all("text" in part for part in parts if part["type"] == THOUGHT) and (thoughts := _pop_parts(message, THOUGHT)):
        texts = [message.get("reasoning_content"), *(thought["text"] for thought in thoughts)]
        message = with_unused(message, other_keys(thoughts)) | {"reasoning_content": "\n".join(filter(None, texts))}
    return message | {"train": any(states)}


def with_unused(message: Message, unused: list[Message]) -> Message:
    return message | {UNUSED: message.get(UNUSED, []) + unused} if unused else message


def _read_content(number: int, role: str, content: object) -> object:
    content = _as_list(content) if isinstance(content, tuple) or hasattr(content, "ndim") else content
    is_data = role in (*TOOL_ROLES, _CALL)
    if isinstance(content, list):
        if role in TOOL_ROLES and content and all(isinstance(item, dict) for item in content):
            # Gemini may put results in a tool's message as parts too.
            parts = list(map(_read_part, content))
            if is_parts(parts) and all(cast("Message", part)["type"] == RESULT for part in parts):
                return parts
        if is_data and not (content and is_parts(content) and all(p["type"] in _PART_TYPES for p in content)):
            # A result that is empty, or whose records have a "type", would pass for a list of parts.
            return as_json(content) if is_parts(content) else content
        parts = list(map(_read_part, content))
        if is_parts(parts):
            return parts
    elif is_data:
        return content if isinstance(content, dict) else as_json(content)
    raise ValueError(f"message {number} has the content {reprlib.repr(content)}; expected text or a list of parts")


def _read_part(part: object) -> object:
    """None is a dataset's filler, except within a call or a result. Bedrock's results are blocks of text or JSON."""
    read = read_part({key: item for key, item in part.items() if item is not None} if isinstance(part, dict) else part)
    if not (isinstance(read, dict) and read.get("type") in (CALL, RESULT)):
        return read_part(_without_nones(part))
    blocks = read.get("content")
    if (
        isinstance(blocks, list)
        and blocks
        and all(isinstance(b, dict) and b.keys() <= {"text", "json"} for b in blocks)
    ):
        read["content"] = [
            {"type": "text", "text": b["text"] if "text" in b else as_json(b.get("json"))} for b in blocks
        ]
    return read


def _read_calls(number: int, given: object, tools: list[object]) -> list[Message]:
    """Calls in OpenAI's wrapping, with their arguments as a dict wherever they are JSON."""
    calls = []
    for call in _as_list(_parsed(given) if given != "" else None):
        call = call if isinstance(call, dict) else {}
        if call.get("function") is None:  # other keys stay outside, since some templates print the function whole
            bare = {key: value for key, value in call.items() if key in ("name", *_ARGUMENT_KEYS)}
            call = {key: call[key] for key in call if key not in bare} | _wrapped(bare)
        function = call.get("function")
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError(f"message {number} has the tool call {reprlib.repr(given)}; expected a name and arguments")
        key = next((key for key in _ARGUMENT_KEYS if function.get(key) is not None), "")
        arguments = function.get(key)
        if isinstance(arguments, dict):  # None is a dataset's filler, unless the tool cannot do without the argument
            required = _required_arguments(function["name"], tools)
            arguments = {k: _without_nones(v) for k, v in arguments.items() if v is not None or k in required}
        elif isinstance(parsed := _parsed(arguments or "{}"), dict):
            arguments = parsed
        call = _without_nones(call)
        if key != "arguments":
            call["function"].pop(key, None)
        call["function"]["arguments"] = arguments
        calls.append(call)
    return calls


def _required_arguments(name: str, tools: list[object]) -> list[str]:
    functions = [tool.get("function", {}) for tool in tools if isinstance(tool, dict)]
    return [key for f in functions if f.get("name") == name for key in f.get("parameters", {}).get("required", [])]


def _pop_loss_switches(number: int, message: Message, holder: Message, *, default: bool) -> bool:
    """`holder` is the message or one of its parts."""
    states = []
    for key in [key for key in holder if key in _LOSS_SWITCHES]:
        value = holder.pop(key)
        if value not in (0, 1):
            raise message_error(0, [message | {NUMBER: number}], f"has the {key} {value!r}; expected 0 or 1")
        states.append(value == _LOSS_SWITCHES[key])
    return all(states) if states else default


def _wrapped(function: Message) -> Message:
    """A bare schema or call as OpenAI wraps it."""
    if function.get("function") is not None:
        return function
    inner = {key: value for key, value in function.items() if key not in ("id", "type", "function")}
    return {"type": "function", "function": inner}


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


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
