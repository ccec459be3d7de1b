"""`encode_chat`: the steps in the package's docstring, in order."""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from toolkit._base.arguments import check_integer
from toolkit.tokenizer._chat.marks import lost_reasoning
from toolkit.tokenizer._chat.messages import ASSISTANT, read_messages, without_nones
from toolkit.tokenizer._chat.probes import TurnFormat
from toolkit.tokenizer._chat.template import PlacedChat, Template
from toolkit.tokenizer._chat.tokens import carry_labels, encode_with_labels
from toolkit.tokenizer._chat.turns import Turn
from toolkit.tokenizer._ids import IGNORED
from toolkit.tokenizer._vocabulary import tokenizer_of

if TYPE_CHECKING:
    from toolkit.tokenizer._vocabulary import TokenizerLike

# Arguments of `apply_chat_template` that would change what is returned, or leave the chat unfinished.
_NOT_FOR_THE_TEMPLATE = frozenset(
    {"tokenize", "padding", "truncation", "add_generation_prompt", "continue_final_message", "tokenizer_kwargs"}
    | {"return_dict", "return_tensors", "return_assistant_tokens_mask"}
)
_MEDIA = ("image", "video", "audio")


def encode_chat(
    tokenizer: TokenizerLike,
    messages: Sequence[Mapping[str, Any]],
    *,
    tools: Sequence[Any] | str | None = None,
    train_on: Literal["assistant", "last"] = "assistant",
    end_of_turn: str | Sequence[str] | None = None,
    max_length: int | None = None,
    **template_kwargs: Any,
) -> dict[str, Any]:
    """A chat as a training sample, with the loss on exactly what the assistant says.

    >>> from transformers import AutoTokenizer
    >>> tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    >>> sample = encode_chat(tokenizer, [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello!"}])
    >>> tokenizer.decode([label for label in sample["labels"] if label != -100])
    'Hello!<|im_end|>'

    The ids are those of `apply_chat_template`, with one change: where a template ends the last turn with no stop
    token, it is appended, or the model would never learn to stop.

    Args:
        tokenizer: A tokenizer or a processor, with the model's chat template.
        messages: Dicts with a `role` and a `content`, or ShareGPT's `from` and `value`. One with `"weight": 0` is not
            trained on. They are not changed.
        tools: The tools' schemas or functions, as `apply_chat_template` takes them, or the schemas as JSON text.
        train_on: Every turn of the assistant, or only the `"last"`.
        end_of_turn: The token or tokens that end a turn, for a template that does not show them.
        max_length: The most tokens to keep, from the start.
        **template_kwargs: Arguments of the template, such as `enable_thinking`, or another `chat_template`.

    Returns:
        `input_ids`, `attention_mask` and `labels` as lists, with -100 for what is not trained. Labels cover each turn's
        text, reasoning and tool calls, and the token that ends it. A processor adds its pixel values and the like.

    Raises:
        ValueError: There is no template or no turn of the assistant, or a message cannot be placed. It is named.
    """
    text_tokenizer = tokenizer_of(tokenizer)
    if train_on not in ("assistant", "last"):
        raise ValueError(f"train_on is {train_on!r}; expected 'assistant' or 'last'")
    if max_length is not None:
        max_length = check_integer("max_length", max_length)
    reserved = _NOT_FOR_THE_TEMPLATE.intersection(template_kwargs)
    if reserved:
        name = min(reserved)
        raise ValueError(f"encode_chat sets {name} itself; leave it out. A collator pads, and max_length truncates")
    chat, trained = read_messages(messages)
    last_answer = max(index for index, message in enumerate(chat) if message["role"] == ASSISTANT)
    if train_on == "last":
        trained &= {last_answer}
    if isinstance(tools, str):
        tools = json.loads(tools or "null")

    template = Template(tokenizer, without_nones(tools) or None, template_kwargs)
    stops = _stops(end_of_turn, template.format)
    placed = template.place(chat, stops)
    turns = [turn for turn in placed.turns if turn.message in trained]
    _warn_of_lost_reasoning(placed, turns, last_answer, template.format)

    ids, labels = encode_with_labels(text_tokenizer, placed.text, [(turn.start, turn.end) for turn in turns])
    sample: dict[str, Any] = {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels}
    if not template.encodes_as_its_text:
        sample = _carried_over(sample, template.encode(placed.messages), _media_ids(tokenizer))
    if turns and turns[-1].lacks_stop:
        is_a_call = "tool_calls" in placed.messages[turns[-1].message]
        stop = template.format.stop_of_a_call if is_a_call and end_of_turn is None else None
        _append(sample, text_tokenizer.encode(stop or stops[0], add_special_tokens=False))
    if max_length is not None and len(sample["input_ids"]) > max_length:
        _truncate(sample, max_length, _media_ids(tokenizer))
    if sample["labels"].count(IGNORED) == len(sample["labels"]):
        cause = f"max_length={max_length} cuts off every trained turn" if turns else "its turns have the weight 0"
        warnings.warn(f"this chat has nothing to train on: {cause}", stacklevel=2)
    return sample


