import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import budwood as bw
from support.tiny_models import END_ID, START_ID, VOCAB_SIZE, make_adapter, make_model
from support.toy_models import Watched, drain, force, random_tokens

SHORT = bw.GenerateConfig(max_tokens=8, ignore_eos=True, logprobs=0)
HELLO = [{"role": "user", "content": "hello there, how is the weather in the orchard?"}]


def test_prompts_may_be_strings_or_ids_one_or_many(llm):
    ids = llm.tokenizer.encode("the cat")
    (expected,) = llm.generate("the cat", SHORT)
    assert (expected.prompt_token_ids, len(expected.token_ids), expected.finish_reason) == (ids, 8, "length")
    assert expected.text == llm.tokenizer.decode(expected.token_ids)
    assert llm.generate(ids, SHORT) == llm.generate(np.array(ids), SHORT) == [expected]
    assert (
        llm.generate(["the cat", ids], SHORT) == llm.generate(np.array([ids, ids]), SHORT) == [expected] * 2
    )
    assert llm.generate([]) == []


def test_results_are_in_order_with_n_for_each_prompt_however_short_the_queue(folder):
    llm = bw.LLM(folder, limits=bw.SchedulerLimits(max_queued=1, max_running=3))
    results = llm.generate([[5], [6], [7]], SHORT, n=2, temperature=1, stop=list("abcdefghijklmnop"), seed=0)
    assert [(r.prompt_token_ids[0], r.index) for r in results] == [(p, i) for p in (5, 6, 7) for i in (0, 1)]


def test_one_start_token_in_chat_and_completion(tmp_path):
    llm = bw.LLM(make_model(tmp_path, tokenizer="sentencepiece"))
    for result in (llm.chat(HELLO, SHORT), *llm.generate(["the", "<|im_start|>the"], SHORT)):
        assert result.prompt_token_ids[0] == START_ID != result.prompt_token_ids[1]
    assert llm.generate([[9]], SHORT)[0].prompt_token_ids == [9]


def test_any_end_token_stops(tmp_path):
    llm = bw.LLM(make_model(tmp_path, eos_token_id=50, generation={"eos_token_id": [60, 61]}))
    for end in (50, 60, 61, END_ID):
        (result,) = llm.generate([9], max_tokens=3, logits_processors=[force([70, end, 70], 1)])
        assert (result.token_ids, result.finish_reason) == ([70, end], "stop")
        assert result.text == llm.tokenizer.decode([70])
    for end in (50, 61):
        config = bw.GenerateConfig(max_tokens=3, logits_processors=[force([70, end, 70], 1)])
        assert bw.generate(llm.model, [9], config).token_ids == [70, end]


def test_unset_fields_come_from_the_generation_config(tmp_path, llm):
    def run(llm, **settings):
        return llm.generate([9], SHORT, max_tokens=30, seed=1, **settings)

    filters = {"top_k": 9, "top_p": 0.8, "repetition_penalty": 1.3}
    sampling = bw.LLM(
        make_model(tmp_path / "a", generation=filters | {"do_sample": True, "temperature": 0.6})
    )
    greedy = bw.LLM(make_model(tmp_path / "b", generation=filters | {"temperature": 0.6}))
    assert run(sampling) == run(llm, temperature=0.6, **filters) != run(llm, temperature=0.6)
    assert run(sampling, top_k=0, top_p=1, repetition_penalty=1) == run(llm, temperature=0.6)
    assert run(greedy) == run(sampling, strategy=bw.SamplingStrategy.greedy()) == run(llm, **filters)
    assert run(greedy, temperature=2) == run(llm, temperature=2, **filters)


