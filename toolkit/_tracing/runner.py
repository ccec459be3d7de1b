"""Running one forward and backward pass for observers to watch.

A live model runs where it is, inside `sandbox.preserved_state`. A config or a sharded model is replaced by a stand-in
on the meta device, where two dispatch modes help: `KnownValues` supplies the values that models branch on, and
`RememberedShapes` saves time. Observers are entered last, so they see the model's operators and not those modes' own.
A stand-in whose tensors are phantoms runs in the same way, but with the kernels and the autocast of a real CPU.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn import Module

from toolkit._backends.deepspeed import Zero2Shard
from toolkit._backends.torch.dispatch import tree_leaves, tree_map_only
from toolkit._backends.transformers import autocast_allowed_on_meta
from toolkit._backends.wrappers import COMPILED, DATA_PARALLEL, unwrapped
from toolkit._base.text import printable
from toolkit._inventory import Inventory, inventory
from toolkit._tracing.calls import Call
from toolkit._tracing.meta_models import StandIn, build_from_values, unsharded_twin
from toolkit._tracing.meta_shapes import RememberedShapes
from toolkit._tracing.meta_values import KnownValues
from toolkit._tracing.phantoms import Phantom, PhantomsOnly
from toolkit._tracing.sandbox import preserved_state
from toolkit.errors import ToolkitError, UnsupportedModelError


class Observer(Protocol):
    def watching(self) -> contextlib.AbstractContextManager[object]:
        """A block that spans the forward and the backward pass."""

    def begin_backward(self) -> None:
        """Called between the two."""


@torch.inference_mode(False)
def prepare(subject: Module | dict[str, Any], stand_in: StandIn) -> tuple[Module, Inventory]:
    """A model that this process can run alone, and the inventory of the one that `subject` is or describes."""
    if isinstance(subject, dict):
        with explained(f"build a {subject['model_type']} model from this config", "Pass a live model instead"):
            subject = build_from_values(subject, stand_in)
    if any(map(torch.nn.parameter.is_lazy, subject.parameters())):
        raise UnsupportedModelError("tracing would initialise the model's lazy layers; run one forward pass first")
    found = inventory(subject)
    # ZeRO-1 and ZeRO-2 shard only gradients and optimizer state, so each rank has all the weights.
    if any(entry.shard and not isinstance(entry.shard, Zero2Shard) for entry in found.parameters):
        return unsharded_twin(subject, found, stand_in), found
    return unwrapped(subject, (DATA_PARALLEL, COMPILED)), found


def is_on_meta(model: Module) -> bool:
    tensors: list[Tensor] = [*model.parameters()] or [*model.buffers()]
    return bool(tensors) and all(tensor.is_meta for tensor in tensors)


def call_model(model: Module, call: Call) -> Any:
    return model(*call.args, **call.kwargs)


@torch.inference_mode(False)
@torch.enable_grad()
def run_step(
    model: Module,
    call: Call,
    observers: Sequence[Observer],
    *,
    made_up: bool = False,
    training: bool = True,
    forward: Callable[[Module, Call], Any] = call_model,
) -> None:
    """Run a prepared model forward and backward, or unless `training`, forward in eval mode.

    `made_up` says that the call is ours and not the user's. `forward` may add autocast, or a loss of its own.
    """
    devices = [tensor.device for tensor in (*model.parameters(), *model.buffers())]
    device = devices[0] if devices else torch.device("cpu")
    on_meta = is_on_meta(model)
    on_phantoms = isinstance(next(model.parameters(), None), Phantom)

    def copy_input(tensor: Tensor) -> Tensor:
        """A copy that the model may overwrite, and through which no gradient reaches the caller's tensor."""
        copied = tensor.detach().clone()
        if on_meta or made_up:
            copied = copied.to(device)
        if (on_meta or on_phantoms) and tensor.is_floating_point():
            copied = copied.to(next(model.parameters(), tensor).dtype)
        # Autograd forbids writing to a leaf that requires gradients, but not to its clone.
        return copied.requires_grad_().clone() if tensor.requires_grad else copied

    attempt = f"run {type(model).__name__}"
    advice = (
        "If it needs other inputs than those that were made up, pass inputs="
        if made_up
        else "Check that model(inputs) works"
    )
    contexts: list[contextlib.AbstractContextManager[object]] = [
        preserved_state(model, on_meta=on_meta, training=training)
    ]
    if on_meta:
        attempt += " on the meta device"
        advice += "; if it reads the values of activations, pass a live model with real weights"
        contexts += [autocast_allowed_on_meta(model), RememberedShapes(), KnownValues()]
    elif on_phantoms:
        attempt += " without memory"
        advice += "; if it reads the values of activations, only a real step under measure_memory can tell"
        contexts += [RememberedShapes(), KnownValues(), PhantomsOnly()]
    contexts += [observer.watching() for observer in observers]

    with explained(attempt, advice), contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        copied_call = Call(*tree_map_only(Tensor, copy_input, tuple(call)))
        if not training:
            with torch.no_grad():
                forward(model, copied_call)
            return
        roots = _backward_roots(forward(model, copied_call))
        for observer in observers:
            observer.begin_backward()
        if roots:
            # Given tensors, `backward` would step out of an observer's function mode, and recompute without it.
            edges = [get_gradient_edge(root) for root in roots]
            torch.autograd.backward(edges, [torch.ones_like(root) for root in roots])


def _backward_roots(output: Any) -> list[Tensor]:
    """What training would differentiate: the loss, or else the logits, or else all that the model returns."""
    for name in ("loss", "logits"):
        value = output.get(name) if isinstance(output, dict) else getattr(output, name, None)
        if isinstance(value, Tensor) and value.requires_grad:
            return [value]
    values = []
    for leaf in tree_leaves(output):
        if isinstance(leaf, Tensor):
            values.append(leaf)
        else:  # torch does not look inside a dataclass, a namespace or a dict of the user's own class
            values += tree_leaves(dict(leaf if isinstance(leaf, dict) else getattr(leaf, "__dict__", {})))
    return [value for value in values if isinstance(value, Tensor) and value.requires_grad]


@contextlib.contextmanager
def explained(attempt: str, advice: str) -> Iterator[None]:
    """Turn whatever another library raises in the block into an `UnsupportedModelError`."""
    try:
        yield
    except (ToolkitError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a model's own code can raise anything
        cause = printable(" ".join(str(error).split()))[:300]
        raise UnsupportedModelError(f"could not {attempt} ({type(error).__name__}: {cause}). {advice}") from error
