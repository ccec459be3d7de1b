"""From what a user passes to a trace: read the run, build the model, make a batch, and trace it.

This file imports torch only once the arguments have been checked.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from toolkit._architecture.config import ConfigLike, load_config
from toolkit._architecture.nearest import nearest_llama
from toolkit._base.arguments import check_integer
from toolkit._base.imports import is_module, is_trainer
from toolkit._runs.arguments import Arguments, read_arguments
from toolkit._runs.settings import Found
from toolkit._runs.sharding import STRATEGIES, Strategy
from toolkit._runs.spec import Offload, Sharding, checked, read_setup
from toolkit._tracing.trainers.settings import read_trainer
from toolkit.errors import UnsupportedModelError

if TYPE_CHECKING:
    from transformers import Trainer

    from toolkit._tracing.batches import Batch
    from toolkit._tracing.optimizer import OptimizerTrace
    from toolkit._tracing.trace import Trace

Trainable: TypeAlias = "ConfigLike | Trainer | Job"
"""What an estimate is about. Users never make a `Job`: see `Job.of`."""
Step: TypeAlias = Callable[[Any, Any], object]
"""`step(model, batch)` returns the loss."""
Fetch: TypeAlias = Callable[[str, str], "str | os.PathLike[str] | None"]
"""`hub.cached_file`, which lies in a layer above."""


def given_batch_size(batch_size: int, inputs: object) -> int | None:
    """The argument of an estimate. None if the batch has the size that a trainer, `args` or `inputs` give it."""
    size = None if batch_size is DEFAULT_BATCH_SIZE else check_integer("batch_size", batch_size)
    if inputs is None or callable(inputs):
        return size
    if size not in (None, 1):
        raise ValueError(f"batch_size is {size}, but inputs is a whole batch already; pass only one of them")
    return None


class _NotGiven(int):
    pass


DEFAULT_BATCH_SIZE = _NotGiven(1)
"""Tells a batch size that was left out from a 1 that is to win over a trainer's."""


