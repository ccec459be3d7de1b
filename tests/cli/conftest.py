import importlib.util

import pytest

from tests.hub.conftest import hub, only_loopback  # noqa: F401
from toolkit.__main__ import main


@pytest.fixture
def run(capfd):
    def run(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capfd.readouterr()

    return run


@pytest.fixture(autouse=True, scope="module")
def _imported_already():
    """`params` prints a note if it has to import transformers, and importing bitsandbytes may call the real Hub."""
    for name in filter(importlib.util.find_spec, ["transformers", "bitsandbytes"]):
        importlib.import_module(name)
