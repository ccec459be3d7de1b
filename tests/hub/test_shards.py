import hashlib
import importlib
import json
import os
import re
import signal
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy

from tests.hub.samples import INDEX, LFS_POINTER, REPO, Terminal, bodies, read, shard, sharded, start, wait_until, write
from toolkit.errors import CorruptFileError, MissingFileError, UnreachableError
from toolkit.hub import TensorHeader, _index, cached_file, get_checkpoint_shard_files, read_headers, verify_checkpoint

FILES = sharded()
SHARDS = [shard(1), shard(2), shard(3)]
WEIGHT_MAP = {f"layer.{n}.{kind}": shard(n) for n in (1, 2, 3) for kind in ("weight", "bias")}
METADATA = {
    "total_size": 216,
    "all_checkpoint_keys": list(WEIGHT_MAP),
    "weight_map": WEIGHT_MAP,
    "file_map": {shard(n): {f"layer.{n}.weight", f"layer.{n}.bias"} for n in (1, 2, 3)},
}


def with_index(content):
    return FILES | {INDEX: content if isinstance(content, bytes) else json.dumps(content).encode()}


@pytest.fixture(params=["folder", "hub", "url"])
def place(request, hub, tmp_path):
    """Puts files in each kind of source, and returns its name."""

    def put(files):
        hub.publish(REPO, files)
        return {"folder": write(tmp_path / "m", files), "hub": REPO, "url": hub.prefix(REPO)}[request.param]

    return put


def test_shards_and_metadata(place):
    source = place({f"sub/{name}": data for name, data in FILES.items()})
    for index in (None, INDEX, cached_file(source, INDEX, subfolder="sub")):
        paths, metadata = get_checkpoint_shard_files(source, index, subfolder="sub", from_hf_hub=False)
        assert [(Path(path).name, read(path)) for path in paths] == [(name, FILES[name]) for name in SHARDS]
        assert metadata == METADATA


def test_a_single_file_is_one_shard(place):
    paths, metadata = get_checkpoint_shard_files(place({"model.safetensors": FILES[shard(1)]}))
    assert [read(path) for path in paths] == [FILES[shard(1)]]
    assert metadata["total_size"] == 72
    assert metadata["file_map"] == {"model.safetensors": {"layer.1.weight", "layer.1.bias"}}


@pytest.mark.parametrize("function", [get_checkpoint_shard_files, read_headers])
@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (None, MissingFileError, ""),
        (FILES[shard(2)][:-1], CorruptFileError, " is truncated"),
        (b"", CorruptFileError, " is empty"),
        (LFS_POINTER, CorruptFileError, " is a Git LFS pointer"),
        (FILES[shard(1)], CorruptFileError, " lacks layer.2.bias, layer.2.weight"),
    ],
    ids=["missing", "truncated", "empty", "pointer", "other tensors"],
)
def test_a_bad_shard_is_named(place, function, data, error, message):
    files = {name: content for name, content in (FILES | {shard(2): data}).items() if content is not None}
    with pytest.raises(error, match=re.escape(shard(2) + message)):
        function(place(files))


@pytest.mark.parametrize(
    "index",
    [
        b"\xef\xbb\xbf" + FILES[INDEX],
        FILES[INDEX].replace(b"\n", b"\r\n"),
        FILES[INDEX].decode().encode("utf-16"),
        FILES[INDEX].replace(b'"model-', b'"./model-', 3),
        FILES[INDEX].replace(b'"model-', b'".\\\\model-'),
        FILES[INDEX].replace(b"216", b"216.0"),
        FILES[INDEX].replace(b"216", b'"216"'),
    ],
    ids=["bom", "crlf", "utf-16", "dot", "backslash", "size with a point", "size as text"],
)
def test_ordinary_variations_of_an_index(tmp_path, index):
    paths, metadata = get_checkpoint_shard_files(write(tmp_path, with_index(index)))
    assert (paths, metadata) == ([str(tmp_path / name) for name in SHARDS], METADATA)
    assert type(metadata["total_size"]) is int