class Job:
    """One run, which can be traced at any batch size. `setup` holds the user's keywords."""

    def __init__(
        self,
        source: Trainable,
        seq_len: int | None,
        inputs: object,
        step: Step | None,
        args: Arguments | None,
        setup: Mapping[str, object],
        *,
        fetch: Fetch,
    ) -> None:
        trainer = source if is_trainer(source) else None
        _check_arguments(trainer is not None, seq_len, inputs, step, setup)
        found = Found() if trainer is None else read_trainer(trainer)
        has_own_optimizer = trainer is not None and "optimizer" not in {*found, *setup}
        if args is not None:
            found |= {name: value for name, value in read_arguments(args).items() if _applies(name, source, step)}
        if "precision" in setup and found.get("dtype") == "auto":
            del found["dtype"]  # a precision that the user asks for converts a trainer's weights
        elif step is not None and setup.get("precision") == "32-true":
            found.setdefault("dtype", "auto")
        batch_size = check_integer("batch_size", found.pop("batch_size", 1))
        own_length = found.pop("seq_len", None)
        seq_len = own_length if seq_len is None and inputs is None else seq_len
        if seq_len is None and inputs is None and trainer is None:
            raise ValueError("expected either seq_len or inputs, got neither")
        seq_len = None if seq_len is None else check_integer("seq_len", seq_len)
        self.run = read_setup(setup, found if found.get("uses_trainer") else None)
        self.run = replace(self.run, dtype=self.run.dtype or found.get("dtype"))
        self.caveats: dict[str, None] = {}  # the assumptions so far that may make a result far off
        model: Any = source if trainer is None else trainer.model
        model = model if is_module(model) else config_of(model, fetch)

        if isinstance(model, dict) and (llama := nearest_llama(model)):
            note = f"transformers has no {model['model_type']}, so a Llama of the same sizes stands in for it."
            model, self.run = llama, replace(self.run, notes=(*self.run.notes, note))

        from toolkit._tracing.batches import Batches
        from toolkit._tracing.step import Tracer

        self._tracer = Tracer(model, self.run, "only a real step under measure_memory can tell", step, trainer)
        self._check_stand_in()
        if has_own_optimizer:
            self.run = replace(self.run, optimizer=self._tracer.from_trainer)
        self._batches = Batches(
            self._tracer.stand_in.model, self.run, trainer, seq_len, inputs, batch_size, is_own=bool(step)
        )
        self._traces: dict[int | None, tuple[Batch, Trace]] = {}
        self._optimizers: dict[object, OptimizerTrace] = {}

    @classmethod
    def of(
        cls,
        source: Trainable,
        seq_len: int | None,
        inputs: object,
        step: Step | None,
        args: Arguments | None,
        setup: Mapping[str, object],
        *,
        fetch: Fetch,
    ) -> Job:
        """A job may stand in place of a model, so that a search builds and traces it once for all its estimates."""
        return source if isinstance(source, Job) else cls(source, seq_len, inputs, step, args, setup, fetch=fetch)

    def moved(self, sharding: Sharding | None, offload: Offload | None, devices: int) -> Job | None:
        """The same job on other devices, sharing its traces. None if it would compute in other dtypes there."""
        moved = copy.copy(self)
        moved.run = checked(replace(self.run, sharding=sharding, offload=offload, devices=devices))
        is_same = (moved.run.casts_everything, moved.run.autocasts) == (self.run.casts_everything, self.run.autocasts)
        return moved if is_same else None

    def trace(self, batch_size: int | None = None) -> tuple[Batch, Trace]:
        """By default the batch has the size that the trainer, the arguments or the inputs give it."""
        if batch_size not in self._traces:
            self._traces[batch_size] = self._trace(batch_size)
        batch, trace = self._traces[batch_size]
        if self._tracer.stand_in.packed and self.run.sharding == "fsdp" and not self.run.shards_quantised:
            assumed = "which is assumed" if self.run.shards_quantised is None else "so here they stay whole"
            note = f"FSDP shards 4-bit weights only with a floating bnb_4bit_quant_storage, {assumed}."
            trace = replace(trace, assumptions=(*trace.assumptions, note))
        return batch, trace

    def _trace(self, batch_size: int | None) -> tuple[Batch, Trace]:
        from toolkit._tracing.models.positions import naming_excess_length
        from toolkit._tracing.step import NO_LOSS

        batch, evaluation = self._batches.training(batch_size), self._batches.evaluation
        with naming_excess_length(self._tracer.stand_in.model, batch.made_up_length) as too_long:
            trace = self._tracer.trace(batch.call, made_up=bool(batch.made_up_length), evaluation=evaluation)
        caveats = [*([f"{too_long}."] if too_long else []), *([] if trace.has_loss else [NO_LOSS])]
        self.caveats |= dict.fromkeys(caveats)
        return batch, replace(trace, assumptions=(*self._batches.notes, *trace.assumptions, *caveats))

    def strategy(self, trace: Trace) -> Strategy:
        """What one device holds of the traced step."""
        if trace.weights is None or not any(segment.gradients for segment in trace.segments):
            raise UnsupportedModelError(
                "no parameter got a gradient, so there is no training step to trace. "
                "Check that the model's output depends on a parameter that requires gradients"
            )
        segments = [segment for segment in trace.segments if len(segment.memory)]
        return STRATEGIES[self.run.sharding](self.run, trace.weights, segments)

    def trace_optimizer(self, strategy: Strategy) -> OptimizerTrace:
        from toolkit._tracing.optimizer import trace_optimizer

        key = tuple(strategy.optimized())  # the batch size does not matter
        if key not in self._optimizers:
            self._optimizers[key] = trace_optimizer(strategy)
        return self._optimizers[key]

    def _check_stand_in(self) -> None:
        stand_in = self._tracer.stand_in
        if stand_in.unknown_memory:
            raise UnsupportedModelError(stand_in.unknown_memory)
        if not any(parameter.requires_grad for parameter in stand_in.workload.parameters()):
            cause = "quantised weights cannot be trained" if stand_in.packed else "every parameter is frozen"
            raise ValueError(
                f"{cause}, so there is nothing to train; add lora (a rank or a peft config), or train in full"
            )
        if stand_in.shards_quantised is not None:
            self.run = replace(self.run, shards_quantised=stand_in.shards_quantised)


def config_of(source: ConfigLike, fetch: Fetch) -> dict[str, Any]:
    """Text that names no file or folder is a Hub id."""
    is_hub_id = isinstance(source, str) and not source.endswith(".json") and not Path(source).expanduser().exists()
    return load_config(fetch(source, "config.json") if isinstance(source, str) and is_hub_id else source)


def _check_arguments(
    is_trainer: bool, seq_len: int | None, inputs: object, step: Step | None, setup: Mapping[str, object]
) -> None:
    if seq_len is not None and inputs is not None:
        raise ValueError("expected either seq_len or inputs, got both; with inputs, leave seq_len out")
    if step is not None and not callable(step):
        raise TypeError(f"step is a {type(step).__name__}; expected a function of the model and a batch")
    if step is not None and inputs is None and not is_trainer:
        raise ValueError("step needs the batch that it is given; pass it as inputs=, in place of seq_len")
    if (step is not None or is_trainer) and setup.get("loss", "full") != "full":
        raise ValueError("a trainer or a step computes its own loss; leave loss out")
    if is_trainer and (seq_len is not None or step is not None):
        raise ValueError("a trainer has its own data and step; leave seq_len and step out, or pass a batch as inputs=")
    if is_trainer and setup.get("lora") is not None:
        raise ValueError("a trainer trains the model that it was given; add the adapters to that, and leave lora out")


def _applies(name: str, source: Trainable, step: Step | None) -> bool:
    """Whether a setting from `args` is needed. A live model has been loaded already, and a step has its own loss."""
    is_live = is_module(source) or is_trainer(source)
    return not (is_live and name in ("dtype", "quantize")) and not (name == "loss" and (step or is_trainer(source)))
