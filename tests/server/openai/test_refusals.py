"""Bad requests get a 4xx in OpenAI's shape that names the field, and leave nothing behind."""

import json
import typing

import pytest
from hypothesis import given, settings, strategies as st
from openai.types import ErrorObject
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsStreaming as CompletionParams

from budwood.generation import LLM
from budwood.server import limits
from support.serving import HELLO, schema_format, serving
from support.tiny_models import make_model

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
GOOD = {CHAT: {"messages": HELLO, "max_tokens": 2}, COMPLETIONS: {"prompt": "a", "max_tokens": 2}}
OFFICIAL = {
    CHAT: list(typing.get_type_hints(ChatParams)),
    COMPLETIONS: list(typing.get_type_hints(CompletionParams)),
}
EXTENSIONS = ["top_k", "min_p", "repetition_penalty", "ignore_eos", "stop_token_ids", "chat_template_kwargs"]


def refusal(response, status=400):
    assert response.status == status, response.text
    assert set(response.json["error"]) == {"message", "type", "param", "code"}
    return ErrorObject.model_validate(response.json["error"], strict=True)


def user(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize(
    ("path", "fields", "param", "words"),
    [
        (CHAT, {"messages": None}, "messages", "required"),
        (CHAT, {"messages": []}, "messages", "at least one"),
        (CHAT, {"messages": HELLO * 4097}, "messages", "4,096"),
        (CHAT, {"messages": ["hi"]}, "messages[0]", "object"),
        (CHAT, {"messages": [{"role": "robot", "content": ""}]}, "messages[0].role", "robot"),
        (CHAT, {"tools": [{"type": "web_search"}]}, "tools[0].type", "functions"),
        (CHAT, {"tools": [{"function": {"name": "a b"}}]}, "tools[0].function.name", "letters"),
        (CHAT, {"tools": [{"name": "f"}, {"name": "f"}]}, "tools[1]", "second tool"),
        (CHAT, {"tools": [{"name": "f", "parameters": {"type": "array"}}]}, "tools[0].parameters", "object"),
        (CHAT, {"tools": [{"name": "f"}] * 513}, "tools", "limit is 512"),
        (CHAT, {"tools": [{"name": "f"}], "tool_choice": "g"}, "tool_choice", "one of the tools"),
        (CHAT, {"reasoning_effort": "much"}, "reasoning_effort", "minimal"),
        (CHAT, {"messages": user(None)}, "messages[0].content", "required"),
        (CHAT, {"messages": user([{"type": "image_url"}])}, "messages[0].content[0].type", "image_url"),
        (CHAT, {"messages": user("\ud800")}, None, "surrogate"),
        (CHAT, {"messages": user("x" * 4_000_000)}, "messages", "or more"),
        (CHAT, {"tool_choice": "required"}, "tool_choice", "no tools"),
        (CHAT, {"store": True}, "store", "cannot be honoured"),
        (CHAT, {"temprature": 1}, "temprature", "did you mean temperature"),
        (CHAT, {"temperature": "1"}, "temperature", "from 0 to 2"),
        (CHAT, {"temperature": float("nan")}, "temperature", "NaN"),
        (CHAT, {"n": 129}, "n", "128"),
        (CHAT, {"n": True}, "n", "true"),
        (CHAT, {"max_tokens": 0}, "max_tokens", "at least 1"),
        (CHAT, {"max_completion_tokens": 3}, "max_tokens", "only one"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        (CHAT, {"stop": ["a"] * 65}, "stop", "64"),
        (CHAT, {"stop": "a" * 1025}, "stop", "1,024"),
        (CHAT, {"stop": [5]}, "stop", "a string"),
        (CHAT, {"logit_bias": {"267": 1}}, "logit_bias", "0 to 266"),
        (CHAT, {"logit_bias": dict.fromkeys(range(300), 1)}, "logit_bias", "300 tokens"),
        (CHAT, {"logit_bias": {"the": 1}}, "logit_bias", "the"),
        (CHAT, {"logit_bias": {"5": 101}}, "logit_bias", "-100 to 100"),
        (CHAT, {"stream_options": {"include_usage": True}}, "stream_options", "needs stream"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs", "cannot set"),
        (CHAT, {"response_format": {"type": "xml"}}, "response_format.type", "xml"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema", "required"),
        (CHAT, {"response_format": schema_format({"uniqueItems": True})}, None, "uniqueItems"),
        (CHAT, {"response_format": schema_format({"title": "x" * 300_000})}, None, "262,144"),
        (CHAT, {"response_format": {"type": "json_object"}, "ignore_eos": True}, None, "ignore_eos"),
        (COMPLETIONS, {"prompt": ""}, "prompt", "empty"),
        (COMPLETIONS, {"prompt": []}, "prompt", "empty"),
        (COMPLETIONS, {"prompt": [[1], [267]]}, "prompt", "267"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt", "token ids"),
        (COMPLETIONS, {"prompt": ["a"] * 1025}, "prompt", "1,024"),
        (COMPLETIONS, {"prompt": ["a"] * 9, "n": 128}, "prompt", "1,152"),
        (COMPLETIONS, {"n": 128, "max_tokens": 400, "logprobs": 20}, "max_tokens", "1,075,200"),
        (
            COMPLETIONS,
            {"prompt": [5] * 398, "echo": True, "n": 128, "logprobs": 20},
            "max_tokens",
            "1,075,200",
        ),
        (
            CHAT,
            {"n": 128, "max_tokens": 400, "logprobs": True, "top_logprobs": 20},
            "max_tokens",
            "1,048,576",
        ),
        (COMPLETIONS, {"logprobs": 21}, "logprobs", "0 to 20"),
        (COMPLETIONS, {"suffix": "end"}, "suffix", "cannot be honoured"),
        (COMPLETIONS, {"best_of": 3}, "best_of", "cannot be honoured"),
        ("/detokenize", {"tokens": [-1]}, "tokens", "-1"),
        ("/tokenize", {"text": "a"}, "prompt", "required"),
    ],
    ids=lambda value: ascii(value)[:32],
)
def test_a_bad_field_is_named(server, path, fields, param, words):
    error = refusal(server.request(path, GOOD.get(path, {}) | fields))
    assert (error.param, error.type) == (param, "invalid_request_error")
    assert words in error.message and len(error.message) < 300


@pytest.mark.parametrize("path", GOOD)
def test_every_official_field_is_known_and_none_is_ignored(server, path):
    for name in OFFICIAL[path]:
        response = server.request(path, GOOD[path] | {name: [[[]]]})
        assert refusal(response).param.partition("[")[0] == name
        assert response.json["error"]["code"] != "unknown_parameter"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "empty"),
        (b'{"prompt": ', "not valid JSON"),
        (b"[1]", "JSON object"),
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
        (b"[" * 100_000, "deeper than 100"),
        (b'{"seed": ' + b"9" * 5000 + b"}", "digits"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_body_is_explained(server, body, words):
    for path in (CHAT, "/tokenize"):
        assert words in refusal(server.request(path, body)).message


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_saved_by_windows_is_read(server, llm, encoding):
    body = json.dumps({"prompt": "é"}, ensure_ascii=False).encode(encoding)
    assert server.request("/tokenize", body).json["tokens"] == llm.tokenizer.encode("é")


def test_a_large_body_is_refused_before_it_is_sent(server):
    response = server.request(CHAT, b"", headers={"Content-Length": limits.MAX_BODY_BYTES + 1})
    assert "8,388,608" in refusal(response, 413).message


def test_a_large_body_of_unstated_length_is_refused_before_it_ends(server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 100)
    headers = {"Content-Length": None, "Transfer-Encoding": "chunked"}
    refusal(server.request(CHAT, b"65\r\n" + b" " * 101 + b"\r\n", headers=headers), 413)


def test_a_body_that_never_ends_is_given_up(server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BODY_SECONDS", 0.01)
    refusal(server.request(CHAT, b"{", headers={"Content-Length": 2}), 408)


def test_a_response_may_just_fill_its_limit(server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RESPONSE_TOKENS", 30)
    body = {"messages": HELLO, "n": 2, "logprobs": True, "top_logprobs": 2, "ignore_eos": True}
    for max_tokens in (None, 5):
        choices = server.request(CHAT, body | {"max_tokens": max_tokens}).json["choices"]
        assert [(len(c["logprobs"]["content"]), c["finish_reason"]) for c in choices] == [(5, "length")] * 2
    assert refusal(server.request(CHAT, body | {"max_tokens": 6})).code == "limit_exceeded"
    near_the_end = {"prompt": [5] * 1022, "max_tokens": 10**9, "ignore_eos": True}
    assert server.request(COMPLETIONS, near_the_end).json["usage"]["completion_tokens"] == 2


def test_no_request_can_name_a_file(server, adapters, folder, tmp_path):
    for path in (adapters["a"], folder):
        error = refusal(server.request(CHAT, GOOD[CHAT] | {"model": str(path)}), 404)
        assert error.code == "model_not_found" and "base, a, b" in error.message
    schema = tmp_path / "schema.json"
    schema.write_text('{"type": "null"}')
    linked = {"response_format": schema_format({"$ref": schema.as_uri()})}
    assert "cannot be enforced" in refusal(server.request(CHAT, GOOD[CHAT] | linked)).message


def test_unknown_routes_and_methods(server):
    assert "/v1/chat/completions" in refusal(server.request("/chat/completions", {}), 404).message
    response = server.request(CHAT)
    assert "GET" in refusal(response, 405).message and response.headers["allow"] == "POST"


def test_chat_needs_a_template(tmp_path):
    with serving(LLM(make_model(tmp_path, chat_template=None))) as server:
        assert "no chat template" in refusal(server.request(CHAT, GOOD[CHAT])).message


@pytest.mark.parametrize(
    "fields",
    [{"temperature": 1e-300}, {"temperature": 1e-40}, {"top_p": 0}, {"min_p": 1}, {"top_k": 10**30}],
    ids=str,
)
def test_the_edges_of_the_ranges_work(server, fields):
    assert server.request(CHAT, GOOD[CHAT] | fields).status == 200


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=4)
keys = st.sampled_from(
    ["role", "content", "type", "text", "json_schema", "schema", "include_usage", "5", "²"]
)
values = st.recursive(
    scalars | st.sampled_from(["user", "text", "json_schema"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=300)
@given(path=st.sampled_from(list(GOOD)), data=st.data())
def test_no_body_causes_a_5xx(server, path, data):
    names = st.sampled_from([name for name in OFFICIAL[path] + EXTENSIONS if name != "max_tokens"])
    response = server.request(path, GOOD[path] | data.draw(st.dictionaries(names, values, max_size=2)))
    assert response.status in (200, 400, 404), response.text
