"""Made-up batches: token ids of a given length, or an image or a sound of the size in the model's config."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from toolkit._base.imports import is_config, transformers_class, transformers_in
from toolkit._tracing.calls import Call
from toolkit.errors import UnsupportedModelError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_LONGEST_SEQUENCE = 2**24
_MOST_TOKENS = 2**34  # in one micro-batch
_USUAL_IMAGE_SIZE = 224  # for convolutional networks, which take any size and whose configs give none
_TARGETS = {"targets", "target", "target_ids", "labels", "y"}
_OTHER_MEDIA = ("pixel", "image", "video", "audio", "input_features")


class Sample(NamedTuple):
    call: Call
    description: str  # what the reader of a result must know of the made-up input; empty if it is token ids alone


def token_call(model: Module, length: int, batch_size: int = 1) -> Call:
    """Sequences of `length` token ids, passed in the way that `model` takes them."""
    if length > _LONGEST_SEQUENCE:
        raise ValueError(f"seq_len is {length:,}; expected at most {_LONGEST_SEQUENCE:,}")
    if batch_size * length > _MOST_TOKENS:
        raise ValueError(f"the batch has {batch_size:,} × {length:,} tokens; expected at most {_MOST_TOKENS:,}")
    ids = _repeated(1, batch_size, length)
    config = getattr(model, "config", None)
    if not hasattr(config, "model_type"):
        # Without targets, a model such as nanoGPT skips its loss, and computes the logits of the last position only.
        return Call((ids,), dict.fromkeys(_TARGETS.intersection(_argument_names(model)[2:3]), ids))
    batch = {"input_ids": ids}
    # Without a mask, models look for padding among the ids, and warn if they find any.
    if "attention_mask" in _argument_names(model):
        batch["attention_mask"] = _repeated(1, batch_size, length)
    if getattr(config, "is_encoder_decoder", False):
        end_of_text = getattr(config, "eos_token_id", None)
        if isinstance(end_of_text, int):  # the classification heads of BART and T5 read the state at this token
            ids = torch.cat([ids[0, 1:], _repeated(end_of_text, 1)]).expand(batch_size, length)
        batch["input_ids"] = batch["decoder_input_ids"] = ids
    return Call((), batch)


def training_call(model: Module, seq_len: int, batch_size: int, *, is_padded: bool = False) -> Call:
    """Sequences of token ids, and the labels that the model's head takes."""
    inner = next(transformers_in(model), None)
    # peft's wrapper shows the config of the model inside, and takes the same arguments. A user's own may not.
    if inner is None or getattr(model, "config", None) is not inner.config:
        return token_call(model, seq_len, batch_size)
    call = token_call(inner, seq_len, batch_size)
    if is_padded and seq_len > 1 and "attention_mask" in call.kwargs:  # one such position is enough to need a mask
        call.kwargs["attention_mask"] = torch.cat([_repeated(1, seq_len - 1), _repeated(0, 1)]).expand(batch_size, -1)
    return Call(call.args, call.kwargs | _labels(inner, seq_len, batch_size))


def _labels(model: PreTrainedModel, length: int, batch_size: int) -> dict[str, Tensor]:
    names = _argument_names(model)
    one_each = _repeated(0, batch_size)
    if "start_positions" in names:
        return {"start_positions": one_each, "end_positions": one_each}
    if "labels" not in names:
        return {}
    if (transformers_class(model) or type(model)).__name__.endswith("ForSequenceClassification"):
        if model.config.problem_type == "multi_label_classification":
            return {"labels": _repeated(0.0, batch_size, model.config.num_labels or 1)}
        return {"labels": _repeated(0.0, batch_size) if model.config.num_labels == 1 else one_each}
    labels = {"labels": _repeated(0, batch_size, length)}
    if "next_sentence_label" in names:
        labels["next_sentence_label"] = one_each
    return labels


def _repeated(number: float, *shape: int) -> Tensor:
    """A tensor that takes no memory, at any size."""
    return torch.tensor(number, device="cpu").expand(shape)


def takes_text_alone(model: Module) -> bool:
    """Whether token ids are enough to run the model. They are assumed to be if it is not one of transformers'."""
    inner = next(transformers_in(model), None)
    if inner is None:
        return True
    if inner.main_input_name == "inputs":  # Perceiver's name for any input
        return "input_ids" in _argument_names(inner)
    return inner.main_input_name == "input_ids" and not _is_dual_encoder(inner)


