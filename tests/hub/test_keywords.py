"""`cached_file` with transformers' keywords, beside transformers' own function."""

import inspect
import io
import itertools
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tqdm import tqdm
from transformers.utils import hub as transformers_hub

from tests.hub.samples import REPO, read
from toolkit.errors import UnreachableError
from toolkit.hub import cached_file

FLAGS = [f"_raise_exceptions_for_{kind}" for kind in ("missing_entries", "connection_errors", "gated_repo")]


def outcome(function, *args, **options):
    try:
        path = function(*args, **options)
    except OSError:
        return "error"
    return path and read(path)


def downloads(hub):
    return [request for request in hub.requests(clear=True) if request.method == "GET" and "/api/" not in request.path]


def test_every_keyword_of_transformers_is_taken():
    theirs = set(inspect.signature(transformers_hub.cached_files).parameters) - {"filenames", "deprecated_kwargs"}
    assert theirs <= set(inspect.signature(cached_file).parameters)


@pytest.mark.parametrize("offline", [False, True])
def test_each_flag_hides_what_it_hides_in_transformers(hub, tmp_path, offline):
    hub.publish(REPO, {"a.txt": b"a", "b.txt": b"b"})
    hub.publish("org/gated", {"a.txt": b"a"}, token="hf_secret")
    files = [(REPO, "a.txt"), (REPO, "b.txt"), (REPO, "absent"), ("org/gated", "a.txt"), ("org/typo", "a.txt")]
    results = []
    for function in (cached_file, transformers_hub.cached_file):
        cache = tmp_path / function.__module__
        function(REPO, "a.txt", cache_dir=cache)
        results.append(
            {
                (*file, flag): outcome(function, *file, cache_dir=cache, local_files_only=offline, **{flag: False})
                for file, flag in itertools.product(files, FLAGS)
            }
        )
    assert results[0] == results[1]


def test_an_outage_is_not_taken_for_an_absent_file(hub):
    hub.publish(REPO, {"a.txt": b"a"})
    hub.fault(REPO, "status", code=503)
    with pytest.raises(UnreachableError):
        cached_file(REPO, "a.txt", _raise_exceptions_for_missing_entries=False)


@pytest.mark.parametrize("is_url", [False, True])
def test_force_download_replaces_the_copy_or_fails_and_keeps_it(hub, is_url):
    hub.publish(REPO, {"a.json": b"{}"})
    source = hub.prefix(REPO) if is_url else REPO
    path = Path(cached_file(source, "a.json"))
    downloads(hub)
    assert cached_file(source, "a.json", force_download=True) == str(path)
    assert len(downloads(hub)) == 1
    path.write_bytes(b'{"edited": 1}')
    assert read(cached_file(source, "a.json", force_download=True)) == b"{}"
    assert [copy.read_bytes() for copy in path.parents[2].rglob("*-a.json")] == [b'{"edited": 1}']
    hub.fault(REPO, "status", code=503)
    with pytest.raises(UnreachableError):
        cached_file(source, "a.json", force_download=True)
    assert read(cached_file(source, "a.json", local_files_only=True)) == b"{}"


def test_the_other_keywords_do_what_they_say(hub):
    first = hub.publish(REPO, {"a.txt": b"first"}, token="hf_secret")
    hub.publish(REPO, {"a.txt": b"second"}, token="hf_secret")
    bars = []

    class Bar(tqdm):
        def __init__(self, **options):
            super().__init__(file=io.StringIO(), **options)
            bars.append(self)

    options = {"use_auth_token": "hf_secret", "user_agent": {"job": 7}, "tqdm_class": Bar, "resume_download": True}
    assert read(cached_file(REPO, "a.txt", _commit_hash=first, proxies=None, **options)) == b"first"
    assert all(request.headers["User-Agent"].endswith("; job/7") for request in hub.requests(clear=True))
    assert [bar.n for bar in bars] == [5]
    path = cached_file(REPO, "a.txt", repo_type="dataset", token="hf_secret")
    assert all(request.path.startswith("/datasets/") for request in hub.requests())
    assert path == hf_hub_download(REPO, "a.txt", repo_type="dataset", local_files_only=True)
    with pytest.warns(UserWarning, match="always resumes"):
        cached_file(REPO, "a.txt", token="hf_secret", resume_download=False)


@pytest.mark.parametrize(
    ("is_url", "options"),
    [
        (False, {"proxies": {"https": "http://127.0.0.1:1"}}),
        (False, {"repo_type": "models"}),
        (False, {"use_auth_token": "a", "token": "b"}),
        (False, {"force_download": True, "local_files_only": True}),
        (False, {"force_download": True, "from_aistudio": True}),
        (True, {"force_download": True, "local_files_only": True}),
        (True, {"repo_type": "dataset"}),
        (True, {"user_agent": "mine"}),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(hub, is_url, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        cached_file(hub.prefix(REPO) if is_url else REPO, "a.txt", **options)
    assert not hub.requests()
