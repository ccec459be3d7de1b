"""Requests to one repo of the Hub. Each is one attempt: the caller decides what deserves another.

They go through huggingface_hub's session, so that the user's settings for it apply. They do not go through its
functions, which retry for minutes on their own, though the cache may have the answer, and cannot resume a download.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

from toolkit._backends import hub_client as huggingface
from toolkit._base.json import parse_object
from toolkit._base.text import printable
from toolkit.errors import AccessDeniedError, MissingFileError, UnreachableError
from toolkit.hub._transfer.failures import clean_token, network_errors, redact, status_error
from toolkit.hub._transfer.hashes import HASH
from toolkit.hub._transfer.http import UNCOMPRESSED, Response, is_compressed

_MAX_REDIRECTS = 20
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
    xet: Any
    """What huggingface_hub needs to fetch the file over Xet, or None if it should come over plain HTTP."""


class HubClient:
    """It remembers what it has learnt of each commit, since a commit never changes."""

    def __init__(self, repo: str, token: str | bool | None, label: str) -> None:
        self.label = label
        self.known_files: dict[tuple[str, str], RemoteFile | None] = {}  # by commit and name; None if there is none
        self._listings: dict[str, list[str]] = {}
        self._repo = repo
        self._token = token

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

    def list_files(self, revision: str) -> tuple[str, list[str]]:
        """The commit that `revision` names, and the names of all its files."""
        from huggingface_hub import constants

        if revision in self._listings:
            return revision, self._listings[revision]
        url = f"{constants.ENDPOINT}/api/models/{self._repo}/revision/{quote(revision, safe='')}?blobs=true"
        what = self.label_of("the list of files")
        with self.get(url, what, {}, timeout=constants.HF_HUB_ETAG_TIMEOUT) as response:
            if response.status != 200:
                raise status_error(response.status, response.headers, what)
            body = b"".join(response.chunks)
        try:
            info = parse_object(body, what)
            commit = _if_hash(info["sha"])
            files = {entry["rfilename"]: _listed_file(entry) for entry in info["siblings"]}
        except (AttributeError, KeyError, TypeError, ValueError):
            raise _not_a_hub(what) from None
        if commit is None:
            raise _not_a_hub(what)
        for name, file in files.items():
            if file.hash and file.size is not None:  # a mirror may list names alone
                self.known_files[commit, name] = file
        self._listings[commit] = list(files)
        return commit, list(files)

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

        return str(hf_hub_url(self._repo, name, revision=revision))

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

        headers = {"user-agent": f"training-toolkit; hf_hub/{__version__}"}
        token = self._resolve_token() if _is_on_the_hub(url) else ""
        if token:
            headers["authorization"] = f"Bearer {token}"
        return headers

    def _head(self, revision: str, name: str) -> tuple[str, Response, Any]:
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
    ) -> Iterator[tuple[Response, Any]]:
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


def _listed_file(entry: Mapping[str, Any]) -> RemoteFile:
    large_file = entry.get("lfs")
    if large_file:  # the entry's own blobId is that of the pointer in Git
        return RemoteFile(_if_hash(large_file["sha256"]), large_file["size"])
    return RemoteFile(_if_hash(entry.get("blobId")), entry.get("size"))


def _if_hash(text: str | None) -> str | None:
    return text if text and HASH.fullmatch(text) else None


def _not_a_hub(what: str) -> UnreachableError:
    from huggingface_hub import constants

    return UnreachableError(
        f"Cannot get {what}: {redact(constants.ENDPOINT)} does not answer as a Hub does. "
        "Check HF_ENDPOINT and your proxy"
    )
