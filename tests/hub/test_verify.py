import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from tests.hub.samples import INDEX, LFS_POINTER, REPO, flip_last_bit, read, shard, sharded, write
from toolkit.errors import MissingRepoError, UnreachableError
from toolkit.hub import cached_file, get_checkpoint_shard_files, verify_checkpoint


def test_a_sound_checkpoint(tmp_path):
    report = verify_checkpoint(write(tmp_path, sharded()), hashes=True)
    assert report
    assert str(report) == f"{tmp_path}: ok\n3 files (0 hashed), 6 tensors, 216 B; good for loading, not for resuming"
    counts = {"files": 3, "hashed": 0, "tensors": 6, "nbytes": 216}
    assert report.to_dict() == {
        "source": str(tmp_path),
        "problems": [],
        "notes": [],
        "conclusive": True,
        "loadable": True,
        "resumable": False,
        "ok": True,
        **counts,
    }


@pytest.mark.parametrize("local", [True, False])
def test_all_problems_at_once(hub, tmp_path, local):
    files = sharded(5)
    index = json.loads(files[INDEX])
    index["weight_map"]["stray"] = "../elsewhere.safetensors"
    size = len(files[shard(2, 5)])
    del files[shard(1, 5)]
    files[INDEX] = json.dumps(index).encode()
    files[shard(2, 5)] = files[shard(2, 5)][:-4]
    files[shard(3, 5)] = LFS_POINTER
    files[shard(4, 5)] = safetensors.numpy.save({"layer.4.bias": np.zeros(2), "<b>\x1b[2J": np.zeros(1)})
    hub.publish(REPO, files)
    report = verify_checkpoint(write(tmp_path / "m", files) if local else REPO)
    assert not report.ok
    assert not report
    assert report.problems == (
        "the index names the shard '../elsewhere.safetensors', which is not a file inside its folder",
        f"{shard(1, 5)} is missing",
        f"{shard(2, 5)} is truncated: it has {size - 4} bytes, and its header describes {size}",
        f"{shard(3, 5)} is a Git LFS pointer, not the file itself; run `git lfs pull`",
        f"{shard(4, 5)} lacks layer.4.weight, which the index promises",
        f"{shard(4, 5)} holds <b>\\x1b[2J, which the index does not place there",
    )
    assert "<b>" not in report._repr_html_()


def test_an_unreadable_or_missing_index_is_a_problem(tmp_path):
    write(tmp_path, sharded() | {INDEX: b"{"})
    assert "is not valid JSON" in verify_checkpoint(tmp_path).problems[0]
    (tmp_path / INDEX).unlink()
    assert "has no checkpoint" in verify_checkpoint(tmp_path).problems[0]


def test_an_uncached_repo_is_judged_by_headers(hub):
    hub.publish(REPO, sharded(width=125_000))
    report = verify_checkpoint(REPO, hashes=True)
    assert (report.ok, report.hashed, report.nbytes) == (True, 0, 3_000_024)
    assert sum(request.sent for request in hub.requests()) < 60_000


def test_cached_files_are_judged_as_they_are_and_hashed_on_request(hub):
    hub.publish(REPO, sharded())
    paths, _ = get_checkpoint_shard_files(REPO)
    flip_last_bit(paths[0])
    assert verify_checkpoint(REPO).ok
    for source in (REPO, Path(paths[0]).parent):
        report = verify_checkpoint(source, hashes=True, local_files_only=True)
        assert (len(report.problems), report.hashed) == (1, 3)
        assert report.problems[0].startswith(f"{shard(1)} has another hash than the Hub gave")
    Path(report.problems[0].partition("delete ")[2]).unlink()
    assert read(get_checkpoint_shard_files(REPO)[0][0]) == sharded()[shard(1)]
    os.truncate(paths[1], 150)
    assert verify_checkpoint(REPO).problems[0].startswith(f"{shard(2)} is truncated")
    assert Path(paths[1]).stat().st_size == 150


def test_no_verdict_without_a_source(hub):
    with pytest.raises(MissingRepoError):
        verify_checkpoint(REPO)
    hub.publish(REPO, sharded())
    hub.fault(REPO, "status", code=503, match="00002")
    with pytest.raises(UnreachableError):
        verify_checkpoint(REPO)


@pytest.mark.parametrize("mirror", [False, True])
def test_offline_the_shards_that_the_cache_lacks_are_listed(hub, mirror):
    hub.publish(REPO, sharded())
    source = hub.prefix(REPO) if mirror else REPO
    for name in (INDEX, shard(2)):
        cached_file(source, name)
    report = verify_checkpoint(source, local_files_only=True)
    assert report.problems == tuple(f"{shard(n)} is not in the cache, and local_files_only is set" for n in (1, 3))
