"""A checkpoint's files and tensors, without loading them."""

import os
from collections.abc import Mapping
from pathlib import Path

from toolkit._base.json import JsonObject
from toolkit._base.text import printable
from toolkit.errors import MissingFileError
from toolkit.hub._checkpoint import Checkpoint, find_checkpoint, open_source_of
from toolkit.hub._header import TensorHeader, total_bytes
from toolkit.hub._index import read_index
from toolkit.hub._paths import StrPath, relative_name
from toolkit.hub._sources import Access
from toolkit.hub._sources.hub_cache import commit_of_path


def get_checkpoint_shard_files(
    pretrained_model_name_or_path: StrPath,
    index_filename: StrPath | None = None,
    cache_dir: StrPath | None = None,
    subfolder: str | None = "",
    from_aistudio: bool = False,
    from_hf_hub: bool = True,
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    local_files_only: bool = False,
) -> tuple[list[str], JsonObject]:
    """The local paths of a checkpoint's shards, downloaded and checked, and its metadata.

    >>> paths, metadata = get_checkpoint_shard_files("distilbert/distilgpt2")
    >>> len(paths), metadata["weight_map"]["transformer.wte.weight"]
    (1, 'model.safetensors')

    Args:
        pretrained_model_name_or_path: A folder, a file, a repo or a URL prefix.
        index_filename: A name in the source, or the path of an index on disk. Without it, the checkpoint is found.
        from_hf_hub: Accepted for existing callers: a repo id means the Hub unless `from_aistudio` is set. The other
            arguments are `cached_file`'s.

    Returns:
        The paths in order of name, and the index's own metadata with `all_checkpoint_keys`, `weight_map` (tensor to
        shard) and `file_map` (shard to its set of tensors). A single file is one shard.

    Raises:
        HubError: The checkpoint cannot be found or fetched, or a shard is missing, damaged or lacks a tensor.
    """
    place = pretrained_model_name_or_path
    index_path = _on_disk(index_filename) if index_filename else None
    filename = os.fspath(index_filename) if index_filename and not index_path else None
    if index_path:  # an index from the Hub's cache belongs with the shards of its own commit
        revision = commit_of_path(index_path, os.fspath(place)) or revision
    access = Access(revision, token, cache_dir, local_files_only, from_aistudio)
    with open_source_of(place, access, subfolder, filename) as source:
        if index_path:
            index = read_index(index_path, printable(str(index_path)))
            checkpoint = Checkpoint.of_index(source, relative_name("subfolder", subfolder), index, index_path.name)
            source.pin([checkpoint.name_of(shard) for shard in checkpoint.shards])
        else:
            checkpoint = find_checkpoint(source, subfolder, filename)
        paths = checkpoint.fetch(checkpoint.shards)
        found = checkpoint.inspect(checkpoint.shards, paths.get)

    if checkpoint.index:
        metadata = checkpoint.index.metadata
        weight_map = checkpoint.index.weight_map
    else:
        headers = checkpoint.merge_headers(found)
        metadata = {"total_size": total_bytes(headers)}
        weight_map = {name: shard.name for name, shard in checkpoint.shard_of_each(found).items()}
    file_map: dict[str, set[str]] = {shard.name: set() for shard in checkpoint.shards}
    for name, shard_name in weight_map.items():
        file_map[shard_name].add(name)
    maps = {"all_checkpoint_keys": list(weight_map), "weight_map": weight_map, "file_map": file_map}
    return [str(path) for path in paths.values()], metadata | maps


def _on_disk(index_filename: StrPath) -> Path | None:
    """A bare name is always the source's, so that a stray file in the working folder cannot stand in for it."""
    path = Path(index_filename).expanduser()
    if path.is_file() and path.name != os.fspath(index_filename):
        return path
    if path.is_absolute():
        raise MissingFileError(printable(f"There is no index at {path}"))
    return None


def read_headers(
    path_or_repo_id: StrPath,
    *,
    filename: str | None = None,
    revision: str | None = None,
    subfolder: str | None = "",
    token: str | bool | None = None,
    cache_dir: StrPath | None = None,
    local_files_only: bool = False,
) -> Mapping[str, TensorHeader]:
    """The shape, dtype, size and file of every tensor in a checkpoint, without torch.

    >>> read_headers("distilbert/distilgpt2")["transformer.wpe.weight"]
    TensorHeader(shape=(1024, 768), dtype='float32', nbytes=3145728, file='model.safetensors')

    Of remote safetensors only the headers are fetched. Other formats are downloaded.

    Args:
        path_or_repo_id: A folder, a file, a Hub repo or a URL prefix.
        filename: The index or file to take, where the source has several. The other arguments are `cached_file`'s.

    Returns:
        The headers by dotted name.

    Raises:
        HubError: The checkpoint cannot be found or fetched, or a shard is missing, damaged or lacks a tensor.
    """
    access = Access(revision, token, cache_dir, local_files_only)
    with open_source_of(path_or_repo_id, access, subfolder, filename) as source:
        checkpoint = find_checkpoint(source, subfolder, filename)
        return checkpoint.merge_headers(checkpoint.inspect(checkpoint.shards, source.cached))
