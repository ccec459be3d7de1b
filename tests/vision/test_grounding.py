# ruff: noqa: RUF001
import json
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolkit.vision import format_boxes, parse_boxes
from toolkit.vision._grounding.dialects import DIALECTS

SIZE, INPUT = (2000, 1000), (1008, 504)
CAT = [250, 250, 1000, 750]
# How each model writes CAT, worked out from its makers' formula.
WRITTEN = {
    "shikra": "cat[0.125,0.375,0.500,0.625]",
    "qwen-vl": "<ref>cat</ref><box>(125,250),(500,750)</box>",
    "qwen2-vl": "<|object_ref_start|>cat<|object_ref_end|><|box_start|>(125,250),(500,750)<|box_end|>",
    "qwen2.5-vl": '[{"bbox_2d": [126, 126, 504, 378], "label": "cat"}]',
    "qwen3-vl": '[{"bbox_2d": [125, 250, 500, 750], "label": "cat"}]',
    "internvl": "<ref>cat</ref><box>[[125, 250, 500, 750]]</box>",
    "gemini": '[{"box_2d": [250, 125, 750, 500], "label": "cat"}]',
    "paligemma": "<loc0256><loc0128><loc0767><loc0512> cat",
    "florence-2": "cat<loc_125><loc_250><loc_500><loc_750>",
    "kosmos-2": "<phrase> cat</phrase><object><patch_index_0260><patch_index_0751></object>",
    "molmo": '<point x="12.5" y="25.0" alt="cat">cat</point>',
}
READ = {
    "paligemma": [250, 250, 1000, 767 / 1.024],
    "florence-2": [251, 250.5, 1001, 750.5],
    "kosmos-2": [281.25, 265.625, 968.75, 734.375],
    "molmo": CAT[:2],
}
STEPS = {"qwen2.5-vl": 1 / 504, "paligemma": 1.5 / 1024, "kosmos-2": 1 / 32}


def parse(text, dialect, size=SIZE):
    return parse_boxes(text, dialect, size, input_size=INPUT)


def write(boxes, labels, dialect, size=SIZE):
    shapes = [box[:2] for box in boxes] if dialect == "molmo" else boxes
    return format_boxes(shapes, labels, dialect, size, input_size=INPUT)


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("around", ["{}", "\ufeffIt's here:\r\n```json\r\n{}\r\n```\r\nThat is all."])
def test_the_makers_text(dialect, around):
    assert write([CAT], ["cat"], dialect) == WRITTEN[dialect]
    found = parse(around.format(WRITTEN[dialect]), dialect)
    assert found.boxes + found.points == [pytest.approx(READ.get(dialect, CAT))]
    assert (found.labels + found.point_labels, found.problems) == (["cat"], [])
    assert json.loads(json.dumps(found.to_dict()))["boxes"] == found.boxes


@pytest.mark.parametrize("dialect", DIALECTS)
@given(
    st.tuples(st.integers(16, 4000), st.integers(16, 4000)),
    st.lists(
        st.tuples(st.sampled_from(["cat", "St. Bernard", "猫", "2 men's hats"]), *[st.floats(0, 1)] * 4), max_size=5
    ),
)
def test_a_round_trip_stays_within_a_step(dialect, size, rows):
    labels = [label for label, *_ in rows] + ["all"]
    shares = np.sort(np.reshape([row[1:] for row in rows] + [(0, 0, 1, 1)], (-1, 2, 2)), axis=1)
    boxes = (shares * size).reshape(-1, 4)
    found = parse(write(boxes, labels, dialect, size), dialect, size)
    assert (found.labels + found.point_labels, found.problems) == (labels, [])
    shapes = np.array(found.boxes + found.points)
    sides = max(size) if dialect == "shikra" else np.resize(size, shapes.shape[1])
    assert (np.abs(shapes - boxes[:, : shapes.shape[1]]) / sides).max() <= STEPS.get(dialect, 0.001) + 1e-9


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_cut_answer_gives_its_whole_boxes_and_no_wrong_one(dialect):
    text = write([CAT, [310, 110, 1510, 910], [1210, 210, 1810, 810]], ["cat", "cat", "dog"], dialect)
    whole = parse(text, dialect)
    for end in range(len(text)):
        found = parse(text[:end], dialect)
        shapes = found.boxes + found.points
        assert shapes == (whole.boxes + whole.points)[: len(shapes)]
    last_digit = max(index for index, character in enumerate(text) if character.isdigit())
    found = parse(text[:last_digit], dialect)
    assert len(found.boxes + found.points) == 2
    assert found.problems


@pytest.mark.parametrize("dialect", DIALECTS)
def test_another_dialects_text_is_never_passed_over(dialect):
    for text in WRITTEN.values():
        found = parse(text, dialect)
        assert found.boxes or found.points or found.problems, text


