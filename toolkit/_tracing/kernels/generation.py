"""`generate`, at its fullest: the pass over the prompts, and then a KV cache that has every position.

The real loop decides by values when to stop. Here no answer ends early, which is the case that has to fit.
"""

import copy
import inspect
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional
from transformers import Cache, GenerationConfig, PreTrainedModel

from toolkit._backends.transformers import attention_of
from toolkit._tracing.folding import first_indices
from toolkit._tracing.kernels.operators import operator

_DEFAULT_LENGTH = 20
_LOGITS_COPIES = 3  # in float32: the logits, the processed scores and their softmax


def generate(
    model: PreTrainedModel,
    inputs: Tensor | None = None,
    generation_config: GenerationConfig | None = None,
    **arguments: object,
) -> Tensor:
    config = copy.deepcopy(generation_config or model.generation_config)
    unused = config.update(**arguments)
    batch = {name: value for name, value in unused.items() if isinstance(value, Tensor) and name != "labels"}
    if inputs is not None:
        batch[model.main_input_name] = inputs
    answers, beams = config.num_return_sequences or 1, config.num_beams or 1
    batch = {name: value.repeat_interleave(max(answers, beams), 0) for name, value in batch.items()}

    constant: dict[str, object] = {"use_cache": True}
    if "logits_to_keep" in inspect.signature(type(model).forward).parameters:
        constant["logits_to_keep"] = 1
    ids_name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    with torch.no_grad():
        if model.config.is_encoder_decoder:
            batch.pop(ids_name, None)
            constant |= {"encoder_outputs": model.get_encoder()(**batch), "attention_mask": batch.get("attention_mask")}
            batch = {ids_name: torch.ones(len(batch[model.main_input_name]), 1, dtype=torch.long)}
        prompts = batch[ids_name]
        count = max(1, config.max_new_tokens or (config.max_length or _DEFAULT_LENGTH) - prompts.shape[1])
        token = max(id for id in range(3, 7) if id not in _special_ids(config))

        with first_indices(model) as repeats:
            output = model(**batch, **constant)
        last_step = _LOGITS_COPIES * output.logits[:, -1].numel() * 4
        # transformers 5 decodes with sdpa on the grouped keys. Otherwise they are repeated for every head.
        repeats_keys = attention_of(model.config) == "eager" or transformers.__version__.startswith("4.")
        heads = getattr(model.config.get_text_config(), "num_attention_heads", 0) * repeats_keys
        for cache in (value for value in output.values() if isinstance(value, Cache)):
            last_step += _growth(getattr(cache, "self_attention_cache", cache), count - 1, repeats, heads)
        _decode(prompts[:, :1].expand(-1, count), last_step)
        return functional.pad(prompts, (0, count), value=token)[: len(prompts) // max(answers, beams) * answers]


@operator("decode")
def _decode(tokens: Tensor, size: int) -> Tensor:
    """Stands for the steps that make `tokens`, one for each column, and takes the bytes that the last of them adds."""
    return tokens.new_empty(size, dtype=torch.uint8)


def _special_ids(config: GenerationConfig) -> list[int | None]:
    ends = config.eos_token_id
    return [config.pad_token_id, *(ends if isinstance(ends, list) else [ends])]


def _growth(cache: Cache, positions: int, repeats: dict[object, int], heads: int) -> int:
    """The bytes that so many more positions add, and what one layer needs beside them. A recurrent state adds none."""
    added = in_one_layer = 0
    for index, layer in enumerate(cache.layers):
        held: Any = layer
        if getattr(getattr(held, "keys", None), "ndim", 0) == 4:
            _, groups, length, _ = held.keys.shape
            per_position = (held.keys.nbytes + held.values.nbytes) // length
            final = min(length + positions, getattr(held, "sliding_window", None) or length + positions)
            added += repeats.get(index, 1) * per_position * (final - length)
            copies = heads // groups if heads > groups else 0.5  # to extend the keys, or the values, is to copy them
            in_one_layer = max(in_one_layer, int(per_position * final * copies))
    return added + in_one_layer
