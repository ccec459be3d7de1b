"""The steps of a watched model: which of them are counted, and the work of each."""

import contextlib
import functools
import threading
import time
from collections import Counter
from collections.abc import Iterator

import torch
from torch.nn import Module

from toolkit._backends.torch.autograd import backward_pass_id, next_node_number, running_node
from toolkit._backends.torch.compiler import count_compilations
from toolkit._backends.torch.dispatch import Args
from toolkit._backends.torch.interception import Interception
from toolkit._base.imports import is_dtensor, transformers_in
from toolkit._costs.counter import MatmulCounter
from toolkit._costs.experts import MoE, moes_in
from toolkit._costs.formulas import FORMULAS, declares_sizes
from toolkit.errors import UnsupportedModelError
from toolkit.flops._watching.calls import Calls
from toolkit.flops._watching.forecast import Forecast, Kind
from toolkit.flops._watching.hidden import ForeignKernels, HiddenWork, Untimed
from toolkit.flops._watching.step import Account, Step, by_account
from toolkit.flops._watching.waiting import Waiting

# A step that is not counted still looks out for a first matmul outside the model's calls, such as a teacher's. That
# must stop before a backward pass, which would inherit the interception: `backward` first makes the loss's gradient.
_BEFORE_BACKWARD = "aten.ones_like"
_INTERCEPTION = Interception([_BEFORE_BACKWARD, *(name for name in FORMULAS if name.startswith("aten."))])
_MOST_MATMULS = 100_000  # that are kept one by one, so that a loop that never calls `step` does not fill the memory
_FLAGS_IN_A_STEP = 32  # how many parameters are asked in each step whether they are still trainable


