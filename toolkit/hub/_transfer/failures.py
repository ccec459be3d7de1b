"""Turning the failures of every HTTP client into toolkit's errors.

No message repeats a server's or a client's own words, since those may quote a token or a signed URL.
"""

import contextlib
import errno
import math
import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import urlsplit

from toolkit._base.text import printable
from toolkit.errors import (
    AccessDeniedError,
    CorruptFileError,
    HubError,
    MissingFileError,
    MissingRepoError,
    UnreachableError,
)

# huggingface_hub speaks through requests (0.x), httpx (1.x) or httpx2 (2.x), so errors are known by their package.
_CLIENT_PACKAGES = re.compile(r"(requests|urllib3|httpx\d*|httpcore\d*|http)(\.|$)")
# The Hub's RateLimit header when no request remains, as in `"resolvers";r=0;t=240`.
_SPENT_QUOTA = re.compile(r"\br\s*=\s*0\s*;\s*t\s*=\s*(?P<seconds>\d+)")
# hf_xet is written in Rust, and its errors reach Python as text. These are how that text gives an errno and a status.
_XET_ERRNO = re.compile(r"\(os error (?P<errno>\d+)\)")
_XET_STATUS = re.compile(r"HTTP status \w+ error \((?P<status>\d{3})")
READ_ONLY_ERRNOS = (errno.EROFS, errno.EACCES, errno.EPERM)
_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class BusyError(UnreachableError):
    """The server is overloaded or rate-limiting, and may have said how many seconds to wait."""

    retry_after = 0


class OfflineError(UnreachableError):
    """The cache lacks the file, and a setting forbids requests."""


class GatedRepoError(AccessDeniedError):
    """The repo's terms have not been accepted."""


class ReadOnlyCacheError(HubError, PermissionError):
    """The cache lacks the file, and cannot be written."""


def redact(url: str) -> str:
    """`url` without the password and the query, where signatures and tokens travel."""
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2]
    return printable(f"{parts.scheme}://{host}{parts.path}")


def clean_token(token: str) -> str:
    """Checked here because HTTP clients quote a bad header in their errors."""
    token = token.strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise ValueError("The token holds a space, a line break or a character outside ASCII; copy it again")
    return token


def status_error(status: int, headers: Mapping[str, str], what: str) -> HubError:
    """The error for an HTTP status. The Hub's codes and phrases are those that `hf_raise_for_status` knows."""
    code = headers.get("X-Error-Code")
    phrase = headers.get("X-Error-Message")
    cannot = f"Cannot get {what}:"
    if code == "RevisionNotFound":
        return MissingRepoError(f"{cannot} the repo has no such branch, tag or commit")
    # To hide private repos, the Hub answers an anonymous request for an unknown one with 401 and this phrase.
    if code == "RepoNotFound" or phrase == "Invalid username or password.":
        return MissingRepoError(
            f"{cannot} there is no such repo, and no such local path. If the repo is private, log in or pass token="
        )
    if code == "GatedRepo":
        return GatedRepoError(f"{cannot} the repo is gated. Accept its terms, then log in or pass token=")
    if phrase == "Access to this resource is disabled.":
        return AccessDeniedError(f"{cannot} the repo has been disabled")
    if phrase == "Invalid credentials in Authorization header":
        return AccessDeniedError(f"{cannot} the token is wrong or has expired. Log in again, or pass another token=")
    if status == 402 or code == "EgressLimitReached":
        return AccessDeniedError(
            f"{cannot} the account has used up its download allowance, or must pay (HTTP {status}). Check its billing"
        )
    if status in (401, 403):
        return AccessDeniedError(f"{cannot} access is denied (HTTP {status}). Check your credentials")
    if status in (404, 410):
        return MissingFileError(f"{cannot} there is no such file")
    if status == 416:
        return CorruptFileError(f"{cannot} the part already downloaded does not fit the server's file")
    if status in (408, 429) or status >= 500:
        meaning = "is rate-limiting you (HTTP 429)" if status == 429 else f"answers HTTP {status}"
        error = BusyError(f"{cannot} the server {meaning}")
        error.retry_after = _retry_after(headers)
        return error
    return HubError(f"{cannot} the server answers HTTP {status}")


