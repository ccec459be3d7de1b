"""The options that describe a training run, and the checks on them."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, get_args

from toolkit._base.arguments import as_integer, check_integer
from toolkit._base.imports import is_instance
from toolkit._devices import Device, find_device
from toolkit._devices.kernels import is_ampere_or_newer

if TYPE_CHECKING:
    import torch
    from peft import PeftConfig
    from torch.optim import Optimizer

Precision: TypeAlias = Literal["bf16-mixed", "16-mixed", "bf16-true", "32-true"]
OptimizerName: TypeAlias = Literal["adamw", "adamw_foreach", "adamw_8bit", "adafactor", "sgd"]
OptimizerFactory: TypeAlias = "Callable[[list[torch.nn.Parameter]], Optimizer | Sequence[Optimizer]]"
Dtype: TypeAlias = Literal["float32", "bfloat16", "float16"]
Recompute: TypeAlias = Literal["full"]
Loss: TypeAlias = Literal["full", "chunked", "tiled"]
Quantize: TypeAlias = Literal["nf4", "int8"]
Attention: TypeAlias = Literal["eager", "sdpa", "flash_attention_2"]
Sharding: TypeAlias = Literal["ddp", "fsdp", "zero1", "zero2", "zero3"]
Offload: TypeAlias = Literal["optimizer", "weights"]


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
    """By default "adamw", which is fused. A function is given the parameters, and returns an optimizer or several."""
    dtype: Dtype | torch.dtype | None
    """That of the stored weights, such as "bfloat16" under "bf16-mixed". By default it follows from `precision`."""
    adapter_dtype: Dtype | torch.dtype | None
    """That of peft's adapters. By default float32, as peft makes them."""
    recompute: Recompute | None
    """"full" checkpoints every layer."""
    accumulation: int
    """Micro-batches in a step."""
    loss: Loss
    """Neither Liger's "chunked" loss nor trl's "tiled" one ever holds all the logits."""
    lora: int | PeftConfig | None
    """A rank, for adapters on all linear layers; or any peft config."""
    quantize: Quantize | None
    """bitsandbytes' format for the frozen linear layers."""
    attn_implementation: Attention | None
    """By default the model's own."""
    sharding: Sharding | None
    devices: int
    offload: Offload | None
    """What is kept in the host's memory: the optimizer, or under FSDP and ZeRO-3 the weights as well."""
    device: str | torch.device
    """"cuda" (the default), "cpu", or a name such as "RTX 4090"."""
    capacity: int | str | None
    """Bytes, or a size such as "24GiB". By default that of `device`, if it is known."""


CHOICES: dict[str, tuple[str | None, ...]] = {
    "precision": get_args(Precision),
    "dtype": (None, *get_args(Dtype)),
    "adapter_dtype": (None, *get_args(Dtype)),
    "optimizer": get_args(OptimizerName),
    "recompute": (None, *get_args(Recompute)),
    "loss": get_args(Loss),
    "quantize": (None, *get_args(Quantize)),
    "attn_implementation": (None, *get_args(Attention)),
    "sharding": (None, *get_args(Sharding)),
    "offload": (None, *get_args(Offload)),
}


class UnavailableOptionError(ValueError):
    """This model cannot run with the value that `option` has."""

    def __init__(self, message: str, option: str = "") -> None:
        super().__init__(message)
        self.option = option


