"""Bringing one file of a commit into the Hub's cache, over plain HTTP or Xet. It is checked before it is published."""

import functools
import hashlib
from typing import TYPE_CHECKING

from toolkit._backends import hub_client as huggingface
from toolkit.errors import CorruptFileError, HubError
from toolkit.hub._sources.hub_cache import RepoCache
from toolkit.hub._sources.hub_client import HubClient, Location, RemoteFile
from toolkit.hub._transfer.failures import disk_errors, network_errors, xet_errors
from toolkit.hub._transfer.hashes import SHA1_DIGITS, has_hash, hash_file
from toolkit.hub._transfer.lock import download_lock
from toolkit.hub._transfer.parallel import aborted_by
from toolkit.hub._transfer.partial import PartialFile
from toolkit.hub._transfer.progress import Report
from toolkit.hub._transfer.resume import complete
from toolkit.hub._transfer.retry import log, retry

if TYPE_CHECKING:
    from huggingface_hub.utils import XetFileData  # type: ignore[attr-defined]


class HubDownload:
    def __init__(self, client: HubClient, cache: RepoCache, commit: str, name: str, remote: RemoteFile) -> None:
        self._client = client
        self._cache = cache
        self._commit = commit
        self._name = name
        self._remote = remote
        self._what = client.label_of(name)
        # A mirror's ETag need not be a hash, but a commit and a name identify the content just as well.
        self._key = remote.hash or hashlib.sha256(f"{commit}/{name}".encode()).hexdigest()
        self._partials = cache.partials(self._key)

    def run(self, report: Report, *, force: bool) -> None:
        with disk_errors(self._what, self._cache.root), download_lock(self._cache.lock_file(self._key), self._what):
            if not force and self._cache.has(self._commit, self._name) and not self._is_cached():
                log.warning("The cached %s is damaged. Fetching it again", self._what)
            retry(lambda: self._attempt(report, force), self._partials.longest)
        report(self._remote.size or 0, self._remote.size)

    def _is_cached(self) -> bool:
        return self._cache.is_intact(self._commit, self._name, self._remote)

    def _attempt(self, report: Report, force: bool) -> None:
        if not force and (self._is_cached() or self._cache.link_to_blob(self._commit, self._name, self._remote)):
            return
        with self._partials.claim(self._what) as partial:
            location = self._locate()
            try:
                if location.xet is not None and self._remote.size is not None:
                    sha256 = self._over_xet(location.xet, self._remote.size, partial, report)
                else:
                    sha256 = self._over_http(location, partial, report)
                self._check(partial, sha256)
            except CorruptFileError:
                partial.discard()
                raise
            self._cache.add(self._commit, self._name, partial, self._remote.hash or sha256)

    def _locate(self) -> Location:
        is_in_git = len(self._remote.hash or "") == SHA1_DIGITS  # and so not in LFS or Xet, which takes a request
        if is_in_git:
            return Location(self._client.url_of(self._commit, self._name), is_on_xet=False, xet=None)
        return self._client.locate(self._commit, self._name)

    def _over_http(self, location: Location, partial: PartialFile, report: Report) -> str:
        from huggingface_hub import constants

        if (self._remote.size or 0) > constants.MAX_HTTP_DOWNLOAD_SIZE and location.is_on_xet:
            raise HubError(
                f"Cannot get {self._what}: the Hub serves a file this large only over Xet. "
                "Install hf_xet, and unset HF_HUB_DISABLE_XET"
            )
        get = functools.partial(self._client.get, location.url, self._what)
        return complete(
            partial, get, report, self._what, content_may_change=False, hash_is_known=bool(self._remote.hash)
        )

    def _over_xet(self, xet: "XetFileData", size: int, partial: PartialFile, report: Report) -> str:
        """Xet writes the parts of a file as they come, so it can neither continue a partial file nor leave one."""
        headers = self._client.headers_for(xet.refresh_route)
        partial.restart()
        try:
            with aborted_by(huggingface.abort_xet_downloads), network_errors(self._what), xet_errors(self._what):
                huggingface.xet_download(xet, headers, size, partial.path, lambda done: report(done, size))
        except BaseException:
            partial.discard()
            raise
        return hash_file(partial.path)

    def _check(self, partial: PartialFile, sha256: str) -> None:
        if self._remote.size not in (None, partial.path.stat().st_size):
            raise CorruptFileError(f"{self._what} arrived with another size than the Hub gave")
        expected = self._remote.hash
        if expected not in (None, sha256) and not has_hash(partial.path, str(expected)):
            raise CorruptFileError(f"{self._what} arrived with another hash than the Hub gave")