def test_an_index_named_in_capitals(tmp_path):
    files = {name.upper() if name == INDEX else name: data for name, data in FILES.items()}
    assert get_checkpoint_shard_files(write(tmp_path, files))[1] == METADATA


@pytest.mark.parametrize("rest", [{}, {"metadata": None}])
def test_an_index_without_metadata(tmp_path, rest):
    _, metadata = get_checkpoint_shard_files(write(tmp_path, with_index({"weight_map": WEIGHT_MAP} | rest)))
    assert metadata | {"total_size": 216} == METADATA


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (FILES[INDEX][:50], "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (LFS_POINTER, "Git LFS pointer"),
        ([], "expected an object"),
        ({"weight_map": {}}, 'needs a "weight_map"'),
        ({"weight_map": ["a"]}, 'needs a "weight_map"'),
        ({"weight_map": WEIGHT_MAP, "metadata": "x"}, 'a str as its "metadata"'),
        ({"weight_map": {"a": [], "b": None, "c": "", "d": [1]}}, "no file name for a, b, c, d"),
        *(
            ({"weight_map": {"a": name}}, "not a file inside")
            for name in ("../a", "/a", "a/../../b", "..\\a", "C:a", ".")
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_index_is_refused(tmp_path, index, message):
    with pytest.raises(CorruptFileError, match=message):
        get_checkpoint_shard_files(write(tmp_path, with_index(index)))


def test_an_oversized_index_is_refused_unread(place, hub, monkeypatch):
    monkeypatch.setattr(_index, "MAX_INDEX_BYTES", 100)
    with pytest.raises(CorruptFileError, match="the limit for an index is 100"):
        get_checkpoint_shard_files(place(FILES))
    assert sum(request.sent for request in bodies(hub, INDEX)) <= 1


def test_a_hundred_thousand_tensors(tmp_path):
    names = [f"model.layers.{n // 1000}.mlp.experts.{n % 1000}.down_proj.weight_scale_inv" for n in range(100_000)]
    header = {name: {"dtype": "U8", "shape": [1], "data_offsets": [n, n + 1]} for n, name in enumerate(names)}
    header = json.dumps(header).encode()
    files = with_index({"weight_map": dict.fromkeys(names, shard(1))})
    files[shard(1)] = len(header).to_bytes(8, "little") + header + bytes(100_000)
    assert get_checkpoint_shard_files(write(tmp_path, files))[1]["all_checkpoint_keys"] == names


@pytest.mark.parametrize("local", [True, False])
def test_finding_a_checkpoint_of_another_name(hub, tmp_path, local):
    def found(*names, **options):
        files = dict.fromkeys(names, FILES[shard(1)])
        hub.publish(REPO, files)
        source = write(tmp_path / str(len(hub.commits)), files) if local else REPO
        return read_headers(source, **options)["layer.1.bias"].file

    assert found("lora.safetensors", "lora.bin", "sub/other.safetensors") == "lora.safetensors"
    assert found("LAST.PT", "training_args.bin", "OPTIMIZER.PT") == "LAST.PT"
    assert found("a.safetensors", "b.safetensors", filename="b.safetensors") == "b.safetensors"
    with pytest.raises(MissingFileError, match=r"several checkpoints; .*a\.safetensors, c\.safetensors"):
        found("a.safetensors", "c.safetensors")
    with pytest.raises(MissingFileError, match=r"no checkpoint.* only model-00001-of-00003"):
        found(shard(1))


def test_a_file_or_an_index_may_be_named_directly(hub, tmp_path):
    hub.publish(REPO, FILES)
    for folder in (write(tmp_path, FILES), hub.prefix(REPO)):
        assert read_headers(f"{folder}/{INDEX}").keys() == WEIGHT_MAP.keys()
        assert read_headers(f"{folder}/{shard(2)}")["layer.2.weight"] == TensorHeader((2, 8), "float32", 64, shard(2))


def test_a_bucket_that_denies_what_it_lacks(hub):
    hub.publish(REPO, FILES)
    hub.fault(REPO, "status", code=403, match=r"model\.safetensors$")
    assert len(read_headers(hub.prefix(REPO))) == 6


@pytest.mark.parametrize("after", [1, 2, 4])
def test_a_branch_that_moves_meanwhile_mixes_nothing(hub, after):
    commit = hub.publish(REPO, FILES)
    hub.fault(REPO, "move", commit=hub.publish(REPO, sharded(value=10), branch=None), skip=after)
    paths, _ = get_checkpoint_shard_files(REPO)
    assert [(Path(path).parent.name, read(path)) for path in paths] == [(commit, FILES[name]) for name in SHARDS]


def test_an_index_from_the_cache_brings_the_shards_of_its_commit(hub):
    hub.publish(REPO, FILES)
    index = cached_file(REPO, INDEX)
    hub.publish(REPO, sharded(value=10))
    paths, _ = get_checkpoint_shard_files(REPO, index)
    assert list(map(read, paths)) == [FILES[name] for name in SHARDS]
    assert get_checkpoint_shard_files(Path(index).parent)[0] == paths  # a folder of symlinks


def test_a_failed_update_leaves_the_old_commit_for_offline_runs(hub):
    hub.publish(REPO, FILES)
    paths, _ = get_checkpoint_shard_files(REPO)
    hub.publish(REPO, sharded(value=10))
    hub.fault(REPO, "status", code=503, match="00003")
    with pytest.raises(UnreachableError):
        get_checkpoint_shard_files(REPO)
    assert get_checkpoint_shard_files(REPO, local_files_only=True)[0] == paths


@pytest.mark.parametrize("look", [read_headers, verify_checkpoint])
def test_a_look_at_a_newer_commit_leaves_the_old_one_for_offline_runs(hub, look):
    hub.publish(REPO, FILES)
    paths, _ = get_checkpoint_shard_files(REPO)
    before = look(REPO)
    hub.publish(REPO, sharded(width=9))
    assert look(REPO) != before
    assert get_checkpoint_shard_files(REPO, local_files_only=True)[0] == paths


def test_a_cached_adapter_is_not_taken_for_the_model_beside_it(hub):
    adapter = {"adapter_model.safetensors": FILES[shard(1)]}
    for repo, files, tensors in (REPO, FILES | adapter, 6), ("org/lora", adapter, 2):
        hub.publish(repo, files)
        cached_file(repo, *adapter)
        assert len(read_headers(repo)) == tensors


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
def test_ctrl_c_stops_the_transfers(hub):
    hub.publish(REPO, sharded(width=2_500_000))
    hub.shape(REPO, bandwidth=500_000)  # 40 s for each shard
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"  # a background job ignores it
    process = start(f"{code}; get_checkpoint_shard_files(sys.argv[1])", hub.prefix(REPO))
    wait_until(lambda: sum(request.sent > 1 for request in bodies(hub, "-of-")) == 3)
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate(timeout=300)[1]
    assert max(request.sent for request in hub.requests()) < 20_000_000


@pytest.mark.parametrize("function", [get_checkpoint_shard_files, read_headers])
@pytest.mark.parametrize("files", [FILES, {"model.safetensors": FILES[shard(1)]}], ids=["sharded", "single"])
def test_requests_with_a_warm_cache(hub, function, files):
    commit = hub.publish(REPO, files)
    huggingface_hub.snapshot_download(REPO)
    hub.requests(clear=True)
    expected = function(REPO, revision=commit)
    assert not hub.requests()
    assert function(REPO) == expected
    hub.fault(REPO, "status", code=503)
    with pytest.warns(UserWarning, match="cached copy"):
        assert function(REPO) == expected
    assert [request.method for request in hub.requests()] == ["HEAD", "HEAD"]


def test_with_a_cold_cache_one_listing_serves_every_shard(hub):
    hub.publish(REPO, FILES)
    theirs = {file.rfilename: file for file in huggingface_hub.model_info(REPO, files_metadata=True).siblings}
    assert theirs[shard(1)].lfs.sha256 == hashlib.sha256(FILES[shard(1)]).hexdigest()  # the stand-in speaks as the Hub
    hub.requests(clear=True)
    hub.fault(REPO, "corrupt", method="GET", match="00002", times=1)
    assert list(map(read, get_checkpoint_shard_files(REPO)[0])) == [FILES[name] for name in SHARDS]
    assert len(hub.requests()) == 1 + 2 * 5  # no more than huggingface_hub's HEAD and GET for each of five files


@pytest.mark.parametrize(
    "fault",
    [
        {"kind": "status", "code": 404},
        {"kind": "status", "code": 429},
        {"kind": "body", "data": b"<html>"},
        {"kind": "body", "data": b'{"sha": "main", "siblings": [1]}'},
    ],
    ids=["none", "limited", "page", "nonsense"],
)
def test_a_hub_without_a_usable_api(hub, fault):
    hub.publish(REPO, FILES)
    hub.fault(REPO, match="/api/", **fault)
    assert list(map(read, get_checkpoint_shard_files(REPO)[0])) == [FILES[name] for name in SHARDS]


def test_only_a_truncated_shard_is_fetched_again(hub):
    commit = hub.publish(REPO, FILES)
    paths, _ = get_checkpoint_shard_files(REPO)
    os.truncate(paths[1], 150)
    hub.requests(clear=True)
    assert get_checkpoint_shard_files(REPO, revision=commit)[0] == paths
    assert (read(paths[1]), len(bodies(hub))) == (FILES[shard(2)], 1)


def test_a_missing_shard_is_named_before_any_is_downloaded(hub):
    hub.publish(REPO, {name: data for name, data in FILES.items() if name != shard(3)})
    with pytest.raises(MissingFileError, match="00003-of"):
        get_checkpoint_shard_files(REPO)
    assert not bodies(hub, "-of-")


def test_shards_share_one_bar_and_leave_the_settings_alone(place, monkeypatch):
    bars = importlib.import_module("huggingface_hub.utils.tqdm")
    monkeypatch.setattr(bars, "progress_bar_states", {})
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    source = place(sharded(width=125_000))
    get_checkpoint_shard_files(source)
    assert "-of-" not in terminal.getvalue()
    assert bool(re.search(r"3 files: 100%.*3\.00M/3\.00M", terminal.getvalue())) == isinstance(source, str)
    assert bars.progress_bar_states == {}


@pytest.mark.parametrize("fault", [None, {"kind": "cut", "at": 50}, {"kind": "status", "code": 503}])
def test_only_headers_are_fetched(place, hub, tmp_path, fault):
    source = place(sharded(width=125_000))
    if fault:
        hub.fault(REPO, match="cdn.*00002", times=1, **fault)
    headers = read_headers(source)
    assert headers["layer.3.weight"] == TensorHeader((2, 125_000), "float32", 1_000_000, shard(3))
    assert headers.keys() == WEIGHT_MAP.keys()
    assert sum(request.sent for request in hub.requests()) < 60_000
    assert not list(tmp_path.glob("home/**/*-of-*"))


@pytest.mark.parametrize("fault", [None, "ignore_range"])
def test_a_long_header_from_a_server_that_may_ignore_ranges(hub, fault):
    tensors = {f"tensor.{n}": np.zeros(n, np.int16) for n in range(1000)}
    hub.publish(REPO, {"model.safetensors": safetensors.numpy.save(tensors)})
    hub.fault(REPO, fault)
    for source in (REPO, hub.prefix(REPO)):
        shapes = {name: header.shape for name, header in read_headers(source).items()}
        assert shapes == {name: tensor.shape for name, tensor in tensors.items()}
