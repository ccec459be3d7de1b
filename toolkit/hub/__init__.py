"""Download, read and verify checkpoints. Processes that want the same file share one download.

A source is a local folder, a Hub repo, a URL prefix or an AI Studio repo. Every function is safe on one rank alone
and on all ranks at once, and none is a collective.

>>> convert_file_size_to_int("1.5GB")
1500000000
"""

from toolkit.hub._download import download_url
from toolkit.hub._files import cached_file, cached_file_for_hf_hub
from toolkit.hub._formats.safetensors import is_safetensors_available
from toolkit.hub._header import TensorHeader
from toolkit.hub._load import load_checkpoint, open_checkpoint
from toolkit.hub._paths import resolve_cache_dir
from toolkit.hub._shards import get_checkpoint_shard_files, read_headers
from toolkit.hub._sizes import convert_file_size_to_int
from toolkit.hub._transfer.lock import file_lock
from toolkit.hub._verify import CheckpointReport, verify_checkpoint

__all__ = [
    "CheckpointReport",
    "TensorHeader",
    "cached_file",
    "cached_file_for_hf_hub",
    "convert_file_size_to_int",
    "download_url",
    "file_lock",
    "get_checkpoint_shard_files",
    "is_safetensors_available",
    "load_checkpoint",
    "open_checkpoint",
    "read_headers",
    "resolve_cache_dir",
    "verify_checkpoint",
]