@pytest.mark.parametrize(
    ("dialect", "text", "labels"),
    [
        ("qwen2-vl", "cat(1,2),(3,4)dog(1, 2), (3, 4)", ["cat", "dog"]),
        ("qwen-vl", "<ref>cat</ref> is at <box>(1,2),(3,4)</box> near <box>(1,2),(3,4)</box>", ["cat", None]),
        ("qwen3-vl", "[{'label': 'a {b}', 'bbox_2d': [1, 2, 3, 4,],} {bbox_2d: [1,2,3,4]}]", ["a {b}", None]),
        ("qwen3-vl", '{"bbox_2d": [1,2,3,4], "label": "\\u732b", "bbox_2d": [1,2,3,4], "label": 7}', ["猫", "7"]),
        ("gemini", '{"all": [{"label": "a", "more": {"x": "}"}, "box_2d": [[1,2,3,4], [1,2,3,4]]}]}', ["a", "a"]),
        ("paligemma", "detect cat\n" + "<loc0001>" * 4 + "<seg001>" * 16 + " cat<eos>", ["cat"]),
        ("florence-2", "</s><s>car" + "<loc_1>" * 8 + "wheel" + "<loc_1>" * 4 + "</s>", ["car", "car", "wheel"]),
        ("shikra", "Found them. A cat [0.1,0.3,0.2,0.4; 0.1,0.3,0.2,0.4], dog[0.5,0.5]", ["A cat", "A cat", "dog"]),
        ("molmo", '<points x1="1" y1=" 2.5" x2="3" y2="4" alt="red cars">these</points>', ["red cars"] * 2),
        ("internvl", "goat[[1, 2, 3, 4], [1, 2, 3, 4]]\nfence[[1, 2, 3, 4]]", ["goat", "goat", "fence"]),
        ("internvl", "Find <ref>goat</ref>,<ref>barn</ref> here.\nAssistant: goat[[1, 2, 3, 4]]", ["goat"]),
        ("internvl", "Find <ref>goat</ref>,<ref>barn</ref> here.\nAssistant: [[1, 2, 3, 4]]", [None]),
        ("internvl", "1. **goat**: [[1, 2, 3, 4]]\n2. red barn <box>[[1, 2, 3, 4]]</box>", ["goat", "red barn"]),
        ("internvl", "<ref>cat</ref>在[[1, 2, 3, 4]]\rfence[[1, 2, 3, 4]]", ["cat", "fence"]),
        ("qwen3-vl", 'The label: see below\n{"bbox_2d": [1,2,3,4]}', [None]),
        ("qwen3-vl", '{"bbox_2d": [1,2,3,4], "label": "sign "STOP", red" // note\n}', ['sign "STOP", red']),
        ("internvl", "I see no <ref>barn</ref>. The goat is at [[1, 2, 3, 4]]", [None]),
        (
            "qwen3-vl",
            '[{"bbox_2d": [1,2,3,4], "text_content": "EXIT"}, {"name": "a", "point_2d": [1,2]}]',
            ["EXIT", "a"],
        ),
        ("qwen3-vl", '{"name": "Bob", "bbox_2d": [1,2,3,4], "Label": "man"}', ["man"]),
        (
            "qwen3-vl",
            '{"parts": [{"bbox_2d": [1,2,3,4]}, {"bbox_2d": [1,2,3,4], "label": "b"}], "label": "a"}',
            ["a", "b"],
        ),
        ("qwen3-vl", '{"bbox_2d": [1,2,3,4], "bbox_2d": [1,2,3,4], "label": "dog"}', [None, "dog"]),
        ("qwen3-vl", '{"bbox_2d": [[1,2,3,4], ["1","2","3","4"]], "labels": ["a", "b"]}', ["a", "b"]),
        ("qwen3-vl", """{"label": "12" pizza", "bbox_2d": [1,2,3,4]}""", ['12" pizza']),
        (
            "qwen3-vl",
            "{'label': 'men's hat', 'bbox_2d': [1,2,3,4]}, {bbox_2d: [1,2,3,4], label: a}",
            ["men's hat", "a"],
        ),
        (
            "florence-2",
            "Total: 1,2,3,4! Ok<loc_1><loc_1><loc_9><loc_1><loc_9><loc_5><loc_1><loc_5>",
            ["Total: 1,2,3,4! Ok"],
        ),
    ],
)
def test_loose_writing(dialect, text, labels):
    found = parse(text, dialect)
    assert (found.labels + found.point_labels, found.problems) == (labels, [])


