"""Reading the parts of a message as the providers' APIs write them.

Anthropic, Gemini and Bedrock put reasoning, calls and results among a message's parts. Templates expect the first two
in fields of the message, and each result in a message of its own.
"""

from typing import Any

Part = dict[str, Any]

TEXT_TYPES = ("text", "input_text", "output_text")
THOUGHT, CALL, RESULT = "thinking", "tool_use", "tool_result"
# Gemini and Bedrock give a part no type, and one key that says what it is.
_TYPES_BY_KEY = {
    **dict.fromkeys(["functionCall", "function_call", "toolUse"], CALL),
    **dict.fromkeys(["functionResponse", "function_response", "toolResult"], RESULT),
}
_RENAMED = {
    THOUGHT: {"thinking": "text"},
    CALL: {"toolUseId": "id"},
    RESULT: {"response": "content", **dict.fromkeys(["id", "toolUseId", "tool_use_id"], "tool_call_id")},
}
_SUCCESS = (("is_error", False), ("status", "success"))  # which goes without saying


def read_part(part: object) -> object:
    """The part with a `type`, and with any text under `text`. One that is not understood stays as it is."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, dict):
        return part
    read = dict(part)
    if "type" not in read:
        for key in [key for key in _TYPES_BY_KEY if isinstance(read.get(key), dict)][:1]:
            read |= read.pop(key) | {"type": _TYPES_BY_KEY[key]}
        if isinstance(block := read.get("reasoningContent"), dict) and "reasoningText" in block:
            read |= read.pop("reasoningContent")["reasoningText"] | {"type": THOUGHT}
    kind = read.get("type", "text")
    if kind in TEXT_TYPES:
        keys = ("text", "value", "content") if "type" in read or len(read) == 1 else ("text",)
        for key in [key for key in keys if isinstance(read.get(key), str)][:1]:
            read |= {"type": THOUGHT if read.pop("thought", False) else "text", "text": read.pop(key)}
    elif kind in (THOUGHT, "reasoning", CALL, RESULT):
        read["type"] = kind = THOUGHT if kind == "reasoning" else kind
        names = _RENAMED[kind] | {"reasoning": "text"}
        read = {names.get(key, key): value for key, value in read.items() if (key, value) not in _SUCCESS}
        if kind == THOUGHT and not isinstance(read.get("text"), str):
            return part
    return read


def other_keys(parts: list[Part]) -> list[Part]:
    """What parts hold beside their text."""
    others = ({key: value for key, value in part.items() if key not in ("type", "text")} for part in parts)
    return list(filter(None, others))
