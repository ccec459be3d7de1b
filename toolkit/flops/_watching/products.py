"""Booking each matmul of a real step, either as the model's forward and backward or as other work."""

import threading
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from toolkit._backends.torch.dispatch import FUSED_ATTENTION
from toolkit._backends.torch.kernels import (
    Interception,
    has_saved_tensor_hooks,
    in_custom_forward,
    is_compiled_graph,
    is_custom,
    next_node_number,
    number_of,
    running_node,
)
from toolkit.flops._custom_functions import CustomForward
from toolkit.flops._formulas import BATCHED_PRODUCTS, KERNEL_FORMULAS, operands_of
from toolkit.flops._mixtures import share_of_node

_INTERCEPTION = Interception(KERNEL_FORMULAS)
_ATTENTION = {*FUSED_ATTENTION, *(f"{name}_backward" for name in FUSED_ATTENTION)}
_CONVOLUTIONS = {"aten.convolution", "aten.convolution_backward"}
_MOST_FUNCTIONS = 20_000  # that are remembered, so that a loop that never calls `step` does not fill the memory


class Account(NamedTuple):
    """All that sets one product's FLOPs apart from another's."""

    is_model: bool
    device: torch.device
    dtype: torch.dtype
    is_convolution: bool
    attended_length: int  # if the product is part of attention among this many positions, and otherwise 0


Key = tuple[bool, torch.device, torch.dtype, bool, int]  # an Account, in a form that is quicker to make


@dataclass
class _Function(CustomForward):
    unconfirmed: list[tuple[Key, int]] = field(default_factory=list)  # the model's work, if its backward runs


@dataclass
class Thread:
    """What one thread has run in this step. Autograd and DataParallel have threads of their own."""

    flops: defaultdict[Key, int] = field(default_factory=lambda: defaultdict(int))
    products: int = 0
    outermost: Module | None = None  # the watched module that is being called
    is_training: bool | None = None  # whether that call began with gradients on
    follows_training: bool = False  # whether the last product that could be told was in a training forward pass


