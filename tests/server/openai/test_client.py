"""Every feature, through the official client, against the same request made in process."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from budwood.generation import LLM
from support.serving import BOUNDED_SCHEMA, HELLO, schema_format, serving
from support.tiny_models import END_ID, make_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

PROMPT = "the rain in the north"
SAMPLED = {"temperature": 1.0, "seed": 7, "max_tokens": 12}


def chat(client, **fields):
    return client.chat.completions.create(**{"model": "base", "messages": HELLO} | fields)


def complete(client, **fields):
    return client.completions.create(**{"model": "base", "prompt": PROMPT} | fields)


def log_softmax(logits):
    logits = logits.astype(np.float64)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def test_models_are_listed_and_retrieved(client):
    models = list(client.models.list())
    assert [(model.id, model.parent) for model in models] == [("base", None), ("a", "base"), ("b", "base")]
    assert Model.model_validate(client.models.retrieve("a").to_dict()) == models[1]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("some/other")


def test_chat_has_the_official_shape(client, llm):
    expected = llm.chat(HELLO, **SAMPLED)
    answer = ChatCompletion.model_validate(chat(client, **SAMPLED).to_dict(), strict=True)
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    counts = len(expected.prompt_token_ids), len(expected.token_ids)
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (*counts, sum(counts))
    assert answer.model == "base" and answer.id != chat(client, **SAMPLED).id


def test_completion_has_the_official_shape_and_defaults(client, llm):
    answer = Completion.model_validate(complete(client, seed=3).to_dict(), strict=True)
    assert answer.choices[0].text == llm.generate(PROMPT, seed=3, temperature=1, max_tokens=16)[0].text


def test_a_model_that_samples_sets_the_default_temperature(tmp_path):
    llm = LLM(make_model(tmp_path, generation={"do_sample": True, "temperature": 0.3, "top_k": 9}))
    with serving(llm) as server:
        text = complete(server.client, seed=1).choices[0].text
    assert text == llm.generate(PROMPT, seed=1, temperature=0.3, top_k=9, max_tokens=16)[0].text


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": 0},
        {"temperature": 0.4},
        {"top_p": 0.2},
        {"top_k": 3},
        {"min_p": 0.4},
        {"seed": -8},
        {"repetition_penalty": 30},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"logit_bias": {70: 6}},
        {"max_tokens": 3},
    ],
    ids=str,
)
def test_each_setting_reaches_the_sampler(client, llm, setting):
    usual = SAMPLED | {"max_tokens": 40, "ignore_eos": True}
    expected = llm.generate(PROMPT, **usual | setting)[0].text
    assert expected != llm.generate(PROMPT, **usual)[0].text
    assert complete(client, extra_body=usual | setting).choices[0].text == expected
    answer = chat(client, extra_body=usual | setting)
    assert answer.choices[0].message.content == llm.chat(HELLO, **usual | setting).text


def test_max_completion_tokens(client):
    answer = chat(client, max_completion_tokens=5, logit_bias={END_ID: -100})
    assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (5, "length")


def test_end_and_stop_tokens_finish(client):
    assert chat(client, logit_bias={END_ID: 100}).choices[0].finish_reason == "stop"
    answer = complete(client, logit_bias={70: 100}, extra_body={"stop_token_ids": [70]})
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("stop", 1)


def test_model_picks_the_adapter_and_the_cache_keeps_them_apart(client, folder, adapters):
    cold, prompt = LLM(folder, adapters=adapters, prefix_cache=False), PROMPT * 8
    texts = []
    for name in ("a", "b", "base", "a"):
        answer = complete(client, model=name, prompt=prompt, temperature=0)
        texts.append(answer.choices[0].text)
        assert answer.model == name
        assert (
            texts[-1]
            == cold.generate(prompt, adapter=None if name == "base" else name, max_tokens=16)[0].text
        )
    assert len(set(texts)) == 3 and answer.usage.prompt_tokens_details.cached_tokens >= 64


@pytest.mark.parametrize("prompts", [["an", PROMPT], [[5, 6, 7], [9]]])
def test_lists_of_prompts_with_n(client, llm, prompts):
    expected = llm.generate(prompts, n=3, **SAMPLED)
    answer = complete(client, prompt=prompts, n=3, best_of=3, **SAMPLED)
    assert [(choice.index, choice.text) for choice in answer.choices] == list(
        enumerate(e.text for e in expected)
    )
    assert answer.usage.prompt_tokens == sum(len(each.prompt_token_ids) for each in expected[::3])
    assert answer.usage.completion_tokens == sum(len(each.token_ids) for each in expected)
    assert complete(client, prompt=prompts[1], **SAMPLED).choices[0].text == expected[3].text


@pytest.mark.parametrize("logprobs", [False, True])
def test_a_chat_stream_joins_to_the_whole_answer(client, logprobs):
    fields = {"n": 3, "seed": 1, "max_tokens": 30, "logprobs": logprobs, "top_logprobs": 2 * logprobs}
    whole = chat(client, **fields)
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True}, **fields)
    for chunk in (*chunks, last):
        ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True)
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens
    assert all(chunk.to_dict()["usage"] is None and chunk.id == last.id for chunk in chunks)
    for choice in whole.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert [piece.delta.role for piece in pieces] == ["assistant"] + [None] * (len(pieces) - 1)
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [
            choice.finish_reason
        ]
        assert "".join(piece.delta.content for piece in pieces) == choice.message.content
        if logprobs:
            assert [
                each for piece in pieces[1:] for each in piece.logprobs.content
            ] == choice.logprobs.content


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("logprobs", [None, 2])
def test_a_completion_stream_joins_to_the_whole_answer(tmp_path, kind, logprobs):
    fields = {"prompt": ["社区很好😊", "a the"], "n": 2, "echo": True, "logprobs": logprobs, **SAMPLED}
    with serving(LLM(make_model(tmp_path, tokenizer=kind))) as server:
        whole = complete(server.client, **fields)
        chunks = list(complete(server.client, stream=True, **fields))
    assert all("usage" not in chunk.to_dict() for chunk in chunks)
    for choice in whole.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.text for piece in pieces) == choice.text
        assert choice.text.startswith(fields["prompt"][choice.index // 2])
        for name, column in (choice.logprobs.to_dict() if logprobs else {}).items():
            assert [each for piece in pieces for each in piece.logprobs.to_dict()[name]] == column


def test_the_stream_helper_assembles_the_answer(client):
    with client.chat.completions.stream(model="a", messages=HELLO, logprobs=True, **SAMPLED) as stream:
        (final,) = stream.until_done().current_completion_snapshot.choices
    (whole,) = chat(client, model="a", logprobs=True, **SAMPLED).choices
    assert (final.message.content, final.logprobs.content) == (whole.message.content, whole.logprobs.content)


def test_the_raw_stream_is_ascii_events_that_end_with_done(server):
    response = server.request("/v1/completions", {"prompt": "é\u2028", "echo": True, "stream": True})
    assert response.headers["content-type"].startswith("text/event-stream") and response.text.isascii()
    *events, done, end = response.text.split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    assert json.loads(events[0].removeprefix("data: "))["choices"][0]["text"].startswith("é\u2028")


def test_a_stop_string_across_tokens_is_never_sent(client, llm):
    bias = dict.fromkeys(llm.tokenizer.encode("DEFGHIJKLM"), 100)
    fields = {"logit_bias": bias, "seed": 2, "max_tokens": 30}
    text = complete(client, **fields).choices[0].text
    for stop in (text[:7], text[9:14]):
        pieces = [chunk.choices[0] for chunk in complete(client, stop=["x", stop], stream=True, **fields)]
        assert "".join(piece.text for piece in pieces) == text.partition(stop)[0]
        assert pieces[-1].finish_reason == "stop"
        assert complete(client, stop=stop, **fields).choices[0].text == text.partition(stop)[0]


def test_chat_logprobs_are_the_log_softmax(client, llm):
    expected = llm.chat(HELLO, **SAMPLED)
    rows = log_softmax(llm.logits(expected.prompt_token_ids + expected.token_ids))
    rows = rows[len(expected.prompt_token_ids) - 1 : -1]
    content = chat(client, logprobs=True, top_logprobs=3, **SAMPLED).choices[0].logprobs.content
    for entry, token, row in zip(content, expected.token_ids, rows, strict=True):
        assert bytes(entry.bytes) == llm.tokenizer.token_bytes(token)
        assert entry.logprob == pytest.approx(row[token], abs=1e-5)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(np.sort(row)[:-4:-1], abs=1e-5)


def test_echo_scores_every_prompt_token_but_the_first(client, llm):
    ids = llm.tokenizer.encode(PROMPT)
    scores = complete(client, echo=True, logprobs=1, max_tokens=1, temperature=0).choices[0].logprobs
    rows = log_softmax(llm.logits(ids))
    assert {len(column) for column in scores.to_dict().values()} == {len(ids) + 1}
    assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
    expected = [row[token] for row, token in zip(rows, [*ids[1:], rows[-1].argmax()], strict=True)]
    assert scores.token_logprobs[1:] == pytest.approx(expected, abs=1e-5)
    assert [max(top.values()) for top in scores.top_logprobs[1:]] == pytest.approx(rows.max(-1), abs=1e-5)
    assert all(
        scores.top_logprobs[i][scores.tokens[i]] == scores.token_logprobs[i] for i in range(1, len(ids))
    )
    only = complete(client, prompt=ids, echo=True, logprobs=0, max_tokens=0).choices[0]
    assert (only.text, only.logprobs.token_logprobs) == (PROMPT, scores.token_logprobs[:-1])


def test_offsets_point_into_the_text(client, llm):
    fields = {"logprobs": 0, "logit_bias": dict.fromkeys(llm.tokenizer.encode("the an"), 100), **SAMPLED}
    for prompt in ("é the", llm.tokenizer.encode("é the")):
        (choice,) = complete(client, prompt=prompt, echo=True, **fields).choices
        tokens, offsets = choice.logprobs.tokens, choice.logprobs.text_offset
        assert (tokens[:3], offsets[:3]) == (["bytes:\\xc3", "bytes:\\xa9", " the"], [0, 0, 1])
        assert all(map(choice.text.startswith, tokens[2:], offsets[2:]))
        assert complete(client, prompt=prompt, **fields).choices[0].logprobs.text_offset == offsets[3:]


def test_content_parts_and_developer_messages(client):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    fancy = [{"role": "developer", "content": parts[:1]}, {"role": "user", "content": parts, "name": "n"}]
    plain = [{"role": "system", "content": "one"}, {"role": "user", "content": "one\ntwo"}]
    first, second = (chat(client, messages=each, logprobs=True, **SAMPLED) for each in (fancy, plain))
    assert first.choices == second.choices


def test_an_answer_can_be_sent_back_as_it_came(client, llm):
    message = chat(client, **SAMPLED).choices[0].message
    expected = llm.chat([*HELLO, {"role": "assistant", "content": message.content}, *HELLO], **SAMPLED).text
    for sent in (message, message.model_dump()):
        assert chat(client, messages=[*HELLO, sent, *HELLO], **SAMPLED).choices[0].message.content == expected


def test_chat_template_kwargs(client, llm):
    answer = chat(client, extra_body={"chat_template_kwargs": {"style": "xyz"}}, **SAMPLED)
    assert answer.usage.prompt_tokens == len(llm.encode_chat(HELLO)) + 3


def test_one_start_token_when_template_and_tokenizer_both_add_it(tmp_path):
    with serving(LLM(make_model(tmp_path, tokenizer="sentencepiece"))) as server:
        tokens = server.request("/tokenize", {"messages": HELLO}).json["tokens"]
        assert tokens[0] == 1 != tokens[1]
        assert chat(server.client, max_tokens=1).usage.prompt_tokens == len(tokens)
        for prompt in ("the", "<|im_start|>the"):
            echoed = complete(server.client, prompt=prompt, echo=True, logprobs=0, max_tokens=0).choices[0]
            assert echoed.logprobs.tokens == ["<|im_start|>", " the"]


def test_fields_that_ask_for_nothing_are_accepted(client):
    idle = {
        "tools": [],
        "tool_choice": "none",
        "store": False,
        "user": "u",
        "metadata": {"k": "v"},
        "stop": None,
    }
    idle |= {"modalities": ["text"], "response_format": {"type": "text"}, "extra_body": {"top_k": -1}}
    assert chat(client, **idle, **SAMPLED).choices == chat(client, **SAMPLED).choices


def test_a_seed_gives_the_same_answer_among_others(client):
    def ask(seed):
        return chat(client, model="ab"[seed % 2], seed=seed, max_tokens=60, logprobs=True).choices

    alone = [ask(seed) for seed in range(42, 50)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(42, 50))) == alone


def test_100_sampled_answers_fit_the_schema(client):
    answers = chat(client, response_format=schema_format(BOUNDED_SCHEMA), n=100, temperature=1.5, seed=0)
    for choice in answers.choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), BOUNDED_SCHEMA)
    assert len({choice.message.content for choice in answers.choices}) == 100


def test_parse_gives_a_pydantic_model(client):
    class Tree(pydantic.BaseModel):
        fruit: Literal["apple", "pear"]
        grafted: bool

    class Orchard(pydantic.BaseModel):
        trees: list[Tree] = pydantic.Field(min_length=1, max_length=2)

    answer = client.chat.completions.parse(model="b", messages=HELLO, response_format=Orchard, seed=0)
    assert answer.choices[0].message.parsed.trees[0].fruit in ("apple", "pear")


def test_json_object_mode(client, llm):
    closing = dict.fromkeys(llm.tokenizer.encode('"}'), 4)
    answers = chat(client, response_format={"type": "json_object"}, logit_bias=closing, n=8, seed=0)
    assert all(isinstance(json.loads(choice.message.content), dict) for choice in answers.choices)


def test_the_context_boundary(client):
    answer = complete(client, prompt=[5] * 1023, max_tokens=9, logit_bias={END_ID: -100})
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("length", 1)
    with pytest.raises(openai.BadRequestError, match=r"1025 tokens.* 1024") as caught:
        complete(client, prompt=[5] * 1025, stream=True)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "prompt")


def test_a_tool_that_the_server_would_run_is_refused_by_name(client):
    with pytest.raises(openai.BadRequestError, match="tools") as caught:
        chat(client, tools=[{"type": "custom", "custom": {"name": "f"}}])
    assert (caught.value.param, caught.value.type) == ("tools[0].type", "invalid_request_error")


def test_tokenizer_routes(server, llm):
    text = "社区 the<|im_end|>" * 200  # longer than the context
    tokens = server.request("/tokenize", {"prompt": text, "add_special_tokens": False}).json
    assert tokens == {"tokens": llm.tokenizer.encode(text), "count": 1600, "max_model_len": 1024}
    assert server.request("/detokenize", {"tokens": tokens["tokens"], "model": "a"}).json == {"prompt": text}
    assert server.request("/tokenize", {"messages": HELLO}).json["tokens"] == llm.encode_chat(HELLO)
    info = server.request("/tokenizer_info").json
    assert (info["eos_token"], info["chat_template"]) == (
        "<|im_end|>",
        llm.tokenizer.chat_templates["default"],
    )


@pytest.mark.hub
def test_a_real_model_answers_in_a_schema():
    class Capital(pydantic.BaseModel):
        capital: str = pydantic.Field(max_length=20)

    question = [{"role": "user", "content": "What is the capital of France?"}]
    with serving(LLM("HuggingFaceTB/SmolLM2-135M-Instruct")) as server:
        answer = server.client.chat.completions.parse(
            model="base", messages=question, response_format=Capital, temperature=0
        )
    assert answer.choices[0].message.parsed.capital == "Paris"
