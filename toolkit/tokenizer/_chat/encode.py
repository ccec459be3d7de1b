"""`encode_chat`: the steps in the package's docstring, in order."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, cast

from toolkit._base.arguments import check_integer
from toolkit.tokenizer._chat.messages import ASSISTANT, read_messages, read_tools
from toolkit.tokenizer._chat.report import omissions, quoted_control_tokens
from toolkit.tokenizer._chat.template import Template
from toolkit.tokenizer._chat.tokens import carry_labels, encode_with_labels
from toolkit.tokenizer._chat.turns import trained_spans
from toolkit.tokenizer._ids import IGNORED
from toolkit.tokenizer._vocabulary import tokenizer_of

if TYPE_CHECKING:
    from transformers import BatchEncoding

    from toolkit.tokenizer._vocabulary import TokenizerLike

Sample = dict[str, Any]  # lists of integers, and whatever a processor adds

# Arguments of `apply_chat_template` that would change what is returned, or leave the chat unfinished.
_NOT_FOR_THE_TEMPLATE = frozenset(
    {"tokenize", "padding", "truncation", "add_generation_prompt", "continue_final_message", "tokenizer_kwargs"}
    | {"return_dict", "return_tensors", "return_assistant_tokens_mask"}
)
_KEYWORDS = ("tools", "train_on", "end_of_turn", "max_length")
_MEDIA = ("image", "video", "audio")


def encode_chat(
    tokenizer: TokenizerLike,
    messages: Sequence[Mapping[str, Any]],
    *,
    tools: Sequence[Mapping[str, object] | Callable[..., object]] | str | None = None,
    train_on: Literal["assistant", "last"] = "assistant",
    end_of_turn: str | Sequence[str] | None = None,
    max_length: int | None = None,
    **template_kwargs: object,
) -> Sample:
    """A chat as a training sample, with the loss on exactly what the assistant says.

    >>> from transformers import AutoTokenizer
    >>> tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    >>> sample = encode_chat(tokenizer, [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello!"}])
    >>> tokenizer.decode([label for label in sample["labels"] if label != -100])
    'Hello!<|im_end|>'

    The ids are those of `apply_chat_template`, with one change: where a template ends the last turn with no stop
    token, it is appended, or the model would never learn to stop. Any text in the messages that is not in the sample
    is named in a warning or an error.

    Args:
        tokenizer: A tokenizer or a processor, with the model's chat template.
        messages: Dicts with a `role` and a `content`, or in another usual format, such as ShareGPT's. A message or
            a part with `"weight": 0` or `"train": False` is not trained on. They are not changed.
        tools: The tools' schemas or functions, as `apply_chat_template` takes them, or the schemas as JSON text.
        train_on: Every turn of the assistant, or only the `"last"`.
        end_of_turn: The token or tokens that end a turn, for a template that does not show them.
        max_length: The most tokens to keep. The tokenizer's `truncation_side` says which end is cut.
        **template_kwargs: Arguments of the template, such as `enable_thinking`, or another `chat_template`.

    Returns:
        `input_ids`, `attention_mask` and `labels` as lists, with -100 for what is not trained. Labels cover each turn's
        text, reasoning and tool calls, and the token that ends it. A processor adds its pixel values and the like.

    Raises:
        ValueError: There is no template or no turn of the assistant, or a message cannot be located. It is named.
        TypeError: A keyword looks like a misspelling of one of those above.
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
    stops = _read_stops(end_of_turn)
    tool_list = read_tools(tools)
    chat, trained = read_messages(messages, tool_list)
    if train_on == "last":
        trained &= {max(index for index, message in enumerate(chat) if message["role"] == ASSISTANT)}

    template = Template(tokenizer, tool_list, template_kwargs)
    notes = _unused_arguments(template, template_kwargs, is_processor=tokenizer is not text_tokenizer)
    rendered = template.locate_turns(chat, stops)
    turns = [turn for turn in rendered.turns if turn.message in trained]
    notes += omissions(template, rendered, tool_list, trained)
    if not template_kwargs.get("sanitize_control_tokens", getattr(text_tokenizer, "sanitize_control_tokens", False)):
        notes += quoted_control_tokens(template.format.control_tokens, chat)

    spans = [span for turn in turns for span in trained_spans(rendered.text, chat, rendered.marks, turn)]
    ids, labels = encode_with_labels(text_tokenizer, rendered.text, spans)
    sample: Sample = {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels}
    if not template.encodes_as_its_text:
        sample = _with_labels_moved(sample, template.encode(rendered.messages), _media_ids(tokenizer))
    if turns and turns[-1].lacks_stop:
        call_stop = template.format.call_stop if "tool_calls" in chat[turns[-1].message] else None
        candidates = [*(stops or ()), call_stop, *template.format.stops, text_tokenizer.eos_token]
        stop = next(filter(None, candidates), None)
        if stop is None:
            raise ValueError("neither the chat template nor the tokenizer has a stop token; name one in end_of_turn=")
        _append(sample, text_tokenizer.encode(stop, add_special_tokens=False))
    if max_length is not None and len(sample["input_ids"]) > max_length:
        _truncate(sample, max_length, text_tokenizer.truncation_side, _media_ids(tokenizer))
    if sample["labels"].count(IGNORED) == len(sample["labels"]):
        cause = f"max_length={max_length} cuts off every trained turn" if turns else "its turns have the weight 0"
        notes.append(f"this chat has nothing to train on: {cause}")
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return sample


def _read_stops(end_of_turn: str | Sequence[str] | None) -> Sequence[str] | None:
    if end_of_turn is None:
        return None
    stops = [end_of_turn] if isinstance(end_of_turn, str) else end_of_turn
    if not (isinstance(stops, list | tuple) and stops and all(isinstance(stop, str) and stop for stop in stops)):
        raise ValueError(f"end_of_turn is {end_of_turn!r}; expected a token as text, or a list of them")
    return stops


def _unused_arguments(template: Template, arguments: Mapping[str, object], *, is_processor: bool) -> list[str]:
    unused = [name for name, value in arguments.items() if value is not None and not template.reads(name)]
    for name in unused:
        for meant in difflib.get_close_matches(name, _KEYWORDS, n=1, cutoff=0.8):
            raise TypeError(f"neither encode_chat nor the chat template takes {name}=; did you mean {meant}=?")
    if is_processor:  # it has arguments of its own, for images and sound
        return []
    return [f"the chat template has no variable {name}, so {name}= has no effect" for name in unused]


def _with_labels_moved(sample: Sample, encoded: BatchEncoding, media_ids: set[int]) -> Sample:
    """What transformers itself gives for the chat, as one sample, with the labels that were found in its text."""
    carried: Sample = {}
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
    return {cast("int", text_tokenizer.convert_tokens_to_ids(str(token))) for token in tokens if token}


def _per_token_keys(sample: Sample) -> list[str]:
    """The entries that have a value for each token."""
    length = len(sample["input_ids"])
    return [name for name, value in sample.items() if isinstance(value, list) and len(value) == length]


def _append(sample: Sample, ids: list[int]) -> None:
    for name in _per_token_keys(sample):
        filler = 1 if name == "attention_mask" else 0
        sample[name] += ids if name in ("input_ids", "labels") else [filler] * len(ids)


def _truncate(sample: Sample, max_length: int, side: str, media_ids: set[int]) -> None:
    ids = sample["input_ids"][::-1] if side == "left" else sample["input_ids"]
    cut_media = [place for place, token in enumerate(ids) if token in media_ids and place >= max_length]
    if cut_media:
        raise ValueError(
            f"max_length={max_length} would cut off tokens of an image, which the model then cannot match with its "
            f"pixels; it takes at least {cut_media[-1] + 1}"
        )
    for name in _per_token_keys(sample):
        sample[name] = sample[name][-max_length:] if side == "left" else sample[name][:max_length]
