"""Layer folding: run one layer of each kind, so that a trace costs the same however deep the model is.

**Share.** Layers with the same structure and the same attributes are replaced by one module, which then fills several
places in its stack. Every later walk over the model, such as peft's, meets it once. So dense and MoE layers, two kinds
of window, or frozen and trained layers are told apart with no knowledge of any architecture. The first layer of a
stack, the first that is trained and the last of each structure stay themselves, since tensors that all layers use
begin or end their lives there.

**Skip.** The model runs its own loop over its layers. In each pass, the first call of a shared module runs. Each later
one only hands its input on, through a node of its own, so that autograd still visits every place in order.

**Repeat.** Afterwards, each skipped call is given the records of the call that ran.

Anything that shows that a skipped layer would have done something else raises `CannotFoldError`, and the step is then
traced again with every layer: the layer reads its index, or gets other arguments, or leaves a value on itself; the
model uses a by-product such as attention weights, or calls some layers more often than others; or the repeated
allocations do not balance.
"""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from types import MethodType
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from toolkit._backends.torch.autograd import Context, in_checkpoint, node_of
from toolkit._backends.torch.dispatch import Args, Function, Kwargs, tree_flatten, tree_leaves, tree_unflatten
from toolkit._backends.torch.module_copies import MODULE_ATTRIBUTES
from toolkit._backends.torch.nn import forward_hooks, own_children
from toolkit._backends.wrappers import modules_by_prefix
from toolkit._base.imports import is_config
from toolkit._inventory.stacks import layout, stacks_in, structure
from toolkit._runs.sizes import Stage, TensorSpec
from toolkit._tracing.allocations import Change, Event
from toolkit._tracing.isolation.values import forget
from toolkit._tracing.trace import OpRecord, Segment
from toolkit.errors import UnsupportedModelError

_Attributes = dict[tuple[int, str], object]  # by the position of their module in `layer.modules()`, and their name


class CannotFoldError(UnsupportedModelError):
    """What was traced of one layer does not hold for those that were skipped."""


class _Unavailable:
    """Stands for what differs among the layers that share a module: an index, or a skipped layer's by-product."""

    __slots__ = ()

    def _refuse(self, *_: object) -> NoReturn:
        raise CannotFoldError("the model uses a value that differs among identical layers")

    __eq__ = __hash__ = __bool__ = __str__ = __format__ = _refuse  # any other use fails by itself


class _Index(_Unavailable):
    """The indices of the layers that share a module. `if self.index == 0` has an answer as long as they all agree."""

    __slots__ = ("values",)

    def __init__(self, values: list[object]) -> None:
        self.values = values

    def __eq__(self, other: object) -> bool:  # type: ignore[override]
        return self._refuse() if other in self.values else False


# Share


def share_identical_layers(model: Module) -> set[Module]:
    """Returns the modules that now fill several places."""
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    uses = Counter(id(tensor) for _, tensor in tensors)
    shared: set[Module] = set()
    for stack in list(stacks_in(model)):
        first_trained = next((layer for layer in stack if any(p.requires_grad for p in layer.parameters())), None)
        by_structure: dict[Hashable, dict[str, Module]] = defaultdict(dict)
        for name, layer in list(zip(own_children(stack), stack, strict=True))[1:]:
            is_tied = any(uses[id(tensor)] > 1 for tensor in (*layer.parameters(), *layer.buffers()))
            if layer is not first_trained and not is_tied and not _count_inner_hooks(layer):
                by_structure[structure(layer)][name] = layer
        for layers in by_structure.values():
            shared |= _share(stack, dict(list(layers.items())[:-1]))
    return shared


def _share(stack: Module, layers: dict[str, Module]) -> set[Module]:
    """Share one module among those of `layers`, all of one structure, whose attributes are the same."""
    attributes = {layer: _attributes(layer) for layer in layers.values()}
    indices = _indices_among(list(attributes.values()))
    kinds: dict[Module, object] = {}
    shared: dict[Module, list[Module]] = {}  # each with the layers that it stands for
    for name, layer in layers.items():
        settings = {key: value for key, value in attributes[layer].items() if key not in indices}, forward_hooks(layer)
        same = next((other for other, its_settings in kinds.items() if _is_same(settings, its_settings)), None)
        if same is None:
            kinds[layer] = settings
        else:
            setattr(stack, name, same)
            shared.setdefault(same, [same]).append(layer)
    for layer, places in shared.items():
        modules = list(layer.modules())
        for position, name in indices:
            # Most layers know their index, but few act on it.
            vars(modules[position])[name] = _Index([attributes[other].get((position, name)) for other in places])
        for tensor in (*layer.buffers(), *(value for value in attributes[layer].values() if isinstance(value, Tensor))):
            forget(tensor)
    return set(shared)


