"""From a branch or tag to the one commit that a call works on."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from toolkit._base.text import abridge, printable
from toolkit.errors import HubError, MissingFileError
from toolkit.hub._paths import resolve_cache_dir
from toolkit.hub._sources.base import Access, warn_may_be_stale
from toolkit.hub._sources.hub_cache import RepoCache
from toolkit.hub._sources.hub_client import HubClient
from toolkit.hub._sources.hub_commit import HubCommit
from toolkit.hub._sources.hub_offline import update_ref
from toolkit.hub._transfer.failures import OfflineError
from toolkit.hub._transfer.hashes import HASH
from toolkit.hub._transfer.retry import retry


class _BranchTip(HubCommit):
    """The commit that a branch or tag names now. After a call has succeeded, the cache's ref may move to it."""

    def __init__(self, client: HubClient, cache: RepoCache, commit: str, revision: str) -> None:
        super().__init__(client, cache, commit, offline=None)
        self._revision = revision

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            update_ref(self._revision, self)


def open_hub_repo(repo: str, revision: str, access: Access, wanted: Sequence[str]) -> HubCommit:
    """The commit that `revision` names now, for a caller that is after the first of `wanted` that exists.

    Knowing what is wanted lets one request both find the commit and describe the file, and shows whether the cache can
    answer should the Hub fail.
    """
    from huggingface_hub import constants

    label = repo if revision == "main" else printable(f"{repo} at {revision}")
    client = HubClient(repo, access, label)
    cache = RepoCache(Path(resolve_cache_dir(cache_dir=access.cache_dir)).absolute(), repo, access.repo_type)
    offline = access.offline or ("HF_HUB_OFFLINE" if constants.HF_HUB_OFFLINE else None)
    if offline:
        access.refuse(["force_download"], f"while {offline} is set")
    if HASH.fullmatch(revision):
        return HubCommit(client, cache, revision, offline)

    cached_commit = cache.commit_of(revision)
    if offline:
        if cached_commit is None:
            raise OfflineError(f"{label} is neither a local path nor in the cache, and {offline} is set")
        return HubCommit(client, cache, cached_commit, offline)
    if cached_commit is None or access.force_download or not _cache_can_answer(cache, cached_commit, wanted):
        return _BranchTip(client, cache, _resolve_with_retries(client, revision, wanted), revision)
    current_commit = _resolve_once(client, cache, revision, cached_commit, wanted)
    if current_commit is None:
        return HubCommit(client, cache, cached_commit, offline=None, prefer_cache=True)
    return _BranchTip(client, cache, current_commit, revision)


def _cache_can_answer(cache: RepoCache, commit: str, wanted: Sequence[str]) -> bool:
    return any(cache.has(commit, name) for name in wanted) or all(cache.is_absent(commit, name) for name in wanted)


def _resolve_once(
    client: HubClient, cache: RepoCache, revision: str, cached_commit: str, wanted: Sequence[str]
) -> str | None:
    """Give the Hub one chance to say that the branch has moved. None, with a warning, if the cache has to answer."""
    name = next((name for name in wanted if cache.has(cached_commit, name)), wanted[0])
    try:
        commit, _ = client.stat(revision, name)
    except HubError as error:
        warn_may_be_stale(str(error))
        return None
    if commit not in (None, cached_commit) and not cache.is_writable():
        warn_may_be_stale(printable(f"{client.label} has a newer commit, but the cache {cache.root} is read-only"))
        return None
    return commit or _resolve_with_retries(client, revision, wanted)


def _resolve_with_retries(client: HubClient, revision: str, wanted: Sequence[str]) -> str:
    if len(wanted) > 1:
        # One request in place of one for each name and each shard. Where it fails, those are made, and say why.
        with contextlib.suppress(HubError):
            return client.resolve(revision)
    for name in wanted:
        commit, _ = retry(lambda: client.stat(revision, name))  # noqa: B023 (it is called before `name` changes)
        if commit:  # the Hub names the commit even when the file is missing, but a mirror may not
            return commit
    raise MissingFileError(f"{client.label} has no {abridge(wanted, 2)}")
