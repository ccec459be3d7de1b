"""Which inputs some outputs depend on.

The outputs are differentiated with respect to the inputs: the token embeddings, and the float tensors that the model is
called with. That answers for every input at once whether changing it would move them. Where there is no path, the
derivative is exactly 0 in any dtype, while really changing a token would move an MoE's other outputs by rounding. It
misses a dependence that has no gradient, such as one through `detach`.
"""

import contextlib
import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.linalg import vector_norm
from torch.nn import Module, functional

from toolkit._backends.torch.autograd import running_node
from toolkit._backends.torch.dispatch import Args, Kwargs, map_tensors
from toolkit._checking.data import Array
from toolkit._checking.observation import Observation, watching
from toolkit._checking.runner import Runner, examples_apart


class Source(NamedTuple):
    ids: Array | None  # None for a float input
    shape: torch.Size
    strength: Array  # the norm of the derivative, for each token or for each row


class Influence:
    """`chosen` marks positions of the observed output. `sources` has the inputs that any gradient reached."""

    def __init__(self, runner: Runner, observation: Observation, chosen: Array) -> None:
        self.sources: list[Source] = []
        self.arguments: list[torch.Size] = []  # the shapes of all the tensors that the model was called with
        self.dtype: torch.dtype | None = None  # of the output
        self._observation = observation
        self._chosen = functional.pad(torch.from_numpy(chosen.copy()), (observation.prefix, 0))
        self._calls = self._depth = 0
        self._output: tuple[GradientEdge, Tensor] | None = None  # with an empty tensor of its kind
        with examples_apart(), watching(runner, self._on_layer, self._on_tokens), contextlib.ExitStack() as undo:
            for module in runner.model.modules():
                if _keeps_statistics(module):
                    undo.callback(setattr, module, "training", module.training)
                    module.training = False
                undo.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                undo.enter_context(module.register_forward_hook(self._leave, always_call=True))
            runner.run(observation.batch, self._backward)

    def _enter(self, module: Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        self._depth += 1
        if self._depth > 1 or running_node() is not None or not torch.is_grad_enabled():
            return None
        return map_tensors(self._on_argument, args, kwargs)

    def _leave(self, module: Module, args: Args, output: object) -> None:
        """What the model does after its last layer counts too, such as a softmax over the wrong dimension."""
        self._depth -= 1
        if self._depth == 0 and isinstance(output, Tensor) and self._calls - 1 == self._observation.output:
            is_same = output.shape == self._observation.shapes[self._calls - 1] != (len(output), len(output))
            if is_same and output.requires_grad:
                self._output = get_gradient_edge(output), output.new_empty(0)

    def _on_argument(self, tensor: Tensor) -> Tensor:
        self.arguments.append(tensor.shape)
        is_input = tensor.is_floating_point() and tensor.ndim > 1 and tensor.layout is torch.strided
        return self._followed(tensor, None) if is_input and len(tensor) == len(self._chosen) else tensor

    def _on_tokens(self, ids: Tensor, table: Tensor, output: Tensor) -> Tensor:
        return self._followed(output, ids.cpu().numpy().copy())

    def _on_layer(self, output: Tensor) -> None:
        if self._calls == self._observation.output and output.requires_grad:
            self._output = get_gradient_edge(output), output.new_empty(0)
        self._calls += 1

    def _followed(self, tensor: Tensor, ids: Array | None) -> Tensor:
        followed = tensor + tensor.new_zeros((), requires_grad=True)  # no leaf, so the model may write to it
        followed.register_hook(functools.partial(self._on_gradient, ids))
        return followed

    def _on_gradient(self, ids: Array | None, gradient: Tensor | None) -> None:
        if gradient is not None and self.dtype is not None:  # not a derivative that the step itself takes
            strength = vector_norm(gradient.flatten(1 if ids is None else 2), dim=-1, dtype=torch.float32)
            self.sources.append(Source(ids, gradient.shape, strength.cpu().numpy()))

    def _backward(self, loss: Tensor) -> None:
        if self._output is not None and self._observation.output is not None:
            (edge, like), self._output = self._output, None
            self.dtype = like.dtype
            direction = like.new_zeros(self._observation.shapes[self._observation.output])
            chosen = self._chosen.reshape(direction.shape[:-1]).to(like.device)
            direction[chosen] = like.new_empty(direction.shape[-1]).normal_()
            torch.autograd.backward([edge], [direction])


def _keeps_statistics(module: Module) -> bool:
    """Whether it may be a batch norm written by hand. torch's own keep their mode: they may have no statistics yet."""
    return bool(list(module.buffers())) and not list(module.children()) and not hasattr(module, "track_running_stats")
