"""`Encoder` on tiny models, against a plain NumPy BERT."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import budwood as bw
from budwood.errors import BudwoodError, FormatError, UnsupportedError
from support.tiny_encoders import TEXTS, add_sentence_files, make_bert, plain_bert, spelled
from support.tiny_models import make_model

LABELS = ["pear", "plum", "fig"]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return add_sentence_files(make_bert(tmp_path_factory.mktemp("embedder")), prompts={"query": "q "})


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return make_bert(tmp_path_factory.mktemp("classifier"), labels=LABELS)


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def test_a_vector_is_the_normalised_mean(embedder):
    encoder = bw.Encoder(embedder)
    expected = plain_bert(embedder, [2, *spelled("q"), *spelled("bud"), 3])[0].mean(0)
    assert_allclose(encoder.embed("BUD", prompt_name="query"), unit(expected), atol=1e-6)
    assert_allclose(bw.Encoder(embedder, dimensions=5).embed(["q bud"]), [unit(expected[:5])], atol=1e-6)
    assert encoder.embed([]).shape == (0, encoder.dimensions) == (0, 24)


def test_a_pair_has_token_types_and_its_longer_text_is_cut_first(classifier):
    encoder = bw.Encoder(classifier, max_length=12)
    ids = [2, *spelled("bud"), 3, *spelled("rootst"), 3]
    expected = plain_bert(classifier, ids, [0] * 5 + [1] * 7)[1]
    assert_allclose(encoder.score([("bud", "rootstock")]), [expected], atol=1e-5)
    (result,) = encoder.classify([("bud", "rootstock")])
    shares = np.exp(expected) / np.exp(expected).sum()
    assert (result.label, result.score) == (LABELS[shares.argmax()], pytest.approx(shares.max(), abs=1e-6))
    assert result.scores == pytest.approx(dict(zip(LABELS, shares, strict=True)), abs=1e-6)
    assert encoder.stats() == bw.encoding.EncoderStats(texts=2, tokens=24, truncated=2)


def test_a_huge_text_is_cut_like_any_other(embedder):
    encoder = bw.Encoder(embedder)
    vectors = encoder.embed(["a " * 30, "a " * 31, "a " * 1_000_000, " " * 50_000 + "a " * 50_000])
    assert (vectors == vectors[0]).all()
    assert encoder.stats().truncated == 3


@pytest.mark.parametrize("weights", ["auto", "int8"])
@pytest.mark.parametrize("kind", ["embedder", "classifier", "llama", "gemma3_text"])
def test_the_same_bits_in_any_batch(kind, weights, request, tmp_path):
    if kind in ("embedder", "classifier"):
        folder = request.getfixturevalue(kind)
    else:
        folder = make_model(tmp_path, kind, use_bidirectional_attention=kind == "gemma3_text")
        add_sentence_files(folder, ["mean", "max"], dense=[(20, "Tanh")])
    texts = [text for text in TEXTS if text] * 12
    one, many = (bw.Encoder(folder, weights, threads=threads) for threads in (1, 3))
    method = "logits" if kind == "classifier" else "embed"
    together = getattr(many, method)(texts)
    with ThreadPoolExecutor(3) as pool:
        alone = np.concatenate(list(pool.map(lambda text: getattr(one, method)([text]), texts[:10])))
    assert np.array_equal(together[:10], alone)
    assert np.array_equal(getattr(many, method)(texts[::-1]), together[::-1])


def test_reranking(embedder, tmp_path):
    encoder = bw.Encoder(embedder)
    cosines = encoder.embed(TEXTS) @ encoder.embed("q bud")
    ranked = encoder.rerank("bud", TEXTS)
    assert [each.index for each in ranked] == list(np.argsort(-cosines))
    assert_allclose([each.score for each in ranked], np.sort(cosines)[::-1], atol=1e-6)
    cross = bw.Encoder(make_bert(tmp_path, labels=["score"]))
    scores = cross.score([("bud", text) for text in TEXTS])
    assert cross.rerank("bud", TEXTS, top_k=1) == [bw.encoding.RankedDocument(scores.argmax(), scores.max())]
    assert cross.rerank("bud", []) == encoder.rerank("bud", []) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e, c: e.embed(["a", None]), r"texts\[1\] must be a string"),
        (lambda e, c: e.embed(["\ud800"]), "surrogate"),
        (lambda e, c: e.embed("a", dimensions=25), "from 1 to 24"),
        (lambda e, c: e.embed("a", prompt_name="passage"), "it has query"),
        (lambda e, c: e.embed("a", adapter="x"), "no adapter 'x'"),
        (lambda e, c: e.classify(["a"]), "--objective classify"),
        (lambda e, c: e.rerank("a", "abc"), "list of strings"),
        (lambda e, c: c.embed(["a"]), "gives no vectors"),
        (lambda e, c: c.score(("a", "b")), "list of pairs"),
        (lambda e, c: c.rerank("a", ["b"]), "3 labels cannot rerank"),
    ],
)
def test_wrong_calls_are_named(embedder, classifier, call, message):
    with pytest.raises(BudwoodError, match=message):
        call(bw.Encoder(embedder), bw.Encoder(classifier))


@pytest.mark.parametrize(
    ("file", "change", "error", "message"),
    [
        ("modules.json", lambda m: [*m, {"type": "x.CNN", "path": "4"}], UnsupportedError, "CNN"),
        ("modules.json", lambda m: [m[0], m[1] | {"path": "../x"}], FormatError, "plain folder"),
        ("modules.json", lambda m: {}, FormatError, "must list modules"),
        ("1_Pooling/config.json", lambda c: {"pooling_mode": "median"}, FormatError, "pooling_mode"),
        ("2_Dense/config.json", lambda c: c | {"in_features": 7}, FormatError, "must be 24"),
        ("2_Dense/config.json", lambda c: c | {"out_features": 7}, FormatError, r"call for \[7, 24\]"),
        ("config.json", lambda c: c | {"num_hidden_layers": 1}, FormatError, "not part of a bert"),
        ("config.json", lambda c: c | {"position_embedding_type": "rotary"}, UnsupportedError, "rotary"),
    ],
)
def test_a_folder_that_cannot_be_run_is_refused(tmp_path, file, change, error, message):
    path = add_sentence_files(make_bert(tmp_path), dense=[(8, "Tanh")]) / file
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    with pytest.raises(error, match=message):
        bw.Encoder(tmp_path)


def test_an_encoder_is_no_language_model(embedder):
    with pytest.raises(UnsupportedError, match=r"budwood\.Encoder"):
        bw.LLM(embedder)
