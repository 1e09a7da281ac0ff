"""Long prompts beside short ones. Work is counted in tokens and steps, and never timed."""

import pytest

import budwood as bw
from budwood import BatchScheduler, GenerateConfig
from support.tiny_models import make_model
from support.toy_models import Watched, drain, random_tokens


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return bw.models.load_model(make_model(tmp_path_factory.mktemp("long"), max_position_embeddings=8192))


def short(count):
    return GenerateConfig(max_tokens=count, logprobs=0, ignore_eos=True)


def finishing_order(scheduler):
    order = []
    while not scheduler.idle:
        order += [update.request_id for update in scheduler.step() if update.completion]
    return order


@pytest.mark.parametrize("long_prompts", [1, 6])
def test_a_short_chat_passes_long_prompts_and_no_answer_changes(model, long_prompts):
    watched = Watched(model)
    scheduler = BatchScheduler(watched)
    prompts = [*(random_tokens(3000, seed) for seed in range(long_prompts)), random_tokens(40, 99)]
    first, *_ = [scheduler.submit(prompt, short(1)) for prompt in prompts[:-1]]
    scheduler.step()
    chat = scheduler.submit(prompts[-1], short(8))
    assert [[update.request_id for update in scheduler.step()] for _ in range(8)] == [[chat]] * 8
    assert sum(watched.sizes[1:]) < 3000 / 20
    results = drain(scheduler)
    assert results[chat] == [bw.generate(model, prompts[-1], short(8))]
    assert results[first] == [bw.generate(model, prompts[0], short(1))]


def test_chunks_shrink_as_attention_grows(model):
    watched = Watched(model)
    bw.generate(watched, random_tokens(7000), short(1))
    assert watched.sizes == sorted(watched.sizes, reverse=True)
    assert watched.sizes[-2] < watched.sizes[0] / 2


def test_a_middling_prompt_shares_the_steps_with_a_longer_one(model):
    scheduler = BatchScheduler(model)
    long, middling = (scheduler.submit(random_tokens(size, size), short(1)) for size in (3000, 700))
    assert finishing_order(scheduler) == [middling, long]


def test_a_flood_of_short_prompts_does_not_starve_a_long_one(model):
    scheduler = BatchScheduler(Watched(model))
    long = scheduler.submit(random_tokens(1000), short(1))
    flood = [scheduler.submit(random_tokens(100, seed + 1), short(1)) for seed in range(80)]
    assert finishing_order(scheduler).index(long) < len(flood) / 2


def test_a_long_prefix_that_prompts_share_is_computed_once(model):
    scheduler, prefix = BatchScheduler(model), random_tokens(1024)
    ids = [scheduler.submit([*prefix, token, token], short(1)) for token in (5, 6, 7)]
    results = drain(scheduler)
    assert [results[request][0].cached_tokens for request in ids] == [0, 1024, 1024]
