"""What the arguments of transformers' `Trainer`, and of trl's trainers and scripts, say about a run."""

import dataclasses
import importlib.util
import re

from toolkit._runs.parallel_settings import MIXED_PRECISIONS, read_deepspeed, read_fsdp, read_parallelism
from toolkit._runs.settings import Found, Values, is_on, load_values
from toolkit.errors import MissingDependencyError

# trl/trainer/base_config.py, sft_config.py and model_config.py. Where trl is installed, its own defaults are laid over.
TRL_DEFAULTS = {"max_length": 1024, "dtype": "float32", "lora_r": 16, "lora_dropout": 0.05}
_OPTIMIZERS = {"adamw_torch_fused": "adamw", "adamw_torch": "adamw_foreach", "adafactor": "adafactor", "sgd": "sgd"}
_BITSANDBYTES = re.compile(r"adamw_8bit|.*bnb.*|paged_.*|(ademamix|lion)(_\d+bit)?")
# Only trl's trainers that run a second model, or generate, have these.
_BEYOND_SFT = (
    "beta",
    "num_generations",
    "max_completion_length",
    "precompute_ref_log_probs",
    "teacher_model_name_or_path",
)


def is_bitsandbytes_optimizer(name: object) -> bool:
    return isinstance(name, str) and bool(_BITSANDBYTES.fullmatch(name))


def optimizer_name(values: Values) -> str:
    name = values.get("optim") or "adamw_torch_fused"
    return str(getattr(name, "value", name))


def read_training(values: Values, found: Found) -> None:
    """`TrainingArguments`: what holds whether or not the trainer itself is at hand."""
    found["batch_size"] = values.get("per_device_train_batch_size", 8)
    found["accumulation"] = values.get("gradient_accumulation_steps", 1)
    found["precision"] = next((MIXED_PRECISIONS[key] for key in ("bf16", "fp16") if is_on(values.get(key))), "32-true")
    if values.get("use_cpu"):
        found["device"] = "cpu"
    if is_on(values.get("eval_strategy")) or values.get("do_eval") or values.get("eval_on_start"):
        found["eval_batch_size"] = values.get("per_device_eval_batch_size", 8)

    if is_on(_renamed(values, "activation_checkpointing", "gradient_checkpointing")):
        options = _as_values(_renamed(values, "activation_checkpointing_kwargs", "gradient_checkpointing_kwargs"))
        found["recompute"] = "full"
        found.leave_out(options, "offload", "selective")
        found["checkpoint_options"] = {
            key: options[key] for key in options.keys() & {"use_reentrant", "every_n_layers"}
        }
    found.leave_out(values, "torch_compile", "torch_compile_backend", "activation_offloading")
    if values.get("use_vllm") and values.get("vllm_mode") != "server":
        found.leave_out(values, "use_vllm")

    accelerator = _as_values(values.get("accelerator_config"))
    found["syncs_each_batch"] = bool((accelerator.get("gradient_accumulation_kwargs") or {}).get("sync_each_batch"))
    read_parallelism(_as_values(values.get("parallelism_config")), found)
    if values.get("fsdp"):
        options = _as_values(values.get("fsdp_config"))
        words = str(values["fsdp"]).lower()  # transformers 4 takes a list of them
        strategy = re.search(r"full_shard|shard_grad_op|no_shard|hybrid_shard(_zero2)?", words)
        read_fsdp(
            {"sharding_strategy": strategy and strategy[0], "offload_params": "offload" in words} | options, found
        )
    if values.get("deepspeed"):
        read_deepspeed(_as_values(values["deepspeed"]), found)


