"""The files of one commit of a Hub repo. Every request names the commit, so a branch that moves cannot mix two."""

import contextlib
import functools
import posixpath
from collections.abc import Sequence
from pathlib import Path

from toolkit.errors import HubError, MissingFileError
from toolkit.hub._sources.base import Source
from toolkit.hub._sources.hub_cache import RepoCache
from toolkit.hub._sources.hub_client import HubClient, RemoteFile
from toolkit.hub._sources.hub_download import HubDownload
from toolkit.hub._transfer.http import read_start
from toolkit.hub._transfer.parallel import in_parallel
from toolkit.hub._transfer.progress import Progress
from toolkit.hub._transfer.retry import retry


class HubCommit(Source):
    """With `prefer_cache`, as when offline or after the Hub has failed, nothing is asked that the cache can answer."""

    def __init__(
        self, client: HubClient, cache: RepoCache, commit: str, offline: str | None, *, prefer_cache: bool = False
    ) -> None:
        self.label = client.label
        self.offline = offline
        self.commit = commit
        self.cache = cache
        self.has_fetched = False
        self._client = client
        self._prefer_cache = prefer_cache or offline is not None

    def find(self, names: Sequence[str]) -> str | None:
        stored = next(filter(self.stored, names), None)
        # Cached weights stand in for those of another format, but an adapter is not the model that lies beside it.
        if stored and (not posixpath.basename(stored).startswith("adapter_") or self._prefer_cache):
            return stored
        if len(names) > 1 and not stored and not self._known(names[0]):
            listed = self.try_listing()
            for name in names:
                if name in listed:
                    return name
        return next((name for name in names if name == stored or self.remote(name)), None)

    def stored(self, name: str) -> Path | None:
        return self.cache.path(self.commit, name) if self.cache.has(self.commit, name) else None

    def cached(self, name: str) -> Path | None:
        is_intact = self.cache.is_intact(self.commit, name, self._known(name))
        return self.cache.path(self.commit, name) if is_intact else None

    def fetch_all(self, names: Sequence[str]) -> list[Path]:
        needed = [name for name in names if not self.cached(name)]
        if needed:
            self._download(needed)
        self.cache.sweep()
        return [self.cache.path(self.commit, name) for name in names]

    def fetch_again(self, name: str) -> Path:
        self._download([name], force=True)
        return self.cache.path(self.commit, name)

    def read_start(self, name: str, count: int) -> tuple[bytes, int | None]:
        if self.offline:
            return super().read_start(name, count)  # whose error says what the cache lacks
        what = self.label_of(name)
        get = functools.partial(self._client.get, self._client.url_of(self.commit, name), what)
        return retry(lambda: read_start(get, count, what))

    def announced_size(self, name: str) -> int | None:
        remote = self._known(name)
        return remote.size if remote else None

    def promised_hash(self, name: str) -> str | None:
        linked = super().promised_hash(name)
        if linked or self._prefer_cache:
            return linked
        remote = self.remote(name)  # a cache without symlinks keeps no hashes
        return remote.hash if remote else None

    def listing(self, folder: str) -> list[str]:
        return [name for name in self._names_under(folder) if "/" not in name]

    def subfolders(self, folder: str) -> list[str]:
        return sorted({name.partition("/")[0] for name in self._names_under(folder) if "/" in name})

    def _names_under(self, folder: str) -> list[str]:
        if self._prefer_cache:
            names = self.cache.names(self.commit)
        else:
            try:
                names = retry(lambda: self._client.list_files(self.commit))
            except MissingFileError:  # a mirror that serves files, but not all of the API
                names = [name for _, name in self._client.known_files if self._known(name)]
        prefix = posixpath.join(folder, "")
        return sorted(name.removeprefix(prefix) for name in names if name.startswith(prefix))

    def try_listing(self) -> list[str]:
        """All the names, if one request gives them. Otherwise none, and the caller asks about each file."""
        if not self._prefer_cache:
            with contextlib.suppress(HubError):
                return self._client.list_files(self.commit, only_if_short=True)
        return []

    def remote(self, name: str) -> RemoteFile | None:
        """The file as the Hub describes it, or None if the commit has none of that name."""
        if self.cache.is_absent(self.commit, name):
            return None
        self.require_network([name])
        commit, remote = retry(lambda: self._client.stat(self.commit, name))
        if commit and remote is None:  # a 404 without a commit may be a proxy's, and is not worth keeping
            self.cache.note_absent(self.commit, name)
        return remote

    def _known(self, name: str) -> RemoteFile | None:
        return self._client.known_files.get((self.commit, name))

    def _download(self, names: Sequence[str], *, force: bool = False) -> None:
        from huggingface_hub.utils import are_progress_bars_disabled  # type: ignore[attr-defined]

        self.require_network([name for name in names if not self.cache.is_absent(self.commit, name)])
        # All are asked about first, so that a missing shard is named before the others cost an hour.
        answers = dict(zip(names, in_parallel(self.remote, names), strict=True))
        remotes = {name: remote for name, remote in answers.items() if remote is not None}
        absent = [name for name in names if name not in remotes]
        if absent:
            raise self.missing(absent)

        def download(name: str) -> None:
            transfer = HubDownload(self._client, self.cache, self.commit, name, remotes[name])
            transfer.run(functools.partial(progress.report, name), force=force)

        with Progress(names, self._client.access.tqdm_class, hidden=are_progress_bars_disabled()) as progress:
            for name, remote in remotes.items():
                progress.report(name, 0, remote.size)
            in_parallel(download, names)
        self.has_fetched = True
