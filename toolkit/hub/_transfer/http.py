"""A server's answer, whichever HTTP library fetched it, and requests for plain URLs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from toolkit.errors import UnreachableError
from toolkit.hub._transfer.failures import network_errors, status_error

CHUNK_BYTES = 256 * 1024
# Lengths and ranges count the bytes as sent, so every request asks for no compression.
UNCOMPRESSED = {"Accept-Encoding": "identity"}


@dataclass(frozen=True)
class Response:
    status: int
    headers: Mapping[str, str]
    chunks: Iterator[bytes]
    decoded: bool
    """Whether the server compressed the body all the same, so that `chunks` are not the bytes as sent."""

    @property
    def file_size(self) -> int | None:
        """The size of the whole file, of which the body may be a range, if the server tells."""
        if is_compressed(self.headers):
            return None
        if self.status == 200:
            size = self.headers.get("Content-Length", "")
        else:
            size = self.headers.get("Content-Range", "").rpartition("/")[2]
        return int(size) if size.isdecimal() else None

    @property
    def validator(self) -> str:
        """What identifies this version of the file, as If-Range takes it; empty if the server gives nothing."""
        etag = self.headers.get("ETag", "")
        is_strong = etag and not etag.startswith("W/")
        return etag if is_strong else self.headers.get("Last-Modified", "")

    @property
    def ends_at_close(self) -> bool:
        """Whether the body just ends when the connection does, so that a cut one looks complete."""
        is_chunked = "chunked" in self.headers.get("Transfer-Encoding", "").lower()
        return not (is_chunked or "Content-Length" in self.headers or self.file_size is not None)


Get = Callable[[Mapping[str, str]], contextlib.AbstractContextManager[Response]]
"""Requests one file, with these headers added."""


def is_compressed(headers: Mapping[str, str]) -> bool:
    return headers.get("Content-Encoding", "identity") != "identity"


@contextlib.contextmanager
def get_url(url: str, headers: Mapping[str, str], *, what: str, is_archive: bool) -> Iterator[Response]:
    """Request a URL that is not the Hub's. Servers label an archive as gzip-encoded, though it is wanted as it is.

    This does not borrow huggingface_hub's session, which obeys `HF_HUB_OFFLINE` and logs signed URLs.
    """
    from huggingface_hub import constants

    from toolkit.hub._transfer.certificates import session_with_hub_certificates

    with (
        network_errors(what),
        session_with_hub_certificates() as session,
        session.get(
            url, headers={**UNCOMPRESSED, **headers}, stream=True, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
        ) as answer,
    ):
        decode = is_compressed(answer.headers) and not is_archive
        answer.raw.enforce_content_length = True  # urllib3 1.x would take a cut compressed body for whole
        chunks = answer.raw.stream(CHUNK_BYTES, decode_content=decode)
        yield Response(answer.status_code, answer.headers, chunks, decode)


def read_start(get: Get, count: int, what: str) -> tuple[bytes, int | None]:
    """The first `count` bytes of a remote file, and its size."""
    with get({"Range": f"bytes=0-{count - 1}"}) as response:
        if response.status == 416:
            return b"", 0  # only an empty file has no first byte
        if response.status >= 300:
            raise status_error(response.status, response.headers, what)
        range_was_ignored = response.status == 200
        data = bytearray()
        for chunk in response.chunks:
            data += chunk
            if range_was_ignored and len(data) >= count:
                break
    if response.file_size is not None and len(data) < min(count, response.file_size):
        raise UnreachableError(f"Cannot get {what}: the connection was cut")
    return bytes(data[:count]), response.file_size
