"""The observer that posts each operator's FLOPs to a pass and a module.

torch's counter gives the FLOPs of each operator. Hooks say which module is running in the forward pass. No module runs
in the backward pass, so what must be known there is left in the forward pass on the nodes of autograd's graph.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import torch
from torch.nn import Module

from toolkit._backends.torch.dispatch import ListeningCounter, tree_leaves
from toolkit._backends.torch.kernels import (
    in_custom_forward,
    is_custom,
    next_node_number,
    nodes_behind,
    number_of,
    running_node,
)
from toolkit._inventory import Inventory
from toolkit.errors import UnsupportedModelError
from toolkit.flops._counting.declared import declared_cost
from toolkit.flops._counting.matrices import Matrices
from toolkit.flops._counting.parts import ROTARY, part_of_operator, parts_of_modules
from toolkit.flops._custom_functions import CustomForward
from toolkit.flops._formulas import FORMULAS, KERNEL_FORMULAS, operands_of
from toolkit.flops._mixtures import ALL, Mixture, mark_backward, mixtures_in, share_of_node

BACKWARD = "backward"
RECOMPUTE = "recompute"
_CUSTOM_BACKWARD = "toolkit.custom_backward"  # a key in the metadata of autograd's nodes


@dataclass(slots=True)
class Posting:
    account: str  # a part of the forward pass, BACKWARD, RECOMPUTE or ROTARY
    module: Module | None
    flops: int
    routed_share: Fraction = ALL  # the rest is a mixture's surplus
    is_declared: bool = False  # taken from a layer's sizes, and not from an operator


@dataclass
class _Call:
    """A call of a module, and where its postings and its nodes begin."""

    module: Module
    first_posting: int
    first_node: int
    used_custom_function: bool = False


@dataclass
class _ExpertWork:
    """What the experts have done in this call of their block."""

    postings: list[Posting] = field(default_factory=list)
    node_numbers: list[range] = field(default_factory=list)


@dataclass
class _CustomBackward:
    """The backward pass of a layer with a kernel of its own, in which no operator may be heard."""

    posting: Posting  # of the declared cost, or of 0 if the layer declares none
    has_run: bool = False
    was_heard: bool = False


class Ledger:
    """Counts one step of `model`, as an observer of `run_step`. `found` is the model's inventory."""

    def __init__(self, model: Module, found: Inventory) -> None:
        self.postings: list[Posting] = []
        self.uncounted: set[Module] = set()
        self._parts = parts_of_modules(model)
        self._matrices = Matrices(model, found)
        self._mixture_of_expert: dict[Module, Mixture] = {}
        self._mixtures_of_block: dict[Module, list[Mixture]] = defaultdict(list)
        for mixture in mixtures_in(model):
            self._mixture_of_expert |= dict.fromkeys(mixture.experts, mixture)
            self._mixtures_of_block[mixture.block].append(mixture)
        self._expert_work: dict[Mixture, _ExpertWork] = defaultdict(_ExpertWork)
        self._custom_forwards: dict[int, CustomForward] = defaultdict(CustomForward)  # by the number of their node
        self._custom_backwards: list[_CustomBackward] = []
        self._calls: list[_Call] = []  # those that are running, outermost first
        self._in_backward = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for module in self._parts:
                if not isinstance(module, torch.jit.ScriptModule):  # these refuse hooks
                    hooks.enter_context(module.register_forward_pre_hook(self._begin_call, prepend=True))
                    hooks.enter_context(
                        module.register_forward_hook(self._end_call, with_kwargs=True, always_call=True)
                    )
            with ListeningCounter(FORMULAS, self._hear) as counter:
                yield
        self._settle(counter.get_total_flops())

    def begin_backward(self) -> None:
        self._in_backward = True

    def _hear(self, operator: Any, args: tuple[Any, ...], result: Any, flops: int) -> None:
        if not self._in_backward:
            self._matrices.hear(operator, args, result, flops)
        if not flops:
            return
        name = str(operator)
        posting = self._post(name, flops)
        node = running_node()
        if node is not None:
            posting.routed_share = share_of_node(node)
            if _CUSTOM_BACKWARD in node.metadata:
                node.metadata[_CUSTOM_BACKWARD].was_heard = True
        if name in KERNEL_FORMULAS:
            self._check_custom_function(posting, name, operands_of(name, args), node)

    def _check_custom_function(self, posting: Posting, operator: str, operands: tuple[Any, ...], node: Any) -> None:
        """Note a product in a custom function's forward. In its backward, tell whether it is that product again."""
        if not torch.is_grad_enabled() and in_custom_forward():
            self._custom_forwards[next_node_number() - 1].note(operator, operands, posting.flops)
            if self._calls:
                self._calls[-1].used_custom_function = True
        elif posting.account == BACKWARD and is_custom(node):
            forward = self._custom_forwards.get(number_of(node))
            if forward is not None and not forward.is_gradient(operator, operands, posting.flops):
                posting.account = RECOMPUTE

    def _post(self, operator: str, flops: int) -> Posting:
        module = self._calls[-1].module if self._calls else None
        account = "other" if module is None else part_of_operator(operator, self._parts[module])
        if self._in_backward and account != ROTARY:
            # Autograd calls no module and runs with gradients off. Checkpointing does at least one of the two.
            account = RECOMPUTE if module is not None or torch.is_grad_enabled() else BACKWARD
        if module is not None:
            self._matrices.account_for([module])
        self.postings.append(Posting(account, module, flops))
        return self.postings[-1]

    def _begin_call(self, module: Module, args: Any) -> None:
        self._calls.append(_Call(module, len(self.postings), next_node_number()))
        self._matrices.begin_module(module)

    def _end_call(self, module: Module, args: Any, kwargs: Any, output: Any) -> None:
        call = self._calls[-1]
        if call.first_posting == len(self.postings) or call.used_custom_function:
            self._count_own_kernel(call, (args, kwargs), output)
        if module in self._mixture_of_expert:
            work = self._expert_work[self._mixture_of_expert[module]]
            work.postings += self.postings[call.first_posting :]
            work.node_numbers.append(range(call.first_node, next_node_number()))
        for mixture in self._mixtures_of_block.get(module, ()):
            self._set_surplus_aside(mixture, (args, kwargs), output)
        self._calls.pop()

    def _count_own_kernel(self, call: _Call, inputs: Any, output: Any) -> None:
        """Credit a layer with what its sizes say, in each pass in which none of its operators is heard."""
        cost = declared_cost(call.module, inputs, output)
        if cost is not None and not call.used_custom_function:
            self._post(cost.operator, cost.forward).is_declared = True
        if cost is None and not (call.used_custom_function and call.module in self._matrices.owners):
            return
        # The posting is made now, so that it is repeated with this layer's, and is emptied if it proves not to be due.
        backward = _CustomBackward(Posting(BACKWARD, call.module, cost.backward if cost else 0, is_declared=True))
        self.postings.append(backward.posting)
        self._custom_backwards.append(backward)

        def note_run(gradients: object) -> None:
            backward.has_run = True

        for node in nodes_behind(tree_leaves(output), call.first_node):
            if node.next_functions:  # a parameter's own node is shared by all the calls that use it
                node.metadata.setdefault(_CUSTOM_BACKWARD, backward)
                node.register_prehook(note_run)

    def _set_surplus_aside(self, mixture: Mixture, inputs: Any, output: Any) -> None:
        work = self._expert_work.pop(mixture, _ExpertWork())
        forward_flops = sum(posting.flops for posting in work.postings if posting.account != BACKWARD)
        share = mixture.routed_share(inputs, forward_flops) if forward_flops else ALL
        if share < ALL:
            mark_backward(output, work.node_numbers, share)
            for posting in work.postings:
                posting.routed_share = share

    def _settle(self, counted: int) -> None:
        self.uncounted = self._matrices.unaccounted
        for backward in self._custom_backwards:
            if backward.was_heard or not backward.has_run:
                backward.posting.flops = 0
            elif not backward.posting.flops and backward.posting.module is not None:
                self.uncounted.add(backward.posting.module)
        posted = sum(posting.flops for posting in self.postings if not posting.is_declared)
        if posted != counted:
            raise UnsupportedModelError(
                f"the parts of the trace add up to {posted:,} FLOPs, but torch {torch.__version__} counted "
                f"{counted:,}, so neither can be trusted. Use estimate_flops, or torch's FlopCounterMode"
            )
