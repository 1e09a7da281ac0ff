"""A request's tokens and log-probabilities have the same bits however it is scheduled."""

import dataclasses
import random
from collections import Counter

import numpy as np
import pytest

import budwood as bw
from support.tiny_models import VOCAB_SIZE, make_adapter, make_model
from support.toy_models import drain, random_tokens

# Wide enough that products and attention are split among threads, and that rows span several weight groups.
WIDE = {"hidden_size": 192, "intermediate_size": 320, "num_attention_heads": 6, "num_key_value_heads": 2}

# Architecture, stored dtype, weights and any compute, KV precision, config.
MODELS = [
    ("llama", "float32", "auto", "f32", {}),
    ("llama", "bfloat16", "auto", "f16", WIDE | {"head_dim": 64, "tie_word_embeddings": True}),
    ("llama", "bfloat16", "int8", "f16", WIDE),
    ("llama", "float32", "int4", "f32", WIDE),
    ("llama", "bfloat16", "int8 fast", "int8", WIDE | {"head_dim": 64}),
    ("llama", "float32", "int4 fast", "int8", WIDE),
    ("gpt2", "float16", "auto", "f16", {}),
    ("gpt2", "float32", "int8", "f32", {}),
    ("mistral", "bfloat16", "auto", "f16", {}),
    ("mistral", "float16", "f32", "f32", {"sliding_window": 300}),
    ("qwen2", "float32", "int4", "f16", {"sliding_window": 40}),
    ("qwen3", "float16", "auto", "f32", {}),
    ("smollm3", "bfloat16", "int8", "f16", {}),
    ("gemma3_text", "bfloat16", "auto", "f16", {"sliding_window": 100}),
]

# Pages hold 32 tokens and attention merges blocks of 256 keys; generation crosses these edges too.
PROMPT_LENGTHS = [1, 2, 7, 20, 31, 32, 33, 64, 90, 250, 256, 257, 505, 530]


@pytest.fixture(autouse=True)
def three_threads():
    before = bw.get_num_threads()
    bw.set_num_threads(3)
    yield
    bw.set_num_threads(before)


def discourage_neighbours(tokens, logits):
    logits[(tokens[-1] + 1) % len(logits)] -= 3


def random_request(rng, stems, length):
    """Prompts share their beginnings, for the prefix cache, and repeat themselves, for lookup."""
    prompt = rng.choice(stems)[:length]
    if rng.random() < 0.5:
        prompt[rng.randrange(length)] = rng.randrange(3, VOCAB_SIZE)
    config = bw.GenerateConfig(
        max_tokens=rng.choice([1, 5, 14, 14, 40]),
        temperature=rng.choice([0, 0, 0.3, 1.0]),
        seed=rng.randrange(1000),
        n=rng.choice([1, 1, 1, 3]),
        logprobs=rng.choice([0, 3]),
    )
    extras = {
        "top_k": 20,
        "top_p": 0.8,
        "min_p": 0.1,
        "repetition_penalty": 1.2,
        "presence_penalty": -0.5,
        "frequency_penalty": 0.2,
        "logit_bias": dict.fromkeys(stems[0][:4], 2.0),
        "logits_processors": [discourage_neighbours],
        "stop": ["e", "th", "A"],
        "ignore_eos": True,
        "prompt_logprobs": 1,
    }
    chosen = {name: value for name, value in extras.items() if rng.random() < 0.2}
    return prompt, dataclasses.replace(config, **chosen), rng.choice([None, None, "plain", "dora"])


def run_mix(rng, scheduler, requests):
    """Submit at random steps, among requests that get cancelled; check the updates; return the results."""
    ids, pieces, doomed = {}, {}, []
    pending = rng.sample(range(len(requests)), len(requests))
    while pending or not scheduler.idle:
        while pending and rng.random() < 0.6:
            number = pending.pop()
            prompt, config, adapter = requests[number]
            ids[number] = scheduler.submit(prompt, config, adapter=adapter)
            if rng.random() < 0.2:
                doomed.append(scheduler.submit(rng.choice(requests)[0], config))
        if doomed and rng.random() < 0.2:
            scheduler.cancel(doomed.pop(0))
        for update in scheduler.step():
            pieces.setdefault((update.request_id, update.index), []).append(update)
    assert scheduler.take_failed() == {}
    results = drain(scheduler)
    for result in (result for request in ids.values() for result in results[request]):
        updates = pieces[result.request_id, result.index]
        assert "".join(update.text for update in updates) == result.text
        assert [token for update in updates for token in update.token_ids] == result.token_ids
        assert [value for update in updates for value in update.logprobs] == result.logprobs
    return [results[ids[number]] for number in range(len(requests))]


