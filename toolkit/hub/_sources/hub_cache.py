"""One repo's folder in huggingface_hub's cache, whose layout is public and shared with transformers.

models--ORG--NAME/blobs/HASH               a file's content
models--ORG--NAME/snapshots/COMMIT/NAME    a link to its blob, or the content itself where links are not supported
models--ORG--NAME/refs/BRANCH              the commit that offline runs take for that branch
models--ORG--NAME/.no_exist/COMMIT/NAME    a note that the commit has no such file
.locks/models--ORG--NAME/HASH.lock         held while that blob is downloaded

We add models--ORG--NAME/replaced, for copies of the files that we had to replace.
"""

import contextlib
import os
from pathlib import Path

from toolkit._backends import hub_client as huggingface
from toolkit.hub._formats import looks_whole
from toolkit.hub._paths import draft_of, write_atomically
from toolkit.hub._sources.edits import back_up, is_edited_json
from toolkit.hub._sources.hub_client import RemoteFile
from toolkit.hub._transfer.failures import READ_ONLY_ERRNOS
from toolkit.hub._transfer.hashes import HASH, has_hash, linked_hash
from toolkit.hub._transfer.partial import PartialFile, PartialFiles

# Hashed or fetched in a moment, and above the size of configs, indexes and most tokenizers.
SMALL_FILE_BYTES = 16 * 2**20


def _folder_name(repo: str, repo_type: str = "model") -> str:
    return "--".join([f"{repo_type}s", *repo.split("/")])


def commit_of_path(path: Path, repo: str) -> str | None:
    """The commit of `repo` that a file belongs to, if it lies in a cache."""
    for folder in path.absolute().parents:
        is_snapshot = folder.parent.name == "snapshots" and folder.parent.parent.name == _folder_name(repo)
        if is_snapshot and HASH.fullmatch(folder.name):
            return folder.name
    return None


class RepoCache:
    """Writes that only save a later request may fail quietly, since the cache may be read-only."""

    def __init__(self, root: Path, repo: str, repo_type: str) -> None:
        self.root = root
        self._folder = root / _folder_name(repo, repo_type)
        self._blobs = self._folder / "blobs"
        self._locks = root / ".locks" / self._folder.name

    def path(self, commit: str, name: str = "") -> Path:
        return self._folder / "snapshots" / commit / name

    def has(self, commit: str, name: str) -> bool:
        return self.path(commit, name).is_file()

    def names(self, commit: str) -> list[str]:
        """The files that are cached of a commit."""
        return _files_under(self.path(commit))

    def commit_of(self, revision: str) -> str | None:
        """The commit that offline runs take for a branch or tag."""
        try:
            commit = (self._folder / "refs" / revision).read_text(errors="replace").strip()
        except OSError:
            return None
        return commit if HASH.fullmatch(commit) else None

    def set_commit_of(self, revision: str, commit: str) -> None:
        write_atomically(self._folder / "refs" / revision, commit)

    def is_absent(self, commit: str, name: str) -> bool:
        return (self._folder / ".no_exist" / commit / name).is_file()

    def absent_names(self, commit: str) -> list[str]:
        return _files_under(self._folder / ".no_exist" / commit)

    def note_absent(self, commit: str, name: str) -> None:
        if not self.is_absent(commit, name):
            with contextlib.suppress(OSError):
                write_atomically(self._folder / ".no_exist" / commit / name, "")

    def is_writable(self) -> bool:
        """Tried and not asked, since `os.access` knows nothing of some network file systems' rules."""
        try:
            with draft_of(self._folder / "snapshots" / "probe") as probe:
                probe.touch()
        except OSError as error:
            return error.errno not in READ_ONLY_ERRNOS
        return True

    def lock_file(self, key: str) -> Path:
        """The lock that huggingface_hub takes too, so that neither fetches what the other is fetching."""
        return self._locks / f"{key}.lock"

    def partials(self, key: str) -> PartialFiles:
        """They have huggingface_hub's suffix, so that its `hf cache` commands know them for what they are."""
        return PartialFiles(self._blobs, key, ".incomplete", unowned_may_be_live=True)

    def sweep(self) -> None:
        """Remove the abandoned downloads of blobs that have since arrived."""
        for key in {path.name.partition(".")[0] for path in self._blobs.glob("*.incomplete")}:
            if (self._blobs / key).exists():
                self.partials(key).sweep()

    def is_intact(self, commit: str, name: str, remote: RemoteFile | None) -> bool:
        """Whether the file is there and passes the checks that are cheap. Only a doubt costs a large file's hash."""
        path = self.path(commit, name)
        remote = remote or RemoteFile(None, None)
        if _is_intact(path, name, RemoteFile(linked_hash(path) or remote.hash, remote.size)):
            return True
        return path.is_file() and is_edited_json(path, name)

    def link_to_blob(self, commit: str, name: str, remote: RemoteFile) -> bool:
        """Add a file to a snapshot without a download, if another commit has brought the same content."""
        if remote.hash is None:
            return False
        blob = self._blobs / remote.hash
        if not (_is_intact(blob, name, remote) or (blob.is_file() and is_edited_json(blob, name))):
            return False
        if not huggingface.supports_symlinks(self._folder):
            return False
        self._link(commit, name, remote.hash)
        return True

    def add(self, commit: str, name: str, partial: PartialFile, blob_name: str) -> None:
        """Publish a download that has been checked."""
        if huggingface.supports_symlinks(self._folder):
            back_up(self._blobs / blob_name, name, self._folder / "replaced", partial.path)
            partial.publish(self._blobs / blob_name)
            self._link(commit, name, blob_name)
        else:
            back_up(self.path(commit, name), name, self._folder / "replaced", partial.path)
            partial.publish(self.path(commit, name))

    def _link(self, commit: str, name: str, blob_name: str) -> None:
        link = self.path(commit, name)
        # Many editors save by putting a new file in the link's place.
        back_up(link, name, self._folder / "replaced", self._blobs / blob_name)
        with draft_of(link) as draft:
            draft.symlink_to(os.path.relpath(self._blobs / blob_name, link.parent))
            draft.replace(link)


def _is_intact(path: Path, name: str, expected: RemoteFile) -> bool:
    try:
        size = path.stat().st_size
        if not path.is_file() or expected.size not in (None, size):
            return False
        is_whole = looks_whole(path, name)
        if is_whole is None:
            return size > SMALL_FILE_BYTES or expected.hash is None or has_hash(path, expected.hash)
        if is_whole:
            return True
        # A malformed file that is what the repo holds counts as intact: fetching it again would not help.
        return has_hash(path, expected.hash) if expected.hash else expected.size is not None
    except (FileNotFoundError, NotADirectoryError):
        return False


def _files_under(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
