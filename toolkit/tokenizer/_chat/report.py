"""The warnings and errors about a chat that does not reach the model as it was written."""

import json
import re
from collections.abc import Collection, Iterator

from toolkit._base.text import abridge, counted
from toolkit.tokenizer._chat.dropped import find_dropped, flags_in, is_media, strings_in
from toolkit.tokenizer._chat.messages import (
    ASSISTANT,
    REASONING_FIELDS,
    UNUSED,
    Message,
    is_parts,
    is_plain,
    message_error,
    message_name,
)
from toolkit.tokenizer._chat.template import RenderedChat, Template


def omissions(template: Template, chat: RenderedChat, tools: list[object], trained: Collection[int]) -> Iterator[str]:
    """A warning for each thing that is left out, or an error where the model would learn a wrong answer from that.

    What a template does to every chat is said without quoting, so that Python shows it once for a whole dataset.
    """
    messages = chat.messages
    dropped = find_dropped(template.render, messages, tools, chat.text, chat.marks)
    if names := [piece.text for piece in dropped if piece.message is None]:
        yield f"the chat template leaves out these of the tools, so the model is not told of them: {abridge(names)}"
    keys_by_message: dict[int | None, dict[str, None]] = {}
    for piece in dropped:
        is_an_answer = piece.message is not None and messages[piece.message]["role"] == ASSISTANT
        is_reasoning = is_an_answer and piece.key in REASONING_FIELDS
        # A template that drops earlier reasoning cuts it out of the content too, at a tag such as </think>.
        if is_an_answer and piece.key == "content" and piece.message in chat.marks and "</" in piece.text:
            is_reasoning = _loses_only_reasoning(piece.text, chat.text, template.format.after_user.prefill)
            if not is_reasoning:
                name = f"{message_name(piece.message or 0, messages)} ({ASSISTANT}: {piece.text[:100]!r})"
                yield f"the chat template leaves out part of the answer in {name}, as it may at a tag such as </think>"
                continue
        keys_by_message.setdefault(piece.message, {})["reasoning" if is_reasoning else piece.key] = None

    for index, message in enumerate(messages):
        keys = list(keys_by_message.get(index, ()))
        if not keys and is_plain(message) and index in chat.marks:
            continue
        name = message_name(index, messages)
        if index in trained and "tool_calls" in message:
            _check_calls(chat, index, is_incomplete="tool_calls" in keys)
        elif index in trained and index not in chat.marks:
            if keys:
                fault = f"would train only its stop token, since the chat template leaves out its {abridge(keys)}"
                raise message_error(index, messages, f"{fault}; put the answer in content")
            yield f"{name} is an empty answer, so only its stop token is trained"
        if "reasoning" in keys:
            keys.remove("reasoning")
            is_last = index == chat.turns[-1].message
            if is_last not in template.format.announced and index in trained:  # it is true of most of a dataset
                template.format.announced.add(is_last)
                advice = '. To train on earlier reasoning, make a sample that ends at each turn, with train_on="last"'
                warning = f"the chat template leaves out the reasoning of {name}, so it is not trained"
                yield warning if is_last else warning + advice
        # A number or a flag that the template never mentions may be some trainer's loss switch.
        flags = [key for key in flags_in(message) if not template.reads(key)]
        if flags := list(dict.fromkeys([*flags, *flags_in(message.get(UNUSED), UNUSED)])):
            yield f"the {abridge(flags)} of {name} ({message['role']}) has no effect on the sample or its labels"
        if keys:
            yield f"the chat template leaves out all or part of the {abridge(keys)} of {name} ({message['role']})"
    if _ignores_media(template, chat):
        yield "the chat template leaves out the images, videos or sounds in the messages; use the model's processor"


def quoted_control_tokens(tokens: list[str], messages: list[Message]) -> Iterator[str]:
    for index, message in enumerate(messages):
        text = message["content"] if is_plain(message) else "\n".join(strings_in(message))
        if quoted := [token for token in tokens if token in text]:
            yield (
                f"{message_name(index, messages)} contains {abridge(quoted)}, which is encoded as the special token "
                "and not as text, so the model sees a turn start or end there; remove it unless that is meant"
            )


def _loses_only_reasoning(content: str, text: str, prefill: str) -> bool:
    """Whether the content is one block in tags, which the prompt may have opened, and then an answer that is kept."""
    opened = re.match(r"\s*<([^<>\s]+)>", content) or re.search(r"<([^<>\s/]+)>\s*$", prefill)
    _, closing, answer = content.partition(f"</{opened[1]}>") if opened else ("", "", "")
    return bool(closing) and closing not in answer and answer.strip() in text


def _check_calls(chat: RenderedChat, index: int, *, is_incomplete: bool) -> None:
    calls = chat.messages[index]["tool_calls"]
    if is_incomplete:
        fault = f"has {counted(len(calls), 'tool call')}, and the chat template leaves out a call or an argument"
        raise message_error(index, chat.messages, fault)
    for arguments in (call["function"]["arguments"] for call in calls):
        if isinstance(arguments, str) and json.dumps(arguments, ensure_ascii=False) in chat.text:
            fault = "has arguments that are no JSON object, which the chat template would put in quotes"
            raise message_error(index, chat.messages, fault)


def _ignores_media(template: Template, chat: RenderedChat) -> bool:
    without_media = [
        message | {"content": [part for part in message["content"] if not is_media(part)]}
        if is_parts(message["content"])
        else message
        for message in chat.messages
    ]
    if without_media == chat.messages:
        return False
    return template.error_for(without_media) is None and template.render(without_media) == chat.text
