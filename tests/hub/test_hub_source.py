"""`cached_file` against the real huggingface_hub client and a Hub that misbehaves."""

import email.utils
import os
import time
import traceback
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest

from tests.hub.samples import (
    NO_FLOCK,
    READ_ONLY,
    REPO,
    bodies,
    finish,
    flip_last_bit,
    noise,
    read,
    shard,
    sharded,
    start,
    together,
    wait_until,
)
from tests.support.standin_hub import StandinHub
from toolkit.errors import (
    AccessDeniedError,
    CorruptFileError,
    HubError,
    MissingFileError,
    MissingRepoError,
    UnreachableError,
)
from toolkit.hub import cached_file, read_headers
from toolkit.hub._sources import hub_cache, hub_download
from toolkit.hub._transfer import parallel

FILES = sharded(width=5000) | {"sub/vocab.txt": b"a\nb\n", "empty": b""}
WEIGHTS = shard(1)
TOKEN = "hf_hunter2"


@pytest.fixture
def commit(hub):
    return hub.publish(REPO, FILES)


def test_files_land_in_the_standard_cache(hub, commit):
    for name in (WEIGHTS, "sub/vocab.txt", "empty"):
        path = cached_file(REPO, name)
        assert read(path) == FILES[name]
        assert huggingface_hub.hf_hub_download(REPO, name, local_files_only=True) == path
    assert cached_file(REPO, "vocab.txt", subfolder="sub").endswith(f"{commit}/sub/vocab.txt")
    assert huggingface_hub.scan_cache_dir(huggingface_hub.constants.HF_HUB_CACHE).warnings == []


def test_a_warm_cache_costs_one_request_and_a_pinned_commit_none(hub, commit):
    path = huggingface_hub.hf_hub_download(REPO, WEIGHTS)
    hub.requests(clear=True)
    assert cached_file(REPO, WEIGHTS, revision=commit) == cached_file(REPO, WEIGHTS, local_files_only=True) == path
    assert not hub.requests()
    assert cached_file(REPO, WEIGHTS) == path
    assert [request.method for request in hub.requests()] == ["HEAD"]


def test_branches_are_followed(hub, commit):
    cached_file(REPO, "config.json")
    hub.publish(REPO, sharded(value=1))
    hub.publish(REPO, sharded(value=2), branch="refs/pr/1")
    for offline in (False, True):
        assert read(cached_file(REPO, "config.json", local_files_only=offline)) == b'{"value": 1}'
        assert read(cached_file(REPO, "config.json", revision="refs/pr/1", local_files_only=offline)) == b'{"value": 2}'


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        (WEIGHTS, {"kind": "status", "code": 503, "method": "HEAD", "times": 2}),
        (WEIGHTS, {"kind": "status", "code": 429, "method": "HEAD", "times": 2}),
        (WEIGHTS, {"kind": "status", "code": 503}),
        (WEIGHTS, {"kind": "status", "code": 429}),
        (WEIGHTS, {"kind": "cut", "at": 1000}),
        (WEIGHTS, {"kind": "corrupt", "times": 2}),
        (WEIGHTS, {"kind": "body", "data": b"<html>Sign in</html>"}),
        (WEIGHTS, {"kind": "body", "data": noise(100_000)}),
        ("config.json", {"kind": "corrupt"}),
    ],
    ids=lambda value: value if isinstance(value, str) else f"{value['kind']} {value.get('code', '')}",
)
def test_passing_faults_are_survived(hub, commit, name, fault):
    hub.fault(REPO, **{"method": "GET", "times": 1} | fault)
    assert read(cached_file(REPO, name)) == FILES[name]


def test_a_corrupt_body_is_never_left_in_the_cache(hub, commit, tmp_path):
    hub.fault(REPO, "corrupt")
    with pytest.raises(CorruptFileError, match=r"another hash .* 3 attempts"):
        cached_file(REPO, WEIGHTS, _raise_exceptions_for_connection_errors=False)
    assert not list(tmp_path.glob("home/hub/models*/blobs/*"))
    hub.clear_faults()
    assert read(cached_file(REPO, WEIGHTS)) == FILES[WEIGHTS]


