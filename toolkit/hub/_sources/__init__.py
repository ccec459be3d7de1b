"""The places that hold files: folders, the Hub, URL prefixes and AI Studio. `open_source` picks one from its name."""

import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from toolkit._base.text import printable
from toolkit.errors import MissingRepoError
from toolkit.hub._formats import is_checkpoint_name
from toolkit.hub._paths import StrPath, relative_name
from toolkit.hub._sources.aistudio import AiStudioRepo
from toolkit.hub._sources.base import Access, Folder, Source
from toolkit.hub._sources.hub_revision import open_hub_repo
from toolkit.hub._sources.url_prefix import UrlPrefix

__all__ = ["Access", "Source", "is_url", "open_source"]

# The rules of huggingface_hub's `validate_repo_id`.
_REPO_ID = re.compile(r"(?!.*(--|\.\.))(\w([\w.-]*\w)?/)?\w([\w.-]{0,94}\w)?")


def is_url(place: StrPath) -> bool:
    return os.fsdecode(place).lower().startswith(("http://", "https://"))


def open_source(place: StrPath, access: Access, wanted: Sequence[str]) -> Source:
    """The source that `place` names, for a call that is after the first of `wanted` that exists there."""
    text = os.fsdecode(place)
    if not text:
        raise ValueError("Expected a folder, a file, a repo id or a URL, but got an empty string")
    if is_url(text):
        return _url_prefix(text, access)
    path = Path(text).expanduser()
    if path.is_dir():
        return Folder(path)
    if path.is_file():
        folder = Folder(path.parent)
        folder.named_file = path.name
        return folder
    if not isinstance(place, str) or not _REPO_ID.fullmatch(place):
        raise MissingRepoError(f"There is no folder or file {printable(text)}, and it is not a repo id like org/name")
    # huggingface_hub's ResolvedRevision is a branch's name that carries its commit.
    revision = relative_name("revision", getattr(access.revision, "resolved", access.revision))
    if access.from_aistudio:
        access.refuse(["force_download", "repo_type", "user_agent", "tqdm_class"], "with AI Studio")
        return AiStudioRepo(place, revision or "master", access)
    return open_hub_repo(place, revision or "main", access, wanted)


def _url_prefix(url: str, access: Access) -> UrlPrefix:
    access.refuse(["repo_type", "user_agent"], "with a URL")
    if access.offline:
        access.refuse(["force_download"], f"while {access.offline} is set")
    parts = urlsplit(url)
    folder, last_part = posixpath.split(parts.path)
    if not is_checkpoint_name(last_part):
        return UrlPrefix(url, access)
    prefix = UrlPrefix(parts._replace(path=folder).geturl(), access)
    prefix.named_file = relative_name("The URL's file", unquote(last_part))
    return prefix
