"""Models that give a meaning to the ids past their tokenizer's end, or whose tables differ in length."""

import warnings

import pytest
import torch
import transformers

from tests.support.models import tiny_llama
from tests.support.tokenizers import word_tokenizer
from tests.tokenizer.test_add import ENCODER, ROWS, build, llava, state
from toolkit.errors import UnsupportedModelError
from toolkit.tokenizer import add_tokens
from toolkit.tokenizer import smart_tokenizer_and_embedding_resize as smart_resize

pytestmark = pytest.mark.filterwarnings("error:.*(gets id|Whisper takes|largest id)")

DECODER = {"vocab_size": ROWS, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 1}
DECODER |= ENCODER
GEMMA = DECODER | {"num_hidden_layers": 2, "head_dim": 8, "hidden_size_per_layer_input": 4, "num_kv_shared_layers": 0}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"]}
GEMMA_3N = GEMMA | {"vocab_size_per_layer_input": 80, "laurel_rank": 4, "activation_sparsity_pattern": [0.0, 0.0]}


def needs(name):
    if not hasattr(transformers, name):
        pytest.skip(f"this transformers has no {name}")
    return getattr(transformers, name)


def from_options(name, **options):
    model_class = needs(name)
    return model_class(model_class.config_class(**options))


def gemma3n():
    """The published layout in small: text ids, then those of images, then those of sound."""
    pytest.importorskip("timm")
    vision = {"vocab_offset": 80, "vocab_size": 10, "hidden_size": 16, "architecture": "test_resnet"}
    audio = {"vocab_offset": 90, "vocab_size": 10, "hidden_size": 16, "conf_num_hidden_layers": 1}
    return from_options(
        "Gemma3nForConditionalGeneration", text_config=GEMMA_3N, vision_config=vision, audio_config=audio
    )


def mllama(name="MllamaForConditionalGeneration"):
    """As published: the image token has the first id past the head, and one of eight further embedding rows."""
    text = DECODER | {"num_hidden_layers": 2, "cross_attention_layers": [1], "rope_scaling": {"rope_type": "default"}}
    if name == "MllamaForCausalLM":
        return from_options(name, **text)
    vision = {"hidden_size": 16, "num_hidden_layers": 1, "num_global_layers": 1, "attention_heads": 2}
    vision |= {"intermediate_size": 16, "image_size": 8, "patch_size": 4, "intermediate_layers_indices": [0]}
    return from_options(name, text_config=text, vision_config=vision, image_token_index=ROWS)


def molmo2():
    text = DECODER | {"additional_vocab_size": 4, "head_dim": 8}
    vision = ENCODER | {"num_key_value_heads": 2, "head_dim": 8}
    adapter = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    adapter |= {"intermediate_size": 16, "text_hidden_size": 16, "vision_feature_layer": [0]}
    return from_options(
        "Molmo2ForConditionalGeneration", text_config=text, vision_config=vision, adapter_config=adapter
    )


def inkling():
    sizes = {"head_dim": 8, "swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_head_dim": 8}
    experts = {"moe_intermediate_size": 8, "n_routed_experts": 4, "num_experts_per_tok": 2}
    return from_options("InklingForCausalLM", **DECODER, **sizes, **experts, unpadded_vocab_size=90)


def idefics():
    vision = {"embed_dim": 16, "image_size": 8, "patch_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
    return from_options(
        "IdeficsForVisionText2Text", vocab_size=ROWS, additional_vocab_size=2, vision_config=vision, **ENCODER
    )


def whisper():
    """The last ten rows are those of timestamps."""
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 2}
    sizes = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 9}
    model = from_options("WhisperForConditionalGeneration", vocab_size=ROWS, **ids, **sizes)
    model.generation_config.no_timestamps_token_id = 89
    return model


def clip(eos_token_id=2):
    return from_options("CLIPTextModel", vocab_size=ROWS, bos_token_id=0, eos_token_id=eos_token_id, **ENCODER)