def test_a_download_that_was_interrupted_before_its_check_is_not_trusted(hub, commit, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    hub.fault(REPO, "corrupt", method="GET", times=1)
    with monkeypatch.context() as patch:
        patch.setattr(hub_download, "has_hash", interrupt)
        with pytest.raises(KeyboardInterrupt):
            cached_file(REPO, WEIGHTS)
    assert read(cached_file(REPO, WEIGHTS, revision=commit)) == FILES[WEIGHTS]


def test_processes_share_one_download_and_none_takes_the_corrupt_one(hub, commit):
    hub.shape(REPO, bandwidth=100_000)
    hub.fault(REPO, "corrupt", method="GET", times=1)
    code = "print(open(cached_file(*sys.argv[1:]), 'rb').read()[-4:].hex())"
    assert together(4, code, REPO, WEIGHTS) == [FILES[WEIGHTS][-4:].hex()] * 4
    assert len(bodies(hub)) == 2


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize(
    ("name", "damage"),
    [
        (WEIGHTS, lambda path: os.truncate(path, 20_000)),
        (WEIGHTS, lambda path: os.truncate(path, 0)),
        (WEIGHTS, lambda path: Path(path).resolve().unlink()),
        ("config.json", flip_last_bit),
    ],
)
def test_a_damaged_cached_file_is_fetched_again(hub, commit, name, damage, pinned):
    damage(cached_file(REPO, name))
    assert read(cached_file(REPO, name, revision=commit if pinned else None)) == FILES[name]


def test_sound_weights_are_not_hashed_again(hub, commit, monkeypatch):
    path = cached_file(REPO, WEIGHTS)
    monkeypatch.delattr(hub_cache, "has_hash")
    assert cached_file(REPO, WEIGHTS) == path


def test_damage_that_cannot_be_repaired_is_an_error(hub, commit):
    os.truncate(path := cached_file(REPO, WEIGHTS), 20_000)
    with pytest.raises(CorruptFileError, match="damaged"):
        cached_file(REPO, WEIGHTS, local_files_only=True)
    assert Path(path).exists()


def test_a_file_that_is_malformed_in_the_repo_is_fetched_once(hub):
    hub.publish(REPO, {WEIGHTS: b"junk"})
    assert [read(cached_file(REPO, WEIGHTS)) for _ in range(2)] == [b"junk"] * 2
    assert len(bodies(hub)) == 1


@pytest.mark.filterwarnings("ignore:.*symlinks")
def test_a_cache_without_symlinks(hub, commit, monkeypatch):
    monkeypatch.setattr(huggingface_hub.file_download, "are_symlinks_supported", lambda *args: False)
    hub.fault(REPO, "corrupt", method="GET", times=1)
    path = Path(cached_file(REPO, WEIGHTS))
    assert (read(path), path.is_symlink()) == (FILES[WEIGHTS], False)
    os.truncate(path, 20_000)
    assert read(cached_file(REPO, WEIGHTS, revision=commit)) == FILES[WEIGHTS]


@pytest.mark.parametrize(
    ("call", "fault", "error"),
    [
        ({"filename": "absent.json"}, None, MissingFileError),
        ({"path_or_repo_id": "org/typo"}, None, MissingRepoError),
        ({"revision": "typo"}, None, MissingRepoError),
        ({}, {"code": 401, "headers": {"X-Error-Message": "Invalid username or password."}}, MissingRepoError),
        ({}, {"code": 401}, AccessDeniedError),
        ({}, {"code": 403, "method": "GET"}, AccessDeniedError),
        ({"token": True}, None, AccessDeniedError),
        ({}, {"code": 503}, UnreachableError),
        ({}, {"code": 429}, UnreachableError),
        ({}, {"code": 200}, UnreachableError),  # a captive portal
        ({}, {"kind": "headers", "set": {"ETag": None}}, UnreachableError),
    ],
)
def test_each_flag_silences_only_its_own_error(hub, commit, call, fault, error):
    if fault:
        hub.fault(REPO, **{"kind": "status"} | fault)
    call = {"path_or_repo_id": REPO, "filename": "config.json"} | call
    for flag, silenced in ("missing_entries", MissingFileError), ("connection_errors", UnreachableError):
        flagged = call | {f"_raise_exceptions_for_{flag}": False}
        if error is silenced:
            assert cached_file(**flagged) is None
        else:
            with pytest.raises(error):
                cached_file(**flagged)


def test_offline_mode(hub, commit, setting):
    path = cached_file(REPO, "config.json")
    cached_file(REPO, "absent.json", _raise_exceptions_for_missing_entries=False)
    setting("HF_HUB_OFFLINE", True)
    hub.requests(clear=True)
    assert cached_file(REPO, "config.json") == path
    with pytest.raises(MissingFileError):
        cached_file(REPO, "absent.json")
    with pytest.raises(UnreachableError, match="HF_HUB_OFFLINE"):
        cached_file(REPO, WEIGHTS)
    with pytest.raises(UnreachableError, match="runs/typo is neither a local path nor in the cache"):
        cached_file("runs/typo", WEIGHTS)
    assert not hub.requests()


@pytest.mark.parametrize("fault", [{"kind": "hang"}, *({"kind": "status", "code": code} for code in (401, 429, 503))])
def test_with_a_warm_cache_an_outage_costs_one_request_and_a_warning(hub, commit, setting, fault):
    path = cached_file(REPO, WEIGHTS)
    setting("HF_HUB_ETAG_TIMEOUT", 1)
    hub.fault(REPO, **fault)
    hub.requests(clear=True)
    with pytest.warns(UserWarning, match="Using the cached copy") as caught:
        assert cached_file(REPO, WEIGHTS) == path
    wait_until(hub.requests)
    assert ([warning.filename for warning in caught], len(hub.requests())) == ([__file__], 1)


def test_a_server_that_is_down(hub, commit):
    path = cached_file(REPO, WEIGHTS)
    hub.close()
    with pytest.warns(UserWarning, match="connection"):
        assert cached_file(REPO, WEIGHTS) == path
    with pytest.raises(UnreachableError, match="refused"):
        cached_file(REPO, "config.json")


def test_a_warm_read_only_cache(hub, commit):
    path = cached_file(REPO, WEIGHTS)
    hub.refs[REPO, "v1"] = commit
    code = """
print(cached_file(*sys.argv[1:]), cached_file(*sys.argv[1:], revision="v1"))
print(cached_file(sys.argv[1], "absent", _raise_exceptions_for_missing_entries=False))
"""
    assert finish(start(READ_ONLY + code, REPO, WEIGHTS)).split() == [path, path, "None"]


def test_tokens_reach_the_hub_and_not_its_cdn(hub, monkeypatch):
    hub.publish(REPO, FILES, token=TOKEN)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with StandinHub() as cdn:
        cdn.publish(REPO, FILES)
        hub.cdn_url = cdn.url
        with pytest.raises(AccessDeniedError, match="gated"):
            cached_file(REPO, WEIGHTS, token=False)
        assert len(read_headers(REPO)) == 6
        assert read(cached_file(REPO, WEIGHTS, token=f"{TOKEN}\n")) == FILES[WEIGHTS]
        assert [request.headers["Authorization"] for request in cdn.requests()] == [None] * 4


@pytest.mark.parametrize(("token", "error"), [(TOKEN, AccessDeniedError), (f"{TOKEN}\nx", ValueError)])
def test_no_token_appears_in_an_error(hub, token, error):
    hub.publish(REPO, FILES, token="another")
    with pytest.raises(error) as caught:
        cached_file(REPO, WEIGHTS, token=token)
    assert TOKEN not in "".join(traceback.format_exception(caught.value))


def test_a_renamed_repo(hub, commit):
    for revision in ("main", commit):
        moved = {"Location": f"/{REPO}/resolve/{revision}/config.json"}
        hub.fault("org/old", "status", code=307, headers=moved, match=revision)
    assert read(cached_file("org/old", "config.json")) == FILES["config.json"]


def test_a_mirror_whose_etags_are_not_hashes(hub, commit):
    hub.fault(REPO, "headers", set={"ETag": '"version-7"'})
    assert [read(cached_file(REPO, "config.json")) for _ in range(2)] == [FILES["config.json"]] * 2
    assert len(bodies(hub)) == 1


@pytest.mark.skipif(os.name != "posix", reason="flock is POSIX's")
@pytest.mark.parametrize("code", ["ENOLCK", "ENOSYS"])
def test_a_cache_on_a_file_system_without_flock(hub, commit, code):
    (path,) = set(together(2, NO_FLOCK.replace("ENOLCK", code) + "print(cached_file(*sys.argv[1:]))", REPO, WEIGHTS))
    assert (read(path), len(bodies(hub))) == (FILES[WEIGHTS], 1)


@pytest.mark.parametrize("limit", ['"resolvers";r=0;t=240', '"resolvers"; r = 0; t = 240'])
def test_a_rate_limit_is_waited_out_aloud(hub, commit, monkeypatch, caplog, limit):
    monkeypatch.setattr(parallel, "time", mock.Mock(sleep=(sleep := mock.Mock())))
    hub.fault(REPO, "status", code=429, headers={"RateLimit": limit}, times=1)
    assert read(cached_file(REPO, WEIGHTS)) == FILES[WEIGHTS]
    assert [call.args[0] for call in sleep.mock_calls] == [pytest.approx(240, abs=1)]
    assert caplog.messages == [
        f"Cannot get {WEIGHTS} of {REPO}: the server is rate-limiting you (HTTP 429). Waiting 240 s, as it asks"
    ]


@pytest.mark.parametrize("header", ["RateLimit", "Retry-After"])
def test_a_rate_limit_that_outlasts_our_patience_is_not_hammered(hub, commit, header):
    value = '"resolvers";r=0;t=990' if header == "RateLimit" else email.utils.formatdate(time.time() + 990)
    hub.fault(REPO, "status", code=429, headers={header: value})
    with pytest.raises(UnreachableError, match=r"a wait of 9\d\d s; the limit is 600 s"):
        cached_file(REPO, WEIGHTS)
    assert len(hub.requests()) == 1


@pytest.mark.parametrize(
    ("code", "headers", "cause"),
    [
        (402, {"X-Error-Code": "EgressLimitReached"}, "download allowance"),
        (403, {"X-Error-Message": "Access to this resource is disabled."}, "has been disabled"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "wrong or has expired"),
    ],
)
def test_the_hubs_refusals_are_named_and_not_retried(hub, commit, code, headers, cause):
    hub.fault(REPO, "status", code=code, headers=headers)
    with pytest.raises(AccessDeniedError, match=cause):
        cached_file(REPO, WEIGHTS)
    assert len(hub.requests()) == 1


@pytest.mark.parametrize("name", ["config.json", WEIGHTS])
@pytest.mark.parametrize("absolute", [False, True])
def test_a_token_follows_a_mirrors_redirect_within_its_host(hub, tmp_path, monkeypatch, name, absolute):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login someone password else")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    commit = hub.publish(REPO, FILES, token=TOKEN)
    hub.publish("cache/model", FILES, token=TOKEN)
    target = f"{hub.url if absolute else ''}/cache/model/resolve/{commit}/{name}"
    hub.fault(REPO, "status", code=307, method="GET", match=f"{name}$", headers={"Location": target})
    assert read(cached_file(REPO, name, token=TOKEN)) == FILES[name]
    assert hub.requests("cache/model")[0].status in (200, 302)


def test_a_token_does_not_follow_a_redirect_to_another_host(hub):
    commit = hub.publish(REPO, FILES, token=TOKEN)
    with StandinHub() as other:
        other.publish(REPO, FILES)
        hub.fault(REPO, "status", code=307, headers={"Location": f"{other.url}/{REPO}/resolve/{commit}/config.json"})
        assert read(cached_file(REPO, "config.json", token=TOKEN)) == FILES["config.json"]
        assert {request.headers["Authorization"] for request in other.requests()} == {None}


def test_a_download_patches_nothing_in_huggingface_hub(hub, commit):
    code = """
from huggingface_hub import file_download
before = dict(vars(file_download))
cached_file(*sys.argv[1:])
print([name for name, value in before.items() if getattr(file_download, name) is not value])
"""
    assert finish(start(NO_FLOCK + code, REPO, WEIGHTS)) == "[]"


def test_a_file_too_large_for_plain_http_says_what_it_needs(hub, commit, setting):
    hub.xet = True
    setting("HF_HUB_DISABLE_XET", True)
    setting("MAX_HTTP_DOWNLOAD_SIZE", 1000)
    with pytest.raises(HubError, match="only over Xet"):
        cached_file(REPO, WEIGHTS)
