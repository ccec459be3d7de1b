"""`encode_chat` on every template that the installed trl ships, on SmolVLM, and in trl's trainer."""

import json
import re

import pytest
import torch
import transformers
from PIL import Image

from tests.support.chats import TOOLS, TRL_TEMPLATES, assistant, byte_tokenizer, result, trained_runs, user
from tests.support.models import tiny_llama
from toolkit.tokenizer import add_tokens, decode_generate_ids, encode_chat, post_process_generate_ids, show_tokens

trl = pytest.importorskip("trl")
pytestmark = pytest.mark.filterwarnings("ignore:the chat template leaves out the reasoning")

# Each text starts with a word that says whose it is.
TALK = [
    user("USERa"),
    assistant("BOTa b", reasoning_content="BOTb"),
    user("USERb"),
    assistant("BOTc", reasoning_content="BOTd"),
]
WITH_TOOLS = [user("USERa"), assistant("", ["BOTa"]), result("BOTa", "USERb"), assistant("BOTb"), user("USERc")]
# What two ways of marking a turn may differ in: white space, the tags of an empty or prefilled thought, and a last eos.
MATTER_OF_TASTE = re.compile(r"\s|</?think>|<\|channel>thought|<channel\|>|<\|START_RESPONSE\|>|<eos>")


@pytest.mark.parametrize(
    "path", [path for path in TRL_TEMPLATES if "_training" not in path.stem], ids=lambda path: path.stem
)
def test_all_that_the_assistant_says_is_trained_and_nothing_of_the_others(path):
    tokenizer = byte_tokenizer(path.read_text(encoding="utf-8"))
    for messages, tools in (TALK, None), (WITH_TOOLS, TOOLS):
        try:
            sample = encode_chat(tokenizer, messages, tools=tools)
        except ValueError as error:
            if tools and re.search("is refused by|does not appear|leaves that out", str(error)):
                continue  # the template has no tools
            if tools and "deepseek_r1_distill" in path.stem:
                continue  # it renders calls only under transformers 4, and otherwise gives their turn no end
            raise
        text, runs = tokenizer.decode(sample["input_ids"]), trained_runs(tokenizer, sample)
        said = re.findall(r"(?<!call)BOT[a-d]", text)
        assert (len(runs), re.findall(r"(?<!call)BOT[a-d]|USER[a-c]", "".join(runs))) == (2, said)
        assert all(re.search(r"[>\]]$", run) for run in runs)


@pytest.mark.parametrize(
    "path", [path for path in TRL_TEMPLATES if "_training" in path.stem], ids=lambda path: path.stem
)
def test_labels_agree_with_trls_own_markers(path):
    tokenizer = byte_tokenizer(path.read_text(encoding="utf-8"))
    # Without reasoning, which trl masks wherever the generation prompt would have closed the thought.
    messages = [user("USERa"), assistant("BOTa b"), user("USERb"), assistant("BOTc"), user("USERc")]
    ours = encode_chat(tokenizer, messages)
    if path.stem.startswith(("idefics", "llava", "smolvlm")):
        messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    theirs = tokenizer.apply_chat_template(messages, return_dict=True, return_assistant_tokens_mask=True)
    assert theirs["input_ids"] == ours["input_ids"]
    theirs["labels"] = [
        n if mask else -100 for n, mask in zip(theirs["input_ids"], theirs["assistant_masks"], strict=True)
    ]
    our_runs, their_runs = (
        [MATTER_OF_TASTE.sub("", run) for run in trained_runs(tokenizer, s)] for s in (ours, theirs)
    )
    assert our_runs == their_runs


