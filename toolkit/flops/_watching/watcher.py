"""Hooks on a model, and the work of each step that they see."""

import contextlib
import functools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeVarTuple

import torch
from torch.nn import Module
from torch.optim.optimizer import register_optimizer_step_post_hook

from toolkit._backends.torch.autograd import after_backward, next_node_number, running_node
from toolkit._backends.torch.compiler import GeneratedKernels, count_compilations, replays_cuda_graphs
from toolkit._backends.torch.dispatch import Args, Kwargs
from toolkit._backends.torch.hooks import add_hooks
from toolkit._backends.torch.interception import Interception
from toolkit._base.imports import is_dtensor, transformers_in
from toolkit._costs.counter import MatmulCounter
from toolkit._costs.experts import MoE, moes_in
from toolkit._costs.formulas import FORMULAS, declares_sizes
from toolkit._inventory.stacks import stacks_in, structure
from toolkit._tracing.calls import Call, as_call
from toolkit.errors import UnsupportedModelError
from toolkit.flops._watching.batches import Sums, holds_tensors, text_of
from toolkit.flops._watching.forecast import Forecast
from toolkit.flops._watching.hidden import ForeignKernels, TracedCalls
from toolkit.flops._watching.step import Account, Seen, Step, by_account
from toolkit.flops._watching.waiting import Waiting
from toolkit.flops._watching.windows import windows_of

_Arguments = TypeVarTuple("_Arguments")
_Link = tuple[Args, Kwargs, "_Link | None"]

_INTERCEPTION = Interception(name for name in FORMULAS if name.startswith("aten."))
_MOST_MATMULS = 100_000  # that are kept one by one, so that a loop that never calls `step` does not fill the memory


