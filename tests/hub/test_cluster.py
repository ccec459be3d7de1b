"""Downloads among nodes whose locks do nothing, jobs that are pre-empted, and users who share a cache."""

import errno
import hashlib
import os
import signal
import stat
import sys
import time

import huggingface_hub
import pytest

from tests.hub.samples import (
    IDLE_LOCKS,
    INTERRUPTIBLE,
    OTHER_NODE,
    READ_ONLY,
    REPO,
    SMALL_DISK,
    bodies,
    finish,
    kill,
    noise,
    partial_bytes,
    partial_files,
    read,
    sharded,
    start,
    together,
    wait_until,
    write,
)
from toolkit.hub import cached_file, download_url, file_lock, get_checkpoint_shard_files
from toolkit.hub._transfer import partial

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses signals, flock and /proc")

DATA = noise(4 * 2**20)
SHA256 = hashlib.sha256(DATA).hexdigest()


@pytest.fixture(params=["url", "url with a hash", "hub"])
def fetch(request, hub):
    """An expression that downloads DATA and gives its path."""
    hub.publish(REPO, {"weights.bin": DATA})
    url = f"{hub.prefix(REPO)}/weights.bin"
    return {
        "url": f"download_url({url!r})",
        "url with a hash": f"download_url({url!r}, sha256={SHA256!r})",
        "hub": f"cached_file({REPO!r}, 'weights.bin')",
    }[request.param]


def run_here(fetch):
    return eval(fetch, {"download_url": download_url, "cached_file": cached_file})


def print_hash(fetch):
    return f"import hashlib; print(hashlib.sha256(open({fetch}, 'rb').read()).hexdigest())"


def stall_after(hub, count):
    """The next transfer gets `count` more bytes, and then waits for ever."""
    hub.clear_faults()
    hub.fault(REPO, "stall", method="GET", at=count, times=1)


def test_with_locks_that_do_nothing_every_caller_gets_the_whole_file(hub, fetch, tmp_path):
    hub.shape(REPO, bandwidth=4e6)
    hub.fault(REPO, "cut", method="GET", at=2**20, times=2)
    assert together(4, IDLE_LOCKS + OTHER_NODE + print_hash(fetch)) == [SHA256] * 4
    assert len(bodies(hub)) > 3  # the writers did overlap
    assert read(run_here(fetch)) == DATA
    assert not partial_files(tmp_path)


@pytest.mark.parametrize("node", ["", OTHER_NODE], ids=["same node", "other nodes"])
def test_a_job_that_is_pre_empted_resumes_and_leaves_nothing(hub, fetch, tmp_path, node):
    impatient = "from toolkit.hub._transfer import partial; partial._HEARTBEAT_TIMEOUT_SECONDS = 0.1\n" if node else ""
    for megabytes in (1, 2, 3):
        stall_after(hub, 2**20)
        job = start(node + impatient + fetch)
        wait_until(lambda: partial_bytes(tmp_path) == megabytes * 2**20)  # noqa: B023
        kill(job)
    assert finish(start(node + impatient + print_hash(fetch))) == SHA256
    assert sum(request.sent for request in hub.requests()) == len(DATA)
    assert not partial_files(tmp_path) + list(tmp_path.rglob("*.validator"))


@pytest.mark.parametrize("node", ["", OTHER_NODE], ids=["same node", "other node"])
def test_a_live_writers_file_is_left_alone(hub, fetch, tmp_path, node):
    stall_after(hub, 2**20)
    writer = start(IDLE_LOCKS + node + print_hash(fetch))
    wait_until(lambda: partial_bytes(tmp_path) == 2**20)
    (theirs,) = partial_files(tmp_path)
    assert read(run_here(fetch)) == DATA
    assert read(theirs) == DATA[: 2**20]
    hub.stalls_end.set()
    assert finish(writer) == SHA256
    assert not partial_files(tmp_path)


def test_a_suspended_writer_that_was_taken_for_dead_harms_nothing(hub, tmp_path, monkeypatch):
    hub.publish(REPO, {"weights.bin": DATA})
    url = f"{hub.prefix(REPO)}/weights.bin"
    stall_after(hub, 2**20)
    writer = start(IDLE_LOCKS + OTHER_NODE + print_hash(f"download_url({url!r})"))
    wait_until(lambda: partial_bytes(tmp_path) == 2**20)
    writer.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(partial, "_HEARTBEAT_TIMEOUT_SECONDS", 1.1)
    path = download_url(url)
    assert hub.requests()[-1].sent == 3 * 2**20
    writer.send_signal(signal.SIGCONT)
    hub.stalls_end.set()
    assert (finish(writer), read(path)) == (SHA256, DATA)


def test_huggingface_hubs_partial_files_are_taken_only_when_old(hub, tmp_path):
    hub.publish(REPO, {"weights.bin": DATA})
    recent, old = f"{SHA256}.0123abcd.incomplete", f"{SHA256}.incomplete"
    blobs = write(tmp_path / "home/hub/models--org--model/blobs", {recent: DATA[:2000], old: DATA[:1000]})
    os.utime(blobs / old, (1, 1))
    assert read(cached_file(REPO, "weights.bin")) == DATA
    assert [request.sent for request in bodies(hub)] == [len(DATA) - 1000]
    assert partial_files(tmp_path) == [blobs / recent]
    os.utime(blobs / recent, (1, 1))
    cached_file(REPO, "weights.bin")
    assert not partial_files(tmp_path)


