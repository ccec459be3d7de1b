"""How a run spreads over devices, from the settings of Accelerate, FSDP and DeepSpeed."""

import re

from toolkit._runs.settings import Found, Values, is_on, load_values

DEEPSPEED_BUCKET = 500_000_000  # deepspeed/runtime/zero/config.py: the default `reduce_bucket_size`
MIXED_PRECISIONS = {"bf16": "bf16-mixed", "fp16": "16-mixed", "fp8": "bf16-mixed"}
_DISTRIBUTED_TYPE = re.compile(r"NO|MULTI_[A-Z]+|FSDP|DEEPSPEED|MEGATRON_LM|XLA|TPU")  # Accelerate's `DistributedType`


def is_accelerate_config(values: Values) -> bool:
    return "distributed_type" in values or "compute_environment" in values


def is_deepspeed_config(values: Values) -> bool:
    return "zero_optimization" in values or "train_micro_batch_size_per_gpu" in values


def read_accelerate(values: Values, found: Found) -> None:
    """The file that `accelerate config` writes (accelerate/commands/config/config_args.py)."""
    found["devices"] = values.get("num_processes", 1)
    mixed = str(values.get("mixed_precision")).lower()
    if mixed in MIXED_PRECISIONS and not found.get("precision", "").endswith("mixed"):
        found["precision"] = MIXED_PRECISIONS[mixed]
    found.leave_out({"fp8": mixed == "fp8"}, "fp8")
    found.leave_out(values, "megatron_lm_config")
    found.leave_out(values.get("dynamo_config") or {}, "dynamo_backend")
    read_parallelism(_without_prefix(values.get("parallelism_config") or {}, "parallelism_config_"), found)

    kind = str(values.get("distributed_type") or "NO").upper()  # YAML reads a bare NO as false
    if not _DISTRIBUTED_TYPE.fullmatch(kind):
        raise ValueError(f"distributed_type is {kind!r}; expected one such as NO, MULTI_GPU, FSDP or DEEPSPEED")
    if kind == "FSDP":
        read_fsdp({"version": 1, "num_machines": values.get("num_machines")} | (values.get("fsdp_config") or {}), found)
    elif kind == "DEEPSPEED":
        options = values.get("deepspeed_config") or {}
        offloads = {key: {"device": options.get(f"{key}_device")} for key in ("offload_optimizer", "offload_param")}
        config = {"zero_optimization": {"stage": options.get("zero_stage", 2), **offloads}}
        file = options.get("deepspeed_config_file", "")
        read_deepspeed(load_values(file) if is_on(file) else config, found)
    if values.get("use_cpu"):
        found["device"] = "cpu"


def read_parallelism(sizes: Values, found: Found) -> None:
    """Accelerate's `ParallelismConfig`."""
    found.leave_out(sizes, "tp_size", "cp_size", "sp_size", "ep_size", "pp_size")
    if (sizes.get("dp_shard_size") or 1) > 1:
        found.leave_out(sizes, "dp_replicate_size")


def read_fsdp(config: Values, found: Found) -> None:
    """An `fsdp_config` of Accelerate's or transformers', or the attributes of Accelerate's plug-in."""
    config = _without_prefix(config, "fsdp_")
    choice = config.get("sharding_strategy") or config.get("reshard_after_forward", True)
    strategy = str(getattr(choice, "name", choice)).lower()
    # FSDP1's strategies also go by number, from 1 to 5.
    found["sharding"] = "ddp" if strategy in ("no_shard", "3") else "fsdp"
    found["reshards"] = strategy not in ("false", "0", "shard_grad_op", "2", "hybrid_shard_zero2", "5")
    if config.get("num_machines") != 1:
        found.leave_out({"hybrid_shard": "hybrid" in strategy or strategy in ("4", "5")}, "hybrid_shard")
    found.leave_out({"NO_WRAP": config.get("auto_wrap_policy") == "NO_WRAP"}, "NO_WRAP")
    offload = config.get("offload_params") or config.get("cpu_offload")
    if is_on(getattr(offload, "offload_params", offload)) and found["sharding"] == "fsdp":
        found["offload"] = "weights"
    if is_on(config.get("activation_checkpointing")):
        found["recompute"] = "full"
    if str(config.get("version")) == "1":
        found.note("FSDP1 is estimated as FSDP2, which keeps the same shards.")


def read_deepspeed(config: Values, found: Found) -> None:
    """DeepSpeed's JSON. What it leaves as "auto" keeps the trainer's value."""
    zero = config.get("zero_optimization") or {}
    stage = zero.get("stage", 0)
    if stage not in (0, 1, 2, 3):
        raise ValueError(f"zero_optimization.stage is {stage!r}; expected 0, 1, 2 or 3")
    found["sharding"] = f"zero{stage}" if stage else "ddp"
    found.leave_out({"DeepSpeed without ZeRO": not stage}, "DeepSpeed without ZeRO")
    bucket = zero.get("reduce_bucket_size", DEEPSPEED_BUCKET)
    found["bucket"] = None if bucket == "auto" else int(float(bucket))
    if is_on((zero.get("offload_param") or {}).get("device")) and stage == 3:
        found["offload"] = "weights"
    elif is_on((zero.get("offload_optimizer") or {}).get("device")) or zero.get("cpu_offload"):
        found["offload"] = "optimizer"
    for key in ("bf16", "fp16"):
        if (config.get(key) or {}).get("enabled") is True:
            found["precision"] = MIXED_PRECISIONS[key]
    for key, field in ("train_micro_batch_size_per_gpu", "batch_size"), ("gradient_accumulation_steps", "accumulation"):
        if config.get(key, "auto") != "auto":
            found[field] = config[key]
    optimizer = str((config.get("optimizer") or {}).get("type", ""))
    if "adam" in optimizer.lower():
        found["optimizer"] = "adamw"
    else:
        found.leave_out({"optimizer": optimizer}, "optimizer")
    found.leave_out(zero, "zero_hpz_partition_size", "zero_quantized_weights")
    found.leave_out(config.get("tensor_parallel") or {}, "autotp_size")
    found.leave_out(config, "sequence_parallel_size", "pipeline")


def _without_prefix(values: Values, prefix: str) -> Values:
    return {name.removeprefix(prefix): value for name, value in values.items()}
