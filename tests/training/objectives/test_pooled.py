"""The classify and embed objectives, on tiny models."""

import csv
import json
import random

import numpy as np
import pytest

import budwood as bw
from budwood.errors import BudwoodError
from budwood.training import evaluate, finetune, preview_data
from budwood.training.objectives import pooled
from budwood.training.objectives.embed import spearman
from support.text_rows import KINDS, LABELLED, TRIPLETS
from support.tiny_encoders import add_sentence_files, make_bert
from support.tiny_models import make_model
from support.training_runs import QUIET, assert_tensors_close, first_gradients, start, timeless_metrics


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return add_sentence_files(make_bert(tmp_path_factory.mktemp("bert")), dense=[(16, "Tanh")])


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("body", ["bert", "llama"])
def test_a_classifier_learns_and_is_measured_as_it_is_used(bert, body, full, tmp_path):
    model = bert if body == "bert" else make_model(tmp_path / "llama")
    out, settings = tmp_path / "out", {"objective": "classify", "progress": False}
    finetune(model, LABELLED, out, objective="classify", full=full, lr=0.005, steps=40, **QUIET)
    encoder = bw.Encoder(out)
    assert encoder.labels == ("2", "10", "fig")
    assert [each.label for each in encoder.classify([row["text"] for row in LABELLED])] == [
        str(row["label"]) for row in LABELLED
    ]
    rows = [LABELLED[0] | {"label": "fig"}, *LABELLED[1:6]]  # the first is a 2
    result = evaluate(out, rows, **settings).to_dict()
    assert (result["accuracy"], result["macro_f1"]) == pytest.approx((5 / 6, (2 / 3 + 1 + 4 / 5) / 3))
    assert result["confusions"] == [{"expected": "fig", "predicted": "2", "rows": 1}]
    with pytest.warns(UserWarning, match="labels that the model lacks, such as 'lime'"):
        assert (
            evaluate(out, [*LABELLED[:3], {"text": "a", "label": "lime"}], **settings).metrics["accuracy"]
            == 0.75
        )


@pytest.mark.parametrize(
    ("kind", "metric"),
    [
        ("pairs", "retrieval_accuracy"),
        ("triplets", "retrieval_accuracy"),
        ("scored", "spearman"),
        ("labelled", "neighbor_accuracy"),
    ],
)
def test_embeddings_learn(bert, kind, metric, tmp_path):
    finetune(bert, KINDS[kind], tmp_path, objective="embed", lr=0.01, steps=40, **QUIET)
    result = evaluate(tmp_path, KINDS[kind], compare_base=True, progress=False)
    least = np.log(7) if kind == "labelled" else 0  # each text has seven equal matches
    assert result.loss - least < (result.base.loss - least) / 2
    assert result.metrics[metric] >= max(0.9, result.base.metrics[metric])


@pytest.mark.parametrize(("objective", "rows"), [("classify", LABELLED), ("embed", TRIPLETS)])
def test_micro_batches_and_checkpointing_change_no_gradient(bert, objective, rows, tmp_path, monkeypatch):
    finetune(bert, rows, tmp_path / "start", objective=objective, lr=0.01, steps=2, **QUIET)
    settings = {"objective": objective, "steps": 1, "clip": 0, "dropout": 0.2, "batch_size": 8} | QUIET
    finetune(tmp_path / "start", rows, tmp_path / "whole", **settings)
    monkeypatch.setattr(pooled, "MICRO_BATCH_TOKENS", 30)
    finetune(tmp_path / "start", rows, tmp_path / "parts", checkpointing=True, **settings)
    assert_tensors_close(first_gradients(tmp_path / "parts"), first_gradients(tmp_path / "whole"), 1e-4)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("objective", ["classify", "embed"])
def test_resuming_is_exact(bert, objective, full, tmp_path):
    settings = {
        "objective": objective,
        "full": full,
        "steps": 6,
        "batch_size": 8,
        "valid_fraction": 0.25,
    } | QUIET
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    finetune(bert, LABELLED, whole, **settings)
    finetune(bert, LABELLED, parts, stop_after=2, **settings)
    finetune(bert, LABELLED, parts, resume=True, **settings | {"threads": 2})
    assert timeless_metrics(parts) == timeless_metrics(whole)
    files = [path.relative_to(whole) for path in whole.rglob("*model.safetensors")]
    assert files and all((parts / file).read_bytes() == (whole / file).read_bytes() for file in files)


def test_a_classifier_replaces_an_embedding_model(bert, tmp_path):
    for objective in ("embed", "classify"):
        finetune(bert, LABELLED, tmp_path, objective=objective, full=True, steps=1, overwrite=True, **QUIET)
    assert bw.Encoder(tmp_path).labels and not (tmp_path / "modules.json").exists()


