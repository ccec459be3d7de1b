"""The passes of one step, on a sandbox's copy of the workload: through a trainer, the user's step, or the model."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import Module

from toolkit._backends.torch.autograd import in_custom_forward, node_of, nodes_behind, number_of, running_node
from toolkit._backends.torch.dispatch import Function, tree_leaves
from toolkit._backends.transformers import configs_in
from toolkit._backends.trl import TILED_LOSS_ARGUMENTS
from toolkit._base.imports import transformers_in
from toolkit._runs.sizes import Stage
from toolkit._runs.spec import RunSpec
from toolkit._tracing.calls import Call, Evaluation
from toolkit._tracing.isolation import values
from toolkit._tracing.isolation.copies import Copier
from toolkit._tracing.isolation.sandbox import Sandbox
from toolkit._tracing.isolation.switches import original_of, replaced
from toolkit._tracing.kernels.loss import chunked_loss, output_head
from toolkit._tracing.recorder import Recorder
from toolkit._tracing.trace import Trace
from toolkit._tracing.trainers.steps import evaluate_on, ready_to_train, train_on
from toolkit._tracing.workload import Workload

if TYPE_CHECKING:
    from transformers import Trainer

_GUESSED_BRANCH = "The step branches on a value that depends on the weights. The branch for False was traced."


class Passes:
    """Without a `run`, the tensors are real and stay as they are, but for being moved to `device`."""

    def __init__(
        self,
        workload: Workload,
        sandbox: Sandbox,
        recorder: Recorder,
        run: RunSpec | None,
        device: torch.device | None = None,
    ) -> None:
        self._workload = workload
        self._sandbox = sandbox
        self._recorder = recorder
        self._run = run
        self._device = device
        self._autocast = getattr(torch, run.compute_dtype) if run and run.autocasts else None
        self._trainer: Trainer | None = None
        self._differentiated: set[int] = set()  # the nodes that a backward pass has gone through, by number
        self._has_loss = True
        self._assumptions: dict[str, None] = {}

    def record(self, call: Call, training: bool, evaluation: Evaluation | None = None) -> Trace:
        with self._set_up(), self._recorder:
            self._workload.set_training(training)
            with torch.set_grad_enabled(training):
                self._train(call)
            if evaluation is not None:
                self._workload.set_training(False)
                with self._recorder.stage("evaluation"), torch.no_grad():
                    self._evaluate(evaluation)
        return replace(self._recorder.finish(), has_loss=self._has_loss, assumptions=tuple(self._assumptions))

    @contextlib.contextmanager
    def _set_up(self) -> Iterator[None]:
        workload = self._workload
        for config in configs_in(workload):
            vars(config)["use_cache"] = False
        values.may_guess.set(self._may_guess)
        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced([(Tensor, "backward", self._replacement_of_backward())]))
            if workload.trainer is not None:
                twin = ready_to_train(workload.trainer, workload.others(), torch.device("cpu"), self._autocast)
                self._trainer = stack.enter_context(twin)
            for other in workload.others():
                vars(other)["forward"] = self._in_stage("reference", other.forward)
            if self._run is not None and (workload.trainer or workload.step):
                for model in filter(_can_generate, transformers_in(workload)):
                    from toolkit._tracing.kernels.generation import generate

                    vars(model)["generate"] = self._in_stage("generation", functools.partial(generate, model))
            yield

    def _train(self, call: Call) -> None:
        # A loop holds its batch until the backward pass is over, and a Trainer all those of the step.
        count = self._run.accumulation if self._run and self._run.uses_trainer else 1
        batch, _others = self._own_copy(call), self._own_copy(call, times=count - 1)
        if self._trainer is not None:
            train_on(self._trainer, batch.args[0])
        else:
            roots = _backward_roots(self._forward(batch))
            nodes = filter(None, map(node_of, roots))
            if roots and torch.is_grad_enabled() and self._differentiated.isdisjoint(map(number_of, nodes)):
                losses = [root for root in roots if root.numel() == 1]
                self._has_loss = bool(losses) or self._workload.step is not None
                if _leads_to_all(losses, roots):  # as in `return logits, loss`
                    roots = losses
                self._backward(roots)
        self._recorder.end_layers()

    def _evaluate(self, evaluation: Evaluation) -> None:
        batch = self._own_copy(evaluation.call)
        if self._trainer is None:
            self._forward(batch)
        else:
            evaluate_on(self._trainer, batch.args[0], evaluation.batches)

    def _forward(self, batch: Call) -> object:
        model, step, loss = self._workload.model, self._workload.step, self._run and self._run.loss
        with torch.autocast("cpu", self._autocast) if self._autocast else contextlib.nullcontext():
            if step is not None:
                output = step(model, *batch.args)
            elif loss == "chunked" and (head := output_head(model)) is not None:
                output = chunked_loss(model, head, batch)
            else:
                output = model(*batch.args, **batch.kwargs, **(TILED_LOSS_ARGUMENTS if loss == "tiled" else {}))
            self._recorder.end_layers()
        return output

    def _backward(self, roots: list[Tensor], retain_graph: bool | None = None) -> None:
        with self._recorder.stage("backward"):
            self._sandbox.backward(roots, retain_graph=retain_graph)
            self._recorder.end_layers()

    def _replacement_of_backward(self) -> Function:
        """A trainer calls `loss.backward()` itself, and so may a step."""
        original = original_of(Tensor, "backward")

        def backward(
            loss: Tensor, gradient: Tensor | None = None, retain_graph: bool | None = None, **options: object
        ) -> None:
            if running_node() is not None or in_custom_forward():  # inside a kernel of the user's
                original(loss, gradient, retain_graph, **options)
            else:
                self._differentiated.update(map(number_of, nodes_behind([loss])))
                self._backward([loss], retain_graph or bool(options.get("create_graph")))

        return backward

    def _in_stage(self, stage: Stage, function: Function) -> Function:
        @functools.wraps(function)
        def staged(*args: object, **kwargs: object) -> object:
            with self._recorder.stage(stage):
                return function(*args, **kwargs)

        return staged

    def _may_guess(self, unknown: Tensor) -> bool:
        if self._recorder.is_inside_a_model():
            return False
        if unknown.dtype is torch.bool and unknown.numel() == 1 and self._trainer is None:
            self._assumptions[_GUESSED_BRANCH] = None
        return True

    def _own_copy(self, call: Call, times: int | None = None) -> Call:
        """A copy whose memory counts as the step's, and which the model may overwrite. Or the memory of several."""
        dtype = next(self._workload.parameters(), torch.empty(())).dtype
        converts = self._run is not None and (self._run.casts_everything or not (self._workload.step or self._trainer))

        def copy(tensor: Tensor) -> Tensor:
            if times is not None:
                return tensor.new_empty(times, *tensor.shape)
            copied = tensor.detach().to(
                self._device, dtype if converts and tensor.is_floating_point() else None, copy=True
            )
            # Autograd forbids writing to a leaf that requires gradients, but not to its clone.
            return copied.requires_grad_().clone() if tensor.requires_grad else copied

        return Call((), {}) if times == 0 else Copier(copy)(call)


def _leads_to_all(losses: list[Tensor], outputs: list[Tensor]) -> bool:
    """Whether the losses were computed from all the other outputs. If not, they are only auxiliary ones."""
    return set(nodes_behind(losses)).issuperset(map(node_of, outputs))


def _can_generate(model: Module) -> bool:
    return hasattr(type(model), "generate")


def _backward_roots(output: object) -> list[Tensor]:
    """What training would differentiate: the loss, or else the logits, or else all that the model returns."""
    for name in ("loss", "logits"):
        value = output.get(name) if isinstance(output, dict) else getattr(output, name, None)
        if isinstance(value, Tensor) and value.requires_grad:
            return [value]
    leaves = []
    for leaf in tree_leaves(output):
        if isinstance(leaf, Tensor):
            leaves.append(leaf)
        else:  # torch does not look inside a dataclass, a namespace or a dict of the user's own class
            leaves += tree_leaves(dict(leaf if isinstance(leaf, dict) else getattr(leaf, "__dict__", {})))
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]
