"""Answers that look complete and are not: bodies without a length, shards of two saves, and short lists of files."""

import json
import random
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import huggingface_hub
import pytest

from tests.hub.samples import INDEX, REPO, bodies, read, shard, sharded
from toolkit.errors import CorruptFileError, HubError, UnreachableError
from toolkit.hub import cached_file, download_url, load_checkpoint, open_checkpoint, read_headers

TEXT = json.dumps({"a": [1.5, True, None, {"é": 'x"]}'}], "b": -2e10}, ensure_ascii=False).encode()
NO_VALIDATOR = {"kind": "headers", "set": {"ETag": None}}


@pytest.fixture
def serve_without_length(hub):
    """Serves the given bodies in turn, and the last for ever, each ended by closing the connection."""
    answers = []

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *args):
            pass

        def do_GET(self):
            answer = answers.pop(0) if len(answers) > 1 else answers[0]
            self.send_response(answer if isinstance(answer, int) else 200)
            self.end_headers()
            self.wfile.write(b"" if isinstance(answer, int) else answer)

    def serve(name, *given):
        answers[:] = given
        return f"http://127.0.0.1:{server.server_port}/{name}"

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield serve
        server.shutdown()


@pytest.mark.parametrize("cuts", [[], [0], [12], [12, 5], [None, 12]], ids=str)
def test_a_body_without_a_length_is_confirmed(serve_without_length, cuts):
    assert read(download_url(serve_without_length("a.csv", *(TEXT[:cut] for cut in cuts), TEXT))) == TEXT


def test_a_body_that_is_cut_each_time_is_never_cached(serve_without_length):
    with pytest.raises(CorruptFileError, match="gives no length"):
        download_url(serve_without_length("a.csv", *(TEXT[:cut] for cut in range(1, 20))))


def test_a_link_that_works_once_is_kept_with_a_warning(serve_without_length):
    with pytest.warns(UserWarning, match="may be incomplete"):
        assert read(download_url(serve_without_length("a.csv", TEXT, 410))) == TEXT


def test_json_that_ends_early_is_refused_wherever_it_ends(serve_without_length):
    for cut in range(1, len(TEXT)):
        with pytest.raises(CorruptFileError, match="is truncated"):
            download_url(serve_without_length("a.json", TEXT[:cut]))
    for number, other in enumerate([TEXT, TEXT + b"\n" + TEXT, b'{"a": 1,}', b"// note\n{}", b'{"a": "\xe9"}']):
        assert read(download_url(serve_without_length(f"{number}.json", other))) == other


def saves_in(tensors):
    """Which values of `sharded(value=...)` these tensors come from."""
    return {int(tensor.flat[0]) - int(name.split(".")[1]) for name, tensor in tensors.items()}


@pytest.mark.parametrize("seed", range(8))
def test_no_history_of_saves_and_loads_mixes_two_saves(hub, seed):
    draw, prefix = random.Random(seed), hub.prefix(REPO)
    hub.publish(REPO, sharded())
    if seed % 2:
        hub.fault(REPO, **NO_VALIDATOR)
    for step in range(1, 12):
        if draw.random() < 0.5:
            hub.publish(REPO, sharded(count=draw.choice([3, 3, 4]), value=10 * step))
        names = [f"layer.{n}.bias" for n in draw.sample([1, 2, 3], draw.choice([1, 2]))]
        assert len(saves_in(load_checkpoint(prefix, "numpy", names=names))) == 1
        try:
            assert len(saves_in(load_checkpoint(prefix, "numpy", local_files_only=True))) == 1
        except UnreachableError:  # some shards are not cached
            continue
    assert len(saves_in(load_checkpoint(prefix, "numpy"))) == 1
    hub.requests(clear=True)
    assert len(saves_in(load_checkpoint(prefix, "numpy"))) == 1
    assert not hub.requests()


def test_shards_that_were_fetched_one_by_one_are_checked(hub):
    for value, name in enumerate([INDEX, shard(1), shard(2), shard(3)]):
        hub.publish(REPO, sharded(value=value))
        cached_file(hub.prefix(REPO), name)
    hub.requests(clear=True)
    assert saves_in(load_checkpoint(hub.prefix(REPO), "numpy")) == {3}
    assert [request.sent for request in bodies(hub, shard(3))] == [1]  # the one that was current


def test_a_save_after_opening_is_an_error(hub):
    hub.publish(REPO, sharded())
    tensors = open_checkpoint(hub.prefix(REPO), "numpy")
    assert tensors["layer.1.bias"][0] == 1
    hub.publish(REPO, sharded(value=10))
    with pytest.raises(HubError, match="was replaced after its checkpoint was opened"):
        tensors["layer.2.bias"]


@pytest.mark.parametrize("code", [403, 404, 503])
def test_cached_shards_outlast_their_server(hub, code):
    hub.publish(REPO, sharded())
    load_checkpoint(hub.prefix(REPO), "numpy", names=["layer.1.bias"])
    hub.fault(REPO, "status", code=code, match="index")
    with pytest.warns(UserWarning, match="cached copy"):
        assert saves_in(load_checkpoint(hub.prefix(REPO), "numpy", names=["layer.1.bias"])) == {0}
    with pytest.warns(UserWarning, match="cached copy"), pytest.raises(HubError):
        load_checkpoint(hub.prefix(REPO), "numpy")


def test_records_without_a_version_stay_in_use(hub, tmp_path):
    hub.publish(REPO, sharded())
    load_checkpoint(hub.prefix(REPO), "numpy", cache_dir=tmp_path)
    for path in Path(tmp_path, "urls-v1").glob("*.version.json"):
        path.unlink()
    hub.requests(clear=True)
    assert saves_in(load_checkpoint(hub.prefix(REPO), "numpy", cache_dir=tmp_path)) == {0}
    assert not hub.requests()


@pytest.mark.parametrize("page_size", [2, 1000])
@pytest.mark.parametrize("most_siblings", [0, 1, 3])
@pytest.mark.parametrize("name", ["model.safetensors", "unusual.safetensors"])
def test_a_short_list_of_siblings_hides_no_file(hub, name, most_siblings, page_size):
    files = {f"logs/{number}.txt": b"x" for number in range(5)} | {name: sharded()[shard(2)]}
    if name == "model.safetensors":
        files["adapter_model.safetensors"] = sharded()[shard(1)]
    hub.publish(REPO, files)
    hub.most_siblings, hub.page_size = most_siblings, page_size
    assert set(huggingface_hub.list_repo_files(REPO)) == files.keys()  # the stand-in pages as the Hub does
    assert set(read_headers(REPO)) == {"layer.2.weight", "layer.2.bias"}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_data_files_of_a_distributed_checkpoint_are_of_one_save(hub, tmp_path):
    import torch
    import torch.distributed.checkpoint as dcp

    for value, names in (1.0, ["a"]), (2.0, ["a", "b"]):
        writer = dcp.FileSystemWriter(tmp_path / str(value), single_file_per_rank=False)
        dcp.save({name: torch.tensor([value]) for name in "ab"}, storage_writer=writer)
        hub.publish(REPO, tmp_path / str(value))
        loaded = load_checkpoint(hub.prefix(REPO), filename=".metadata", names=names)
        assert [tensor.item() for tensor in loaded.values()] == [value] * len(names)
