"""Forecasting speed: trace a step, list its work, and price that."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Unpack

from toolkit import hub
from toolkit._base.text import format_bytes
from toolkit._devices.names import has_any_word
from toolkit._runs.arguments import Arguments
from toolkit._runs.spec import RunSpec, Setup
from toolkit._tracing.job import DEFAULT_BATCH_SIZE, Job, Step, Trainable, given_batch_size
from toolkit.errors import UnsupportedModelError
from toolkit.memory import estimate_memory
from toolkit.planning._machine import Interconnect, Machine, find_machine
from toolkit.planning._result import TimeEstimate

if TYPE_CHECKING:
    from toolkit._tracing.trace import Trace
    from toolkit.planning._work import Work

# Of the forecast rate. A real run is more often slower than faster.
_RANGE, _WIDER_RANGE = (0.82, 1.16), (0.74, 1.18)
_CARDS_WITH_RUNS = ("a100", "h100", "3090", "4090", "a5000")
_COMPILERS = ("torch_compile", "dynamo_backend")


def estimate_time(
    model_or_config: Trainable,
    seq_len: int | None = None,
    *,
    batch_size: int = DEFAULT_BATCH_SIZE,
    inputs: Any = None,
    step: Step | None = None,
    args: Arguments | None = None,
    interconnect: Interconnect = None,
    devices_per_node: int = 8,
    compile: bool = False,
    **setup: Unpack[Setup],
) -> TimeEstimate:
    """How fast a run will train, from pricing each operator of its step. It needs no GPU and no weights.

    >>> forecast = estimate_time({"model_type": "llama"}, 2048, batch_size=4, device="H100", devices=8, sharding="fsdp")
    >>> forecast.bound_by, 5 < forecast.hours(2e9) < 10
    ('matmuls', True)

    Args:
        model_or_config: As for `toolkit.memory.estimate_memory`: a config, a Hub id, a module or a `Trainer`.
        seq_len: The tokens in a sequence.
        batch_size: The sequences in one device's micro-batch.
        inputs: Instead of those two, a micro-batch.
        step: Your own `step(model, batch)`, which returns the loss.
        args: A trainer's arguments, or the files of trl, Accelerate and DeepSpeed.
        interconnect: Between the devices of a node: "nvlink", "pcie" or bytes per second. By default the card's usual.
        devices_per_node: With more devices than this, collectives also cross a network.
        compile: Whether the model runs under `torch.compile`.
        **setup: The device, precision, adapters, sharding and so on: see `toolkit.memory.Setup`.

    Returns:
        The rate with its likely range, and where the time goes.

    Raises:
        UnknownDeviceError: The device's speed is not on record.
        UnsupportedModelError: The model could not be traced, or the run has a setting that is not modelled.
        ValueError: An option is unknown, or the options cannot run together.
    """
    from toolkit.planning._pricing import Constants, price

    if compile not in (True, False, None):
        raise ValueError(f"compile is {compile!r}; expected True or False")
    size = given_batch_size(batch_size, inputs)
    job = Job.of(model_or_config, seq_len, inputs, step, args, setup, fetch=hub.cached_file)
    run = job.run
    left_out = [setting for setting in run.unmodelled if not setting.startswith(_COMPILERS)]
    if left_out:
        raise UnsupportedModelError(f"the run's speed depends on what is not modelled: {'; '.join(left_out)}")
    is_compiled = bool(compile or run.unmodelled)
    machine = find_machine(run, interconnect, devices_per_node)
    batch, trace = job.trace(size)
    work = work_in(job, trace, machine)
    parts = price(work, run, machine, Constants(), is_compiled=is_compiled)

    seconds = sum(parts.values())
    rate = run.accumulation * (_embedded_tokens(trace) if work.decode_steps else batch.tokens) / seconds
    untried = _untried(run, trace, work)
    notes = [*run.notes, *trace.assumptions]
    if untried:
        notes.append(
            f"The range is wider than usual, since the runs behind the forecast do not cover: {', '.join(untried)}."
        )
    memory = estimate_memory(job, batch_size=size or DEFAULT_BATCH_SIZE)
    if memory.fits is False:
        needed, capacity = format_bytes(memory.required), format_bytes(memory.capacity or 0)
        notes.insert(0, f"This run does not fit: it needs {needed} of {capacity}. plan_training finds those that do.")
    low, high = _WIDER_RANGE if untried else _RANGE
    return TimeEstimate(
        step_seconds=seconds,
        tokens_per_second=rate,
        low=low * rate,
        high=high * rate,
        mfu=work.model_flops / seconds / machine.peak(run.compute_dtype),
        by_part=parts,
        setup={**batch.described, **run.described(), "interconnect": interconnect, "compile": is_compiled or None},
        notes=tuple(notes),
    )


def work_in(job: Job, trace: Trace, machine: Machine) -> Work:
    from toolkit.planning._work import work_of

    strategy = job.strategy(trace)
    return work_of(trace, strategy, job.trace_optimizer(strategy), machine)


def _embedded_tokens(trace: Trace) -> int:
    """The tokens that are trained on, where the batch holds only prompts."""
    lookups = (op for op, _, stage in trace.operators() if op.name == "aten.embedding" and stage == "forward")
    return max((lookup.inputs[1].numel for lookup in lookups), default=1)


def _untried(run: RunSpec, trace: Trace, work: Work) -> list[str]:
    """What sets this run apart from all those that the constants were fitted to."""
    names = {operator.name for operator, _, _ in trace.operators()}
    traits = {
        "this card": not has_any_word(run.device.name, _CARDS_WITH_RUNS),
        "this precision": run.compute_dtype != "bfloat16",
        "int8": run.quantize == "int8",
        "ZeRO-1 or ZeRO-2": run.sharding in ("zero1", "zero2"),
        "an offloaded optimizer": run.offload is not None and run.lora is None,
        "experts": any(operator.part == "experts" for operator, _, _ in trace.operators()),
        "convolutions": "aten.convolution" in names,
        "models without fused attention": not names & {"toolkit.attention", "aten.convolution"},
        "generation": work.decode_steps > 0,
    }
    return [trait for trait, applies in traits.items() if applies]