@pytest.mark.parametrize(
    ("dialect", "text", "reason"),
    [
        ("qwen-vl", "<box>(9,9),(1,1)</box>", "ends before it starts"),
        ("qwen-vl", "<box>(1,2),(3,4),(5,6)</box>", "malformed"),
        ("qwen-vl", "<quad>(1,2),(3,4),(5,6),(7,8)</quad>", "malformed"),
        ("qwen3-vl", '{"bbox_2d": [1, 2, 3, 1400]}', "1400 is outside 0 to 1000"),
        ("qwen3-vl", '{"bbox_2d": [0.1, 0.2, 0.3, 0.4]}', "fractions"),
        ("qwen3-vl", '{"bbox_2d": [1, 2, NaN, 1e999]}', "4 numbers"),
        ("qwen3-vl", '{"bbox_2d": [1, 2]}', "4 numbers"),
        ("qwen3-vl", '{"bbox": [1, 2, 3, 4]}', "not in this dialect"),
        ("gemini", '{"box_2d": __import__("os").getcwd()}', "4 numbers"),
        ("internvl", "<box>[[1, 2, 3]]</box>", "malformed"),
        ("internvl", "<box>[[1 2 3 4]]</box>", "malformed"),
        ("qwen3-vl", '{"point": [1, 2]}', "not in this dialect"),
        ("shikra", "cat[0.1 0.3 0.2 0.4]", "not in this dialect"),
        ("shikra", "[0.1,0.0,0.2,0.1]", "padding"),
        ("paligemma", "<loc0001>" * 5 + " cat", "malformed"),
        ("kosmos-2", "<patch_index_0001><patch_index_1024>", "outside 0 to 1023"),
        ("gemini", '[{"box_2d": [10, 8, 83"3, 469], "label": "dog"}]', "4 numbers"),
        ("qwen3-vl", '[{"bbox_2d": [1"0, 8, 83"3, 469], "label": "dog"}]', "4 numbers"),
        ("qwen3-vl", "It is at (300, 120).", "not in this dialect"),
        ("florence-2", "".join(f"<loc_{n}>" for n in (5, 1, 9, 3, 9, 7, 5, 9, 1, 7, 1, 3)), "polygon"),
        ("molmo", '<tracks coords="0.0 1 250 400;0.5 1 260 410">cup</tracks>', "video frames"),
        ("molmo", '<points coords="1 1 250 400 2 700">cup</points>', "malformed"),
        ("molmo", '<points coords="1 1 250 40', "cut off"),
        ("molmo", '<point x="1" alt="cat">cat</point>', "malformed"),
    ],
)
def test_what_is_no_box_is_a_problem(dialect, text, reason):
    found = parse(text, dialect)
    assert found.boxes == found.points == []
    (problem,) = found.problems
    assert reason in problem


@given(st.lists(st.sampled_from([text[i : i + 7] for text in WRITTEN.values() for i in range(0, len(text), 3)])))
def test_no_text_raises_or_leaves_the_image(pieces):
    for dialect in DIALECTS:
        found = parse("".join(pieces), dialect)
        assert all(0 <= x0 <= x1 <= 2000 and 0 <= y0 <= y1 <= 1000 for x0, y0, x1, y1 in found.boxes)


def test_kosmos_agrees_with_its_processor():
    kosmos = pytest.importorskip("transformers.models.kosmos2.processing_kosmos2")
    shares = np.sort(np.random.default_rng(0).random((200, 2, 2)), axis=1).reshape(-1, 4)
    text = write(shares * (SIZE * 2), ["cat"] * 200, "kosmos-2")
    ((_, _, pairs),) = kosmos.extract_entities_with_patch_indices(text)
    assert pairs == [kosmos.coordinate_to_patch_index(box, 32) for box in shares]
    expected = np.multiply([kosmos.patch_index_to_coordinate(*pair, 32) for pair in pairs], SIZE * 2)
    assert np.allclose(parse(text, "kosmos-2").boxes, expected)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"dialect": "qwen"}, "unknown dialect"),
        ({"dialect": "qwen2.5-vl"}, "pass input_size"),
        ({"dialect": "molmo"}, "points only"),
        ({"boxes": [[1, 2]]}, "boxes only"),
        ({"boxes": [[9, 9, 5, 5]]}, "xywh"),
        ({"boxes": [[0, 0, np.nan, 5]]}, "not finite"),
        ({"boxes": [[0, 1200, 5, 1300]]}, "outside the 2000×1000"),
        ({"boxes": [[0.1, 0.1, 0.5, 0.5]]}, "in pixels"),
        ({"labels": ["cat ; dog"]}, "cannot carry the label"),
        ({"size": 640}, "width, height"),
    ],
)
def test_what_cannot_be_written(kwargs, message):
    with pytest.raises(ValueError, match=message):
        format_boxes(**{"boxes": [CAT], "labels": ["cat"], "dialect": "paligemma", "size": SIZE} | kwargs)


