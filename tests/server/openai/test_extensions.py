"""What clients of vLLM and llama.cpp send has the meaning that it has there."""

import json

import pytest

from budwood.errors import InvalidArgumentError
from budwood.generation import GenerateConfig
from budwood.server.http.listener import bind
from support.serving import HELLO, HOST, serving, wait_until

CHAT = "/v1/chat/completions"
BODY = {"messages": HELLO, "max_tokens": 6, "temperature": 0}


def answer(server, body, **options):
    response = server.request(CHAT, body, **options)
    assert response.status == 200, response.text
    return response.json["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 6.0},
        {"stop": ""},
        {"cache_control": {"type": "ephemeral"}},
        {"prompt_cache_breakpoint": {}},
        {"reasoning_effort": "none"},
    ],
    ids=str,
)
def test_a_harmless_field_changes_nothing(server, fields):
    assert answer(server, BODY | fields) == answer(server, BODY)


def test_an_offer_of_http2_is_ignored(server):
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    assert answer(server, BODY, headers=headers) == answer(server, BODY)


def test_structured_outputs_with_no_limit_on_tokens(server):
    for constraint in ({"choice": ["x" * 30]}, {"regex": "x{30}"}, {"grammar": f'root ::= "{"x" * 30}"'}):
        assert answer(server, BODY | {"max_tokens": -1, "structured_outputs": constraint}) == "x" * 30


def test_the_last_message_can_be_continued(server, llm):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    expected = llm.generate(llm.tokenizer.render_chat(HELLO) + "Well,", max_tokens=6)[0].text
    assert answer(server, BODY | {"messages": messages, "continue_final_message": True}) == expected


def test_usage_can_come_with_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    lines = server.request(
        CHAT, BODY | {"stream": True, "stream_options": options, "ignore_eos": True}
    ).text.split("\n\n")
    counts = [json.loads(line[6:])["usage"]["completion_tokens"] for line in lines[:-2]]
    assert counts == [0, 1, 2, 3, 4, 5, 6, 6]


def test_a_port_is_held_from_the_start():
    with bind(HOST, 0) as first, pytest.raises(InvalidArgumentError, match="another port"):
        bind(HOST, first.getsockname()[1])


def test_defaults_yield_to_a_request_and_the_log_holds_no_text(llm, capsys):
    with serving(llm, defaults=GenerateConfig(choices=["yes"]), log_requests=True) as server:
        assert answer(server, BODY) == "yes"
        assert answer(server, BODY | {"structured_outputs": {"regex": "no"}}) == "no"
        wait_until(server.is_empty)
    log = capsys.readouterr().err
    assert f"POST {CHAT} 200" in log and "model=base prompt_tokens=" in log and "Hello" not in log
