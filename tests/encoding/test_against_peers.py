"""Vectors and logits against sentence-transformers, transformers and PEFT."""

import pytest
from numpy.testing import assert_allclose

import budwood as bw
from support.tiny_encoders import TEXTS, add_sentence_files

pytestmark = pytest.mark.compare
st = pytest.importorskip("sentence_transformers")
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
from support.peer_encoders import CONFIGS, make_peer_model, peer_logits, randomize  # noqa: E402

LONG = "a scion is joined to a rootstock, and the two grow as one. " * 60
PAIRS = [("bud", "wood"), ("bud", LONG), (LONG, "wood"), (LONG[:130], LONG), (LONG[:140], LONG[:120])]
REAL_TEXTS = ["How do I graft a pear?", "", "  Naïve café — 接ぎ木 🌳\n", "<pad> [PAD] x", LONG]
Classifier = transformers.AutoModelForSequenceClassification


def sentence_model(folder):
    return st.SentenceTransformer(str(folder), device="cpu")


@pytest.mark.parametrize("family", CONFIGS)
def test_each_family(family, tmp_path):
    body, texts = make_peer_model(tmp_path / "body", family), [*TEXTS, LONG]
    expected = sentence_model(body).encode(texts, batch_size=1)
    assert_allclose(bw.Encoder(body).embed(texts), expected, atol=2e-5)
    folder, texts = make_peer_model(tmp_path / "classifier", family, labels=3), [*texts, *PAIRS, "a [PAD] b"]
    expected = peer_logits(Classifier.from_pretrained(folder), folder, texts).detach()
    assert_allclose(bw.Encoder(folder).logits(texts), expected, atol=2e-5)


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize(
    ("family", "modes", "dense"),
    [
        ("bert", ["cls"], []),
        ("bert", ["max", "cls", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"], [(9, "Tanh")]),
        ("qwen3", ["lasttoken"], []),
        ("gemma3_text", ["mean"], [(50, "Identity"), (12, "GELU")]),
    ],
)
def test_sentence_folders(family, modes, dense, include_prompt, tmp_path):
    folder = make_peer_model(tmp_path / "old", family)
    add_sentence_files(folder, modes, dense=dense, prompts={"query": "ask: "}, include_prompt=include_prompt)
    peer = sentence_model(folder)
    peer.save(str(tmp_path / "new"), create_model_card=False)
    for each in (folder, tmp_path / "new"):
        vectors = bw.Encoder(each).embed(TEXTS, prompt_name="query")
        assert_allclose(vectors, peer.encode(TEXTS, prompt_name="query"), atol=1e-5)


def test_adapters_that_peft_wrote(tmp_path):
    base = make_peer_model(tmp_path / "base", "bert")
    targets = ["query", "dense", "position_embeddings", "token_type_embeddings"]
    config = peft.LoraConfig(task_type="FEATURE_EXTRACTION", target_modules=targets, use_dora=True)
    randomize(peft.get_peft_model(transformers.AutoModel.from_pretrained(base), config)).save_pretrained(
        tmp_path / "e"
    )
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["value", "dense"])
    classifier = randomize(peft.get_peft_model(Classifier.from_pretrained(base, num_labels=3), config))
    classifier.save_pretrained(tmp_path / "c")

    encoder = bw.Encoder(base, adapters={name: tmp_path / name for name in "ec"})
    peer = sentence_model(base)
    assert_allclose(encoder.embed(TEXTS), peer.encode(TEXTS), atol=2e-5)
    peft.PeftModel.from_pretrained(peer[0].auto_model, tmp_path / "e")
    assert_allclose(encoder.embed(TEXTS, adapter="e"), peer.encode(TEXTS), atol=2e-5)
    expected = peer_logits(classifier, base, TEXTS).detach()
    assert_allclose(encoder.logits(TEXTS, adapter="c"), expected, atol=2e-5)
    assert_allclose(bw.Encoder(tmp_path / "c").logits(TEXTS), expected, atol=2e-5)


@pytest.mark.hub
def test_real_models():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    assert_allclose(bw.Encoder(name).embed(REAL_TEXTS), sentence_model(name).encode(REAL_TEXTS), atol=1e-5)
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    expected = peer_logits(Classifier.from_pretrained(name), name, PAIRS[:3]).detach()
    assert_allclose(bw.Encoder(name).score(PAIRS[:3]), expected[:, 0], atol=1e-4)
