"""Fetching and checking a sharded checkpoint from a Hub on loopback, beside huggingface_hub and hashing."""

import functools
import hashlib
import json
import tempfile
from pathlib import Path

import huggingface_hub
import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

from benchmarks.harness import growth, race
from tests.hub.samples import sharded, write
from tests.support.standin_hub import StandinHub
from toolkit._base.text import Table
from toolkit.hub import get_checkpoint_shard_files, load_checkpoint, open_checkpoint, read_headers, verify_checkpoint
from toolkit.params import compare_parameters

MB = 1_000_000
SHARDS = 16
LATENCY = 0.05


def publish(hub, shards, shard_bytes):
    repo = f"org/{shards}-of-{shard_bytes}"
    commit = hub.publish(repo, sharded(shards, width=shard_bytes // 8))
    hub.shape(repo, latency=LATENCY)
    return repo, commit


def cold(fetch, repo, **options):
    with tempfile.TemporaryDirectory() as cache:
        fetch(repo, cache_dir=cache, **options)


def race_cold(hub, shard_bytes, goal):
    repo, _ = publish(hub, SHARDS, shard_bytes)
    snapshot = functools.partial(cold, huggingface_hub.snapshot_download, repo)
    race(
        f"Cold cache, {SHARDS} shards of {shard_bytes // MB} MB at {LATENCY * 1000:.0f} ms, no limit on bandwidth",
        {
            "get_checkpoint_shard_files": functools.partial(cold, get_checkpoint_shard_files, repo),
            "snapshot_download": snapshot,
            "snapshot_download, 16 workers": functools.partial(snapshot, max_workers=16),
        },
        goal=goal,
    )


def count_warm_requests(hub):
    repo, commit = publish(hub, SHARDS, MB)
    rows = []
    for fetch in (get_checkpoint_shard_files, read_headers, verify_checkpoint, huggingface_hub.snapshot_download):
        fetch(repo)
        rows.append([fetch.__name__])
        for revision in ("main", commit):
            hub.requests(clear=True)
            fetch(repo, revision=revision)
            rows[-1].append(str(len(hub.requests())))
    title, goal = f"Requests with a warm cache, {SHARDS} shards", "goal: at most 1, and 0"
    print(Table(["", "branch", "pinned commit"], rows, "<>>", [title], [goal]).text(), end="\n\n")


def race_checks(folder):
    path, tensor = folder / "model.safetensors", np.ones(1000 * MB // 82, np.uint8)
    safetensors.numpy.save_file({f"model.layers.{n}.mlp.down_proj.weight": tensor for n in range(82)}, path)

    def sha256():
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256")

    race(
        "Checking a shard of 1 GB and 82 tensors, in the page cache",
        {"verify_checkpoint": functools.partial(verify_checkpoint, path), "SHA-256": sha256},
        repeat=3,
    )
    path.unlink()


def race_diff(folder, title, is_changed):
    """Two checkpoints of 400 MB in bfloat16, in the page cache."""
    torch.manual_seed(0)
    state = {f"model.layers.{n}.mlp.down_proj.weight": torch.randn(2048, 2048).bfloat16() for n in range(48)}
    paths = [folder / "before.safetensors", folder / "after.safetensors"]
    safetensors.torch.save_file(state, paths[0])
    changed = {name: tensor * 1.01 for n, (name, tensor) in enumerate(state.items()) if is_changed(n)}
    safetensors.torch.save_file(state | changed, paths[1])
    del state, changed

    def load_and_compare(load):
        before, after = map(load, paths)
        return [name for name in before if not torch.equal(before[name], after[name])]

    race(
        f"Comparing two checkpoints of 400 MB, {title}",
        {
            "compare_parameters": lambda: compare_parameters(*map(open_checkpoint, paths)),
            "load_checkpoint, torch.equal": functools.partial(load_and_compare, load_checkpoint),
            "mapped by load_file, torch.equal": functools.partial(load_and_compare, safetensors.torch.load_file),
        },
        repeat=3,
    )


def save_layers(path, layers):
    """A checkpoint in bfloat16, with 8 MiB in each layer."""
    state = {f"model.layers.{n}.mlp.down_proj.weight": torch.randn(2048, 2048).bfloat16() for n in range(layers)}
    safetensors.torch.save_file(state, path)
    return path


def read_first_tensor(path):
    with open_checkpoint(path) as checkpoint:
        return checkpoint[next(iter(checkpoint))]


def read_every_tensor(path):
    with open_checkpoint(path) as checkpoint:
        for name in checkpoint:
            checkpoint[name]


def race_reading(folder):
    paths = {layers: save_layers(folder / f"{layers}-layers.safetensors", layers) for layers in (5, 50)}
    path = paths[50]

    def with_safe_open(path, count=None):
        with safetensors.safe_open(path, "pt") as file:
            for name in file.keys()[:count]:
                file.get_tensor(name).clone()  # ours are copies too, which outlive a change to the file

    def load_and_check():
        return [name for name, tensor in safetensors.torch.load_file(path).items() if not tensor.isfinite().all()]

    for title, read, count in [("one tensor", read_first_tensor, 1), ("each tensor in turn", read_every_tensor, 50)]:
        contenders = {
            "open_checkpoint": functools.partial(read, path),
            "safe_open, clone": functools.partial(with_safe_open, path, count),
        }
        race(f"Reading {title} from 400 MiB", contenders, repeat=15, goal=1)
    tiny = folder / "tiny.safetensors"
    safetensors.torch.save_file({f"model.layers.{n}.weight": torch.randn(16, 16) for n in range(5000)}, tiny)
    contenders = {"open_checkpoint": lambda: read_every_tensor(tiny), "safe_open, clone": lambda: with_safe_open(tiny)}
    race("Reading each of 5,000 tiny tensors", contenders)
    verify_values = functools.partial(verify_checkpoint, values=True)
    race(
        "Looking for NaN and infinity in 400 MiB",
        {"verify_checkpoint(values=True)": lambda: verify_values(path), "load_file, isfinite": load_and_check},
        repeat=3,
    )
    growth("open_checkpoint, tensors of 8 MiB", lambda n: functools.partial(read_every_tensor, paths[n]), 5)
    growth("verify_checkpoint(values=True), tensors of 8 MiB", lambda n: functools.partial(verify_values, paths[n]), 5)
    for written in paths.values():
        written.unlink()


def many_tensors(root, function, count):
    folder, weight_map = root / str(count), {}
    for n in range(SHARDS):
        names = [f"model.layers.{n}.mlp.experts.{expert}.down_proj.weight" for expert in range(count // SHARDS)]
        write(folder, {f"{n}.safetensors": safetensors.numpy.save(dict.fromkeys(names, np.zeros(1)))})
        weight_map |= dict.fromkeys(names, f"{n}.safetensors")
    write(folder, {"model.safetensors.index.json": json.dumps({"weight_map": weight_map}).encode()})
    return functools.partial(function, folder)


def main():
    with tempfile.TemporaryDirectory() as folder, StandinHub() as hub, hub.as_endpoint(scratch := Path(folder)):
        with huggingface_hub.utils.disable_progress_bars():
            race_cold(hub, MB, goal=1 / 1.15)
            race_cold(hub, 10 * MB, goal=1 / 1.15)
            count_warm_requests(hub)
            growth(
                "Cold cache, shards of 1 MB",
                lambda shards: functools.partial(cold, get_checkpoint_shard_files, publish(hub, shards, MB)[0]),
                SHARDS,
                repeat=3,
            )
        race_checks(scratch)
        race_reading(scratch)
        race_diff(scratch, "the same", lambda layer: False)
        race_diff(scratch, "a quarter changed", lambda layer: layer % 4 == 0)
        race_diff(scratch, "all changed", lambda layer: True)
        for title, function in {
            "A local checkpoint": get_checkpoint_shard_files,
            "verify_checkpoint": verify_checkpoint,
            "verify_checkpoint(values=True)": functools.partial(verify_checkpoint, values=True),
            "open_checkpoint, reading each": read_every_tensor,
            "compare_parameters": lambda folder: compare_parameters(open_checkpoint(folder), open_checkpoint(folder)),
        }.items():
            growth(f"{title}, tensors", functools.partial(many_tensors, scratch, function), 10_000, repeat=3)


if __name__ == "__main__":
    main()
