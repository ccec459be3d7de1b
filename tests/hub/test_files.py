"""`cached_file` on folders and URL prefixes, and what it costs to import."""

from pathlib import Path

import pytest

from tests.hub.samples import REPO, finish, read, sharded, start, write
from toolkit.errors import MissingFileError, MissingRepoError, UnreachableError
from toolkit.hub import cached_file, cached_file_for_hf_hub, resolve_cache_dir


@pytest.mark.parametrize("resolve", [cached_file, cached_file_for_hf_hub])
def test_folders(tmp_path, resolve):
    write(tmp_path, {"config.json": b"{}", "model.bin": b"", "unet/config.json": b"{}"})
    assert resolve(tmp_path, "config.json", subfolder=None) == str(tmp_path / "config.json")
    assert resolve(str(tmp_path), "config.json", None, "unet") == str(tmp_path / "unet/config.json")
    assert resolve(tmp_path / "model.bin", "config.json") == str(tmp_path / "config.json")
    assert resolve(tmp_path, "unet", _raise_exceptions_for_missing_entries=False) is None
    with pytest.raises(MissingFileError, match=r"has no vocab\.txt"):
        resolve(tmp_path, "vocab.txt")


@pytest.mark.parametrize("place", ["./typo", "../typo", "~/typo", "/no/such", "runs/7/last", "a b", Path("runs/7")])
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, place):
    with pytest.raises(MissingRepoError, match="no folder or file"):
        cached_file(place, "config.json", _raise_exceptions_for_missing_entries=False)
    assert not hub.requests()


@pytest.mark.parametrize("argument", ["filename", "subfolder", "revision"])
@pytest.mark.parametrize("name", ["../a", "/a", "a/../../b", "..\\a", "C:\\a"])
def test_names_may_not_leave_the_folder(hub, argument, name):
    with pytest.raises(ValueError, match=f"{argument} is"):
        cached_file(REPO, **{"filename": "a", argument: name})


def test_url_prefixes(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_stored")
    hub.publish(REPO, {"sub/a #1.txt": b"one"})
    prefix = hub.prefix(REPO) + "/?signature=1"
    with pytest.raises(UnreachableError, match="local_files_only"):
        cached_file(prefix, "a #1.txt", subfolder="sub", local_files_only=True)
    path = cached_file(prefix, "a #1.txt", subfolder="sub", token="hf_given")
    assert read(path) == b"one"
    assert cached_file(prefix, "sub/a #1.txt", local_files_only=True) == path
    assert [request.headers["Authorization"] for request in hub.requests()] == [None]
    assert cached_file(prefix, "absent", _raise_exceptions_for_missing_entries=False) is None
    with pytest.raises(ValueError, match="got a URL"):
        cached_file_for_hf_hub(prefix, "a")


def test_cache_folders(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("AISTUDIO_CACHE_HOME", str(tmp_path))
    assert resolve_cache_dir(True, True, tmp_path / "mine") == str(tmp_path / "mine")
    assert resolve_cache_dir() == str(tmp_path / "home/hub")
    assert resolve_cache_dir(from_hf_hub=False) == str(tmp_path / "home/assets/training-toolkit")
    assert resolve_cache_dir(from_aistudio=True) == str(tmp_path / "models")
    assert not list(tmp_path.iterdir())


def test_local_work_imports_nothing_heavy(tmp_path):
    code = """
folder = sys.argv[1]
cached_file(folder, "config.json"), get_checkpoint_shard_files(folder), read_headers(folder)
assert is_safetensors_available()
heavy = {"filelock", "huggingface_hub", "numpy", "requests", "safetensors", "torch", "tqdm"}
print(sorted(heavy & sys.modules.keys()))
load_checkpoint(folder, "numpy")
print(sorted(heavy & sys.modules.keys()))
assert verify_checkpoint(folder).ok  # which asks safetensors itself what is valid
print(sorted(heavy & sys.modules.keys()))
"""
    imported = finish(start(code, write(tmp_path, sharded()))).splitlines()
    assert imported == ["[]", "['numpy']", "['numpy', 'safetensors']"]
