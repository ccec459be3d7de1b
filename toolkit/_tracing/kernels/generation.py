"""`generate`, at its fullest: the pass over the prompts, and the last step, when the KV cache has every position.

The real loop decides by values when to stop. Here no answer ends early, which is the case that has to fit.
"""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import Cache, GenerationConfig, PreTrainedModel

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

        caches = {name: value for name, value in model(**batch, **constant).items() if isinstance(value, Cache)}
        for cache in caches.values():
            _lengthen(getattr(cache, "self_attention_cache", cache), count - 2)
        last = {ids_name: prompts[:, :1]}
        if "attention_mask" in batch:
            last["attention_mask"] = functional.pad(batch["attention_mask"], (0, max(1, count - 1)), value=1)
        if caches:
            logits = model(**last, **constant, **caches).logits
            logits.new_empty(_LOGITS_COPIES, *logits.shape, dtype=torch.float32)
        return functional.pad(prompts, (0, count), value=token)[: len(prompts) // max(answers, beams) * answers]


def _special_ids(config: GenerationConfig) -> list[int | None]:
    ends = config.eos_token_id
    return [config.pad_token_id, *(ends if isinstance(ends, list) else [ends])]


def _lengthen(cache: Cache, positions: int) -> None:
    """The cache decides what it keeps of them, as with a sliding window. A recurrent layer's state does not grow."""
    for index, layer in enumerate(cache.layers):
        held: Any = layer
        if positions > 0 and getattr(getattr(held, "keys", None), "ndim", 0) == 4:
            new = [
                old.new_empty(1, 1, 1, 1).expand(*old.shape[:2], positions, old.shape[3])
                for old in (held.keys, held.values)
            ]
            cache.update(new[0], new[1], index)
