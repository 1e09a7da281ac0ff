import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from support.replies import CLOCK, FULL_REPLY, WEATHER
from support.serving import HELLO, serving

TOOLS = [
    {"name": each["function"]["name"], "input_schema": each["function"]["parameters"]}
    for each in (WEATHER, CLOCK)
]
BODY = {"model": "base", "max_tokens": 300, "messages": HELLO}


@pytest.fixture
def messages(scripted):
    with anthropic.Anthropic(base_url=scripted.url, api_key="unused", max_retries=0) as client:
        yield client.messages


def test_thinking_text_and_tools_whole_and_streamed_and_sent_back(scripted, messages):
    scripted.script.reply = FULL_REPLY.removeprefix("<think>")
    body = BODY | {"tools": TOOLS, "system": "BRIEF", "thinking": {"type": "enabled", "budget_tokens": 100}}
    whole = Message.model_validate(scripted.request("/v1/messages", body).json)
    for event in messages.create(**body, stream=True):
        pydantic.TypeAdapter(RawMessageStreamEvent).validate_python(event.to_dict())
    with messages.stream(**body) as stream:
        joined = stream.get_final_message()
    for message in (whole, joined):
        thought, text, *uses = message.content
        assert (thought.thinking, text.text, message.stop_reason) == ("Cold?", "Let me see.", "tool_use")
        assert [(use.name, use.input) for use in uses] == [("weather", {"city": "Oslo"}), ("clock", {})]
    assert (joined.usage.input_tokens, joined.usage.output_tokens) == (
        whole.usage.input_tokens,
        whole.usage.output_tokens,
    )
    del body["max_tokens"]
    assert messages.count_tokens(**body).input_tokens == whole.usage.input_tokens

    results = [{"type": "tool_result", "tool_use_id": use.id, "content": "NINE"} for use in uses]
    turns = [*HELLO, {"role": "assistant", "content": joined.content}, {"role": "user", "content": results}]
    scripted.script.reply = "Nine."
    assert messages.create(**BODY | {"messages": turns}, tools=TOOLS).content[0].text == "Nine."
    assert (scripted.script.prompt.count("NINE"), "Oslo" in scripted.script.prompt) == (2, True)


def test_why_a_message_ends(scripted, messages):
    scripted.script.reply = "One. Two."
    endings = [
        messages.create(**BODY | more) for more in ({}, {"max_tokens": 2}, {"stop_sequences": ["x", ". T"]})
    ]
    assert [(each.stop_reason, each.stop_sequence) for each in endings] == [
        ("end_turn", None),
        ("max_tokens", None),
        ("stop_sequence", ". T"),
    ]
    forced = messages.create(**BODY, tools=TOOLS, tool_choice={"type": "tool", "name": "clock"})
    assert [block.name for block in forced.content] == ["clock"]


def test_a_last_turn_of_the_assistant_is_continued(scripted, messages):
    messages.create(**BODY | {"messages": [*HELLO, {"role": "assistant", "content": "Well,"}]})
    assert scripted.script.prompt.endswith("assistant\nWell,")


def test_errors_and_the_key_are_anthropics(llm):
    image = [{"role": "user", "content": [{"type": "image"}]}]
    with serving(llm, api_key="secret") as server:
        for key, body, status, kind in (
            ("wrong", {}, 401, "authentication_error"),
            ("secret", {"model": "other"}, 404, "not_found_error"),
            ("secret", {"messages": image}, 400, "invalid_request_error"),
            ("secret", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, 400, "invalid_request_error"),
        ):
            response = server.request("/v1/messages", BODY | body, headers={"x-api-key": key})
            assert (response.status, ErrorResponse.model_validate(response.json).error.type) == (status, kind)
