"""FLOPs from running a model."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from toolkit._architecture.config import ConfigLike, load_config
from toolkit._architecture.families import read_layers
from toolkit._architecture.multimodal import language_model
from toolkit._architecture.positions import beyond_positions
from toolkit._base.imports import is_module
from toolkit._tracing.job import Step
from toolkit.errors import UnsupportedModelError
from toolkit.flops._arguments import document_lengths
from toolkit.flops._count import FlopCount
from toolkit.flops._totals import add_up

if TYPE_CHECKING:
    from torch.nn import Module


_CONVENTION = "matmuls and convolutions, 2 FLOPs per multiply-add, dense attention (the whole s×s matrix)."


def trace_flops(
    model_or_config: ConfigLike,
    seq_len: int | Sequence[int] | None = None,
    *,
    inputs: Any = None,
    training: bool = True,
    step: Step | None = None,
) -> FlopCount:
    """Count what one forward and backward pass really runs: adapters, frozen layers and checkpointing included.

    >>> import torch
    >>> count = trace_flops(torch.nn.Linear(100, 10), inputs=torch.ones(4, 100))
    >>> count.forward, count.backward  # only the weight needs a gradient
    (8000, 8000)
    >>> vit_b_16 = {"model_type": "vit", "architectures": ["ViTForImageClassification"], "num_labels": 1000}
    >>> round(trace_flops(vit_b_16, training=False).macs / 1e9, 2)
    17.56

    A copy of the model is run, so nothing about it or the process changes. One rank can call this alone, and gets the
    count of the unsharded model.

    Args:
        model_or_config: Any module; or a dict, a config.json or its folder, or a config object, whose model is
            built on the meta device and costs no memory.
        seq_len: The number of tokens (on each side of an encoder-decoder), or a list of document lengths. A
            transformers model that takes images or sound needs none: it is given one example of the size in its config.
        inputs: Instead of `seq_len`, a batch: a tensor, a tuple of arguments, or a dict of keyword arguments.
            If it holds no token ids, each example counts as one token.
        training: If False, count one forward pass in eval mode, as papers do for inference.
        step: Your own `step(model, batch)`, which returns the loss. It is given `inputs` as they are.

    Returns:
        The FLOPs of each pass, the forward pass's by part and by module, and the number of parameters.

    Raises:
        UnsupportedModelError: The model could not be built or run, as when `seq_len` is beyond its positions.
        ValueError: Both of `seq_len` and `inputs` were given, or neither for a model that needs one.
    """
    if seq_len is not None and inputs is not None:
        raise ValueError("expected either seq_len or inputs, got both")
    if step is not None and inputs is None:
        raise ValueError("step needs the batch that it is given; pass it as inputs=, in place of seq_len")
    lengths = [] if seq_len is None else document_lengths(seq_len)
    if is_module(model_or_config):
        return _trace(model_or_config, lengths, inputs, training, step)
    values = load_config(model_or_config)
    try:
        return _trace(values, lengths, inputs, training, step)
    except UnsupportedModelError as error:
        if inputs is None and _has_formula(values, max(lengths, default=1)):
            raise UnsupportedModelError(f"{error}. Or use estimate_flops, which has a formula for its text") from error
        raise


def _has_formula(values: dict[str, Any], length: int) -> bool:
    try:
        text_values = language_model(values) or values
        read_layers(text_values)
    except ValueError:
        return False
    return not beyond_positions(text_values, length)


def _trace(
    source: Module | dict[str, Any], lengths: list[int], inputs: object, training: bool, step: Step | None
) -> FlopCount:
    from toolkit._tracing.calls import Call, as_call, count_tokens
    from toolkit._tracing.models.positions import naming_excess_length
    from toolkit._tracing.models.samples import Sample, also_takes_other_media, made_up_sample, takes_text_alone
    from toolkit.flops._tracer import FlopTracer

    made_up = inputs is None
    tracer = FlopTracer(source, training=training, step=step)
    model, inventory = tracer.model, tracer.inventory
    if made_up:
        repeats_by_length: Counter[int | None] = Counter(lengths) or Counter([None])
        samples = [(made_up_sample(model, length), repeats) for length, repeats in repeats_by_length.items()]
    else:
        samples = [(Sample(as_call(inputs) if step is None else Call((inputs,), {}), ""), 1)]
    with naming_excess_length(model, max(lengths, default=0)) as caveat:
        # Only real weights refuse a position that their table lacks.
        traces = [(tracer.trace(sample.call, made_up=made_up, with_values=bool(caveat)), n) for sample, n in samples]
    if caveat:
        warnings.warn(caveat, stacklevel=3)

    first_sample, _ = samples[0]
    method = "Traced" if training else "Traced in inference"
    text_only = made_up and takes_text_alone(model) and also_takes_other_media(model)
    remark = "The parameters are the whole model's." if text_only else first_sample.description
    totals = add_up(traces)
    return FlopCount(
        forward=totals.by_phase["forward"],
        backward=totals.by_phase["backward"],
        recompute=totals.by_phase["recompute"],
        tokens=sum(lengths) or count_tokens(first_sample.call if made_up else as_call(inputs)),
        parameters=inventory.total,
        active_parameters=inventory.active,
        by_part=totals.by_part,
        convention=f"{method}: {_CONVENTION} {remark}".rstrip(),
        surplus=totals.surplus,
        by_module=totals.by_module,
        uncounted=totals.uncounted,
        language_model_only=text_only,
    )
