"""The lengths that a model's files set, and the limit on text to tokenize."""

import json

import pytest

import budwood as bw
from budwood.server import limits, run_batch
from support.serving import HELLO, serving
from support.tiny_encoders import add_sentence_files, make_bert
from support.tiny_models import make_model
from support.training_runs import write_rows

GREEDY = {"temperature": 0, "ignore_eos": True}
LENGTH = 60


@pytest.fixture(scope="module")
def short_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("short"), generation={"max_length": LENGTH})


@pytest.fixture(scope="module")
def server(short_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    folders = {"e": add_sentence_files(make_bert(root / "e")), "r": make_bert(root / "r", labels=["score"])}
    encoders = {name: bw.Encoder(folder) for name, folder in folders.items()}
    with serving(bw.LLM(short_model), encoders=encoders) as running:
        yield running


def test_the_models_max_length_ends_an_answer_as_in_python(server, short_model):
    def usage(path, **body):
        return server.request(path, GREEDY | body).json["usage"]

    result = bw.LLM(short_model).chat(HELLO, **GREEDY)
    assert len(result.prompt_token_ids) + len(result.token_ids) == LENGTH
    assert usage("/v1/chat/completions", messages=HELLO)["total_tokens"] == LENGTH
    assert usage("/v1/chat/completions", messages=HELLO, max_tokens=LENGTH)["completion_tokens"] == LENGTH
    assert usage("/v1/completions", prompt=[[5], [5] * 9], max_tokens=-1)["total_tokens"] == 2 * LENGTH
    # It can lower the API's default of 16, but not for a prompt that is as long already.
    prompts = [[5], [5] * (LENGTH - 3), [5] * LENGTH]
    assert usage("/v1/completions", prompt=prompts)["completion_tokens"] == 16 + 3 + 16


def test_the_models_max_length_ends_a_jobs_rows(short_model, tmp_path):
    rows = [GREEDY | {"prompt": [5] * 9}, GREEDY | {"messages": HELLO}]
    run_batch(short_model, write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl")
    answers = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [answer["usage"]["total_tokens"] for answer in answers] == [LENGTH] * 2


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/embeddings", lambda text: {"model": "e", "input": ["a", text]}, "input"),
        ("/v1/rerank", lambda text: {"model": "r", "query": "a", "documents": [text]}, "documents"),
        ("/v1/rerank", lambda text: {"model": "r", "query": text, "documents": ["a"]}, "query"),
    ],
)
def test_an_encoders_text_is_limited_by_its_bytes(server, path, body, param):
    response = server.request(path, body("é" * (limits.MAX_TEXT_BYTES // 2 + 1)))
    assert (response.status, response.json["error"].get("param")) == (400, param)
    assert f"{limits.MAX_TEXT_BYTES:,}" in response.json["error"]["message"]


def test_a_long_text_is_tokenized_whole(server, short_model):
    text = "é" * (limits.MAX_TEXT_BYTES // 2 + 1)
    expected = bw.models.load_tokenizer(short_model).encode(text)
    assert server.request("/tokenize", {"prompt": text}).json["tokens"] == expected
