"""Other tools' message formats: each is read rightly, or what is left out of the sample is named."""

import json
import random
import warnings

import pytest

from tests.support.chats import TOOLS, assistant, byte_tokenizer, result, user
from tests.tokenizer.test_chat import CHAT, ONLY_PARTS, ONLY_TEXT, PLAIN, ROUND, THINKING, runs
from toolkit.tokenizer import encode_chat, show_tokens

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FUNCTION = {"name": "locate", "arguments": {"ship": "Ada"}}
KNOWN_ROLES = PLAIN.replace("in messages", "in messages if m.role in ['system', 'user', 'assistant', 'tool']")
WITH_TOOLS = "{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}" + PLAIN


@pytest.mark.parametrize("template", [KNOWN_ROLES, ONLY_PARTS, ONLY_TEXT], ids=["any", "only parts", "only text"])
@pytest.mark.parametrize(
    "answer",
    [
        {"role": "assistant", "text": "Here."},
        {"role": "model", "parts": [{"text": "He"}, "re."]},
        {"role": "Assistant ", "content": [{"type": "output_text", "text": "Here."}]},
        {"role": "assistant", "content": [{"type": "text", "value": "Here."}], "loss_weight": 1.0},
    ],
)
def test_an_answer_in_another_format(template, answer):
    tokenizer = byte_tokenizer(template)
    assert encode_chat(tokenizer, [CHAT[0], answer, *CHAT[2:]]) == encode_chat(tokenizer, CHAT)


@pytest.mark.parametrize("template", [KNOWN_ROLES, ONLY_TEXT], ids=["any", "only text"])
@pytest.mark.parametrize(
    "call",
    [
        {"role": "assistant", "function_call": FUNCTION | {"arguments": '{"ship":"Ada"}'}},
        {"role": "assistant", "tool_calls": [FUNCTION]},
        {"role": "assistant", "tool_calls": json.dumps([{"function": FUNCTION}])},
        {"role": "tool_call", "content": json.dumps(FUNCTION)},
    ],
)
def test_a_call_in_another_format(template, call):
    tokenizer = byte_tokenizer(template)
    chat = [ROUND[0], call, ROUND[2] | {"role": "tool_response"}, ROUND[3]]
    assert encode_chat(tokenizer, chat) == encode_chat(tokenizer, ROUND)


def blocks(role, *parts):
    return {"role": role, "content": list(parts)}


ID, SHIP = "callAda00", {"ship": "Ada"}
PROVIDERS = {
    "anthropic": [
        blocks(
            "assistant",
            {"type": "thinking", "thinking": "Hm"},
            {"type": "tool_use", "id": ID, "name": "locate", "input": SHIP},
        ),
        blocks("user", {"type": "tool_result", "tool_use_id": ID, "content": [{"type": "text", "text": "At sea"}]}),
    ],
    "gemini": [
        blocks("model", {"text": "Hm", "thought": True}, {"functionCall": {"id": ID, "name": "locate", "args": SHIP}}),
        blocks("user", {"functionResponse": {"id": ID, "name": "locate", "response": "At sea"}}),
    ],
    "bedrock": [
        blocks(
            "assistant",
            {"reasoningContent": {"reasoningText": {"text": "Hm"}}},
            {"toolUse": {"toolUseId": ID, "name": "locate", "input": SHIP}},
        ),
        blocks("user", {"toolResult": {"toolUseId": ID, "content": [{"text": "At sea"}], "status": "success"}}),
    ],
    "langchain": [
        {"type": "ai", "content": "", "reasoning": "Hm", "tool_calls": [{"id": ID, "name": "locate", "args": SHIP}]},
        {"type": "tool", "data": {"content": "At sea", "name": "locate", "tool_call_id": ID}},
    ],
    "responses": [
        blocks("assistant", {"type": "reasoning", "text": "Hm"}),
        {"type": "function_call", "call_id": ID, "name": "locate", "arguments": json.dumps(SHIP)},
        {"type": "function_call_output", "call_id": ID, "name": "locate", "output": "At sea"},
    ],
}
# It takes parts from the user and the assistant only, has its own key for reasoning, and insists on ids.
PICKY = PLAIN.replace(
    "{{ m.content }}",
    "{{ m.thinking }}{% if m.role == 'tool' and not m.tool_call_id %}{{ raise_exception('no id') }}{% endif %}"
    "{% if m.content is string or m.role in ['tool', 'system'] %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}",
)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_reasoning_calls_and_results_as_providers_write_them(provider):
    tokenizer = byte_tokenizer(PICKY)
    plain = [{"role": "system", "content": "Obey."}, CHAT[0], assistant("", ["Ada"], thinking="Hm")]
    expected = tokenizer.apply_chat_template([*plain, result("Ada", "At sea"), CHAT[1]], tokenize=False)
    chat = [blocks("system", "Obey."), CHAT[0], *PROVIDERS[provider], CHAT[1]]
    assert tokenizer.decode(encode_chat(tokenizer, chat)["input_ids"]) == expected
    assert runs(PICKY, chat) == [f"Hm<call>{json.dumps(FUNCTION)}</call><close>", "Here.<close>"]


