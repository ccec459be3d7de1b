"""Whether the trainer's accumulated gradient is that of the whole batch.

The real whole batch would take several times a step's memory. So a batch no larger than one micro-batch is run through
the trainer's own step twice: at once, and as two micro-batches with unequal numbers of labels.
"""

import torch
from torch import Tensor

from toolkit._checking.checks.problem import Problem
from toolkit._checking.data import tensors_of
from toolkit._checking.report import NotCheckedError
from toolkit._checking.run import Run
from toolkit._checking.runner import examples_apart
from toolkit._checking.trial import sampling
from toolkit._tracing.trainers.data import size_of

_TOLERANCE = 0.1  # above the rounding of bfloat16, and what an MoE's balancing loss adds
_SMALL_BATCH = 512  # elements, whose activations matter on no device


def accumulation(run: Run) -> Problem | None:
    trainer = run.given.trainer
    if trainer is None or trainer.args.gradient_accumulation_steps == 1:
        raise NotCheckedError("no trainer accumulates gradients")
    if not (run.data.samples and tensors_of(run.observation.batch)):
        raise NotCheckedError("the trainer makes its batches itself, so they cannot be divided")
    steps, halves = trainer.args.gradient_accumulation_steps, _halves(run)
    first, error = run.data.collate(halves[0]), None
    if len(halves) == 2:
        batch = run.data.collate(halves[0] + halves[1])
        parts = _split(run, batch, halves)
        whole, accumulated = _gradient(run, [batch]), _gradient(run, parts)
        if (error := _distance(accumulated, whole)) <= _TOLERANCE:
            return None

    alone, twice = _gradient(run, [first]), _gradient(run, [first, first])
    if _distance(twice, 2 * alone) <= _TOLERANCE:
        return Problem(
            f"The losses of the {steps} micro-batches are added up, not averaged: two equal ones give twice the "
            f"gradient of one. The logged loss and the gradient are {steps} times too large, which changes clipping. "
            "The Trainer expects the loss to be divided by num_items_in_batch, and your compute_loss, "
            "compute_loss_func or the model itself ignores it. Divide the summed loss by it; or, without a "
            "compute_loss_func, set trainer.model_accepts_loss_kwargs = False."
        )
    if _distance(twice, alone) > _TOLERANCE:
        return Problem(
            f"Two equal micro-batches give {twice.norm() / alone.norm():.2g} times the gradient of one, where they "
            "should give the same. The gradient's size will depend on the accumulation. The Trainer already divides "
            "the loss by the number of micro-batches: do not divide it again."
        )
    if error is None:
        run.notes.append("No two rows fit into one micro-batch, so only the scale of accumulation was checked.")
        return None
    if _distance(_gradient(run, [first], seed=1), alone) > _TOLERANCE / 10:
        raise NotCheckedError("the scale is right, but the step is random, so no more can be compared")
    if run.layout.rule is None or run.fields[run.layout.rule.name].min() >= 0:  # no label is masked
        raise NotCheckedError(
            "the scale is right, but the loss couples or weights examples, so no more can be compared"
        )
    return Problem(
        f"The gradient of two micro-batches differs by {error:.0%} from that of their rows in one batch. Each "
        "micro-batch is averaged by itself, so a label in a short one counts for more, and results will depend on the "
        "accumulation. Sum the loss and divide it by num_items_in_batch, as a compute_loss_func can.",
        is_error=False,
    )


def _halves(run: Run) -> list[list[object]]:
    """A long row and the shortest ones; or one row, if two would take more memory than the largest batch."""
    samples = sorted(run.data.samples, key=size_of)
    count = min(len(samples), run.data.batch_size or 1, 4)
    if count > 1:
        return [samples[: count // 2], samples[count // 2 - count :]]
    largest = max(run.data.extremes["batch", "size"][0], _SMALL_BATCH)
    for longer in reversed(samples[1:]):
        if size_of(tensors_of(run.data.collate([samples[0], longer]))) <= largest:
            return [[samples[0]], [longer]]
    return [[samples[-1]]]


def _split(run: Run, batch: object, halves: list[list[object]]) -> list[object]:
    """The whole batch's own rows if it is a plain table, since a collator may mask at random."""
    tensors, cut = tensors_of(batch), len(halves[0])
    is_table = all(tensor.shape[:1] == (cut + len(halves[1]),) for tensor in tensors.values())
    if is_table and tensors.keys() == getattr(batch, "keys", set)():
        return [{name: tensor[rows] for name, tensor in tensors.items()} for rows in (slice(cut), slice(cut, None))]
    return [run.data.collate(half) for half in halves]


def _gradient(run: Run, batches: list[object], seed: int = 0) -> Tensor:
    with sampling(run.runner.model) as blocks, examples_apart():
        for batch in batches:
            run.runner.seed(seed)
            run.runner.run(batch, among=batches)
    parts = [
        (blocks[name].gradient if name in blocks else torch.zeros_like(block.gradient)).flatten().float().cpu()
        for name, block in run.blocks.items()
    ]
    gradient = torch.cat(parts) if parts else torch.zeros(1)
    if not 0 < gradient.norm() < torch.inf:
        raise NotCheckedError("the gradient of the rows that were tried is 0 or not finite")
    return gradient


def _distance(gradient: Tensor, expected: Tensor) -> float:
    return float((gradient - expected).norm() / expected.norm())
