"""How much memory, and how large a batch: read the run, build the model, trace a step, and add it up."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

from toolkit._architecture.config import ConfigLike, load_config
from toolkit._base.arguments import check_integer
from toolkit._base.imports import is_module
from toolkit._runs.spec import RunSpec, Setup, read_setup
from toolkit.errors import UnsupportedModelError
from toolkit.memory._result import MemoryEstimate
from toolkit.memory._search import largest_that_fits

if TYPE_CHECKING:
    from toolkit._tracing.step import Tracer


def estimate_memory(
    model_or_config: ConfigLike,
    seq_len: int | None = None,
    *,
    batch_size: int = 1,
    inputs: Any = None,
    **setup: Unpack[Setup],
) -> MemoryEstimate:
    """The memory that training takes on one device, from running the model's own step with tensors that take none.

    >>> estimate = estimate_memory({"model_type": "gpt2"}, 1024, batch_size=8, device="RTX 4090")
    >>> estimate.gradients, estimate.phase, estimate.fits
    (497759232, 'backward', True)

    Args:
        model_or_config: A dict, a config.json or its folder, a config object, or any module. A module keeps its
            adapters, frozen layers, ties, quantisation and checkpointing, and is not changed.
        seq_len: The tokens in a sequence (on each side of an encoder-decoder).
        batch_size: The sequences in one device's micro-batch.
        inputs: Instead of those two, a micro-batch: a tensor, a tuple of arguments, or a dict of keyword arguments.
            Include the labels, or the loss is not counted.
        **setup: The precision, optimizer, adapters, sharding, device and so on: see `Setup`.

    Returns:
        The peak, its parts, and whether it fits.

    Raises:
        ValueError: An option is unknown, or the options cannot run together.
        UnsupportedModelError: The model could not be built or traced.
    """
    if (seq_len is None) == (inputs is None):
        raise ValueError(f"expected either seq_len or inputs, got {'neither' if inputs is None else 'both'}")
    batch_size = check_integer("batch_size", batch_size)
    if inputs is not None and batch_size != 1:
        raise ValueError(f"batch_size is {batch_size}, but inputs is a whole batch already; pass only one of them")
    seq_len = None if seq_len is None else check_integer("seq_len", seq_len)
    run = read_setup(setup)
    tracer = _tracer(model_or_config, run)
    return _for_inputs(tracer, run, inputs) if seq_len is None else _for_tokens(tracer, run, seq_len, batch_size)


def largest_batch(model_or_config: ConfigLike, seq_len: int, **setup: Unpack[Setup]) -> int:
    """The largest micro-batch for which `estimate_memory(...).fits`.

    >>> batch = largest_batch({"model_type": "gpt2"}, 1024, capacity="16GiB")
    >>> [estimate_memory({"model_type": "gpt2"}, 1024, batch_size=size, capacity="16GiB").fits
    ...  for size in (batch, batch + 1)]
    [True, False]

    Args:
        model_or_config: As for `estimate_memory`.
        seq_len: The tokens in a sequence.
        **setup: See `Setup`. It needs a `capacity`, or a `device` whose capacity is known.

    Returns:
        The number of sequences on each device, or 0 if not even one fits.

    Raises:
        ValueError: The capacity is not known, an option is unknown, or the options cannot run together.
        UnsupportedModelError: The model could not be built or traced.
    """
    seq_len = check_integer("seq_len", seq_len)
    run = read_setup(setup)
    if run.device.capacity is None:
        raise ValueError(
            f"the capacity of {run.device.name!r} is not known; pass a device such as 'RTX 4090', or capacity='24GiB'"
        )
    tracer = _tracer(model_or_config, run)
    return largest_that_fits(lambda batch_size: _for_tokens(tracer, run, seq_len, batch_size), run.device.capacity)


def _tracer(model_or_config: ConfigLike, run: RunSpec) -> Tracer:
    source = model_or_config if is_module(model_or_config) else load_config(model_or_config)

    from toolkit._tracing.step import Tracer

    tracer = Tracer(source, run, if_values_are_read="only a real step under measure_memory can tell")
    stand_in = tracer.stand_in
    if stand_in.unknown_memory:
        raise UnsupportedModelError(stand_in.unknown_memory)
    if not any(parameter.requires_grad for parameter in stand_in.model.parameters()):
        cause = "quantised weights cannot be trained" if stand_in.packed else "every parameter is frozen"
        raise ValueError(f"{cause}, so there is nothing to train; add lora (a rank or a peft config), or train in full")
    return tracer


def _for_tokens(tracer: Tracer, run: RunSpec, seq_len: int, batch_size: int) -> MemoryEstimate:
    from toolkit._tracing.models.positions import naming_excess_length
    from toolkit._tracing.models.samples import training_call
    from toolkit.memory._timeline import add_up

    call = training_call(tracer.stand_in.model, seq_len, batch_size)
    with naming_excess_length(tracer.stand_in.model, seq_len) as caveat:
        estimate = add_up(tracer.trace(call, made_up=True), run)
    setup = {"batch_size": batch_size, "seq_len": seq_len, **estimate.setup}
    return replace(estimate, setup=setup, notes=(*estimate.notes, f"{caveat}.") if caveat else estimate.notes)


def _for_inputs(tracer: Tracer, run: RunSpec, inputs: object) -> MemoryEstimate:
    from toolkit._tracing.calls import as_call
    from toolkit.memory._timeline import add_up

    return add_up(tracer.trace(as_call(inputs), made_up=False), run)