def _retry_after(headers: Mapping[str, str]) -> int:
    import email.utils

    spent_quota = _SPENT_QUOTA.search(headers.get("RateLimit", ""))
    if spent_quota:
        return int(spent_quota["seconds"])
    retry_after = headers.get("Retry-After", "").strip()  # seconds, or a date
    if retry_after.isdecimal():
        return int(retry_after)
    date = email.utils.parsedate_tz(retry_after)
    return max(0, math.ceil(email.utils.mktime_tz(date) - time.time())) if date else 0


@contextlib.contextmanager
def network_errors(what: str) -> Iterator[None]:
    """Raise an HTTP client's failures as ours. Theirs are not chained, since they quote signed URLs and headers."""
    try:
        yield
    except HubError:
        raise
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None:
            response = getattr(cause, "response", None)
            if response is not None and response.status_code >= 400:
                raise status_error(response.status_code, response.headers, what) from None
            if isinstance(cause, ConnectionError | TimeoutError) or _CLIENT_PACKAGES.match(type(cause).__module__):
                raise UnreachableError(f"Cannot get {what}: {_why_unreachable(cause)}") from None
            cause = cause.__cause__
        raise


def _why_unreachable(error: BaseException) -> str:
    """The operating system's words for a failure, which hold no URL."""
    import ssl

    from huggingface_hub import __version__

    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, TimeoutError):
            return "the server did not answer in time"
        if isinstance(cause, ssl.SSLCertVerificationError):
            variable = "REQUESTS_CA_BUNDLE" if __version__.startswith("0.") else "SSL_CERT_FILE"
            return (
                f"the server's certificate is not trusted ({cause.verify_message}). "
                f"If your network has an authority of its own, name its certificate in {variable}"
            )
        if isinstance(cause, OSError) and isinstance(cause.strerror, str):
            return f"the connection failed ({cause.strerror})"
        cause = cause.__cause__ or cause.__context__
    return f"the connection broke ({type(error).__name__})"


@contextlib.contextmanager
def xet_errors(what: str) -> Iterator[None]:
    """Tell apart what hf_xet reports alike: a fault of the disk, a refusal, and an outage, which alone is retried."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        if hasattr(error, "response"):  # huggingface_hub's own, from asking the Hub for a Xet token
            raise
        errno_match = _XET_ERRNO.search(str(error))
        number = int(errno_match["errno"]) if errno_match else getattr(error, "errno", 0)
        if number in (*_FULL_ERRNOS, *READ_ONLY_ERRNOS, errno.EIO):
            raise OSError(number, os.strerror(number)) from None
        status_match = _XET_STATUS.search(str(error))
        refusal = status_error(int(status_match["status"]), {}, what) if status_match else None
        if refusal is not None and not isinstance(refusal, MissingFileError):  # the Hub has just said that it exists
            raise refusal from None
        raise UnreachableError(
            f"Cannot get {what}: the Xet transfer failed. HF_HUB_DISABLE_XET=1 takes plain HTTP instead"
        ) from None


@contextlib.contextmanager
def disk_errors(what: str, cache: Path) -> Iterator[None]:
    """Raise a full or read-only cache as our error, with the way out. It keeps its `errno`, and is not retried."""
    try:
        yield
    except OSError as error:
        cannot = printable(f"Cannot store {what} in {cache}: {error.strerror}.")
        if error.errno in _FULL_ERRNOS:
            raise HubError(error.errno, f"{cannot} Free some space, or set HF_HOME or cache_dir=") from None
        if error.errno in READ_ONLY_ERRNOS:
            raise ReadOnlyCacheError(error.errno, f"{cannot} Set HF_HOME or cache_dir= to a folder of yours") from None
        raise
