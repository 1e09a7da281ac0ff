import math
import random

import numpy as np
import pytest

import budwood as bw
from budwood import GenerateConfig, SamplingStrategy
from support.toy_models import Table, drain

PROBABILITIES = np.array([0.03, 0.3, 0.07, 0.2, 0.15, 0.02, 0.13, 0.1])


def samples(model, prompt=(0,), **settings):
    scheduler = bw.BatchScheduler(model, bw.SchedulerLimits(max_running=512))
    request = scheduler.submit(prompt, GenerateConfig(**{"seed": 0} | settings))
    return np.array([result.token_ids for result in drain(scheduler)[request]])


def assert_follows(tokens, weights):
    """Pearson's chi-squared test at the 0.1% level, by Wilson and Hilferty's approximation."""
    counts = np.bincount(tokens.ravel(), minlength=len(weights))
    kept = weights > 0
    assert not counts[~kept].any()
    expected = weights[kept] / weights.sum() * tokens.size
    freedom = kept.sum() - 1
    critical = freedom * (1 - 2 / (9 * freedom) + 3.09 * math.sqrt(2 / (9 * freedom))) ** 3
    assert ((counts[kept] - expected) ** 2 / expected).sum() < critical


@pytest.mark.parametrize(
    ("strategy", "weights"),
    [
        (SamplingStrategy.temperature(1), PROBABILITIES),
        (SamplingStrategy.temperature(0.5), PROBABILITIES**2),
        (SamplingStrategy.temperature(4), PROBABILITIES**0.25),
        (SamplingStrategy.top_k(3), PROBABILITIES * (PROBABILITIES >= 0.15)),
        (SamplingStrategy.top_k(10**30), PROBABILITIES),
        (SamplingStrategy.top_p(0.7), PROBABILITIES * (PROBABILITIES >= 0.13)),
        (SamplingStrategy.min_p(0.3), PROBABILITIES * (PROBABILITIES >= 0.09)),
        (SamplingStrategy.min_p(0.2, temperature=0.5), PROBABILITIES**2 * (PROBABILITIES >= 0.15)),
    ],
)
def test_tokens_follow_the_distribution(strategy, weights):
    assert_follows(
        samples(Table.constant(np.log(PROBABILITIES)), strategy=strategy, n=200, max_tokens=30), weights
    )


def test_draws_are_independent_across_positions_samples_and_seeds():
    model, pairs = Table.constant(np.log(PROBABILITIES)), np.outer(PROBABILITIES, PROBABILITIES).ravel()
    tokens, others = (samples(model, temperature=1, n=400, max_tokens=40, seed=seed) for seed in (1, 2))
    assert_follows(8 * tokens[:, ::2] + tokens[:, 1::2], pairs)
    assert_follows(8 * tokens[::2] + tokens[1::2], pairs)
    assert_follows(8 * tokens + others, pairs)


def test_temperature_comes_before_the_filters():
    model = Table.constant(np.log([0.5, 0.3, 0.2]))
    assert set(samples(model, temperature=0.5, top_p=0.6, max_tokens=200).ravel()) == {0}
    assert set(samples(model, temperature=1, top_p=0.6, max_tokens=200).ravel()) == {0, 1}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_k": 5},
        {"strategy": SamplingStrategy.greedy()},
        {"strategy": SamplingStrategy.top_k(5), "temperature": 0},
        {"strategy": SamplingStrategy.top_k(1)},
        {"temperature": 1, "top_p": 0},
        {"temperature": 1, "min_p": 1},
        {"temperature": 1e-30},
        {"temperature": 1e-300},
    ],
)
def test_settings_that_amount_to_greedy(settings):
    assert set(samples(Table.constant(np.log(PROBABILITIES)), max_tokens=50, **settings).ravel()) == {1}


def test_bias_and_penalties_come_in_order_before_the_processors():
    seen = []
    config = GenerateConfig(
        max_tokens=3,
        logit_bias={0: 2, 3: -math.inf},
        repetition_penalty=2,
        presence_penalty=0.5,
        frequency_penalty=0.25,
        logits_processors=[
            lambda _, logits: logits + 1,
            lambda *both: seen.append((both[0], both[1].tolist())),
        ],
        logprobs=2,
    )
    logits = np.array([4, -1, 20, 30], np.float32)
    model = Table.constant(logits)
    result = bw.generate(model, [0, 1], config)
    assert seen == [
        ([0, 1], [4, -1, 21, -math.inf]),  # only the repetition penalty counts the prompt
        ([0, 1, 2], [4, -1, 10.25, -math.inf]),
        ([0, 1, 2, 2], [4, -1, 10, -math.inf]),
    ]
    raw = logits - np.log(np.exp(logits.astype(float)).sum())
    assert result.logprobs == pytest.approx([raw[2]] * 3, abs=1e-5)
    assert list(result.top_logprobs[0]) == [3, 2]


