"""Running one layer of each kind, so that a step costs the same however deep the model is.

The model keeps all its layers and runs its own loop over them. A call to a layer is skipped, and hands its input on,
when an earlier call is known to have done the same work: the two layers have the same structure, the same values in
every attribute that the earlier one read, and the same arguments but for the output of the layer before. So dense and
mixture layers, two kinds of window, or frozen and trained layers are told apart with no knowledge of any architecture.

The first layer of a stack and the last of each structure always run, since tensors that all layers share begin or end
their lives there. A listener hears when each layer's pass begins, and repeats for a skipped layer what it measured of
the one that stands for it.
"""

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from toolkit._backends.torch.dispatch import is_inside_checkpoint, tree_flatten, tree_unflatten
from toolkit._backends.torch.nn import count_forward_hooks
from toolkit._tracing.layers import (
    Settings,
    has_settings,
    includes_index,
    layout,
    noting_settings,
    overriding,
    stacks_in,
    structure,
)
from toolkit.errors import UnsupportedModelError

_Result = TypeVar("_Result")


@dataclass(frozen=True, eq=False)
class Visit:
    """One call to a layer."""

    layer: Module
    like: "Visit | None" = None  # if the call was skipped, the one that stands for it


class Span(NamedTuple):
    """The stretch of a step that is spent in one layer."""

    visit: Visit
    backward: bool


class CannotFoldError(UnsupportedModelError):
    """What was measured of one layer turned out not to hold for those that were skipped."""


class _Argument(NamedTuple):
    place: int  # among the flattened arguments
    replaced: bool  # the layer returns a new tensor like it, and not the argument itself


class _Unavailable:
    """Stands for a by-product of a skipped layer, such as attention weights. Any use fails, and all layers are run."""


class _Example(NamedTuple):
    """A call that ran, and what it takes to stand in for others."""

    visit: Visit
    settings: Settings
    outputs: list[_Argument | _Unavailable | None]
    nesting: Any


