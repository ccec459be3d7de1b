"""The files of one checkpoint, and comparing what they hold with what its index says."""

import dataclasses
import functools
import posixpath
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn, Self, TypeVar

from toolkit._base.text import abridge, printable
from toolkit.errors import CorruptFileError, HubError, MissingFileError, UnreachableError
from toolkit.hub._checkpoint.names import is_gguf_shard
from toolkit.hub._formats import WeightsFile, is_safetensors_name, open_weights
from toolkit.hub._formats.safetensors import parse_headers
from toolkit.hub._header import TensorHeader
from toolkit.hub._index import Index
from toolkit.hub._sources import Source
from toolkit.hub._transfer.parallel import in_parallel

T = TypeVar("T")
Headers = dict[str, TensorHeader]
Locate = Callable[[str], Path | None]
"""Gives the copy on disk of a name in the source, if there is one."""

_MOST_PROBLEMS_SHOWN = 4


@dataclass(frozen=True, eq=False)
class Shard:
    name: str
    """Relative to the checkpoint's folder."""
    indexed: Sequence[str] | None = None
    """The tensors that an index places in it, as the file names them; None if there is no index."""
    prefix: str = ""
    """What the checkpoint puts before those names: in a pipeline, the component's."""


@dataclass
class Checkpoint:
    """A single file is one shard, with no index."""

    source: Source
    folder: str
    shards: list[Shard]
    entries: list[str]
    """The index or single file by which it was found; in a pipeline, that of each component."""
    index: Index | None = None
    faults: list[str] = field(default_factory=list)
    """What is wrong with its index, or its list of components."""

    @classmethod
    def of_index(cls, source: Source, folder: str, index: Index, entry: str) -> Self:
        indexed: dict[str, list[str]] = {}
        for key, shard_name in index.weight_map.items():
            indexed.setdefault(shard_name, []).append(key)
        shards = [Shard(name, indexed[name]) for name in sorted(indexed)]
        return cls(source, folder, shards, [entry], index, list(index.faults))

    def include(self, component: str, part: "Checkpoint") -> None:
        """Add the checkpoint in a subfolder, with the subfolder's name before those of its tensors."""
        self.shards += [Shard(f"{component}/{shard.name}", shard.indexed, f"{component}.") for shard in part.shards]
        self.entries += part.entries
        self.faults += [f"in {printable(component)}/, {fault}" for fault in part.faults]

    @property
    def is_one_file(self) -> bool:
        return len(self.shards) == 1 and self.shards[0].indexed is None and not self.shards[0].prefix

    def name_of(self, shard: Shard) -> str:
        """The shard's name in the source."""
        return posixpath.join(self.folder, shard.name)

    def open(self, shard: Shard, path: Path | None = None) -> WeightsFile:
        """The reader of a shard, which is downloaded unless `path` gives its copy."""
        name = self.name_of(shard)
        folder = posixpath.dirname(name)
        file = open_weights(
            path or self.source.fetch(name),
            shard.name,
            sibling=lambda other: self.source.fetch(posixpath.join(folder, other)),
        )
        if file.split_count > 1 and not is_gguf_shard(name):
            raise CorruptFileError(
                f"{shard.name} is one of {file.split_count} files of a split GGUF, which are found by names such as "
                f"model-00001-of-{file.split_count:05}.gguf. Give it its name back"
            )
        return file

    def fetch(self, shards: Sequence[Shard]) -> dict[str, Path]:
        """The path of each shard, by its name in the source."""
        self.refuse_faults()
        names = [self.name_of(shard) for shard in shards]
        return dict(zip(names, self.source.fetch_all(names), strict=True))

    def survey(
        self, shards: Sequence[Shard], locate: Locate, on_open: Callable[[Shard, WeightsFile], None] | None = None
    ) -> tuple[dict[Shard, Headers], list[HubError]]:
        """The headers of each readable shard, and all that is wrong. `on_open` gets the reader of each one on disk."""

        def read(shard: Shard) -> Headers | HubError:
            name = self.name_of(shard)
            try:
                path = locate(name)
                if path is None and is_safetensors_name(name):  # other formats have to be downloaded
                    return parse_headers(functools.partial(self.source.read_start, name), shard.name)
                file = self.open(shard, path)
                if on_open is not None:
                    on_open(shard, file)
                return file.headers
            except MissingFileError:
                return MissingFileError(f"{shard.name} is missing")
            except CorruptFileError as error:
                return error
            except UnreachableError:
                if not self.source.offline:
                    raise
                return UnreachableError(f"{shard.name} is not in the cache, and {self.source.offline} is set")

        found = {}
        problems: list[HubError] = [CorruptFileError(fault) for fault in self.faults]
        outcomes = in_parallel(read, shards) if len(shards) > 1 else map(read, shards)
        for shard, outcome in zip(shards, outcomes, strict=True):
            if isinstance(outcome, HubError):
                problems.append(outcome)
                continue
            found[shard] = outcome
            lacking = sorted(key for key in shard.indexed or () if key not in outcome)
            if lacking:
                problems.append(CorruptFileError(f"{shard.name} lacks {abridge(lacking)}, which the index promises"))
        return found, problems

    def inspect(
        self, shards: Sequence[Shard], locate: Locate, on_open: Callable[[Shard, WeightsFile], None] | None = None
    ) -> dict[Shard, Headers]:
        """The headers of each shard, or an error that names what is wrong."""
        self.refuse_faults()
        found, problems = self.survey(shards, locate, on_open)
        if problems:
            self.refuse(problems)
        return found

    def merge(self, by_shard: Mapping[Shard, Mapping[str, T]]) -> dict[str, T]:
        """The shards' values under the checkpoint's names. Where two shards hold one, the index says which counts."""
        if self.is_one_file:
            return dict(*by_shard.values())
        shard_of = self.indexed_shards()
        merged = {}
        for shard, values in by_shard.items():
            for key, value in values.items():
                if shard_of.get(shard.prefix + key, shard) is shard:
                    merged[shard.prefix + key] = value
        return merged

    def merge_headers(self, by_shard: Mapping[Shard, Headers]) -> Headers:
        return self.merge({shard: _with_prefixed_ties(headers, shard.prefix) for shard, headers in by_shard.items()})

    def shard_of_each(self, by_shard: Mapping[Shard, Iterable[str]]) -> dict[str, Shard]:
        """The shard of each tensor, given the names that each shard holds."""
        return self.merge({shard: dict.fromkeys(keys, shard) for shard, keys in by_shard.items()})

    def indexed_shards(self) -> dict[str, Shard]:
        return {shard.prefix + key: shard for shard in self.shards for key in shard.indexed or ()}

    def refuse_faults(self) -> None:
        if self.faults:
            self.refuse([CorruptFileError(fault) for fault in self.faults])

    def refuse(self, problems: Sequence[HubError]) -> NoReturn:
        """Raise an error of the first problem's kind that lists them."""
        listed = "; ".join(map(str, problems[:_MOST_PROBLEMS_SHOWN]))
        if len(problems) > _MOST_PROBLEMS_SHOWN:
            listed += f"; and {len(problems) - _MOST_PROBLEMS_SHOWN} more"
        first = problems[0]
        raise type(first)(printable(f"In {self.source.label}, {listed}")) from first.__cause__


def _with_prefixed_ties(headers: Headers, prefix: str) -> Headers:
    if not prefix:
        return headers
    return {
        key: dataclasses.replace(header, tied_to=prefix + header.tied_to) if header.tied_to else header
        for key, header in headers.items()
    }
