"""The options that describe a training run, and the checks on them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, get_args

from toolkit._base.arguments import as_integer, check_integer
from toolkit._base.imports import is_instance
from toolkit._devices import Device, find_device

if TYPE_CHECKING:
    import torch
    from peft import PeftConfig

Precision: TypeAlias = Literal["bf16-mixed", "16-mixed", "bf16-true", "32-true"]
OptimizerName: TypeAlias = Literal["adamw", "adamw_foreach", "adamw_8bit", "adafactor", "sgd"]
OptimizerFactory: TypeAlias = "Callable[[list[torch.nn.Parameter]], torch.optim.Optimizer]"
Recompute: TypeAlias = Literal["full"]
Loss: TypeAlias = Literal["full", "chunked"]
Quantize: TypeAlias = Literal["nf4", "int8"]
Attention: TypeAlias = Literal["eager", "sdpa", "flash_attention_2"]
Sharding: TypeAlias = Literal["ddp", "fsdp", "zero1", "zero2", "zero3"]


class Setup(TypedDict, total=False):
    """The keywords of `estimate_memory` and `largest_batch`.

    >>> from toolkit.memory import estimate_memory
    >>> qlora = Setup(precision="bf16-true", lora=16, quantize="nf4", recompute="full")
    >>> estimate_memory({"model_type": "llama"}, 512, capacity="12GiB", **qlora).fits
    True
    """

    precision: Precision
    """By default "bf16-mixed": float32 weights under autocast."""
    optimizer: OptimizerName | OptimizerFactory
    """By default "adamw", which is fused. A function is given a list of parameters, and returns an optimizer."""
    recompute: Recompute | None
    """"full" checkpoints every layer."""
    accumulation: int
    """Micro-batches in a step."""
    loss: Loss
    """"chunked" never holds all the logits."""
    lora: int | PeftConfig | None
    """A rank, for adapters on all linear layers; or any peft config."""
    quantize: Quantize | None
    """bitsandbytes' format for the frozen linear layers."""
    attn_implementation: Attention | None
    """By default the model's own."""
    sharding: Sharding | None
    devices: int
    device: str | torch.device
    """"cuda" (the default), "cpu", or a name such as "RTX 4090"."""
    capacity: int | str | None
    """Bytes, or a size such as "24GiB". By default that of `device`, if it is known."""


CHOICES: dict[str, tuple[str | None, ...]] = {
    "precision": get_args(Precision),
    "optimizer": get_args(OptimizerName),
    "recompute": (None, *get_args(Recompute)),
    "loss": get_args(Loss),
    "quantize": (None, *get_args(Quantize)),
    "attn_implementation": (None, *get_args(Attention)),
    "sharding": (None, *get_args(Sharding)),
}


@dataclasses.dataclass(frozen=True)
class RunSpec:
    """A `Setup` that has been checked, with its defaults filled in."""

    device: Device
    precision: Precision = "bf16-mixed"
    optimizer: OptimizerName | OptimizerFactory = "adamw"
    recompute: Recompute | None = None
    accumulation: int = 1
    loss: Loss = "full"
    lora: int | PeftConfig | None = None
    quantize: Quantize | None = None
    attn_implementation: Attention | None = None
    sharding: Sharding | None = None
    devices: int = 1

    @property
    def compute_dtype(self) -> str:
        return {"16-mixed": "float16", "32-true": "float32"}.get(self.precision, "bfloat16")

    @property
    def compute_itemsize(self) -> int:
        return 4 if self.precision == "32-true" else 2

    @property
    def is_mixed(self) -> bool:
        return self.precision.endswith("mixed")

    @property
    def autocasts(self) -> bool:
        return self.is_mixed and not self.casts_everything

    @property
    def casts_everything(self) -> bool:
        """DeepSpeed, and FSDP in mixed precision, compute with all weights in one dtype, adapters included."""
        return self.is_mixed if self.sharding == "fsdp" else self.sharding in ("zero1", "zero2", "zero3")

    def described(self) -> dict[str, object]:
        """The options as plain data."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        values["device"] = self.device.name
        if callable(self.optimizer):
            values["optimizer"] = getattr(self.optimizer, "__name__", type(self.optimizer).__name__)
        if self.lora is not None and not isinstance(self.lora, int):
            rank = f"(r={self.lora.r})" if hasattr(self.lora, "r") else ""
            values["lora"] = type(self.lora).__name__ + rank
        return values


def read_setup(setup: Mapping[str, Any]) -> RunSpec:
    values = dict(setup)
    for name, value in values.items():
        if name not in Setup.__annotations__:
            raise ValueError(f"there is no option {name!r}; the options are {', '.join(Setup.__annotations__)}")
        if name in CHOICES and value not in CHOICES[name] and not (name == "optimizer" and callable(value)):
            also = ", or a function of the parameters" if name == "optimizer" else ""
            raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, CHOICES[name]))}{also}")
    for name in ("accumulation", "devices"):
        values[name] = check_integer(name, values.get(name, 1))
    lora = values.get("lora")
    if as_integer(lora) is not None:
        values["lora"] = check_integer("lora", lora)
    elif lora is not None and not is_instance(lora, "peft", "PeftConfig"):
        raise ValueError(f"lora is {lora!r}; expected None, a rank or a peft config")
    values["device"] = find_device(values.get("device", "cuda"), values.pop("capacity", None))
    run = RunSpec(**values)
    _check_mix(run)
    return run


def _check_mix(run: RunSpec) -> None:
    if run.devices > 1 and run.sharding is None:
        choices = ", ".join(map(repr, get_args(Sharding)))
        raise ValueError(f"devices is {run.devices}, so sharding must say how they share the work: one of {choices}")
    if run.quantize == "int8" and run.sharding in ("fsdp", "zero3"):
        raise ValueError(
            f"{run.sharding} cannot shard int8 weights; quantize to 'nf4', or use 'ddp', 'zero1' or 'zero2'"
        )
    if run.attn_implementation == "flash_attention_2":
        if not run.device.is_cuda:
            raise ValueError("flash_attention_2 does not run on a CPU; choose 'sdpa' or 'eager', or another device")
        if run.precision == "32-true":
            raise ValueError(
                "flash_attention_2 does not run in float32; choose 'sdpa' or 'eager', "
                "or a precision of 'bf16-mixed', '16-mixed' or 'bf16-true'"
            )
