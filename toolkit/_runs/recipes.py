"""The usual ways to fine-tune, as keywords of an estimate."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from toolkit._devices.kernels import is_ampere_or_newer
from toolkit._runs.spec import Offload, Sharding

FULL, LORA, QLORA = "full", "LoRA", "QLoRA"
_SHARDINGS: tuple[Sharding, ...] = "ddp", "zero2", "zero3", "fsdp"


class Placement(NamedTuple):
    sharding: Sharding | None = None
    offload: Offload | None = None


def methods(device: object) -> dict[str, dict[str, Any]]:
    """What is trained. Each of these learns something else, so none is ever chosen in place of another."""
    is_new = is_ampere_or_newer(str(device))
    frozen = {"precision": "bf16-true"} if is_new else {"precision": "16-mixed", "dtype": "float16"}
    return {
        FULL: {"precision": "bf16-mixed" if is_new else "16-mixed"},
        LORA: {**frozen, "lora": 16},
        QLORA: {**frozen, "lora": 16, "quantize": "nf4"},
    }


def placements(method: str, devices: int) -> tuple[list[Placement], list[Placement]]:
    """Where the weights may go: on the devices alone, and as a last resort, partly on the host."""
    with_host = [Placement("fsdp", "weights")]
    if method != FULL:  # adapters have next to no state to shard
        return [Placement()] if devices == 1 else [Placement("ddp"), Placement("fsdp")], with_host
    on_devices = [Placement()] if devices == 1 else [*map(Placement, _SHARDINGS)]
    return on_devices, [Placement("zero2", "optimizer"), *with_host]


def describe(setup: Mapping[str, Any]) -> str:
    """Such as "FSDP, checkpointing, chunked loss"."""
    sharding = str(setup.get("sharding") or "").upper().replace("ZERO", "ZeRO-")
    offload = setup.get("offload") and f"{setup['offload']} offloaded"
    loss = setup.get("loss", "full") != "full" and f"{setup['loss']} loss"
    return ", ".join(filter(None, [sharding, offload, setup.get("recompute") and "checkpointing", loss]))