def test_log_probabilities_are_those_of_the_raw_logits(llm):
    prompt = random_tokens(40)
    llm.generate(prompt, SHORT)  # a cached prompt must be scored all the same
    (result,) = llm.generate(
        prompt, SHORT, temperature=3, repetition_penalty=2, logprobs=2, prompt_logprobs=1
    )
    tokens = prompt + result.token_ids
    logits = llm.logits(tokens)
    assert (logits.shape, logits.dtype) == ((48, VOCAB_SIZE), np.float32)
    table = logits - np.log(np.exp(logits.astype(float)).sum(1, keepdims=True))
    expected = [None, *(pytest.approx(table[row, token], abs=1e-5) for row, token in enumerate(tokens[1:]))]
    assert result.prompt_logprobs + result.logprobs == expected
    assert [list(top) for top in result.top_logprobs] == np.argsort(-table[39:47])[:, :2].tolist()
    assert result.prompt_scores.top_logprobs[:2] == [None, {table[0].argmax(): pytest.approx(table[0].max())}]


def test_a_seed_gives_the_same_tokens_among_seven_other_requests(llm):
    (alone,) = llm.generate("the", SHORT, temperature=1, seed=42)
    prompts = [random_tokens(count, count) for count in range(1, 8)]
    assert llm.generate([*prompts[:3], "the", *prompts[3:]], SHORT, temperature=1, seed=42)[3] == alone


def test_the_prefix_cache_is_keyed_by_adapter_content(llm, folder, adapters):
    prompt = random_tokens(70)
    cold = bw.LLM(folder, adapters=adapters, prefix_cache=False)
    expected = {name: cold.generate(prompt, SHORT, adapter=name)[0] for name in ("a", "b", None)}
    assert len({tuple(result.logprobs) for result in expected.values()}) == 3
    for cached in (0, 64):
        for name in expected:
            (result,) = llm.generate(prompt, SHORT, adapter=name)
            assert (result, result.cached_tokens) == (expected[name], cached)
    llm.load_adapter("a", adapters["b"])
    (result,) = llm.generate(prompt, SHORT, adapter="a")
    assert (result, result.cached_tokens) == (expected["b"], 64)


def test_adapters_that_differ_only_in_scale_share_no_prefix(llm, folder, tmp_path):
    llm.load_adapter("stronger", make_adapter(tmp_path, folder, alpha=9))
    for name in ("a", "stronger"):
        assert llm.generate(random_tokens(70), SHORT, adapter=name)[0].cached_tokens == 0


def test_a_chat_turn_reuses_the_turns_before_it(llm):
    reply = llm.tokenizer.encode("It is fine, and very good for grafting.")
    prompt = llm.encode_chat(HELLO)
    first = llm.chat(HELLO, max_tokens=len(reply), logits_processors=[force(reply, len(prompt))])
    second = llm.chat([*HELLO, {"role": "assistant", "content": first.text}, *HELLO], SHORT)
    assert second.cached_tokens == (len(prompt) + len(reply) - 1) // 32 * 32 > len(prompt)


def test_different_adapters_share_each_step(llm):
    names = ["a", None, "b", "a"]
    results = llm.generate(["the"] * 4, SHORT, adapter=names)
    assert llm.stats().steps == 8
    assert results == [llm.generate("the", SHORT, adapter=name)[0] for name in names]


def test_adapters_load_and_unload_while_requests_run(llm, adapters):
    expected = llm.generate(["the"] * 2, SHORT, adapter=["a", "b"])
    scheduler = llm.scheduler()
    first = scheduler.submit("the", SHORT, adapter="a")
    scheduler.step()
    llm.unload_adapter("a")
    llm.load_adapter("c", adapters["b"])
    second = scheduler.submit("the", SHORT, adapter="c")
    assert drain(scheduler) == {first: expected[:1], second: expected[1:]}
    assert llm.adapters == ("b", "c")
    for use in (lambda: scheduler.submit("the", adapter="a"), lambda: llm.unload_adapter("a")):
        with pytest.raises(bw.errors.InvalidArgumentError, match=r"'a' \(loaded: 'b', 'c'\)"):
            use()