def _attributes(layer: Module) -> _Attributes:
    return {
        (position, name): value
        for position, module in enumerate(layer.modules())
        for name, value in vars(module).items()
        if name not in MODULE_ATTRIBUTES
    }


def _indices_among(layers: list[_Attributes]) -> set[tuple[int, str]]:
    """The attributes that are another number or name in every layer. peft keeps the name in a dict."""
    candidates = [key for key, value in layers[0].items() if type(value) in (int, str, dict)] if len(layers) > 1 else []
    return {key for key in candidates if len({str(attributes.get(key)) for attributes in layers}) == len(layers)}


def _is_same(first: object, second: object) -> bool:
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    parts = _parts_of(first), _parts_of(second)
    if parts[0] is not None and parts[1] is not None:
        return len(parts[0]) == len(parts[1]) and all(map(_is_same, parts[0], parts[1]))
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return layout(first) == layout(second)
    is_value = isinstance(first, int | float | str | set | frozenset) or is_config(first)
    return is_value and bool(first == second)


def _parts_of(value: object) -> list[object] | None:
    if isinstance(value, dict | list | tuple):
        return [*value, *value.values()] if isinstance(value, dict) else [*value]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__]
    if isinstance(value, Module):  # one that is kept out of the tree, such as the wrapper of a kernel
        return [structure(value), *(item for item in _attributes(value).values() if not isinstance(item, Module))]
    return None


def _count_inner_hooks(layer: Module) -> int:
    return sum(len(forward_hooks(module)) for module in layer.modules() if module is not layer)


@contextlib.contextmanager
def first_indices(model: Module) -> Iterator[dict[object, int]]:
    """A block in which each shared layer has the index of its first place, as a KV cache needs.

    Its value says how many layers each of those indices stands for. Any other use of an index shows in training.
    """
    hidden = [
        (vars(module), name, value)
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, _Index)
    ]
    for state, name, index in hidden:
        state[name] = index.values[0]
    yield {index.values[0]: len(index.values) for _, _, index in hidden if isinstance(index.values[0], int)}
    for state, name, index in hidden:
        state[name] = index


def layer_names(model: Module) -> dict[Module, list[str]]:
    """Each layer in the model's stacks, with the dotted names of the places that it fills."""
    stacks = set(stacks_in(model))
    names = defaultdict(list)
    for prefix, stack in modules_by_prefix(model, stop_at=stacks):
        if stack in stacks:
            for key, layer in zip(own_children(stack), stack, strict=True):
                names[layer].append(prefix + key)
    return names


# Skip


@dataclass(frozen=True, eq=False)
class LayerCall:
    name: str
    like: "LayerCall | None" = None  # if the call was skipped, the one that ran in its place


class LayerPass(NamedTuple):
    call: LayerCall
    backward: bool


class _Argument(NamedTuple):
    position: int  # among the flattened arguments
    is_replaced: bool  # the layer returns a new tensor like it, and not the argument itself


class _Example(NamedTuple):
    """The call of a shared module that ran, and what it takes to skip the others."""

    call: LayerCall
    arguments: Hashable
    outputs: list[_Argument | _Unavailable | None]
    nesting: object


