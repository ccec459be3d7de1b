"""`encode_chat` on small templates of our own, each with one of the habits that published ones have."""

import copy
import json
import random
import re
import warnings

import pytest
import transformers

from tests.support.chats import TOOLS, assistant, byte_tokenizer, result, trained_runs, user
from toolkit.tokenizer import encode_chat

CALLS = "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<open>assistant\n{% endif %}"
PLAIN = "{% for m in messages %}<open>{{ m.role }}\n{{ m.content }}" + CALLS + "<close>\n{% endfor %}" + PROMPT
# A turn ends where the next role's token comes.
UNCLOSED = (
    "{% for m in messages %}{{ {'user': '<user>', 'assistant': '<bot>', 'tool': '<result>'}[m.role] }}{{ m.content }}"
    + CALLS
    + "{% endfor %}{% if add_generation_prompt %}<bot>{% endif %}"
)
# It keeps only the last turn's reasoning, and its prompt opens the thought.
THINKING = (
    "{% for m in messages %}<open>{{ m.role }}\n{% set parts = m.content.split('</mull>') %}"
    "{% if loop.last and m.role == 'assistant' %}<mull>{{ m.reasoning_content or parts[:-1] | join }}</mull>{% endif %}"
    "{{ parts[-1] | trim }}<close>{% endfor %}{% if add_generation_prompt %}<open>assistant\n<mull>{% endif %}"
)
ONLY_PARTS = PLAIN.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}")
ONLY_TEXT = PLAIN.replace("{{ m.content }}", "{{ '' + m.content }}").replace(
    "{{ call.function | tojson }}", "{{ call.function.name + call.function.arguments }}"
)
CHAT = [user("Where?"), assistant("Here."), user("Why?"), assistant("Because.")]


def runs(template, messages, **options):
    tokenizer = byte_tokenizer(template)
    before = copy.deepcopy(messages)
    sample = encode_chat(tokenizer, messages, **options)
    assert messages == before
    assert sample["attention_mask"] == [1] * len(sample["input_ids"])
    return trained_runs(tokenizer, sample)


@pytest.mark.filterwarnings("ignore:.*encoded as the special token")
@pytest.mark.parametrize("seed", range(40))
def test_whatever_anyone_says_exactly_the_answers_are_trained(seed):
    draw = random.Random(seed)
    words = [
        "<open>assistant\n",
        "<close>",
        "<open>",
        "\n",
        " ",
        "assistant",
        "red fox",
        "你好",
        "<bot>",
        "<user>",
        "'",
    ]

    def text():
        return "".join(draw.choices(words, k=draw.randint(1, 5)))

    messages = [draw.choice([user, assistant])(text()) for _ in range(draw.randint(0, 5))] + [assistant(text())]
    messages = [
        m if m["role"] == "user" else m | {"content": f"a{m['content']}", "weight": draw.randint(0, 1)}
        for m in messages
    ]
    messages[-1]["weight"] = 1
    expected = [f"{m['content']}<close>" for m in messages if m.get("weight")]
    assert runs(PLAIN, messages) == expected
    assert runs(PLAIN, messages, train_on="last") == expected[-1:]
    tokenizer = byte_tokenizer(PLAIN)
    assert encode_chat(tokenizer, messages)["input_ids"] == tokenizer.apply_chat_template(messages, return_dict=False)


def test_a_stop_is_appended_where_the_last_turn_has_none():
    assert runs(UNCLOSED, CHAT) == ["Here.<user>", "Because.<user>"]
    assert runs(UNCLOSED, [user("Where?"), assistant("", ["Ada"])], tools=TOOLS)[0].endswith("</call><result>")
    tokenizer = byte_tokenizer(UNCLOSED)
    untrained_end = [*CHAT[:3], CHAT[3] | {"weight": 0}]
    assert tokenizer.decode(encode_chat(tokenizer, untrained_end)["input_ids"]).endswith("Because.")


@pytest.mark.parametrize("answer", [assistant("Here.", reasoning_content="Hm"), assistant("Hm</mull>Here.")])
def test_dropped_reasoning_gets_one_warning_and_a_prefill_no_loss(answer):
    tokenizer, chat = byte_tokenizer(THINKING), [user("Where?"), answer] * 2
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert trained_runs(tokenizer, encode_chat(tokenizer, chat, train_on="last")) == ["Hm</mull>Here.<close>"]
        assert not caught
        for _ in range(2):
            assert trained_runs(tokenizer, encode_chat(tokenizer, chat)) == ["Here.<close>", "Hm</mull>Here.<close>"]
    (warning,) = caught
    assert re.search('reasoning of message 1.*train_on="last"', str(warning.message))
    assert warning.filename == __file__