@pytest.mark.parametrize(
    "option", [{"lora_bias": True}, {"alora_invocation_tokens": [1]}, {"layer_replication": [[0, 1], [0, 2]]}]
)
def test_other_peft_options_are_refused_by_name(llm, folder, tmp_path, option):
    with pytest.raises(bw.BudwoodError, match=next(iter(option))):
        llm.load_adapter("a", make_adapter(tmp_path, folder, **option))
    assert llm.adapters == ("a", "b")


def test_json_schema(llm):
    schema = {"enum": ["apple", "pear", 7]}
    assert json.loads(llm.chat(HELLO, json_schema=schema, temperature=1).text) in schema["enum"]
    with pytest.raises(bw.errors.InvalidArgumentError, match="ignore_eos"):
        llm.chat(HELLO, json_schema=schema, ignore_eos=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate("a", max_new_tokens=3), "did you mean max_tokens"),
        (lambda llm: llm.generate("a", {"max_tokens": 3}), "GenerateConfig"),
        (lambda llm: llm.generate(["a", "b"], adapter=["a"]), "2 prompts but 1 adapters"),
        (lambda llm: llm.generate(["a", [5, VOCAB_SIZE]]), f"token id {VOCAB_SIZE}"),
        (lambda llm: llm.generate(["a", ""]), "empty"),
        (lambda llm: llm.generate(HELLO), "chat"),
        (lambda llm: llm.generate(None), "token ids"),
        (lambda llm: llm.generate("\ud800"), "surrogate"),
        (lambda llm: llm.generate("a", n="2"), "whole number"),
        (lambda llm: llm.chat(HELLO, n=2), "one result"),
        (lambda llm: llm.chat("hello"), "role"),
        (lambda llm: llm.stream("a", temperature=-1), "temperature"),
        (lambda llm: llm.logits([5] * 1025), "1025.*1024"),
        (lambda llm: llm.logits([-1]), "token id -1"),
    ],
)
def test_mistakes_are_refused_before_any_work(llm, call, message):
    with pytest.raises(bw.BudwoodError, match=message):
        call(llm)
    assert llm.stats().steps == 0


@pytest.mark.parametrize(
    "option", [{"kv": "int4"}, {"weights": "q4"}, {"threads": 0}, {"adapters": "folder"}]
)
def test_bad_options(folder, option):
    with pytest.raises(bw.BudwoodError, match=next(iter(option))):
        bw.LLM(folder, **option)


def test_a_missing_draft_is_named_as_the_draft(folder, tmp_path):
    with pytest.raises(bw.errors.NotFoundError, match='the draft is neither "lookup"'):
        bw.LLM(folder, draft=tmp_path / "missing")


def test_streams_may_be_interleaved_and_abandoned(llm):
    first, second = llm.stream(HELLO, SHORT), llm.stream("the", SHORT, adapter="a")
    pairs = list(zip(first, second, strict=True))
    assert [update.completion for update in pairs[-1]] == [
        llm.chat(HELLO, SHORT),
        *llm.generate("the", SHORT, adapter="a"),
    ]
    llm.stream("never read")
    for _ in llm.stream("left early", ignore_eos=True):
        assert llm.stats().kv_pages_used == 1
        break
    assert llm.stats().cancelled == 2


def test_a_failed_request_raises_and_stops_its_call_alone(llm):
    other = llm.stream("the", SHORT)
    with pytest.raises(ZeroDivisionError):
        llm.generate([[5], [6]], SHORT, logits_processors=[lambda ids, logits: logits * (1 / (ids[0] - 5))])
    assert [list(other)[-1].completion] == llm.generate("the", SHORT)


def test_using_an_llm_inside_its_own_step_is_an_error_not_a_deadlock(llm):
    with pytest.raises(bw.errors.StateError, match="second LLM"):
        llm.generate("the", SHORT, logits_processors=[lambda ids, _: llm.logits(ids)[-1]])


