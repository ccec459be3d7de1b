"""A URL's place in a download cache of our own, whose layout is described in docs/hub.md."""

import contextlib
import functools
import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from toolkit._base.json import parse_object
from toolkit.errors import CorruptFileError, HubError
from toolkit.hub._formats import is_checkpoint_name, looks_whole, refuse_placeholder
from toolkit.hub._paths import StrPath, resolve_cache_dir, start_of, write_atomically
from toolkit.hub._sources.edits import back_up
from toolkit.hub._transfer.failures import disk_errors, redact, status_error
from toolkit.hub._transfer.hashes import hash_file
from toolkit.hub._transfer.http import Get, get_url
from toolkit.hub._transfer.lock import download_lock
from toolkit.hub._transfer.partial import PartialFiles
from toolkit.hub._transfer.progress import Progress
from toolkit.hub._transfer.resume import complete
from toolkit.hub._transfer.retry import retry

# Users' stored data. A change that an earlier release's files would not survive needs a new name, and a migration.
_LAYOUT = "urls-v1"
_LONGEST_NAME = 128
_LARGEST_JSON_PARSED = 2**24


class Version(NamedTuple):
    """What a server says of a file, by which a later save under the same URL differs. Either part may be unknown."""

    validator: str
    size: int | None

    def matches(self, copy: Mapping[str, object]) -> bool:
        return self.validator in ("", copy.get("validator")) and self.size in (None, copy.get("size"))


class CachedUrl:
    def __init__(self, url: str, cache_dir: StrPath | None, sha256: str | None = None) -> None:
        self.url = _without_fragment(url)
        self.label = redact(self.url)
        self._sha256 = sha256
        self._root = Path(resolve_cache_dir(from_hf_hub=False, cache_dir=cache_dir), _LAYOUT).absolute()
        key = hashlib.sha256(self.url.encode()).hexdigest()
        self.path = self._root / key / _file_name(self.url)
        self._record = self._root / f"{key}.json"
        self._version_file = self._root / f"{key}.version.json"
        self._lock = self._root / f"{key}.lock"
        self._partials = PartialFiles(self._root, key, ".part", unowned_may_be_live=False)
        is_archive = self.path.name.endswith((".gz", ".tgz"))
        self.get: Get = functools.partial(get_url, self.url, what=self.label, is_archive=is_archive)

    def is_pinned(self) -> bool:
        """Whether the copy was checked along with the rest of its checkpoint. One without a version is trusted."""
        return bool(self._version().get("pinned", True))

    def cached(self) -> Path | None:
        """The copy, if it is as it was recorded. It is hashed only if something has touched it since."""
        record = _read_note(self._record)
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        if status.st_size != record.get("size") or self._sha256 not in (None, record.get("sha256")):
            return None
        if status.st_mtime_ns != record.get("mtime_ns"):
            if hash_file(self.path) != record.get("sha256"):
                return None
            with contextlib.suppress(OSError):  # the cache may be read-only
                self._write_record(status, record["sha256"])
        return self.path

    def remote_version(self) -> Version:
        """The version that the server has now."""
        with self.get({"Range": "bytes=0-0"}) as response:
            if response.status not in (200, 206, 416):
                raise status_error(response.status, response.headers, self.label)
            return Version("" if response.decoded else response.validator, response.file_size)

    def keep_only(self, version: Version | None) -> None:
        """Forget the copy unless it is known to be of `version`. The file stays until it is replaced."""
        cached = self._version()
        if version and version.validator and version.matches(cached):
            with contextlib.suppress(OSError):  # the cache may be read-only
                write_atomically(self._version_file, json.dumps(cached | {"pinned": True}))
        elif self._record.exists():
            with disk_errors(self.label, self._root):
                self._record.unlink(missing_ok=True)

    def fetch(self, progress: Progress, pinned: Version | None = None, *, force: bool = False) -> Path:
        """The copy, downloaded if need be. A download has to be of the `pinned` version, if there is one."""
        if force or not self.cached():
            with disk_errors(self.label, self._root), download_lock(self._lock, self.label):
                retry(lambda: self._attempt(progress, pinned, force), self._partials.longest)
            self._partials.sweep()
        return self.path

    def _attempt(self, progress: Progress, pinned: Version | None, force: bool) -> None:
        if not force and self.cached():  # another process has finished while this one waited
            return
        report = functools.partial(progress.report, self.url)
        hash_is_known = self._sha256 is not None
        with self._partials.claim(self.label) as partial:
            try:
                sha256 = complete(
                    partial, self.get, report, self.label, content_may_change=True, hash_is_known=hash_is_known
                )
                self._check(partial.path, sha256)
            except CorruptFileError:
                partial.discard()
                raise
            version = {"validator": partial.validator, "size": partial.size, "sha256": sha256, "pinned": bool(pinned)}
            if pinned and not pinned.matches(version):
                partial.discard()
                raise HubError(f"{self.label} was replaced after its checkpoint was opened. Open the checkpoint again")
            back_up(self.path, self.path.name, self.path.parent, partial.path)
            # The record comes first, so that a kill between the two steps leaves a whole partial file to resume.
            write_atomically(self._version_file, json.dumps(version))
            self._write_record(partial.path.stat(), sha256)
            partial.publish(self.path)

    def _check(self, path: Path, sha256: str) -> None:
        if self._sha256 not in (None, sha256):
            raise CorruptFileError(f"{self.label} has the SHA-256 {sha256}; expected {self._sha256}")
        if self._sha256 is None and is_checkpoint_name(self.path.name):
            # A cached URL is never requested again, so a half-uploaded shard would stay for good.
            refuse_placeholder(start_of(path), self.label)
            if looks_whole(path, self.path.name) is False or _is_truncated_json(path, self.path.name):
                raise CorruptFileError(f"{self.label} is truncated or damaged: it does not end as its format requires")

    def _version(self) -> dict[str, object]:
        """What the server said of the copy. Empty for one that an earlier release has written or replaced."""
        version = _read_note(self._version_file)
        return version if version.get("sha256") == _read_note(self._record).get("sha256") else {}

    def _write_record(self, status: os.stat_result, sha256: object) -> None:
        record = {"url": self.label, "size": status.st_size, "sha256": sha256, "mtime_ns": status.st_mtime_ns}
        write_atomically(self._record, json.dumps(record))


