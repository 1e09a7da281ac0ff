"""Calls and thoughts through `LLM`. The models are random, so all that is valid comes from the grammars."""

import json

import jsonschema
import pytest

import budwood as bw
from budwood.chat.replies.formats import FORMATS
from support.replies import CLOCK, THINKING_TEMPLATE, WEATHER, Script, make_chat_model, tool

USER = [{"role": "user", "content": "Hi"}]
BOOKING = tool(
    "weather_book",
    ["code", "guests", "nights"],
    code={"type": "string", "pattern": r"^[A-Z]{2}-\d$"},
    guests={"type": "array", "items": {"$ref": "#/$defs/guest"}, "minItems": 1, "maxItems": 2},
    nights={"type": "integer", "minimum": 1, "maximum": 30},
    note={"type": ["string", "null"], "minLength": 1, "maxLength": 3},
    pet={"anyOf": [{"type": "boolean"}, {"const": "社区"}]},
)
BOOKING["function"]["strict"] = True
BOOKING["function"]["parameters"]["$defs"] = {
    "guest": {
        "type": "object",
        "properties": {"adult": {"type": "boolean"}, "bed": {"enum": [1, "twin", None]}},
        "additionalProperties": False,
    }
}
TOOLS = [WEATHER, CLOCK, BOOKING]
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
ANSWER = {
    "type": "object",
    "properties": {"n": {"enum": [1]}},
    "required": ["n"],
    "additionalProperties": False,
}
TICK = bw.ToolCall("clock", {})


def check(calls):
    for call in calls:
        jsonschema.validate(call.arguments, SCHEMAS[call.name] | {"additionalProperties": False})


def scripted(llm, text, **options):
    return llm.chat(USER, logits_processors=[Script(llm.tokenizer, text)], **{"max_tokens": 400} | options)


@pytest.fixture(
    scope="module", params=[(name, kind) for name in FORMATS for kind in ("plain", "special")], ids="-".join
)
def caller(request, tmp_path_factory):
    name, kind = request.param
    special = [mark for mark in FORMATS[name].marks if kind == "special" and "=" not in mark]
    return bw.LLM(make_chat_model(tmp_path_factory.mktemp(name), special), reply_format=name), FORMATS[name]


@pytest.fixture(scope="module", params=[(), ("<think>", "</think>")], ids=["plain", "special"])
def thinker(request, tmp_path_factory):
    return bw.LLM(make_chat_model(tmp_path_factory.mktemp("thinker"), request.param, THINKING_TEMPLATE))


def test_a_random_model_makes_only_valid_calls(caller):
    llm, format = caller
    for seed in range(6):
        choice = "weather_book" if seed % 2 else "required"
        out = llm.chat(
            USER, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, temperature=2, seed=seed
        )
        assert (out.finish_reason, out.content, len(out.tool_calls)) == ("stop", None, 1), out.text
        assert choice in ("required", out.tool_calls[0].name)
        check(out.tool_calls)
        assert bw.parse_reply(out.text, format.name, TOOLS).tool_calls == out.tool_calls


def test_text_is_free_until_a_call_opens(caller):
    llm, format = caller
    assert scripted(llm, "No <need> {at} all.", tools=TOOLS).content == "No <need> {at} all."
    wrong = format.write([bw.ToolCall("weather_typo", {"town": 1})])
    opener = format.openers[0] * (format.name == "llama3")
    out = scripted(
        llm, "Sure." + opener + wrong, tools=TOOLS, parallel_tool_calls=False, temperature=1, seed=0
    )
    assert (out.content, len(out.tool_calls)) == ("Sure.", 1), out.text
    check(out.tool_calls)


def test_parallel_calls_stream_whole_and_can_be_forbidden(caller):
    llm, format = caller
    calls = [bw.ToolCall("weather", {"city": "Oslo"}), TICK][: 1 if format.name == "llama3" else 2]
    updates = list(
        llm.stream(USER, tools=TOOLS, logits_processors=[Script(llm.tokenizer, format.write(calls))])
    )
    assert (
        [call for update in updates for call in update.tool_calls]
        == updates[-1].completion.tool_calls
        == calls
    )
    assert updates[-1].completion.text == format.write(calls)
    assert scripted(llm, format.write(calls), tools=TOOLS, parallel_tool_calls=False).tool_calls == calls[:1]
    cut = scripted(llm, format.write(calls), tools=TOOLS, max_tokens=12)
    assert (cut.tool_calls, cut.finish_reason) == ([], "length")


