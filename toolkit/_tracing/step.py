"""Tracing one training step: of a stand-in on fake tensors, or of a live model with its real values."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.nn import Module
from torch.optim import Optimizer

from toolkit._backends.torch.dispatch import FunctionMode, modes_suspended
from toolkit._backends.transformers import attention_replaced, configs_in, use_visible_kernels
from toolkit._backends.trl import cuda_replacements
from toolkit._backends.wrappers import unwrapped
from toolkit._inventory import Inventory
from toolkit._runs.spec import RunSpec
from toolkit._tracing.calls import Call, Evaluation
from toolkit._tracing.failures import explained
from toolkit._tracing.isolation.fake import FakeSandbox
from toolkit._tracing.isolation.randomness import HIGHEST_DRAW
from toolkit._tracing.isolation.sandbox import Sandbox
from toolkit._tracing.isolation.switches import replaced
from toolkit._tracing.kernels.cuda import autocast_replacements, call_as_on_cuda, flash_attention
from toolkit._tracing.kernels.loss import add_matmul
from toolkit._tracing.kernels.scan import scan_replacements
from toolkit._tracing.models.meta_copy import meta_copy
from toolkit._tracing.models.stand_in import Source, make_stand_in
from toolkit._tracing.passes import Passes
from toolkit._tracing.recorder import Recorder
from toolkit._tracing.trace import Trace
from toolkit._tracing.trainers.steps import optimizer_of
from toolkit._tracing.workload import Step, Workload
from toolkit.errors import UnsupportedModelError

if TYPE_CHECKING:
    from transformers import Trainer

NO_LOSS = (
    "The model returned no loss, so its outputs stand in for one, and what your loss takes is not counted. "
    "Pass step=, or inputs= with the labels."
)
_REFERENCE_SCAN = "Mamba's scan is counted as transformers' own code runs it. With mamba_ssm, a GPU needs far less."


class Tracer:
    """Builds the stand-in for a run once, and traces it for any batch. It takes no memory.

    `if_values_are_read` is what to advise the user if the model cannot run without them.
    """

    def __init__(
        self,
        source: Module | Mapping[str, Any],
        run: RunSpec,
        if_values_are_read: str,
        step: Step | None = None,
        trainer: Trainer | None = None,
    ) -> None:
        self._source: Source = Workload(source, step, trainer) if isinstance(source, Module) else source
        self._step = step
        self._run = run
        self._advice = f"; if it reads the values of activations, {if_values_are_read}"
        self._build(share_layers=True)

    def trace(self, call: Call, *, made_up: bool, training: bool = True, evaluation: Evaluation | None = None) -> Trace:
        """`made_up` says that the call is ours and not the user's. Unless `training`, the step is one eval pass."""
        attempt = functools.partial(self._trace, call, made_up, training, evaluation)
        trace, sandbox = self._folded_if_possible(attempt, HIGHEST_DRAW)
        if isinstance(self._source, Workload) and sandbox.randomness.fixed_draws:
            with contextlib.suppress(UnsupportedModelError):  # it may skip all that is trained
                other, _ = self._folded_if_possible(attempt, 0.0)
                if _activations(other) != _activations(trace):
                    trace = _noting(
                        max(trace, other, key=_activations), "Of its random branches, the dearest is traced."
                    )
        if sandbox.randomness.has_chosen and (self._step or isinstance(self._source, Workload)):
            trace = _noting(trace, "The step makes random choices, and one draw was traced. Another may cost more.")
        return trace

    def from_trainer(self, parameters: object) -> Optimizer:
        """An optimizer function, for a run with a trainer. It has all the layers, and not one of each kind."""
        with modes_suspended():
            copied: Any = meta_copy(self._source, self.stand_in.inventory)  # type: ignore[type-var]
        return optimizer_of(copied.trainer)

    def _build(self, *, share_layers: bool) -> None:
        self.stand_in = make_stand_in(self._source, self._run, share_layers=share_layers)
        if not isinstance(self._source, Workload):
            vars(self.stand_in.workload)["step"] = self._step

    def _folded_if_possible(self, attempt: functools.partial[Trace], lone_draw: float) -> tuple[Trace, Sandbox]:
        if self.stand_in.shared:
            with contextlib.suppress(UnsupportedModelError):
                return attempt(sandbox := FakeSandbox(lone_draw=lone_draw)), sandbox
            self._build(share_layers=False)  # it needs each of its layers
        return attempt(sandbox := FakeSandbox(lone_draw=lone_draw)), sandbox

    def _trace(
        self, call: Call, made_up: bool, training: bool, evaluation: Evaluation | None, sandbox: Sandbox
    ) -> Trace:
        stand_in = self.stand_in

        def work(workload: Workload, shared: set[Module], call: Call, evaluation: Evaluation | None) -> Trace:
            with modes_suspended():
                recorder = Recorder(workload, shared=shared)
            scans = scan_replacements(sandbox.copy.files)
            with self._kernels(workload), replaced(scans):
                trace = Passes(workload, sandbox, recorder, self._run).record(call, training, evaluation)
            return _noting(trace, _REFERENCE_SCAN) if scans and self._run.device.is_cuda else trace

        advice = _advice(stand_in.workload, call, made_up) + self._advice
        with explained(f"run {type(stand_in.workload.trainer or stand_in.model).__name__} without memory", advice):
            trace = sandbox.run(work, stand_in.workload, stand_in.shared, call, evaluation)
        return replace(trace, weights=stand_in.weights(), assumptions=(*stand_in.assumptions, *trace.assumptions))

    @contextlib.contextmanager
    def _kernels(self, workload: Workload) -> Iterator[None]:
        with contextlib.ExitStack() as kernels:
            if self._run.device.is_cuda:
                kernels.enter_context(replaced(autocast_replacements() + cuda_replacements(add_matmul)))
                kernels.enter_context(FunctionMode(functools.partial(call_as_on_cuda, self._run.device.name)))
            if self.stand_in.uses_flash:
                kernels.enter_context(attention_replaced(workload, flash_attention))
            yield


