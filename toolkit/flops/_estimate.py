"""FLOPs from a config alone."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from toolkit._architecture.advice import how_to_count
from toolkit._architecture.config import ConfigLike, load_config
from toolkit._architecture.families import read_layers
from toolkit._architecture.layers import tally
from toolkit._architecture.multimodal import language_model
from toolkit._architecture.positions import beyond_positions
from toolkit._architecture.values import MAX_SIZE, NoFormulaError, Values
from toolkit._base.imports import is_module
from toolkit._inventory import inventory
from toolkit.errors import UnsupportedModelError
from toolkit.flops._arguments import document_lengths
from toolkit.flops._count import FlopCount

if TYPE_CHECKING:
    from torch import nn

_RECOMPUTED_PARTS = {
    None: (),
    "core_attn": ("attention",),
    "full_attn": ("projections", "attention"),
    "full": ("projections", "attention", "mlp", "experts", "router"),
}
_ATTENTION = {
    "dense": "dense attention (the whole s×s matrix)",
    "windowed": "windowed attention (each query against a whole window, or the whole sequence)",
    "causal": "causal attention (only the pairs that the mask allows)",
}
# The parts of a multimodal model that text does not pass through. Freezing them changes no count here.
_TOWER = re.compile("vision|visual|audio|image|projector|connector|resampler|talker|token2wav")


def estimate_flops(
    config: ConfigLike,
    seq_len: int | Sequence[int],
    *,
    recompute: Literal["core_attn", "full_attn", "full"] | None = None,
    attention: Literal["dense", "windowed", "causal"] = "dense",
) -> FlopCount:
    """The exact matmul FLOPs of training every weight of a model on one sequence, from its config.

    >>> llama_2_7b = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 11008}
    >>> count = estimate_flops(llama_2_7b, 4096)
    >>> count.parameters, count.per_token
    (6738415616, 46084915200.0)

    Args:
        config: A dict, a config.json or its folder, a config object, or a model that has one. Of a multimodal
            config, the language model is counted. Adapters and frozen weights are not in a config: a model that
            has them draws a warning, and `trace_flops` counts it. Keys that the model ignores draw a warning too.
        seq_len: The number of tokens (on each side of an encoder-decoder), or the lengths of the documents
            in a packed batch, which do not attend to one another. One beyond a model's learned positions draws a
            warning.
        recompute: What activation checkpointing runs again: the attention matrix, attention with its
            projections, or whole layers.
        attention: "dense" counts every query-key pair, as PaLM and torchtitan do; "windowed" counts
            `min(seq_len, window)` keys for each query, as the live meter does; "causal" counts the pairs that the
            mask allows, sliding windows included.

    Returns:
        The FLOPs of each pass, the forward pass's by part, and the number of parameters.

    Raises:
        UnsupportedModelError: The type, its head or one of its options has no formula.
        MissingFileError: There is no config.json at the path.
        ValueError: The config has a value that no model could have, or is past a limit on its size.
    """
    if recompute not in tuple(_RECOMPUTED_PARTS):
        raise ValueError(f"recompute is {recompute!r}; expected None, 'core_attn', 'full_attn' or 'full'")
    if attention not in tuple(_ATTENTION):
        raise ValueError(f"attention is {attention!r}; expected 'dense', 'windowed' or 'causal'")
    lengths = document_lengths(seq_len)
    if max(lengths) > MAX_SIZE:
        raise ValueError(f"seq_len is a number of {max(lengths).bit_length():,} bits; expected one that fits in 64")
    values = load_config(config)
    try:
        text_values = language_model(values)
        layers = read_layers(text_values or values)
    except NoFormulaError as error:
        raise UnsupportedModelError(f"{error}. {how_to_count(config, values)}") from None
    if attention != "dense" and _is_made_bidirectional(text_values or values):
        raise UnsupportedModelError(
            "this config makes a decoder bidirectional, and its mask then depends on the attention kernel; "
            "pass attention='dense', which is also what trace_flops counts"
        )
    parameters, active, by_part, backward = tally(layers, Counter(lengths), pairs=attention)

    recomputation = f", {recompute} recomputation" if recompute else ""
    convention = f"Estimated: matmuls only, 2 FLOPs per multiply-add, {_ATTENTION[attention]}{recomputation}."
    too_long = beyond_positions(text_values or values, max(lengths))
    if too_long:
        warnings.warn(f"{too_long}. The count is that of a model with enough positions", stacklevel=2)
    difference = _difference_from_config(config, None if text_values else parameters) if is_module(config) else None
    if difference:
        caveat = f"{difference}, but this count is that of training every weight that its config describes"
        warnings.warn(f"{caveat}. trace_flops(model, seq_len) counts what it really runs", stacklevel=2)
        convention += f" Note: {caveat}."
    return FlopCount(
        forward=sum(by_part.values()),
        backward=backward,
        recompute=sum(by_part[part] for part in _RECOMPUTED_PARTS[recompute]),
        tokens=sum(lengths),
        parameters=parameters,
        active_parameters=active,
        by_part=by_part,
        convention=convention,
        language_model_only=text_values is not None,
    )


def _is_made_bidirectional(values: Values) -> bool:
    # Gemma 4's "vision" leaves text causal.
    return values.get("is_causal") is False or values.get("use_bidirectional_attention") not in (None, False, "vision")


def _difference_from_config(model: nn.Module, expected_parameters: int | None) -> str | None:
    """How a live model differs from the one that its config describes, if it does."""
    tensors = inventory(model)
    frozen = sum(entry.numel for entry in tensors.parameters if not entry.trainable and not _TOWER.search(entry.name))
    if frozen:
        return f"{frozen:,} of the model's {tensors.total:,} parameters are frozen"
    if any(getattr(module, "peft_config", None) for module in model.modules()):
        return "the model has adapters"
    if expected_parameters not in (None, tensors.total) and not tensors.unknown:
        return f"the model has {tensors.total:,} parameters where its config has {expected_parameters:,}"
    return None
