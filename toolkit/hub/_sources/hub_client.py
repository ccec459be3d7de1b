"""Requests to one repo of the Hub. Each is one attempt: the caller decides what deserves another.

They go through huggingface_hub's session, so that the user's settings for it apply. They do not go through its
functions, which retry for minutes on their own, though the cache may have the answer, and cannot resume a download.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urljoin, urlsplit

from toolkit._backends import hub_client as huggingface
from toolkit._base.json import JsonObject
from toolkit._base.text import printable
from toolkit.errors import AccessDeniedError, MissingFileError, UnreachableError
from toolkit.hub._sources.base import Access
from toolkit.hub._transfer.failures import clean_token, network_errors, redact, status_error
from toolkit.hub._transfer.hashes import HASH
from toolkit.hub._transfer.http import UNCOMPRESSED, Response, is_compressed

if TYPE_CHECKING:
    from huggingface_hub.utils import XetFileData  # type: ignore[attr-defined]

_MAX_REDIRECTS = 20
_NEXT_PAGE = re.compile(r'<(?P<url>[^>]+)>[^,<]*;\s*rel="?next\b')
_DEFAULT_PORTS = {"http": 80, "https": 443}
# A mirror may send a request on to these, and a gated repo then needs the token there.
_HUB_URLS = ("https://huggingface.co", "https://hf.co")


@dataclass(frozen=True)
class RemoteFile:
    hash: str | None
    size: int | None


@dataclass(frozen=True)
class Location:
    """Where a file's bytes are. The URL may be signed, and expire."""

    url: str
    is_on_xet: bool
    xet: "XetFileData | None"
    """What huggingface_hub needs to fetch the file over Xet, or None if it should come over plain HTTP."""


