"""Which entries of a state dict are one tensor."""

from collections.abc import Hashable, Mapping

from toolkit._base.imports import is_tensor


def first_names(state: Mapping[str, object]) -> dict[str, str]:
    """For each name, the first name of the same tensor. Take the state dict with `keep_vars=True`."""
    firsts: dict[Hashable, str] = {}
    return {name: firsts.setdefault(identity(value) or name, name) for name, value in state.items()}


def identity(value: object) -> Hashable | None:
    """What is equal for two tensors that are the same view of the same memory; None if this is no tensor."""
    import torch

    if not is_tensor(value):
        return None
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided
    if is_plain and value.data_ptr():
        return value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
    return id(value)
