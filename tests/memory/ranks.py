"""Real training on CPU ranks under each way of sharding."""

import contextlib
import gc
from types import SimpleNamespace

import torch

from tests.memory import real
from tests.support.backends import wrap
from tests.support.ranks import init_deepspeed


def measure_all(cases):
    """On each rank, the peak of each case, which is the arguments of `estimate_memory`."""
    if any(case["sharding"].startswith("zero") for case in cases):
        init_deepspeed()
    peaks = []
    for case in cases:
        peaks.append(real.profiled_peak(lambda case=case: _train(**case)))
        gc.collect()
    return peaks


def _train(model_or_config, sharding, **setup):
    model = real.make_model(model_or_config, **setup)
    batch = real.text_batch(**setup)
    if sharding.startswith("zero"):
        _train_with_deepspeed(model, batch, int(sharding[-1]), setup)
    elif sharding == "fsdp" and setup["precision"] == "bf16-mixed":
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        for module in (*model.model.layers, model):
            fully_shard(module, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
        real.train(model, real.make_optimizer(model, **setup), batch, **setup)
    else:
        model = wrap("fsdp2" if sharding == "fsdp" else sharding, model)
        real.train(model, real.make_optimizer(model, **setup), batch, **setup)


def _train_with_deepspeed(model, batch, stage, setup):
    width = model.config.hidden_size
    # What transformers fills in for "auto".
    buckets = {
        "reduce_bucket_size": width**2,
        "stage3_prefetch_bucket_size": int(0.9 * width**2),
        "stage3_param_persistence_threshold": 10 * width,
    }
    accumulation = setup.get("accumulation", 1)
    config = {
        "train_micro_batch_size_per_gpu": len(batch["input_ids"]),
        "gradient_accumulation_steps": accumulation,
        "bf16": {"enabled": setup["precision"].startswith("bf16")},
        "zero_optimization": {"stage": stage, **buckets},
    }
    optimizer = real.make_optimizer(model, **setup)
    engine, *_ = init_deepspeed().initialize(model=model, optimizer=optimizer, config=config)
    for _ in range(3 * accumulation):  # ZeRO-3 spends its first step on learning the order of the modules
        engine.backward(engine(**batch).loss)
        engine.step()
    engine.destroy()


def measure_under_accelerate(cases):
    """As rank 0 of 8 in torch's fake group, whose collectives move no data. Accelerate's own code shards the model."""
    from accelerate import Accelerator, FullyShardedDataParallelPlugin, PartialState
    from accelerate.utils import fsdp2_prepare_model
    from torch.testing._internal.distributed.fake_pg import FakeStore

    PartialState(cpu=True)
    torch.distributed.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    plugin = FullyShardedDataParallelPlugin(2, mixed_precision_policy="bf16", auto_wrap_policy="transformer_based_wrap")
    accelerator = SimpleNamespace(state=SimpleNamespace(fsdp_plugin=plugin), mixed_precision="bf16", is_fsdp2=True)
    accelerator.device, accelerator.is_main_process = torch.device("cpu"), False

    def train(model_or_config, accumulation=1, dtype=None, **setup):
        with torch.device("meta"):
            model = real.make_model(model_or_config, "bf16-true" if dtype else "32-true", **setup)
        fsdp2_prepare_model(accelerator, model).to_empty(device="cpu")
        optimizer, batch = real.make_optimizer(model), real.text_batch(**setup)
        for micro_batch in [*range(accumulation)] * 2:
            is_last = micro_batch == accumulation - 1
            with contextlib.nullcontext() if is_last else Accelerator.no_sync(accelerator, model):
                with torch.autocast("cpu", torch.bfloat16):
                    loss = model(**batch).loss
                loss.backward()
            if is_last:
                optimizer.step()
                optimizer.zero_grad()

    return [real.profiled_peak(lambda case=case: (train(**case), gc.collect())) for case in cases]