class HubClient:
    """Caches what it learns of each commit, since a commit never changes."""

    def __init__(self, repo: str, access: Access, label: str) -> None:
        self.label = label
        self.access = access
        self.known_files: dict[tuple[str, str], RemoteFile | None] = {}  # by commit and name; None if there is none
        self._listings: dict[str, list[str]] = {}
        self._repo = repo
        self._token = access.token

    def stat(self, revision: str, name: str) -> tuple[str | None, RemoteFile | None]:
        """The commit that `revision` names, and the file there if it exists. A mirror may give neither."""
        if (revision, name) in self.known_files:
            return revision, self.known_files[revision, name]
        _, response, _ = self._head(revision, name)
        commit = _if_hash(response.headers.get("X-Repo-Commit"))
        if response.status >= 400:
            error = status_error(response.status, response.headers, self.label_of(name))
            if not isinstance(error, MissingFileError):
                raise error
            file = None
        elif commit is None:
            raise _not_a_hub(self.label_of(name))
        else:
            linked_size = response.headers.get("X-Linked-Size", "")
            size = int(linked_size) if linked_size.isdecimal() else response.file_size
            file = RemoteFile(_if_hash(_etag(response)), size)
        if commit:
            self.known_files[commit, name] = file
        return commit, file

    def resolve(self, revision: str) -> str:
        """The commit that `revision` names. The answer also describes files, but in a large repo not all of them."""
        info, _ = self._api(self._api_url("revision", revision, "blobs=true"))
        with self._as_hub_json():
            commit = _if_hash(info["sha"]) or ""
            for entry in (info.get("siblings") or ()) if commit else ():
                self._remember(commit, entry["rfilename"], entry)
        if not commit:
            raise _not_a_hub(self.label)
        return commit

    def list_files(self, commit: str, *, only_if_short: bool = False) -> list[str]:
        """The names of all the files of a commit. With `only_if_short`, none if that takes more than one request."""
        if commit in self._listings:
            return self._listings[commit]
        names = []
        url: str | None = self._api_url("tree", commit, "recursive=true")
        requested = set()
        while url is not None and url not in requested:
            requested.add(url)
            page, url = self._api(url)
            with self._as_hub_json():
                for entry in page:
                    if entry["type"] == "file":
                        names.append(entry["path"])
                        self._remember(commit, entry["path"], entry)
            if url is not None and only_if_short:
                return []
        if url is not None:  # the pages go round in a circle
            raise _not_a_hub(self.label)
        self._listings[commit] = names
        return names

    def _api_url(self, route: str, revision: str, query: str) -> str:
        from huggingface_hub import constants

        repo = f"{self.access.repo_type}s/{self._repo}"
        return f"{constants.ENDPOINT}/api/{repo}/{route}/{quote(revision, safe='')}?{query}"

    def _api(self, url: str) -> tuple[Any, str | None]:
        """The JSON at `url`, and the URL of its next page."""
        from huggingface_hub import constants

        what = self.label_of("the list of files")
        with self.get(url, what, {}, timeout=constants.HF_HUB_ETAG_TIMEOUT) as response:
            if response.status != 200:
                raise status_error(response.status, response.headers, what)
            body = b"".join(response.chunks)
        link = _NEXT_PAGE.search(response.headers.get("Link", ""))
        with self._as_hub_json():
            return json.loads(body), urljoin(url, link["url"]) if link else None

    @contextlib.contextmanager
    def _as_hub_json(self) -> Iterator[None]:
        try:
            yield
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
            raise _not_a_hub(self.label_of("the list of files")) from None

    def _remember(self, commit: str, name: str, entry: JsonObject) -> None:
        """Remember a file from either route. An LFS file's own hash in Git is that of its pointer."""
        details = entry.get("lfs") or entry
        digest = _if_hash(details.get("sha256") or details.get("blobId") or details.get("oid"))
        if digest and details.get("size") is not None:  # a mirror may list names alone
            self.known_files.setdefault((commit, name), RemoteFile(digest, details["size"]))

    def locate(self, commit: str, name: str) -> Location:
        what = self.label_of(name)
        url, response, original = self._head(commit, name)
        if response.status >= 400:
            raise status_error(response.status, response.headers, what)
        if not _etag(response):
            raise _not_a_hub(what)
        url = urljoin(url, response.headers.get("Location", ""))
        return Location(url, "X-Xet-Hash" in response.headers, huggingface.xet_file_data(original))

    def label_of(self, name: str) -> str:
        return f"{printable(name)} of {self.label}"

    def url_of(self, revision: str, name: str) -> str:
        from huggingface_hub import hf_hub_url

        return str(hf_hub_url(self._repo, name, repo_type=self.access.repo_type, revision=revision))

    @contextlib.contextmanager
    def get(self, url: str, what: str, headers: Mapping[str, str], timeout: float | None = None) -> Iterator[Response]:
        """Redirects are followed here, so that each hop gets the token if it is the Hub's, and only then."""
        from huggingface_hub import constants

        for _ in range(_MAX_REDIRECTS):
            with self._send("GET", url, headers, timeout or constants.HF_HUB_DOWNLOAD_TIMEOUT, what) as (response, _):
                if not _is_redirect(response):
                    yield response
                    return
                list(response.chunks)  # frees the connection for the next request
            url = urljoin(url, response.headers["Location"])
        raise _not_a_hub(what)

    def headers_for(self, url: str) -> dict[str, str]:
        """The headers that say who is asking."""
        from huggingface_hub import __version__

        agent = self.access.user_agent or {}
        fields = [agent] if isinstance(agent, str) else [f"{key}/{value}" for key, value in agent.items()]
        headers = {"user-agent": "; ".join(["training-toolkit", f"hf_hub/{__version__}", *fields])}
        token = self._resolve_token() if _is_on_the_hub(url) else ""
        if token:
            headers["authorization"] = f"Bearer {token}"
        return headers

    def _head(self, revision: str, name: str) -> tuple[str, Response, object]:
        """The answer that describes a file, with its URL, and as the HTTP library gave it."""
        from huggingface_hub import constants

        url = self.url_of(revision, name)
        what = self.label_of(name)
        for _ in range(_MAX_REDIRECTS):
            with self._send("HEAD", url, {}, constants.HF_HUB_ETAG_TIMEOUT, what) as (response, original):
                list(response.chunks)  # frees the connection for the next request
            # A redirect that carries the hash leads to storage. Others are a renamed repo's or a mirror's.
            if not _is_redirect(response) or "X-Linked-Etag" in response.headers:
                return url, response, original
            url = urljoin(url, response.headers["Location"])
        raise _not_a_hub(what)

    @contextlib.contextmanager
    def _send(
        self, method: str, url: str, headers: Mapping[str, str], timeout: float, what: str
    ) -> Iterator[tuple[Response, object]]:
        headers = {**UNCOMPRESSED, **self.headers_for(url), **headers}
        with network_errors(what), huggingface.send(method, url, headers, timeout) as (original, chunks):
            yield Response(original.status_code, original.headers, chunks, is_compressed(original.headers)), original

    def _resolve_token(self) -> str:
        from huggingface_hub import constants, get_token

        if isinstance(self._token, str):
            return clean_token(self._token)
        if self._token is False or (self._token is None and constants.HF_HUB_DISABLE_IMPLICIT_TOKEN):
            return ""
        stored = get_token()
        if stored is None and self._token is True:
            raise AccessDeniedError("token=True, but no token is stored. Run `hf auth login` or set HF_TOKEN")
        return clean_token(stored or "")


def _is_on_the_hub(url: str) -> bool:
    from huggingface_hub import constants

    origins = [_origin(hub) for hub in (constants.ENDPOINT, *_HUB_URLS)]
    scheme, host, port = _origin(constants.ENDPOINT)
    if (scheme, port) == ("http", 80):
        origins.append(("https", host, 443))  # such a mirror often redirects to its own secure address
    return _origin(url) in origins


def _origin(url: str) -> tuple[str, str | None, int | None]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or _DEFAULT_PORTS.get(parts.scheme)


def _is_redirect(response: Response) -> bool:
    return response.status // 100 == 3 and "Location" in response.headers


def _etag(response: Response) -> str:
    etag = response.headers.get("X-Linked-Etag") or response.headers.get("ETag", "")
    return etag.removeprefix("W/").strip('"')


def _if_hash(text: str | None) -> str | None:
    return text if text and HASH.fullmatch(text) else None


def _not_a_hub(what: str) -> UnreachableError:
    from huggingface_hub import constants

    return UnreachableError(
        f"Cannot get {what}: {redact(constants.ENDPOINT)} does not answer as a Hub does. "
        "Check HF_ENDPOINT and your proxy"
    )
