"""Adding tokens and decoding, beside transformers' own calls."""

import functools
import itertools

import tiktoken
import torch
import transformers

from benchmarks.harness import growth, race
from tests.support.models import tiny_llama
from tests.support.tokenizers import word_tokenizer
from toolkit._base.text import format_bytes
from toolkit.tokenizer import add_tokens, decode_generate_ids, encode_chat

NEW_TOKENS = (f"<new{index}>" for index in itertools.count())


def adders(rows):
    """Two calls that each add one more token to the same tied bf16 model."""
    tokenizer = word_tokenizer(rows)
    model = tiny_llama(vocab_size=rows, hidden_size=1024, num_hidden_layers=0, tie_word_embeddings=True).bfloat16()

    def theirs():
        tokenizer.add_tokens([next(NEW_TOKENS)], special_tokens=True)
        model.resize_token_embeddings(len(tokenizer))

    return {"add_tokens": lambda: add_tokens(next(NEW_TOKENS), tokenizer, model), "resize_token_embeddings": theirs}


def chat_of(rounds, words=40):
    turns = [("user", "Where is the ship now? "), ("assistant", "It lies off the coast. ")]
    return [{"role": role, "content": text * (words // 5)} for _ in range(rounds) for role, text in turns]


def race_chats():
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    for rounds, words in (1, 5), (4, 5), (4, 40), (64, 40):
        chat = chat_of(rounds, words)
        race(
            f"A chat of {rounds} rounds, {words} words a message",
            {
                "encode_chat": functools.partial(encode_chat, tokenizer, chat),
                "apply_chat_template": functools.partial(tokenizer.apply_chat_template, chat, tokenize=True),
            },
            repeat=20,
        )
    growth("encode_chat, rounds", lambda rounds: functools.partial(encode_chat, tokenizer, chat_of(rounds)), 64)


def race_tiktoken(tokenizer, ids):
    """Each token's bytes are its spelling, which has about the right length and needs no download."""
    ranks = {token.encode(): rank for token, rank in tokenizer.get_vocab().items()}
    encoding = tiktoken.Encoding("gpt2", pat_str=r"\S+", mergeable_ranks=ranks, special_tokens={"<end>": len(ranks)})
    contenders = {
        "decode_generate_ids": lambda: decode_generate_ids(encoding, ids),
        "decode_batch": lambda: encoding.decode_batch(ids.tolist()),
        "decode in a loop": lambda: [encoding.decode(row) for row in ids.tolist()],
    }
    race("Decoding 1024 × 512 ids with tiktoken", contenders)


def main():
    race_chats()
    allowed = format_bytes(1.2 * 150_000 * 1024 * 2)
    race(
        f"One token more in a 150,000 × 1024 bf16 matrix; the goal for memory is {allowed}",
        adders(150_000),
        repeat=2,
        goal=2.5,
    )
    growth("add_tokens, rows", lambda rows: adders(rows)["add_tokens"], 15_000, repeat=2)

    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    ids = torch.randint(len(tokenizer), (1024, 512), generator=torch.Generator().manual_seed(0))
    race(
        "Decoding 1024 × 512 GPT-2 ids",
        {
            "decode_generate_ids": lambda: decode_generate_ids(tokenizer, ids),
            "batch_decode": lambda: tokenizer.batch_decode(ids, skip_special_tokens=True),
        },
        goal=1.4,
    )
    race_tiktoken(tokenizer, ids)
    growth("decode_generate_ids, rows", lambda rows: functools.partial(decode_generate_ids, tokenizer, ids[:rows]), 100)


if __name__ == "__main__":
    main()
