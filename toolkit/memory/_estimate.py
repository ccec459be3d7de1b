"""How much memory, and how large a batch: a `Job` reads the run and traces a step, and `_timeline` adds it up."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any, Unpack

from toolkit import hub
from toolkit._runs.arguments import Arguments
from toolkit._runs.spec import Setup
from toolkit._tracing.job import DEFAULT_BATCH_SIZE, Job, Step, Trainable, given_batch_size
from toolkit.memory._result import MemoryEstimate
from toolkit.memory._search import largest_that_fits


def estimate_memory(
    model_or_config: Trainable,
    seq_len: int | None = None,
    *,
    batch_size: int = DEFAULT_BATCH_SIZE,
    inputs: Any = None,
    step: Step | None = None,
    args: Arguments | None = None,
    **setup: Unpack[Setup],
) -> MemoryEstimate:
    """The memory that training takes on one device, from running the model's own step with tensors that take none.

    >>> estimate = estimate_memory({"model_type": "gpt2"}, 1024, batch_size=8, device="RTX 4090")
    >>> estimate.gradients, estimate.phase, estimate.fits
    (497759232, 'backward', True)

    Args:
        model_or_config: A Hub id, a config.json or its folder, a dict, a config object, or any module. A module keeps
            its adapters, frozen layers, ties, quantisation and checkpointing. Or a `Trainer`, trl's too, which needs
            no other argument. Nothing is changed.
        seq_len: The tokens in a sequence (on each side of an encoder-decoder).
        batch_size: The sequences in one device's micro-batch. By default the trainer's, or that in `args`, or 1.
        inputs: Instead of those two, a micro-batch: a tensor, a tuple of arguments, or a dict of keyword arguments,
            with the labels. With `step`, the batch that it is given.
        step: Your own `step(model, batch)`, which returns the loss.
        args: `TrainingArguments` or one of trl's configs; the same as a dict; or the paths of a trl YAML, an
            accelerate YAML and a DeepSpeed JSON, alone or in a list. Keywords win over it.
        **setup: The precision, optimizer, adapters, sharding, device and so on: see `Setup`.

    Returns:
        The peak, its parts, and whether it fits.

    Raises:
        ValueError: An option is unknown, or the options cannot run together.
        UnsupportedModelError: The model could not be built or traced.
    """
    size = given_batch_size(batch_size, inputs)
    return _estimate(Job.of(model_or_config, seq_len, inputs, step, args, setup, fetch=hub.cached_file), size)


def largest_batch(
    model_or_config: Trainable,
    seq_len: int | None = None,
    *,
    inputs: Any = None,
    step: Step | None = None,
    args: Arguments | None = None,
    **setup: Unpack[Setup],
) -> int:
    """The largest micro-batch for which `estimate_memory(...).fits`.

    >>> batch = largest_batch({"model_type": "gpt2"}, 1024, capacity="16GiB")
    >>> [estimate_memory({"model_type": "gpt2"}, 1024, batch_size=size, capacity="16GiB").fits
    ...  for size in (batch, batch + 1)]
    [True, False]

    Args:
        model_or_config: As for `estimate_memory`.
        seq_len: The tokens in a sequence.
        inputs: Instead of `seq_len`, a function that makes a batch of a given size; or any batch, whose first example
            is repeated.
        step: As for `estimate_memory`.
        args: As for `estimate_memory`.
        **setup: See `Setup`. It needs a `capacity`, or a `device` whose capacity is known.

    Returns:
        The number of sequences on each device, or 0 if not even one fits.

    Raises:
        ValueError: The capacity is not known, an option is unknown or not modelled, or the options cannot run together.
        UnsupportedModelError: The model could not be built or traced.
    """
    job = Job.of(model_or_config, seq_len, inputs, step, args, setup, fetch=hub.cached_file)
    device = job.run.device
    if device.capacity is None:
        raise ValueError(
            f"the capacity of {device.name!r} is not known; pass a device such as 'RTX 4090', or capacity='24GiB'"
        )
    if job.run.unmodelled:
        raise ValueError(f"no batch is sure to fit, since this is not modelled: {'; '.join(job.run.unmodelled)}")
    largest = largest_that_fits(lambda batch_size: _estimate(job, batch_size), device.capacity)
    for caveat in job.caveats:  # a number has no notes
        warnings.warn(caveat, stacklevel=2)
    return largest


def _estimate(job: Job, batch_size: int | None) -> MemoryEstimate:
    from toolkit.memory._timeline import add_up

    batch, trace = job.trace(batch_size)
    strategy = job.strategy(trace)
    estimate = add_up(trace, strategy, job.trace_optimizer(strategy))
    return replace(estimate, setup={**batch.described, **estimate.setup})