def test_with_a_schema_a_reply_is_a_call_or_the_answer(caller):
    llm, format = caller
    assert scripted(llm, format.write([TICK]), tools=TOOLS, json_schema=ANSWER).tool_calls == [TICK]
    assert scripted(llm, '{"n": 1}', tools=TOOLS, json_schema=ANSWER).content == '{"n": 1}'


@pytest.mark.parametrize(
    "schema",
    [{"not": {"type": "null"}}, {"type": "array", "uniqueItems": True}, {"type": "string", "maxLength": "x"}],
)
def test_only_a_strict_tool_is_refused_for_a_schema_that_cannot_be_enforced(caller, schema):
    (llm, format), odd = caller, tool("odd", x=schema)
    assert scripted(llm, format.write([TICK]), tools=[odd, CLOCK]).tool_calls == [TICK]
    odd["function"]["strict"] = True
    with pytest.raises(bw.errors.InvalidArgumentError, match="strict schema for odd"):
        llm.chat(USER, tools=[CLOCK, odd])


def test_tool_choice_none_hides_the_tools(thinker):
    assert thinker.encode_chat(USER, tools=TOOLS, tool_choice="none") == thinker.encode_chat(USER)
    assert thinker.encode_chat(USER, tools=TOOLS) != thinker.encode_chat(USER)


def test_reasoning_comes_apart_and_a_schema_waits_for_it(thinker):
    text = '<think>\nOne.\n</think>\n\n{"n": 1}'
    for constraint in ({}, {"json_schema": ANSWER}, {"choices": ['{"n": 1}']}):
        out = scripted(thinker, text, **constraint)
        assert (out.reasoning, out.content, out.text) == ("One.", '{"n": 1}', text)
    assert json.loads(scripted(thinker, "<think>a</think>Words", json_schema=ANSWER).content) == {"n": 1}
    assert scripted(thinker, '{"n": 1}', json_schema=ANSWER).reasoning is None


@pytest.mark.parametrize("opened", [True, False])
def test_a_thought_ends_at_its_budget(thinker, opened):
    silent = THINKING_TEMPLATE.replace("enable_thinking is defined", "false")  # leaves it to the model
    variables = {} if opened else {"chat_template": silent}
    text = "<think>" * (not opened) + "x" * 300
    for options, tokens in (({"thinking_token_budget": 7}, 7), ({"reasoning_effort": "minimal"}, 128)):
        out = scripted(thinker, text, json_schema=ANSWER, chat_template_kwargs=variables, **options)
        assert (out.reasoning, out.content) == ("x" * tokens, '{"n": 1}')
        assert tokens < out.reasoning_tokens <= tokens + 16
    free = scripted(thinker, text[:20], thinking_token_budget=2, chat_template_kwargs=variables)
    assert free.reasoning == "xx"
    assert free.content.startswith("x")


def test_a_budget_never_splits_a_character(thinker):
    assert scripted(thinker, "社区社区", thinking_token_budget=4).reasoning == "社区"


def test_no_effort_turns_thinking_off(thinker):
    out = scripted(thinker, "<think>a", reasoning_effort="none", json_schema=ANSWER)
    assert thinker.tokenizer.decode(out.prompt_token_ids, False).endswith("</think>\n\n")
    assert (out.reasoning, out.text) == (None, '{"n": 1}')


def test_a_required_call_follows_the_thought_whatever_the_draft(thinker):
    options = {
        "tools": TOOLS,
        "tool_choice": "weather",
        "thinking_token_budget": 20,
        "temperature": 1,
        "seed": 3,
    }
    out = thinker.chat(USER, **options)
    assert out.reasoning
    assert [call.name for call in out.tool_calls] == ["weather"]
    assert bw.LLM(thinker.model.folder, draft="lookup").chat(USER, **options) == out
