"""Checking a trainer before it trains."""

from typing import Any

from transformers import Trainer

from toolkit._checking.examine import examine
from toolkit._checking.run import Given
from toolkit.checks import CheckReport


def check_trainer(
    trainer: Trainer, *, max_rows: int | None = None, device: str | None = None, capacity: int | str | None = None
) -> CheckReport:
    """Look for silent mistakes in a trainer's run: `print(check_trainer(trainer))`, before `trainer.train()`.

    The trainer's own loader, step and optimizer are tried on a copy, so nothing is changed, and no callback, reporter
    or reward function is called. It never communicates, so any rank may call it, or all.

    Args:
        trainer: A `Trainer` or any subclass, trl's too.
        max_rows: How many rows to read. By default up to 50,000, but no more than 50 million integers or 60 seconds.
        device: The GPU that the run must fit, such as "A100 80GB". By default the trainer's own.
        capacity: Its memory, in bytes or as a size such as "24GiB".

    Returns:
        The findings, the kinds that were checked, and why the others were not.

    Raises:
        TypeError: `trainer` is not one.
        ValueError: It has no training data, or `max_rows`, `device` or `capacity` is not valid.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"expected a Trainer, got {type(trainer).__name__}; for a loop of your own, use check_run")
    if trainer.train_dataset is None and type(trainer).get_train_dataloader is Trainer.get_train_dataloader:
        raise ValueError("the trainer has no train_dataset, so there is no run to check")
    own: Any = trainer
    tokenizer = getattr(own.processing_class, "tokenizer", own.processing_class)
    if not hasattr(tokenizer, "convert_ids_to_tokens"):  # an image processor, or the collator alone was given one
        tokenizer = getattr(trainer.data_collator, "tokenizer", None)
    # DeepSpeed replaces the optimizer with its own, which keeps float32 weights.
    optimizers = () if own.optimizer is None or trainer.is_deepspeed_enabled else (own.optimizer,)
    return examine(Given(own.model, (), None, trainer, optimizers, tokenizer, max_rows, device, capacity))
