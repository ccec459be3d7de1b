"""Tracing one forward and backward pass: of a stand-in on fake tensors, or of a live model with its real values."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import Module

from toolkit._backends.torch.dispatch import FunctionMode, modes_suspended, tree_leaves, tree_map_only
from toolkit._backends.transformers import attention_replaced, configs_in, use_visible_kernels
from toolkit._backends.wrappers import unwrapped
from toolkit._inventory import Inventory
from toolkit._runs.spec import RunSpec
from toolkit._tracing.calls import Call
from toolkit._tracing.failures import explained
from toolkit._tracing.isolation.fake import FakeSandbox
from toolkit._tracing.isolation.sandbox import Sandbox
from toolkit._tracing.kernels.cuda import call_as_on_cuda, flash_attention
from toolkit._tracing.kernels.loss import chunked_loss, output_head
from toolkit._tracing.models.stand_in import Source, make_stand_in
from toolkit._tracing.recorder import Recorder
from toolkit._tracing.trace import Trace
from toolkit.errors import UnsupportedModelError


class Tracer:
    """Builds the stand-in for a run once, and traces it for any batch. It takes no memory.

    `if_values_are_read` is what to advise the user if the model cannot run without them.
    """

    def __init__(self, source: Source, run: RunSpec, if_values_are_read: str) -> None:
        self._source = source
        self._run = run
        self._advice = f"; if it reads the values of activations, {if_values_are_read}"
        self.stand_in = make_stand_in(source, run, share_layers=True)

    def trace(self, call: Call, *, made_up: bool, training: bool = True) -> Trace:
        """`made_up` says that the call is ours and not the user's. Unless `training`, the step is one eval pass."""
        if self.stand_in.shared:
            with contextlib.suppress(UnsupportedModelError):
                return self._trace(call, made_up, training)
            self.stand_in = make_stand_in(self._source, self._run, share_layers=False)  # it needs each of its layers
        return self._trace(call, made_up, training)

    def _trace(self, call: Call, made_up: bool, training: bool) -> Trace:
        run, stand_in, sandbox = self._run, self.stand_in, FakeSandbox()

        def work(model: Module, shared: set[Module], call: Call) -> Trace:
            with modes_suspended():
                recorder = Recorder(model, shared=shared)
            head = output_head(model) if run.loss == "chunked" else None
            dtype = next(model.parameters(), torch.empty(())).dtype

            def convert(tensor: Tensor) -> Tensor:
                return tensor.to(dtype) if tensor.is_floating_point() else tensor

            def forward(batch: Call) -> object:
                with torch.autocast("cpu", getattr(torch, run.compute_dtype), enabled=run.autocasts):
                    output = model(*batch.args, **batch.kwargs) if head is None else chunked_loss(model, head, batch)
                    recorder.end_layers()
                return output

            with contextlib.ExitStack() as kernels:
                if run.device.is_cuda:
                    kernels.enter_context(FunctionMode(call_as_on_cuda))
                if stand_in.uses_flash:
                    kernels.enter_context(attention_replaced(model, flash_attention))
                return _record(sandbox, recorder, model, lambda: _own_batch(call, convert), forward, training)

        with explained(f"run {type(stand_in.model).__name__} without memory", _advice(made_up) + self._advice):
            trace = sandbox.run(work, stand_in.model, stand_in.shared, call)
        return replace(trace, weights=stand_in.weights(), assumptions=tuple(stand_in.assumptions))


def trace_with_values(
    model: Module, inventory: Inventory, call: Call, *, made_up: bool, training: bool = True
) -> Trace:
    """Trace a live model on its own device and weights. The pass takes the memory of its activations."""
    sandbox = Sandbox()
    packed = {entry.name.rpartition(".")[0] for entry in inventory.entries if entry.packed or entry.unknown}

    def work(model: Module, call: Call) -> Trace:
        for config in configs_in(model):
            use_visible_kernels(config)
        with modes_suspended():
            recorder = Recorder(model, packed=packed)
        device = next(model.parameters(), next(model.buffers(), torch.empty(()))).device

        batch = functools.partial(_own_batch, call, lambda tensor: tensor.to(device) if made_up else tensor)
        return _record(sandbox, recorder, model, batch, lambda batch: model(*batch.args, **batch.kwargs), training)

    with explained(f"run {type(unwrapped(model)).__name__}", _advice(made_up)):
        return sandbox.run(work, model, call)


def _advice(made_up: bool) -> str:
    return (
        "If it needs other inputs than those that were made up, pass inputs="
        if made_up
        else "Check that model(inputs) works"
    )


def _own_batch(call: Call, convert: Callable[[Tensor], Tensor]) -> Call:
    """A copy whose memory counts as the step's, and which the model may overwrite."""

    def copy(tensor: Tensor) -> Tensor:
        copied = convert(tensor.detach().clone())
        # Autograd forbids writing to a leaf that requires gradients, but not to its clone.
        return copied.requires_grad_().clone() if tensor.requires_grad else copied

    return Call(*tree_map_only(Tensor, copy, tuple(call)))


def _record(
    sandbox: Sandbox,
    recorder: Recorder,
    model: Module,
    make_batch: Callable[[], Call],
    forward: Callable[[Call], object],
    training: bool,
) -> Trace:
    for module in model.modules():
        # In training mode, synchronised batch norm would wait for the other ranks.
        module.training = training and not isinstance(module, torch.nn.SyncBatchNorm)
    for config in configs_in(model):
        vars(config)["use_cache"] = False

    def step() -> None:
        batch = make_batch()  # a training loop holds it until the backward pass is over
        roots = _backward_roots(forward(batch))
        recorder.begin_backward()
        if roots and training:
            sandbox.backward(roots)
        recorder.end_layers()

    with recorder, torch.set_grad_enabled(training):
        step()
    return recorder.finish()


def _backward_roots(output: object) -> list[Tensor]:
    """What training would differentiate: the loss, or else the logits, or else all that the model returns."""
    for name in ("loss", "logits"):
        value = output.get(name) if isinstance(output, dict) else getattr(output, name, None)
        if isinstance(value, Tensor) and value.requires_grad:
            return [value]
    values = []
    for leaf in tree_leaves(output):
        if isinstance(leaf, Tensor):
            values.append(leaf)
        else:  # torch does not look inside a dataclass, a namespace or a dict of the user's own class
            values += tree_leaves(dict(leaf if isinstance(leaf, dict) else getattr(leaf, "__dict__", {})))
    return [value for value in values if isinstance(value, Tensor) and value.requires_grad]