def read_model(values: Values, found: Found) -> None:
    """What a live trainer shows by itself: its optimizer, its loss, and the model that trl's scripts would load."""
    name = optimizer_name(values)
    if name in _OPTIMIZERS or is_bitsandbytes_optimizer(name):
        found.setdefault("optimizer", _OPTIMIZERS.get(name, name))
    else:
        found.leave_out({"optim": name}, "optim")
    found["pads"] = not (values.get("packing") or values.get("padding_free"))
    found.leave_out(values, "label_smoothing_factor")
    if values.get("use_liger_kernel"):
        found.setdefault("loss", "chunked")
        found.note("Of Liger's kernels only the loss is counted, so the run should need somewhat less.")
    if any(key in values for key in _BEYOND_SFT):
        reason = "a second model or generation (pass the trainer itself)"
        found["unmodelled"] = (*found.get("unmodelled", ()), reason)
    if values.get("max_length") or values.get("max_seq_length"):
        found["seq_len"] = values.get("max_seq_length") or values["max_length"]

    values = values | _as_values(values.get("model_init_kwargs"))
    if dtype := _renamed(values, "torch_dtype", "dtype"):
        found["dtype"] = str(dtype).removeprefix("torch.")
        if found["dtype"] not in ("auto", "float32", "bfloat16", "float16"):
            raise ValueError(f"dtype is {dtype!r}; expected 'auto', 'float32', 'bfloat16' or 'float16'")
    attention = str(values.get("attn_implementation") or "")
    if "flash" in attention or attention in ("eager", "sdpa"):
        found["attn_implementation"] = "flash_attention_2" if "flash" in attention else attention
    else:
        found.leave_out(values, "attn_implementation")
    if is_on(values.get("load_in_4bit")) or is_on(values.get("load_in_8bit")):
        found["quantize"] = "nf4" if is_on(values.get("load_in_4bit")) else "int8"
        found["adapter_dtype"] = "bfloat16"  # trl casts them
        found["double_quantises"] = is_on(values.get("use_bnb_nested_quant"))
        found["shards_quantised"] = "float" in str(values.get("bnb_4bit_quant_storage"))
    if is_on(values.get("use_peft")):
        found["lora"] = _lora_config(values)


def with_trl_defaults(values: Values, found: Found) -> Values:
    """`values` over trl's defaults, unless they have only keys of `TrainingArguments`."""
    import transformers

    plain = _defaults_of(transformers.TrainingArguments)
    if values.keys() <= plain.keys():
        return values
    defaults = dict(TRL_DEFAULTS)
    if importlib.util.find_spec("trl"):
        trl = importlib.import_module("trl")
        classes = [getattr(trl, name) for name in trl.__all__ if name.endswith(("Config", "Arguments"))]
        known = {name for kind in classes if hasattr(kind, "__dataclass_fields__") for name in _defaults_of(kind)}
        if unknown := values.keys() - known - {"env", "torch_dtype", "max_seq_length"}:
            found.note(f"trl {trl.__version__} has no {', '.join(sorted(unknown))}, so that was not used.")
        own = _defaults_of(trl.SFTConfig) | _defaults_of(trl.ModelConfig)
        defaults |= {name: own[name] for name in TRL_DEFAULTS if own.get(name) is not None}
        found["loss"] = (
            "tiled" if hasattr(importlib.import_module("trl.trainer.utils"), "add_fused_lm_head") else "full"
        )
    else:
        found["loss"] = "chunked"
        found.note("trl is not installed, so misspelt keys go unnoticed, and its tiled loss is counted as Liger's.")
    found.note("The arguments are read as those of trl's SFT, with its defaults.")
    defaults |= {"bf16": not is_on(values.get("fp16")), "gradient_checkpointing": True}
    return defaults | {name: value for name, value in values.items() if value is not None or name == "max_length"}


def _lora_config(values: Values) -> object:
    """As trl's `get_peft_config` makes it."""
    if not importlib.util.find_spec("peft"):
        raise MissingDependencyError("use_peft needs peft, whose own layers are traced: pip install peft")
    import peft

    targets = values.get("lora_target_modules")
    return peft.LoraConfig(
        r=values.get("lora_r", 16),
        lora_dropout=float(values.get("lora_dropout", 0)),
        target_modules=targets[0] if isinstance(targets, list) and len(targets) == 1 else targets,
        target_parameters=values.get("lora_target_parameters"),
        modules_to_save=values.get("lora_modules_to_save"),
        use_dora=is_on(values.get("use_dora")),
    )


def _defaults_of(kind: type) -> Values:
    return {field.name: field.default for field in dataclasses.fields(kind)}


def _renamed(values: Values, *names: str) -> object:
    """The value under the first of a setting's names that has one."""
    return next((values[name] for name in names if values.get(name) is not None), None)


def _as_values(setting: object) -> Values:
    """A nested setting may be a dict, the path of a file, or an object."""
    if isinstance(setting, dict | str):
        return load_values(setting)
    return dict(getattr(setting, "__dict__", {}))
