"""What a run computes and writes."""

import json
import math
import sys
import threading

import numpy as np
import pytest

from budwood import lora
from budwood.chat.loss_masks import Renderer
from budwood.errors import DTypeError, InvalidArgumentError, MissingExtraError
from budwood.generation import LLM
from budwood.training import FinetuneConfig, evaluate, finetune
from budwood.training.data import corpus
from budwood.training.objectives import OBJECTIVES
from support.tiny_models import make_adapter, make_model
from support.training_runs import (
    QUIET,
    adapter_bytes,
    adapter_tensors,
    assert_tensors_close,
    first_gradients,
    losses,
    make_rows,
    read_metrics,
)

UNEQUAL = [{"prompt": "Say it", "completion": "x"}, {"prompt": "Say it at length", "completion": "y" * 49}]


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    return make_adapter(tmp_path_factory.mktemp("adapter"), model)


def test_a_run_learns_and_what_it_saves_is_what_it_learned(model, tmp_path):
    rows = [{"prompt": "a", "completion": "Yes"}, {"prompt": "b", "completion": "No"}]
    targets = ["all-linear", "lm_head"]
    result = finetune(model, rows, tmp_path, valid=rows, steps=60, lr=0.02, target_modules=targets, **QUIET)
    before = evaluate(model, rows, exact_match=True, progress=False)
    after = evaluate(model, rows, adapter=tmp_path, exact_match=True, progress=False)
    assert losses(tmp_path)[0] == pytest.approx(before.loss, rel=1e-5)
    assert result.valid_loss == pytest.approx(after.loss, abs=1e-5)
    assert (before.exact_match, after.exact_match, after.tokens) == (0, 1, 7)
    assert result.metrics == read_metrics(tmp_path)


def test_the_loss_is_that_of_the_logits_that_generation_sees(model, adapter):
    llm, total = LLM(model, kv="f32", adapters={"a": adapter}), 0
    for row in UNEQUAL:
        prompt = llm.encode_chat([{"role": "user", "content": row["prompt"]}])
        reply = llm.tokenizer.encode(row["completion"] + "<|im_end|>")
        logits = llm.logits(prompt + reply, adapter="a")[len(prompt) - 1 : -1].astype(np.float64)
        total += (np.log(np.exp(logits).sum(1)) - logits[range(len(reply)), reply]).sum()
    result = evaluate(model, UNEQUAL, adapter=adapter, progress=False)
    assert (result.tokens, result.loss) == (52, pytest.approx(total / 52, rel=1e-5))
    assert result.perplexity == pytest.approx(math.exp(total / 52), rel=1e-4)


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_accumulated_batches_give_the_gradient_of_one(model, adapter, tmp_path, dropout):
    settings = QUIET | {"adapter": adapter, "steps": 1, "clip": 0, "dropout": dropout}
    finetune(model, UNEQUAL, tmp_path / "one", batch_size=2, **settings)
    finetune(model, UNEQUAL, tmp_path / "two", batch_size=1, accumulate=2, **settings)
    finetune(model, UNEQUAL, tmp_path / "partial", batch_size=1, accumulate=5, **settings)
    for other in ("two", "partial"):
        assert_tensors_close(first_gradients(tmp_path / other), first_gradients(tmp_path / "one"), 1e-4)
        assert losses(tmp_path / other) == pytest.approx(losses(tmp_path / "one"), rel=1e-6)


def test_dropout_differs_by_step_and_seed_and_is_off_in_validation(model, adapter, tmp_path):
    settings = QUIET | {"adapter": adapter, "steps": 2, "lr": 1e-30, "dropout": 0.3, "shuffle": False}
    results = [finetune(model, UNEQUAL, tmp_path / f"{n}", valid=UNEQUAL, seed=n, **settings) for n in (0, 1)]
    assert len({*losses(tmp_path / "0"), *losses(tmp_path / "1"), results[0].valid_loss}) == 5
    assert results[0].valid_loss == pytest.approx(evaluate(model, UNEQUAL, adapter=adapter).loss, rel=1e-5)


