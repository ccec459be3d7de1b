"""tiktoken's encodings and bare `tokenizers.Tokenizer`s, against their own decoding."""

import copy

import numpy as np
import pytest
import tiktoken
import tokenizers
import torch

from tests.support.tokenizers import trained_tokenizer
from toolkit.tokenizer import decode_generate_ids, encode_chat, post_process_generate_ids, show_tokens

TEXT = "the cat 猫🐈 é<|endoftext|> 日本 the"
END, BOX = 270, 275


def encoding_with(special):
    """Bytes and a few merges, one of them across a character's border. As in cl100k_base, some ids are unused."""
    merges = [b"th", b"the", b" c", b"at", b" cat", b"\xe7\x8c", b"\xab\xf0"]
    ranks = {piece: rank for rank, piece in enumerate([*(bytes([byte]) for byte in range(256)), *merges])}
    return tiktoken.Encoding("test", pat_str=r" ?\S+|\s+", mergeable_ranks=ranks, special_tokens=special)


@pytest.fixture(scope="module")
def encoding():
    return encoding_with({"<|endoftext|>": END, "<box>": BOX})


@pytest.fixture(scope="module", params=["BPE", "WordPiece", "Unigram"])
def wrapped(request):
    return trained_tokenizer(request.param, clean_up_tokenization_spaces=False)


@pytest.mark.parametrize("skip", [False, True])
def test_tiktoken_decodes_as_it_does_itself(encoding, skip):
    rows = np.random.default_rng(0).choice([*range(263), *[END, BOX, -100] * 9], (40, 12))
    dropped = (-100, END, BOX) if skip else (-100,)
    expected = encoding.decode_batch([[token for token in row if token not in dropped] for row in rows.tolist()])
    assert decode_generate_ids(encoding, torch.tensor(rows), skip_special_tokens=skip) == expected


def test_tiktokens_special_and_unused_ids(encoding):
    ids = encoding.encode("the<box>猫<|endoftext|>junk", allowed_special="all")
    assert decode_generate_ids(encoding, ids, keep="<box>", stop_at_eos=True) == "the<box>猫"
    assert decode_generate_ids(encoding, ids, stop_at_eos="<box>") == "the"
    assert post_process_generate_ids(encoding, [-100, 5]) == [END, 5]
    with pytest.warns(UserWarning, match="265, 271, 300"):
        assert decode_generate_ids(encoding, [97, 265, END, 271, 300, 2**40]) == "a"
    assert show_tokens(encoding, [97, 265, 2**40], [231, -100, -100]).targets[0] == r"\xe7"


def test_tiktokens_split_characters_are_shown_whole(encoding):
    ids = encoding.encode(TEXT, allowed_special="all")
    view = show_tokens(encoding, ids)
    assert "".join(view.tokens) == TEXT
    assert view.special == tuple(token == END for token in ids)
    assert "│the│ cat│ │猫│🐈│ │é│«<|endoftext|>»│" in str(view)


def test_several_end_tokens_need_a_choice():
    chat = encoding_with({"<|endoftext|>": END, "<|im_end|>": BOX})
    with pytest.raises(ValueError, match=r"im_end.*name the one to stop at"):
        decode_generate_ids(chat, [97, BOX, 98], stop_at_eos=True)
    assert decode_generate_ids(chat, [97, BOX, 98], stop_at_eos="<|im_end|>") == "a"


@pytest.mark.parametrize("skip", [False, True])
def test_a_bare_tokenizer_decodes_as_it_does_itself(wrapped, skip):
    bare = wrapped.backend_tokenizer
    rows = np.random.default_rng(0).integers(-3, len(wrapped), (40, 12))
    expected = bare.decode_batch([row[row >= 0].tolist() for row in rows], skip_special_tokens=skip)
    assert decode_generate_ids(bare, rows, skip_special_tokens=skip) == expected
    for row in np.abs(rows):
        assert show_tokens(bare, row) == show_tokens(wrapped, row)


def test_a_bare_tokenizers_bytes_and_special_tokens():
    bare = tokenizers.ByteLevelBPETokenizer()
    bare.train_from_iterator(["the cat"], special_tokens=["<s>", "<|endoftext|>", "<fill>"], show_progress=False)
    ids = bare.encode(TEXT).ids
    assert "".join(show_tokens(bare, ids).tokens) == TEXT
    assert decode_generate_ids(bare, ids, stop_at_eos=True) == "the cat 猫🐈 é"
    assert post_process_generate_ids(bare, [-100]) == [1]
    padded = copy.deepcopy(bare)
    padded.enable_padding(pad_id=2, pad_token="<fill>")
    assert post_process_generate_ids(padded, [-100]) == [2]
    with pytest.warns(UserWarning, match="9999"):
        assert decode_generate_ids(bare, [9999]) == ""


def test_what_only_transformers_has_is_refused(encoding):
    with pytest.raises(ValueError, match="only transformers"):
        decode_generate_ids(encoding, [97], clean_up_tokenization_spaces=True)
    with pytest.raises(TypeError, match="expected a transformers tokenizer or processor, got Encoding"):
        encode_chat(encoding, [])
    with pytest.raises(TypeError, match="or a tiktoken encoding, got str"):
        show_tokens("gpt2", [1])