def _read_note(path: Path) -> dict[str, object]:
    try:
        return parse_object(path.read_bytes(), path)
    except (FileNotFoundError, ValueError):
        return {}


def _is_truncated_json(path: Path, name: str) -> bool:
    """Whether JSON stops before its end. Other faults pass, since JSON Lines and JSON with comments go by this name."""
    if not name.lower().endswith(".json") or path.stat().st_size > _LARGEST_JSON_PARSED:
        return False
    try:
        json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        has_more = error.msg == "Extra data" or re.search(r"[]}]", error.doc[error.pos :])
        return error.msg.startswith("Unterminated string") or (error.pos > 0 and not has_more)
    except (ValueError, RecursionError) as error:
        return "unexpected end of data" in str(error)  # in the middle of a character
    return False


def _without_fragment(url: str) -> str:
    """`url` as the cache knows it. A bad one is not quoted, as there is no telling where its password is."""
    if not isinstance(url, str):
        raise TypeError(f"url is a {type(url).__name__}; expected a string")
    url = url.strip().partition("#")[0]
    with contextlib.suppress(ValueError):  # from a port that is no number, or a broken IPv6 address
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise ValueError("Expected a URL that starts with http:// or https:// and a host")


def _file_name(url: str) -> str:
    """The end of the URL's path, as a name that any file system takes. It keeps the suffix, which loaders go by."""
    last_part = unquote(urlsplit(url).path.rpartition("/")[2])
    name = re.sub(r"[^A-Za-z0-9._+-]", "_", last_part)
    return name[-_LONGEST_NAME:].rstrip(".") or "download"
