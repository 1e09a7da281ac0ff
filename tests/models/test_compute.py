"""`compute="fast"`, from loading to each public entry point."""

import copy
import json

import numpy as np
import pytest

import budwood as bw
from budwood import _core
from budwood.server import run_batch
from support.tiny_models import make_model
from support.toy_models import random_tokens

WIDE = {"hidden_size": 192, "intermediate_size": 320, "num_attention_heads": 6, "num_key_value_heads": 2}
ROWS = [{"prompt": f"say {n}", "completion": f"it is {n}"} for n in range(8)]

needs_bytes = pytest.mark.skipif(_core.isa() == "portable", reason="it has no byte products")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True, **WIDE)


def relative_error(actual, wanted):
    return np.linalg.norm(actual - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_a_fast_product_and_its_gradient_are_close_to_numpy(format):
    rng = np.random.default_rng(0)
    x, w, dy = (rng.standard_t(4, shape).astype(np.float32) for shape in ((70, 300), (90, 300), (70, 90)))
    weight = _core.PackedWeight(bw.tensor(w), format).with_compute("fast")
    inputs = bw.tensor(x, requires_grad=True)
    y = bw.nn.functional.linear(inputs, weight)
    y.backward(bw.tensor(dy))
    stored = weight.unpack().numpy()
    assert relative_error(y.detach().numpy(), x @ stored.T) < 0.008
    assert relative_error(inputs.grad.numpy(), dy @ stored) < 0.012


@needs_bytes
def test_fast_logits_differ_less_from_precise_ones_than_those_do_from_f32(folder):
    tokens = random_tokens(80)
    exact, precise, fast = (
        bw.LLM(folder, **options).logits(tokens)
        for options in ({}, {"weights": "int4"}, {"weights": "int4", "compute": "fast"})
    )
    assert 0 < relative_error(fast, precise) < relative_error(precise, exact) / 4


def test_unquantised_weights_keep_their_bits(folder):
    tokens = random_tokens(20)
    assert np.array_equal(bw.LLM(folder, compute="fast").logits(tokens), bw.LLM(folder).logits(tokens))


def test_tied_weights_stay_tied_and_copies_stay_fast(folder):
    model = bw.models.load_model(folder, "int8", compute="fast")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.load_state_dict(model.state_dict())
    assert {layer.weight.compute for layer in copy.deepcopy(model).adaptable().values()} == {"fast"}


@needs_bytes
def test_training_and_evaluation_take_it(folder, tmp_path):
    losses = {}
    for compute in ("precise", "fast"):
        options = {"weights": "int4", "compute": compute, "progress": False}
        bw.finetune(folder, ROWS, tmp_path / compute, steps=8, lr=3e-3, **options)
        losses[compute] = bw.evaluate(tmp_path / compute, ROWS, **options).loss
    assert losses["fast"] != losses["precise"]
    assert losses["fast"] == pytest.approx(losses["precise"], abs=0.02)
    assert losses["fast"] < bw.evaluate(folder, ROWS, **options).loss - 0.2


def test_a_batch_job_does_not_go_on_at_another_precision(folder, tmp_path):
    rows, out = tmp_path / "rows.jsonl", tmp_path / "out.jsonl"
    rows.write_text(json.dumps({"prompt": "hello", "max_tokens": 2}) + "\n")
    run_batch(folder, rows, out, weights="int8", compute="fast")
    with pytest.raises(bw.errors.BudwoodError, match="overwrite"):
        run_batch(folder, rows, out, weights="int8")


def test_an_unknown_precision_is_refused_before_the_model_is_looked_for():
    with pytest.raises(bw.errors.InvalidArgumentError, match=r"compute.*'precise' or 'fast'"):
        bw.models.load_model("nowhere/nothing", compute="quick")
