"""The fields of a `RunSpec` that a live trainer implies."""

from __future__ import annotations

from typing import TYPE_CHECKING

from toolkit._runs.arguments import values_of
from toolkit._runs.parallel_settings import MIXED_PRECISIONS, read_deepspeed, read_fsdp, read_parallelism
from toolkit._runs.settings import Found
from toolkit._runs.trainer_settings import is_bitsandbytes_optimizer, optimizer_name, read_training

if TYPE_CHECKING:
    from transformers import Trainer


def read_trainer(trainer: Trainer) -> Found:
    """Without "optimizer", the trainer's own is to be traced."""
    values, accelerator = values_of(trainer.args), trainer.accelerator
    found = Found(uses_trainer=True, devices=accelerator.num_processes, dtype="auto")
    read_training(values, found)
    found.leave_out(values, "use_liger_kernel")
    found.leave_out({"DataParallel": trainer.args.n_gpu > 1}, "DataParallel")
    is_built_by_name = trainer.optimizer is None and trainer.optimizer_cls_and_kwargs is None
    if is_built_by_name and is_bitsandbytes_optimizer(optimizer_name(values)):
        found["optimizer"] = optimizer_name(values)  # making it would register the model with bitsandbytes, for good
    if trainer.eval_dataset is None:
        found.pop("eval_batch_size", None)

    # `accelerate launch` hands its settings to the accelerator, and not to the arguments.
    if accelerator.native_amp and found["precision"] == "32-true":
        found["precision"] = MIXED_PRECISIONS.get(accelerator.mixed_precision, "32-true")
    read_parallelism(getattr(getattr(accelerator, "parallelism_config", None), "__dict__", {}), found)
    if trainer.is_fsdp_enabled:
        read_fsdp(dict(vars(accelerator.state.fsdp_plugin)), found)
    if trainer.is_deepspeed_enabled:
        read_deepspeed(accelerator.state.deepspeed_plugin.deepspeed_config, found)
    return found
