import json

import numpy as np
import pytest

import budwood as bw
from budwood import GenerateConfig, SpeculativeConfig
from budwood.generation.engine.scheduler import Scheduler
from budwood.generation.speculation.costs import PassCosts
from budwood.generation.speculation.lookahead import Calibration
from support.families import make_family
from support.tiny_models import make_model
from support.toy_models import Table, Watched, drain, random_tokens

ALWAYS = SpeculativeConfig(k=4, adaptive=False)


def similar(table, noise=0.7):
    return Table(table.logits + np.random.default_rng(1).normal(0, noise, table.logits.shape))


@pytest.mark.parametrize("speculation", [ALWAYS, SpeculativeConfig(k=1), None])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 1},
        {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.05},
        {"temperature": 0.5, "repetition_penalty": 1.3, "frequency_penalty": 0.1, "logit_bias": {2: 1}},
        {"temperature": 1, "eos_token_id": 4},
    ],
)
def test_speculation_gives_the_tokens_of_plain_generation(settings, speculation):
    target = Table.random()
    for seed in range(5):
        config = GenerateConfig(max_tokens=40, seed=seed, logprobs=2, **settings)
        expected = bw.generate(target, [1, 2, 1], config)
        for draft in (similar(target), Table.random(seed=9), "lookup"):
            assert bw.generate_speculative(target, draft, [1, 2, 1], config, speculation) == expected


@pytest.mark.parametrize("speculation", [ALWAYS, SpeculativeConfig(k=4)])
def test_a_perfect_draft_is_always_accepted_even_under_sampling_with_penalties(speculation):
    target = Table.random()
    config = GenerateConfig(max_tokens=101, temperature=1.5, frequency_penalty=0.3, seed=5)
    result = bw.generate_speculative(target, Table.random(), [0], config, speculation)
    assert result.speculation.accepted + target.passes == 101
    assert result.speculation.acceptance_rate == 1
    assert target.passes == (21 if speculation is ALWAYS else 22)  # an adaptive look-ahead starts shorter


@pytest.mark.parametrize("max_tokens", range(1, 9))
def test_the_look_ahead_never_overshoots(max_tokens):
    target, draft = Watched(Table.counting()), Watched(Table.counting())
    result = bw.generate_speculative(target, draft, [0], GenerateConfig(max_tokens=max_tokens), ALWAYS)
    assert result.token_ids == list(range(1, max_tokens + 1))
    assert max(target.sizes + draft.sizes) == max_tokens  # the prompt, and all new tokens but the last


def test_the_look_ahead_shrinks_when_drafts_are_rejected_and_grows_back():
    class SometimesRight(Table):
        def forward_step(self, batch, cache):
            return super().forward_step(batch, cache) * (-1 if 50 < len(batch) < 350 else 1)

    target = Watched(Table.counting())
    bw.generate_speculative(target, SometimesRight.counting(), [0], GenerateConfig(max_tokens=600))
    proposed = dict(zip(target.sizes, np.array(target.rows) - 1, strict=True))
    assert max(count for length, count in proposed.items() if length < 50) == 7
    assert sum(count for length, count in proposed.items() if 100 < length < 350) < 25
    assert max(count for length, count in proposed.items() if length > 500) == 7


@pytest.mark.parametrize("cost", [0.05, 0.4])
def test_a_useless_draft_wastes_little(cost):
    target, draft = Table.counting(), Table(-Table.counting().logits)
    speculation = SpeculativeConfig(draft_cost=cost)
    result = bw.generate_speculative(target, draft, [0], GenerateConfig(max_tokens=128), speculation)
    assert result.speculation.accepted == 0
    assert 0 < result.speculation.proposed * (cost + 0.15) < 0.05 * 128


@pytest.mark.parametrize("cost", [0.03, 0.1, 0.4])
@pytest.mark.parametrize("prompt", [10, 60, 100, 300])
def test_reading_the_prompt_is_part_of_what_a_useless_draft_may_waste(model, cost, prompt):
    class Contrary(Watched):
        def forward_step(self, batch, cache):
            return -super().forward_step(batch, cache)

    def time(watched):
        return sum(1 + 0.15 * (rows - 1) for rows in watched.sizes)

    plain, target, draft = Watched(model), Watched(model), Contrary(model)
    tokens, config = random_tokens(prompt), GenerateConfig(max_tokens=128)
    bw.generate(plain, tokens, config)
    bw.generate_speculative(target, draft, tokens, config, SpeculativeConfig(draft_cost=cost))
    assert time(plain) / (time(target) + cost * time(draft)) >= 0.95