class LayerSkipper:
    """Takes over the layers' calls in a model's copy. `announce` is told as each pass of a layer begins or ends."""

    def __init__(self, model: Module, shared: Collection[Module], announce: Callable[[LayerPass | None], None]) -> None:
        self.calls: list[LayerCall] = []
        self._names = layer_names(model)
        self._hook_counts = {layer: _count_inner_hooks(layer) for layer in shared}
        self._listener = announce
        self._call_counts: Counter[Module] = Counter()
        self._examples: dict[Module, _Example] = {}
        self._running: LayerPass | None = None
        self.in_backward = False
        # Tensors are known by weak references, so that watching does not keep them in memory.
        self._last_outputs = WeakIdKeyDictionary()  # the position of each output of the layer that returned last
        self._identities = WeakIdKeyDictionary()
        # Checkpointing wraps a layer's `__call__`, and Python looks that up on the class.
        subclasses = {kind: _with_call(kind, self._call) for kind in set(map(type, self._names))}
        for layer in self._names:
            object.__setattr__(layer, "__class__", subclasses[type(layer)])

    def check_passes(self) -> None:
        if any(self._call_counts[layer] % len(self._names[layer]) for layer in self._hook_counts):
            raise CannotFoldError("the model does not call each of its layers once in a pass")

    def _announce(self, running: LayerPass | None) -> None:
        if running != self._running:
            self._running = running
            self._listener(running)

    def _call(self, original: Function, layer: Module, args: Args, kwargs: Kwargs) -> object:
        if self.in_backward:  # a recomputation
            return original(layer, *args, **kwargs)
        is_shared = layer in self._hook_counts
        if is_shared and (self._running or in_checkpoint() or _count_inner_hooks(layer) != self._hook_counts[layer]):
            raise CannotFoldError("a layer is called by another or in a checkpoint, or the model has just hooked it")
        if self._running:
            return original(layer, *args, **kwargs)
        place = self._call_counts[layer] % len(self._names[layer])
        example = self._examples.get(layer) if place else None
        call = LayerCall(self._names[layer][place], example and example.call)
        self._call_counts[layer] += 1
        self.calls.append(call)
        self._announce(LayerPass(call, backward=False))

        arguments, nesting = tree_flatten((args, kwargs))
        if not is_shared:
            output = original(layer, *args, **kwargs)
        elif example is None:
            signature, before = self._signature(arguments, nesting), list(map(id, _attributes(layer).values()))
            output = original(layer, *args, **kwargs)
            if list(map(id, _attributes(layer).values())) != before:
                raise CannotFoldError("a layer leaves a value on itself, such as an auxiliary loss")
            values, output_nesting = tree_flatten(output)
            self._examples[layer] = _Example(call, signature, self._sources(values, arguments), output_nesting)
        elif self._signature(arguments, nesting) == example.arguments:
            output = _call_with_hooks_only(layer, _handed_on(example, arguments), args, kwargs)
        else:
            raise CannotFoldError("identical layers get different arguments")

        self._follow(call, arguments, tree_leaves(output))
        self._announce(None)
        return output

    def _signature(self, arguments: list[object], nesting: object) -> Hashable:
        """What calls that do the same work have in common: all but the output of the layer before."""
        described: list[Hashable] = []
        for value in arguments:
            if not isinstance(value, Tensor):
                described.append((type(value), value if type(value) in (bool, int, float, str) else id(value)))
            elif value in self._last_outputs:
                described.append((self._last_outputs[value], layout(value)))
            else:
                described.append(self._identities.setdefault(value, object()))
        return str(nesting), torch.is_grad_enabled(), *described

    def _sources(self, outputs: list[object], arguments: list[object]) -> list[_Argument | _Unavailable | None]:
        """For each output of a layer, the argument that a skipped call can return in its place."""
        positions = {id(value): position for position, value in enumerate(arguments) if isinstance(value, Tensor)}
        received = {index: positions.get(id(tensor)) for tensor, index in self._last_outputs.items()}
        sources: list[_Argument | _Unavailable | None] = []
        for index, value in enumerate(outputs):
            position = received.get(index)
            if id(value) in positions:
                sources.append(_Argument(positions[id(value)], is_replaced=False))
            elif position is not None and _is_same(value, arguments[position]):
                sources.append(_Argument(position, is_replaced=True))
            else:
                sources.append(None if value is None else _Unavailable())
        if not any(isinstance(source, _Argument) and source.is_replaced for source in sources):
            raise CannotFoldError("a layer does not return something like what the one before it did")
        return sources

    def _follow(self, call: LayerCall, arguments: list[object], outputs: list[object]) -> None:
        """Remember the layer's new outputs, and have autograd announce when it enters and leaves the layer."""
        backward = LayerPass(call, backward=True)

        def leave(_: object) -> None:
            if self._running == backward:
                self._announce(None)

        inputs = {id(value): value for value in arguments if isinstance(value, Tensor)}
        for node in filter(None, map(node_of, inputs.values())):
            node.register_prehook(leave)
        received = set(map(id, self._last_outputs))
        self._last_outputs.clear()
        for position, value in enumerate(outputs):
            if id(value) in received:  # an earlier layer's output, passed along as it is
                self._last_outputs[value] = position
            elif isinstance(value, Tensor) and id(value) not in inputs:
                self._last_outputs[value] = position
                if (made_by := node_of(value)) is not None:
                    made_by.register_prehook(lambda _: self._announce(backward))


