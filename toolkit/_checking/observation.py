"""One forward and backward pass, watched to learn what the user's loss really trains.

The first layer that a gradient reaches is the output that the loss reads. For a softmax loss, the gradient of the
logits is a multiple of `p - onehot(target)`, so each position's target can be read from it, wherever the labels were
shifted or masked. A fused head never makes its logits. There the gradient of the hidden state is a multiple of
`p @ W - W[target]`, and the target is the row of `W` that gives this direction. A loss of any other form leaves the
targets unknown, and the checks that need them are skipped.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn import Linear, Module

from toolkit._backends.torch.autograd import running_node
from toolkit._base.imports import transformers_in
from toolkit._checking.data import Array
from toolkit._checking.runner import Runner

UNTRAINED, UNKNOWN = -100, -1  # in place of a target
_WIDEST_HIDDEN = 8192  # of a wider output only some positions are kept, since logits are much of a step's memory
_DECODED_POSITIONS = 32


class Tokens(NamedTuple):
    """One lookup of token ids."""

    ids: Array
    table: Tensor


class Observation:
    def __init__(self, runner: Runner, batch: object, backward: Callable[[Tensor], None]) -> None:
        self.batch = batch
        self.tokens: list[Tokens] = []
        self.output: int | None = None  # which of the layers' calls the loss reads
        self.shapes: list[torch.Size] = []  # of what each call returned
        self.targets: Array = np.empty((0, 0), int)  # for each position of that output
        self.prefix = 0  # positions before the tokens, such as prompt tuning's, which `targets` leaves out
        self.classes = 0
        self.entropy: float | None = None  # the mean cross-entropy of the targets, at some positions
        self._head = head_of(runner.model)
        self._latest: deque[tuple[int, int, Tensor]] = deque(maxlen=4)  # (call, stride, values)
        self._is_backward = False  # a step may take derivatives of its own before, as for a gradient penalty

        def watched_backward(loss: Tensor) -> None:
            self._is_backward = True
            backward(loss)

        with watching(runner, self._on_layer, self._on_tokens):
            self.loss = runner.run(batch, watched_backward)
        self.cross_entropies = runner.cross_entropies
        self._latest.clear()

    def _on_tokens(self, ids: Tensor, table: Tensor, output: Tensor) -> Tensor:
        self.tokens.append(Tokens(ids.cpu().numpy().copy(), table))
        return output

    def _on_layer(self, output: Tensor) -> None:
        call, stride = len(self.shapes), 17 if output.shape[-1] > _WIDEST_HIDDEN and output.ndim < 4 else 1
        values = output.detach() if stride == 1 else output.detach().flatten(0, -2)[::stride].clone()
        self.shapes.append(output.shape)
        self._latest.append((call, stride, values))
        if output.requires_grad:
            output.register_hook(functools.partial(self._on_gradient, call))

    def _on_gradient(self, call: int, gradient: Tensor | None) -> None:
        if self.output is not None or gradient is None or not self._is_backward:
            return
        self.output, shape = call, gradient.shape[:-1]
        gradient = gradient.flatten(0, -2)
        targets, self.classes = _read_targets(gradient), gradient.shape[1]
        for _, stride, values in (latest for latest in self._latest if latest[0] == call and len(shape) < 3):
            self._decode(targets[::stride], gradient[::stride], values.flatten(0, -2))
        self._latest.clear()
        self.targets = targets.view(shape).cpu().numpy()
        if len(shape) == 1:  # positions may have been flattened into rows
            shapes = [tokens.ids.shape for tokens in self.tokens if tokens.ids.size == self.targets.size]
            self.targets = self.targets.reshape(shapes[-1] if shapes else (-1, 1))
        elif len(shape) == 2 and self.tokens and all(tokens.ids.shape[1] < shape[1] for tokens in self.tokens):
            ids = self.tokens[0].ids
            if shift_between(ids, self.targets[:, -ids.shape[1] :]) is not None:
                self.prefix = shape[1] - ids.shape[1]
                self.targets = self.targets[:, self.prefix :]

    def _decode(self, targets: Tensor, gradient: Tensor, values: Tensor) -> None:
        """Fill in the targets if `values` are hidden states, and measure the cross-entropy."""
        trained = (targets != UNTRAINED).nonzero()[:, 0]
        chosen = trained[:: 1 + len(trained) // _DECODED_POSITIONS]
        logits = values[chosen].float()
        weight = getattr(self._head, "weight", self.tokens[-1].table if self.tokens else None)
        is_hidden = isinstance(weight, Tensor) and weight.is_floating_point() and weight.shape[1:] == values.shape[1:]
        if weight is not None and is_hidden and (targets == UNKNOWN).sum() > len(trained) / 2:
            weight, self.classes = weight.detach(), len(weight)
            logits = (logits.to(weight) @ weight.T).float()
            targets[trained] = UNKNOWN
            targets[chosen] = _targets_behind(gradient[chosen], logits, weight).to(targets)
        known = targets[chosen].to(logits.device)
        if (known >= 0).any():
            self.entropy = float(-logits.log_softmax(1).gather(1, known.clamp(min=0)[:, None])[known >= 0].mean())


def shift_between(ids: Array, targets: Array) -> int | None:
    """How far ahead of its own token each position's target lies: 1 in a language model."""
    for shift in (1, 0, 2, -1, 3) if ids.shape == targets.shape else ():
        source = np.arange(ids.shape[1]) + shift
        is_compared = (targets > UNKNOWN) & (source >= 0) & (source < ids.shape[1])
        is_equal = (np.roll(ids, -shift, axis=1) == targets)[is_compared]
        if len(is_equal) >= 4 and is_equal.mean() >= (0.8 if shift == 1 else 0.95):
            return shift
    return None


