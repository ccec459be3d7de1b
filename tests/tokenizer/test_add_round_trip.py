"""Sentences through real tokenizers, after tokens were added."""

import warnings

import pytest
import transformers

from tests.support.models import tiny_llama
from tests.support.tokenizers import trained_tokenizer
from toolkit.tokenizer import add_tokens

GPT2, SMOL, T5 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
BERT = "distilbert/distilbert-base-uncased"
pytestmark = pytest.mark.download(GPT2, SMOL, T5, BERT)


def added(tokenizer, tokens, **options):
    if isinstance(tokenizer, str):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer)
    model = tiny_llama(vocab_size=len(tokenizer), num_hidden_layers=0)
    with warnings.catch_warnings(record=True, action="always") as seen:
        ids = add_tokens(tokens, tokenizer, model, **options).ids
    return tokenizer, ids, [str(warning.message) for warning in seen if warning.filename == __file__]


def round_trip(tokenizer, text):
    return tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True)


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("repo", [GPT2, T5, BERT])
def test_an_existing_word_stays_as_it_is(repo, special):
    text, fresh = "the cat sat on the education mat", transformers.AutoTokenizer.from_pretrained(repo)
    tokenizer, ids, notes = added(repo, ["<box>", "cat"], special=special)
    assert tokenizer.encode(text) == fresh.encode(text)
    assert round_trip(tokenizer, text) == text
    assert tokenizer.decode([ids["cat"]]).strip() == "cat"
    assert any("already has 'cat'" in note for note in notes) == special


@pytest.mark.parametrize("repo", [GPT2, SMOL, T5, BERT])
def test_markup_gets_no_warning(repo):
    tokenizer, ids, notes = added(repo, ["<box>", "[unused1]", "<|名|>"])
    assert not notes
    assert set(ids.values()) <= set(tokenizer.encode("a<box>[unused1] <|名|>"))


def test_a_letter_that_is_spelt_like_a_byte():
    tokenizer, ids, notes = added(SMOL, "é", special=False)
    assert ([ids["é"]], notes) == (tokenizer.encode("é"), [])
    assert round_trip(tokenizer, "un café") == "un café"
    with pytest.raises(ValueError, match=r"'ÿ' cannot be added: .* raw bytes"):
        added(GPT2, "ÿ", special=False)


@pytest.mark.parametrize("source", [GPT2, SMOL, "BPE"])
def test_an_accented_word_decodes_and_a_warning_says_whether_that_survives_saving(source, tmp_path):
    text = "Zur Prüfung (Größe) in 東京 über Prüfungen"
    tokenizer = trained_tokenizer(source) if source == "BPE" else source
    tokenizer, ids, notes = added(tokenizer, ["Prüfung", "Größe", "東京"], special=False)
    assert set(ids.values()) <= set(tokenizer.encode(text))
    assert round_trip(tokenizer, text) == text
    tokenizer.save_pretrained(tmp_path)
    survives = round_trip(type(tokenizer).from_pretrained(tmp_path), text) == text
    assert ["saved and loaded" in note for note in notes] == ([] if survives else [True])


def test_t5_keeps_the_space_before_a_new_word_and_says_what_still_breaks(tmp_path):
    text = "We met Zorblat Quix today."
    tokenizer, _, (note, *on_reload) = added(T5, ["Zorblat", "Quix"], special=False)
    assert round_trip(tokenizer, text) == text
    assert repr(round_trip(tokenizer, "so (Zorblat) is Zorblat, then")) in note
    tokenizer.save_pretrained(tmp_path)
    sentence = "we met Zorblat Zorblat today"
    reloaded = round_trip(type(tokenizer).from_pretrained(tmp_path), sentence)
    warned = [f"{reloaded!r} once it is saved" in note for note in on_reload]
    assert warned == ([] if reloaded == sentence else [True])


def test_a_special_token_that_is_part_of_known_words_gets_a_warning():
    tokenizer, _, (note,) = added(GPT2, "ucati")
    word = note.split("decodes '")[1].split("'")[0]
    assert "ucati" in word
    assert f"as {round_trip(tokenizer, word)!r}" in note
