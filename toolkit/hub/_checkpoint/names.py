"""What the libraries call the files that they save."""

import re

# For each library, the names that it looks for, in its own order: we read what its `from_pretrained` would load.
NAMES_BY_LIBRARY = {
    "transformers": (
        "model.safetensors",
        "model.safetensors.index.json",
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
    ),
    "PaddleNLP": ("model_state.pdparams", "model_state.pdparams.index.json"),
    "diffusers": (
        "diffusion_pytorch_model.safetensors.index.json",
        "diffusion_pytorch_model.safetensors",
        "diffusion_pytorch_model.bin",
        "diffusion_pytorch_model.bin.index.json",
    ),
    "peft": ("adapter_model.safetensors", "adapter_model.bin"),
}
USUAL_NAMES = tuple(name for names in NAMES_BY_LIBRARY.values() for name in names)

PIPELINE_INDEX = "model_index.json"  # lists the components of a diffusers pipeline, each in a subfolder
FSDP_SUBFOLDER = "pytorch_model_fsdp_0"  # where Accelerate and Trainer put a sharded model
LATEST = "latest"  # names the subfolder of DeepSpeed's last save

# What Trainer and Accelerate save beside the weights. They match the start of a name.
TRAINING_STATE = re.compile(
    r"(?i)training_args|optimizer|scheduler|scaler|rng_state|random_states|sampler|dl_state_dict|custom_checkpoint"
)
SHARD = re.compile(r"(?P<stem>.*?)(?P<number>\d+)-of-(?P<count>\d+)(?P<suffix>.*)")
RANK_SLICES = re.compile(r"shard-\d{5}-model-\d{5}-of-\d{5}\.safetensors")  # one rank's file of a distributed save
ZERO_STATES = re.compile(r".*mp_rank_\d+_(?P<kind>model|optim)_states\.pt")


def library_of(name: str) -> str | None:
    """The library whose `from_pretrained` looks for a file of this name, perhaps as a variant such as `fp16`."""
    if RANK_SLICES.fullmatch(name):
        return "transformers"
    stem = name.partition(".")[0]
    is_pytorch = ".safetensors" in name or ".bin" in name
    libraries = (library for library, names in NAMES_BY_LIBRARY.items() if stem in (n.partition(".")[0] for n in names))
    return next(libraries, None) if is_pytorch else None


def config_of(name: str) -> str:
    """The name of the config that belongs with a file of weights."""
    return "adapter_config.json" if library_of(name) == "peft" else "config.json"


def is_whole_checkpoint_name(name: str) -> bool:
    """Whether a file of this name could be a checkpoint by itself, unlike a trainer's state or one shard of several."""
    shard = SHARD.fullmatch(name)
    # GGUF has no index. Its first shard stands for the others, whose names follow from its own.
    stands_alone = shard is None or int(shard["count"]) == 1 or (is_gguf_shard(name) and int(shard["number"]) == 1)
    return stands_alone and not name.startswith(".") and not TRAINING_STATE.match(name)


def is_gguf_shard(name: str) -> bool:
    return bool(re.search(r"-\d{5}-of-\d{5}\.gguf$", name, re.IGNORECASE))


def rivals_of(name: str, listing: list[str]) -> list[str]:
    """The other checkpoints in a folder that the same library would load, were `name` not there."""
    for names in NAMES_BY_LIBRARY.values():
        if name in names:
            return [other for other in names if other != name and other in listing]
    return []
