"""The well-known closed form for a Llama-2-shaped model."""

import warnings

from toolkit._base.arguments import check_number


def calculate_llm_per_token_flops(
    hidden_size: int,
    intermediate_size: int,
    layer_num: int,
    vocab_size: int,
    seq_length: int,
    recompute: bool = False,
    recompute_granularity: str | None = None,
) -> float:
    """Training FLOPs per token of a model with multi-head attention and a gated MLP.

    >>> calculate_llm_per_token_flops(4096, 11008, 32, 32000, 4096)
    46087028736.0

    The figures match those in old logs. They are wrong for grouped-query attention, plain MLPs and experts,
    all of which `estimate_flops` counts exactly.

    Args:
        hidden_size: The model's width.
        intermediate_size: The MLP's width.
        layer_num: The number of layers.
        vocab_size: The number of rows in the output matrix.
        seq_length: The number of tokens in a sequence.
        recompute: Whether to add the work of activation checkpointing.
        recompute_granularity: What that runs again: "core_attn", "full_attn" or "full".

    Returns:
        Forward, backward and recomputed FLOPs for one token.

    Raises:
        ValueError: A size is None or not above zero, or the granularity is unknown.
    """
    hidden = _check_size("hidden_size", hidden_size)
    width = _check_size("intermediate_size", intermediate_size)
    layers = _check_size("layer_num", layer_num)
    vocabulary = _check_size("vocab_size", vocab_size)
    length = _check_size("seq_length", seq_length)

    # Multiply-adds for one token in one layer.
    projections = 4 * hidden * hidden
    attention = 2 * length * hidden
    mlp = 3 * hidden * width + width  # the last term is the gate's elementwise product
    layer = projections + attention + mlp
    repeated = {None: 0, "core_attn": attention, "full_attn": projections + attention, "full": layer}
    if recompute_granularity not in repeated:
        raise ValueError(
            f"recompute_granularity is {recompute_granularity!r}; expected 'core_attn', 'full_attn', 'full' or None"
        )
    if recompute and recompute_granularity is None:
        warnings.warn(
            "recompute=True adds nothing without a recompute_granularity: pass 'core_attn', 'full_attn' or 'full'",
            stacklevel=2,
        )
    recomputed = repeated[recompute_granularity] if recompute else 0
    return 2 * (layers * (3 * layer + recomputed) + 3 * hidden * vocabulary)


def _check_size(name: str, size: int | None) -> float:
    if size is None:
        raise ValueError(f"{name} is None; the count depends on it, so pass a positive integer")
    return check_number(name, size)


caculate_llm_per_token_flops = calculate_llm_per_token_flops
