import tracemalloc

import pytest
from hypothesis import given, settings, strategies as st

import budwood as bw
from budwood import Reply, ToolCall
from budwood.chat.replies.formats import FORMATS
from budwood.chat.replies.parser import ReplyParser
from support.replies import streamed, tool

ONE = [ToolCall("f", {"x": 1})]
CALL = '{"name": "f", "arguments": {"x": 1}}'
CALLS = [ToolCall("f", {"n": -1.5, "s": 'a "b"\n\\é', "z": {"k": [True, None, "1"]}}), ToolCall("g", {})]
PIECES = [
    *{mark: None for format in FORMATS.values() for mark in format.marks},
    *("<think>", "</think>", "[THINK]", "[/THINK]", CALL, "f(x=1)", "call:f", "{x:1}", "f>", "x>", '"name"'),
    *"{}[](),:;\"'\\ \n<f1é",
]


@pytest.mark.parametrize("format", FORMATS)
def test_a_written_call_is_read_back_and_no_prefix_gives_another(format):
    text = FORMATS[format].write(CALLS)
    assert bw.parse_reply(text, format) == Reply(tool_calls=CALLS)
    for end in range(len(text)):
        calls = bw.parse_reply(text[:end], format).tool_calls
        assert calls == CALLS[: len(calls)]
        assert streamed(text, [end], format) == Reply(tool_calls=CALLS)


@pytest.mark.parametrize("format", FORMATS)
@settings(max_examples=60)
@given(pieces=st.lists(st.sampled_from(PIECES), max_size=10), place=st.integers(0, 200), opens=st.booleans())
def test_any_text_streams_to_its_whole_parse(format, pieces, place, opens):
    written, prompt = FORMATS[format].write(CALLS), "<think>" * opens
    for text in ("".join(pieces), written[:place] + "".join(pieces[:2]) + written[place:]):
        assert streamed(text, range(len(text)), format, prompt=prompt) == bw.parse_reply(
            text, format, prompt=prompt
        )


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("hermes", f"<tool_call>{CALL}"),
        ("hermes", f"<tool_call>{CALL[:-1]}</tool_call>"),
        ("hermes", f"<tool_call>{CALL}}}</tool_call>"),
        ("hermes", f"<tool_call>\n```json\n{CALL}\n```\n</tool_call>"),
        ("hermes", f"<tool_call>[{CALL},]</tool_call>"),
        ("hermes", "<tool_call>{'name': 'f', 'parameters': {x: 1,},}</tool_call>"),
        ("hermes", r'<tool_call>{"name": "f", "arguments": "{\"x\": 1}"}</tool_call>'),
        ("smollm2", f"<tool_call>[\n{CALL}\n</tool_call>"),
        ("qwen3_xml", "<tool_call><function=f><parameter=x>1</parameter></tool_call>"),
        ("mistral", '[TOOL_CALLS]f{"x": 1}'),
        ("gemma4", '<|tool_call>call:f{"x": 1<tool_call|>'),
        ("lfm2", "<|tool_call_start|>f(x = 1,)<|tool_call_end|>"),
        ("lfm2", f"<|tool_call_start|>[{CALL}]<|tool_call_end|>"),
    ],
)
def test_a_slip_that_leaves_no_doubt_is_recovered(format, text):
    assert bw.parse_reply(text, format) == Reply(tool_calls=ONE)


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "f", "arguments": {"x": 1, "x": 2}}',
        '{"name": "f", "arguments": {"x": 1}, "y": 2}',
        '{"name": "f", "arguments": {"x": 1}}, "y": 2}',
        '{"name": "f", "arguments": {"x": NaN}}',
        '{"name": "f", "arguments": {"x": 1e999}}',
        '{"name": "f", "arguments": {"x": "a "b" c"}}',
        r'{"name": "f", "arguments": {"x": "\ud800"}}',
        '{"name": "f", "arguments": [1]}',
        '{"arguments": {"x": 1}}',
        '{"name": "f", "arguments": {"x": ' + "[" * 5000,
        '{"name": "f", "arguments": {"x": ' + "9" * 5000 + "}}",
    ],
    ids=lambda body: body[:50],
)
def test_a_call_that_leaves_a_doubt_stays_text(body):
    text = f"<tool_call>{body}</tool_call>"
    assert bw.parse_reply(text) == Reply(text)


def test_text_without_marks_is_content_to_the_last_space():
    for format in FORMATS:
        assert bw.parse_reply(" \n<a> [b] {c} <think>d</think> <tool_ ", format).content == (
            " \n<a> [b] {c} <think>d</think> <tool_ "
        )


def test_a_call_in_a_closed_thought_is_reasoning():
    thought = "Maybe " + FORMATS["qwen3_xml"].write(ONE)
    assert bw.parse_reply(f"{thought}</think>No.", "qwen3_xml", prompt="<think>\n") == Reply("No.", thought)


def test_a_schema_tells_strings_from_values():
    text = FORMATS["qwen3_xml"].write([ToolCall("f", {"a": "1", "b": 1, "c": None, "d": "true"})])
    maybe = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    tools = [tool("f", a={"type": "string"}, b={"type": "number"}, c=maybe, d=maybe)]
    assert bw.parse_reply(text, "qwen3_xml", tools).tool_calls[0].arguments == {
        "a": "1",
        "b": 1,
        "c": None,
        "d": "true",
    }


def test_unmarked_json_is_a_call_only_of_a_tool_on_offer():
    assert bw.parse_reply(CALL, "llama3", [tool("f")]).tool_calls == ONE
    assert bw.parse_reply(CALL, "llama3", [tool("g")]) == Reply(CALL)
    assert bw.parse_reply('{"name": "Ada"}', "llama3") == Reply('{"name": "Ada"}')


def test_an_unknown_format_is_refused_with_the_known_ones():
    with pytest.raises(bw.errors.InvalidArgumentError, match="'hermes', 'qwen3_xml'"):
        bw.parse_reply("", "glm")


@pytest.mark.parametrize("start", ["", "<think>", '<tool_call>{"name": "f", "arguments": {"x": "'])
def test_a_piece_does_not_copy_the_text_before_it(start):
    parser, piece = ReplyParser(FORMATS["hermes"]), "word "
    parser.feed(start + piece * 100_000)
    parser.feed(piece)  # here the buffer grows, by a share of its size
    tracemalloc.start()
    parser.feed(piece)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50_000
