"""Calling a function at the end of each backward pass that reaches a model.

Autograd takes such a call only from inside the pass, so some parameter needs a hook. Hooks on all of them would cost
as much as reading their gradients, so once it is known which parameters every pass reaches, only two of those keep
theirs. The parameters that some pass left out keep theirs too, as they may be all that a later pass trains.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from toolkit._backends.torch.autograd import after_backward, backward_pass_id

_PASSES_WITH_ALL_HOOKS = 20


class BackwardHooks:
    def __init__(self, on_end: Callable[[], None]) -> None:
        self.passes = 0
        self.has_run = False  # since the owner last reset it
        self.keeps_all = False
        self._on_end = on_end
        self._leaves: dict[int, Tensor] = {}  # these four are by id
        self._handles: dict[int, RemovableHandle] = {}
        self._reached: dict[int, None] = {}  # in this pass, in order
        self._always_reached: list[int] = []
        self._passes_to_go = 0
        self._pass_id = -1
        self._is_due = False

    def attach(self, leaves: Iterable[Tensor]) -> None:
        self.detach()
        self._leaves = {id(leaf): leaf for leaf in leaves if _takes_a_hook(leaf)}
        self._always_reached, self._passes_to_go = list(self._leaves), _PASSES_WITH_ALL_HOOKS
        self._hook_all()

    def detach(self) -> None:
        self._leaves, self._always_reached = {}, []
        while self._handles:
            self._handles.popitem()[1].remove()

    def before_forward(self) -> None:
        """Put the hooks back if a parameter that stands for the rest has been frozen."""
        if not self._passes_to_go and not all(self._leaves[key].requires_grad for key in self._always_reached):
            self.restore()

    def restore(self) -> None:
        """Hook every parameter, for good if a pass may have gone unseen."""
        if len(self._handles) < len(self._leaves):
            self.keeps_all, self._always_reached = True, []
            self._hook_all()

    def _hook_all(self) -> None:
        for key in self._leaves.keys() - self._handles.keys():
            # A frozen parameter is hooked too, since a later step may train nothing else. torch takes a hook only
            # while the parameter is trainable, and keeps it afterwards.
            leaf = self._leaves[key]
            is_trainable, leaf.requires_grad = leaf.requires_grad, True
            self._handles[key] = leaf.register_post_accumulate_grad_hook(self._on_gradient)
            leaf.requires_grad = is_trainable

    def _on_gradient(self, parameter: Tensor) -> None:
        self._reached[id(parameter)] = None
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
        if self._passes_to_go and not self.keeps_all:
            self._learn_from_pass()
        self._reached.clear()
        self._on_end()

    def _learn_from_pass(self) -> None:
        self._always_reached = list(filter(set(self._always_reached).__contains__, self._reached))
        self._passes_to_go -= 1
        if not self._passes_to_go:
            for key in self._always_reached[1:-1]:
                self._handles.pop(key).remove()
            del self._always_reached[1:-1]


def _takes_a_hook(leaf: Tensor) -> bool:
    can_be_unfrozen = type(leaf) is torch.nn.Parameter and leaf.is_floating_point() and not leaf.is_inference()
    return not torch.nn.parameter.is_lazy(leaf) and leaf.is_leaf and (leaf.requires_grad or can_be_unfrozen)