def owlvit():
    return from_options("OwlViTTextModel", vocab_size=ROWS, bos_token_id=0, eos_token_id=ROWS - 1, **ENCODER)


def cpm_ant():
    """Its prompts' rows follow the tokens', and look like spare ones."""
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "dim_head": 8, "dim_ff": 16, "num_hidden_layers": 1}
    return from_options("CpmAntForCausalLM", vocab_size=ROWS, prompt_types=4, prompt_length=2, **sizes)


# Each with the number of tokens in its tokenizer.
WORKING = {
    "gemma3n_text": (lambda: from_options("Gemma3nForCausalLM", **GEMMA_3N), ROWS),
    "gemma3n_text_spare_rows": (lambda: from_options("Gemma3nForCausalLM", **GEMMA_3N), 85),
    "gemma4_text": (lambda: from_options("Gemma4ForCausalLM", **GEMMA, vocab_size_per_layer_input=ROWS), ROWS),
    "mllama": (mllama, ROWS + 1),
    "mllama_text": (lambda: mllama("MllamaForCausalLM"), ROWS + 1),
    "molmo2": (molmo2, ROWS + 3),
    "inkling": (inkling, 90),
}


@pytest.mark.parametrize("count", [1, 7, 12])  # with seven, Mllama's head grows to its embedding's old length
@pytest.mark.parametrize("kind", WORKING)
def test_new_ids_are_read_and_predicted_and_the_old_ones_are_as_they_were(kind, count, tmp_path):
    make, held = WORKING[kind]
    torch.manual_seed(0)
    tokenizer, model = word_tokenizer(held), make().eval()
    # transformers 4 cannot run Gemma 3n's text model on ids past its per-layer embedding.
    last_old = 79 if kind.startswith("gemma3n") and transformers.__version__ < "5" else held - 1
    old = torch.tensor([[3, 4, last_old, 5]])
    before = model(input_ids=old, use_cache=False).logits

    new = list(add_tokens([f"<{i}>" for i in range(count)], tokenizer, model).ids.values())

    assert new == list(range(held, held + count))
    kept = min(held, before.shape[-1])
    torch.testing.assert_close(model(input_ids=old, use_cache=False).logits[..., :kept], before[..., :kept])
    ids = torch.tensor([[3, *new, 5]])
    output = model(input_ids=ids, labels=ids, use_cache=False)
    output.loss.backward()
    assert model.get_input_embeddings().weight.grad[new].any(1).all()
    mean = model.get_output_embeddings().weight[:kept].mean(0)
    torch.testing.assert_close(model.get_output_embeddings().weight[new], mean.expand(count, -1))

    model.save_pretrained(tmp_path)
    reloaded = type(model).from_pretrained(tmp_path)
    torch.testing.assert_close(reloaded(input_ids=ids, use_cache=False).logits, output.logits)
    once = state(tokenizer, model)
    add_tokens("<0>", tokenizer, model)
    assert state(tokenizer, model) == once


def test_mllama_without_a_head_uses_its_spare_rows_and_then_grows():
    tokenizer, model = word_tokenizer(ROWS + 1), mllama("MllamaModel")
    assert add_tokens("<a>", tokenizer, model).rows_after == ROWS + 8
    assert add_tokens([f"<{i}>" for i in range(7)], tokenizer, model, pad_to_multiple_of=64).rows_after == 128
    type(model)(model.config).load_state_dict(model.state_dict())


@pytest.mark.parametrize(
    ("make", "held", "reason"),
    [
        (gemma3n, ROWS, "ids up to 100, .* for an image or a sound"),
        (gemma3n, 80, "ids up to 80, .* every id from 80 on for an image or a sound"),
        (idefics, ROWS + 2, "ids up to 102, .* from a second table"),
        (whisper, 90, "the ids from 90 to 99 for timestamps"),
        (cpm_ant, ROWS, "every id from 100 on for inputs of its own"),
    ],
)
def test_reserved_ids_are_refused_and_the_way_out_works(make, held, reason):
    tokenizer, model = word_tokenizer(held), make()
    before = state(tokenizer, model)
    with pytest.raises(UnsupportedModelError, match=f"{reason}.* a token that the tokenizer already has"):
        add_tokens("<a>", tokenizer, model)
    assert state(tokenizer, model) == before
    assert add_tokens("w7", tokenizer, model, special=False).ids == {"w7": 7}
    assert state(tokenizer, model)[-1] == before[-1]


