"""Every way of writing a message gives one normal form, or an error that names the field."""

import pytest

from budwood.chat.messages import MessageError, normalize_messages

CALL = {"type": "function", "function": {"name": "f", "arguments": {"a": "é"}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
TEXT = {"type": "text", "text": "a"}


@pytest.mark.parametrize(
    ("given", "normal"),
    [
        ({"role": "developer", "content": "a", "name": None}, {"role": "system", "content": "a"}),
        ({"role": " Human", "content": [TEXT, TEXT]}, {"role": "user", "content": "a\na"}),
        ({"role": "gpt", "content": 42, "tool_calls": []}, {"role": "assistant", "content": "42"}),
        ({"role": "assistant", "refusal": "No"}, {"role": "assistant", "content": "No"}),
        ({"role": "tool", "content": {"a": "é"}}, {"role": "tool", "content": '{"a": "é"}'}),
        ({"role": "tool", "content": [{"type": "cat"}]}, {"role": "tool", "content": '[{"type": "cat"}]'}),
        ({"role": "tool", "content": []}, {"role": "tool", "content": "[]"}),
        ({"role": "function", "content": [TEXT], "name": "f"}, {"role": "tool", "content": "a", "name": "f"}),
        ({"role": "assistant", "content": None, "tool_calls": [CALL["function"]]}, CALLING),
        ({"role": "assistant", "function_call": {"name": "f", "arguments": '{"a": "\\u00e9"}'}}, CALLING),
    ],
)
def test_the_normal_form(given, normal):
    assert normalize_messages([given]) == normalize_messages([normal]) == [normal]


def test_reasoning_gets_every_name_that_templates_use():
    (message,) = normalize_messages([{"role": "assistant", "content": "a", "reasoning": "r"}])
    assert message["reasoning_content"] == message["thinking"] == "r"


@pytest.mark.parametrize(
    ("message", "path"),
    [
        ("hi", ""),
        ({"content": "a"}, ".role"),
        ({"role": "robot", "content": "a"}, ".role"),
        ({"role": "user"}, ".content"),
        ({"role": "user", "content": {"a": 1}}, ".content"),
        ({"role": "user", "content": [{"type": "image_url"}]}, ".content[0].type"),
        ({"role": "user", "content": [{"type": "text"}]}, ".content[0].text"),
        ({"role": "assistant", "tool_calls": [{}]}, ".tool_calls[0]"),
        (CALLING | {"tool_calls": [{"name": "f", "arguments": "{"}]}, ".tool_calls[0].function.arguments"),
        (CALLING | {"tool_calls": [{"name": "f", "arguments": "[1]"}]}, ".tool_calls[0].function.arguments"),
    ],
)
def test_a_fault_names_its_field(message, path):
    with pytest.raises(MessageError) as caught:
        normalize_messages([CALLING, message])
    assert caught.value.path == f"messages[1]{path}"
