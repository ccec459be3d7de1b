"""Loading a checkpoint of any format, whole or a tensor at a time, without running its code."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from toolkit._base.arguments import check_integer
from toolkit._base.text import abridge, encodable
from toolkit.errors import CorruptFileError
from toolkit.hub._checkpoint import Checkpoint, find_checkpoint, open_source_of
from toolkit.hub._checkpoint.shards import Shard
from toolkit.hub._formats import WeightsFile
from toolkit.hub._formats.base import Target
from toolkit.hub._header import TensorHeader, as_torch_stores_it
from toolkit.hub._paths import StrPath
from toolkit.hub._sources import Access

if TYPE_CHECKING:
    import torch

MapLocation: TypeAlias = "str | int | torch.device | None"

_PIECE_ELEMENTS = 2**18  # small enough to stay in the CPU's cache between the read and the copy
_MOST_NAMES_SEARCHED = 2000  # for the nearest to an unknown one, since difflib is slow


def load_checkpoint(
    path_or_repo_id: StrPath,
    map_location: MapLocation = "cpu",
    *,
    names: str | Iterable[str] | None = None,
    filename: str | None = None,
    revision: str | None = None,
    subfolder: str | None = "",
    token: str | bool | None = None,
    cache_dir: StrPath | None = None,
    local_files_only: bool = False,
) -> dict[str, Any]:
    """The tensors of a checkpoint, single or sharded, in memory of their own.

    >>> state = load_checkpoint("distilbert/distilgpt2", names=["transformer.ln_f.weight"])
    >>> state["transformer.ln_f.weight"].shape
    torch.Size([768])

    Args:
        path_or_repo_id: A folder, a file, a Hub repo or a URL prefix.
        map_location: A torch device, or `"numpy"` for arrays, in which bfloat16 and float8 are their bits as unsigned
            integers.
        names: The only tensors to read, by dotted name. Only the shards that hold them are fetched.
        filename: The index or file to take, where the source has several. The other arguments are `cached_file`'s.

    Returns:
        The tensors by name. Without `names`, a single file keeps its nesting and whatever else it holds.

    Raises:
        KeyError: One of `names` is not in the checkpoint.
        HubError: The checkpoint cannot be found or fetched, is damaged, or could be loaded only by running its code.
    """
    target = _target_of(map_location)
    wanted = None if names is None else list(dict.fromkeys([names] if isinstance(names, str) else names))
    access = Access(revision, token, cache_dir, local_files_only)
    with open_source_of(path_or_repo_id, access, subfolder, filename) as source:
        checkpoint = find_checkpoint(source, subfolder, filename)
        keys_by_shard = None if wanted is None else _keys_by_shard(wanted, checkpoint)
        shards = [shard for shard in checkpoint.shards if keys_by_shard is None or shard in keys_by_shard]
        # All are opened first, so that damage in the last shard shows before the first is loaded.
        files: dict[Shard, WeightsFile] = {}
        checkpoint.inspect(shards, checkpoint.fetch(shards).get, files.__setitem__)
        with _naming_the_source(checkpoint):
            if keys_by_shard is None:
                loaded = {shard: files[shard].load(target) for shard in shards}
            else:
                loaded = {shard: dict(files[shard].read(keys_by_shard[shard], target)) for shard in shards}
    if wanted is None and checkpoint.is_one_file:
        return loaded[shards[0]]  # as it is: torch keeps the modules' versions on a state dict
    state = checkpoint.merge(loaded)
    return state if wanted is None else {name: state[name] for name in wanted}


def open_checkpoint(
    path_or_repo_id: StrPath,
    map_location: MapLocation = "cpu",
    *,
    filename: str | None = None,
    revision: str | None = None,
    subfolder: str | None = "",
    token: str | bool | None = None,
    cache_dir: StrPath | None = None,
    local_files_only: bool = False,
) -> LazyCheckpoint:
    """A checkpoint as a mapping that reads a tensor when it is asked for, and keeps none.

    >>> with open_checkpoint("distilbert/distilgpt2") as tensors:
    ...     len(tensors), tensors["transformer.wpe.weight"].shape
    (82, torch.Size([1024, 768]))

    Opening reads the headers. A remote shard is downloaded when one of its tensors is first asked for.

    Args:
        path_or_repo_id: A folder, a file, a Hub repo or a URL prefix. The other arguments are `load_checkpoint`'s.

    Returns:
        The tensors by dotted name. Whatever else a file holds is left unread.

    Raises:
        HubError: The checkpoint cannot be found or fetched, or is damaged.
    """
    target = _target_of(map_location)
    access = Access(revision, token, cache_dir, local_files_only)
    with open_source_of(path_or_repo_id, access, subfolder, filename) as source:
        return LazyCheckpoint(find_checkpoint(source, subfolder, filename), target)


class LazyCheckpoint(Mapping[str, Any]):
    """What `open_checkpoint` returns. It holds no file open, and may be read from several threads.

    Attributes:
        headers: The shape and dtype of each tensor, as torch will hold it.
    """

    def __init__(self, checkpoint: Checkpoint, target: Target) -> None:
        self._checkpoint = checkpoint
        self._target = target
        self._files: dict[Shard, WeightsFile] = {}
        self._is_closed = False
        found = checkpoint.inspect(checkpoint.shards, checkpoint.source.cached, self._files.__setitem__)
        self._shard_of = checkpoint.shard_of_each(found)
        headers = checkpoint.merge_headers(found)
        self.headers: Mapping[str, TensorHeader] = {name: as_torch_stores_it(one) for name, one in headers.items()}

    def __getitem__(self, name: str) -> Any:
        file, key = self._locate(name)
        try:
            return file.read_one(key, self._target)
        except CorruptFileError as error:
            self._checkpoint.refuse([error])

    def read_into(self, name: str, destination: torch.Tensor) -> None:
        """Copy a tensor into a plain, contiguous one of the same shape, on any device and of any dtype.

        Most formats need no more memory for that than a small piece, and none on the CPU if the dtypes agree.
        """
        import torch

        file, key = self._locate(name)
        shape = self.headers[name].shape
        is_plain = type(destination) in (torch.Tensor, torch.nn.Parameter) and destination.layout is torch.strided
        if not (is_plain and destination.is_contiguous() and destination.shape == shape):
            raise ValueError(f"expected a plain, contiguous tensor of shape {list(shape)} to read {name} into")
        with _naming_the_source(self._checkpoint):
            is_raw = destination.is_cpu and not (destination.is_conj() or destination.is_neg())
            if is_raw and file.fill(key, destination):
                torch.autograd.graph.increment_version(destination)
                return
            flat, start = destination.detach().view(-1), 0
            for piece in file.pieces(key, _PIECE_ELEMENTS):
                flat[start : start + len(piece)].copy_(piece)
                start += len(piece)

    def pieces(self, name: str, size: int) -> Iterator[torch.Tensor]:
        """A tensor's values in order, as flat CPU tensors of `size` elements; only the last may be shorter.

        Most formats are read a piece at a time, so a tensor of any size takes the memory of one piece.
        """
        size = check_integer("size", size)
        file, key = self._locate(name)
        with _naming_the_source(self._checkpoint):
            yield from file.pieces(key, size)

    def close(self) -> None:
        """Refuse any further reading."""
        self._is_closed = True
        self._files.clear()

    def __contains__(self, name: object) -> bool:
        return name in self._shard_of  # `Mapping` would read the tensor to find out

    def __iter__(self) -> Iterator[str]:
        return iter(self._shard_of)

    def __len__(self) -> int:
        return len(self._shard_of)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return encodable(f"<checkpoint {self._checkpoint.source.label}: {len(self):,} tensors>")

    def _locate(self, name: str) -> tuple[WeightsFile, str]:
        """The file that holds a tensor, and the tensor's name there."""
        if self._is_closed:
            raise ValueError(f"The checkpoint {self._checkpoint.source.label} is closed; open it again")
        if name not in self._shard_of:
            raise _no_such_tensor([name], self._shard_of, self._checkpoint)
        shard = self._shard_of[name]
        if shard not in self._files:
            with self._checkpoint.source:
                self._files[shard] = self._checkpoint.open(shard)
        return self._files[shard], name.removeprefix(shard.prefix)


