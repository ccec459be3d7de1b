"""Checking a training loop of the user's own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from toolkit._base.imports import is_module, is_tensor
from toolkit._checking.report import CheckReport

if TYPE_CHECKING:
    from torch.nn import Module
    from torch.optim import Optimizer
    from transformers import PreTrainedTokenizerBase, ProcessorMixin


def check_run(
    model: Module,
    batches: Iterable[Any],
    *,
    step: Callable[[Any, Any], object] | None = None,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None = None,
    max_rows: int | None = None,
    device: str | None = None,
    capacity: int | str | None = None,
) -> CheckReport:
    """Look for silent mistakes in a training loop, by trying its step on a copy. Nothing is changed.

    >>> import torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))
    >>> batches = [(torch.rand(4, 8), torch.tensor([0, 1, 2, 0]))]
    >>> report = check_run(model, batches, optimizer=torch.optim.AdamW(model[0].parameters()))
    >>> [(finding.kind, finding.severity) for finding in report.findings]
    [('not-optimized', 'error')]

    It never communicates, so any rank may call it, or all.

    Args:
        model: A module, however wrapped. Several models go into a `ModuleDict`.
        batches: The training loader, or a list of batches. It must be possible to iterate over it again.
        step: Your own `step(model, batch)`, which returns the loss. By default the loss of `model(**batch)` or
            `model(*batch)`; for `(x, y)` and a model that takes one argument, cross-entropy or the squared error.
        optimizer: The optimizer, or a list of all of them. Make the scheduler first, if there is one.
        tokenizer: The tokenizer or processor, for the stop token and for decoded examples.
        max_rows: How many rows to read. By default up to 50,000, but no more than 50 million integers or 60 seconds.
        device: The GPU that the run must fit, such as "A100 80GB". By default the model's own.
        capacity: Its memory, in bytes or as a size such as "24GiB".

    Returns:
        The findings, the kinds that were checked, and why the others were not.

    Raises:
        TypeError: An argument is of the wrong type, or `batches` is an iterator, which reading would use up.
        ValueError: `batches` is empty, or `max_rows`, `device` or `capacity` is not valid.
    """
    if not is_module(model):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}; for a Trainer, use check_trainer")
    is_pair = isinstance(batches, tuple) and all(map(is_tensor, batches)) and len({x.shape[1:] for x in batches}) > 1
    if is_pair or isinstance(batches, Mapping | str) or is_tensor(batches) or not isinstance(batches, Iterable):
        raise TypeError(f"batches is a {type(batches).__name__}; expected a loader or a list. For one, pass [batch]")
    if isinstance(batches, list | tuple) and not batches:
        raise ValueError("batches is empty; expected at least one")
    if step is not None and not callable(step):
        raise TypeError(f"step is a {type(step).__name__}; expected a function of (model, batch) that returns the loss")
    from toolkit._checking.data import is_one_shot
    from toolkit._checking.examine import examine
    from toolkit._checking.run import Given

    if is_one_shot(batches):
        raise TypeError(
            "batches is or holds an iterator, and reading would use it up; pass the loader that it came from, or take "
            "some batches out yourself: list(itertools.islice(batches, 100))"
        )
    text: Any = getattr(tokenizer, "tokenizer", tokenizer)
    if text is not None and not hasattr(text, "convert_ids_to_tokens"):
        raise TypeError(f"tokenizer is a {type(tokenizer).__name__}; expected one of transformers', or a processor")
    return examine(Given(model, batches, step, None, _optimizers(optimizer), text, max_rows, device, capacity))


def _optimizers(given: Any) -> tuple[Optimizer, ...]:
    is_several = isinstance(given, Iterable) and not hasattr(given, "param_groups")
    optimizers = tuple(given.values() if isinstance(given, Mapping) else given if is_several else filter(None, [given]))
    if not all(hasattr(optimizer, "param_groups") for optimizer in optimizers):
        raise TypeError(f"optimizer is a {type(given).__name__}; expected an optimizer, or a list of them")
    return optimizers