class Products:
    """The FLOPs that have run since the last `take`."""

    def __init__(self) -> None:
        self.is_counting = False
        self.is_compiled_training: bool | None = None  # as `Thread.is_training`, for compiled code to set
        self.has_compiled_training = False
        self.failure: Exception | None = None
        self.functions: dict[int, _Function] = {}  # by the number of their node
        self._has_surplus = False
        self._threads: defaultdict[int, Thread] = defaultdict(Thread)

    def count(self, wanted: bool) -> None:
        """Start or stop counting."""
        self.is_counting = wanted
        if wanted:
            _INTERCEPTION.add(self._hear)
        else:
            _INTERCEPTION.remove(self._hear)

    def this_thread(self) -> Thread:
        return self._threads[threading.get_ident()]

    def take(self) -> tuple[dict[Account, int], int]:
        """The FLOPs by account and the number of products. Counting starts afresh."""
        threads, self._threads = self._threads, defaultdict(Thread)
        self.functions = {}
        self.is_compiled_training = None
        totals: defaultdict[Account, int] = defaultdict(int)
        for thread in list(threads.values()):
            for key, flops in list(thread.flops.items()):
                totals[Account(*key)] += flops
        if any(account.device.type != "cpu" for account in totals):  # then the CPU only prepares data
            totals = defaultdict(int, {key: flops for key, flops in totals.items() if key.device.type != "cpu"})
        return totals, sum(thread.products for thread in list(threads.values()))

    def is_models_forward(self, output: Tensor) -> bool:
        """Whether a kernel that has just given `output`, and is no operator of torch's, did the model's work."""
        if running_node() is not None:
            return False
        is_training = self.this_thread().is_training
        return output.requires_grad if is_training is None else is_training

    def add(self, flops: int, operand: Tensor, *, is_model: bool, attended_length: int = 0) -> None:
        """Book the work of such a kernel."""
        thread = self.this_thread()
        thread.products += 1
        thread.flops[is_model, operand.device, operand.dtype, False, attended_length] += flops

    def set_surplus_aside(self, flops: Mapping[Key, int], routed_share: Fraction) -> None:
        """Of the experts' `flops` that this thread has booked as the model's, leave only `routed_share` so."""
        self._has_surplus = True
        for key, amount in flops.items():
            is_model, *_ = key
            if is_model:
                self._move(round(amount * (1 - routed_share)), key)

    def _move(self, flops: int, key: Key) -> None:
        """Move FLOPs out of an account: from the model's work to other work, or the other way."""
        booked = self.this_thread().flops
        is_model, device, dtype, is_convolution, attended_length = key
        booked[key] -= flops
        booked[not is_model, device, dtype, is_convolution, attended_length] += flops

    def _hear(self, name: str, args: tuple[Any, ...], result: Any) -> None:
        try:
            self._book(name, args, result)
        except Exception as error:  # no fault in counting may end the run
            self.failure = error

    def _book(self, name: str, args: tuple[Any, ...], result: Any) -> None:
        operands = operands_of(name, args)
        left = operands[0]
        if left.is_meta or left.layout is not torch.strided:  # the compiler is tracing, or the product is sparse
            return
        node = running_node()
        attended_length = 0
        if name in BATCHED_PRODUCTS:
            is_constant = node is None and not (left.requires_grad or operands[1].requires_grad)
            if is_constant and left.shape[2] == 1:
                return  # rotary embeddings make their table of angles so, which is no work of the model's
            attended_length = _repeated_size(left.shape[1], left.shape[2], operands[1].shape[2])
        elif name in _ATTENTION:
            query, key = args[:2] if name in FUSED_ATTENTION else args[1:3]
            attended_length = query.shape[-2] if query.shape[-2] == key.shape[-2] else 0
        flops = KERNEL_FORMULAS[name](*args, out_val=result)
        traits = (left.device, left.dtype, name in _CONVOLUTIONS, attended_length)

        thread = self._threads[threading.get_ident()]
        thread.products += 1
        has_gradients = torch.is_grad_enabled()
        function = None
        if not has_gradients and in_custom_forward():
            function = self._note_in_function(name, operands, flops)

        if node is not None:
            thread.follows_training = False
            is_model = function is None and self._is_gradient(node, has_gradients, name, operands, flops)
        else:
            is_training = self.is_compiled_training if thread.is_training is None else thread.is_training
            if is_training is not None:
                is_model = thread.follows_training = is_training
            elif function is None:  # such as a loss that is computed outside the model, or a pass of another model
                is_model = has_gradients and any(getattr(operand, "requires_grad", False) for operand in operands)
                thread.follows_training = is_model
            else:
                # A custom function hides whether gradients were on, and a compiled graph is one.
                is_model = thread.follows_training
                if not is_model:
                    function.unconfirmed.append(((False, *traits), flops))
        thread.flops[(is_model, *traits)] += flops
        if self._has_surplus and is_model and node is not None:
            self.set_surplus_aside({(is_model, *traits): flops}, share_of_node(node))

    def _note_in_function(self, name: str, operands: tuple[Any, ...], flops: int) -> _Function:
        number = next_node_number() - 1
        function = self.functions.get(number)
        if function is None:
            if len(self.functions) >= _MOST_FUNCTIONS:
                self.functions = {}
            function = self.functions[number] = _Function()
        function.note(name, operands, flops)
        return function

    def _is_gradient(self, node: Any, has_gradients: bool, name: str, operands: tuple[Any, ...], flops: int) -> bool:
        """Whether a product in the backward pass computes a gradient, and does not repeat the forward pass."""
        if not is_custom(node):
            # Gradients are on here for a checkpoint's recomputation, or for a gradient that will be differentiated.
            return not (has_gradients and has_saved_tensor_hooks())
        self.has_compiled_training |= is_compiled_graph(node)
        function = self.functions.get(number_of(node))
        if function is None:
            return not has_gradients
        self._confirm(function)
        return not has_gradients and function.is_gradient(name, operands, flops)

    def _confirm(self, function: _Function) -> None:
        while function.unconfirmed:
            key, flops = function.unconfirmed.pop()
            self._move(flops, key)


def _repeated_size(rows: int, inner: int, columns: int) -> int:
    """The size that two sides of a product share, as in each product of self-attention, or 0."""
    if rows in (inner, columns):
        return rows
    return inner if inner == columns else 0
