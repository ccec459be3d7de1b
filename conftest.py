"""Settings for the tests and for the examples in docstrings."""

import functools
import gc
import os

import pytest
from hypothesis import settings

from tests.support.repos import downloads_in

# Test workers and ranks already fill the cores; thread pools on top of them only contend.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("MPLBACKEND", "Agg")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def _spare_the_collector_old_objects():
    """With torch and transformers loaded, a full collection takes a second, and many tests set one off."""
    gc.collect()
    gc.freeze()


@functools.cache
def _why_unavailable(repo):
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    if constants.HF_HUB_OFFLINE:
        return None if try_to_load_from_cache(repo, "config.json") else "offline mode is on and it is not cached"
    try:
        get_hf_file_metadata(hf_hub_url(repo, "config.json"), timeout=10)
    except Exception as error:  # each major release of the client raises another library's errors
        return f"the Hub is out of reach ({type(error).__name__})"
    return None


def pytest_itemcollected(item):
    if isinstance(item, pytest.DoctestItem):
        item.add_marker(downloads_in(item.dtest.docstring))


def pytest_runtest_setup(item):
    if os.environ.get("CI") == "true":
        return  # in CI a download that fails is a failure
    for mark in item.iter_markers("download"):
        for repo in mark.args:
            if reason := _why_unavailable(repo):
                pytest.skip(f"needs {repo}, but {reason}")