@pytest.mark.parametrize(
    ("dialect", "text", "label"),
    [
        ("qwen2.5-vl", '```xml\n<points x1="252" y1="126" alt="kettle">kettle</points>\n```', "kettle"),
        ("qwen2-vl", "click(start_box='<|box_start|>(250,250)<|box_end|>')", None),
        ("qwen2-vl", "click(start_box='(250,250)')", None),
        ("molmo", '<points coords="1 1 250 250">cups</points>', "cups"),
    ],
)
def test_other_ways_to_write_a_point(dialect, text, label):
    found = parse(text, dialect)
    assert (found.points, found.point_labels, found.problems) == ([[500, 250]], [label], [])


@pytest.mark.parametrize("text", ['{BOX, "animal": "cat"}', '{"caption": "A street", "animal": [{BOX}]}'])
def test_a_label_under_an_unknown_key_is_a_problem(text):
    found = parse(text.replace("BOX", '"bbox_2d": [1, 2, 3, 4]'), "qwen3-vl")
    assert found.labels == [None]
    assert "'animal'" in found.problems[0]


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("quote", "\"'")
def test_a_stray_quote_never_changes_a_shape_or_swaps_a_label(dialect, quote):
    text = write([CAT, [310, 110, 1510, 910], [1210, 210, 1810, 810]], ["cat", "dog", "dog"], dialect)
    whole = parse(text, dialect)
    truth = dict(zip(map(tuple, whole.boxes + whole.points), ["cat", "dog", "dog"], strict=True))
    for index in range(len(text) + 1):
        for damaged in (text[:index] + quote + text[index:], text[:index] + text[index:].replace(quote, "", 1)):
            found = parse(damaged, dialect)
            shapes = dict(zip(map(tuple, found.boxes + found.points), found.labels + found.point_labels, strict=True))
            assert shapes.keys() <= truth.keys(), damaged
            assert len(shapes) == 3 or found.problems, damaged
            assert all(label == truth[shape] for shape, label in shapes.items() if label in ("cat", "dog")), damaged


def test_florences_ocr_regions_agree_with_its_processor():
    florence = pytest.importorskip("transformers.models.florence2.processing_florence2")
    processor = florence.Florence2PostProcessor({}, types.SimpleNamespace(all_special_tokens=[]))
    rng, text = np.random.default_rng(0), ""
    for label in ["EXIT", "Total: 5", ".5 kg", "Hello! World", "1. Tea"] * 20:
        corners = np.array([0, 1, 1 + 0.3j, 0.3j]) * rng.uniform(30, 250) * np.exp(1j * rng.uniform(0, 7)) + 500 + 500j
        text += label + "".join(f"<loc_{corner.real:.0f}><loc_{corner.imag:.0f}>" for corner in corners)
    regions = processor.parse_ocr_from_text_and_spans(text, None, SIZE)
    quads = np.reshape([region["quad_box"] for region in regions], (-1, 4, 2))
    found = parse(text, "florence-2")
    assert (found.labels, found.problems) == ([region["text"] for region in regions], [])
    assert np.allclose(found.boxes, np.hstack([quads.min(1), quads.max(1)]), atol=1)


@pytest.mark.parametrize(
    "text",
    [
        '{"bbox_2d": [125，250，500，750]，"label"："猫，狗"}',
        "｛“bbox_2d”：［125，250，500，750］，“label”：“猫，狗”｝",
        '<think>{"bbox_2d": [1, 2, 3, 4]}? No.</think>{"bbox_2d": [125, 250, 500, 750], "label": "猫，狗"}',
        '{"bbox_2d": [1, 2, 3, 4]}? No.</think>{"bbox_2d": [125, 250, 500, 750], "label": "猫，狗"}',
    ],
)
def test_full_width_punctuation_is_read_and_a_draft_is_not(text):
    found = parse_boxes(text, "qwen3-vl", SIZE)
    assert (found.boxes, found.labels, found.problems) == ([CAT], ["猫，狗"], [])


@pytest.mark.parametrize("dialect", WRITTEN)
@pytest.mark.parametrize(
    "text",
    [
        '{"x1":10,"y1":20,"x2":300,"y2":400,"label":"cat"}',
        '{"x": 10, "y": 20}',
        '{"a": 10, "b": 20, "c": 300, "d": 400}',
        "<cat>10 20 300 400</cat>",
        "（10；20）（300；400）",
        "<think>ANSWER</think>There is none.",
        "<think>ANSWER",
    ],
)
def test_what_looks_like_a_box_and_gives_none_is_a_problem(dialect, text):
    found = parse_boxes(text.replace("ANSWER", WRITTEN[dialect]), dialect, SIZE, input_size=INPUT)
    assert (found.boxes, found.points, bool(found.problems)) == ([], [], True)
