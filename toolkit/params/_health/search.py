"""The hooks that find the first module to make a non-finite value.

In the forward pass, hooks on each module read what goes in and what comes out. A non-finite output is blamed on the
module, and a non-finite input that no sibling returned is blamed on its parent.

The backward pass is not watched with torch's module hooks, which forbid changing a tensor in place and cannot tell a
residual branch from its sum. Instead each node of the autograd graph is attributed to the call that created it, and
gradients are read on the edges that lead from one call's nodes to another's, or to a weight.
"""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from toolkit._backends.torch.autograd import Node, leaf_of, node_of
from toolkit._backends.torch.dispatch import Args, Kwargs
from toolkit._backends.torch.hooks import CallStack
from toolkit._backends.wrappers import modules_by_prefix, unwrapped
from toolkit._inventory import inventory
from toolkit._tracing.isolation.switches import compiler_off
from toolkit.errors import NonFiniteError
from toolkit.params._health.faults import Fault, ModuleCall, backward_error, forward_error, loss_error, penalty_error
from toolkit.params._health.values import Range, RangeCache, tensors_in

# The autograd nodes of operators that write a chosen value. A -inf that one of them made was meant as a mask.
_FILLS = ("MaskedFill", "Where", "IndexPut", "Scatter", "CopySlices")

Gradients = Sequence[Tensor | None]


@contextlib.contextmanager
def searching(model: Module, report: Callable[[NonFiniteError], None]) -> Iterator[None]:
    """A block in which `report` is given an error for each fault, on the thread that meets it."""
    search = _Search(model, report)
    with compiler_off(), contextlib.ExitStack() as undo:  # compiled code would skip the hooks
        search.hook(model, undo)
        try:
            yield
        except Exception as error:
            _end_checkpoints(error)
            raise


def _end_checkpoints(error: Exception) -> None:
    """In torch 2.6, a checkpoint that an error has left goes on saving every pass's tensors while its frame lives."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            frame.clear()


class _Crossing(NamedTuple):
    """An edge of the autograd graph that leaves a call's own nodes."""

    position: int  # among the edges of its node
    receiver: ModuleCall | None  # None for a leaf, or for code outside the model
    is_weight: bool


class _Output(NamedTuple):
    """One of the tensors that a module returned."""

    label: str
    tensor: Tensor
    found: Range