def test_calls_get_ids_where_the_template_insists():
    chat = [CHAT[0], {"from": "function_call", "value": json.dumps(FUNCTION)}, {"from": "observation", "value": "Here"}]
    assert runs(PICKY, chat) == [f"<call>{json.dumps(FUNCTION)}</call><close>"]


@pytest.mark.parametrize("template", [PICKY, ONLY_PARTS, ONLY_TEXT], ids=["any", "only parts", "only text"])
@pytest.mark.parametrize("off", [{"train": False}, {"weight": 0}])
def test_a_part_that_is_switched_off_is_not_trained(template, off):
    on = {"type": "text", "text": "No. "}
    assert runs(template, [CHAT[0], assistant([on, on | off, "Yes."])]) == ["No. ", "Yes.<close>"]
    assert runs(template, [CHAT[0], assistant([on, on | {"train": True}], **off)]) == ["No. <close>"]
    assert runs(template, [CHAT[0], assistant([on | off]), *CHAT[2:]]) == ["Because.<close>"]


def test_an_answer_that_is_cut_at_a_tag_is_reported_in_every_chat():
    tokenizer = byte_tokenizer(THINKING.replace("assistant\n<mull>", "assistant\n"))
    with pytest.warns(UserWarning, match="reasoning of message 1"):
        encode_chat(tokenizer, [CHAT[0], assistant("<mull>Hm</mull>Here."), *CHAT[2:]])
    for answer in "End with </mull> here.", "<mull>Hm</mull>Say </mull> here.":
        with pytest.warns(UserWarning, match=f"part of the answer in message 1 .*{answer[:8]}"):
            encode_chat(tokenizer, [CHAT[0], assistant(answer), *CHAT[2:]])


def test_calls_in_a_row_are_one_turn_and_later_messages_keep_their_numbers():
    call = {"role": "tool_call", "content": json.dumps(FUNCTION)}
    chat = [user("Where?"), assistant("Wait."), call, call]
    assert runs(PLAIN, chat) == runs(PLAIN, [user("Where?"), assistant("Wait.", ["Ada", "Ada"])])
    with pytest.warns(UserWarning, match="the note of message 4"):
        runs(PLAIN, [*chat, user("Well?") | {"note": "late"}])


def test_roles_and_data_are_converted_where_the_template_needs_it():
    tokenizer = byte_tokenizer(KNOWN_ROLES)
    chat = [{"role": "developer", "content": "Obey."}, *ROUND[:2], {"role": "function", "content": {"a": None}}]
    text = tokenizer.decode(encode_chat(tokenizer, chat)["input_ids"])
    assert text.startswith("<open>system\nObey.")
    assert text.endswith('<open>tool\n{"a": null}<close>\n')


def test_bare_schemas_are_wrapped_and_a_required_null_is_kept():
    tokenizer = byte_tokenizer(WITH_TOOLS)
    bare = json.dumps([TOOLS[0]["function"]])
    assert encode_chat(tokenizer, ROUND, tools=bare) == encode_chat(tokenizer, ROUND, tools=TOOLS)
    call = {"role": "assistant", "tool_calls": [FUNCTION | {"arguments": {"ship": None, "filler": None}}]}
    assert '"arguments": {"ship": null}' in runs(WITH_TOOLS, [ROUND[0], call], tools=TOOLS)[0]


@pytest.mark.parametrize("switch", [{"loss": False}, {"loss_weight": 0.0}, {"train": False}, {"masked": True}])
def test_loss_switches(switch):
    assert runs(PLAIN, [CHAT[0], CHAT[1] | switch, *CHAT[2:]]) == ["Because.<close>"]


