"""Calling a function at the end of each backward pass that reaches a model.

Autograd takes such a call only from inside the pass, and any pass may reach one parameter alone, so each has a hook.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from toolkit._backends.torch.autograd import after_backward, backward_pass_id


class BackwardHooks:
    def __init__(self, on_end: Callable[[], None]) -> None:
        self.passes = 0
        self.has_run = False  # since the owner last reset it
        # The garbage collector cannot see into a parameter's hooks, so they must not hold the owner and its model.
        self._on_end = weakref.WeakMethod(on_end, lambda _: self.detach())
        self._handles = contextlib.ExitStack()
        self._pass_id = -1
        self._is_due = False

    def attach(self, leaves: Iterable[Tensor]) -> None:
        for leaf in {id(leaf): leaf for leaf in leaves if _takes_a_hook(leaf)}.values():
            # A frozen parameter is hooked too, since a later step may train nothing else. torch takes a hook only
            # while the parameter is trainable, and keeps it afterwards.
            is_trainable, leaf.requires_grad = leaf.requires_grad, True
            self._handles.enter_context(leaf.register_post_accumulate_grad_hook(self._on_gradient))
            leaf.requires_grad = is_trainable

    def detach(self) -> None:
        self._handles.close()

    def _on_gradient(self, parameter: Tensor) -> None:
        pass_id = backward_pass_id()
        if pass_id != self._pass_id:
            self._pass_id = pass_id
            self.has_run = self._is_due = True
            if pass_id >= 0:
                after_backward(self._end_pass)

    def _end_pass(self) -> None:
        if not self._is_due:  # under reentrant checkpointing, each inner pass has asked for this call
            return
        self._is_due = False
        self.passes += 1
        if (on_end := self._on_end()) is not None:
            on_end()


def _takes_a_hook(leaf: Tensor) -> bool:
    can_be_unfrozen = type(leaf) is torch.nn.Parameter and leaf.is_floating_point() and not leaf.is_inference()
    return not torch.nn.parameter.is_lazy(leaf) and leaf.is_leaf and (leaf.requires_grad or can_be_unfrozen)
