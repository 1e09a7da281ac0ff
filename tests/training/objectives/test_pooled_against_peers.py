"""Classify and embed against PyTorch: the gradients, what the peers load, and several ranks."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import budwood as bw
from budwood.training import finetune
from budwood.training.objectives import contrastive
from support.text_rows import KINDS, LABELLED, TRIPLETS
from support.tiny_encoders import TEXTS, add_sentence_files
from support.training_runs import QUIET, first_gradients, losses, read_metrics, start, write_rows

pytestmark = pytest.mark.compare
st = pytest.importorskip("sentence_transformers")
import peft  # noqa: E402
import torch  # noqa: E402
from sentence_transformers.sentence_transformer import losses as peer_losses  # noqa: E402
from transformers import AutoModelForSequenceClassification as Classifier  # noqa: E402

from support.peer_encoders import CONFIGS, make_peer_model, peer_logits  # noqa: E402

ONE_STEP = {"full": True, "steps": 1, "clip": 0, "batch_size": 64} | QUIET


def assert_same_step(out, loss, gradients):
    assert losses(out) == [pytest.approx(loss.item(), rel=1e-4)]
    scale = max(value.norm().item() for value in gradients.values() if value is not None)
    for name, gradient in first_gradients(out).items():
        expected = gradients[name]
        assert np.linalg.norm(gradient - expected.numpy()) <= 1e-3 * expected.norm() + 1e-6 * scale, name


@pytest.mark.parametrize("family", CONFIGS)
def test_a_classifiers_gradients(family, tmp_path):
    folder = make_peer_model(tmp_path / "model", family, labels=3)
    rows = [{"text": row["text"], "label": f"LABEL_{index % 3}"} for index, row in enumerate(LABELLED[:6])]
    finetune(folder, rows, tmp_path / "out", objective="classify", **ONE_STEP)
    peer = Classifier.from_pretrained(folder)
    loss = torch.nn.functional.cross_entropy(
        peer_logits(peer, folder, [row["text"] for row in rows]), torch.arange(6) % 3
    )
    transposed = (".c_attn.weight", ".c_proj.weight", ".c_fc.weight")
    loss.backward()
    gradients = {k: v.grad.T if k.endswith(transposed) else v.grad for k, v in peer.named_parameters()}
    assert_same_step(tmp_path / "out", loss, gradients)


def supcon(vectors, labels):
    terms = []
    for i, label in enumerate(labels):
        others = [j for j in range(len(labels)) if j != i]
        shares = (20 * vectors[others] @ vectors[i]).log_softmax(0)
        terms.append(-shares[[labels[j] == label for j in others]].mean())
    return torch.stack(terms).mean()


@pytest.mark.parametrize("kind", KINDS)
def test_an_embeddings_gradients(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(contrastive, "_ANCHORS", 5)
    folder, rows = add_sentence_files(make_peer_model(tmp_path / "model", "bert")), KINDS[kind]
    finetune(folder, rows, tmp_path / "out", objective="embed", **ONE_STEP)
    peer = st.SentenceTransformer(str(folder), device="cpu").eval()
    features = [
        peer.preprocess([row[name] for row in rows]) for name in rows[0] if name not in ("score", "label")
    ]
    if kind == "labelled":
        loss = supcon(peer(features[0])["sentence_embedding"], [row["label"] for row in rows])
    elif kind == "scored":
        cosines = torch.cosine_similarity(*(peer(each)["sentence_embedding"] for each in features))
        loss = 1 - torch.stack([cosines, torch.tensor([row["score"] for row in rows])]).corrcoef()[0, 1]
    else:
        loss = peer_losses.MultipleNegativesRankingLoss(peer)(features, None)
    loss.backward()
    assert_same_step(
        tmp_path / "out", loss, {f"bert.{k}": v.grad for k, v in peer[0].auto_model.named_parameters()}
    )


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("family", CONFIGS)
def test_the_peers_load_the_results(family, full, tmp_path):
    folder, settings = (
        make_peer_model(tmp_path / "model", family),
        {"full": full, "steps": 2, "lr": 0.01} | QUIET,
    )
    if family in ("bert", "gemma3_text"):
        add_sentence_files(folder, dense=[(9, "Tanh")])
    out = finetune(folder, TRIPLETS, tmp_path / "embed", objective="embed", **settings).path
    vectors = bw.Encoder(out).embed(TEXTS)
    assert_allclose(
        vectors, st.SentenceTransformer(str(out), device="cpu").encode(TEXTS, batch_size=1), atol=2e-5
    )
    assert abs(vectors - bw.Encoder(folder).embed(TEXTS)).max() > 0.01

    out = finetune(folder, LABELLED, tmp_path / "classify", objective="classify", **settings).path
    whole = out if full else bw.lora.bake(out, folder, tmp_path / "baked").path
    peers = [Classifier.from_pretrained(whole)]
    assert tuple(peers[0].config.id2label.values()) == bw.Encoder(out).labels
    for adapter in () if full else (out, bw.lora.convert(out, tmp_path / "converted").path):
        peers.append(
            peft.PeftModel.from_pretrained(Classifier.from_pretrained(folder, num_labels=3), adapter)
        )
    for peer in peers:
        assert_allclose(bw.Encoder(out).logits(TEXTS), peer_logits(peer, out, TEXTS).detach(), atol=1e-4)


@pytest.mark.parametrize(("objective", "rows"), [("classify", LABELLED), ("embed", TRIPLETS)])
def test_ranks_match_one_process(objective, rows, tmp_path):
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or pytest.skip("there is no mpiexec")
    folder, data = make_peer_model(tmp_path / "model", "bert"), write_rows(tmp_path / "rows.jsonl", rows)
    settings = {
        "objective": objective,
        "valid": data,
        "steps": 4,
        "batch_size": 11,
        "lr": 0.01,
        "dropout": 0.1,
    }
    alone = finetune(folder, data, tmp_path / "one", **settings, **QUIET)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    process = start(
        "finetune",
        "--model",
        folder,
        "--data",
        data,
        "--out",
        tmp_path / "two",
        "--no-plot",
        *flags,
        launcher=(mpiexec, "-n", 2),
    )
    assert "Saved" in process.communicate(timeout=120)[0]
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=1e-3, abs=1e-6)
    assert read_metrics(tmp_path / "two")[-1]["valid_loss"] == pytest.approx(alone.valid_loss, rel=1e-3)
