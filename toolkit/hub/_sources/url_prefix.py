"""Files under a URL prefix, as mirrors and object stores hold them.

A prefix has no commits: a later save overwrites the same URLs, so cached shards may be older than those still to come.
Before any file of a sharded checkpoint is fetched, `pin` therefore asks for the version of each, and drops the cached
ones that differ. Every download is then checked against its pinned version. So once all of the files are cached as
pinned, they are of one save and need no request. What cannot be seen is an upload that is only half done.
"""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote, urlsplit

from toolkit.errors import AccessDeniedError, HubError, MissingFileError
from toolkit.hub._sources.base import Access, Source, warn_may_be_stale
from toolkit.hub._sources.url_cache import CachedUrl, Version
from toolkit.hub._transfer.failures import redact
from toolkit.hub._transfer.http import read_start
from toolkit.hub._transfer.parallel import in_parallel
from toolkit.hub._transfer.progress import Progress
from toolkit.hub._transfer.retry import retry


class UrlPrefix(Source):
    def __init__(self, prefix: str, access: Access) -> None:
        self.label = redact(prefix)
        self.offline = access.offline
        self._prefix = urlsplit(prefix)
        self._access = access
        self._sizes: dict[str, int | None] = {}
        self._pinned: dict[str, Version | None] = {}
        self._pin_failure: HubError | None = None

    def find(self, names: Sequence[str]) -> str | None:
        for name in names:
            if self.cached(name):
                return name
        denial = None
        for name in names:
            try:
                _, self._sizes[name] = self.read_start(name, 1)
            except MissingFileError:
                continue
            except AccessDeniedError as error:  # how a bucket that may not be listed says "no such file"
                denial = denial or error
            else:
                return name
        if denial:
            raise denial
        return None

    def pin(self, names: Sequence[str]) -> None:
        if self.offline or len(names) == 1:
            return
        entries = {name: self._entry(name) for name in names if name not in self._pinned}
        is_complete = not self._pinned and all(entry.cached() for entry in entries.values())
        if is_complete and all(entry.is_pinned() for entry in entries.values()):
            return

        def version_of(name: str) -> Version | None:
            try:
                return entries[name].remote_version() if is_complete else retry(entries[name].remote_version)
            except (MissingFileError, AccessDeniedError):
                if name == names[0]:  # the whole prefix is gone or locked, which makes no cached file stale
                    raise
                return None

        try:
            self._pinned |= zip(entries, in_parallel(version_of, list(entries)), strict=True)
        except HubError as error:
            if not any(map(self.cached, names[1:])):
                raise
            warn_may_be_stale(str(error))
            self._pin_failure = error
            return
        for name, entry in entries.items():
            entry.keep_only(self._pinned[name])

    def require_network(self, names: Sequence[str]) -> None:
        if names and self._pin_failure:  # what came now might not be of the same save as the cached files
            raise self._pin_failure
        super().require_network(names)

    def cached(self, name: str) -> Path | None:
        return self._entry(name).cached()

    def fetch_all(self, names: Sequence[str]) -> list[Path]:
        self.require_network([name for name in names if not self.cached(name)])
        with Progress(names, self._access.tqdm_class) as progress:
            return in_parallel(lambda name: self._entry(name).fetch(progress, self._pinned.get(name)), names)

    def fetch_again(self, name: str) -> Path:
        with Progress([name], self._access.tqdm_class) as progress:
            return self._entry(name).fetch(progress, force=True)

    def read_start(self, name: str, count: int) -> tuple[bytes, int | None]:
        self.require_network([name])
        entry = self._entry(name)
        return retry(lambda: read_start(entry.get, count, entry.label))

    def announced_size(self, name: str) -> int | None:
        return self._sizes.get(name)

    def _entry(self, name: str) -> CachedUrl:
        path = f"{self._prefix.path.rstrip('/')}/{quote(name)}"
        return CachedUrl(self._prefix._replace(path=path).geturl(), self._access.cache_dir)