class Folding:
    """The observer that announces layers to `listener` and, if `skip`, skips repeats. It goes last among observers.

    The listener is called with each `Span` as it begins, and with None as it ends. `merged` are the layers that
    `merge_equal_layers` put in several places.
    """

    def __init__(
        self, model: Module, listener: Callable[[Span | None], None], *, skip: bool, merged: Collection[Module] = ()
    ) -> None:
        self.visits: list[Visit] = []
        self._merged = merged
        self._have_run: set[Module] = set()
        self._listener = listener
        self._stacks = list(stacks_in(model))
        self._structures = _repeatable_layers(self._stacks) if skip else {}
        self._examples: dict[Hashable, list[_Example]] = defaultdict(list)
        self._hook_counts: dict[Module, int] = {}
        self._span: Span | None = None
        self._in_backward = False
        # Tensors are known by weak references, so that watching does not keep them in memory.
        self._last_outputs = WeakIdKeyDictionary()  # the position of each layer's output that the last layer returned
        self._identities = WeakIdKeyDictionary()
        self._numbers = itertools.count()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._hook_counts = {layer: _inner_hooks(layer) for layer in self._structures}
        with overriding([layer for stack in self._stacks for layer in stack], "__call__", self._call):
            yield
        self._announce(None)

    def begin_backward(self) -> None:
        self._in_backward = True

    def _announce(self, span: Span | None) -> None:
        if span != self._span:
            self._span = span
            self._listener(span)

    def _call(self, original: Callable[..., Any], layer: Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._in_backward or self._span is not None:  # a recomputation, or one layer that calls another
            return original(layer, *args, **kwargs)
        arguments, nesting = tree_flatten((args, kwargs))
        kind = self._kind_of_call(layer, arguments, nesting)
        example = next((other for other in self._examples.get(kind, ()) if has_settings(layer, other.settings)), None)
        visit = Visit(layer, example.visit if example else None)
        self.visits.append(visit)
        self._announce(Span(visit, backward=False))
        if layer in self._merged:
            self._check_merged(layer, example)

        if example is not None:
            output = _call_with_hooks_only(layer, _handed_on(example, arguments), args, kwargs)
        elif kind is None:
            output = original(layer, *args, **kwargs)
        else:
            attributes_before = _attribute_identities(layer)
            with noting_settings(layer) as settings:
                output = original(layer, *args, **kwargs)
            # A layer that leaves something behind on itself, such as an auxiliary loss, has to run.
            if _attribute_identities(layer) == attributes_before:
                self._keep_example(kind, visit, settings, arguments, output)

        self._follow(visit, arguments, tree_flatten(output)[0])
        self._announce(None)
        return output

    def _check_merged(self, layer: Module, example: _Example | None) -> None:
        if example is None and layer in self._have_run:
            raise CannotFoldError("layers that look equal have to run one by one")
        if example is not None and includes_index(example.settings):
            raise CannotFoldError("layers that look equal act on their indices")
        if example is None:
            self._have_run.add(layer)

    def _kind_of_call(self, layer: Module, arguments: list[Any], nesting: Any) -> Hashable:
        """What calls that do the same work have in common, or None if this one must run and can stand for no other."""
        if layer not in self._structures or is_inside_checkpoint():
            return None
        if _inner_hooks(layer) != self._hook_counts[layer]:  # the model has just asked for its routers' logits, say
            return None
        described: list[Any] = []
        for value in arguments:
            if not isinstance(value, Tensor):
                described.append((type(value), value if isinstance(value, int | float | str) else id(value)))
            elif value in self._last_outputs:
                described.append((self._last_outputs[value], layout(value)))
            else:
                described.append(self._identities.setdefault(value, next(self._numbers)))
        return self._structures[layer], str(nesting), torch.is_grad_enabled(), *described

    def _keep_example(
        self, kind: Hashable, visit: Visit, settings: Settings, arguments: list[Any], output: Any
    ) -> None:
        """Keep the call as an example if it returned something like what the layer before gave it."""
        indices = {id(value): index for index, value in enumerate(arguments) if isinstance(value, Tensor)}
        received = {position: indices.get(id(tensor)) for tensor, position in self._last_outputs.items()}
        values, nesting = tree_flatten(output)
        outputs: list[_Argument | _Unavailable | None] = []
        for position, value in enumerate(values):
            index = received.get(position)
            if value is None:
                outputs.append(None)
            elif id(value) in indices:
                outputs.append(_Argument(indices[id(value)], replaced=False))
            elif index is not None and isinstance(value, Tensor) and layout(value) == layout(arguments[index]):
                outputs.append(_Argument(index, replaced=True))
            elif isinstance(value, Tensor):
                outputs.append(_Unavailable())
            else:
                return
        if any(isinstance(source, _Argument) and source.replaced for source in outputs):
            self._examples[kind].append(_Example(visit, settings, outputs, nesting))

    def _follow(self, visit: Visit, arguments: list[Any], outputs: list[Any]) -> None:
        """Remember the layer's new outputs, and have autograd announce when it enters and leaves the layer."""
        span = Span(visit, backward=True)

        def leave(_: object) -> None:
            if self._span == span:
                self._announce(None)

        inputs = {id(value): value for value in arguments if isinstance(value, Tensor)}
        for tensor in inputs.values():
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(leave)
        received = set(map(id, self._last_outputs))
        self._last_outputs.clear()
        for position, value in enumerate(outputs):
            if id(value) in received:  # an earlier layer's output, passed along as it is
                self._last_outputs[value] = position
            elif isinstance(value, Tensor) and id(value) not in inputs:
                self._last_outputs[value] = position
                if value.grad_fn is not None:
                    get_gradient_edge(value).node.register_prehook(lambda _: self._announce(span))


def folded_if_possible(trace: Callable[[bool], _Result]) -> _Result:
    """`trace(skip=True)`; or if the model cannot do without some of its layers, `trace(skip=False)`."""
    with contextlib.suppress(UnsupportedModelError):
        return trace(True)
    return trace(False)


def _repeatable_layers(stacks: list[list[Module]]) -> dict[Module, int]:
    """The layers that may be skipped or stand for others, each with a number for its stack and structure."""
    uses = Counter(id(parameter) for stack in stacks for layer in stack for parameter in layer.parameters())
    numbers = {}
    next_number = itertools.count()
    for stack in stacks:
        by_structure = defaultdict(list)
        for layer in stack:
            by_structure[structure(layer)].append(layer)
        for layers in by_structure.values():
            number = next(next_number)
            for layer in layers[:-1]:
                shares_weights = any(uses[id(parameter)] > 1 for parameter in layer.parameters())
                if layer is not stack[0] and not shares_weights and not _inner_hooks(layer):
                    numbers[layer] = number
    return numbers


def _inner_hooks(layer: Module) -> int:
    return sum(count_forward_hooks(module) for module in layer.modules()) - count_forward_hooks(layer)


def _attribute_identities(layer: Module) -> list[int]:
    return [id(value) for module in layer.modules() for value in vars(module).values()]


class _HandOn(torch.autograd.Function):
    """The same memory as a new tensor with a node of its own in the graph."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _handed_on(example: _Example, arguments: list[Any]) -> Any:
    values: list[Any] = []
    for source in example.outputs:
        if isinstance(source, _Argument):
            value = arguments[source.place]
            values.append(_HandOn.apply(value) if source.replaced else value)
        else:
            values.append(source)
    return tree_unflatten(values, example.nesting)


def _call_with_hooks_only(layer: Module, output: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the layer's hooks around a given output. transformers collects hidden states with such hooks."""
    state = vars(layer)
    before = dict(state)
    state["forward"] = lambda *_, **__: output
    try:
        return Module.__call__(layer, *args, **kwargs)
    finally:
        del state["forward"]
        state.update(before)
