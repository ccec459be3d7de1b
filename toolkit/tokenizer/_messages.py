"""Rounds of a conversation as chat messages."""

import copy
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

Content = str | Sequence[Mapping[str, object]]

_EXPECTED = "expected [[user, assistant], ..., [user]]"


def convert_to_dict_message(
    conversation: Sequence[Sequence[Content | None]], *, system: Content | None = None
) -> list[dict[str, Any]]:
    """Turn `[[user, assistant], ..., [user]]` into the messages that `apply_chat_template` takes.

    >>> for message in convert_to_dict_message([["Hi", "Hello"], ["Bye"]], system="Be brief."):
    ...     print(message)
    {'role': 'system', 'content': 'Be brief.'}
    {'role': 'user', 'content': 'Hi'}
    {'role': 'assistant', 'content': 'Hello'}
    {'role': 'user', 'content': 'Bye'}

    Args:
        conversation: The rounds. Content is a string or a list of parts. Only the last round may lack its answer.
        system: A system message to put first.

    Returns:
        New dicts, each with a `role` and its `content`.

    Raises:
        TypeError: `conversation` is not a list or a tuple.
        ValueError: A round is malformed. The message gives its number.
    """
    if not isinstance(conversation, list | tuple):
        raise TypeError(f"the conversation is {reprlib.repr(conversation)}; {_EXPECTED}")
    messages = [] if system is None else [_message("system", system, "the conversation")]
    for number, turns in enumerate(conversation):
        where = f"round {number}"
        if not isinstance(turns, list | tuple) or len(turns) not in (1, 2):
            raise ValueError(f"{where} is {reprlib.repr(turns)}; {_EXPECTED}")
        question, answer = turns if len(turns) == 2 else (*turns, None)
        messages.append(_message("user", question, where))
        if answer is not None:
            messages.append(_message("assistant", answer, where))
        elif number < len(conversation) - 1:
            raise ValueError(f"{where} has no answer; only the last round, {len(conversation) - 1}, may lack one")
    return messages


def _message(role: str, content: object, where: str) -> dict[str, Any]:
    if isinstance(content, list | tuple) and all(isinstance(part, Mapping) for part in content):
        return {"role": role, "content": [copy.copy(part) for part in content]}
    if not isinstance(content, str):
        raise ValueError(
            f"the {role} message of {where} is {reprlib.repr(content)}; "
            "expected a string, or a list of parts such as {'type': 'text', 'text': 'Hi'}"
        )
    return {"role": role, "content": content}
