import json

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response

import budwood as bw
from budwood.server import run_batch
from support.replies import CLOCK, FULL_REPLY, THINKING_TEMPLATE, WEATHER, make_chat_model
from support.serving import HELLO

BODY = {"model": "base", "messages": HELLO, "tools": [WEATHER, CLOCK]}
CALLS = [("weather", {"city": "Oslo"}), ("clock", {})]


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


def test_a_reply_has_its_parts_whole_and_streamed(scripted):
    scripted.script.reply = FULL_REPLY
    whole = ChatCompletion.model_validate(scripted.request("/v1/chat/completions", BODY).json)
    with scripted.client.chat.completions.stream(model="base", messages=HELLO, extra_body=BODY) as stream:
        for event in stream:
            if event.type == "chunk":
                ChatCompletionChunk.model_validate(event.chunk.to_dict())
        joined = stream.get_final_completion()
    for (choice,) in (whole.choices, joined.choices):
        message = choice.message
        assert (message.reasoning_content, message.content, calls_of(message)) == (
            "Cold?",
            "Let me see.",
            CALLS,
        )
        assert (choice.finish_reason, len({call.id for call in message.tool_calls})) == ("tool_calls", 2)
    assert 5 < whole.usage.completion_tokens_details.reasoning_tokens < 21


def test_calls_and_results_return_to_the_prompt(scripted):
    scripted.script.reply = FULL_REPLY
    message = scripted.client.chat.completions.create(**BODY).choices[0].message
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": call.function.name.upper()}
        for call in message.tool_calls
    ]
    scripted.script.reply = "Done."
    answer = scripted.client.chat.completions.create(
        **BODY | {"messages": [*HELLO, message, *results]}
    ).choices[0]
    assert (answer.message.content, answer.message.tool_calls, answer.finish_reason) == (
        "Done.",
        None,
        "stop",
    )
    for part in ('"arguments": {"city": "Oslo"}', "returned: WEATHER", "CLOCK", "Runs clock."):
        assert part in scripted.script.prompt


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_is_cut_off_is_not_returned(scripted, stream):
    scripted.script.reply = FULL_REPLY
    response = scripted.request("/v1/chat/completions", BODY | {"max_tokens": 70, "stream": stream})
    assert (response.status, '"length"' in response.text, "tool_call" in response.text) == (200, True, False)


def test_every_sample_makes_the_named_call(server):
    choice = {"type": "function", "function": {"name": "weather"}}
    choices = server.client.chat.completions.create(**BODY, tool_choice=choice, n=3, seed=0).choices
    assert [[name for name, _ in calls_of(each.message)] for each in choices] == [["weather"]] * 3
    assert {each.message.content for each in choices} == {None}


def test_batch_rows_get_the_calls_that_llm_makes(tmp_path):
    folder = make_chat_model(tmp_path / "model", template=THINKING_TEMPLATE)
    options = {
        "tools": [WEATHER],
        "tool_choice": "weather",
        "thinking_token_budget": 5,
        "temperature": 1,
        "seed": 1,
    }
    rows = [
        {"messages": HELLO, **options},
        {"url": "/v1/chat/completions", "body": {"messages": HELLO, **options}},
        {"url": "/v1/responses", "body": {"input": HELLO, **options}},
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name, running in (("a", 1), ("b", 8)):
        limits = bw.SchedulerLimits(max_running=running)
        run_batch(folder, tmp_path / "rows.jsonl", tmp_path / name, reply_format="gemma4", limits=limits)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    plain, chat, response = map(json.loads, (tmp_path / "a").read_text().split("\n")[:3])
    expected = bw.LLM(folder, reply_format="gemma4").chat(HELLO, **options)
    (call,) = expected.tool_calls
    assert (plain["tool_calls"], plain["reasoning"]) == ([vars(call)], expected.reasoning)
    assert calls_of(ChatCompletion.model_validate(chat["response"]["body"]).choices[0].message) == [
        (call.name, call.arguments)
    ]
    assert (
        json.loads(Response.model_validate(response["response"]["body"]).output[-1].arguments)
        == call.arguments
    )


def test_too_many_calls_are_refused(scripted):
    made = [{"role": "assistant", "tool_calls": [{"name": "f"}] * 4097}]
    error = scripted.request("/v1/chat/completions", {"messages": made}).json["error"]
    assert (error["param"], error["code"]) == ("messages", "limit_exceeded")
