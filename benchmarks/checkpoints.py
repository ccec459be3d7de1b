"""Saving, resuming and loading weights beside torch's own calls, and verifying a model of 70B."""

import json
import math
import os
import tempfile
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.harness import race
from toolkit.checkpoints import CheckpointManager, load_weights
from toolkit.hub import verify_checkpoint


def race_saving(title, folder, **sizes):
    model = LlamaForCausalLM(LlamaConfig(num_attention_heads=4, **sizes))
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    manager = CheckpointManager(folder / "run", keep=1, model=model, optimizer=optimizer)
    steps = iter(range(1000))

    def torch_save():
        with (folder / "draft.pt").open("wb") as file:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
            file.flush()
            os.fsync(file.fileno())
        (folder / "draft.pt").replace(folder / "last.pt")

    def torch_resume():
        state = torch.load(folder / "last.pt")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    saving = {"CheckpointManager.save": lambda: manager.save(next(steps)), "torch.save, fsync, rename": torch_save}
    race(f"Saving {title} with AdamW", saving, goal=1)
    race(f"Resuming {title}", {"CheckpointManager.resume": manager.resume, "torch.load, load_state_dict": torch_resume})
    torch.save(model.state_dict(), weights := folder / "weights.pt")
    race(
        f"Loading the weights of {title}",
        {
            "load_weights": lambda: load_weights(model, weights),
            "torch.load, load_state_dict": lambda: model.load_state_dict(torch.load(weights)),
            "the same with mmap=True": lambda: model.load_state_dict(torch.load(weights, mmap=True)),
        },
        goal=2,
    )


def race_verifying(folder):
    """The weights are a sparse file, which takes no room on the disk."""
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    config = LlamaConfig(vocab_size=128256, num_hidden_layers=80, architectures=["LlamaForCausalLM"], **sizes)
    config.save_pretrained(folder)

    def build():
        with torch.device("meta"):
            return LlamaForCausalLM(config)

    header, end = {}, 0
    for name, tensor in build().state_dict().items():
        start, end = end, end + 2 * math.prod(tensor.shape)
        header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.seek(end - 1, os.SEEK_CUR)
        file.write(b"\1")
    print(verify_checkpoint(folder))
    race("Llama-3-70B", {"verify_checkpoint": lambda: verify_checkpoint(folder), "only building it on meta": build})


def main():
    large = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 6, "vocab_size": 16000}
    tiny = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 60, "vocab_size": 16}
    for title, sizes in {"a Llama of 67M": large, "543 tiny tensors": tiny}.items():
        with tempfile.TemporaryDirectory() as folder:
            race_saving(title, Path(folder), **sizes)
    with tempfile.TemporaryDirectory() as folder:
        race_verifying(Path(folder))


if __name__ == "__main__":
    main()