@pytest.mark.parametrize("body", ["bert", "classifier", "llama"])
@pytest.mark.parametrize(("objective", "call"), [("embed", "embed"), ("classify", "logits")])
def test_an_adapter_can_be_checked_and_baked(bert, body, objective, call, tmp_path):
    others = {"classifier": lambda folder: make_bert(folder, labels=["no", "yes"]), "llama": make_model}
    model = others[body](tmp_path / "model") if body in others else bert
    out = finetune(model, LABELLED, tmp_path / "out", objective=objective, lr=0.01, steps=2, **QUIET).path
    assert not bw.lora.check(out, base=model).problems
    bw.lora.bake(out, model, tmp_path / "baked")
    baked, adapted = bw.Encoder(tmp_path / "baked"), bw.Encoder(out)
    assert (baked.labels, baked.max_length) == (adapted.labels, adapted.max_length)
    assert getattr(baked, call)("bud") == pytest.approx(getattr(adapted, call)("bud"), abs=1e-5)


def test_rows_that_teach_a_classifier_nothing(bert, tmp_path):
    """A blank text brings no label, and among labels that are numbers, 1 does not stand for the second."""
    rows, valid = [*LABELLED, {"text": " ", "label": "Total"}], [LABELLED[0], LABELLED[1] | {"label": 1}]
    with pytest.warns(UserWarning, match="valid data has 1 labels that the model lacks"):
        finetune(bert, rows, tmp_path, valid=valid, objective="classify", steps=1, **QUIET)
    assert bw.Encoder(tmp_path).labels == ("2", "10", "fig")
    assert evaluate(tmp_path, rows, progress=False).skipped == 1


def test_the_commands_on_tables(bert, tmp_path):
    def table(name, rows):
        with (tmp_path / name).open("w", newline="") as file:
            csv.writer(file).writerows(rows)
        return tmp_path / name

    def run(*arguments):
        output, errors = (process := start(*arguments)).communicate()
        assert process.returncode == 0, errors
        return output

    data = table("rows.csv", [("Note", "Kind"), *(row.values() for row in LABELLED)])
    columns = "--text-column", "note", "--label-column", "kind"
    run(
        "finetune",
        "--objective",
        "classify",
        "--model",
        bert,
        "--data",
        data,
        "--out",
        tmp_path / "out",
        "--steps",
        2,
        "--no-plot",
        *columns,
    )
    output = run("eval", "--model", tmp_path / "out", "--data", data, "--predictions", tmp_path / "p.csv")
    assert "macro F1" in output and "perplexity" not in output
    assert (tmp_path / "p.csv").read_text().startswith("Note,Kind,prediction,correct")

    rows = [(f'{row["sentence1"]}, "so"', row["sentence2"], row["score"]) for row in KINDS["scored"]]
    result = json.loads(
        run("eval", "--objective", "embed", "--model", bert, "--data", table("s.csv", rows), "--json")
    )
    first, second, scores = zip(*rows, strict=True)
    cosines = (bw.Encoder(bert).embed(first) * bw.Encoder(bert).embed(second)).sum(1)
    assert (result["rows"], result["spearman"]) == (len(rows), pytest.approx(spearman(cosines, scores)))


def test_spearman_gives_ties_their_mean_rank():
    rng = random.Random(0)
    a, b = ([rng.randrange(6) for _ in range(40)] for _ in "ab")
    ranks = ([sum(y < x for y in v) + v.count(x) / 2 for x in v] for v in (a, b))
    assert spearman(a, b) == pytest.approx(np.corrcoef(*ranks)[0, 1])
    assert spearman([1, 1], [1, 2]) == 0


def test_a_dry_run_shows_the_text_and_its_label(bert):
    preview = preview_data(
        bert, [{"text": "Bud", "category": "a"}, {"text": "x", "category": "b"}], objective="classify"
    )
    assert "[CLS] bud [SEP]\n⟦a⟧" in str(preview)


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (LABELLED[::3], {}, "every row .* has the label '2'"),
        ([{"text": "a", "label": ""}], {}, "the label in 'label' is empty"),
        ([{"text": "a", "label": ["x", "y"]}], {}, "is a list"),
        ([{"text": "a", "kind": "x"}], {}, "--label-column"),
        (LABELLED, {"system": "Be brief."}, "leave out --system"),
        (LABELLED, {"max_length": 65}, "at most 64"),
        (LABELLED, {"objective": "sft"}, "--objective classify"),
        ([{"sentence1": "a", "sentence2": "b", "score": "high"}], {"objective": "embed"}, "must be a number"),
        (KINDS["pairs"], {"objective": "embed", "batch_size": 1}, "at least 2"),
    ],
)
def test_refusals(bert, rows, settings, message, tmp_path):
    with pytest.raises(BudwoodError, match=message):
        finetune(bert, rows, tmp_path / "out", **{"objective": "classify"} | settings, **QUIET)
    assert not (tmp_path / "out").exists()
