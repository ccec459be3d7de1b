"""A trainer's own training step, evaluation and optimizer, run on its copy."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from toolkit._backends.torch.dispatch import tree_map_only
from toolkit._backends.trainer import count_items, prepare_models, set_apart
from toolkit._backends.trl import keep_inside
from toolkit._backends.wrappers import optimizer_layers
from toolkit._tracing.isolation.switches import replaced

if TYPE_CHECKING:
    from transformers import Trainer

_MIXED_PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16", None: "no"}


@contextlib.contextmanager
def alone(trainer: Trainer, device: torch.device, autocast: torch.dtype | None = None) -> Iterator[Trainer]:
    """A shallow copy of the trainer that talks to no other rank, callback or reporter, on this thread."""
    twin = copy.copy(trainer)
    for name, value in vars(trainer).items():
        if getattr(value, "__self__", None) is trainer:
            setattr(twin, name, value.__func__.__get__(twin))
    with replaced(set_apart(twin, device, _MIXED_PRECISIONS[autocast])):
        keep_inside(twin)
        yield twin


@contextlib.contextmanager
def ready_to_train(
    trainer: Trainer, others: list[Module], device: torch.device, autocast: torch.dtype | None
) -> Iterator[Trainer]:
    """The same, for a trainer that is itself a sandbox's copy: its models are changed as `train` would change them."""
    with alone(trainer, device, autocast) as twin:
        prepare_models(twin, others)
        yield twin


def train_on(trainer: Trainer, batch: object) -> None:
    """One micro-batch, forward and backward."""
    own: Any = trainer
    own.training_step(own.model, batch, count_items(trainer, [batch]))


def evaluate_on(trainer: Trainer, batch: object, batches: float) -> None:
    """The fullest moment of `evaluation_loop`: its last batch, beside what it has gathered of all the others."""
    from transformers.trainer_pt_utils import nested_concat

    own: Any = trainer
    args = trainer.args
    is_loss_only = args.prediction_loss_only or trainer.compute_metrics is None

    def predict() -> tuple[object, object]:
        _, logits, labels = own.prediction_step(own.model, copy.copy(batch), is_loss_only)
        if logits is not None and trainer.preprocess_logits_for_metrics is not None:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        return logits, labels

    def like_all_earlier(tensor: Tensor) -> Tensor:
        return tensor.new_empty(round(len(tensor) * earlier), *tensor.shape[1:]) if tensor.ndim else tensor

    earlier = 0 if args.batch_eval_metrics else min(batches, args.eval_accumulation_steps or batches) - 1
    latest = predict()
    if earlier > 0 and not is_loss_only:
        gathered = tree_map_only(Tensor, like_all_earlier, latest)
        latest = predict()
        for old, new in zip(gathered, latest, strict=True):
            if new is not None and args.eval_do_concat_batches:
                nested_concat(old, new)


def optimizer_of(trainer: Trainer) -> Optimizer:
    """The optimizer that a copy of a trainer has, or would make."""
    with alone(trainer, torch.device("cpu")) as twin:
        if twin.optimizer is None:
            twin.create_optimizer()
        return cast(Optimizer, optimizer_layers(twin.optimizer)[-1])