def _target_of(map_location: MapLocation) -> Target:
    """The device is tried out now, before anything is downloaded."""
    if map_location in ("numpy", "np"):
        return None
    import torch

    try:
        return torch.empty(0, device="cpu" if map_location is None else map_location).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise ValueError(
            f"map_location is {map_location!r}; expected 'numpy' or a device of this machine, such as 'cpu' or 'cuda:0'"
        ) from error


def _keys_by_shard(names: Collection[str], checkpoint: Checkpoint) -> dict[Shard, list[str]]:
    """The shards that hold these tensors, with the tensors' names there."""
    checkpoint.refuse_faults()
    unindexed = [shard for shard in checkpoint.shards if shard.indexed is None]
    shard_of = checkpoint.indexed_shards() | checkpoint.shard_of_each(
        checkpoint.inspect(unindexed, checkpoint.source.cached)
    )
    unknown = [name for name in names if name not in shard_of]
    if unknown:
        raise _no_such_tensor(unknown, shard_of, checkpoint)
    keys_by_shard: dict[Shard, list[str]] = {}
    for name in names:
        keys_by_shard.setdefault(shard_of[name], []).append(name.removeprefix(shard_of[name].prefix))
    return keys_by_shard


def _no_such_tensor(unknown: list[str], known: Iterable[str], checkpoint: Checkpoint) -> KeyError:
    import difflib

    nearest = difflib.get_close_matches(str(unknown[0]), list(itertools.islice(known, _MOST_NAMES_SEARCHED)), n=3)
    hint = f"the nearest names are {abridge(nearest)}" if nearest else "read_headers lists the names"
    return KeyError(f"{checkpoint.source.label} has no tensor {abridge(unknown)}; {hint}")


@contextlib.contextmanager
def _naming_the_source(checkpoint: Checkpoint) -> Iterator[None]:
    """A reader's errors name only its file."""
    try:
        yield
    except CorruptFileError as error:
        checkpoint.refuse([error])