def test_threads_share_one_llm_and_its_batches(llm):
    def work(seed):
        prompt, adapter = random_tokens(5 + 3 * seed, seed % 2), ["a", "b", None][seed % 3]
        next(llm.stream(prompt, adapter=adapter))
        results = llm.generate(prompt, SHORT, max_tokens=20, temperature=1, seed=seed, adapter=adapter)
        return results, llm.logits(prompt, adapter).tobytes()

    expected = list(map(work, range(32)))
    steps_alone, interval = llm.stats().steps, sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(work, range(32))) == expected
    finally:
        sys.setswitchinterval(interval)
    assert llm.stats().steps - steps_alone < steps_alone


def test_ctrl_c_during_a_prefill_stops_that_call_only(folder, monkeypatch):
    llm = bw.LLM(folder, limits=bw.SchedulerLimits(max_step_tokens=64))
    (expected,) = llm.generate("the", SHORT)
    watched = Watched(bw.models.load_model(folder))
    watched.hook = lambda _: len(watched.sizes) == 3 and signal.raise_signal(signal.SIGINT)
    monkeypatch.setattr(llm.model, "forward_step", watched.forward_step)
    handler = signal.getsignal(signal.SIGINT)

    other = llm.stream("the", SHORT)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(random_tokens(900), SHORT)
    assert (len(watched.sizes), llm.stats().active, signal.getsignal(signal.SIGINT)) == (3, 1, handler)

    updates = []
    reader = threading.Thread(target=updates.extend, args=[other])
    reader.start()
    reader.join()
    assert [token for update in updates for token in update.token_ids] == expected.token_ids
    assert llm.stats().kv_pages_used == 0
    cold = bw.LLM(folder).generate(random_tokens(900), SHORT)
    assert llm.generate(random_tokens(900), SHORT) == cold


def test_a_second_ctrl_c_breaks_into_a_stuck_step(llm):
    survived = []

    def stuck(*_):
        for count in range(2):
            signal.raise_signal(signal.SIGINT)
            survived.append(count)

    with pytest.raises(KeyboardInterrupt):
        llm.generate("the", SHORT, logits_processors=[stuck])
    assert survived == [0]


@pytest.mark.parametrize("saved", [{"temperature": "hot"}, {"top_k": 0.5}, {"top_p": 90}, {"min_p": -1}])
def test_a_bad_default_is_blamed_on_the_model(tmp_path, saved):
    folder = make_model(tmp_path, generation={"do_sample": True} | saved)
    with pytest.raises(
        bw.errors.InvalidArgumentError, match=f"{next(iter(saved))} in the generation config of"
    ):
        bw.LLM(folder)


def test_a_saved_top_k_of_minus_one_keeps_everything(tmp_path):
    llm = bw.LLM(make_model(tmp_path, generation={"do_sample": True, "top_k": -1}))
    assert llm.generate("a", max_tokens=8, seed=0) == llm.generate("a", max_tokens=8, seed=0, top_k=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"chat_template_kwargs": "thinking"},
        {"chat_template_kwargs": {"messages": []}},
        {"chat_template_kwargs": {1: 2}},
        {"ignore_eos": "no"},
        {"prompt_logits": "no"},
    ],
)
def test_a_setting_of_the_wrong_kind_is_named(llm, settings):
    with pytest.raises(bw.errors.InvalidArgumentError, match=next(iter(settings))):
        llm.chat([{"role": "user", "content": "hi"}], max_tokens=1, **settings)


def test_a_thread_may_load_a_model_after_the_main_thread_has_returned(folder):
    code = """
import sys, threading

def load():
    threading.main_thread().join()
    import budwood
    print(len(budwood.LLM(sys.argv[1]).generate("a", max_tokens=2, ignore_eos=True)[0].token_ids))

threading.Thread(target=load).start()
"""
    result = subprocess.run([sys.executable, "-c", code, folder], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("2\n", "")
