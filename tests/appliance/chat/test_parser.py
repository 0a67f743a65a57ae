"""Splitting an answer into reasoning, content and calls."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from appliance.chat.parser import AnswerParser

CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "}</tool_call>\\"", "b": {}}}\n</tool_call>'
ARGUMENTS = '{"a": "}</tool_call>\\"", "b": {}}'
UNKNOWN = '<tool_call>{"name": "g", "arguments": {}}</tool_call>'
SECTION = (
    f"<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>"
    f"{ARGUMENTS}<|tool_call_end|> <|tool_call_begin|>f:1<|tool_call_argument_begin|>{{}}"
    "<|tool_call_end|><|tool_calls_section_end|>"
)
GEMMA = '<|tool_call>call:f{a:<|"|>x, y: "é"<|"|>,b:{ c :[1,true,<|"|><|"|>]}}<tool_call|>'
VALUES = {"text": "7", "maybe": "None", "n": "7", "flag": "True", "list": "[1]", "any": "a\nb"}
XML = "<tool_call>\n<function=f>\n{}</function>\n</tool_call>".format(
    "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in VALUES.items())
)
TYPES = {"text": {"type": "string"}, "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]}}
TOOLS = {"f": {"properties": TYPES}}


def parse(*pieces, tools=TOOLS, opened=""):
    parser, streamed = AnswerParser(tools, opened=opened), {}
    for place, piece in enumerate([*pieces, ""]):
        for part, text, _ in parser.feed(piece, final=place == len(pieces)):
            streamed[part.index] = streamed.get(part.index, "") + text
    assert list(streamed.values()) == [part.text for part in parser.parts]
    return [(part.name or part.kind, part.text) for part in parser.parts]


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("", [("content", "")]),
        (" a < b \n", [("content", " a < b \n")]),
        ("<think>\nhm\n</think>\n\nYes", [("reasoning", "hm"), ("content", "Yes")]),
        ("<think>\n\n</think>\n\nYes", [("content", "Yes")]),
        ("<think>cut", [("reasoning", "cut")]),
        ("Use <think> tags", [("content", "Use <think> tags")]),
        (f"Sure.\n{CALL}\n{CALL}\n", [("content", "Sure."), ("f", ARGUMENTS), ("f", ARGUMENTS)]),
        (f"{CALL} Done", [("f", ARGUMENTS), ("content", "Done")]),
        ('<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', [("f", '{"a": 1}')]),
        ('<tool_call>{"name": "f"}', [("f", "{}")]),
        ('<tool_call>{"name": "f", "arguments": {"a": "cu', [("f", '{"a": "cu')]),
        ('<tool_call>{"name": "f", "arguments": {"a": 1</tool_call>', [("f", '{"a": 1')]),
        (f"So {UNKNOWN}", [("content", f"So {UNKNOWN}")]),
        ("<tool_call>no JSON", [("content", "<tool_call>no JSON")]),
        (f"So {SECTION}", [("content", "So"), ("f", ARGUMENTS), ("f", "{}")]),
        (GEMMA, [("f", '{"a": "x, y: \\"é\\"", "b": {"c": [1, true, ""]}}')]),
        ("<|channel>thought\nhm<channel|>Yes", [("reasoning", "hm"), ("content", "Yes")]),
        ("<|tool_call>call:f{a:<tool_call|>", [("content", "<|tool_call>call:f{a:<tool_call|>")]),
        (
            XML,
            [
                (
                    "f",
                    '{"text": "7", "maybe": null, "n": 7, "flag": true, "list": [1], '
                    '"any": "a\\nb"}',
                )
            ],
        ),
    ],
)
def test_an_answer_comes_apart_whole_or_a_character_at_a_time(text, parts):
    assert parse(text) == parse(*text) == parts


def test_a_call_is_text_when_no_tools_were_offered():
    assert parse(CALL, tools={}) == [("content", CALL)]


@pytest.mark.parametrize("text", ["hm\n</think>\n\nYes", "<think>hm</think>Yes"])
def test_the_prompt_may_have_begun_the_reasoning(text):
    parts = [("reasoning", "hm"), ("content", "Yes")]
    assert parse(text, opened="<think>") == parse(*text, opened="<think>") == parts


FRAGMENTS = [
    *(SECTION, SECTION[:40], GEMMA, GEMMA[:19], XML, XML[:25], "</function>", "<channel|>"),
    CALL,
    CALL[:30],
    CALL[:47],
    UNKNOWN,
    "<think>",
    "</think>",
    "</tool_call>",
    *'<\n "\\{}a',
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join), st.data())
def test_the_parts_do_not_depend_on_where_the_blocks_end(text, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=6)))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert parse(*pieces) == parse(text)
