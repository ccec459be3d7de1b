"""The one resumable downloader, for URLs and for the Hub: it completes a partial file and never splices two files."""

import hashlib
import os

from toolkit._base.warnings import warn_at_caller
from toolkit.errors import CorruptFileError, UnreachableError
from toolkit.hub._transfer.failures import status_error
from toolkit.hub._transfer.http import Get, Response
from toolkit.hub._transfer.partial import PartialFile
from toolkit.hub._transfer.progress import Report


def complete(
    partial: PartialFile, get: Get, report: Report, what: str, *, content_may_change: bool, hash_is_known: bool
) -> str:
    """Fetch what `partial` lacks, and return the SHA-256 of all of it.

    Where the content at an address may change, as a URL's may and a commit's may not, earlier bytes are continued only
    if something would show a change: the server's validator, or a hash that the caller checks.
    """
    validator = partial.validator
    can_resume = bool(validator) or hash_is_known or not content_may_change
    offset = partial.size if can_resume else 0
    digest = hashlib.sha256()
    headers = {}
    if offset:
        with partial.path.open("rb") as file:  # before the request, or the connection would sit idle
            digest = hashlib.file_digest(file, hashlib.sha256)
        headers["Range"] = f"bytes={offset}-"
        if validator:
            headers["If-Range"] = validator

    with get(headers) as response:
        size = response.file_size
        if response.status == 416 and offset and size == offset:
            # A process was killed after the last byte. Asking for that byte again shows whether the file is the same.
            os.truncate(partial.path, offset - 1)
            return complete(
                partial, get, report, what, content_may_change=content_may_change, hash_is_known=hash_is_known
            )
        if response.status not in (200, 206):
            raise status_error(response.status, response.headers, what)
        if response.status == 206 and not _continues(response, offset, validator):
            raise CorruptFileError(f"Cannot resume {what}: the server sent a part of another file")
        if response.status == 200 or offset == 0:
            offset = 0
            digest = hashlib.sha256()
            partial.restart(response.validator if content_may_change and not response.decoded else "")
        for chunk in partial.append(response.chunks):
            digest.update(chunk)
            offset += len(chunk)
            report(offset, size)

    if size not in (None, offset):
        raise UnreachableError(f"Cannot get {what}: {offset:,} of {size:,} bytes arrived")
    if response.ends_at_close and not hash_is_known:
        _confirm_size(get, offset, what)
    if partial.size not in (0, offset):
        raise CorruptFileError(f"Another program wrote to the partial file of {what}")
    return digest.hexdigest()


def _confirm_size(get: Get, size: int, what: str) -> None:
    """Ask again for a body that came without a length: for its last byte, or for all of it if ranges are ignored."""
    with get({"Range": f"bytes={max(size - 1, 0)}-"}) as response:
        if response.status in (401, 403, 404, 410):  # a link that works only once
            warn_at_caller(f"{what} came without a length, so it may be incomplete. Pass sha256= to have it checked")
            return
        if response.status not in (200, 206, 416):
            raise status_error(response.status, response.headers, what)
        whole = response.file_size
        if whole is None and response.status == 200:
            whole = sum(map(len, response.chunks))
    if whole is None:  # a range that gives no total
        with get({}) as response:
            whole = sum(map(len, response.chunks))
    if whole != size:
        error = CorruptFileError if response.file_size is None else UnreachableError  # only the second resumes
        raise error(
            f"Cannot get {what}: the server gives no length, and sent {size:,} bytes and then {whole:,}. "
            "Either the connection was cut, or the content keeps changing"
        )


def _continues(response: Response, offset: int, validator: str) -> bool:
    """Whether a range is the one asked for, and of the same file: some servers obey Range and ignore If-Range."""
    is_same_file = not validator or response.validator in ("", validator)
    starts_right = response.headers.get("Content-Range", "").startswith(f"bytes {offset}-")
    return is_same_file and starts_right and not response.decoded