def also_takes_other_media(model: Module) -> bool:
    inner = next(transformers_in(model), None)
    return inner is not None and any(word in name for name in _argument_names(inner) for word in _OTHER_MEDIA)


def made_up_sample(model: Module, length: int | None) -> Sample:
    """One example. `length` is that of its text; with None, a model that takes text beside its input gets its most."""
    timm_shape = (getattr(model, "pretrained_cfg", None) or {}).get("input_size")
    if timm_shape and length is None:
        described = f"The input is one image of {'×'.join(map(str, timm_shape))}, as in the config."
        return Sample(Call((_repeated(0.0, 1, *timm_shape),), {}), described)
    if takes_text_alone(model):
        if length is None:
            reads_text = any(hasattr(module, "num_embeddings") for module in model.modules())
            advice = "This model reads text: pass seq_len" if reads_text else "Pass a batch as inputs="
            raise ValueError(f"expected either seq_len or inputs, got neither. {advice}")
        return Sample(token_call(model, length), "")

    inner = next(transformers_in(model))
    name = "pixel_values" if _is_dual_encoder(inner) else inner.main_input_name
    shape, origin = _input_shape(inner, name)
    batch = {name: _repeated(0.0, 1, *shape).to(inner.dtype)}
    description = f"The input is one {name} of {'×'.join(map(str, shape))}, {origin}"

    text_name = _text_argument(inner)
    if text_name is None and length is not None:
        raise UnsupportedModelError(
            f"{type(inner).__name__} takes {name} and no token ids; leave seq_len out, or pass inputs="
        )
    if text_name is not None:
        length = length or _setting(inner.config.get_text_config(), "max_target_positions", "max_position_embeddings")
        if length is None:
            raise ValueError(f"the config does not say how long {text_name} may be; pass seq_len")
        batch[text_name] = _repeated(1, 1, length)
        description += f", with {length:,} {text_name}"
    return Sample(Call((), batch), f"{description}.")


def _argument_names(model: Module) -> list[str]:
    return list(inspect.signature(type(model).forward).parameters)


def _is_dual_encoder(model: Module) -> bool:
    """Whether the model compares images with texts, as CLIP does, and so cannot run without both."""
    return hasattr(model, "get_text_features") and hasattr(model, "get_image_features")


def _text_argument(model: PreTrainedModel) -> str | None:
    names = _argument_names(model)
    if "decoder_input_ids" in names:
        return "decoder_input_ids"
    return "input_ids" if "input_ids" in names else None


def _input_shape(model: PreTrainedModel, name: str) -> tuple[tuple[int, ...], str]:
    """The shape of one example, and where it comes from."""
    config = model.config
    from_config = "as in the config"
    mel_bins = _setting(config, "num_mel_bins")
    if name == "input_features" and mel_bins and _setting(config, "max_source_positions"):
        # Whisper's second convolution has a stride of two.
        return (mel_bins, 2 * _setting(config, "max_source_positions")), from_config
    if name == "input_values" and mel_bins and _setting(config, "max_length"):  # a spectrogram, as for AST
        return (_setting(config, "max_length"), mel_bins), from_config
    if not name.startswith("pixel_values"):
        text = ", 'decoder_input_ids': token_ids" if "decoder_input_ids" in _argument_names(model) else ""
        raise UnsupportedModelError(
            f"{type(model).__name__} takes {name}, and its config does not say of what size; "
            f"pass inputs={{{name!r}: a_batch{text}}}"
        )

    timm_shape = (_setting(config, "pretrained_cfg") or {}).get("input_size")
    if timm_shape:
        return tuple(timm_shape), from_config
    size = _setting(config, "image_size", "crop_size")
    origin = from_config if size else "since the config gives no size"
    size = size or _USUAL_IMAGE_SIZE
    height_and_width = (size, size) if isinstance(size, int) else tuple(size)
    frames = _setting(config, "num_frames", "frames_per_clip")
    image = (_setting(config, "num_channels") or 3, *height_and_width)
    return (frames, *image) if frames else image, origin


def _setting(config: PreTrainedConfig, *keys: str) -> Any:
    """The value of the first key that is set, in a config or else in those nested in it."""
    for holder in _configs_from(config):
        for key in keys:
            if getattr(holder, key, None) is not None:
                return getattr(holder, key)
    return None


def _configs_from(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    yield config
    for value in vars(config).values():
        if is_config(value):
            yield from _configs_from(value)
