"""Files of a Baidu AI Studio repo, transferred by its makers' SDK."""

import contextlib
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from toolkit._base.json import JsonObject
from toolkit._base.text import printable
from toolkit.errors import (
    CorruptFileError,
    HubError,
    MissingDependencyError,
    MissingFileError,
    MissingRepoError,
    UnreachableError,
)
from toolkit.hub._formats import looks_whole
from toolkit.hub._paths import resolve_cache_dir
from toolkit.hub._sources.base import Access, Folder, Source, warn_may_be_stale
from toolkit.hub._sources.edits import back_up
from toolkit.hub._transfer.failures import clean_token, network_errors, status_error
from toolkit.hub._transfer.lock import hold
from toolkit.hub._transfer.retry import retry


class AiStudioRepo(Source):
    def __init__(self, repo: str, revision: str, access: Access) -> None:
        try:
            import aistudio_sdk.file_download
        except ImportError as error:
            raise MissingDependencyError("from_aistudio=True needs the SDK: pip install aistudio-sdk") from error
        if repo.count("/") != 1:
            raise MissingRepoError(f"{repo} is neither a local folder nor an AI Studio id, which is owner/name")
        self._sdk: Any = aistudio_sdk.file_download
        self._repo = repo
        self._revision = revision
        self._token = clean_token(access.token) if isinstance(access.token, str) else None
        self._server_failed = False
        self._files: dict[str, JsonObject | None] = {}  # as the server describes them; None if there is none
        self.offline = access.offline
        self.label = printable(f"AI Studio's {repo}" + ("" if revision == "master" else f" at {revision}"))
        # The SDK's own folder for the repo. It keeps one copy of each name, so other revisions get their own.
        owner, name = repo.split("/")
        folder = name.replace(".", "___") + ("" if revision == "master" else f"@{quote(revision, safe='')}")
        self._root = Path(resolve_cache_dir(from_aistudio=True, cache_dir=access.cache_dir), owner, folder).absolute()

    def find(self, names: Sequence[str]) -> str | None:
        return next(filter(self.cached, names), None) or next(filter(self._stat, names), None)

    def stored(self, name: str) -> Path | None:
        return Folder(self._root).cached(name)

    def cached(self, name: str) -> Path | None:
        path = self.stored(name)
        if path is None:
            return None
        if not (self.offline or self._server_failed or name in self._files):
            try:
                self._request_info(name)
            except HubError as error:
                warn_may_be_stale(str(error))
                self._server_failed = True
        if name not in self._files:
            return None if looks_whole(path, name) is False else path
        file = self._files[name]
        if file is None or file["size"] != path.stat().st_size:
            return None
        return path if self._sdk.ModelFileSystemCache(str(self._root)).exists(file) else None

    def fetch_all(self, names: Sequence[str]) -> list[Path]:
        needed = [name for name in names if not self.cached(name)]
        absent = [name for name in needed if not self._stat(name)]
        if absent:
            raise self.missing(absent)
        for name in needed:
            self._download(name)
        if needed and len(names) > 1:  # the SDK fetches from the branch, which may have moved between two files
            self._files.clear()
            if not all(self._stat(name) and self.cached(name) for name in names):
                raise HubError(f"{self.label} changed during the download. Try again, or pass a commit as revision=")
        return [self._root / name for name in names]

    def announced_size(self, name: str) -> int | None:
        file = self._files.get(name)
        return int(file["size"]) if file else None

    def _stat(self, name: str) -> JsonObject | None:
        self.require_network([name])
        if name not in self._files:
            retry(lambda: self._request_info(name))
        return self._files[name]

    def _request_info(self, name: str) -> None:
        """Separate from the download, for which the SDK reports an outage or a refusal as a missing file."""
        try:
            file = self._contents(name)
        except MissingFileError:
            file = None
            try:
                self._contents("")
            except MissingFileError:
                raise MissingRepoError(f"Cannot get {self.label_of(name)}: no such repo or revision") from None
        self._files[name] = file if isinstance(file, dict) else None  # a list is a folder

    def _contents(self, name: str) -> object:
        self._sdk.init()  # finds the stored token
        with network_errors(self.label_of(name)):
            answer = self._sdk.get_git_info(self._repo, name, self._revision, self._token)
        if isinstance(answer, dict) and "path" not in answer:
            raise status_error(answer.get("biz_code") or 502, {}, self.label_of(name))
        return answer

    def _download(self, name: str) -> None:
        path = self._root / name
        what = self.label_of(name)

        def attempt() -> None:
            # The SDK never accepts a file that it had to resume, so a leftover part would fail every later call.
            shutil.rmtree(self._root / self._sdk.TEMPORARY_FOLDER_NAME, ignore_errors=True)
            with contextlib.suppress(self._sdk.NotExistError), network_errors(what):
                if self._sdk.model_file_download(
                    self._repo, name, revision=self._revision, local_dir=str(self._root), token=self._token
                ):
                    self._request_info(name)  # the branch may have moved
                    if self.cached(name):
                        return
                    path.unlink(missing_ok=True)
                    raise CorruptFileError(f"{what} is not of the size that the server gave")
            raise UnreachableError(f"Cannot get {what}: the SDK's transfer failed")

        # One lock for the repo, because the SDK rewrites one list of its files without any.
        with hold(self._root / ".toolkit.lock", f"another process to download from {self.label}"):
            if not self.cached(name):
                back_up(path, name, self._root / ".replaced")
                retry(attempt)