def head_of(model: Module) -> Module | None:
    """The output embedding of a transformers model."""
    return next((inner.get_output_embeddings() for inner in transformers_in(model)), None)


@contextlib.contextmanager
def watching(
    runner: Runner,
    on_layer: Callable[[Tensor], None],
    on_tokens: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
) -> Iterator[None]:
    """A block that reports each output of an innermost layer with weights, and each lookup of tokens."""

    def after(layer: Module, args: object, output: object) -> None:
        if isinstance(output, Tensor) and output.ndim > 1 and torch.is_grad_enabled() and running_node() is None:
            is_similarity = output.shape == (len(output), len(output)) and not isinstance(layer, Linear)
            if output.numel() and not is_similarity:
                on_layer(output)

    runner.on_embedding = lambda ids, table, output: (
        on_tokens(ids, table, output) if on_tokens and _are_tokens(ids) else output
    )
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, runner, "on_embedding", None)
        for module in runner.model.modules():
            if not any(True for _ in module.children()) and any(True for _ in module.parameters()):
                undo.enter_context(module.register_forward_hook(after))
        yield


def _are_tokens(ids: Tensor) -> bool:
    """Not positions or token types, which count up from about 0, nor relative positions, which repeat diagonally."""
    if ids.ndim != 2 or ids.shape[1] < 2:
        return False
    counts_up = (ids.diff() == 0) | (ids.diff() == 1) | (ids[:, 1:] == ids.min())
    is_relative = len(ids) > 1 and torch.equal(ids[1:, 1:], ids[:-1, :-1])
    return not (is_relative or (counts_up.all() and ids.min() <= 2))


def _read_targets(gradient: Tensor) -> Tensor:
    """The gradient of a softmax loss sums to 0, and one entry stands against the rest. DPO gives it either sign."""
    (lowest, first), (highest, last) = gradient.min(1), gradient.max(1)
    total = vector_norm(gradient, 1, dim=1)
    is_one_hot = (torch.maximum(-lowest, highest) > 0.2 * total) & (gradient.sum(1).abs() < 0.05 * total)
    targets = torch.where(highest > -1.05 * lowest, last, first)
    return targets.masked_fill(~is_one_hot, UNKNOWN).masked_fill(total == 0, UNTRAINED)


def _targets_behind(gradient: Tensor, logits: Tensor, weight: Tensor) -> Tensor:
    probabilities = logits.softmax(1)
    mean = probabilities.to(weight) @ weight
    direction = (gradient.float() / vector_norm(gradient.float(), dim=1, keepdim=True)).to(weight)
    # The cosine between the gradient and `mean - weight[row]` for every row, without making those differences.
    products = (direction * mean).sum(1, keepdim=True).float() - (direction @ weight.T).float()
    squares = (
        mean.float().square().sum(1, keepdim=True) - 2 * (mean @ weight.T) + vector_norm(weight, dim=1).float() ** 2
    )
    cosine, rows = (products.abs() / squares.clamp(min=1e-12).sqrt()).max(1)
    is_clear = (cosine > 0.95) & (probabilities.amax(1) < 0.9)  # near 1, rounding decides
    return torch.where(is_clear, rows, UNKNOWN)
