"""Adding tokens on two real ranks, against the same call on an unsharded model."""

import pytest
import torch

from tests.support import backends
from tests.support.models import loss_of, tiny_llama
from tests.support.ranks import run_ranks
from tests.support.tokenizers import word_tokenizer
from toolkit.errors import UnsupportedModelError
from toolkit.tokenizer import add_tokens

WRAPPED = ["ddp", "fsdp1", "fsdp1_orig", "fsdp2", "zero2", "zero3"]
PARTITIONED = [(source, tied) for source in ("zero_init", "from_pretrained") for tied in (False, True)]
TOKENS = {"<a>": None, "<b>": "w3 w77"}


def logits(model):
    with torch.no_grad():
        return model(input_ids=torch.tensor([[3, 90, 91, 99]])).logits


def partitioned(source, tied, folder):
    if source == "from_pretrained":
        from transformers import AutoModelForCausalLM
        from transformers.integrations import HfDeepSpeedConfig

        config = HfDeepSpeedConfig(backends.zero_config(3) | {"train_batch_size": 4})
        return AutoModelForCausalLM.from_pretrained(folder / str(tied)), config  # ZeRO-3 is on while `config` lives
    model = tiny_llama(tie_word_embeddings=tied)
    backends.zero_init(model)
    return model, None


def on_each_rank(folder):
    seen = {}
    for backend in filter(backends.is_available, WRAPPED):
        tokenizer, model = word_tokenizer(), backends.wrap(backend, tiny_llama())
        with pytest.raises(UnsupportedModelError) as refusal:
            add_tokens(TOKENS, tokenizer, model)
        if backend == "ddp":
            with pytest.raises(UnsupportedModelError):
                add_tokens(TOKENS, tokenizer, model.module)
        logits(model)  # FSDP2 stays unsharded after a forward
        add_tokens(TOKENS, word_tokenizer(90), model)
        if backend.startswith("zero"):  # a step rewrites the weights from their master copy
            model.optimizer.param_groups[0]["lr"] = 0
            model.backward(loss_of(model))
            model.step()
        seen[backend] = str(refusal.value), len(tokenizer), logits(model)
    for source, tied in PARTITIONED if backends.is_available("zero3") else ():
        model, config = partitioned(source, tied, folder)
        embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
        add_tokens(TOKENS, word_tokenizer(), model, pad_to_multiple_of=8)
        assert head is model.lm_head.weight
        seen[source, tied] = embedding is head, embedding.numel() + head.numel(), logits(backends.wrap("zero3", model))
        del config
    return seen


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for tied in (False, True):
        tiny_llama(tie_word_embeddings=tied).save_pretrained(folder / str(tied))
    return run_ranks(on_each_rank, folder)


@pytest.mark.parametrize("backend", WRAPPED)
def test_a_wrapped_model_uses_spare_rows_but_cannot_grow(ranks, backend):
    if not backends.is_available(backend):
        pytest.skip(backends.UNAVAILABLE)
    add_tokens(TOKENS, word_tokenizer(90), reference := tiny_llama())
    for refusal, tokens_held, result in (rank[backend] for rank in ranks):
        assert "add the tokens first, then apply FSDP" in refusal
        assert tokens_held == 100
        torch.testing.assert_close(result, logits(reference))


@pytest.mark.skipif(not backends.is_available("zero3"), reason="needs DeepSpeed")
@pytest.mark.parametrize(("source", "tied"), PARTITIONED)
def test_a_zero3_model_grows_and_stays_partitioned(ranks, source, tied):
    add_tokens(TOKENS, word_tokenizer(), reference := tiny_llama(tie_word_embeddings=tied), pad_to_multiple_of=8)
    first, second = (rank[source, tied] for rank in ranks)
    assert first[:2] == second[:2] == (tied, 0)
    assert torch.equal(first[2], second[2])
    torch.testing.assert_close(first[2], logits(reference))
