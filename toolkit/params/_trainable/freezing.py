"""Freezing and unfreezing by name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from toolkit._backends import ddp, deepspeed
from toolkit._backends.torch import dtensor
from toolkit._base.imports import default_group
from toolkit._inventory import Entry, Inventory, inventory
from toolkit._names.misfit import folded
from toolkit.errors import UnsupportedModelError
from toolkit.params._trainable.matching import NameIndex

if TYPE_CHECKING:
    from torch.nn import Module


def freeze(model: Module, *patterns: str) -> list[str]:
    """Stop training the parameters that the patterns name, and drop their gradients.

    >>> import torch
    >>> model = torch.nn.Sequential(*[torch.nn.Linear(2, 2) for _ in range(12)])
    >>> freeze(model, "1", "[9-10].bias")
    ['1.weight', '1.bias', '9.bias', '10.bias']

    Args:
        model: A module, however wrapped. Among ranks, make the same call on each.
        *patterns: Names in the bare model. A module's name stands for all under it, `[0,2,5-7]` for those indices,
            and `*` and `?` are as in a shell, with `*` matching dots too. A tied weight matches by any of its names.

    Returns:
        The names that matched, whether or not they were frozen already.

    Raises:
        TypeError: `model` is not a module, or there is no pattern, or one is not a string.
        ValueError: A pattern matches nothing. Then nothing has changed.
        UnsupportedModelError: DDP, FSDP1 or a ZeRO optimizer has taken over the parameters, and would not follow.
    """
    return _set_trainable(model, patterns, trainable=False)


def unfreeze(model: Module, *patterns: str) -> list[str]:
    """Train the parameters that the patterns name. An optimizer made earlier may lack them: see `optimizer_report`.

    >>> import torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)).requires_grad_(False)
    >>> unfreeze(model, "*.bias")
    ['0.bias', '1.bias']

    Args:
        model: A module, however wrapped. Among ranks, make the same call on each.
        *patterns: As for `freeze`.

    Returns:
        The names that matched, whether or not they were trainable already.

    Raises:
        TypeError: `model` is not a module, or there is no pattern, or one is not a string.
        ValueError: A pattern matches nothing. Then nothing has changed.
        UnsupportedModelError: A matching weight is quantised, or DDP, FSDP1 or a ZeRO optimizer would not follow.
            Then nothing has changed.
    """
    return _set_trainable(model, patterns, trainable=True)


def _set_trainable(model: Module, patterns: Sequence[str], *, trainable: bool) -> list[str]:
    import torch

    found = inventory(model)
    positions = NameIndex(found.names).find(patterns)
    # A kind without a tensor is shared by plain parameters, which only DDP could object to.
    if default_group() is not None or any(found.kinds[position].tensor is not None for position in positions):
        _check_change(found, positions, trainable=trainable)
    tensors = [tensor for position in positions if isinstance(tensor := found.tensors[position], torch.Tensor)]
    shards = dtensor.shards_of_gathered(model)
    tensors += [shards[id(tensor)] for tensor in tensors if id(tensor) in shards]
    flags, gradients = [tensor.requires_grad for tensor in tensors], [tensor.grad for tensor in tensors]
    try:
        for tensor in tensors:
            tensor.requires_grad = trainable
            if not trainable:
                tensor.grad = None  # optimizers step on whatever has a gradient, frozen or not
    except BaseException:  # such as Ctrl-C
        for tensor, flag, gradient in zip(tensors, flags, gradients, strict=True):
            tensor.requires_grad, tensor.grad = flag, gradient
        raise
    return [found.names[position] for position in positions]


def _check_change(found: Inventory, positions: list[int], *, trainable: bool) -> None:
    chosen = dict.fromkeys(found.entry(position).original for position in positions)
    changing = [entry for entry in chosen if entry.trainable != trainable]
    if trainable:
        _check_differentiable(changing)
    _check_separable(changing, others=[kind for kind in found.kinds if kind.shard and kind.original not in chosen])
    _check_not_in_zero(changing)
    _check_ddp_follows(changing, trainable=trainable)


def _check_differentiable(entries: list[Entry]) -> None:
    codes = [entry for entry in entries if entry.packed or not _holds_floats(entry)]
    if codes:
        dtypes = ", ".join(sorted({entry.dtype for entry in codes}))
        raise UnsupportedModelError(
            f"cannot unfreeze {_listed(codes)}: a quantised or integer weight ({dtypes}) has no gradient. "
            "Narrow the pattern, train an adapter such as LoRA on those layers, or load them unquantised"
        )


def _holds_floats(entry: Entry) -> bool:
    return bool(entry.tensor.dtype.is_floating_point or entry.tensor.dtype.is_complex)


def _check_separable(entries: list[Entry], others: list[Entry]) -> None:
    """The members of an FSDP1 flat parameter are one tensor to autograd, so they can only change together."""
    tensors = {id(entry.tensor) for entry in entries}
    unmatched = [entry for entry in others if id(entry.tensor) in tensors]
    if unmatched:
        raise UnsupportedModelError(
            f"FSDP has flattened the matching parameters into one tensor with {_listed(unmatched)}; "
            "freeze and unfreeze before wrapping the model, and wrap it with use_orig_params=True"
        )


def _check_not_in_zero(entries: list[Entry]) -> None:
    held = [entry for entry in entries if deepspeed.has_master_copy(entry.tensor)]
    if held:
        raise UnsupportedModelError(
            f"DeepSpeed's optimizer has already fixed whether it trains {_listed(held)}, and would ignore a change; "
            "freeze and unfreeze before deepspeed.initialize"
        )


def _check_ddp_follows(entries: list[Entry], *, trainable: bool) -> None:
    changing = {id(entry.tensor) for entry in entries}
    for wrapper in ddp.wrappers_of(entry.tensor for entry in entries):
        averaged = ddp.averaged_parameters(wrapper)
        managed = {id(p) for name, p in wrapper.module.named_parameters() if name not in wrapper.parameters_to_ignore}
        left_out = managed.difference(map(id, averaged))
        unsynced = [entry for entry in entries if id(entry.tensor) in left_out]
        if trainable and unsynced:
            raise UnsupportedModelError(
                f"DDP does not average the gradients of {_listed(unsynced)}, which were frozen when it wrapped the "
                "model, so the ranks would drift apart; unfreeze before wrapping, or delete the wrapper and wrap again"
            )
        flags = {trainable if id(parameter) in changing else parameter.requires_grad for parameter in averaged}
        if len(flags) > 1 and not wrapper.find_unused_parameters:
            raise UnsupportedModelError(
                f"after this change to {_listed(entries)}, DDP would wait for the gradients of frozen parameters, and "
                "not average the others; freeze before wrapping the model, or wrap it with find_unused_parameters=True"
            )


def _listed(entries: list[Entry]) -> str:
    return folded([entry.name for entry in entries])