def test_a_models_own_logits_are_never_written_to():
    class Fixed:
        vocab_size, kv_spec, logits = 3, None, bw.tensor([[1.0, 2.0, 3.0]])

        def forward_step(self, batch, cache):
            return self.logits

    assert bw.generate(Fixed(), [0], GenerateConfig(max_tokens=3, presence_penalty=5)).token_ids == [2, 1, 0]
    assert Fixed.logits.tolist() == [[1, 2, 3]]


def test_end_tokens_and_stop_tokens():
    def run(**settings):
        result = bw.generate(Table.counting(), [0], GenerateConfig(max_tokens=5, **settings))
        return result.token_ids[-1], result.finish_reason

    assert run() == (5, "length")
    assert run(eos_token_id=3) == run(eos_token_id=[4, 3]) == run(stop_token_ids=[3]) == (3, "stop")
    assert run(eos_token_id=5) == (5, "stop")
    assert run(eos_token_id=3, stop_token_ids=[4], ignore_eos=True) == (4, "stop")


def test_requests_neither_use_nor_move_the_global_random_streams():
    def run(seed):
        return bw.generate(Table.random(), [0], GenerateConfig(max_tokens=40, temperature=2, seed=seed))

    bw.manual_seed(0)
    expected = bw.rand(3).tolist(), random.getstate(), np.random.get_state()[2]
    bw.manual_seed(0)
    unseeded = run(None)
    assert (bw.rand(3).tolist(), random.getstate(), np.random.get_state()[2]) == expected
    bw.manual_seed(0)
    assert run(None) != unseeded == run(unseeded.seed)
    assert run(-1) == run(-1) != run(2**70)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("temperature", value) for value in (-1, math.nan, math.inf, "hot", 10**400)),
        *(("top_k", value) for value in (-1, 2.5)),
        *((name, value) for name in ("top_p", "min_p") for value in (-0.1, 1.1, math.nan)),
        *(("repetition_penalty", value) for value in (0, -1, math.inf)),
        *(("logit_bias", value) for value in ({99: 1}, {-1: 1}, {"1": 1}, {1: math.inf}, {1: None}, [1])),
        *(("n", value) for value in (0, 2**40)),
        *(("stop", value) for value in ("", ["a", ""], [1], 5, "needs a tokenizer")),
        ("presence_penalty", math.nan),
        ("frequency_penalty", "1"),
        ("max_tokens", -1),
        ("max_tokens", 2.0),
        ("seed", 0.5),
        ("logprobs", -1),
        ("logprobs", True),
        ("prompt_logprobs", -1),
        ("eos_token_id", 99),
        ("stop_token_ids", ["a"]),
        ("strategy", "greedy"),
        ("logits_processors", [3]),
        ("json_schema", "{}"),
        ("json_schema", {}),
    ],
)
def test_a_config_is_checked_where_it_is_used(name, value):
    config = GenerateConfig()
    setattr(config, name, value)
    scheduler = bw.BatchScheduler(Table.counting())
    with pytest.raises(bw.BudwoodError, match=name):
        scheduler.submit([0], config)
    assert scheduler.idle


def test_a_request_keeps_its_own_copy_of_the_prompt_and_config():
    scheduler = bw.BatchScheduler(Table.counting())
    prompt, config = [0], GenerateConfig(max_tokens=2, logit_bias={5: 0})
    request = scheduler.submit(prompt, config)
    prompt[0], config.max_tokens, config.logit_bias[5] = 7, 9, 99
    assert drain(scheduler)[request][0].token_ids == [1, 2]


def test_many_samples_draw_what_a_few_do(llm):
    settings = {"max_tokens": 2, "temperature": 1, "seed": 0, "repetition_penalty": 1.1}
    many = llm.generate("a", n=300, **settings)
    assert many[:257] == llm.generate("a", n=257, **settings)
    assert many[:256] == llm.generate("a", n=256, **settings)
    assert len({tuple(sample.token_ids) for sample in many[256:]}) > 1
