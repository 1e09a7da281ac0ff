"""/v1/embeddings and /v1/rerank, beside a language model and alone."""

import re
import subprocess
import sys
import threading

import numpy as np
import pytest

import budwood as bw
from budwood.server import limits
from support.serving import HELLO, Address, finish, serving, wait_until
from support.tiny_encoders import TEXTS, add_sentence_files, make_bert, spelled


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    embedder = add_sentence_files(make_bert(root / "e"), prompts={"query": "q: "})
    return {"embedder": embedder, "ranker": make_bert(root / "r", labels=["score"])}


@pytest.fixture(scope="module")
def encoders(folders):
    return {name: bw.Encoder(folder) for name, folder in folders.items()}


@pytest.fixture(scope="module")
def server(llm, encoders):
    with serving(llm, encoders=encoders) as running:
        yield running


def vectors(response):
    return np.array([each.embedding for each in response.data], np.float32)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_the_client_gets_the_encoders_bits(client, encoders, options):
    response = client.embeddings.create(model="embedder", input=TEXTS, **options)
    assert np.array_equal(vectors(response), encoders["embedder"].embed(TEXTS))
    assert (response.usage.prompt_tokens, response.usage.truncated_texts) == (85, 1)


def test_ids_dimensions_and_prompts(client, encoders):
    embed, create = encoders["embedder"].embed, client.embeddings.create
    assert np.array_equal(vectors(create(model="embedder", input=[2, *spelled("bud"), 3])), embed(["bud"]))
    short = create(model="embedder", input="bud", dimensions=5, extra_body={"prompt_name": "query"})
    assert np.array_equal(vectors(short), embed(["q: bud"], dimensions=5))


def test_reranking(server, encoders):
    body = {"query": "bud", "documents": [{"text": TEXTS[0]}, *TEXTS[1:]], "top_n": 3}
    answer, expected = server.request("/v1/rerank", body).json, encoders["ranker"].rerank("bud", TEXTS)[:3]
    assert answer["model"] == "ranker"
    assert [(r["index"], r["document"]["text"]) for r in answer["results"]] == [
        (each.index, TEXTS[each.index]) for each in expected
    ]
    scores = [r["relevance_score"] for r in answer["results"]]
    assert scores == pytest.approx([1 / (1 + np.exp(-each.score)) for each in expected], abs=1e-6)
    by_cosine = server.request("/v1/rerank", body | {"model": "embedder"}).json["results"]
    assert by_cosine[0]["relevance_score"] == encoders["embedder"].rerank("bud", TEXTS)[0].score


def test_the_language_model_is_still_there(client):
    assert [model.id for model in client.models.list()] == ["base", "a", "b", "embedder", "ranker"]
    assert client.chat.completions.create(model="base", messages=HELLO, max_tokens=2).choices


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("embeddings", {}, 400, "input is required"),
        ("embeddings", {"input": []}, 400, "input must be"),
        ("embeddings", {"input": ["a", 1]}, 400, "input must be"),
        ("embeddings", {"input": [10_000]}, 400, "token ids, from 0 to"),
        ("embeddings", {"input": "\ud800"}, 400, "surrogate"),
        ("embeddings", {"input": [""] * (limits.MAX_INPUTS + 1)}, 400, "the limit is 2,048"),
        ("embeddings", {"input": "a", "dimensions": 25}, 400, "at most 24"),
        ("embeddings", {"input": "a", "prompt_name": "doc"}, 400, "it has query"),
        ("embeddings", {"input": "a " * 40, "truncate": False}, 400, "limit of 32 tokens"),
        ("embeddings", {"input": "a", "model": "ranker"}, 400, "cannot embed; choose from embedder"),
        ("embeddings", {"input": "a", "model": "base"}, 404, "choose from embedder"),
        ("rerank", {"query": "a", "documents": []}, 400, "one or more strings"),
        ("rerank", {"query": "a" * 9000, "documents": ["b"] * 1000}, 400, "for each document"),
    ],
)
def test_refusals(server, path, body, status, message):
    response = server.request(f"/v1/{path}", body)
    assert (response.status, message in response.json["error"]["message"]) == (status, True), response.text


def test_clients_share_passes_and_take_turns(server, encoders, monkeypatch):
    encoder, gate, passes, prepared = encoders["embedder"], threading.Semaphore(0), [], []
    run, tokenize = encoder._run, type(encoder._pipeline()).tokenize
    expected = encoder.embed(TEXTS)
    monkeypatch.setattr(encoder, "_run", lambda *a: (passes.append(len(a[1])), gate.acquire(), run(*a))[2])
    monkeypatch.setattr(
        type(encoder._pipeline()), "tokenize", lambda *a: (tokenize(*a), prepared.append(1))[0]
    )
    long = server.begin("/v1/embeddings", {"input": ["bark " * 9] * 500})
    wait_until(lambda: passes)
    short = [server.begin("/v1/embeddings", {"input": text}) for text in TEXTS]
    wait_until(lambda: len(prepared) == 1 + len(TEXTS))
    server.request("/health")
    gate.release(3)  # of the 21 that the long request needs
    answers = [finish(connection).json["data"][0]["embedding"] for connection in short]
    assert np.array_equal(np.float32(answers), expected)
    long.close()
    server.request("/health")
    gate.release(100)
    wait_until(server.server._is_idle)
    assert len(passes) < 21


def test_the_command_serves_encoders_alone(folders, encoders):
    command = ["serve", "--port=0", f"--model={folders['embedder']}", f"--encoder=r={folders['ranker']}"]
    with subprocess.Popen(
        [sys.executable, "-m", "budwood", *command], stderr=subprocess.PIPE, text=True
    ) as child:
        try:
            server = Address(int(re.search(r":(\d+)/v1", child.stderr.readline())[1]))
            answer = server.request("/v1/embeddings", {"input": "bud"}).json
            assert answer["data"][0]["embedding"] == encoders["embedder"].embed("bud").tolist()
            assert server.request("/v1/rerank", {"query": "a", "documents": ["b"]}).json["model"] == "r"
            assert "only encoders" in server.request("/v1/chat/completions", {"messages": HELLO}).text
            assert server.metrics()["budwood_encoder_texts_total"] == 2
            server.client.close()
        finally:
            child.terminate()
    assert child.returncode == 0
