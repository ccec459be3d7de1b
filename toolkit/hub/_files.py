"""One file from any source."""

import posixpath
from collections.abc import Mapping

from toolkit._base.warnings import warn_at_caller
from toolkit.errors import MissingFileError, UnreachableError
from toolkit.hub._paths import StrPath, relative_name
from toolkit.hub._sources import Access, is_url, open_source
from toolkit.hub._transfer.failures import GatedRepoError, OfflineError


def cached_file(
    path_or_repo_id: StrPath,
    filename: str,
    cache_dir: StrPath | None = None,
    subfolder: str | None = "",
    from_aistudio: bool = False,
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    local_files_only: bool = False,
    force_download: bool = False,
    repo_type: str | None = None,
    user_agent: str | Mapping[str, object] | None = None,
    tqdm_class: type | None = None,
    proxies: Mapping[str, str] | None = None,
    resume_download: bool | None = None,
    use_auth_token: str | bool | None = None,
    trust_remote_code: bool | None = None,
    _commit_hash: str | None = None,
    _raise_exceptions_for_missing_entries: bool = True,
    _raise_exceptions_for_connection_errors: bool = True,
    _raise_exceptions_for_gated_repo: bool = True,
    pretrained_model_name_or_path: object = None,
) -> str | None:
    """The local path of one file, downloaded if need be.

    >>> cached_file("distilbert/distilgpt2", "config.json")
    '.../config.json'

    Args:
        path_or_repo_id: A folder, a Hub repo, a URL prefix or an AI Studio repo. A file stands for its folder.
        filename: The file's name in it.
        cache_dir: Where downloads are kept; by default as `resolve_cache_dir` says.
        subfolder: The folder of the file in the source.
        from_aistudio: Whether a repo id means AI Studio and not the Hub.
        revision: A branch, tag or commit of a repo.
        token: The Hub's token. None takes a stored one if there is any, True needs one, and False sends none.
        local_files_only: Whether to answer from the cache alone.
        force_download: Whether to download the file even if it is cached. The old copy stays until the new is whole.
        repo_type: `"model"`, which is the default, `"dataset"` or `"space"`.
        user_agent: Text or fields to add to the User-Agent header that the Hub gets.
        tqdm_class: The class of the progress bar.
        proxies: Refused unless it is empty. Set `HTTPS_PROXY` instead.
        resume_download: Downloads always resume, so False draws a warning.
        use_auth_token: transformers' old name for `token`.
        trust_remote_code: Has no effect, as in transformers' `cached_file`: no code is run.
        _commit_hash: The commit to read, in place of `revision`.
        _raise_exceptions_for_missing_entries: With False, a missing file gives None. Offline, so does an uncached one.
        _raise_exceptions_for_connection_errors: With False, an `UnreachableError` gives None.
        _raise_exceptions_for_gated_repo: With False, a gated repo that refuses you gives None.
        pretrained_model_name_or_path: Accepted for existing callers; it has no effect.

    Returns:
        The path, or None where one of the three flags has turned an error into that.

    Raises:
        ValueError: The source cannot follow a keyword, such as `force_download` while offline.
        HubError: The file cannot be found, fetched or stored. Its subclasses say why.
    """
    name = relative_name("filename", filename)
    if not name:
        raise ValueError(f"filename is {filename!r}; expected the name of a file")
    name = posixpath.join(relative_name("subfolder", subfolder), name)
    if proxies:
        raise ValueError("proxies= is not supported. Set the environment variable HTTPS_PROXY or HTTP_PROXY instead")
    if resume_download is False:
        warn_at_caller("resume_download=False has no effect: an unfinished download always resumes. Leave it out")
    if use_auth_token is not None and token is not None:
        raise ValueError("use_auth_token is the old name of token, and both are given; pass only token")
    if repo_type not in (None, "model", "dataset", "space"):
        raise ValueError(f"repo_type is {repo_type!r}; expected 'model', 'dataset' or 'space'")
    access = Access(
        _commit_hash or revision,
        use_auth_token if token is None else token,
        cache_dir,
        local_files_only,
        from_aistudio=from_aistudio,
        force_download=force_download,
        repo_type=repo_type or "model",
        user_agent=user_agent,
        tqdm_class=tqdm_class,
    )
    try:
        with open_source(path_or_repo_id, access, [name]) as source:
            return str(source.fetch_again(name) if force_download else source.fetch(name))
    except MissingFileError:
        if _raise_exceptions_for_missing_entries:
            raise
    except UnreachableError as error:
        # Offline, the cache is all there is. An outage is different: None would pass a file off as absent.
        is_optional = isinstance(error, OfflineError) and not _raise_exceptions_for_missing_entries
        if _raise_exceptions_for_connection_errors and not is_optional:
            raise
    except GatedRepoError:
        if _raise_exceptions_for_gated_repo:
            raise
    return None


def cached_file_for_hf_hub(
    path_or_repo_id: StrPath,
    filename: str,
    cache_dir: StrPath | None = None,
    subfolder: str | None = "",
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    local_files_only: bool = False,
    _raise_exceptions_for_missing_entries: bool = True,
) -> str | None:
    """`cached_file` for folders and the Hub only.

    >>> cached_file_for_hf_hub("distilbert/distilgpt2", "config.json")
    '.../config.json'

    Args:
        path_or_repo_id: A folder or a Hub repo. The other arguments are those of `cached_file`.

    Returns:
        The path, or None for a missing file if `_raise_exceptions_for_missing_entries` is False.

    Raises:
        HubError: The file cannot be found, fetched or stored.
    """
    if is_url(path_or_repo_id):
        raise ValueError("Expected a folder or a Hub repo id, but got a URL; cached_file takes those")
    return cached_file(
        path_or_repo_id,
        filename,
        cache_dir,
        subfolder,
        revision=revision,
        token=token,
        local_files_only=local_files_only,
        _raise_exceptions_for_missing_entries=_raise_exceptions_for_missing_entries,
    )
