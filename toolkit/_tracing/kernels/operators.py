"""Defining a stand-in as an operator."""

import typing
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., object])

_LIBRARY = torch.library.Library("toolkit", "DEF")


def operator(name: str) -> Callable[[_Function], _Function]:
    """Make a function on meta tensors the operator `toolkit.<name>`."""

    def define(function: _Function) -> _Function:
        for argument, kind in function.__annotations__.items():  # torch 2.6 knows only typing's spelling
            function.__annotations__[argument] = typing.List[Tensor] if kind == list[Tensor] else kind  # noqa: UP006
        _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()))
        _LIBRARY.impl(name, function, "Meta")
        defined: _Function = getattr(torch.ops.toolkit, name)
        return defined

    return define


def autocast(tensor: Tensor) -> Tensor:
    """The tensor as autocast would pass it to a matmul."""
    is_cast = torch.is_autocast_enabled("cpu") and tensor.is_floating_point()
    return tensor.to(torch.get_autocast_dtype("cpu")) if is_cast else tensor
