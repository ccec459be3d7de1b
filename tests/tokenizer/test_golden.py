"""Each printout against its file in `golden/`."""

import pickle
from pathlib import Path

import pytest

from tests.support.models import tiny_llama
from tests.support.tokenizers import word_tokenizer
from toolkit.tokenizer import add_tokens, show_tokens

HERE = Path(__file__).parent
IDS = [*range(2, 50), 1, 0, 7, 200, 1]
LABELS = [-100] * 30 + [*range(32, 50), 1, 9, -100, -100, 1]


def added(tokens_held=100):
    return add_tokens(["<box>", "</box>", "w7"], word_tokenizer(tokens_held), tiny_llama(num_hidden_layers=0))


def view(labels=LABELS):
    return show_tokens(word_tokenizer(), IDS, labels)


PRINTOUTS = {
    "added_with_growth": added,
    "added_in_spare_rows": lambda: added(90),
    "view": view,
    "view_without_labels": lambda: view(None),
    "view_all_masked": lambda: view([-100] * len(IDS)),
    "view_all_trained": lambda: view(IDS),
    "view_in_a_notebook": lambda: show_tokens(word_tokenizer(), [5, 0, 1], [-100, 9, 1])._repr_html_(),
}
RESULTS = {"AddedTokens": added, "TokenView": view}


def printed(name):
    return f"{PRINTOUTS[name]()}\n"


@pytest.mark.parametrize("name", PRINTOUTS)
def test_printouts(name):
    assert printed(name) == (HERE / f"golden/{name}.txt").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", RESULTS)
def test_results_survive_pickling(name):
    result = RESULTS[name]()
    loaded = pickle.loads(pickle.dumps(result))
    assert loaded == result
    assert (str(loaded), loaded.to_dict()) == (str(result), result.to_dict())