@pytest.mark.parametrize("own", [False, True])
def test_a_small_draft_reads_a_long_prompt_over_several_steps_and_then_helps(model, own):
    draft = Watched(model) if own else model
    limits, speculation = bw.SchedulerLimits(max_step_tokens=64), SpeculativeConfig(draft_cost=0.11)
    scheduler = bw.BatchScheduler(Watched(model), limits, draft=draft, speculation=speculation)
    request = scheduler.submit(random_tokens(300), GenerateConfig(max_tokens=128))
    assert drain(scheduler)[request][0].speculation.accepted > 100


def test_lookup_copies_from_the_prompt_and_follows_a_loop():
    target = Table.counting(50)
    result = bw.generate_speculative(target, "lookup", [*range(50), *range(8)], GenerateConfig(max_tokens=41))
    assert (result.token_ids, target.passes) == (list(range(8, 49)), 6)
    loop = bw.generate_speculative(Table.counting(2), "lookup", [0, 1] * 8, GenerateConfig(max_tokens=17))
    assert loop.speculation == bw.SpeculationStats(proposed=14, accepted=14, rounds=2)


def test_a_processor_sees_each_real_token_once_and_no_draft_token():
    seen = []
    config = GenerateConfig(max_tokens=30, temperature=1, logits_processors=[lambda ids, _: seen.append(ids)])
    result = bw.generate_speculative(Table.random(), similar(Table.random(), 2), [0], config, ALWAYS)
    assert seen == [[0, *result.token_ids[:count]] for count in range(30)]


def test_batched_drafts_stay_within_the_step(model):
    watched = Watched(model)
    limits = bw.SchedulerLimits(max_step_tokens=10)
    scheduler = bw.BatchScheduler(watched, limits, draft=model, speculation=ALWAYS)
    config = GenerateConfig(max_tokens=20, temperature=1, seed=0, logprobs=0)
    prompts = {scheduler.submit(prompt, config): prompt for prompt in ([5], [6], random_tokens(45))}
    assert drain(scheduler) == {key: [bw.generate(model, prompt, config)] for key, prompt in prompts.items()}
    assert max(watched.sizes) == 10
    assert scheduler.stats().speculation.acceptance_rate == 1


def test_a_failing_draft_or_a_draft_token_that_the_target_cannot_take_changes_nothing():
    def refuse_nine(batch):
        if 9 in batch.tokens.numpy():
            raise ValueError("nine")

    config, target = GenerateConfig(max_tokens=6), Watched(Table.counting(), refuse_nine)
    nines = Table.constant(np.arange(10))
    assert bw.generate_speculative(target, nines, [0], config, ALWAYS).token_ids == [1, 2, 3, 4, 5, 6]
    with pytest.warns(UserWarning, match="draft model failed.*nine") as caught:
        result = bw.generate_speculative(target, Watched(nines, refuse_nine), [0], config, ALWAYS)
    assert (result.token_ids, len(caught)) == ([1, 2, 3, 4, 5, 6], 1)


@pytest.mark.parametrize(("target_size", "draft_size"), [(267, 320), (320, 267)])
def test_a_draft_may_have_a_differently_padded_vocabulary_and_a_shorter_context(
    tmp_path, target_size, draft_size
):
    target = make_model(tmp_path / "target", vocab_size=target_size)
    draft = make_model(tmp_path / "draft", "gpt2", vocab_size=draft_size, n_positions=40)
    config = GenerateConfig(max_tokens=60, temperature=2, seed=0, ignore_eos=True, repetition_penalty=1.1)
    (result,) = bw.LLM(target, draft=draft, speculation=ALWAYS).generate("hello", config)
    assert [result] == bw.LLM(target).generate("hello", config)
    assert result.speculation.accepted > 0
    assert (max(result.token_ids[:30]) >= 267) == (target_size > 267)


def test_a_draft_with_another_tokenizer_is_refused(tmp_path, folder):
    other = make_model(tmp_path, tokenizer="sentencepiece")
    for draft in (other, bw.LLM(other), bw.models.load_model(other)):
        with pytest.raises(bw.errors.InvalidArgumentError, match="another tokenizer"):
            bw.LLM(folder, draft=draft)