@pytest.mark.filterwarnings("ignore:the chat template leaves out these of the tools")
@pytest.mark.parametrize("path", TRL_TEMPLATES, ids=lambda path: path.stem)
def test_arguments_as_text_and_as_a_dict_give_the_same_sample(path):
    tokenizer = byte_tokenizer(path.read_text(encoding="utf-8"))

    def outcome(arguments):
        call = assistant("", ["Ada"])
        call["tool_calls"][0]["function"]["arguments"] = arguments
        try:
            return tokenizer.decode(encode_chat(tokenizer, [user("Where?"), call], tools=TOOLS)["input_ids"])
        except ValueError as error:
            return str(error)

    text = outcome({"ship": "Åsa"})
    assert outcome(json.dumps({"ship": "Åsa"}, indent=1)) == text
    assert "{'ship': 'Åsa'}" not in text
    assert '\\"Åsa' not in text


@pytest.mark.download("HuggingFaceTB/SmolVLM-256M-Instruct")
def test_a_vision_language_processor():
    processor = transformers.AutoProcessor.from_pretrained(
        "HuggingFaceTB/SmolVLM-256M-Instruct", do_image_splitting=False
    )
    picture = {"type": "image", "image": Image.new("RGB", (64, 48), "teal")}
    chat = [
        user([picture, {"type": "text", "text": " A cat."}]),
        assistant("A cat."),
        user([picture]),
        assistant("A dog."),
    ]
    sample = encode_chat(processor, chat)

    as_parts = [m if m["role"] == "user" else assistant([{"type": "text", "text": m["content"]}]) for m in chat]
    theirs = processor.apply_chat_template(as_parts, tokenize=True, return_dict=True, return_tensors="pt")
    batch = transformers.default_data_collator([sample])
    torch.testing.assert_close({name: batch[name] for name in theirs}, dict(theirs))
    assert trained_runs(processor.tokenizer, sample) == [" A cat.<end_of_utterance>", " A dog.<end_of_utterance>"]
    assert str(show_tokens(processor, sample)).count("«<image>»×64") == 2
    assert decode_generate_ids(processor, post_process_generate_ids(processor, sample["labels"])) == " A cat. A dog."
    with pytest.raises(ValueError, match="would cut off tokens of an image"):
        encode_chat(processor, chat, max_length=100)

    added = add_tokens("<box>", processor, tiny_llama(vocab_size=len(processor.tokenizer)))
    assert decode_generate_ids(processor, processor.tokenizer.encode("a<box><image>"), keep=added) == "a<box>"


@pytest.mark.parametrize("tied", [True, False])
def test_the_recipe_for_new_tokens_trains_in_trl_and_reloads(tmp_path, tied):
    import datasets
    import peft

    def load():
        tokenizer = byte_tokenizer(next(p for p in TRL_TEMPLATES if p.stem == "smollm2").read_text(encoding="utf-8"))
        model = tiny_llama(vocab_size=len(tokenizer), tie_word_embeddings=tied)
        return tokenizer, model, add_tokens(["<animal>", "<vehicle>"], tokenizer, model)

    tokenizer, model, added = load()
    chats = [
        [{"role": "system", "content": "."}, user(word), assistant(token)]
        for word, token in zip("ab", added.ids, strict=True)
    ]
    samples = [encode_chat(tokenizer, chat) for chat in chats]
    settings = trl.SFTConfig(tmp_path, max_steps=80, learning_rate=1e-2, use_cpu=True, bf16=False, report_to="none")
    config = peft.LoraConfig(target_modules="all-linear", trainable_token_indices=added.trainable_token_indices)

    bias = model.get_output_embeddings().bias
    dataset = datasets.Dataset.from_list(samples)
    trainer = trl.SFTTrainer(model, settings, train_dataset=dataset, processing_class=tokenizer, peft_config=config)
    trainer.model.get_output_embeddings().bias = bias
    trainer.train()
    trainer.save_model()

    prompts = torch.tensor([sample["input_ids"][:-3] for sample in samples])
    trained = trainer.model.eval()(input_ids=prompts).logits[:, -1]
    reloaded = peft.PeftModel.from_pretrained(load()[1], tmp_path)(input_ids=prompts).logits[:, -1]
    assert trained.argmax(-1).tolist() == list(added.ids.values())
    torch.testing.assert_close(reloaded, trained)
