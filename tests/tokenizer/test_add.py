import copy
import functools
import json

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.interrupts import assert_all_or_nothing
from tests.support.models import loss_of, tiny_llama
from tests.support.quantised import bitsandbytes_llama, with_lora
from tests.support.tokenizers import word_tokenizer
from toolkit.errors import UnsupportedModelError
from toolkit.tokenizer import _config_sizes, add_tokens
from toolkit.tokenizer import smart_tokenizer_and_embedding_resize as smart_resize
from toolkit.tokenizer._tables import TokenTables

ROWS = 100
ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}


def build(auto_class, family, **options):
    config = transformers.AutoConfig.for_model(family, **options)
    return getattr(transformers, auto_class).from_config(config)


def flan_t5():
    """As it loads: the checkpoint has its own head, whatever the config says."""
    model = build("AutoModelForSeq2SeqLM", "t5", vocab_size=ROWS, tie_word_embeddings=False, **T5)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    return model


def llava():
    text = {"model_type": "llama", "vocab_size": ROWS, **ENCODER}
    vision = {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, **ENCODER}
    return build("AutoModelForImageTextToText", "llava", text_config=text, vision_config=vision, image_token_index=90)


def pair():
    """transformers' own resize refuses these."""
    halves = [transformers.BertConfig(vocab_size=ROWS, **ENCODER) for _ in range(2)]
    return transformers.EncoderDecoderModel(transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*halves))


def t5gemma():
    """Its encoder has a config and an embedding of its own."""
    half = {"vocab_size": ROWS, "num_key_value_heads": 2, "head_dim": 8, **ENCODER}
    return build("AutoModelForSeq2SeqLM", "t5gemma", encoder=dict(half), decoder=dict(half), vocab_size=ROWS)


def xlstm():
    """transformers' own resize raises AttributeError."""
    return build("AutoModelForCausalLM", "xlstm", vocab_size=ROWS, hidden_size=128, num_hidden_layers=1, num_heads=2)


class OlderSignature(transformers.LlamaForCausalLM):
    """As AltCLIP's text model in transformers 4, whose resize raises TypeError for `mean_resizing`."""

    def resize_token_embeddings(self, new_num_tokens=None):
        return super().resize_token_embeddings(new_num_tokens)


class HeadOfAnotherName(transformers.LlamaModel):
    """The inherited `set_output_embeddings` raises AttributeError."""

    def __init__(self, config):
        super().__init__(config)
        self.output = torch.nn.Linear(config.hidden_size, config.vocab_size)

    def get_output_embeddings(self):
        return self.output


MODELS = {
    "untied": tiny_llama,
    "tied": lambda: tiny_llama(tie_word_embeddings=True),
    "bf16": lambda: tiny_llama().to(torch.bfloat16),
    "headless": lambda: tiny_llama().model,
    "classifier": lambda: build("AutoModelForSequenceClassification", "bert", vocab_size=ROWS, **ENCODER),
    "biased_head": lambda: build("AutoModelForCausalLM", "phi", vocab_size=ROWS, **ENCODER),
    "masked_lm": lambda: build("AutoModelForMaskedLM", "bert", vocab_size=ROWS, **ENCODER),
    "bias_beside_head": lambda: build("AutoModelForMaskedLM", "esm", vocab_size=ROWS, pad_token_id=0, **ENCODER),
    "t5": lambda: build("AutoModelForSeq2SeqLM", "t5", vocab_size=ROWS, **T5),
    "flan_t5": flan_t5,
    "bart": lambda: build(
        "AutoModelForSeq2SeqLM", "bart", vocab_size=ROWS, d_model=16, encoder_layers=1, decoder_layers=1
    ),
    "marian": lambda: build(
        "AutoModelForSeq2SeqLM",
        "marian",
        vocab_size=ROWS,
        d_model=16,
        encoder_layers=1,
        decoder_layers=1,
        pad_token_id=0,
        decoder_start_token_id=0,
    ),
    "pair": pair,
    "t5gemma": t5gemma,
    "llava": llava,
    "xlstm": xlstm,
    "older_signature": lambda: OlderSignature(tiny_llama().config),
    "head_of_another_name": lambda: HeadOfAnotherName(tiny_llama().config),
}


def logits(model):
    ids = torch.tensor([[3, 4, 5, 1, 2]])
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model.eval()(input_ids=ids, **decoder)[0]


def ties(model):
    groups = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        groups.setdefault(id(parameter), set()).add(name)
    return sorted(map(sorted, groups.values()))


