"""Hooks on a model and its children, which note the batches of the present step."""

import contextlib
import functools
import inspect
from collections.abc import Callable

import torch
from torch.nn import Module

from toolkit._backends.torch.autograd import running_node
from toolkit._backends.torch.dispatch import Args, Kwargs
from toolkit._backends.torch.hooks import add_hooks
from toolkit._backends.wrappers import unwrapped
from toolkit._costs.counter import MatmulCounter
from toolkit._inventory.stacks import stacks_in, structure
from toolkit._tracing.calls import Call, as_call
from toolkit.flops._watching.batches import holds_tensors, text_of
from toolkit.flops._watching.hidden import HiddenWork
from toolkit.flops._watching.step import Seen
from toolkit.flops._watching.windows import windows_of

_Link = tuple[Args, Kwargs, "_Link | None"]


class Calls:
    """`on_begin` and `on_end` are called around each outermost eager call, the second with its output."""

    def __init__(
        self,
        model: Module,
        counter: MatmulCounter,
        hidden: HiddenWork,
        on_begin: Callable[[], None],
        on_end: Callable[[object], None],
    ) -> None:
        self.pauses = 0
        self.seen = Seen(windows_of(model))
        self._model, self._counter, self._hidden = model, counter, hidden
        self._on_begin, self._on_end = on_begin, on_end
        self._compiled: _Link | None = None  # the last training call that compiled code noted, and the rest
        self._watches_stacks = False

    def watch(self, module: Module, undo: contextlib.ExitStack) -> None:
        # The hooks are told which is the model, since the compiler fails on a look at its own wrapper of a model.
        before, after = (functools.partial(hook, module is self._model) for hook in (self._begin_call, self._end_call))
        add_hooks(module, undo, before=before, after=after)

    def watch_stacks_if_needed(self, undo: contextlib.ExitStack) -> None:
        """Hook the first layer of each structure in each stack: a convolutional network has one for each size."""
        if self._watches_stacks or self._counter.has_compiled_training or not self.seen.has_media():
            return
        self._watches_stacks = True
        first_layers: list[Module] = []
        for stack in stacks_in(self._model):
            first_layers += {structure(layer): layer for layer in reversed(list(stack))}.values()
        for number, layer in enumerate(first_layers):
            add_hooks(layer, undo, before=functools.partial(self._begin_stack, number))

    def clear(self) -> None:
        self._compiled = None
        self.seen = Seen(self.seen.windows)

    def record(self, batch: object) -> None:
        call = as_call(batch)
        if not self.pauses and holds_tensors(call):
            self.seen.recorded.add_batch(call)

    def collect_compiled(self, *_: object) -> None:
        """Count the calls that compiled code has noted."""
        link, self._compiled = self._compiled, None
        if link is None or self.pauses:
            return
        self._hidden.keeps_calls = self._counter.has_compiled_training = True
        while link is not None:
            args, kwargs, link = link
            self._counter.guarded(self._see, self._model, Call(args, kwargs), True)

    def _begin_stack(self, number: int, layer: Module, args: Args, kwargs: Kwargs) -> None:
        if not torch.compiler.is_compiling() and not self.pauses and running_node() is None:
            self._counter.guarded(self.seen.of_stacks.add_layer_input, number, args, kwargs)

    def _begin_call(self, is_root: bool, module: Module, args: Args, kwargs: Kwargs) -> None:
        is_training = torch.is_grad_enabled()
        if torch.compiler.is_compiling():
            # The compiler repeats these assignments after each run of its graph. Appending to a list would make it
            # compile again for each length of the list, and anything more would break the graph.
            if is_root:
                self._counter.is_compiled_training = is_training
                if is_training:
                    self._compiled = (args, dict(kwargs), self._compiled)
        elif self._is_outermost(depth=1):
            self._on_begin()
            self._counter.guarded(self._see, module, Call(args, kwargs), is_training)

    def _end_call(self, is_root: bool, module: Module, args: Args, kwargs: Kwargs, output: object) -> None:
        if not torch.compiler.is_compiling() and self._is_outermost(depth=0):
            self._counter.guarded(self._on_end, output)
        if is_root:
            self._counter.is_compiled_training = None

    def _is_outermost(self, depth: int) -> bool:
        """Whether this is a call to count: not inside another, a backward pass, a compiled call or a pause."""
        is_inside = len(self._counter.stack.calls) != depth or self._counter.is_compiled_training is not None
        return not (is_inside or self.pauses or running_node() is not None)

    def _see(self, module: Module, call: Call, is_training: bool) -> None:
        """Count a call of the model, or of a child. DataParallel's replicas of the model count as the model."""
        is_model = type(module) is type(self._model)
        batches = self.seen.of_model if is_model else self.seen.of_children
        text = text_of(call)
        if not is_training:
            batches.add_shapes(call, "without gradients", text)
        elif is_model or text is not None:
            batches.add_batch(call if text is None else _with_keywords(call, module))
        else:
            batches.add_shapes(call, "part", text)
        if is_model and is_training and self._hidden.keeps_calls:
            self._hidden.add(call, 0 if text is None else text.shape[1])


def _with_keywords(call: Call, module: Module) -> Call:
    """The same call with names for all arguments but the first, since a mask or labels may be passed by position."""
    if len(call.args) < 2 or isinstance(inner := unwrapped(module), torch.jit.ScriptModule):
        return call
    names = _positional_names(type(inner).forward)[2:][: len(call.args) - 1]  # after `self` and the ids
    if len(names) < len(call.args) - 1:
        return call
    return Call(call.args[:1], dict(zip(names, call.args[1:], strict=True)) | call.kwargs)


@functools.lru_cache(64)
def _positional_names(function: Callable[..., object]) -> tuple[str, ...]:
    parameters = inspect.signature(function).parameters.values()
    return tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
