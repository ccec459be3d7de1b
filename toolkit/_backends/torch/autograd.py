"""Autograd's graph and engine, a tensor's version, and the norms of many gradients. This file imports torch.

Run on torch 2.6, 2.11, 2.13 and 2.14.
"""

from __future__ import annotations

import operator
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.hooks import RemovableHandle


class Node(Protocol):
    """A node of autograd's graph. torch's own annotations take `metadata` for a method."""

    metadata: dict[object, Any]
    next_functions: tuple[tuple[Node | None, int], ...]

    def name(self) -> str: ...
    def register_hook(self, hook: Callable[..., None]) -> RemovableHandle: ...
    def register_prehook(self, hook: Callable[[Sequence[Tensor | None]], None]) -> RemovableHandle: ...


class Context(Protocol):
    """The `ctx` of a custom function."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...
    def __getattr__(self, name: str) -> Any: ...
    def __setattr__(self, name: str, value: object) -> None: ...


running_node: Callable[[], Node | None] = torch._C._current_autograd_node  # type: ignore[assignment]
"""The node whose backward this thread is running, or None outside a backward pass."""
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
"""The number that this thread's next node will get. A custom function takes its own just before its forward."""

# A number for the backward pass that is running, which no other has; -1 outside one. It is torch's own function, with
# no Python around it, because a monitor calls it for every parameter in every step.
backward_pass_id: Callable[[], int] = torch._C._current_graph_task_id
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
"""A count of the tensor's changes in place. A tensor made in inference mode has none, and raises."""


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def node_of(tensor: Tensor) -> Node | None:
    return tensor.grad_fn  # type: ignore[return-value]


def number_of(node: Node) -> int:
    return node._sequence_nr()  # type: ignore[attr-defined, no-any-return]


def leaf_of(node: Node) -> Tensor | None:
    """The tensor into whose `.grad` this node accumulates, if it is such a node."""
    return getattr(node, "variable", None)


def nodes_behind(outputs: Iterable[object], first_number: int = 0) -> list[Node]:
    """The nodes that lead to the tensors among `outputs`, and were made from `first_number` on."""
    waiting = [node_of(output) for output in outputs if isinstance(output, Tensor)]
    found: dict[Node, None] = {}  # an ordered set
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and number_of(node) >= first_number:
            found[node] = None
            waiting += [earlier for earlier, _ in node.next_functions]
    return list(found)


def is_custom(node: Node | None) -> bool:
    """Whether this is the node of a `torch.autograd.Function`."""
    return isinstance(node, BackwardCFunction)


def is_compiled_graph(node: Node) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"


def in_custom_forward() -> bool:
    """Whether the forward of a custom function is running, which hides from its code whether gradients were on."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def in_checkpoint() -> bool:
    """Whether non-reentrant checkpointing is running its function, for the first time or again."""
    innermost_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    if innermost_hooks is not None:
        return innermost_hooks(True) is not None
    return any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame, _ in traceback.walk_stack(None))


def after_backward(function: Callable[[], None]) -> None:
    """From inside a backward pass, have `function` called at its end, when DDP and FSDP have reduced the gradients."""
    engine: Any = torch.autograd.Variable._execution_engine

    def finish() -> None:
        # Reentrant checkpointing runs a whole pass inside one node of the user's pass, which is the one to wait for.
        outer_node = torch._C._current_autograd_node()
        following = [] if outer_node is None else [node for node, _ in outer_node.next_functions if node is not None]
        if not following:
            function()
            return

        def resume(gradients: object) -> None:
            handle.remove()
            after_backward(function)

        handle = following[0].register_prehook(resume)

    # Callbacks run in the order that they were queued in. One that is queued by a callback comes after DDP's.
    engine.queue_callback(lambda: engine.queue_callback(finish))


def norms_of(tensors: list[Tensor]) -> tuple[Tensor, ...]:
    """The norm of each of many tensors of one dtype, in float32. On a GPU it takes a few kernels in all."""
    return torch._foreach_norm(tensors, 2, dtype=torch.float32)