def state(tokenizer, model):
    weights = {name: "meta" if p.is_meta else p.detach().tolist() for name, p in model.named_parameters()}
    return tokenizer.get_vocab(), tokenizer.all_special_tokens, model.config.to_dict(), weights


@pytest.mark.filterwarnings("ignore:.*names as image_token")
@pytest.mark.parametrize("tokens_held", [ROWS, ROWS - 2, ROWS - 10], ids=["full", "some_spare", "all_spare"])
@pytest.mark.parametrize("kind", MODELS)
def test_new_rows_are_the_mean_and_nothing_else_changes(kind, tokens_held, tmp_path):
    torch.manual_seed(0)
    tokenizer, model = word_tokenizer(tokens_held), MODELS[kind]()
    for name, tensor in model.state_dict().items():
        if name.endswith("bias"):
            tensor.normal_(-0.3)
    model.get_input_embeddings().weight.requires_grad = False
    before, tied = copy.deepcopy(model.state_dict()), ties(model)
    trainable = {name: p.requires_grad for name, p in model.named_parameters()}
    random_state = torch.get_rng_state()

    added = add_tokens(["<a>", "<b>", "<c>"], tokenizer, model)

    new = list(range(tokens_held, tokens_held + 3))
    assert list(added.ids.values()) == new == tokenizer.encode("<a><b><c>")
    assert (added.rows_before, added.rows_after) == (ROWS, max(ROWS, tokens_held + 3))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert ties(model) == tied
    assert {name: p.requires_grad for name, p in model.named_parameters()} == trainable
    for name, tensor in model.state_dict().items():
        old = before[name]
        assert tensor.dtype == old.dtype
        if ROWS not in old.shape:
            assert torch.equal(tensor, old), name
            continue
        tensor, old = tensor.squeeze(), old.squeeze()
        untouched = [row for row in range(ROWS) if row not in new]
        assert torch.equal(tensor[untouched], old[untouched]), name
        mean = old[:tokens_held].double().mean(0).to(old.dtype)
        torch.testing.assert_close(tensor[new], mean.expand(3, *mean.shape), msg=name)

    model.save_pretrained(tmp_path)
    reloaded = type(model).from_pretrained(tmp_path, dtype=model.dtype)
    torch.testing.assert_close(logits(reloaded), logits(model))


