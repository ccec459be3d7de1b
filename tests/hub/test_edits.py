"""A cached file that the user has edited is never lost."""

import logging
from pathlib import Path

import pytest

from toolkit.__main__ import main
from toolkit.hub import cached_file, download_url

REPO = "org/edited"
FILES = {"config.json": b'{"model_type": "llama"}', "code.py": b"size = 1\n"}
EDITED = b'{"model_type": "llama", "num_hidden_layers": 1}'


def in_place(path, data):
    path.write_bytes(data)


def as_a_new_file(path, data):
    path.unlink()
    path.write_bytes(data)


def kept_copy(caplog):
    (message,) = [record.getMessage() for record in caplog.records if "A copy is kept" in record.getMessage()]
    return Path(message.partition("kept as ")[2]).read_bytes()


@pytest.mark.parametrize("save", [in_place, as_a_new_file])
def test_an_edited_config_stays_and_the_advice_restores_it(hub, save):
    hub.publish(REPO, FILES)
    save(path := Path(cached_file(REPO, "config.json")), EDITED)
    with pytest.warns(UserWarning, match="was edited") as seen:
        assert Path(cached_file(REPO, "config.json")).read_bytes() == EDITED
    Path(str(seen[0].message).partition("delete ")[2]).unlink()
    assert (cached_file(REPO, "config.json"), path.read_bytes()) == (str(path), FILES["config.json"])


@pytest.mark.parametrize("save", [in_place, as_a_new_file])
def test_another_file_is_copied_before_it_is_replaced(hub, save, caplog):
    hub.publish(REPO, FILES)
    save(Path(cached_file(REPO, "code.py")), b"size = 22\n")
    assert Path(cached_file(REPO, "code.py")).read_bytes() == FILES["code.py"]
    assert kept_copy(caplog) == b"size = 22\n"


def test_so_is_a_file_from_a_url(hub, caplog):
    hub.publish(REPO, FILES)
    url = f"{hub.prefix(REPO)}/code.py"
    Path(download_url(url)).write_bytes(b"size = 22\n")
    assert Path(download_url(url)).read_bytes() == FILES["code.py"]
    assert kept_copy(caplog) == b"size = 22\n"


def test_the_command_says_so(hub, capsys):
    hub.publish(REPO, FILES)
    Path(cached_file(REPO, "config.json")).write_bytes(EDITED[:-1] + b",}")
    assert main(["flops", REPO, "--seq-len", "8"]) == 0
    assert "A copy is kept as" in capsys.readouterr().err
    assert not logging.getLogger("toolkit.hub").handlers
