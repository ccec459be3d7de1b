"""Taking what a mixture's experts ran for tokens that were not routed to them out of the model's work."""

import contextlib
import threading
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

from toolkit._backends.torch.kernels import next_node_number
from toolkit.flops._mixtures import ALL, Mixture, mark_backward
from toolkit.flops._watching.hooks import add_hooks, do_nothing
from toolkit.flops._watching.products import Key, Products


@dataclass
class _ExpertWork:
    """What the experts have done in this call of their block."""

    flops: Counter[Key] = field(default_factory=Counter)
    node_numbers: list[range] = field(default_factory=list)
    first_node: int = 0  # of the expert that is running


class MixtureHooks:
    """The hooks for one mixture. Most mixtures have no surplus, and one training call shows that they can go."""

    def __init__(self, mixture: Mixture, products: Products) -> None:
        self.has_surplus: bool | None = None  # None until a training call has been counted
        self._products = products
        self._work: dict[int, _ExpertWork] = defaultdict(_ExpertWork)  # by thread
        self._mixture = mixture
        self._handles = contextlib.ExitStack()
        for expert in mixture.experts:
            add_hooks(expert, self._begin_expert, self._end_expert, self._handles)
        add_hooks(mixture.block, do_nothing, self._end_block, self._handles)

    def remove(self) -> None:
        self._handles.close()

    def _begin_expert(self, expert: Module, args: Any, kwargs: Any) -> None:
        if self._is_counting():
            work = self._work[threading.get_ident()]
            work.first_node = next_node_number()
            work.flops.subtract(self._products.this_thread().flops)

    def _end_expert(self, expert: Module, args: Any, kwargs: Any, output: Any) -> None:
        if self._is_counting():
            work = self._work[threading.get_ident()]
            work.node_numbers.append(range(work.first_node, next_node_number()))
            work.flops.update(self._products.this_thread().flops)

    def _end_block(self, block: Module, args: Any, kwargs: Any, output: Any) -> None:
        if not self._is_counting():
            return
        work = self._work.pop(threading.get_ident(), _ExpertWork())
        if not work.flops.total():
            return
        try:
            share = self._mixture.routed_share((args, kwargs), work.flops.total())
            if block.training:
                self.has_surplus = self.has_surplus or share < ALL
            if share < ALL:
                mark_backward(output, work.node_numbers, share)
                self._products.set_surplus_aside(work.flops, share)
        except Exception as error:  # no fault in counting may end the run
            self._products.failure = error

    def _is_counting(self) -> bool:
        return not torch.compiler.is_compiling() and self._products.is_counting