def test_a_users_own_vocabulary_sized_tensor_is_refused():
    tokenizer, model = word_tokenizer(), tiny_llama()
    model.second_head = torch.nn.Linear(64, ROWS)
    before = state(tokenizer, model)
    with pytest.raises(UnsupportedModelError, match=r"second_head\.weight has the vocabulary's size"):
        add_tokens("<a>", tokenizer, model)
    assert state(tokenizer, model) == before


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("family", ["bart", "mbart", "m2m_100", "pegasus", "blenderbot", "plbart", "mvp"])
def test_an_encoder_decoder_keeps_its_logits_and_reloads(family, tied, tmp_path):
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    model = build("AutoModelForSeq2SeqLM", family, vocab_size=ROWS, tie_word_embeddings=tied, **sizes)
    before, tied_before = logits(model), ties(model)
    model.save_pretrained(tmp_path)
    # transformers 4 cannot reload some untied models, with or without new tokens.
    can_reload = torch.allclose(logits(type(model).from_pretrained(tmp_path)), before, atol=1e-5)
    assert can_reload or (transformers.__version__ < "5" and not tied)
    add_tokens("<a>", word_tokenizer(), model)
    assert ties(model) == tied_before
    torch.testing.assert_close(logits(model)[..., :ROWS], before)
    if can_reload:
        model.save_pretrained(tmp_path)
        torch.testing.assert_close(logits(type(model).from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("kind", ["untied", "tied", "biased_head"])
def test_an_earlier_optimizer_trains_the_old_rows_as_it_would_have(kind, steps_before):
    def backward(model):
        ids = torch.tensor([[3, 4, 5, 1, 2]])
        torch.nn.functional.cross_entropy(model(ids).logits[0, :, :ROWS], ids[0]).backward()

    model = MODELS[kind]()
    twin = copy.deepcopy(model)
    for current in model, twin:
        optimizer = torch.optim.AdamW(current.parameters(), eps=1e-4)
        for step in range(4):
            backward(current)
            if step == steps_before and current is model:  # in the middle of gradient accumulation
                add_tokens("<a>", word_tokenizer(), model)
            backward(current)
            optimizer.step()
            optimizer.zero_grad()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours[: len(theirs)], theirs)


def test_factored_optimizer_state_is_refused():
    tokenizer, model = word_tokenizer(), tiny_llama()
    optimizer = torch.optim.Adafactor([model.lm_head.weight])
    loss_of(model).backward()
    optimizer.step()
    before = state(tokenizer, model)
    with pytest.raises(UnsupportedModelError, match="before the first training step"):
        add_tokens("<a>", tokenizer, model)
    assert state(tokenizer, model) == before


def test_ctrl_c_at_any_line_changes_all_or_nothing(monkeypatch):
    """One token goes into a spare row, and the other needs a new one."""
    fresh = word_tokenizer(ROWS - 1), tiny_llama(num_hidden_layers=0)
    loss_of(fresh[1]).backward()
    # This check changes nothing, and would build the same model on the meta device for each of 400 calls.
    shapes = _config_sizes.planned_shapes(TokenTables(fresh[1]), {ROWS: ROWS + 1})
    monkeypatch.setattr(_config_sizes, "planned_shapes", lambda *_: shapes)

    def make():
        tokenizer, model = copy.deepcopy(fresh)
        model.lm_head.weight.grad = fresh[1].lm_head.weight.grad.clone()
        return tokenizer, model

    def observe(tokenizer, model):
        sizes = model.lm_head.out_features, model.lm_head.weight.grad.shape, model.model.vocab_size
        return state(tokenizer, model), model.generation_config.to_dict(), sizes, torch.is_grad_enabled()

    call = functools.partial(smart_resize, {"pad_token": "<pad>", "eos_token": "<end>"})
    assert_all_or_nothing(make, call, observe, r"toolkit.tokenizer._(add|growth|rows)")


def test_a_head_that_only_the_inner_language_model_names():
    config = transformers.BlipConfig(
        text_config={"vocab_size": ROWS, **ENCODER}, vision_config={"image_size": 8, "patch_size": 4, **ENCODER}
    )
    model = transformers.BlipForConditionalGeneration(config)
    model.text_decoder.cls.predictions.bias.data.fill_(-0.25)
    add_tokens("<a>", word_tokenizer(), model)
    assert model.text_decoder.cls.predictions.bias.tolist() == [-0.25] * (ROWS + 1)
    type(model)(model.config).load_state_dict(model.state_dict())


def test_a_tensor_that_the_config_sizes_by_the_vocabulary_but_that_is_no_table():
    tokenizer = word_tokenizer()
    model = build("AutoModelForMaskedLM", "mobilebert", vocab_size=ROWS, embedding_size=8, **ENCODER)
    before = state(tokenizer, model)
    with pytest.raises(UnsupportedModelError, match=r"predictions\.dense\.weight depends on the vocabulary"):
        add_tokens("<a>", tokenizer, model)
    assert state(tokenizer, model) == before


def test_spare_rows_are_used_in_place_and_nothing_shrinks():
    tokenizer, model = word_tokenizer(90), tiny_llama()
    places = [p.data_ptr() for p in model.parameters()]
    assert smart_resize({}, tokenizer, model).rows_after == add_tokens("<a>", tokenizer, model).rows_after == ROWS
    assert [p.data_ptr() for p in model.parameters()] == places


@settings(max_examples=20)
@given(st.integers(90, 105), st.integers(0, 5), st.sampled_from([None, 1, 8, 64]), st.booleans())
def test_every_id_gets_a_row_and_a_second_call_changes_nothing(held, count, multiple, special):
    tokenizer, model = word_tokenizer(held), tiny_llama(num_hidden_layers=0)
    head, tokens = model.lm_head.weight.detach().clone(), [f"<{i}>" for i in range(count)]
    added = add_tokens(tokens, tokenizer, model, special=special, pad_to_multiple_of=multiple)

    expected = next(n for n in range(max(ROWS, held + count), 999) if n % (multiple or 1) == 0)
    assert added.rows_after == len(model.lm_head.weight) == model.config.vocab_size == expected
    started = [*range(min(held, ROWS), held + count), *range(ROWS, expected)]
    torch.testing.assert_close(model.lm_head.weight[started], head[:held].mean(0).expand(len(started), -1))
    assert set(tokens) & set(tokenizer.all_special_tokens) == (set(tokens) if special else set())

    once = state(tokenizer, model)
    assert add_tokens(tokens, tokenizer, model, special=special, pad_to_multiple_of=multiple).ids == added.ids
    assert state(tokenizer, model) == once


def test_padding_rows_cannot_win_even_when_every_logit_is_negative():
    tokenizer, model = word_tokenizer(), MODELS["biased_head"]()
    model.lm_head.bias.data -= 50
    add_tokens("<a>", tokenizer, model, pad_to_multiple_of=64)
    assert logits(model).shape[-1] == 128
    assert logits(model).argmax(-1).max() < ROWS


def test_the_mean_of_many_bf16_rows_is_accumulated_in_float32():
    model = tiny_llama(vocab_size=40_000, num_hidden_layers=0).to(torch.bfloat16)
    model.lm_head.weight.data.fill_(1.0078125)
    add_tokens("<a>", word_tokenizer(40_000), model)
    assert model.lm_head.weight[-1].eq(1.0078125).all()


def test_a_grown_model_trains_though_an_earlier_loss_is_still_held():
    model = tiny_llama()
    earlier = loss_of(model)
    earlier.backward()
    add_tokens("<a>", word_tokenizer(), model)
    loss_of(model).backward()
    assert model.lm_head.weight.grad.shape == model.model.embed_tokens.weight.grad.shape == (ROWS + 1, 64)


def test_descriptions():
    tokenizer, model = word_tokenizer(), MODELS["biased_head"]()
    model.lm_head.bias.data.normal_()
    tables = [model.model.embed_tokens.weight, model.lm_head.weight, model.lm_head.bias]
    before = [table.detach().clone() for table in tables]
    add_tokens({"<a>": "w5 w9 w9", "<b>": None, "w7": "w3"}, tokenizer, model, special=False)
    for table, old in zip([model.model.embed_tokens.weight, *model.lm_head.parameters()], before, strict=True):
        torch.testing.assert_close(table[ROWS], (old[5] + 2 * old[9]) / 3)
        torch.testing.assert_close(table[ROWS + 1], old.mean(0))
        assert torch.equal(table[7], old[7])


def test_earlier_special_tokens_stay_special(tmp_path):
    tokenizer, model = word_tokenizer(), tiny_llama()
    smart_resize({"additional_special_tokens": ["<a>"]}, tokenizer, model)
    smart_resize({"extra_special_tokens": ["<b>", "<b>"], "eos_token": "<end>"}, tokenizer, model)
    add_tokens(["<a>", "plain"], tokenizer, model, special=False)
    tokenizer.save_pretrained(tmp_path)
    for current in (tokenizer, type(tokenizer).from_pretrained(tmp_path)):
        assert sorted(current.all_special_tokens) == ["<a>", "<b>", "<end>", "<eos>", "<unk>"]
        assert current.decode(current.encode("<a><b> plain <eos><end>"), skip_special_tokens=True) == "plain"


def test_roles_reach_every_config():
    tokenizer, model = word_tokenizer(), llava()
    model.generation_config.eos_token_id = [1, 7]
    ids = smart_resize({"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "<end>"}, tokenizer, model).ids
    for config in (model.config, model.config.text_config, model.generation_config):
        assert (config.pad_token_id, config.bos_token_id) == (ids["<pad>"], ids["<s>"])
    assert model.config.text_config.eos_token_id == ids["<end>"]
    assert model.generation_config.eos_token_id == [1, 7, ids["<end>"]]


def test_a_checkpoints_own_ids_stay_and_absent_ones_are_filled():
    tokenizer, model = word_tokenizer(pad_token="w9"), tiny_llama(eos_token_id=5)
    add_tokens("<a>", tokenizer, model)
    assert (model.config.eos_token_id, model.config.pad_token_id) == (5, 9)


def test_the_result():
    added = add_tokens({"<b>", "<a>"}, word_tokenizer(), tiny_llama())
    assert str(added) == "token   id\n<a>    100\n<b>    101\n102 embedding rows, up from 100"
    indices = json.loads(json.dumps(added.to_dict()))["trainable_token_indices"]
    assert indices == {"model.embed_tokens": [100, 101], "lm_head": [100, 101]}


@pytest.mark.parametrize("wrap", [with_lora, torch.compile])
def test_wrappers_that_leave_the_embedding_alone(wrap):
    model = wrap(tiny_llama())
    added = add_tokens("<a>", word_tokenizer(), model)
    assert list(added.trainable_token_indices) == ["model.embed_tokens", "lm_head"]
    assert model.get_output_embeddings().weight.shape[0] == ROWS + 1


def peft_wrapped(**options):
    import peft

    return peft.get_peft_model(tiny_llama(), peft.LoraConfig(**{"target_modules": ["q_proj"]} | options))


def on_meta():
    with torch.device("meta"):
        return tiny_llama()


def quantised_head():
    pytest.importorskip("bitsandbytes")
    return bitsandbytes_llama(load_in_4bit=True, llm_int8_skip_modules=["down_proj"])


@pytest.mark.parametrize("held", [90, ROWS])
@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (on_meta, "load the weights"),
        (quantised_head, "unquantised model"),
        (lambda: peft_wrapped(target_modules=["embed_tokens"]), "then call get_peft_model"),
        (lambda: peft_wrapped(modules_to_save=["lm_head"]), "then call get_peft_model"),
        (lambda: peft_wrapped(trainable_token_indices=[5]), "then call get_peft_model"),
        (lambda: build("AutoModelForMaskedLM", "roberta", vocab_size=ROWS, **ENCODER), "keep its own pad token"),
        (lambda: build("AutoModel", "vit", **ENCODER), "no token embedding"),
    ],
)
def test_a_refusal_changes_nothing(make, advice, held, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    tokenizer, model = word_tokenizer(held), make()
    before = state(tokenizer, model)
    with pytest.raises(UnsupportedModelError, match=advice):
        smart_resize({"pad_token": "<pad>"}, tokenizer, model)
    assert state(tokenizer, model) == before


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda *pair: add_tokens(["<a>", ""], *pair), ValueError, "empty string"),
        (lambda *pair: add_tokens(["<a>", 3], *pair), TypeError, "got 3"),
        (lambda *pair: add_tokens({"<a>": " "}, *pair), ValueError, "has no tokens"),
        (lambda *pair: add_tokens({"pad_token": "<pad>"}, *pair), ValueError, "is a role"),
        (lambda *pair: add_tokens("<a>", *pair, pad_to_multiple_of=0), ValueError, "positive integer"),
        (lambda *pair: add_tokens("<a>", *reversed(pair)), TypeError, "expected a transformers tokenizer"),
        (lambda *pair: smart_resize({"pad_token": "<pad>", "pad": "<p>"}, *pair), ValueError, "'pad' is not a role"),
        (lambda *pair: smart_resize(["<a>"], *pair), TypeError, "add_tokens takes a list"),
    ],
)
def test_bad_arguments_change_nothing(call, error, message):
    pair = word_tokenizer(), tiny_llama(num_hidden_layers=0)
    before = state(*pair)
    with pytest.raises(error, match=message):
        call(*pair)
    assert state(*pair) == before


