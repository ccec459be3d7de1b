"""Deciding when the cache's ref for a branch, which offline runs follow, may move to a newer commit.

Offline, we and transformers read a branch from the one snapshot that its ref names. Moving the ref to a snapshot that
holds only `config.json` would strand the cached weights, and filling the gaps from the old snapshot would mix two
commits. So the ref moves only once the new snapshot answers all that the old one did, with the new commit's own files:
unchanged ones are linked, and small changed ones are fetched. Changed weights are never fetched unasked, so until a
call has brought them, offline runs keep the old commit, whole.
"""

import contextlib
import posixpath

from toolkit._base.text import abridge
from toolkit.errors import CorruptFileError
from toolkit.hub._formats import is_index_name, is_weights_name
from toolkit.hub._index import read_index
from toolkit.hub._sources.hub_cache import SMALL_FILE_BYTES, RepoCache
from toolkit.hub._sources.hub_commit import HubCommit
from toolkit.hub._transfer.retry import log


def update_ref(revision: str, new: HubCommit) -> None:
    """Point the cache's ref for `revision` at the new commit, if offline runs lose nothing by that."""
    old_commit = new.cache.commit_of(revision)
    # huggingface_hub calls a cache corrupt if a ref has no snapshot.
    if old_commit == new.commit or not new.cache.path(new.commit).is_dir():
        return
    with contextlib.suppress(OSError):  # if the Hub fails now or the cache is read-only, the ref just stays
        has_fetched = new.has_fetched
        missing = _carry_over(old_commit, new) if old_commit else []
        if not missing:
            new.cache.set_commit_of(revision, new.commit)
        elif has_fetched:
            log.warning(
                "Offline runs keep the older commit of %s, since the cache lacks %s at the new one. "
                "To use the new one offline, pass revision='%s'",
                *(new.label, abridge(missing, 3), new.commit),
            )


def _carry_over(old_commit: str, new: HubCommit) -> list[str]:
    """Give the new snapshot what the old one holds. If that cannot be done, return the names in the way."""
    cache = new.cache
    cached = [name for name in cache.names(old_commit) if not new.stored(name)]
    # A file that the old commit was known to lack, such as a chat template, may exist now.
    looked_for = [name for name in cache.absent_names(old_commit) if not new.stored(name)]
    if len(cached + looked_for) > 1:
        new.try_listing()

    missing = []
    to_fetch = []
    for name in cached + looked_for:
        remote = new.remote(name)
        if remote is not None and cache.link_to_blob(new.commit, name, remote):
            continue
        if remote is not None and _is_small_file(name, remote.size):
            to_fetch.append(name)
        elif name in cached:
            missing.append(name)
    missing += _shards_newly_needed(cache, old_commit, new.commit)
    if not missing:
        new.fetch_all(to_fetch)
    return missing


def _is_small_file(name: str, size: int | None) -> bool:
    """Whether this is the like of a config or a tokenizer, which is worth a download that nobody asked for."""
    if is_weights_name(name) or is_index_name(name) or name.endswith(".distcp"):
        return False
    return size is None or size <= SMALL_FILE_BYTES  # the Hub gives the size of every large file


def _shards_newly_needed(cache: RepoCache, old_commit: str, new_commit: str) -> list[str]:
    """The shards that the new snapshot's indexes name and lack. Loaders would take such an index, and then fail."""
    needed = []
    for name in filter(is_index_name, cache.names(new_commit)):
        was_incomplete = cache.has(old_commit, name) and _absent_shards(cache, old_commit, name)
        if not was_incomplete:
            needed += _absent_shards(cache, new_commit, name)
    return needed


def _absent_shards(cache: RepoCache, commit: str, index_name: str) -> list[str]:
    try:
        index = read_index(cache.path(commit, index_name), index_name)
    except CorruptFileError:
        return [index_name]
    folder = posixpath.dirname(index_name)
    shards = {posixpath.join(folder, shard) for shard in index.weight_map.values()}
    return sorted(shard for shard in shards if not cache.has(commit, shard))