class Watcher:
    """Watches `model` until it is closed. By default, `shared_by` is the size of its tensor-parallel group."""

    def __init__(self, model: Module, *, shared_by: int | None, window: int, untimed: Untimed) -> None:
        self.problem: str | None = None  # why the FLOPs of some step are unknown
        self.usual_flops: dict[Account, int] = {}  # those of the last step that was counted
        self.waiting = Waiting(window)
        self._model = model
        self._flops: Counter[Account] = Counter()  # of the present step
        self._shared_by = shared_by or _tensor_parallel_size(model)
        self._counter = MatmulCounter(model)
        self._foreign = ForeignKernels(self._counter)
        self._hidden = HiddenWork(model, self._counter, self._foreign, untimed)
        self.calls = Calls(model, self._counter, self._hidden, self._on_call, self._on_result)
        self._moes: dict[MoE, contextlib.ExitStack] = {}  # those that have a surplus, or may have, with their hooks
        self._new_forecast = functools.partial(Forecast, model, window)
        self._forecast = self._new_forecast()
        self._compilations = self._last_compilations = count_compilations()  # at the start, and at the last step
        self._thread = threading.current_thread()
        self._blindness: str | None = None  # why no step's FLOPs can be known
        self._is_closed = self._is_hidden = False
        self._should_count = True
        self._last_pass = self._usual_passes = 0
        self._steps, self._step_began, self._first_node = 0, 0.0, 0
        self._parameters = list(model.parameters())
        self._trainable = [parameter.requires_grad for parameter in self._parameters]
        self._undo = contextlib.ExitStack()
        self._parameter_hooks = self._undo.enter_context(contextlib.ExitStack())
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
        self.waiting.end_wait(by_matmul=False)
        self._counter.guarded(self.calls.record, batch)

    def discard(self) -> None:
        """Forget all that has run since the last step."""
        self.waiting.restart()
        self.calls.clear()
        self._hidden.clear()
        self._foreign.clear()
        self._counter.reset()
        self._flops.clear()
        self._matmuls = self._intercepted = self._passes = 0
        self._has_outside_matmuls = self._looks_outside = False
        self._look_outside(True)
        self._step_began, self._first_node = time.perf_counter(), next_node_number()

    def end_step(self) -> Step:
        seconds, nodes = time.perf_counter() - self._step_began, next_node_number() - self._first_node
        compilations, self._last_compilations = self._last_compilations, count_compilations()
        self.waiting.end_step(has_compiled=compilations != self._last_compilations)
        self.calls.collect_compiled()
        flops = self._counted_flops() if self._should_count else None
        self._adapt_to_model()
        flops, is_countable = self._with_hidden_work(flops)
        step = Step(
            number=self._steps,
            kind=Kind(self._passes, self._has_outside_matmuls, self._intercepted if self._is_compiled() else 0),
            seen=self.calls.seen,
            documents=self._foreign.documents,
            flops=flops,
            is_countable=is_countable,
            skips_masked_keys=self._foreign.has_foreign_attention,
            matmuls=self._matmuls,
            nodes=nodes,
            seconds=seconds,
            devices=len({account.device for account in self.usual_flops}) or 1,
            shared_by=self._shared_by,
            forecast=self._forecast,
        )
        self.discard()
        return step

    def begin_step(self) -> None:
        self._should_count = self._blindness is None and self._forecast.should_count(self._steps + 1)
        self._subscribe()
        self._step_began = time.perf_counter()
        # Hidden kernels would pass for a wait.
        if not (self._is_hidden or self._blindness or self.calls.pauses):
            self.waiting.begin_step(sees_matmuls=self._should_count)

    def _counted_flops(self) -> dict[Account, int]:
        self._collect_matmuls()
        # Beside another device, the CPU only prepares data.
        on_devices = {account: flops for account, flops in self._flops.items() if account.device.type != "cpu"}
        flops = on_devices or dict(self._flops)
        self.usual_flops = flops or self.usual_flops
        return flops

    def _with_hidden_work(self, flops: dict[Account, int] | None) -> tuple[dict[Account, int] | None, bool]:
        """The step's FLOPs, traced if they could not be counted, and whether they can be known at all."""
        problem = self._blindness
        is_hidden = self._is_hidden = self._hidden.is_hidden(self._moes)
        is_too_late = is_hidden and not self._hidden.keeps_calls  # to trace this step, whose calls were not kept
        if problem is None and is_hidden and not is_too_late:
            self._matmuls = 0  # tracing is not to be spared by a forecast
            try:
                flops = self._hidden.traced_flops(self.usual_flops, self._shared_by)
                self.usual_flops = self.usual_flops or flops
            except (UnsupportedModelError, torch.OutOfMemoryError) as error:
                problem = str(error)
        elif problem is None and not is_hidden and flops is not None and not any(account.is_model for account in flops):
            problem = (
                "no matmul of a training pass was seen: there is none, gradients are off, or a CUDA graph is replayed"
            )
        failure, self._counter.failure = self._counter.failure, None
        if failure is not None:
            problem = f"counting failed ({type(failure).__name__}: {failure})"
        self.problem = problem or self.problem
        self._hidden.keeps_calls = is_hidden or self._counter.has_compiled_training
        return flops, problem is None and not is_too_late

    def _subscribe(self) -> None:
        """Have this thread's matmuls intercepted, or not."""
        if not self._is_closed:
            self._counter.is_counting = self._should_count and not self.calls.pauses
            is_looking = self._looks_outside and not self.calls.pauses and threading.current_thread() is self._thread
            is_wanted = self._counter.is_counting or is_looking or self._is_compiled()
            _INTERCEPTION.subscribe(self._on_operator, is_wanted)

    def _is_compiled(self) -> bool:
        """Compiled code is compiled again for each state of the interception, so where it runs, that stays on."""
        return count_compilations() != self._compilations

    def _look_outside(self, should_look: bool) -> None:
        should_look &= not self._has_outside_matmuls
        if should_look != self._looks_outside and threading.current_thread() is self._thread:
            self._looks_outside = should_look
            if not self._should_count:
                self._subscribe()

    def _on_operator(self, name: str, args: Args, result: object) -> None:
        is_matmul = name != _BEFORE_BACKWARD
        self._intercepted += is_matmul and not self.calls.pauses
        if self._looks_outside and not self.calls.pauses and running_node() is None:
            self._has_outside_matmuls |= is_matmul and threading.current_thread() is self._thread
            self._look_outside(False)
        if is_matmul and self._counter.is_counting:
            if self.waiting.state == "waiting" and running_node() is None:
                self.waiting.end_wait(by_matmul=True)
            self._counter.guarded(self._counter.on_operator, name, args, result)

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        """Passes are numbered in the process, so those that reach no parameter are noticed too."""
        last, self._last_pass = self._last_pass, backward_pass_id()
        if not self.calls.pauses:
            self._passes += self._last_pass - last
        self.waiting.wait_after_backward(parameter)

    def _on_call(self) -> None:
        self._look_outside(False)
        self.waiting.end_wait(by_matmul=False)
        if threading.current_thread() is not self._thread:  # one of DataParallel's, or a loop in another thread
            self._subscribe()

    def _on_result(self, output: object) -> None:
        self._look_outside(True)
        if not torch.is_grad_enabled():
            if threading.current_thread() is not self._thread:  # what it does next is its own work
                _INTERCEPTION.subscribe(self._on_operator, False)
        elif self._counter.is_counting and (names := self._foreign.unaccounted_in(output)):
            self._blindness = f"the model runs kernels whose work cannot be seen ({', '.join(sorted(names))})"
        if self._counter.is_counting and self._counter.count_on_this_thread() > _MOST_MATMULS:
            self._collect_matmuls()

    def _collect_matmuls(self) -> None:
        matmuls = self._counter.take()
        self._matmuls += len(matmuls)
        self._flops.update(by_account(matmuls))

    def _adapt_to_model(self) -> None:
        """Renew the forecast, and add or remove hooks, by what this step has shown of the model."""
        stride = len(self._parameters) // _FLAGS_IN_A_STEP + 1
        some = slice(self._steps % stride, None, stride)
        # Freezing or unfreezing a layer changes what every batch costs.
        has_changed = [parameter.requires_grad for parameter in self._parameters[some]] != self._trainable[some]
        if has_changed:
            self._trainable = [parameter.requires_grad for parameter in self._parameters]
            self._forecast = self._new_forecast(self._forecast)
            if not self._passes:  # the hooked parameter is among the frozen, so assume the usual number
                self._passes = self._usual_passes
                self._last_pass += self._usual_passes
        self._usual_passes = self._passes
        if has_changed or not self._steps:  # a lazy model has its parameters only now
            self._hook_parameters()
        self._steps += 1
        for moe in [moe for moe in self._moes if moe.has_surplus is False]:  # most have none, and need no hooks
            self._moes.pop(moe).close()
        self.calls.watch_stacks_if_needed(self._undo)

    def _change_pauses(self, change: int) -> None:
        self.calls.collect_compiled()
        self.calls.pauses += change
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
            self.calls.watch(module, self._undo)
        self._hook_parameters()
        self.waiting.watch_optimizers(self._undo)
        self._foreign.watch_attention(model, self._is_on_our_thread, self._undo)
        self._undo.callback(_INTERCEPTION.close, self._on_operator)
        _INTERCEPTION.open(self._on_operator)
        self._subscribe()

    def _hook_parameters(self) -> None:
        self._parameter_hooks.close()
        trained = [each for each in self._parameters if each.requires_grad and not torch.nn.parameter.is_lazy(each)]
        # Compiled code holds on to each batch until it is collected, which must not wait for the end of the step.
        hooks = self._on_gradient, self.calls.collect_compiled
        for parameter, hook in zip(trained[:1] + trained[-1:], hooks, strict=False):
            self._parameter_hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))

    def _is_on_our_thread(self) -> bool:
        is_inside = bool(self._counter.stack.calls) or running_node() is not None
        return is_inside or threading.current_thread() is self._thread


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
