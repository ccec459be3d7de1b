"""`args=`: the files that people have before they have a machine."""

import dataclasses
import importlib.util
import json
from pathlib import Path

import pytest
import transformers

from tests.memory.real import SMALL_LLAMA
from toolkit._runs.arguments import read_arguments
from toolkit._runs.parallel_settings import DEEPSPEED_BUCKET
from toolkit._runs.sharding import Zero3
from toolkit._runs.trainer_settings import TRL_DEFAULTS
from toolkit.memory import estimate_memory

QLORA = """
model_name_or_path: some/model
dtype: bfloat16
use_peft: true
lora_r: 8
lora_dropout: 0
lora_target_modules: all-linear
load_in_4bit: true
max_length: 128
packing: true
per_device_train_batch_size: 2
gradient_accumulation_steps: 4
optim: paged_adamw_8bit
learning_rate: 2.0e-4
"""


def planned(*args, **keywords):
    return estimate_memory(SMALL_LLAMA, args=list(args), device="H100", **keywords)


def test_a_trl_yaml_is_its_keywords(tmp_path):
    (tmp_path / "sft.yaml").write_bytes(b"\xef\xbb\xbf" + QLORA.replace("\n", "\r\n").encode())
    estimate = planned(tmp_path / "sft.yaml")
    keywords = {"batch_size": 2, "accumulation": 4, "dtype": "bfloat16", "adapter_dtype": "bfloat16", "lora": 8}
    keywords |= {"quantize": "nf4", "recompute": "full", "optimizer": "adamw_8bit", "loss": estimate.setup["loss"]}
    assert estimate.peak == pytest.approx(estimate_memory(SMALL_LLAMA, 128, **keywords).peak, rel=0.005)
    assert estimate.setup["loss"] == ("tiled" if importlib.util.find_spec("trl") else "chunked")
    overridden = planned(tmp_path / "sft.yaml", seq_len=16, batch_size=1, recompute=None).setup
    assert (overridden["seq_len"], overridden["batch_size"], overridden["recompute"]) == (16, 1, None)


def test_training_arguments_as_an_object_or_a_dict_keep_transformers_defaults(tmp_path):
    values = {"per_device_train_batch_size": 3, "optim": "adamw_torch", "use_cpu": True}
    expected = estimate_memory(SMALL_LLAMA, 1, batch_size=3, precision="32-true", optimizer="adamw_foreach").peak
    for args in (values, transformers.TrainingArguments(str(tmp_path), **values)):
        assert planned(args, seq_len=1).peak == expected


def test_the_defaults_are_the_libraries_own(tmp_path):
    trl = pytest.importorskip("trl")
    own = dataclasses.asdict(trl.ModelConfig()) | vars(trl.SFTConfig(str(tmp_path), use_cpu=True))
    assert {name: own[name] for name in TRL_DEFAULTS} == TRL_DEFAULTS
    found = read_arguments({"dataset_name": "any"})
    assert (found["precision"], found["recompute"]) == ("bf16-mixed", "full")
    assert (own["bf16"], own["gradient_checkpointing"]) == (True, True)
    zero = pytest.importorskip("deepspeed.runtime.zero.config").DeepSpeedZeroConfig()
    assert (zero.reduce_bucket_size, zero.prefetch_bucket_size) == (DEEPSPEED_BUCKET, Zero3.PREFETCH)


@pytest.mark.parametrize(
    ("name", "sharding"),
    [("multi_gpu", "ddp"), ("fsdp1", "fsdp"), ("fsdp2", "fsdp"), ("zero2", "zero2"), ("zero3", "zero3")],
)
def test_the_accelerate_files_that_trl_ships(name, sharding):
    path = Path(pytest.importorskip("trl").__file__).with_name("accelerate_configs") / f"{name}.yaml"
    from accelerate.commands.config.config_args import load_config_from_file

    theirs, ours = load_config_from_file(str(path)), planned(path, seq_len=8).setup
    assert (ours["sharding"], ours["devices"], ours["offload"]) == (sharding, theirs.num_processes, None)


def test_deepspeeds_json_with_offload(tmp_path):
    zero = {"stage": 2, "reduce_bucket_size": 1e6, "offload_optimizer": {"device": "cpu"}}
    config = {"zero_optimization": zero, "bf16": {"enabled": "auto"}, "train_micro_batch_size_per_gpu": "auto"}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    estimate = planned({"bf16": True, "deepspeed": str(tmp_path / "ds.json")}, seq_len=8, devices=2)
    parameters = estimate.weights // 2
    assert (estimate.optimizer, estimate.gradients) == (0, 0)
    # Each rank's half of the master weights, two moments and the gradients, all in float32.
    assert estimate.host == pytest.approx(parameters / 2 * 16, rel=0.001)
    assert estimate.workspace >= 2 * 10**6
    assert "The host holds another" in str(estimate)


@pytest.mark.parametrize(
    ("args", "named"),
    [
        ({"distributed_type": "FSDP", "parallelism_config": {"parallelism_config_tp_size": 2}}, "tp_size=2"),
        ({"zero_optimization": {"stage": 1}, "tensor_parallel": {"autotp_size": 4}}, "autotp_size=4"),
        ({"optim": "galore_adamw"}, "optim=galore_adamw"),
        ({"max_length": 8, "activation_offloading": True}, "activation_offloading=True"),
        ({"max_length": 8, "num_generations": 8}, "a second model or generation (pass the trainer itself)"),
    ],
)
def test_what_is_not_modelled_is_named(args, named):
    estimate = planned(args, seq_len=8)
    assert (estimate.unmodelled, estimate.fits) == ((named,), None)


def test_a_misspelt_key_is_named():
    pytest.importorskip("trl")
    assert "has no per_device_batch_size" in str(planned({"per_device_batch_size": 4, "max_length": 8}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: [", "not valid YAML"),
        ("", "holds no settings"),
        ("per_device_train_batch_size: many", "batch_size is 'many'"),
    ],
)
def test_bad_files(text, message, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises((ValueError, TypeError), match=message):
        planned(tmp_path / "bad.yaml", seq_len=8)


@pytest.mark.download("distilbert/distilgpt2")
def test_a_hub_id():
    assert estimate_memory("distilbert/distilgpt2", 8).gradients == 4 * 81_912_576


def test_a_misspelt_distributed_type_is_not_taken_for_ddp():
    with pytest.raises(ValueError, match="distributed_type is 'FSPD'"):
        estimate_memory({"model_type": "gpt2"}, 8, args={"distributed_type": "FSPD", "num_processes": 8})
