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


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    """Its vocabulary is far larger than the part that a screened head computes again."""
    return make_model(tmp_path_factory.mktemp("wordy"), tie_word_embeddings=True, vocab_size=9001, **WIDE)


def test_a_screened_head_gives_the_likeliest_tokens_their_int8_logits(wordy):
    model = bw.LLM(wordy, weights="int4", compute="fast").model
    head = model.lm_head.weight
    assert head is model.model.embed_tokens.weight
    hidden = bw.tensor(np.random.default_rng(0).standard_normal((40, 192), np.float32))
    screened, whole = (bw.nn.functional.linear(hidden, w).numpy() for w in (head, head.with_screen([])))
    likeliest = np.argsort(whole)[:, -8:]
    assert np.array_equal(*(np.take_along_axis(each, likeliest, 1) for each in (screened, whole)))
    assert 0 < relative_error(screened, hidden.numpy() @ head.unpack().numpy().T) < 0.1


def test_only_generation_in_fast_int4_is_screened(wordy):
    for model in (
        bw.models.load_model(wordy, "int4", compute="fast"),
        bw.LLM(wordy, weights="int8", compute="fast").model,
        bw.LLM(wordy, weights="int4").model,
    ):
        assert not model.lm_head.weight.large_inputs


def test_a_decoder_without_its_head_embeds_in_fast_int4(folder):
    precise, fast = (
        bw.Encoder(folder, weights="int4", compute=compute).embed(["say one", "it is two"])
        for compute in ("precise", "fast")
    )
    assert relative_error(fast, precise) < 0.05


def test_a_screened_head_survives_copies(wordy):
    model = bw.LLM(wordy, weights="int4", compute="fast").model
    hidden = bw.tensor(np.random.default_rng(0).standard_normal((3, 192), np.float32))
    assert np.array_equal(copy.deepcopy(model).lm_head(hidden).numpy(), model.lm_head(hidden).numpy())
    large_inputs = model.lm_head.weight.large_inputs
    model.load_state_dict(model.state_dict())
    assert model.lm_head.weight.large_inputs == large_inputs


def test_a_screen_keeps_all_eight_bits_for_the_channels_that_are_large(wordy, tmp_path):
    model = bw.models.load_model(wordy, trainable=True)
    with bw.no_grad():
        model.model.norm.weight[5::40] *= 100
    model.save_pretrained(tmp_path / "spiked")
    model = bw.LLM(tmp_path / "spiked", weights="int4", compute="fast").model
    assert set(model.lm_head.weight.large_inputs[:5]) == {5, 45, 85, 125, 165}
    hidden = model.hidden(bw.nn.Batch([random_tokens(30)])).detach()
    wanted = hidden.numpy() @ model.lm_head.weight.unpack().numpy().T
    assert relative_error(model.lm_head(hidden).numpy(), wanted) < 0.015  # four bits would miss by 0.08


@pytest.mark.parametrize(
    ("format", "inputs"),
    [("f32", [0]), ("int8", [1, 1]), ("int8", [-1]), ("int8", [40]), ("int8", range(33))],
)
def test_a_screen_that_cannot_be_made_is_refused(format, inputs):
    with pytest.raises(bw.errors.InvalidArgumentError, match="screen"):
        _core.PackedWeight(bw.ones(3, 40), format).with_screen(list(inputs))


def test_a_screened_head_gives_a_request_the_same_bits_in_any_batch(wordy):
    llm = bw.LLM(wordy, weights="int4", compute="fast", prefix_cache=False)
    prompts = [random_tokens(length) for length in range(3, 23)]
    options = {"max_tokens": 6, "temperature": 1, "seed": 5, "logprobs": 0, "ignore_eos": True}
    together = llm.generate(prompts, **options)
    for prompt, batched in zip(prompts[::7], together[::7], strict=True):
        alone = llm.generate([prompt], **options)[0]
        assert (alone.token_ids, alone.logprobs) == (batched.token_ids, batched.logprobs)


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