@pytest.mark.parametrize("case", range(len(MODELS)), ids=["-".join(model[:4]) for model in MODELS])
def test_any_schedule_gives_the_same_bits(tmp_path, case):
    architecture, dtype, weights, kv, config = MODELS[case]
    precision = dict(zip(("weights", "compute"), weights.split(), strict=False))
    rng = random.Random(case)
    folder = make_model(tmp_path / "model", architecture, dtype=dtype, **config)
    ends = ["wte", "c_fc", "lm_head"] if architecture == "gpt2" else ["embed_tokens", "v_proj", "lm_head"]
    adapters = {
        "plain": make_adapter(tmp_path / "plain", folder, rank=8),
        "dora": make_adapter(tmp_path / "dora", folder, rank=3, targets=ends, use_dora=True, seed=1),
    }
    stems = [random_tokens(23, seed) * 24 for seed in range(2)]
    lengths = [*rng.sample(PROMPT_LENGTHS, 7), 250, 505]
    requests = [random_request(rng, stems, length) for length in lengths]

    def load(**options):
        return bw.LLM(folder, **precision, kv=kv, adapters=adapters, **options)

    alone = load(prefix_cache=False, threads=1, limits=bw.SchedulerLimits(max_step_tokens=1024))
    expected = [alone.generate([prompt], config, adapter=adapter) for prompt, config, adapter in requests]

    seen = Counter()
    stranger = bw.LLM(make_model(tmp_path / "stranger", seed=1))
    drafts = rng.sample([None, "lookup", alone, stranger], 4)
    for threads, prefix_cache, draft in zip([1, 2, 3, 2], [True, True, True, False], drafts, strict=True):
        speculation = bw.SpeculativeConfig(k=rng.randint(1, 9), adaptive=False)
        llm = load(threads=threads, draft=draft, speculation=speculation, prefix_cache=prefix_cache)
        models = [llm.model, *([draft.model] if isinstance(draft, bw.LLM) else [])]
        page_bytes = sum(bw.nn.KVCache(model.kv_spec, dtype=kv).page_bytes for model in models)
        limits = bw.SchedulerLimits(
            max_running=rng.choice([2, 5, 64]),
            max_step_tokens=rng.choice([13, 32, 61, 200, 512]),
            kv_bytes=page_bytes * rng.choice([18, 24, 200]),
        )
        scheduler = llm.scheduler(limits)
        for _ in ("cold", "warm"):
            assert run_mix(rng, scheduler, requests) == expected, (threads, draft, speculation, limits)
        scheduler.clear_cache()
        stats = scheduler.stats()
        assert stats.kv_pages_used == stats.kv_pages_cached == 0
        seen.update(cached=stats.cached_tokens, accepted=stats.speculation.accepted)
        seen.update(rejected=stats.speculation.proposed - stats.speculation.accepted)
    assert min(seen.values()) > 0, seen


@pytest.mark.parametrize("case", range(len(MODELS)), ids=["-".join(model[:4]) for model in MODELS])
def test_preemption_and_decoding_give_the_logits_of_one_prefill(tmp_path, case):
    architecture, dtype, weights, kv, config = MODELS[case]
    precision = dict(zip(("weights", "compute"), weights.split(), strict=False))
    folder = make_model(tmp_path, architecture, dtype=dtype, **config)
    llm = bw.LLM(folder, **precision, kv=kv, prefix_cache=case % 2 == 0)
    page_bytes = bw.nn.KVCache(llm.model.kv_spec, dtype=kv).page_bytes

    # In 24 pages both long prompts fit, but neither can grow past 256 or 512 tokens beside the other.
    # Windows free their old pages, so there two short prompts grow side by side in ever fewer.
    trials = [((500, 240), 30, 24, 777), *(((20, 20), 260, pages, 24) for pages in (12, 8, 6, 4, 3))]
    for lengths, new_tokens, pages, step_tokens in trials:
        prompts = [random_tokens(length, seed) for seed, length in enumerate(lengths, 1)]
        scheduler = llm.scheduler(
            bw.SchedulerLimits(kv_bytes=pages * page_bytes, max_step_tokens=step_tokens)
        )
        rows = [[], []]
        for prompt, seen in zip(prompts, rows, strict=True):
            keep = [lambda _, logits, seen=seen: seen.append(logits.copy())]
            config = bw.GenerateConfig(
                max_tokens=new_tokens, temperature=1, seed=0, ignore_eos=True, logits_processors=keep
            )
            scheduler.submit(prompt, config)
        results = drain(scheduler)
        if scheduler.stats().preemptions:
            break
    assert scheduler.stats().preemptions > 0
    for request, (prompt, seen) in enumerate(zip(prompts, rows, strict=True)):
        whole = llm.logits(prompt + results[request][0].token_ids[:-1])
        np.testing.assert_array_equal(np.stack(seen), whole[len(prompt) - 1 :])


@pytest.mark.parametrize("chunk", [1, 2, 3, 4, 5, 6, 7, 8, 9, 15, 16, 17, 31, 33])
def test_every_small_chunk_size(llm, chunk):
    tokens = random_tokens(70)
    scheduler = llm.scheduler(bw.SchedulerLimits(max_step_tokens=chunk))
    request = scheduler.submit(tokens, bw.GenerateConfig(max_tokens=0, prompt_logits=True), adapter="a")
    np.testing.assert_array_equal(drain(scheduler)[request][0].prompt_scores.logits, llm.logits(tokens, "a"))