def test_we_and_huggingface_hub_share_one_download(hub, tmp_path):
    hub.publish(REPO, {"weights.bin": DATA})
    stall_after(hub, 2**20)
    theirs = start(f"import huggingface_hub; print(huggingface_hub.hf_hub_download({REPO!r}, 'weights.bin'))")
    wait_until(lambda: bodies(hub))
    ours = start(f"print(cached_file({REPO!r}, 'weights.bin'))")
    assert "Waiting for another process to download weights.bin" in ours.stderr.readline()
    hub.stalls_end.set()
    assert finish(ours) == finish(theirs)
    assert len(bodies(hub)) == 1
    assert huggingface_hub.scan_cache_dir(huggingface_hub.constants.HF_HUB_CACHE).warnings == []


@pytest.mark.parametrize(
    ("umask", "folder_mode", "expected"),
    [(0o002, 0o755, 0o664), (0o022, 0o755, 0o644), (0o022, 0o2775, 0o664), (0o077, 0o700, 0o600)],
)
def test_lock_files_follow_the_umask_and_the_folder(tmp_path, umask, folder_mode, expected):
    tmp_path.chmod(folder_mode)
    umask_before = os.umask(umask)
    try:
        with file_lock(tmp_path / "lock"):
            assert stat.S_IMODE((tmp_path / "lock").stat().st_mode) == expected
    finally:
        os.umask(umask_before)


@pytest.mark.skipif(os.name != "posix" or os.getuid() != 0, reason="only root can act as two users")
@pytest.mark.parametrize("lock_mode", [None, 0o644], ids=["our lock", "an earlier release's lock"])
def test_a_second_user_finishes_the_first_ones_download(hub, fetch, tmp_path, lock_mode):
    def as_user(uid):
        # What the download imports is loaded first, since Python's own files may be root's alone.
        warm_up = fetch.replace(")", f", cache_dir='warm-{uid}')")
        enter = f"import os; os.chdir({str(tmp_path)!r}); {warm_up}; os.chroot('.'); os.umask(0o002)"
        caches = "from huggingface_hub import constants as c; c.HF_HUB_CACHE = c.HF_ASSETS_CACHE = '/group'"
        return f"{enter}; {caches}; os.setgid(4000); os.setuid({uid}); print(flush=True); input()\n"

    def start_as(uid):
        # A normal exit would load a library for ending threads, which the new root lacks.
        job = start(as_user(uid) + print_hash(fetch) + "; sys.stdout.flush(); os._exit(0)")
        job.stdout.readline()
        return job

    tmp_path.chmod(0o755)
    (group := tmp_path / "group").mkdir()
    os.chown(group, 0, 4000)
    group.chmod(0o2775)
    first = start_as(4001)
    stall_after(hub, 2**20)
    print(file=first.stdin, flush=True)
    wait_until(lambda: partial_bytes(group) == 2**20)
    kill(first)
    os.utime(*partial_files(group), (1, 1))
    for lock in group.rglob("*.lock") if lock_mode else ():
        lock.chmod(lock_mode)
    second = start_as(4002)
    print(file=second.stdin, flush=True)
    assert finish(second) == SHA256
    assert hub.requests()[-1].sent == 3 * 2**20


def test_a_read_only_cache_answers_when_the_branch_has_moved(hub):
    hub.publish(REPO, sharded())
    paths, _ = get_checkpoint_shard_files(REPO)
    hub.publish(REPO, sharded(value=10))
    code = """
print(*get_checkpoint_shard_files(sys.argv[1])[0])
try: cached_file(sys.argv[1], "config.json")
except PermissionError as error: print(type(error).__mro__[1].__name__, error, file=sys.stderr)
"""
    out, err = start(READ_ONLY + code, REPO).communicate()
    assert out.split() == paths
    assert "org/model has a newer commit, but the cache" in err
    assert "is read-only. Using the cached copy" in err
    assert "HubError [Errno 30] Cannot store config.json of org/model in" in err


def test_a_full_disk_is_named_and_not_retried(hub, fetch):
    code = f"try: {fetch}\nexcept OSError as error: print(type(error).__name__, error)"
    assert finish(start(SMALL_DISK + code)).startswith(f"HubError [Errno {errno.EFBIG}] Cannot store ")
    assert len(bodies(hub)) == 1


@pytest.mark.parametrize("source", ["hub", "url"])
@pytest.mark.parametrize(
    "fault",
    [{"kind": "stall", "at": 1000}, {"kind": "hang"}, {"kind": "status", "code": 429, "headers": {"Retry-After": 300}}],
    ids=lambda fault: fault["kind"],
)
def test_ctrl_c_ends_transfers_that_are_stuck(hub, source, fault):
    """Each would otherwise go on for a minute or more."""
    hub.publish(REPO, sharded(width=100_000))
    hub.fault(REPO, method="GET", match="cdn.*-of-", **fault)
    patient = "import os; os.environ['HF_HUB_DOWNLOAD_TIMEOUT'] = '300'\n"
    place = REPO if source == "hub" else hub.prefix(REPO)
    job = start(INTERRUPTIBLE + patient + "get_checkpoint_shard_files(sys.argv[1])", place)
    wait_until(lambda: sum("cdn" in request.path and "-of-" in request.path for request in hub.requests()) >= 3)
    time.sleep(0.1)
    job.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in job.communicate(timeout=30)[1]