@dataclasses.dataclass(frozen=True)
class RunSpec:
    """A `Setup` that has been checked, with its defaults filled in."""

    device: Device
    precision: Precision = "bf16-mixed"
    dtype: Dtype | Literal["auto"] | None = None  # "auto" is the dtype that the config or the live model has
    adapter_dtype: Dtype | None = None
    optimizer: str | OptimizerFactory = "adamw"  # a name may also be `Trainer`'s for one of bitsandbytes'
    recompute: Recompute | None = None
    accumulation: int = 1
    loss: Loss = "full"
    lora: int | PeftConfig | None = None
    quantize: Quantize | None = None
    attn_implementation: Attention | None = None
    sharding: Sharding | None = None
    devices: int = 1
    offload: Offload | None = None

    # No keyword sets the rest. They come from a trainer, or from its files.
    uses_trainer: bool = False  # so Accelerate chooses FSDP's units, and all micro-batches are fetched at once
    checkpoint_options: Mapping[str, object] = dataclasses.field(default_factory=dict)
    pads: bool = False  # whether a batch may have rows of different lengths
    eval_batch_size: int | None = None  # None without evaluation
    syncs_each_batch: bool = False
    reshards: bool = True  # whether FSDP frees a layer's weights after its forward pass
    bucket: int | None = None  # DeepSpeed's, in elements; None for "auto"
    shards_quantised: bool | None = None  # whether 4-bit weights are stored as floats; None if nobody has said
    double_quantises: bool = False
    unmodelled: tuple[str, ...] = ()  # the settings that change memory, and that an estimate leaves out
    notes: tuple[str, ...] = ()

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
    def uses_deepspeed(self) -> bool:
        return self.sharding in ("zero1", "zero2", "zero3")

    @property
    def autocasts(self) -> bool:
        return self.is_mixed and not self.uses_deepspeed

    @property
    def casts_everything(self) -> bool:
        """DeepSpeed, and FSDP in mixed precision, compute with all weights in one dtype, adapters included."""
        return self.is_mixed if self.sharding == "fsdp" else self.uses_deepspeed

    def described(self) -> dict[str, object]:
        """The options as plain data."""
        values = {name: getattr(self, name) for name in ("device", *Setup.__annotations__) if name != "capacity"}
        values["device"] = self.device.name
        if callable(self.optimizer):
            values["optimizer"] = getattr(self.optimizer, "__name__", type(self.optimizer).__name__)
        if self.dtype == "auto":
            values["dtype"] = None
        if self.lora is not None and not isinstance(self.lora, int):
            rank = f"(r={self.lora.r})" if hasattr(self.lora, "r") else ""
            values["lora"] = type(self.lora).__name__ + rank
        return values


def read_setup(setup: Mapping[str, object], found: Mapping[str, object] | None = None) -> RunSpec:
    """The user's keywords, which win over the fields that were `found` in a trainer or its files."""
    values: dict[str, Any] = dict(setup)
    for name in values.keys() & {"dtype", "adapter_dtype"}:
        values[name] = values[name] and str(values[name]).removeprefix("torch.")
    for name, value in values.items():
        if re.match(r"(tp|pp|ep|cp)(_size)?$|(tensor|pipeline|expert|context)_.*parallel", name):
            raise ValueError(f"{name} is set, but tensor, pipeline, expert and context parallelism are not modelled")
        if name not in Setup.__annotations__:
            raise ValueError(f"there is no option {name!r}; the options are {', '.join(Setup.__annotations__)}")
        if name in CHOICES and value not in CHOICES[name] and not (name == "optimizer" and callable(value)):
            also = ", or a function of the parameters" if name == "optimizer" else ""
            raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, CHOICES[name]))}{also}")
    values = {**(found or {}), **values}
    if found and "sharding" not in setup and values.get("devices", 1) != 1:
        values["sharding"] = values.get("sharding") or "ddp"  # as a Trainer does
    for name in ("accumulation", "devices"):
        values[name] = check_integer(name, values.get(name, 1))
    lora = values.get("lora")
    if as_integer(lora) is not None:
        values["lora"] = check_integer("lora", lora)
    elif lora is not None and not is_instance(lora, "peft", "PeftConfig"):
        raise ValueError(f"lora is {lora!r}; expected None, a rank or a peft config")
    values["device"] = find_device(values.get("device", "cuda"), values.pop("capacity", None))
    return checked(RunSpec(**values))


def checked(run: RunSpec) -> RunSpec:
    """The run, unless its options cannot go together."""
    if run.devices > 1 and run.sharding is None:
        choices = ", ".join(map(repr, get_args(Sharding)))
        raise ValueError(f"devices is {run.devices}, so sharding must say how they share the work: one of {choices}")
    if run.quantize == "int8" and run.sharding in ("fsdp", "zero3"):
        raise ValueError(
            f"{run.sharding} cannot shard int8 weights; quantize to 'nf4', or use 'ddp', 'zero1' or 'zero2'"
        )
    if run.offload == "weights" and run.sharding not in ("fsdp", "zero3"):
        raise ValueError("offload='weights' needs sharding='fsdp' or 'zero3', which also run on one device")
    if run.offload == "optimizer" and run.sharding == "fsdp":
        raise ValueError("FSDP offloads the optimizer only with the weights; pass offload='weights', or use 'zero2'")
    if run.attn_implementation == "flash_attention_2":
        if not (run.device.is_cuda and is_ampere_or_newer(run.device.name)):
            place = run.device.name if run.device.is_cuda else "a CPU"
            raise ValueError(f"flash_attention_2 does not run on {place}; choose 'sdpa' or 'eager', or another device")
        if run.precision == "32-true" and run.dtype in (None, "float32"):
            raise ValueError(
                "flash_attention_2 does not run in float32; choose 'sdpa' or 'eager', "
                "or a precision of 'bf16-mixed', '16-mixed' or 'bf16-true'"
            )
    return run