class _Search:
    def __init__(self, model: Module, report: Callable[[NonFiniteError], None]) -> None:
        self._report = report
        self._range_of = RangeCache()
        self._stack = CallStack(self._enter, self._leave)
        self._names: dict[Module, str] = {}
        self._handles: list[RemovableHandle] = []
        self._key = object()  # under which a node's metadata holds the call that made it
        self._weight_names = {id(entry.tensor): entry.name for entry in inventory(model).parameters}
        self._hooked_weights: set[Node] = set()

    def hook(self, model: Module, undo: contextlib.ExitStack) -> None:
        for prefix, module in modules_by_prefix(model):
            # TorchScript takes no hooks, so what it does is credited to the module around it.
            if unwrapped(module) is module and not isinstance(module, torch.jit.ScriptModule):
                self._names.setdefault(module, prefix.removesuffix("."))
        if not self._names:
            raise TypeError("a TorchScript model takes no hooks; pass the model as it was before scripting")
        undo.callback(self._unhook_graphs)
        for module in self._names:
            self._stack.watch(module, undo)

    def _unhook_graphs(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._hooked_weights.clear()

    def _enter(self, module: Module, args: Args, kwargs: Kwargs) -> ModuleCall:
        name = self._names[module]
        parent = self._stack.calls[-1] if self._stack.calls else None
        call = ModuleCall(name, module, parent)
        if not name:  # a block may hold many steps, so forget the hooks of graphs that are gone
            self._handles = [handle for handle in self._handles if handle.hooks_dict_ref() is not None]
        for position, (label, tensor) in enumerate(tensors_in((args, kwargs))):
            found = self._range_of(tensor)
            self._attribute(tensor, parent)
            if "mask" not in label:
                call.largest_input = max(call.largest_input, found.magnitude)
            # By convention a module's first tensor is its data, and its masks come later.
            holds_data = position == 0 and "mask" not in label
            if not found.is_finite and (found.has_nan_or_inf or holds_data):
                self._take_bad_input(call, label, found)
        return call

    def _take_bad_input(self, call: ModuleCall, label: str, found: Range) -> None:
        parent = call.parent
        if parent is None:
            # Not a fault yet, since a model may mask out what is missing from its batch.
            call.bad_batch = call.bad_batch or (label, found)
            return
        since = "" if parent.last_child is None else f"after {parent.last_child} and "
        fault = Fault(parent, found, f" in its own code, {since}before {call.name},")
        if found.has_nan_or_inf:
            self._report(forward_error(fault))
        else:
            call.suspect = parent.suspect or fault

    def _leave(self, call: ModuleCall, args: Args, kwargs: Kwargs, output: object) -> None:
        outputs = [_Output(label, tensor, self._range_of(tensor)) for label, tensor in tensors_in(output)]
        # The loss is listed first, but is computed last: a fault in any other output is nearer to the cause.
        for label, tensor, found in sorted(outputs, key=lambda each: each.tensor.ndim == 0):
            is_final_scalar = call.parent is None and not tensor.ndim
            if found.has_nan_or_inf or (is_final_scalar and not found.is_finite):
                self._report(forward_error(Fault(call, found, _place_of_output(call, label, tensor))))
            self._attribute(tensor, call)
        if outputs:
            self._follow_minus_infinity(call, *outputs[0])
        if call.parent is not None:
            call.parent.last_child = call.name
            for each in outputs:
                call.parent.largest_input = max(call.parent.largest_input, each.found.magnitude)
            return
        for _, tensor, _ in outputs:
            if tensor.grad_fn is not None:
                self._handles.append(tensor.grad_fn.register_prehook(functools.partial(self._check_loss, call)))

    def _follow_minus_infinity(self, call: ModuleCall, label: str, data: Tensor, found: Range) -> None:
        """Pass on to the parent where a -inf in the call's result came from, unless that result is a mask."""
        if found.is_finite or found.has_nan_or_inf or _is_masked_on_purpose(data):
            return
        call.suspect = call.suspect or Fault(call, found, _place_of_output(call, label, data))
        if call.parent is not None:
            call.parent.suspect = call.parent.suspect or call.suspect
        elif call.suspect.call.last_child is None:
            # It has reached the end. Models mask their logits in their own code, but a plain layer overflowed.
            self._report(forward_error(call.suspect))

    def _attribute(self, tensor: Tensor, call: ModuleCall | None) -> None:
        """Attribute to `call` the unclaimed autograd nodes behind `tensor`. None stands for code outside the model."""
        last = node_of(tensor)
        if last is None or self._key in last.metadata:
            return
        last.metadata[self._key] = call
        if call is None:
            return
        unvisited = [last]
        while unvisited:
            node = unvisited.pop()
            crossings = []
            for position, (earlier, _) in enumerate(node.next_functions):
                if earlier is None:
                    continue
                if leaf_of(earlier) is not None:
                    crossings.append(_Crossing(position, None, is_weight=self._watch_weight(earlier)))
                elif self._key not in earlier.metadata:
                    earlier.metadata[self._key] = call
                    unvisited.append(earlier)
                elif earlier.metadata[self._key] is not call:
                    crossings.append(_Crossing(position, earlier.metadata[self._key], is_weight=False))
            if crossings:
                self._handles.append(node.register_hook(functools.partial(self._check_crossings, call, crossings)))

    def _watch_weight(self, accumulator: Node) -> bool:
        """Check the sum of all that reaches this leaf if it is one of the model's weights, and say whether it is."""
        name = self._weight_names.get(id(leaf_of(accumulator)))
        if name is not None and accumulator not in self._hooked_weights:
            self._hooked_weights.add(accumulator)
            self._handles.append(accumulator.register_prehook(functools.partial(self._check_weight, name)))
        return name is not None

    def _check_crossings(self, call: ModuleCall, crossings: list[_Crossing], sent: Gradients, _: Gradients) -> None:
        for position, receiver, is_weight in crossings:
            gradient = sent[position]
            if gradient is None:
                continue
            found = self._range_of(gradient)
            if not found.is_finite:
                self._report(backward_error(call, found, is_weight))
            elif receiver is not None:
                receiver.largest_gradient = max(receiver.largest_gradient, found.magnitude)

    def _check_loss(self, call: ModuleCall, gradients: Gradients) -> None:
        for found in self._ranges_of(gradients):
            if not found.is_finite:
                self._report(loss_error(call, found))
            call.largest_gradient = max(call.largest_gradient, found.magnitude)

    def _check_weight(self, name: str, gradients: Gradients) -> None:
        for found in self._ranges_of(gradients):
            if not found.is_finite:
                self._report(penalty_error(name, found))

    def _ranges_of(self, gradients: Gradients) -> list[Range]:
        return [self._range_of(gradient) for _, gradient in tensors_in(gradients)]


def _place_of_output(call: ModuleCall, label: str, tensor: Tensor) -> str:
    if call.last_child is None:
        return ""
    if "loss" in label or (call.parent is None and not tensor.ndim):
        return f" in its loss, after {call.last_child},"
    return f" in its own code, after {call.last_child},"


def _is_masked_on_purpose(tensor: Tensor) -> bool:
    if tensor.grad_fn is not None:
        return tensor.grad_fn.name().rpartition("::")[2].startswith(_FILLS)
    is_zero = tensor == 0
    return bool(is_zero.any() and (is_zero | tensor.isneginf()).all())