def test_speculation_under_a_schema(folder):
    item = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    schema = {"type": "array", "items": item | {"additionalProperties": False}, "minItems": 4, "maxItems": 4}
    config = GenerateConfig(json_schema=schema, temperature=1, seed=0, n=3, logprobs=0)
    expected = bw.LLM(folder).generate("list", config)
    assert all(len(json.loads(result.text)) == 4 and result.finish_reason == "stop" for result in expected)
    for draft in ("lookup", folder):
        llm = bw.LLM(folder, draft=draft, speculation=ALWAYS)
        assert llm.generate("list", config) == expected
        assert llm.stats().speculation.proposed > llm.stats().speculation.accepted


@pytest.mark.parametrize("settings", [{"k": 0}, {"k": 1.5}, {"draft_cost": -1}])
def test_bad_settings(settings):
    with pytest.raises(bw.errors.InvalidArgumentError, match=next(iter(settings))):
        SpeculativeConfig(**settings)


def test_costs_follow_the_clock_and_ignore_a_stall(model):
    costs = PassCosts(model, model, None)
    for step in range(60):
        rows = 1 + step % 5
        stall = 10 if step % 13 == 0 else 1
        costs.time_target(1, rows, 0.02 * (1 + 0.3 * (rows - 1)) * stall)
        costs.time_draft(1, 0.005)
    assert (costs.row, costs.draft) == pytest.approx((0.3, 0.25))


def test_a_given_cost_and_those_of_own_models_are_not_timed(model):
    given, own = PassCosts(model, model, 0.5), PassCosts(Watched(model), model, None)
    for step in range(40):
        for costs in (given, own):
            costs.time_target(1, 1 + step % 2, 1 + step % 2)
            costs.time_draft(1, 3)
    assert (given.draft, own.draft, own.row) == (0.5, 0.1, 0.15)


def test_calibration_learns_how_far_to_trust_a_draft():
    right, wrong = Calibration(), Calibration()
    for _ in range(100):
        right.record([0.3, 0.9], accepted=2)
        wrong.record([0.6, 0.9], accepted=0)
    assert right.chance(0.9) > right.chance(0.3) > 0.95
    assert wrong.chance(0.6) < 0.1


def test_a_loaded_draft_gives_way_to_lookup_where_the_text_repeats(tmp_path, model):
    stranger = bw.models.load_model(make_model(tmp_path, seed=1))
    target, prompt = Table.counting(model.vocab_size), [*range(60), *range(8)]
    speculation, config = SpeculativeConfig(draft_cost=0.1), GenerateConfig(max_tokens=41)
    result = bw.generate_speculative(target, stranger, prompt, config, speculation)
    assert (result.token_ids, target.passes) == (list(range(8, 49)), 6)


def test_a_loaded_draft_that_doubts_but_is_right_comes_to_be_trusted(model):
    target, config = Watched(model), GenerateConfig(max_tokens=200, temperature=2, seed=0, ignore_eos=True)
    result = bw.generate_speculative(target, model, [5], config, SpeculativeConfig(draft_cost=0.1))
    assert result == bw.generate(model, [5], config)
    assert target.rows[1] == 2
    assert max(target.rows[-5:]) == 8


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "lfm2", "qwen3_5_text"])
@pytest.mark.parametrize("temperature", [0, 0.05])
def test_a_second_choice_is_verified_beside_the_first(tmp_path, monkeypatch, family, temperature):
    folder = make_family(tmp_path, family)
    prompts = [random_tokens(length, length) for length in (3, 30, 61)]
    settings = {"max_tokens": 70, "temperature": temperature, "seed": 1, "ignore_eos": True, "logprobs": 0}
    expected = [(each.token_ids, each.logprobs) for each in bw.LLM(folder).generate(prompts, **settings)]

    switches, record = [], Scheduler.record_acceptance

    def watch(scheduler, item):
        before = item.sample.speculation.accepted
        record(scheduler, item)
        assert item.sample.speculation.accepted - before == len(item.sample.tokens) - item.end - 1
        switches.append(item.sample.context is not item.context)

    monkeypatch.setattr(Scheduler, "record_acceptance", watch)
    monkeypatch.setattr(PassCosts, "row", 0.001)
    draft = bw.LLM(folder, weights="int4")
    llm = bw.LLM(folder, draft=draft, speculation=SpeculativeConfig(k=2, draft_cost=0))
    for _ in ("cold", "from the prefix cache"):
        assert [(each.token_ids, each.logprobs) for each in llm.generate(prompts, **settings)] == expected
    assert any(switches)
    assert llm.stats().kv_pages_used == 0
