"""The insides of autograd: a tensor's version, the end of a backward pass, and the norms of many gradients.

Run on torch 2.6, 2.11, 2.13 and 2.14.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# A number for the backward pass that is running, which no other has; -1 outside one. It is torch's own function, with
# no Python around it, because a monitor calls it for every parameter in every step.
backward_pass_id: Callable[[], int] = torch._C._current_graph_task_id


def version_of(tensor: Tensor) -> int:
    """A count of the tensor's changes in place. A tensor made in inference mode has none, and raises."""
    return tensor._version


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


def by_device_and_dtype(tensors: list[Tensor]) -> list[tuple[list[Tensor], list[int]]]:
    """Tensors in groups, each with their positions in the list, as `clip_grad_norm_` groups them."""
    group: Any = torch._C._group_tensors_by_device_and_dtype
    return [(members, positions) for (members,), positions in group([tensors], True).values()]


def norms_of(tensors: list[Tensor]) -> tuple[Tensor, ...]:
    """The norm of each of many tensors of one dtype, in float32. On a GPU it takes a few kernels in all."""
    return torch._foreach_norm(tensors, 2, dtype=torch.float32)