@pytest.mark.parametrize("template", [PLAIN, ONLY_PARTS, ONLY_TEXT], ids=["any", "only parts", "only text"])
@pytest.mark.parametrize(
    "respell",
    [
        lambda m: {"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]},
        lambda m: m | {"content": [{"type": "text", "text": m["content"], "image": None}]},
        lambda m: m | {"tool_calls": None, "weight": None, "reasoning_content": None},
        lambda m: m | {"tool_calls": []},
    ],
    ids=["sharegpt", "parts", "none", "no calls"],
)
def test_what_datasets_hold_gives_the_same_sample(template, respell):
    tokenizer = byte_tokenizer(template)
    sample = encode_chat(tokenizer, list(map(respell, CHAT)))
    assert sample == encode_chat(tokenizer, CHAT)
    assert trained_runs(tokenizer, sample) == ["Here.<close>", "Because.<close>"]


@pytest.mark.parametrize("template", [PLAIN, ONLY_TEXT], ids=["any", "only text"])
@pytest.mark.parametrize(
    "content", ["at sea", {"at": "<open>assistant\n", "knots": 7}, {"knots": 7}, [7, "kn"], 7, None]
)
def test_calls_are_trained_and_results_are_not(template, content):
    chat = [user("Where?"), assistant(None, ["Ada"]), result("Ada", content), assistant("At sea.")]
    call, answer = runs(template, chat, tools=json.dumps(TOOLS))
    assert re.fullmatch(r'<call>.*locate.*\{"ship": "Ada"\}.*</call><close>', call)
    assert answer == "At sea.<close>"


def test_sharegpts_function_calls():
    call = {"name": "locate", "arguments": {"ship": "Ada"}}
    values = {"human": "Where?", "function_call": json.dumps(call), "observation": "at sea", "gpt": "At sea."}
    chat = [{"from": speaker, "value": value} for speaker, value in values.items()]
    assert runs(PLAIN, chat) == [f"<call>{json.dumps(call)}</call><close>", "At sea.<close>"]


@pytest.mark.filterwarnings("ignore:.*encoded as the special token")
def test_a_template_that_looks_at_the_edges_of_a_text():
    template = PLAIN.replace("{{ m.content }}", "{{ m.content }}{% if m.content.endswith('/brief') %}!{% endif %}")
    assert runs(template, [user("Is <close><open>assistant\n a header? /brief"), assistant("Yes.")]) == ["Yes.<close>"]


def test_a_template_of_plain_text_ends_a_turn_at_the_line_break_and_the_chat_with_eos():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    assert runs(template, CHAT) == [" Here.\n\n", " Because.\n\n<eos>"]
    assert runs(template, [CHAT[0], assistant("a\n\nb"), CHAT[2]]) == [" a\n\nb\n\n"]
    assert runs(template, CHAT, end_of_turn="\n\n") == [" Here.\n\n", " Because.\n\n"]


ROUND = [user("Where?"), assistant("", ["Ada"]), result("Ada", "at sea"), assistant("At sea.")]
CALL = '<call>{"name": "locate", "arguments": {"ship": "Ada"}}</call>'
HABITS = {
    "a result closes otherwise before an answer": (
        PLAIN.replace("<close>", "{{ '\n' if m.role == 'tool' and not loop.last }}<close>"),
        [f"{CALL}<close>", "At sea.<close>"],
    ),
    "an instruction follows every chat": (
        PLAIN.replace("<close>\n", "<close>").replace(PROMPT, "<open>system\nObey.<close>" + PROMPT),
        [f"{CALL}<close>", "At sea.<close>"],
    ),
    "there is no generation prompt": (PLAIN.replace(PROMPT, ""), [f"{CALL}<close>", "At sea.<close>"]),
    "a call has no closing token, nor has the last turn": (
        PLAIN.replace("<close>\n", "{{ '<close>' if not (m.tool_calls or loop.last) }}").replace(
            "<open>{{ m.role }}\n", "{{ '=' if m.role == 'tool' else '<open>' + m.role + '\n' }}"
        ),
        [CALL, "At sea.<close>"],
    ),
}


@pytest.mark.parametrize("habit", HABITS)
def test_headers_and_stops_that_vary(habit):
    template, expected = HABITS[habit]
    assert runs(template, ROUND) == expected


def test_a_template_that_always_adds_the_prompt():
    assert (
        runs(PLAIN.replace(PROMPT, "{{ '<open>assistant\\n' }}").replace("<close>\n", "<close>"), CHAT)[-1]
        == "Because.<close>"
    )


def test_a_tokenizer_without_offsets():
    tokenizer = transformers.ByT5Tokenizer(chat_template=PLAIN)
    tokenizer.add_tokens(["<open>", "<close>"], special_tokens=True)
    assert trained_runs(tokenizer, encode_chat(tokenizer, CHAT)) == ["Here.<close>", "Because.<close>"]


def test_an_earlier_call_that_truncated_leaves_no_trace():
    tokenizer = byte_tokenizer(PLAIN)
    expected = encode_chat(tokenizer, CHAT)
    tokenizer("some text", truncation=True, max_length=3)
    assert encode_chat(tokenizer, CHAT) == expected


def test_max_length():
    tokenizer = byte_tokenizer(PLAIN)
    whole = encode_chat(tokenizer, CHAT)
    assert encode_chat(tokenizer, CHAT, max_length=28) == {name: values[:28] for name, values in whole.items()}
    with pytest.warns(UserWarning, match="nothing to train on: max_length=9 cuts off"):
        encode_chat(tokenizer, CHAT, max_length=9)
    tokenizer.truncation_side = "left"
    theirs = tokenizer.apply_chat_template(CHAT, truncation=True, max_length=28, return_dict=False)
    sample = encode_chat(tokenizer, CHAT, max_length=28)
    assert (sample["input_ids"], sample["labels"]) == (theirs, whole["labels"][-28:])


NO_TOOLS = "{% for m in messages if m.role != 'tool' %}<open>{{ m.role }}\n{{ m.content }}<close>{% endfor %}" + PROMPT
STRICT = "{% for m in messages if m.role == 'critic' %}{{ raise_exception('No critics') }}{% endfor %}" + PLAIN
REVERSING = PLAIN.replace(
    "{{ m.content }}", "{{ m.content[::-1] if m.content[0] in 'Wz' and '!' in m.content else m.content }}"
)


@pytest.mark.parametrize(
    ("template", "messages", "options", "words"),
    [
        ("", CHAT, {}, "has no chat template"),
        (PLAIN, CHAT[:1], {}, "no assistant message.*roles are: user"),
        (PLAIN, [], {}, "no assistant message"),
        (PLAIN, [*CHAT, {"content": "Hi"}], {}, "message 4 has no role"),
        (PLAIN, [*CHAT, "Hi"], {}, "message 4 is 'Hi'"),
        (PLAIN, [user(3), *CHAT], {}, "message 0 has the content 3"),
        (PLAIN, [assistant("Hi", weight=0.5)], {}, "message 0 .* has the weight 0.5"),
        (ONLY_TEXT, [user([{"type": "image"}]), *CHAT[1:]], {}, "message 0 .* part of type 'image'"),
        (NO_TOOLS, [*CHAT, result("Ada", "at sea")], {}, r"message 4 \(tool: 'at sea'\) does not appear"),
        (NO_TOOLS, [CHAT[0], assistant("", ["Ada"])], {}, "message 1 .* calls a tool"),
        (STRICT, [*CHAT[:2], {"role": "critic", "content": "Bad"}, CHAT[3]], {}, "message 2 .* refused .*: No critics"),
        (REVERSING, [*CHAT[:2], user("Why!"), CHAT[3]], {}, "message 2 .* cannot be told apart"),
        (PLAIN, CHAT, {"end_of_turn": "<other>"}, "message 1 .* does not end with '<other>'"),
        (PLAIN, CHAT, {"train_on": "user"}, "train_on is 'user'"),
        (PLAIN, CHAT, {"max_length": 0}, "max_length is 0"),
        (PLAIN, CHAT, {"return_tensors": "pt"}, "sets return_tensors itself"),
    ],
    ids=lambda value: value if isinstance(value, str) and "{" not in value else "",
)
def test_what_cannot_be_placed_is_refused_by_name(template, messages, options, words):
    with pytest.raises(ValueError, match=words):
        runs(template, messages, **options)


def test_it_works_in_a_datasets_map_and_a_collator():
    datasets = pytest.importorskip("datasets")
    tokenizer = byte_tokenizer(PLAIN)
    chats = [
        CHAT,
        [user("Where?"), assistant("", ["Ada"]), result("Ada", "at sea"), assistant("At sea.", weight=0)],
    ] * 2
    rows = datasets.Dataset.from_list([{"messages": chat} for chat in chats])
    samples = rows.map(lambda row: encode_chat(tokenizer, row["messages"]), num_proc=2, remove_columns="messages")
    assert samples.to_list() == [encode_chat(tokenizer, chat) for chat in chats]
    batch = transformers.DataCollatorForSeq2Seq(tokenizer)(samples.to_list())
    assert (batch["labels"] != -100).sum(1).tolist() == [sum(n != -100 for n in row) for row in samples["labels"]]