def test_an_embedding_that_has_outgrown_its_config_has_spare_rows():
    model = tiny_llama().model
    model.set_input_embeddings(torch.nn.Embedding(128, 64))
    assert add_tokens("<a>", word_tokenizer(), model).ids == {"<a>": ROWS}


@pytest.mark.parametrize(
    ("make", "held", "message"),
    [
        (llava, 90, "'<a>' gets id 90, which the model's config names as image_token_i"),
        (mllama, ROWS, "'<a>' gets id 100, which the model's config names as image_token_i"),
        (lambda: tiny_llama(eos_token_id=[1, 95]), 95, "'<a>' gets id 95, .* eos_token_id"),
        (whisper, ROWS, "Whisper takes every id after"),
        (clip, ROWS, "takes the largest id in a text for its end, .* load the model with eos_token_id=1 "),
        (owlvit, ROWS, "takes the largest id in a text for its end, .* reuse a token"),
    ],
)
def test_an_id_with_a_meaning_gets_a_warning_before_anything_changes(make, held, message):
    tokenizer, model = word_tokenizer(held), make()
    before = state(tokenizer, model)
    with pytest.raises(UserWarning, match=message):
        add_tokens("<a>", tokenizer, model)
    assert state(tokenizer, model) == before
    with warnings.catch_warnings(record=True, action="always") as seen:
        assert add_tokens("<a>", tokenizer, model).ids == {"<a>": held}
    assert [warning.filename for warning in seen if "take" in str(warning.message)] == [__file__]


@pytest.mark.parametrize("eos_token_id", [2, ROWS - 1])
def test_clip_gets_the_warning_exactly_when_a_new_token_hides_the_rest_of_the_text(eos_token_id):
    model = clip(eos_token_id).eval()
    with warnings.catch_warnings(record=True, action="always") as seen:
        add_tokens("<a>", word_tokenizer(), model)
    one, other = model(torch.tensor([[0, ROWS, 5, ROWS - 1], [0, ROWS, 6, ROWS - 1]])).pooler_output
    assert torch.allclose(one, other) == (eos_token_id == 2) == any("largest id" in str(w.message) for w in seen)


def test_an_old_clip_goes_on_pooling_at_its_end_token(tmp_path):
    model = clip().eval()
    old, new = torch.tensor([[0, 5, ROWS - 1, ROWS - 1]]), torch.tensor([[0, ROWS, 5, ROWS - 1]])
    before = model(old).pooler_output
    add_tokens("<a>", word_tokenizer(eos_token=f"w{ROWS - 1}"), model)
    model.save_pretrained(tmp_path)
    for current in model, type(model).from_pretrained(tmp_path):
        assert torch.equal(current(old).pooler_output, before)
        assert torch.equal(current(new).pooler_output, current(new).last_hidden_state[:, -1])


def test_padding_after_whispers_timestamps_is_spare():
    tokenizer, model = word_tokenizer(), whisper()
    with warnings.catch_warnings(action="ignore"):
        add_tokens("<a>", tokenizer, model, pad_to_multiple_of=64)
        added = add_tokens("<b>", tokenizer, model)
    assert (added.ids, added.rows_after) == ({"<b>": ROWS + 1}, 128)


def test_the_token_that_a_config_expects_gets_no_warning():
    assert add_tokens(["<image>", "<a>"], word_tokenizer(90), llava()).ids == {"<image>": 90, "<a>": 91}
    model = build("AutoModelForCausalLM", "llama", **DECODER | {"pad_token_id": 95})
    assert smart_resize({"pad_token": "<fill>"}, word_tokenizer(95), model).ids == {"<fill>": 95}