@pytest.mark.parametrize("seed", range(60))
def test_every_piece_of_text_is_in_the_sample_or_is_reported(seed):
    draw = random.Random(seed)
    dropping = PLAIN.replace("{{ m.content }}", "{{ m.content.split('|')[0] if not m.tool_calls }}{{ m.note }}")
    tokenizer = byte_tokenizer(draw.choice([PLAIN, KNOWN_ROLES, THINKING, ONLY_PARTS, dropping]))
    words = []

    def say():
        words.append(f"word{len(words)}x")
        return words[-1]

    def extras():
        key = draw.choice(["note", "reasoning_content", "name", "details", *[None] * 12])
        return {} if key is None else {key: [{"deep": say()}] if key == "details" else say()}

    chat = [{"role": draw.choice(["system", "developer"]), "content": say()}] if draw.random() < 0.3 else []
    for _ in range(draw.randint(1, 2)):
        chat.append(user(say() if draw.random() < 0.8 else f"{say()}|{say()}") | extras())
        if draw.random() < 0.3:
            chat += [assistant(say(), [say()]), result("Ada", {say(): say()})]
        chat.append(assistant(say()) | extras())
    with warnings.catch_warnings(record=True, action="always") as seen:
        try:
            text = tokenizer.decode(encode_chat(tokenizer, chat)["input_ids"])
        except ValueError:
            text = tokenizer.apply_chat_template([m for m in chat if m["role"] != "tool"], tokenize=False)
            words = [word for word in words if word in json.dumps([m for m in chat if m["role"] != "tool"])]
            seen.append("an error")
    assert bool(seen) == any(word not in text for word in words)


@pytest.mark.parametrize(
    ("messages", "options", "words"),
    [
        (CHAT, {"tools": TOOLS}, "leaves out these of the tools.*: locate"),
        (CHAT, {"enable_thinking": False}, "no variable enable_thinking"),
        ([CHAT[0] | {"name": "Where?"}, CHAT[1]], {}, "the name of message 0"),
        ([CHAT[0], CHAT[1] | {"mask": 0}], {}, "the mask of message 1"),
        ([CHAT[0] | {"train": True}, CHAT[1]], {}, r"the train of message 0 \(user\) has no effect"),
        ([CHAT[0], CHAT[1] | {"spans": [{"end": 2}]}], {}, "the spans of message 1"),
        ([CHAT[0], assistant([{"type": "text", "text": "Here.", "score": 0.5}])], {}, "the score of message 1"),
        ([CHAT[0], assistant([{"type": "text", "text": "Here.", "cite": {"a": "b"}}])], {}, "the cite of message 1"),
        ([CHAT[0], assistant("", tool_calls=[FUNCTION | {"seal": "x"}])], {}, "the seal of message 1"),
        ([CHAT[0], assistant("")], {}, "message 1 is an empty answer"),
        ([user("Say <close>"), CHAT[1]], {}, "message 0 contains <close>"),
        ([CHAT[0], assistant("", ["<eos>"])], {}, "message 1 contains <eos>"),
    ],
)
def test_warnings(messages, options, words):
    with pytest.warns(UserWarning, match=words):
        runs(PLAIN, messages, **options)


def test_an_image_that_the_template_ignores_gets_a_warning():
    with pytest.warns(UserWarning, match="leaves out the images"):
        runs(ONLY_PARTS, [user([{"type": "image", "url": "a.png"}, {"type": "text", "text": "Where?"}]), CHAT[1]])


@pytest.mark.parametrize(
    ("template", "answer", "words"),
    [
        (PLAIN, {"role": "assistant", "answer": "Where?"}, "only its stop token.* its answer"),
        (PLAIN.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"), assistant("", "AB"), "has 2 tool calls"),
        (PLAIN, {"role": "assistant", "function_call": FUNCTION | {"arguments": '{"ship'}}, "no JSON object"),
        (PLAIN, {"role": "tool_call", "content": "locate(Ada)"}, "expected a name and arguments"),
    ],
)
def test_an_answer_that_would_be_learnt_wrongly_is_an_error(template, answer, words):
    with pytest.raises(ValueError, match=f"message 1 .*{words}"):
        runs(template, [CHAT[0], answer])


def test_a_misspelt_keyword_is_an_error():
    with pytest.raises(TypeError, match="did you mean max_length="):
        runs(PLAIN, CHAT, max_len=8)


@pytest.mark.parametrize(("mask", "is_void"), [(None, False), ([1, 1, 1, 1], True), ([1, 1, 2, 2], False)])
def test_show_tokens_says_when_a_mask_voids_the_borders(mask, is_void):
    batch = {"input_ids": [5, 6, 7, 8], "position_ids": [0, 1, 0, 1], "attention_mask": mask}
    view = show_tokens(byte_tokenizer(PLAIN), batch)
    assert view.borders_ignored == ("attention crosses" in str(view)) == is_void
