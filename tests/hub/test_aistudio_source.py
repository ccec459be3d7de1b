"""The real AI Studio SDK against the stand-in."""

import os
import sys

import pytest

from tests.hub.samples import REPO, bodies, read, shard, sharded
from toolkit.errors import (
    AccessDeniedError,
    HubError,
    MissingDependencyError,
    MissingFileError,
    MissingRepoError,
    UnreachableError,
)
from toolkit.hub import cached_file, get_checkpoint_shard_files

FILES = sharded(width=1000) | {"sub/vocab.txt": b"a\n"}


@pytest.fixture
def sdk(hub, tmp_path):
    """Every host of the SDK is the stand-in, including the one for usage statistics, which no variable moves."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AISTUDIO_CACHE_HOME", str(tmp_path / "aistudio"))
        patch.setenv("AISTUDIO_ACCESS_TOKEN", "")
        patch.setenv("STUDIO_GIT_HOST", hub.url)
        patch.setenv("STUDIO_MODEL_API_URL_PREFIX", hub.url)
        patch.setenv("STUDIO_CDN_HOST", hub.url.removeprefix("http://"))
        sdk = pytest.importorskip("aistudio_sdk.file_download")
        patch.setattr("aistudio_sdk.dot.STUDIO_MODEL_API_URL_PREFIX_DEFAULT", hub.url)
        hub.publish(REPO, FILES)
        yield sdk


def fetch(name, repo=REPO, **options):
    return cached_file(repo, name, from_aistudio=True, **options)


def test_files_land_in_the_cache_of_the_sdk(hub, sdk):
    path = fetch("vocab.txt", subfolder="sub")
    assert read(path) == b"a\n"
    assert [request.path for request in hub.requests() if request.method == "POST"] == [
        "/modelcenter/v2/statistic/repo"
    ]
    hub.requests(clear=True)
    assert fetch("sub/vocab.txt") == fetch("sub/vocab.txt", local_files_only=True) == path
    assert len(hub.requests()) == 1
    assert sdk.model_file_download(REPO, "sub/vocab.txt") == path
    assert not bodies(hub, "media")


def test_shards(sdk, tmp_path):
    paths, _ = get_checkpoint_shard_files(REPO, cache_dir=tmp_path / "mine", from_aistudio=True)
    assert paths == [str(tmp_path / "mine" / REPO / shard(n)) for n in (1, 2, 3)]
    assert [read(path) for path in paths] == [FILES[shard(n)] for n in (1, 2, 3)]


def test_revisions_are_kept_apart_and_branches_followed(hub, sdk, tmp_path):
    hub.publish(REPO, sharded(value=1), branch="v1")
    paths = fetch("config.json"), fetch("config.json", revision="v1")
    assert list(map(read, paths)) == [b'{"value": 0}', b'{"value": 1}']
    assert paths[1] == str(tmp_path / "aistudio/models/org/model@v1/config.json")  # stored data
    hub.publish(REPO, sharded(value=2))
    assert read(fetch("config.json")) == b'{"value": 2}'


def test_a_cut_and_a_damaged_copy_are_fetched_again(hub, sdk):
    hub.fault(REPO, "cut", match="cdn", at=1000, times=1)
    path = fetch(shard(1))
    assert read(path) == FILES[shard(1)]
    os.truncate(path, 100)
    assert read(fetch(shard(1))) == FILES[shard(1)]


def test_errors_are_told_apart(hub, sdk):
    hub.publish("org/private", FILES, token="hunter2")
    with pytest.raises(MissingFileError):
        fetch("absent.json")
    with pytest.raises(MissingRepoError):
        fetch("config.json", "org/typo")
    with pytest.raises(AccessDeniedError):
        fetch("config.json", "org/private")
    assert read(fetch("config.json", "org/private", token="hunter2")) == FILES["config.json"]
    with pytest.raises(UnreachableError, match="local_files_only"):
        fetch("config.json", local_files_only=True)


def test_an_outage(hub, sdk):
    path = fetch("config.json")
    hub.fault(REPO, "status", code=503)
    with pytest.warns(UserWarning, match="Using the cached copy"):
        assert fetch("config.json") == path
    with pytest.raises(UnreachableError, match="503"):
        fetch(shard(1))


def test_without_the_sdk(monkeypatch):
    for module in ("aistudio_sdk", "aistudio_sdk.file_download"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingDependencyError, match="aistudio-sdk"):
        fetch("config.json")


def test_a_branch_that_moves_between_two_shards_is_an_error(hub, sdk):
    hub.fault(REPO, "move", match="media.*00002", commit=hub.publish(REPO, sharded(value=10), branch=None))
    with pytest.raises(HubError, match="changed during the download"):
        get_checkpoint_shard_files(REPO, from_aistudio=True)
