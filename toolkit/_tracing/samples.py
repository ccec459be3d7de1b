"""Making up one example for a transformers model that takes images or sound, at the size in its config."""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from toolkit._base.imports import is_config, transformers_in
from toolkit._tracing.calls import Call, token_call
from toolkit.errors import UnsupportedModelError

_USUAL_IMAGE_SIZE = 224  # for convolutional networks, which take any size and whose configs give none
_OTHER_MEDIA = ("pixel", "image", "video", "audio", "input_features")


class Sample(NamedTuple):
    call: Call
    description: str  # what the reader of a result must know of the made-up input; empty if it is token ids alone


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
    if takes_text_alone(model):
        if length is None:
            raise ValueError("expected either seq_len or inputs, got neither. This model reads text: pass seq_len")
        return Sample(token_call(model, length), "")

    inner = next(transformers_in(model))
    name = "pixel_values" if _is_dual_encoder(inner) else inner.main_input_name
    shape, origin = _input_shape(inner, name)
    batch = {name: torch.zeros(1, *shape, dtype=inner.dtype)}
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
        batch[text_name] = torch.ones(1, length, dtype=torch.long)
        description += f", with {length:,} {text_name}"
    return Sample(Call((), batch), f"{description}.")


def _argument_names(model: Module) -> list[str]:
    return list(inspect.signature(type(model).forward).parameters)


def _is_dual_encoder(model: Module) -> bool:
    """Whether the model compares images with texts, as CLIP does, and so cannot run without both."""
    return hasattr(model, "get_text_features") and hasattr(model, "get_image_features")


def _text_argument(model: Any) -> str | None:
    names = _argument_names(model)
    if "decoder_input_ids" in names:
        return "decoder_input_ids"
    return "input_ids" if "input_ids" in names else None


def _input_shape(model: Any, name: str) -> tuple[tuple[int, ...], str]:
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


def _setting(config: Any, *keys: str) -> Any:
    """The value of the first key that is set, in a config or else in those nested in it."""
    for holder in _configs_from(config):
        for key in keys:
            if getattr(holder, key, None) is not None:
                return getattr(holder, key)
    return None


def _configs_from(config: Any) -> Iterator[Any]:
    yield config
    for value in vars(config).values():
        if is_config(value):
            yield from _configs_from(value)
