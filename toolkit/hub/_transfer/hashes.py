"""Comparing a file with the hash that the Hub gave for it."""

import hashlib
import re
from pathlib import Path

HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
SHA1_DIGITS = 40


def hash_file(path: Path, algorithm: str = "sha256", prefix: bytes = b"") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(algorithm, prefix, usedforsecurity=False)).hexdigest()


def has_hash(path: Path, expected: str) -> bool:
    """The Hub names large files by their SHA-256, and small ones by the SHA-1 that Git takes of a prefix and the file.

    Mirrors and newer repos use either algorithm in either way, so the usual way is tried first and then the other.
    """
    git_prefix = b"blob %d\0" % path.stat().st_size
    if len(expected) == SHA1_DIGITS:
        return any(hash_file(path, "sha1", prefix) == expected for prefix in (git_prefix, b""))
    return any(hash_file(path, "sha256", prefix) == expected for prefix in (b"", git_prefix))


def linked_hash(path: Path) -> str | None:
    """The hash of a file in a Hub snapshot, which is the name of the blob that the file links to."""
    if not path.is_symlink():
        return None
    blob = path.readlink()  # one step only: the blob may itself link into a store that names files otherwise
    return blob.name if blob.parent.name == "blobs" and HASH.fullmatch(blob.name) else None
