"""Hooks on a model, and the work of each step that they see."""

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import Module

from toolkit._backends.torch.kernels import CompiledKernels, running_node
from toolkit._backends.torch.nn import own_children
from toolkit._tracing.calls import Call, as_call
from toolkit._tracing.layer_drop import drops_layers
from toolkit._tracing.layers import stacks_in, structure
from toolkit.errors import UnsupportedModelError
from toolkit.flops._mixtures import mixtures_in
from toolkit.flops._watching.batches import Sums, holds_tensors, text_of
from toolkit.flops._watching.forecast import Forecast
from toolkit.flops._watching.hidden import ForeignKernels, Traces
from toolkit.flops._watching.hooks import add_hooks, do_nothing
from toolkit.flops._watching.products import Account, Products
from toolkit.flops._watching.step import Seen, Step
from toolkit.flops._watching.surplus import MixtureHooks

_MOST_KEPT_CALLS = 4096


class Watcher:
    """Watches `model` until it is closed."""

    def __init__(self, model: Module, *, shared_by: int, window: int) -> None:
        self.problem: str | None = None  # why the FLOPs of some step are unknown
        self.usual_flops: dict[Account, int] = {}  # those of the last step that was counted
        self._model = model
        self._shared_by = shared_by
        self._products = Products()
        self._foreign = ForeignKernels(self._products)
        self._compiled_kernels = CompiledKernels()
        self._traces = Traces()
        self._mixtures: list[MixtureHooks] = []  # those that have a surplus, or may have
        self._has_compiled_surplus: bool | None = None
        self._new_forecast = functools.partial(Forecast, window, is_cost_random=drops_layers(model))
        self._forecast = self._new_forecast()
        self._seen = Seen()
        self._compiled_calls: Any = None  # a linked list: the last training call's args and kwargs, and the rest
        self._calls: list[Call] = []  # kept only where they must be traced
        self._keeps_calls = True
        self._blindness: str | None = None  # why no step's FLOPs can be known
        self._watches_stacks = False
        self._pauses = 0
        self._should_count = True
        self._parameters = list(model.parameters())
        self._trainable = self._trainable_flags()
        self._step_began = time.perf_counter()
        self._undo = contextlib.ExitStack()
        try:
            self._install()
        except Exception as error:  # no fault in counting may end the run
            self._blindness = str(error)

    def close(self) -> None:
        self._change_pauses(1)  # for good
        self._undo.close()
        self.discard()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A block in which nothing is counted. Such blocks may be nested."""
        self._change_pauses(1)
        elapsed = time.perf_counter() - self._step_began
        try:
            yield
        finally:
            self._step_began = time.perf_counter() - elapsed
            self._change_pauses(-1)

    def record(self, batch: Any) -> None:
        if not self._pauses:
            self._guarded(self._record, batch)

    def discard(self) -> None:
        """Forget all that has run since the last step."""
        self._compiled_calls = None
        self._calls = []
        self._seen = Seen()
        self._products.take()
        self._foreign.documents = Sums()
        self._foreign.attention_calls = 0
        self._step_began = time.perf_counter()

    def end_step(self) -> Step:
        self._collect_compiled_calls()
        heard, products = self._products.take()
        if heard:
            self.usual_flops = heard
        flops = heard if self._should_count else None
        seconds = time.perf_counter() - self._step_began
        self._adapt_to_model()

        problem = self._blindness
        is_hidden = self._is_work_hidden()
        if problem is None and is_hidden:
            flops, problem = self._traced(self._calls)
            products = 0  # tracing is not to be spared by a forecast
        elif problem is None and flops is not None and not any(account.is_model for account in flops):
            problem = "no matmul of a training pass was seen in a step, as happens when a CUDA graph is replayed"
        failure, self._products.failure = self._products.failure, None
        if failure is not None:
            problem = f"counting failed ({type(failure).__name__}: {failure})"
        self.problem = problem or self.problem
        self._keeps_calls = is_hidden or self._products.has_compiled_training

        step = Step(
            seen=self._seen,
            documents=self._foreign.documents,
            flops=flops,
            is_countable=problem is None,
            skips_other_documents=self._foreign.has_foreign_attention,
            products=products,
            seconds=seconds,
            devices=len({account.device for account in self.usual_flops}) or 1,
            shared_by=self._shared_by,
            forecast=self._forecast,
        )
        step.fetch()
        self.discard()
        return step

    def begin_step(self) -> None:
        self._should_count = self._blindness is None and self._forecast.should_count_next()
        self._products.count(self._should_count and not self._pauses)

    def _adapt_to_model(self) -> None:
        """Renew the forecast, and add or remove hooks, by what this step has shown of the model."""
        trainable = self._trainable_flags()
        if trainable != self._trainable:  # freezing or thawing a layer changes what every batch costs
            self._trainable = trainable
            self._forecast = self._new_forecast()

        for hooks in self._mixtures:
            if hooks.has_surplus is False:
                hooks.remove()
        self._mixtures = [hooks for hooks in self._mixtures if hooks.has_surplus is not False]

        if self._seen.has_media() and not self._watches_stacks and not self._products.has_compiled_training:
            self._watch_stacks()

    def _change_pauses(self, change: int) -> None:
        self._collect_compiled_calls()
        self._pauses += change
        self._products.count(self._should_count and not self._pauses)

    def _install(self) -> None:
        for mixture in mixtures_in(self._model):
            self._mixtures.append(MixtureHooks(mixture, self._products))
            self._undo.callback(self._mixtures[-1].remove)
        # Children are watched too, because a LightningModule or a custom loss may call them and not the model.
        for module in (self._model, *self._model.children()):
            # The hooks are told which is the model, since the compiler fails on a look at its own wrapper of a model.
            is_root = module is self._model
            begin = functools.partial(self._begin_call, is_root)
            add_hooks(module, begin, functools.partial(self._end_call, is_root), self._undo)
        for module in self._model.modules():
            if _is_unusual_linear(module):
                add_hooks(module, self._foreign.begin_linear, self._foreign.end_linear, self._undo)
        self._foreign.watch_attention(self._model, self._undo)
        self._products.count(True)

    def _watch_stacks(self) -> None:
        """Hook the first layer of each structure in each stack: a convolutional network has one for each size."""
        self._watches_stacks = True
        first_layers: list[Module] = []
        for stack in stacks_in(self._model):
            first_layers += {structure(layer): layer for layer in reversed(stack)}.values()
        for number, layer in enumerate(first_layers):
            add_hooks(layer, functools.partial(self._begin_stack, number), do_nothing, self._undo)

    def _begin_stack(self, number: int, layer: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling() and not self._pauses and running_node() is None:
            self._guarded(self._seen.of_stacks.add_layer_input, number, Call(args, kwargs))

    def _begin_call(self, is_root: bool, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        is_training = torch.is_grad_enabled()
        if torch.compiler.is_compiling():
            # The compiler repeats these assignments after each run of its graph. Appending to a list would make it
            # compile again for each length of the list, and anything more would break the graph.
            if is_root:
                self._products.is_compiled_training = is_training
                if is_training:
                    self._compiled_calls = (args, dict(kwargs), self._compiled_calls)
            return
        thread = self._products.this_thread()
        if self._pauses or thread.outermost is not None or running_node() is not None:
            return
        if self._products.is_compiled_training is not None:  # an eager part of a compiled call
            return
        thread.outermost = module
        thread.is_training = is_training
        self._guarded(self._see, Call(args, kwargs), type(module) is type(self._model), is_training)

    def _end_call(self, is_root: bool, module: Module, args: Any, kwargs: Any, output: Any) -> None:
        if is_root:
            self._products.is_compiled_training = None
        if torch.compiler.is_compiling():
            return
        thread = self._products.this_thread()
        if thread.outermost is not module:
            return
        if thread.is_training and self._foreign.accounted_nodes is not None and self._products.is_counting:
            self._guarded(self._look_for_hidden_kernels, output)
        thread.outermost = thread.is_training = None

    def _record(self, batch: Any) -> None:
        call = as_call(batch)
        if holds_tensors(call):
            self._seen.recorded.add_batch(call)

    def _see(self, call: Call, is_model: bool, is_training: bool) -> None:
        """Count a call of the model, or of a child. DataParallel's replicas of the model count as the model."""
        batches = self._seen.of_model if is_model else self._seen.of_children
        if not is_training:
            batches.add_shapes(call, "without gradients")
        elif is_model or text_of(call) is not None:
            batches.add_batch(call)
        else:
            batches.add_shapes(call, "part")
        if is_model and is_training and self._keeps_calls and len(self._calls) < _MOST_KEPT_CALLS:
            self._calls.append(Call(call.args, dict(call.kwargs)))

    def _collect_compiled_calls(self) -> None:
        """Count the calls that compiled code has noted."""
        link, self._compiled_calls = self._compiled_calls, None
        if link is None or self._pauses:
            return
        self._keeps_calls = self._products.has_compiled_training = True
        while link is not None:
            args, kwargs, link = link
            self._guarded(self._see, Call(args, kwargs), True, True)

    def _look_for_hidden_kernels(self, output: Any) -> None:
        names = self._foreign.unaccounted_in(output)
        if names:
            self._blindness = f"the model runs kernels whose work cannot be seen ({', '.join(sorted(names))})"

    def _is_work_hidden(self) -> bool:
        # Other code in the process may be compiled too, such as generation, which says nothing of the training passes.
        is_compiled = self._products.has_compiled_training
        if is_compiled and self._compiled_kernels.replays_graphs():
            return True
        if is_compiled and self._compiler_hides_surplus():
            return True
        if any(parameter.device.type in ("mps", "xla") for parameter in self._parameters[:1]):
            return True  # these back ends have linear layers, or whole graphs, of their own
        if self._foreign.has_foreign_attention:
            return not self._foreign.attention_calls
        return is_compiled and self._compiled_kernels.has_own_matmuls()

    def _compiler_hides_surplus(self) -> bool:
        """Hooks do nothing in compiled code, so one trace says whether its mixtures have a surplus."""
        is_unjudged = any(hooks.has_surplus is None for hooks in self._mixtures)
        if self._has_compiled_surplus is None and is_unjudged and self._calls:
            self._has_compiled_surplus = False
            with contextlib.suppress(UnsupportedModelError, torch.OutOfMemoryError):
                self._has_compiled_surplus = self._traces.count_of(self._model, self._calls[0], self.paused).surplus > 0
        return bool(self._has_compiled_surplus)

    def _traced(self, calls: list[Call]) -> tuple[dict[Account, int], str | None]:
        """The FLOPs of `calls` by tracing, or why they cannot be had."""
        if not calls:
            return {}, "compiled kernels hide the work, and the model itself was not called"
        flops: Counter[Account] = Counter()
        usual = max(self.usual_flops, key=self.usual_flops.__getitem__, default=None)
        weight = self._parameters[0]
        device, dtype = (usual.device, usual.dtype) if usual else (weight.device, weight.dtype)
        try:
            for call in calls:
                count = self._traces.count_of(self._model, call, self.paused)
                text = text_of(call)
                attention = count.by_part.get("attention", 0) / max(count.forward, 1)
                for is_model, amount in (
                    (True, count.forward + count.backward),
                    (False, count.recompute + count.surplus),
                ):
                    amount //= self._shared_by
                    account = Account(is_model, device, dtype, False, 0)
                    in_attention = round(amount * attention)
                    flops[account] += amount - in_attention
                    flops[account._replace(attended_length=0 if text is None else text.shape[1])] += in_attention
        except (UnsupportedModelError, torch.OutOfMemoryError) as error:
            return {}, str(error)
        self.usual_flops = self.usual_flops or flops
        return flops, None

    def _trainable_flags(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._parameters]

    def _guarded(self, function: Callable[..., None], *args: Any) -> None:
        try:
            function(*args)
        except Exception as error:  # no fault in counting may end the run
            self._products.failure = error


def _is_unusual_linear(module: Module) -> bool:
    """Whether this is a linear layer with a forward of its own, which may run a kernel of its own."""
    if isinstance(module, torch.jit.ScriptModule):
        return False
    is_linear = isinstance(getattr(module, "in_features", None), int) and not own_children(module)
    return is_linear and type(module).forward is not torch.nn.Linear.forward