def _stops(end_of_turn: str | Sequence[str] | None, form: TurnFormat) -> Sequence[str]:
    if end_of_turn is None:
        if not form.stops:
            raise ValueError("the chat template ends a turn with no token of its own; name what does in end_of_turn=")
        return form.stops
    stops = [end_of_turn] if isinstance(end_of_turn, str) else end_of_turn
    if not (isinstance(stops, list | tuple) and stops and all(isinstance(stop, str) and stop for stop in stops)):
        raise ValueError(f"end_of_turn is {end_of_turn!r}; expected a token as text, or a list of them")
    return stops


def _warn_of_lost_reasoning(placed: PlacedChat, turns: list[Turn], last_answer: int, form: TurnFormat) -> None:
    """Once for each template, since a dataset would otherwise give the warning for most of its samples."""
    if form.has_warned_of_reasoning:
        return
    for turn in turns:
        turn_text = placed.text[turn.start : turn.end]
        if lost_reasoning(placed.messages[turn.message], turn.message, placed.marks, turn_text):
            form.has_warned_of_reasoning = True
            advice = ""
            if turn.message != last_answer:
                advice = '. To train on earlier reasoning, make a sample that ends at each turn, with train_on="last"'
            warning = f"the chat template leaves out the reasoning of message {turn.message}, so it is not trained"
            warnings.warn(warning + advice, stacklevel=3)
            return


def _carried_over(sample: dict[str, Any], encoded: Mapping[str, Any], media_ids: set[int]) -> dict[str, Any]:
    """What transformers itself gives for the chat, as one sample, with the labels that were found in its text."""
    carried = {}
    for name, value in encoded.items():
        is_a_batch_of_one = len(value) == 1 and (hasattr(value[0], "__len__") or name not in sample)
        carried[name] = value[0] if is_a_batch_of_one else value
    length = len(carried["input_ids"])
    for name, value in carried.items():
        if getattr(value, "shape", None) == (length,):
            carried[name] = value.tolist()
    carried["labels"] = carry_labels(sample["input_ids"], sample["labels"], carried["input_ids"], media_ids)
    if carried["labels"] is None:
        raise ValueError("the assistant's tokens cannot be found again among those that apply_chat_template gives")
    carried.setdefault("attention_mask", [1] * length)
    return carried


def _media_ids(tokenizer: TokenizerLike) -> set[int]:
    """The ids that stand for an image, a video or a sound."""
    text_tokenizer = tokenizer_of(tokenizer)
    tokens = [getattr(owner, f"{kind}_token", None) for owner in (tokenizer, text_tokenizer) for kind in _MEDIA]
    return {text_tokenizer.convert_tokens_to_ids(str(token)) for token in tokens if token}


def _names_by_token(sample: dict[str, Any]) -> list[str]:
    """The entries that have a value for each token."""
    length = len(sample["input_ids"])
    return [name for name, value in sample.items() if isinstance(value, list) and len(value) == length]


def _append(sample: dict[str, Any], ids: list[int]) -> None:
    for name in _names_by_token(sample):
        filler = 1 if name == "attention_mask" else 0
        sample[name] += ids if name in ("input_ids", "labels") else [filler] * len(ids)


def _truncate(sample: dict[str, Any], max_length: int, media_ids: set[int]) -> None:
    cut_media = [place for place, token in enumerate(sample["input_ids"]) if token in media_ids and place >= max_length]
    if cut_media:
        raise ValueError(
            f"max_length={max_length} would cut off tokens of an image, which the model then cannot match with its "
            f"pixels; it takes at least {cut_media[-1] + 1}"
        )
    for name in _names_by_token(sample):
        del sample[name][max_length:]
