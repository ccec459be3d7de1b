"""One call of a module, and the errors that blame it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn import Module

from toolkit._base.dtype_names import dtype_name
from toolkit._base.text import printable
from toolkit._inventory import inventory
from toolkit.errors import NonFiniteError
from toolkit.params._health.values import Range, range_of


class Fault(NamedTuple):
    """Where a non-finite value arose in a forward pass."""

    call: ModuleCall
    found: Range
    place: str  # how it follows the module's name in a sentence, such as " in its loss"

    def error(self) -> NonFiniteError:
        return _error(self.call, self.found, self.place, "forward", self.call.largest_input)


@dataclass(slots=True, eq=False)
class ModuleCall:
    """What is known of one call. It holds no tensor of the pass."""

    name: str
    module: Module
    parent: ModuleCall | None
    last_child: str | None = None  # the name of the child that returned last
    largest_input: float = 0.0  # among its arguments and what its children have returned
    largest_gradient: float = 0.0  # among those that have reached its own operators
    bad_batch: tuple[str, Range] | None = None  # an argument of the outermost call that came in non-finite
    # The source of a -inf in this call's data. It is reported only if it later turns into NaN or +inf.
    suspect: Fault | None = None

    @property
    def title(self) -> str:
        kind = type(self.module).__name__
        return printable(f"{self.name} ({kind})" if self.name else f"the model ({kind})")

    @property
    def outermost(self) -> ModuleCall:
        return self if self.parent is None else self.parent.outermost


def forward_error(fault: Fault) -> NonFiniteError:
    """The error for NaN or infinity that `fault` found, which blames an earlier cause if there is one."""
    outermost = fault.call.outermost
    if outermost.bad_batch is not None:
        return _batch_error(outermost, *outermost.bad_batch)
    return (fault.call.suspect or fault).error()


def backward_error(call: ModuleCall, found: Range, is_weight: bool) -> NonFiniteError:
    """The error for a gradient that one of the call's own operators produced."""
    outermost = call.outermost
    if outermost.bad_batch is not None:
        return _batch_error(outermost, *outermost.bad_batch)
    place = "" if call.last_child is None else " in its own code, outside its children,"
    if is_weight:
        place = " in the gradient of a weight,"
    return _error(call, found, place, "backward", call.largest_gradient)


def loss_error(call: ModuleCall, found: Range) -> NonFiniteError:
    """The error for a gradient that was bad before it reached the outermost call."""
    if call.bad_batch is not None:
        return _batch_error(call, *call.bad_batch)
    message = (
        f"the loss that was computed from the output of {call.title} sent {found.fault} into the backward pass, "
        f"in {dtype_name(found.dtype)}, so the fault lies in the loss function or its targets"
    )
    if call.suspect is not None:
        message += f". That output held -inf, from {call.suspect.call.title}"
    return NonFiniteError(message, module=call.name)


def penalty_error(name: str, found: Range) -> NonFiniteError:
    """The error for a weight's gradient that is bad although every module's contribution to it was finite."""
    return NonFiniteError(
        f"the gradient of {printable(name)} holds {found.fault} in the backward pass, in {dtype_name(found.dtype)}, "
        "though no module made any: look at terms of the loss that use this weight directly, such as a penalty",
        module=name.rpartition(".")[0],
    )


def _batch_error(call: ModuleCall, label: str, found: Range) -> NonFiniteError:
    argument = f"the argument {label!r}" if label else "an argument"
    return NonFiniteError(
        f"the batch was bad already: {argument} of {call.title} held {found.fault} before the forward pass, "
        f"in {dtype_name(found.dtype)}"
    )


def _error(call: ModuleCall, found: Range, place: str, direction: str, largest: float) -> NonFiniteError:
    dtype = dtype_name(found.dtype)
    message = f"{call.title} made {found.fault}{place} in the {direction} pass, in {dtype}"
    # Its own code may use a child's weight without calling the child, as a fused loss does the head's.
    for entry in inventory(call.module).parameters if call.last_child and direction == "forward" else ():
        if "." in entry.name and not (entry.packed or entry.unknown) and range_of(entry.local_weight).has_nan_or_inf:
            name = f"{call.name}.{entry.name}".removeprefix(".")
            message = f"the weight {printable(name)} was bad already, and {call.title} made {found.fault} from it"
            return NonFiniteError(f"{message} in the forward pass, in {dtype}", module=name.rpartition(".")[0])
    weights = dict(_weight_ranges(call))
    for name, weight in weights.items():
        if not weight.is_finite:
            message += f": its weight {printable(name)} was bad already, and holds {weight.fault}"
            return NonFiniteError(message, module=call.name)

    what = "magnitude" if direction == "forward" else "gradient magnitude"
    message += f". The largest {what} that went in was {largest:.4g}"
    if direction == "backward":
        message += f" ({call.largest_input:.4g} in the forward pass)"
    if weights:
        message += f", its weights reach {max(weight.magnitude for weight in weights.values()):.4g}"
    message += f", and {dtype} ends at {torch.finfo(found.dtype).max:.5g}"
    if "loss" in place and found.fault == "NaN":
        message += ". A mean over no targets is NaN too: check that not every label is masked"
    return NonFiniteError(message, module=call.name)


def _weight_ranges(call: ModuleCall) -> Iterator[tuple[str, Range]]:
    """The weights that the call's own code is likely to have used: not those of its children, if it called any."""
    prefix = f"{call.name}." if call.name else ""
    for entry in inventory(call.module).parameters:
        is_own = call.last_child is None or "." not in entry.name
        if is_own and not (entry.packed or entry.unknown):
            yield prefix + entry.name, range_of(entry.local_weight)
    for name, buffer in call.module.named_buffers(recurse=False):
        values = range_of(buffer)
        # A buffer may be a mask. Running statistics are corrupted by the fault, and are not read while training.
        is_statistic = name.startswith("running_") and call.module.training
        if values.has_nan_or_inf and not is_statistic:
            yield prefix + name, values
