"""What one step asks of the hardware, from a trace: FLOPs, bytes and kernel launches. No efficiency goes in here."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from toolkit.planning._machine import Machine

if TYPE_CHECKING:
    from toolkit._runs.sharding import Strategy
    from toolkit._tracing.optimizer import OptimizerTrace
    from toolkit._tracing.trace import OpRecord, Trace

MATMUL, ATTENTION, OTHER = range(3)

_NO_KERNEL = ("empty", "lift_fresh", "_local_scalar_dense", "toolkit.decode")
_LOOKUPS = ("aten.embedding", "aten.index", "aten.index_select", "aten.gather", "aten.nll_loss_forward")


class Kernels(NamedTuple):
    """One entry for each distinct kernel of a micro-batch."""

    kind: NDArray[np.int64]
    compute: NDArray[np.float64]  # seconds at the rate of the card's best matmul
    traffic: NDArray[np.float64]  # seconds at the full bandwidth of its memory
    unpacking: NDArray[np.float64]  # the same, for writing a dequantised weight
    repeats: NDArray[np.float64]  # in one optimizer step


class Work(NamedTuple):
    """One optimizer step of one device. Bytes that cross a link are those of the whole collective."""

    kernels: Kernels
    model_flops: float
    optimizer_bytes: float
    collective_bytes: float
    collectives: float
    host_bytes: float  # to and from the host
    decode_steps: int
    decode_bytes: float  # read in each of those
    decode_launches: float


def work_of(trace: Trace, strategy: Strategy, optimizer: OptimizerTrace, machine: Machine) -> Work:
    run = strategy.run
    rows, model_flops, linear_layers = [], 0, 0
    decode_steps = decode_bytes = decode_launches = 0
    for operator, count, stage in trace.operators():
        repeats = count * (1 if stage == "generation" else run.accumulation)  # answers are drawn once for a step
        if operator.name == "toolkit.decode":
            decode_steps += operator.inputs[0].shape[1]
            decode_bytes = strategy.sizes.total + operator.allocated // 2  # on average, half the KV cache
        if not any(word in operator.name for word in _NO_KERNEL):
            rows.append((*_costs(operator, machine, run.compute_dtype), repeats))
            decode_launches += count * (stage == "generation")
        if stage in ("forward", "backward") and operator.phase != "recompute":
            model_flops += repeats * (operator.flops - operator.surplus)
        linear_layers += count * (stage == "forward" and operator.flops > 0 and "attention" not in operator.name)
    kind, *costs = np.array(rows).T
    # Each further micro-batch adds to the gradients, which reads two tensors and writes one.
    accumulating = 3 * strategy.whole_gradients * (run.accumulation - 1)
    return Work(
        Kernels(kind.astype(np.int64), *costs),
        model_flops,
        optimizer.traffic + accumulating * (run.offload is None),
        *_communication(strategy, linear_layers),
        _to_and_from_host(strategy),
        decode_steps,
        decode_bytes,
        decode_launches,
    )


def _costs(operator: OpRecord, machine: Machine, compute_dtype: str) -> tuple[int, float, float, float]:
    written = sum(spec.nbytes for spec in operator.outputs)
    # A trace has shapes and no strides, so an input that is broadcast looks larger than the memory that is read.
    read = written if operator.name in _LOOKUPS else sum(spec.nbytes for spec in operator.inputs)
    traffic = (read + written) / machine.memory
    if not operator.flops:
        return OTHER, 0, traffic, 0
    is_quantised = operator.name.startswith("toolkit.quantised")
    # The stand-ins for a loss and a quantised layer cast their operands inside. A layer's own kernel shows none.
    casts = is_quantised or "chunked_loss" in operator.name or not operator.inputs
    dtype = compute_dtype if casts else operator.inputs[-1 if operator.name == "toolkit.added_matmul" else 0].dtype
    rate = machine.best_share * machine.peak(dtype, is_convolution="convolution" in operator.name)
    unpacking = operator.outputs[0].nbytes / machine.memory if is_quantised and operator.outputs else 0
    kind = ATTENTION if "attention" in operator.name else MATMUL
    return kind, operator.flops * operator.unmasked / rate, traffic, unpacking


def _communication(strategy: Strategy, linear_layers: int) -> tuple[float, float]:
    """The bytes and the number of all-gathers and reduce-scatters. An all-reduce is one of each."""
    run, gradients = strategy.run, strategy.whole_gradients
    if run.devices == 1:
        return 0, 0
    layers = len(strategy.sizes.by_layer) + 1
    reductions = run.accumulation if run.sharding in ("zero2", "zero3") or run.syncs_each_batch else 1
    if run.sharding not in ("fsdp", "zero3"):
        return gradients * (reductions + 1), layers * (reductions + 1)
    gathers = run.accumulation * (2 if run.reshards else 1)  # for the forward pass, and again for the backward
    weights = strategy.sizes.total - (strategy.sizes.quantised if run.shards_quantised is False else 0)
    units = linear_layers if run.sharding == "zero3" else layers  # DeepSpeed gathers module by module
    return weights * gathers + gradients * reductions, units * gathers + layers * reductions


def _to_and_from_host(strategy: Strategy) -> float:
    run, gradients = strategy.run, strategy.whole_gradients
    if run.offload == "weights":
        return run.accumulation * strategy.share(2 * strategy.sizes.total + gradients)
    if run.offload == "optimizer":  # gradients go there, and updated weights come back
        return (run.accumulation + 1) * (strategy.share(gradients) if run.uses_deepspeed else gradients)
    return 0