def test_resources_do_not_change_a_byte(model, data, tmp_path):
    settings = QUIET | {"steps": 5, "dropout": 0.1}
    finetune(model, data, tmp_path / "a", workers=0, **settings)
    finetune(model, data, tmp_path / "b", **settings | {"workers": 3, "threads": 2, "checkpointing": True})
    finetune(model, data, tmp_path / "c", seed=1, **settings)
    assert adapter_bytes(tmp_path / "a") == adapter_bytes(tmp_path / "b") != adapter_bytes(tmp_path / "c")


def test_metrics_count_every_real_token(model, tmp_path):
    rows = make_rows(6)
    finetune(model, rows, tmp_path, epochs=1, shuffle=False, **QUIET)
    train = OBJECTIVES["sft"](model, FinetuneConfig()).open(rows, "train")
    lengths = [len(train[index].sequences[0].tokens) for index in range(6)]
    records = read_metrics(tmp_path)
    assert [(r["step"], r["tokens"], r["epoch"]) for r in records] == [
        (1, sum(lengths[:4]), 0.5),
        (2, sum(lengths[4:]), 1),
    ]


def test_rows_are_tokenised_on_workers_and_may_prove_empty_there(model, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "SURVEY_ROWS", 1)
    threads, render = [], Renderer.__call__
    monkeypatch.setattr(
        Renderer, "__call__", lambda *call: threads.append(threading.get_ident()) or render(*call)
    )
    rows = [UNEQUAL[0], {"prompt": "x" * 100, "completion": "y"}, UNEQUAL[0]]
    finetune(model, rows, tmp_path, epochs=1, batch_size=1, shuffle=False, max_length=32, **QUIET)
    assert [loss is None for loss in losses(tmp_path)] == [False, True, False]
    assert sum(thread != threading.get_ident() for thread in threads) == len(rows)
    assert all(np.isfinite(x).all() for x in adapter_tensors(tmp_path).values())


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, [1, 0.75, 0.5, 0.25]),
        ({"warmup": 2}, [0, 0.5, 1, 0.5]),
        ({"warmup": 0.25, "schedule": "cosine"}, [0, 1, 0.75, 0.25]),
        ({"schedule": "constant"}, [1, 1, 1, 1]),
    ],
)
def test_schedules(model, tmp_path, settings, rates):
    result = finetune(model, UNEQUAL, tmp_path, steps=4, lr=1e-3, **settings, **QUIET)
    assert [record["lr"] * 1e3 for record in result.metrics] == pytest.approx(rates)


def test_the_best_step_is_kept(model, tmp_path):
    # The first updates teach the end token, which both share; later ones teach the wrong reply.
    train, valid = [{"prompt": "a", "completion": "bbbbbb"}], [{"prompt": "a", "completion": "bcdefg"}]
    result = finetune(model, train, tmp_path, valid=valid, steps=30, lr=0.02, eval_every=3, **QUIET)
    measured = {record["step"]: record["valid_loss"] for record in result.metrics if "valid_loss" in record}
    assert list(measured) == list(range(3, 31, 3))
    assert result.best_step == min(measured, key=measured.get) < 30
    assert evaluate(model, valid, adapter=tmp_path / "best").loss == pytest.approx(result.best_loss, rel=1e-5)