class Watcher:
    """Watches `model` until it is closed. By default, `shared_by` is the size of its tensor-parallel group."""

    def __init__(self, model: Module, *, shared_by: int | None, window: int) -> None:
        self.problem: str | None = None  # why the FLOPs of some step are unknown
        self.usual_flops: dict[Account, int] = {}  # those of the last step that was counted
        self._model = model
        self._shared_by = shared_by or _tensor_parallel_size(model)
        self._counter = MatmulCounter(model)
        self._foreign = ForeignKernels(self._counter)
        self._generated_kernels = GeneratedKernels()
        self._traced_calls = TracedCalls(model)
        self._moes: dict[MoE, contextlib.ExitStack] = {}  # those that have a surplus, or may have, with their hooks
        self._has_compiled_surplus: bool | None = None
        self._new_forecast = functools.partial(Forecast, model, window)
        self._forecast = self._new_forecast()
        self._windows = windows_of(model)
        self._compiled_calls: _Link | None = None  # the last training call that compiled code noted, and the rest
        self._compilations = count_compilations()
        self._threads = {threading.current_thread()}  # those that train the model
        self._blindness: str | None = None  # why no step's FLOPs can be known
        self._watches_stacks = False
        self._pauses = 0
        self._is_closed = False
        self._should_count = True
        self._parameters = list(model.parameters())
        self._trainable = self._trainable_flags()
        # These back ends have linear layers, or whole graphs, of their own.
        self._has_hidden_device = any(parameter.device.type in ("mps", "xla") for parameter in self._parameters[:1])
        self._keeps_calls = self._has_hidden_device
        self.waiting = Waiting(window)  # in the steps that are counted
        self._undo = contextlib.ExitStack()
        self._step_began, self._first_node = 0.0, 0
        self.discard()
        try:
            self._install()
        except Exception as error:  # no fault in counting may end the run
            self._blindness = str(error)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._is_closed = True
        self._counter.is_counting = False
        self._undo.close()
        self.discard()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A block in which nothing is counted. Such blocks may be nested."""
        elapsed, nodes = time.perf_counter() - self._step_began, next_node_number() - self._first_node
        state = self.waiting.state
        self.waiting.enter("off")
        self._change_pauses(1)
        try:
            yield
        finally:
            self._change_pauses(-1)
            self.waiting.enter(state)
            self._step_began, self._first_node = time.perf_counter() - elapsed, next_node_number() - nodes

    def record(self, batch: object) -> None:
        if not self._pauses:
            self._guarded(self._record, batch)

    def discard(self) -> None:
        """Forget all that has run since the last step."""
        self.waiting.restart()
        self._compiled_calls = None
        self._traced_calls.clear()
        self._seen = Seen(self._windows)
        self._flops: Counter[Account] = Counter()
        self._matmuls = 0
        self._counter.reset()
        self._foreign.documents = Sums()
        self._foreign.attention_calls = 0
        self._step_began, self._first_node = time.perf_counter(), next_node_number()

    def end_step(self) -> Step:
        seconds, nodes = time.perf_counter() - self._step_began, next_node_number() - self._first_node
        self.waiting.end_step()
        self._collect_compiled_calls()
        self._collect_matmuls()
        counted = dict(self._flops)
        if any(account.device.type != "cpu" for account in counted):  # then the CPU only prepares data
            counted = {account: flops for account, flops in counted.items() if account.device.type != "cpu"}
        self.usual_flops = counted or self.usual_flops
        flops = counted if self._should_count else None
        self._adapt_to_model()

        problem = self._blindness
        is_hidden = self._is_work_hidden()
        is_too_late = is_hidden and not self._keeps_calls  # to trace this step, whose calls were not kept
        if problem is None and is_hidden and not is_too_late:
            flops, problem = self._traced()
            self._matmuls = 0  # tracing is not to be spared by a forecast
        elif problem is None and not is_hidden and flops is not None and not any(account.is_model for account in flops):
            problem = "no matmul of a training pass was seen in a step: gradients are off, or a CUDA graph is replayed"
        failure, self._counter.failure = self._counter.failure, None
        if failure is not None:
            problem = f"counting failed ({type(failure).__name__}: {failure})"
        self.problem = problem or self.problem
        self._keeps_calls = is_hidden or self._counter.has_compiled_training

        step = Step(
            seen=self._seen,
            documents=self._foreign.documents,
            flops=flops,
            is_countable=problem is None and not is_too_late,
            skips_masked_keys=self._foreign.has_foreign_attention,
            matmuls=self._matmuls,
            nodes=nodes,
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
        self._subscribe()
        self._step_began = time.perf_counter()
        if self._counter.is_counting and not self._keeps_calls:  # hidden kernels would pass for a wait
            self.waiting.enter("waiting")

    def calls_since_step(self) -> int:
        return self._seen.with_the_tokens().count

    def _subscribe(self) -> None:
        """Have this thread's matmuls intercepted, or not."""
        if self._is_closed:
            return
        self._counter.is_counting = self._should_count and not self._pauses
        # Compiled code is compiled again for each state of the interception, so where it runs, that stays on.
        _INTERCEPTION.subscribe(
            self._on_operator, self._counter.is_counting or count_compilations() != self._compilations
        )

    def _on_operator(self, name: str, args: Args, result: object) -> None:
        if self._counter.is_counting:
            try:
                if self.waiting.state == "waiting" and running_node() is None:
                    self.waiting.enter("working")
                self._counter.on_operator(name, args, result)
            except Exception as error:  # no fault in counting may end the run
                self._counter.failure = error

    def _collect_matmuls(self) -> None:
        matmuls = self._counter.take()
        self._matmuls += len(matmuls)
        self._flops.update(by_account(matmuls))

    def _adapt_to_model(self) -> None:
        """Renew the forecast, and add or remove hooks, by what this step has shown of the model."""
        trainable = self._trainable_flags()
        if trainable != self._trainable:  # freezing or unfreezing a layer changes what every batch costs
            self._trainable = trainable
            self._forecast = self._new_forecast()
        for moe in [moe for moe in self._moes if moe.has_surplus is False]:  # most have none, and need no hooks
            self._moes.pop(moe).close()
        if self._seen.has_media() and not self._watches_stacks and not self._counter.has_compiled_training:
            self._watch_stacks()

    def _change_pauses(self, change: int) -> None:
        self._collect_compiled_calls()
        self._pauses += change
        self._subscribe()

    def _install(self) -> None:
        model, stack = self._model, self._counter.stack
        # Children are watched too, because a LightningModule or a custom loss may call them and not the model.
        outer = dict.fromkeys([model, *model.children()])
        for module in outer | dict.fromkeys(filter(_may_run_own_kernel, model.modules())):
            stack.watch(module, self._undo)
        for moe in moes_in(model):
            self._counter.add_moe(moe)
            self._moes[moe] = self._undo.enter_context(contextlib.ExitStack())
            for module in (moe.block, *moe.experts):
                if module not in outer and not _may_run_own_kernel(module):
                    stack.watch(module, self._moes[moe])
        for module in outer:
            # The hooks are told which is the model, since the compiler fails on a look at its own wrapper of a model.
            before, after = (functools.partial(hook, module is model) for hook in (self._begin_call, self._end_call))
            add_hooks(module, self._undo, before=before, after=after)
        trained = [parameter for parameter in self._parameters if parameter.requires_grad]
        self._undo.enter_context(register_optimizer_step_post_hook(self.waiting.begin_wait))
        for parameter in trained[:1]:
            self._undo.enter_context(parameter.register_post_accumulate_grad_hook(self._wait_after_backward))
        for parameter in trained[-1:]:
            # Compiled code holds on to each batch until it is collected, which must not wait for the end of the step.
            self._undo.enter_context(
                parameter.register_post_accumulate_grad_hook(lambda _: self._collect_compiled_calls())
            )
        self._foreign.watch_attention(model, self._is_on_our_thread, self._undo)
        self._undo.callback(_INTERCEPTION.close, self._on_operator)
        _INTERCEPTION.open(self._on_operator)
        self._subscribe()

    def _wait_after_backward(self, parameter: torch.Tensor) -> None:
        if self.waiting.state != "off" and running_node() is not None:
            after_backward(self.waiting.begin_wait)

    def _is_on_our_thread(self) -> bool:
        return (
            threading.current_thread() in self._threads or bool(self._counter.stack.calls) or running_node() is not None
        )

    def _watch_stacks(self) -> None:
        """Hook the first layer of each structure in each stack: a convolutional network has one for each size."""
        self._watches_stacks = True
        first_layers: list[Module] = []
        for stack in stacks_in(self._model):
            first_layers += {structure(layer): layer for layer in reversed(list(stack))}.values()
        for number, layer in enumerate(first_layers):
            add_hooks(layer, self._undo, before=functools.partial(self._begin_stack, number))

    def _begin_stack(self, number: int, layer: Module, args: Args, kwargs: Kwargs) -> None:
        if not torch.compiler.is_compiling() and not self._pauses and running_node() is None:
            self._guarded(self._seen.of_stacks.add_layer_input, number, Call(args, kwargs))

    def _begin_call(self, is_root: bool, module: Module, args: Args, kwargs: Kwargs) -> None:
        is_training = torch.is_grad_enabled()
        if torch.compiler.is_compiling():
            # The compiler repeats these assignments after each run of its graph. Appending to a list would make it
            # compile again for each length of the list, and anything more would break the graph.
            if is_root:
                self._counter.is_compiled_training = is_training
                if is_training:
                    self._compiled_calls = (args, dict(kwargs), self._compiled_calls)
            return
        if self._is_outermost(depth=1):
            if self.waiting.state == "waiting":
                self.waiting.enter("working")
            if threading.current_thread() not in self._threads:  # one of DataParallel's, or a loop in another thread
                self._subscribe()
            self._guarded(self._see, Call(args, kwargs), type(module) is type(self._model), is_training)

    def _end_call(self, is_root: bool, module: Module, args: Args, kwargs: Kwargs, output: object) -> None:
        if not torch.compiler.is_compiling() and self._is_outermost(depth=0):
            is_training = torch.is_grad_enabled()
            if is_training and self._foreign.accounted_nodes is not None and self._counter.is_counting:
                self._guarded(self._look_for_hidden_kernels, output)
            if not is_training and threading.current_thread() not in self._threads:  # what it does next is its own work
                _INTERCEPTION.subscribe(self._on_operator, False)
            if self._counter.count_on_this_thread() > _MOST_MATMULS:
                self._collect_matmuls()
        if is_root:
            self._counter.is_compiled_training = None

    def _is_outermost(self, depth: int) -> bool:
        """Whether this is a call to count: not inside another, a backward pass, a compiled call or a pause."""
        is_inside = len(self._counter.stack.calls) != depth or self._counter.is_compiled_training is not None
        return not (is_inside or self._pauses or running_node() is not None)

    def _record(self, batch: object) -> None:
        call = as_call(batch)
        if holds_tensors(call):
            self._seen.recorded.add_batch(call)

    def _see(self, call: Call, is_model: bool, is_training: bool) -> None:
        """Count a call of the model, or of a child. DataParallel's replicas of the model count as the model."""
        batches = self._seen.of_model if is_model else self._seen.of_children
        text = text_of(call)
        if not is_training:
            batches.add_shapes(call, "without gradients")
        elif is_model or text is not None:
            batches.add_batch(call)
        else:
            batches.add_shapes(call, "part")
        if is_model and is_training and self._keeps_calls:
            self._traced_calls.add(call, 0 if text is None else text.shape[1])

    def _collect_compiled_calls(self) -> None:
        """Count the calls that compiled code has noted."""
        link, self._compiled_calls = self._compiled_calls, None
        if link is None or self._pauses:
            return
        self._keeps_calls = self._counter.has_compiled_training = True
        while link is not None:
            args, kwargs, link = link
            self._guarded(self._see, Call(args, kwargs), True, True)

    def _look_for_hidden_kernels(self, output: object) -> None:
        names = self._foreign.unaccounted_in(output)
        if names:
            self._blindness = f"the model runs kernels whose work cannot be seen ({', '.join(sorted(names))})"

    def _is_work_hidden(self) -> bool:
        # Other code in the process may be compiled too, such as generation, which says nothing of the training passes.
        is_compiled = self._counter.has_compiled_training
        if self._has_hidden_device or (is_compiled and (replays_cuda_graphs() or self._compiler_hides_surplus())):
            return True
        if self._foreign.has_foreign_attention:
            return not self._foreign.attention_calls
        return is_compiled and self._generated_kernels.has_matmuls()

    def _compiler_hides_surplus(self) -> bool:
        """Hooks do nothing in compiled code, so one trace says whether its MoE blocks have a surplus."""
        is_unjudged = any(moe.has_surplus is None for moe in self._moes)
        if self._has_compiled_surplus is None and is_unjudged and self._traced_calls:
            self._has_compiled_surplus = False
            with contextlib.suppress(UnsupportedModelError, torch.OutOfMemoryError):
                count, _, _ = next(self._traced_calls.counts())
                self._has_compiled_surplus = count.surplus > 0
        return bool(self._has_compiled_surplus)

    def _traced(self) -> tuple[dict[Account, int], str | None]:
        """The FLOPs of the step's calls by tracing, or why they cannot be had."""
        if not self._traced_calls:
            return {}, "compiled kernels hide the work, and the model itself was not called"
        flops: Counter[Account] = Counter()
        usual = max(self.usual_flops, key=self.usual_flops.__getitem__, default=None)
        weight = self._parameters[0]
        device, dtype = (usual.device, usual.dtype) if usual else (weight.device, weight.dtype)
        try:
            for count, text_length, repeats in self._traced_calls.counts():
                attention = count.by_part.get("attention", 0) / max(count.forward, 1)
                for is_model, amount in (
                    (True, count.forward + count.backward),
                    (False, count.recompute + count.surplus),
                ):
                    amount = repeats * amount // self._shared_by
                    account = Account(is_model, device, dtype, False, 0)
                    in_attention = round(amount * attention)
                    flops[account] += amount - in_attention
                    flops[account._replace(attended_length=text_length)] += in_attention
        except (UnsupportedModelError, torch.OutOfMemoryError) as error:
            return {}, str(error)
        self.usual_flops = self.usual_flops or flops
        return flops, None

    def _trainable_flags(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._parameters]

    def _guarded(self, function: Callable[[*_Arguments], None], *args: *_Arguments) -> None:
        try:
            function(*args)
        except Exception as error:  # no fault in counting may end the run
            self._counter.failure = error


def _may_run_own_kernel(module: Module) -> bool:
    """Whether this is a linear layer or a convolution with a forward of its own, as a quantised one has."""
    if isinstance(module, torch.jit.ScriptModule) or not declares_sizes(module):
        return False
    has_adapters = any(map(declares_sizes, module.children()))
    return not has_adapters and not type(module).forward.__module__.startswith("torch.nn.modules.")


def _tensor_parallel_size(model: Module) -> int:
    """Over how many ranks `model` says that its layers are split. Libraries name that dimension of the mesh."""
    sizes = [getattr(inner, "tp_size", None) or 1 for inner in transformers_in(model)]
    for mesh in {parameter.device_mesh for parameter in model.parameters() if is_dtensor(parameter)}:  # type: ignore[attr-defined]
        for name, size in zip(mesh.mesh_dim_names or (), mesh.shape, strict=False):
            if name in ("tp", "tensor_parallel"):
                sizes.append(size)
    return int(max(sizes, default=1))
