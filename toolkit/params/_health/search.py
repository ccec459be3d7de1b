"""The hooks that find the first module to make a non-finite value.

In the forward pass, hooks on each module read what goes in and what comes out. A bad output is the module's own work,
and a bad input that no child returned is its parent's.

The backward pass is not watched with torch's module hooks, which forbid changing a tensor in place and cannot tell a
residual branch from its sum. Instead each node of the autograd graph is credited to the call that made it, and
gradients are read on the edges that lead from one call's nodes to another's, or to a weight.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from toolkit._backends.torch.dispatch import is_compiler_loaded
from toolkit._backends.wrappers import modules_by_prefix, unwrapped
from toolkit._inventory import inventory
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
    with contextlib.ExitStack() as stack:
        if is_compiler_loaded():
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code would skip the hooks
        stack.callback(search.unhook)
        search.hook(model)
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


class _OpenCalls(threading.local):
    """The calls in progress on one thread, outermost first. DataParallel and the backward pass have their own."""

    def __init__(self) -> None:
        self.stack: list[ModuleCall] = []


class _Search:
    def __init__(self, model: Module, report: Callable[[NonFiniteError], None]) -> None:
        self._report = report
        self._range_of = RangeCache()
        self._open = _OpenCalls()
        self._handles: list[RemovableHandle] = []
        self._key = object()  # under which a node's metadata holds the call that made it
        self._weight_names = {id(entry.tensor): entry.name for entry in inventory(model).parameters}
        self._hooked_weights: set[Node] = set()

    def hook(self, model: Module) -> None:
        names: dict[Module, str] = {}
        for prefix, module in modules_by_prefix(model):
            # TorchScript takes no hooks, so what it does is credited to the module around it.
            if unwrapped(module) is module and not isinstance(module, torch.jit.ScriptModule):
                names.setdefault(module, prefix.removesuffix("."))
        if not names:
            raise TypeError("a TorchScript model takes no hooks; pass the model as it was before scripting")
        for module, name in names.items():
            enter = functools.partial(self._enter, name)
            self._handles.append(module.register_forward_pre_hook(enter, with_kwargs=True))
            self._handles.append(module.register_forward_hook(self._leave))
            # Checkpointing ends a recomputation by raising, so calls must be closed after an exception too.
            self._handles.append(module.register_forward_hook(self._close, always_call=True))

    def unhook(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._hooked_weights.clear()

    def _enter(self, name: str, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        stack = self._open.stack
        parent = stack[-1] if stack else None
        call = ModuleCall(name, module, parent)
        stack.append(call)
        if not name:  # a block may hold many steps, so forget the hooks of graphs that are gone
            self._handles = [handle for handle in self._handles if handle.hooks_dict_ref() is not None]
        for position, (label, tensor) in enumerate(tensors_in((args, kwargs))):
            found = self._range_of(tensor)
            self._credit(tensor, parent)
            if "mask" not in label:
                call.largest_input = max(call.largest_input, found.magnitude)
            # By convention a module's first tensor is its data, and its masks come later.
            holds_data = position == 0 and "mask" not in label
            if not found.is_finite and (found.is_spoilt or holds_data):
                self._take_bad_input(call, label, found)

    def _take_bad_input(self, call: ModuleCall, label: str, found: Range) -> None:
        parent = call.parent
        if parent is None:
            # Not a fault yet, since a model may mask out what is missing from its batch.
            call.bad_batch = call.bad_batch or (label, found)
            return
        since = "" if parent.last_child is None else f"after {parent.last_child} and "
        fault = Fault(parent, found, f" in its own code, {since}before {call.name},")
        if found.is_spoilt:
            self._report(forward_error(fault))
        else:
            call.suspect = parent.suspect or fault

    def _leave(self, module: Module, args: object, output: object) -> None:
        call = self._open.stack[-1]
        outputs = [_Output(label, tensor, self._range_of(tensor)) for label, tensor in tensors_in(output)]
        # The loss is listed first, but is computed last: a fault in any other output is nearer to the cause.
        for label, tensor, found in sorted(outputs, key=lambda each: each.tensor.ndim == 0):
            is_final_scalar = call.parent is None and not tensor.ndim
            if found.is_spoilt or (is_final_scalar and not found.is_finite):
                self._report(forward_error(Fault(call, found, _place_of_output(call, label, tensor))))
            self._credit(tensor, call)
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
        if found.is_finite or found.is_spoilt or _is_masked_on_purpose(data):
            return
        call.suspect = call.suspect or Fault(call, found, _place_of_output(call, label, data))
        if call.parent is not None:
            call.parent.suspect = call.parent.suspect or call.suspect
        elif call.suspect.call.last_child is None:
            # It has reached the end. Models mask their logits in their own code, but a plain layer overflowed.
            self._report(forward_error(call.suspect))

    def _close(self, module: Module, args: object, output: object) -> None:
        stack = self._open.stack
        if stack and stack[-1].module is module:  # an earlier hook may have raised before the call was opened
            stack.pop()

    def _credit(self, tensor: Tensor, call: ModuleCall | None) -> None:
        """Credit `call` with the nodes behind `tensor` that nobody has yet; None stands for code outside the model."""
        last: Any = tensor.grad_fn  # torch's annotations take `metadata` for a method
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
                if hasattr(earlier, "variable"):  # the node that adds to a leaf's `.grad`
                    crossings.append(_Crossing(position, None, is_weight=self._watch_weight(earlier)))
                elif self._key not in earlier.metadata:
                    earlier.metadata[self._key] = call
                    unvisited.append(earlier)
                elif earlier.metadata[self._key] is not call:
                    crossings.append(_Crossing(position, earlier.metadata[self._key], is_weight=False))
            if crossings:
                self._handles.append(node.register_hook(functools.partial(self._check_crossings, call, crossings)))

    def _watch_weight(self, accumulator: Any) -> bool:
        """Check the sum of all that reaches this leaf if it is one of the model's weights, and say whether it is."""
        name = self._weight_names.get(id(accumulator.variable))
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