@pytest.mark.parametrize("kind", ["untied", "tied"])
def test_lora_learns_new_tokens_and_a_small_adapter_reloads(kind, tmp_path):
    import peft

    def base():
        model = tiny_llama(vocab_size=2000, tie_word_embeddings=kind == "tied")
        return model, add_tokens(["<a>", "<b>"], word_tokenizer(2000), model)

    model, added = base()
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], trainable_token_indices=added.trainable_token_indices)
    model = peft.get_peft_model(model, config)
    ids = torch.tensor([[5, 2000], [6, 2001]])
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.02)
    for _ in range(25):
        optimizer.zero_grad()
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
    assert model(ids).logits[:, 0].argmax(-1).tolist() == [2000, 2001]

    model.save_pretrained(tmp_path, save_embedding_layers=False)
    assert (tmp_path / "adapter_model.safetensors").stat().st_size < 2000 * 64 * 4 / 50
    torch.testing.assert_close(peft.PeftModel.from_pretrained(base()[0], tmp_path)(ids).logits, model(ids).logits)


@pytest.mark.download("google-t5/t5-small")
def test_t5_small_keeps_its_padded_matrix():
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    mean = model.shared.weight[:32100].double().mean(0).float()
    added = add_tokens("<box>", tokenizer, model)
    assert (added.ids, added.rows_after) == ({"<box>": 32100}, 32128)
    assert "<extra_id_0>" in tokenizer.all_special_tokens
    torch.testing.assert_close(model.shared.weight[32100], mean, atol=1e-4, rtol=1e-5)


@pytest.mark.download("distilbert/distilbert-base-uncased")
def test_distilberts_new_bias_is_the_mean():
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilbert-base-uncased")
    model = transformers.AutoModelForMaskedLM.from_pretrained("distilbert/distilbert-base-uncased")
    mean = model.vocab_projector.bias.mean().item()
    index = add_tokens("ReLU6", tokenizer, model, special=False).ids["ReLU6"]
    assert tokenizer.encode("relu6", add_special_tokens=False) == [index]
    assert model.vocab_projector.bias[index].item() == pytest.approx(mean, abs=1e-5)
