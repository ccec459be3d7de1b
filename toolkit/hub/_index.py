"""The index of a sharded checkpoint: which file holds which tensor."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit._base.text import abridge, printable
from toolkit.errors import CorruptFileError
from toolkit.hub._formats import parse_saved_json, refuse_placeholder
from toolkit.hub._paths import contained_name

MAX_INDEX_BYTES = 100_000_000  # about a million tensors; real indexes reach a few hundred thousand
# Writers that work in floats or strings store a size of 216 as 216.0 or "216".
_WHOLE_NUMBER = re.compile(r"(?P<digits>\d{1,30})(\.0*)?")


@dataclass(frozen=True)
class Index:
    metadata: dict[str, Any]
    weight_map: dict[str, str]
    faults: list[str]
    """What is wrong with the entries that were left out of `weight_map`."""


def check_index_size(size: int | None, name: str) -> None:
    if size is not None and size > MAX_INDEX_BYTES:
        raise CorruptFileError(f"{name} has {size:,} bytes, and the limit for an index is {MAX_INDEX_BYTES:,}")


def read_index(path: Path, name: str) -> Index:
    check_index_size(path.stat().st_size, name)
    data = path.read_bytes()
    refuse_placeholder(data, name)
    content = parse_saved_json(data, name)
    entries = content.get("weight_map")
    if not entries or not isinstance(entries, dict):
        raise CorruptFileError(f'{name} is not an index: it needs a "weight_map" from tensor names to file names')
    metadata = content.get("metadata") or {}
    if not isinstance(metadata, dict):
        raise CorruptFileError(f'{name} has a {type(metadata).__name__} as its "metadata"; expected an object')
    total_size = _WHOLE_NUMBER.fullmatch(str(metadata.get("total_size")))
    if total_size:
        metadata["total_size"] = int(total_size["digits"])

    named = {key: shard for key, shard in entries.items() if shard and isinstance(shard, str)}
    tidy_names = {shard: contained_name(shard) for shard in sorted(set(named.values()))}
    usable = {shard: tidy for shard, tidy in tidy_names.items() if tidy}
    faults = [
        printable(f"the index names the shard '{shard}', which is not a file inside its folder")
        for shard in tidy_names
        if shard not in usable
    ]
    without_file = [key for key in entries if key not in named]
    if without_file:
        faults.append(f"the index gives no file name for {abridge(without_file)}")
    return Index(metadata, {key: usable[shard] for key, shard in named.items() if shard in usable}, faults)