def test_targets_and_layer_ranges(tmp_path):
    model = make_model(tmp_path / "model", num_hidden_layers=4)
    out = tmp_path / "out"
    finetune(
        model, UNEQUAL, out, steps=1, rank=2, target_modules="q_proj,mlp.up_proj", layers="0,2-", **QUIET
    )
    paths = {name.removeprefix("base_model.model.model.layers.") for name in adapter_tensors(out)}
    names = ("self_attn.q_proj", "mlp.up_proj")
    assert paths == {f"{i}.{name}.lora_{half}.weight" for i in (0, 2, 3) for name in names for half in "AB"}
    config = json.loads((out / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"]) == (2, 4)


def test_inspect_advises_on_how_an_adapter_was_trained(model, tmp_path):
    finetune(model, UNEQUAL, tmp_path, steps=12, lr=2e-3, **QUIET)  # each batch of 4 holds only the 2 rows
    report = lora.analyze(tmp_path)
    record = report.training
    assert (record.steps, record.epochs, record.optimizer, record.scheduler) == (12, 12, "AdamW", "linear")
    advice = " ".join(map(str, report.recommendations))
    assert all(figure in advice for figure in ("2 examples is few", "about 12 times", "0.002 is above"))
    (problem,) = lora.check(tmp_path / "checkpoint.safetensors").problems
    assert "checkpoint, not an adapter" in problem.message


@pytest.mark.parametrize(
    "options", [{}, {"use_rslora": True, "rank_pattern": {"q_proj": 2}}, {"use_dora": True}]
)
def test_training_goes_on_from_an_adapter(model, tmp_path, options):
    start = make_adapter(tmp_path / "start", model, targets=["q_proj", "up_proj", "embed_tokens"], **options)
    finetune(model, UNEQUAL, tmp_path / "out", adapter=start, steps=1, lr=1e-30, **QUIET)
    expected = pytest.approx(evaluate(model, UNEQUAL, adapter=start).loss, rel=1e-5)
    assert losses(tmp_path / "out")[0] == expected
    assert evaluate(model, UNEQUAL, adapter=tmp_path / "out").loss == expected


@pytest.mark.parametrize("settings", [{"weights": "int8"}, {"weights": "int4", "dora": True}])
def test_a_quantised_base(model, data, tmp_path, settings):
    result = finetune(model, data, tmp_path, steps=12, lr=0.01, **settings, **QUIET)
    options = {"split": "valid", "weights": settings["weights"]}
    assert result.valid_loss < evaluate(model, data, **options).loss - 0.3
    assert result.valid_loss == pytest.approx(
        evaluate(model, data, adapter=tmp_path, **options).loss, rel=1e-3
    )


def test_full_fine_tuning_saves_a_model(model, data, tmp_path):
    result = finetune(model, data, tmp_path, full=True, steps=8, lr=3e-3, **QUIET)
    assert result.valid_loss < evaluate(model, data, split="valid").loss - 0.3
    for folder in (tmp_path, tmp_path / "best"):
        assert evaluate(folder, data, split="valid").loss == pytest.approx(result.valid_loss, rel=1e-5)


def test_the_plot_and_its_missing_extra(model, data, tmp_path, monkeypatch):
    finetune(model, data, tmp_path / "a", steps=30, batch_size=1, progress=False)
    assert (tmp_path / "a" / "loss.png").read_bytes().startswith(b"\x89PNG")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(MissingExtraError, match=r"\[plot\]"):
        finetune(model, data, tmp_path / "b", steps=1, plot=True)
    assert finetune(model, data, tmp_path / "b", steps=1, progress=False).finished


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rank": 0}, "rank must be a whole number"),
        ({"batch_size": 2.5}, "batch_size must be a whole number"),
        ({"lr": float("nan")}, "lr must be a finite number"),
        ({"dropout": 1}, "below 1"),
        ({"schedule": "step"}, "'linear', 'cosine' or 'constant'"),
        ({"steps": 1, "epochs": 1}, "not both"),
        ({"full": True, "rank": 4}, "leave out --rank"),
        ({"full": True, "weights": "int8"}, "leave out --weights"),
        ({"target_modules": "q_proj,query"}, "no layer called 'query'.* q_proj"),
        ({"layers": "1-2"}, "blocks 0 to 1"),
        ({"layers": "1-0"}, "such as 0-3"),
        ({"layers": "x"}, "such as 0-3"),
    ],
)
def test_settings_that_cannot_work_write_nothing(model, tmp_path, settings, message):
    with pytest.raises(InvalidArgumentError, match=message):
        finetune(model, UNEQUAL, tmp_path / "out", **settings, **QUIET)
    assert not (tmp_path / "out").exists()


def test_keywords_lie_over_a_config(model, adapter, tmp_path):
    assert (
        finetune(model, UNEQUAL, tmp_path / "a", config=FinetuneConfig(steps=9, plot=False), steps=1).steps
        == 1
    )
    with pytest.raises(DTypeError, match="did you mean 'batch_size'"):
        finetune(model, UNEQUAL, tmp_path / "b", batchsize=1)
    with pytest.raises(InvalidArgumentError, match="leave out --rank"):
        finetune(model, UNEQUAL, tmp_path / "b", adapter=adapter, rank=16)
    with pytest.raises(InvalidArgumentError, match="plain text"):
        evaluate(model, ["Some text"], exact_match=True)
