"""From work to seconds.

A kernel takes as long as its arithmetic or its memory traffic, whichever is longer. The host launches kernels ahead of
the device, so their cost shows only if it exceeds the device's time: it is a floor. Collectives and offloading run
beside the kernels, and are partly hidden by them. That is all; what the hardware falls short of its figures by is in
the constants below, which `python -m benchmarks.fit_time` fits to published runs.

It breaks where kernels are far from their bounds, as tiny experts and depthwise convolutions are, and where the host
does more than launch them.
"""

from typing import NamedTuple

import numpy as np

from toolkit._runs.spec import RunSpec
from toolkit.planning._machine import Machine
from toolkit.planning._work import ATTENTION, MATMUL, OTHER, Work


class Constants(NamedTuple):
    matmul: float = 0.89
    """The share of the card's best measured rate that a model's matmuls reach."""
    throttling: float = 0.76
    """In a long run a card falls short again by this power of the share of its peak that a short test reaches."""
    attention: float = 0.74
    """The same for fused attention, counting only the blocks that it does not skip."""
    bandwidth: float = 0.92
    """The share of the memory's bandwidth that other kernels reach."""
    kernel_seconds: float = 2.9e-6
    """The device's time to start a kernel and to drain it."""
    launch_seconds: float = 1.53e-5
    """The host's time for one operator, with Python and autograd."""
    unpacking: float = 1.9
    """How many times as long dequantising a weight takes as writing it would."""
    compiled: float = 0.35
    """The share of the other kernels' bytes and launches that `torch.compile` leaves."""
    link: float = 0.82
    """The share of NVLink's or the network's rate that a collective reaches."""
    pcie: float = 0.5
    """The same for PCIe, through the host."""
    collective_seconds: float = 2.6e-4
    """The latency of one collective, with the copies and the bookkeeping around it."""
    hidden: float = 0.39
    """Of transfers that could run beside kernels, the share that does."""
    host_bandwidth: float = 2.4e10
    """The bytes per second that an offloaded optimizer moves in the host's memory, for one device."""


def price(work: Work, run: RunSpec, machine: Machine, constants: Constants, *, is_compiled: bool) -> dict[str, float]:
    """The seconds of one optimizer step, by part. Of what runs beside the kernels, only the excess is given."""
    kernels = work.kernels
    count = kernels.repeats * np.where(is_compiled & (kernels.kind == OTHER), constants.compiled, 1)
    efficiency = np.where(kernels.kind == ATTENTION, constants.attention, constants.matmul)
    efficiency = efficiency * min(1, machine.best_share) ** constants.throttling
    seconds = count * (
        np.maximum(kernels.compute / efficiency, kernels.traffic / constants.bandwidth) + constants.kernel_seconds
    )
    bandwidth = constants.bandwidth * machine.memory
    parts = {
        "matmuls": seconds[kernels.kind == MATMUL].sum(),
        "attention": seconds[kernels.kind == ATTENTION].sum(),
        "other kernels": seconds[kernels.kind == OTHER].sum(),
        "dequantising": (count * kernels.unpacking).sum() * constants.unpacking,
    }
    parts["kernel launches"] = max(0, count.sum() * constants.launch_seconds - sum(parts.values()))
    passes = sum(parts.values())

    link = machine.link * (constants.pcie if machine.is_pcie else constants.link)
    if machine.network is not None:
        link = min(link, machine.network * constants.link)
    collectives = work.collective_bytes * (1 - 1 / run.devices) / link + work.collectives * constants.collective_seconds
    offloading = work.host_bytes / (machine.host_link * constants.link)
    transfers = collectives + offloading
    exposed = 1 - constants.hidden * min(1, passes / transfers) if transfers else 0
    parts["communication"], parts["offloading"] = exposed * collectives, exposed * offloading

    parts["optimizer"] = work.optimizer_bytes / (constants.host_bandwidth if run.offload else bandwidth)
    each_token = max(work.decode_bytes / bandwidth, work.decode_launches * constants.launch_seconds)
    parts["generation"] = work.decode_steps * each_token
    return {name: float(seconds) for name, seconds in parts.items() if seconds}