class _Unannounced(Module):
    """Hides a subclass from its other bases. transformers' layers wrap the `forward` of each subclass anew."""

    def __init_subclass__(cls) -> None:
        pass


def _with_call(kind: type[Module], call: Callable[[Function, Module, Args, Kwargs], object]) -> type:
    def __call__(layer: Module, /, *args: object, **kwargs: object) -> object:
        return call(kind.__call__, layer, args, kwargs)

    return type(kind.__name__, (_Unannounced, kind), {"__call__": __call__, "__module__": kind.__module__})


class _HandOn(torch.autograd.Function):
    """The same memory as a new tensor with a node of its own in the graph."""

    @staticmethod
    def forward(ctx: Context, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> Tensor:
        return gradient


def _handed_on(example: _Example, arguments: list[object]) -> object:
    values: list[object] = []
    for source in example.outputs:
        if isinstance(source, _Argument):
            value = arguments[source.position]
            values.append(_HandOn.apply(value) if source.is_replaced else value)
        else:
            values.append(source)
    return tree_unflatten(values, example.nesting)  # type: ignore[arg-type]


def _call_with_hooks_only(layer: Module, output: object, args: Args, kwargs: Kwargs) -> object:
    """Run the layer's hooks around a given output. transformers collects hidden states with such hooks."""
    state = vars(layer)
    before = dict(state)
    state["forward"] = lambda *_, **__: output
    try:
        return Module.__call__(layer, *args, **kwargs)
    finally:
        del state["forward"]
        state.update(before)


# Repeat


@dataclass
class Recording:
    """What happened in one pass of a layer, or between layers."""

    layer: LayerPass | None
    stage: Stage
    operators: list[OpRecord] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)


def unfold(recordings: list[Recording], calls: list[LayerCall]) -> tuple[Segment, ...]:
    """The segments of the whole model, in order, as if no layer had been skipped."""
    repeats = Counter(call.like for call in calls if call.like is not None)
    traced = [_segment(recording, recording.events, repeats) for recording in recordings]
    examples: dict[LayerPass, list[Segment]] = defaultdict(list)
    for recording, segment in zip(recordings, traced, strict=True):
        if recording.layer is not None and recording.layer.call in repeats:
            # What all layers use, such as a mask, is freed by one of them only.
            own = [
                event for event in recording.events if not isinstance(event, Change) or event.block.owner is not None
            ]
            examples[recording.layer].append(replace(segment, memory=_segment(recording, own, repeats).memory))

    segments = []
    for recording, segment in zip(recordings, traced, strict=True):
        if recording.layer is not None and (like := recording.layer.call.like) is not None:
            name = recording.layer.call.name
            segments += [replace(example, layer=name) for example in examples[recording.layer._replace(call=like)]]
        if recording.events or recording.operators:
            segments.append(segment)

    changes = [event for recording in recordings for event in recording.events if isinstance(event, Change)]
    left_over = sum(change.sign * change.block.size for change in changes)
    if sum(segment.memory[:, :2].sum() for segment in segments) != left_over:
        raise CannotFoldError("the repeated layers do not free what they allocate")
    return tuple(segments)


def _segment(recording: Recording, events: Iterable[Event], repeats: Counter[LayerCall]) -> Segment:
    name = None if recording.layer is None else recording.layer.call.name
    rows = []
    gradients = []
    for event in events:
        if isinstance(event, TensorSpec):
            gradients.append(event)
            rows.append((0, 0, event.nbytes))
            continue
        size = event.sign * event.block.size
        if name is None and isinstance(event.block.owner, LayerPass):
            # It outlived its layer, as autocast's copy of a weight does, and so would those of the skipped layers.
            size *= 1 + repeats[event.block.owner.call]
        rows.append((0, size, 0) if event.block.is_gradient else (size, 0, 0))
    memory = np.array(rows, np.int64).reshape(-1, 3)
    gradient_bytes = sum(spec.nbytes for spec in gradients)
    return Segment(name, recording.stage, name, tuple(recording.operators), memory, tuple(gradients), gradient_bytes)
