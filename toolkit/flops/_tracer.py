"""Choosing between a trace without memory and one with a live model's real values. This file imports torch."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module

from toolkit._backends.deepspeed import Zero2Shard
from toolkit._backends.torch.nn import forward_hooks
from toolkit._backends.wrappers import unwrapped
from toolkit._devices import Device
from toolkit._inventory import Inventory
from toolkit._runs.spec import RunSpec
from toolkit._tracing.calls import Call
from toolkit._tracing.models.stand_in import inventory_of_traceable
from toolkit._tracing.step import Tracer, trace_with_values
from toolkit._tracing.trace import Trace
from toolkit._tracing.workload import Step
from toolkit.errors import UnsupportedModelError


class FlopTracer:
    """A live model runs with its real weights where they could matter: on the user's own batch, under the user's hooks,
    with a quantiser's kernels, or if it turns out to need them. Otherwise it takes no memory, as a config does."""

    def __init__(self, source: Module | Mapping[str, Any], *, training: bool, step: Step | None) -> None:
        self._step = step
        self._source = source
        self._training = training
        self._live: Module | None = None  # the model, if this process has all its weights
        if isinstance(source, Module):
            self.inventory = inventory_of_traceable(source)
            self._live = source if _has_all_weights(source, self.inventory) else None
        else:
            self.inventory = self._without_memory.stand_in.inventory
        self.model = self._without_memory.stand_in.model if self._live is None else unwrapped(self._live)

    def trace(self, call: Call, *, made_up: bool, with_values: bool) -> Trace:
        if self._live is None:
            return self._without_memory.trace(call, made_up=made_up, training=self._training)
        is_quantised = any(entry.packed or entry.unknown for entry in self.inventory.entries)
        if made_up and not (with_values or is_quantised or any(map(forward_hooks, self._live.modules()))):
            with contextlib.suppress(UnsupportedModelError):
                return self._without_memory.trace(call, made_up=True, training=self._training)
        return trace_with_values(
            self._live, self.inventory, call, made_up=made_up, training=self._training, step=self._step
        )

    @functools.cached_property
    def _without_memory(self) -> Tracer:
        # No dtype changes a count, and every model runs in float32 with eager attention.
        is_live = isinstance(self._source, Module)
        run = RunSpec(Device("cpu", None), precision="32-true", attn_implementation=None if is_live else "eager")
        return Tracer(self._source, run, "pass a live model with real weights", self._step)


def _has_all_weights(model: Module, inventory: Inventory) -> bool:
    tensors: list[Tensor] = [*model.parameters()] or [*model.buffers()]
    is_on_meta = bool(tensors) and all(tensor.is_meta for tensor in tensors)
    # ZeRO-1 and ZeRO-2 shard only gradients and optimizer state.
    return not is_on_meta and all(
        entry.shard is None or isinstance(entry.shard, Zero2Shard) for entry in inventory.entries
    )