def trace_with_values(
    model: Module, inventory: Inventory, call: Call, *, made_up: bool, training: bool = True, step: Step | None = None
) -> Trace:
    """Trace a live model on its own device and weights. The pass takes the memory of its activations."""
    sandbox, workload = Sandbox(), Workload(model, step)
    packed = {entry.name.rpartition(".")[0] for entry in inventory.entries if entry.packed or entry.unknown}
    device = next(model.parameters(), next(model.buffers(), torch.empty(()))).device if made_up else None

    def work(workload: Workload, call: Call) -> Trace:
        for config in configs_in(workload):
            use_visible_kernels(config)
        with modes_suspended():
            recorder = Recorder(workload, packed=packed)
        return Passes(workload, sandbox, recorder, None, device).record(call, training)

    with explained(f"run {type(unwrapped(model)).__name__}", _advice(workload, call, made_up)):
        return sandbox.run(work, workload, call)


def _advice(workload: Workload, call: Call, made_up: bool) -> str:
    if workload.trainer is not None:
        return "Check that trainer.train() gets through a step"
    if workload.step is not None:
        return "Check that step(model, inputs) works"
    if made_up:
        return "If it needs other inputs than those that were made up, pass inputs= in place of seq_len"
    if call.kwargs:
        return "Check that model(**inputs) works. If the model takes the dict itself, wrap it: inputs=(batch,)"
    return f"Check that model({'*' * (len(call.args) > 1)}inputs) works"


def _activations(trace: Trace) -> int:
    """Their peak, in bytes."""
    return int(np.concatenate([segment.memory[:, 0] for segment in trace.segments]).cumsum().max(initial=0))


def _noting(trace: Trace, assumption: str) -> Trace:
    return replace(trace, assumptions=(*trace.assumptions, assumption))
