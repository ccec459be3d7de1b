"""Running a copy of transformers' `Trainer` alone, whatever process group and Accelerate state the original has.

Accelerate's three state classes share one dict each among all their instances, and its functions make new instances as
they go. So the copy gets dicts of its own, and the constructors are replaced for as long as it runs.

Run on transformers 4.57 and 5.27, with accelerate 1.16.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from torch import Tensor
    from transformers import Trainer


def set_apart(
    trainer: Trainer, device: torch.device, mixed_precision: str
) -> list[tuple[object, str, Callable[..., object]]]:
    """Make a shallow copy of a trainer one of a single process, with no callbacks. Returns the functions to replace.

    `mixed_precision` is "bf16", "fp16" or "no".
    """
    from accelerate.state import AcceleratorState, GradientState, PartialState
    from accelerate.utils import DistributedType, DynamoBackend

    own: Any = trainer
    for name in ("accelerator", "args", "callback_handler", "state", "control"):
        setattr(own, name, _shallow_copy(getattr(own, name)))
    accelerator = own.accelerator

    alone = {"num_processes": 1, "process_index": 0, "local_process_index": 0, "backend": None, "debug": False}
    alone_on_device = {**alone, "distributed_type": DistributedType.NO, "device": device}
    plugins = dict.fromkeys(["deepspeed_plugins", "fsdp_plugin", "parallelism_config", "device_mesh"])
    dynamo = copy.copy(accelerator.state.dynamo_plugin)
    dynamo.backend = DynamoBackend.NO
    states = {
        PartialState: vars(accelerator.state) | alone_on_device,
        AcceleratorState: vars(accelerator.state)
        | alone_on_device
        | plugins
        | {"dynamo_plugin": dynamo, "_mixed_precision": mixed_precision},
        GradientState: vars(accelerator.gradient_state)
        | {"_dataloader_references_ref": [None], "sync_gradients": True},
    }

    def construct(instance: object, *_: object, **__: object) -> None:
        instance.__dict__ = states[type(instance)]

    def instance_of(kind: type) -> object:
        instance: object = object.__new__(kind)
        construct(instance)
        return instance

    vars(accelerator).update(
        state=instance_of(AcceleratorState),
        gradient_state=instance_of(GradientState),
        native_amp=mixed_precision != "no",
        scaler=None,
        device_placement=False,
        trackers=[],
        **{name: [] for name in ("_models", "_optimizers", "_schedulers", "_dataloaders")},
    )
    vars(own.args).update(
        distributed_state=instance_of(PartialState),
        parallelism_config=None,
        deepspeed_plugin=None,
        report_to=[],
        torch_empty_cache_steps=None,
        _n_gpu=int(device.type == "cuda"),
        _setup_devices=device,
    )
    vars(own.args)["__cached__setup_devices"] = device  # as transformers 4 spells it
    own.callback_handler.callbacks = []
    own.is_deepspeed_enabled = own.is_fsdp_enabled = False
    own.gather_function = accelerator.gather_for_metrics
    own.current_gradient_accumulation_steps = own.args.gradient_accumulation_steps
    return [(kind, "__init__", construct) for kind in states]


def prepare_models(trainer: Trainer, others: list[torch.nn.Module]) -> None:
    """Give the models' copies Accelerate's autocast, as `train` does. `others` get it if their originals had it."""
    own: Any = trainer
    for model in (own.model, *(other for other in others if vars(other).get("_is_accelerate_prepared"))):
        vars(model).pop("_is_accelerate_prepared", None)
        vars(model).pop("hf_device_map", None)
        own.accelerator.prepare_model(model, evaluation_mode=True)
    own.model_wrapped = own.model
    if getattr(own.args, "predict_with_generate", False):  # as `Seq2SeqTrainer.evaluate` sets them
        lengths = {"max_length": own.args.generation_max_length, "num_beams": own.args.generation_num_beams}
        own._gen_kwargs = {name: value for name, value in lengths.items() if value is not None}


def count_items(trainer: Trainer, batches: list[Any]) -> Tensor | int | None:
    """The `num_items_in_batch` of an optimizer step that has these micro-batches."""
    _, count = trainer.get_batch_samples(iter(batches), len(batches), trainer.args.device)
    return count


def set_up_model(trainer: Trainer) -> None:
    """Change the model's copy as `train` does before its first step: its pad token, and checkpointing."""
    model: Any = trainer.model
    pad = getattr(getattr(trainer.processing_class, "tokenizer", trainer.processing_class), "pad_token_id", None)
    if pad is not None and hasattr(getattr(model, "config", None), "pad_token_id"):
        model.config.pad_token_id = pad
    for name in ("activation_checkpointing", "gradient_checkpointing"):  # the second is transformers 4's
        if getattr(trainer.args, name, False) and hasattr(model, f"{name}_enable"):
            options = dict(getattr(trainer.args, f"{name}_kwargs", None) or {})
            own = {key: options.pop(key) for key in ("every_n_layers", "offload") if key in options}
            getattr(model, f"{name}_enable")(options or None, **own)
            break


def set_accumulation(trainer: Trainer, micro_batches: int) -> None:
    """Tell a copy how many micro-batches its optimizer step has."""
    trainer.args.gradient_accumulation_steps = trainer.current_gradient_accumulation_steps = micro_batches


def generate_once(trainer: Trainer) -> None:
    """Have a copy that generates its batches from a list of prompts, as GRPO does, reuse the first that it makes."""
    prepare: Any = trainer._prepare_inputs
    generated: list[object] = []

    def prepare_once(batch: Any) -> object:
        if not isinstance(batch, list):
            return prepare(batch)
        generated[:] = generated or [prepare(batch)]
        return copy.copy(generated[0])

    vars(trainer)["_prepare_inputs"] = prepare_once


def _shallow_copy(value: object) -> object:
    """`copy.copy` would go through `__getstate__`, and `Accelerator` leaves its state out of that."""
    twin = object.__new__(type(value))
    vars(twin).update(vars(value))
    return twin
