import gc
import weakref

import numpy as np
import pytest

import budwood as bw
from budwood import BatchScheduler, GenerateConfig, SchedulerLimits
from support.toy_models import Table, Watched, drain, random_tokens


def short(count=4, **settings):
    return GenerateConfig(max_tokens=count, logprobs=0, ignore_eos=True, **settings)


@pytest.mark.parametrize("name", list(vars(SchedulerLimits())))
@pytest.mark.parametrize("value", [0, -1, 1.5, "4", True])
def test_a_limit_must_be_a_positive_whole_number(name, value):
    with pytest.raises(bw.errors.InvalidArgumentError, match=name):
        SchedulerLimits(**{name: value})


def test_requests_queue_run_and_finish():
    scheduler = BatchScheduler(Table.counting(), SchedulerLimits(max_running=2, max_queued=3))
    ids = [scheduler.submit([start], short(count)) for start, count in [(0, 1), (3, 3), (6, 2)]]
    with pytest.raises(bw.errors.QueueFullError, match="max_queued is 3"):
        scheduler.submit([0], short())
    assert (scheduler.queued_count, scheduler.active_count) == (3, 0)

    updates = scheduler.step()
    assert [(u.request_id, u.token_ids, u.finish_reason) for u in updates] == [
        (ids[0], [1], "length"),
        (ids[1], [4], None),
    ]
    assert (scheduler.queued_count, scheduler.active_count) == (1, 1)
    assert [result.request_id for result in scheduler.take_finished()] == ids[:1]
    assert scheduler.take_finished() == []

    results = drain(scheduler)
    assert [results[request][0].token_ids for request in ids[1:]] == [[4, 5, 6], [7, 8]]
    assert scheduler.step() == []
    stats = scheduler.stats()
    assert (stats.steps, stats.finished, stats.prompt_tokens, stats.generated_tokens) == (3, 3, 3, 6)


def test_an_unstreamed_request_gets_one_update():
    scheduler = BatchScheduler(Table.counting())
    scheduler.submit([0], short(3), stream=False)
    assert [[update.token_ids for update in scheduler.step()] for _ in range(3)] == [[], [], [[1, 2, 3]]]


def test_a_long_prompt_is_prefilled_in_chunks_beside_a_running_decode(model):
    watched = Watched(model)
    scheduler = BatchScheduler(watched, SchedulerLimits(max_step_tokens=16))
    running = scheduler.submit([5], short(20))
    scheduler.step()
    late = scheduler.submit(random_tokens(50), short(1))
    assert [[update.request_id for update in scheduler.step()] for _ in range(4)] == [
        *[[running]] * 3,
        [running, late],
    ]
    assert watched.sizes == [1, 16, 16, 16, 6]


def test_a_prompt_of_512_tokens_takes_one_step_and_one_row_by_default(model):
    watched = Watched(model)
    bw.generate(watched, random_tokens(512), short(1))
    assert (watched.sizes, watched.rows) == ([512], [1])


def test_scoring_a_prompt_holds_few_rows_of_a_wide_vocabulary():
    class Wide:
        vocab_size, kv_spec = 1 << 20, None

        def forward_step(self, batch, cache):
            return bw.zeros(batch.logit_rows.shape[0], self.vocab_size)

    watched = Watched(Wide())
    result = bw.generate(watched, [1] * 20, GenerateConfig(max_tokens=0, prompt_logprobs=0))
    assert max(watched.rows) <= 9
    assert result.prompt_logprobs == [None, *[pytest.approx(-np.log(1 << 20))] * 19]


@pytest.mark.parametrize("steps", [0, 1, 9], ids=["queued", "prefilling", "decoding"])
def test_cancelling_frees_the_pages_at_once(model, steps):
    scheduler = BatchScheduler(model, SchedulerLimits(max_step_tokens=16, max_running=2))
    request = scheduler.submit(random_tokens(100), short(50, n=3, temperature=1))
    for _ in range(steps):
        scheduler.step()
    assert (scheduler.stats().kv_pages_used > 0) == (steps > 0)
    assert scheduler.cancel(request)
    assert not scheduler.cancel(request)
    assert scheduler.stats().kv_pages_used == 0
    assert (scheduler.step(), drain(scheduler), scheduler.take_failed()) == ([], {}, {})
    assert scheduler.stats().cancelled == 1


def test_cancelling_and_submitting_during_a_step(model):
    watched = Watched(model)
    scheduler = BatchScheduler(watched)
    victim, other = scheduler.submit([4, 5], short()), scheduler.submit([6], short())
    late = []
    watched.hook = lambda _: scheduler.cancel(victim) and late.append(scheduler.submit([6], short()))
    assert [update.request_id for update in scheduler.step()] == [other]
    assert scheduler.active_count == 1
    assert drain(scheduler) == {request: [bw.generate(model, [6], short())] for request in (other, *late)}


def test_a_failure_inside_a_batched_pass_strikes_only_its_request(model):
    def hook(batch):
        if 0 in batch.tokens.numpy():
            raise ZeroDivisionError("poison")

    scheduler = BatchScheduler(Watched(model, hook), SchedulerLimits(max_step_tokens=50))
    config = short(8, logit_bias={0: -np.inf})
    prompts = [random_tokens(40), [*random_tokens(40), 0], [9]]
    ids = [scheduler.submit(prompt, config) for prompt in prompts]
    results = drain(scheduler)  # with the error and its traceback still held
    assert results == {ids[i]: [bw.generate(model, prompts[i], config)] for i in (0, 2)}
    ((request, error),) = scheduler.take_failed().items()
    assert (request, type(error)) == (ids[1], ZeroDivisionError)
    assert scheduler.take_failed() == {}


@pytest.mark.parametrize(
    ("processor", "error"),
    [
        (lambda tokens, logits: 1 / (len(tokens) - 3) * logits, ZeroDivisionError),
        (lambda _, logits: logits * np.nan, bw.errors.StateError),
        (lambda _, logits: logits - np.inf, bw.errors.StateError),
        (lambda _, logits: logits[:3], bw.errors.ShapeError),
    ],
)
def test_a_failing_processor_strikes_only_its_request(model, processor, error):
    scheduler = BatchScheduler(model)
    bad = scheduler.submit([7], short(logits_processors=[processor], n=2))
    good = scheduler.submit([7], short())
    assert drain(scheduler) == {good: [bw.generate(model, [7], short())]}
    assert isinstance(scheduler.take_failed()[bad], error)


def test_nan_in_one_request_reaches_no_other_through_the_batch_or_a_reused_page(folder, page_bytes):
    model = bw.models.load_model(folder, trainable=True)
    with bw.no_grad():
        model.model.embed_tokens.weight[0] = float("nan")
    config = short(logit_bias={0: -np.inf})
    expected = [bw.generate(model, [7, 8], config)]
    scheduler = BatchScheduler(model, SchedulerLimits(kv_bytes=2 * page_bytes))
    bad, beside = scheduler.submit([5] * 10 + [0] * 15, config), scheduler.submit([7, 8], config)
    assert drain(scheduler) == {beside: expected}
    assert "NaN" in str(scheduler.take_failed()[bad])
    after = [scheduler.submit([7, 8], config) for _ in range(2)]
    assert drain(scheduler) == dict.fromkeys(after, expected)


@pytest.mark.parametrize("where", ["model", "processor"])
def test_an_interrupted_step_loses_nothing(model, where):
    calls = []

    def interrupt_once(*_):
        calls.append(None)
        if len(calls) in (1, 4):
            raise KeyboardInterrupt

    config = short(6, temperature=1, seed=1, n=2, prompt_logprobs=0)
    reference = BatchScheduler(model)
    reference.submit(random_tokens(32), config)
    config.logits_processors = [interrupt_once] if where == "processor" else None
    scheduler = BatchScheduler(Watched(model, interrupt_once if where == "model" else None))
    scheduler.submit(random_tokens(32), config)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            drain(scheduler)
    assert drain(scheduler) == drain(reference)


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_a_full_cache_preempts_and_recomputes(model, page_bytes, prefix_cache):
    scheduler = BatchScheduler(model, SchedulerLimits(kv_bytes=4 * page_bytes), prefix_cache=prefix_cache)
    config = short(70, temperature=1, seed=3)
    prompts = {scheduler.submit(prompt, config): prompt for prompt in ([5], [6, 7], random_tokens(40))}
    assert drain(scheduler) == {key: [bw.generate(model, prompt, config)] for key, prompt in prompts.items()}
    assert scheduler.stats().preemptions > 0


def test_pages_are_taken_as_a_sequence_grows(model):
    scheduler = BatchScheduler(model)
    scheduler.submit(random_tokens(32), GenerateConfig(max_tokens=900))
    used = []
    for _ in range(2):
        scheduler.step()
        used.append(scheduler.stats().kv_pages_used)
    assert used == [1, 2]


def test_the_tightest_length_limit_applies_and_is_named(model, page_bytes):
    cases = {
        "the model's context allows 1024": SchedulerLimits(),
        "max_sequence_length allows 50": SchedulerLimits(max_sequence_length=50),
        r"kv_bytes\) allows 64": SchedulerLimits(kv_bytes=2 * page_bytes + 1),
    }
    for message, limits in cases.items():
        scheduler = BatchScheduler(model, limits)
        most = scheduler.max_sequence_length
        with pytest.raises(bw.errors.InvalidArgumentError, match=f"has {most + 1} tokens.*{message}"):
            scheduler.submit([5] * (most + 1))
        with pytest.raises(bw.errors.InvalidArgumentError, match="new tokens included"):
            scheduler.submit([5] * most)
        ids = [scheduler.submit([5] * (most - 1), config) for config in (None, short(99, n=2))]
        results = drain(scheduler)
        assert [(len(r.token_ids), r.finish_reason) for i in ids for r in results[i]] == [(1, "length")] * 3
    with pytest.raises(bw.errors.InvalidArgumentError, match=f"takes {page_bytes} bytes"):
        BatchScheduler(model, SchedulerLimits(kv_bytes=page_bytes - 1))


def test_samples_share_one_prefill_and_its_pages(model):
    watched = Watched(model)
    scheduler = BatchScheduler(watched, prefix_cache=False)
    request = scheduler.submit(random_tokens(70), short(3, n=4, temperature=1, seed=0))
    scheduler.step()
    scheduler.step()
    assert scheduler.stats().kv_pages_used == 2 + 4
    results = drain(scheduler)[request]
    assert watched.sizes == [70, 4, 4]
    assert [result.index for result in results] == [0, 1, 2, 3]
    assert len({tuple(result.token_ids) for result in results}) == 4
    assert results[0] == bw.generate(model, random_tokens(70), short(3, temperature=1, seed=0))


def test_more_samples_than_max_running_take_turns(model):
    results = []
    for max_running in (2, 64):
        watched = Watched(model)
        scheduler = BatchScheduler(watched, SchedulerLimits(max_running=max_running))
        scheduler.submit(random_tokens(40), short(n=7, temperature=1, seed=0))
        results.append(drain(scheduler))
        assert max(watched.rows) == min(max_running, 7)
    assert results[0] == results[1]


def test_the_prefix_cache_gives_up_the_end_of_its_oldest_prompt_first(model, page_bytes):
    scheduler = BatchScheduler(model, SchedulerLimits(kv_bytes=7 * page_bytes))

    def cached_tokens(prompt):
        request = scheduler.submit(prompt, short(1))
        return drain(scheduler)[request][0].cached_tokens

    old, new = random_tokens(97, 1), random_tokens(97, 2)
    assert [cached_tokens(old), cached_tokens(new), cached_tokens(random_tokens(40, 3))] == [0, 0, 0]
    assert [cached_tokens(new), cached_tokens(old)] == [96, 64]
    assert cached_tokens(old[32:]) == 0  # the same tokens at another place
    scheduler.clear_cache()
    assert cached_tokens(old) == 0


def test_a_model_that_takes_the_pages_for_itself_gets_an_error_not_a_hang(model, page_bytes):
    class Greedy(Watched):
        def forward_step(self, batch, cache):
            self.own = cache.sequence()
            bw.nn.Batch([[5]], sequences=[self.own]).commit()
            return super().forward_step(batch, cache)

    scheduler = BatchScheduler(Greedy(model), SchedulerLimits(kv_bytes=2 * page_bytes))
    request = scheduler.submit([5] * 32, short(2))
    for _ in range(3):
        scheduler.step()
    assert scheduler.idle
    assert "no pages for itself" in str(scheduler.take_failed()[request])


def test_a_finished_request_is_freed_without_the_garbage_collector():
    def processor(tokens, logits):
        pass

    watcher = weakref.ref(processor)
    scheduler = BatchScheduler(Table.counting(), draft=Table.counting())
    gc.disable()
    try:
        scheduler.submit([0], short(logits_processors=[processor], n=2))
        del processor
        drain(scheduler)
        assert watcher() is None
    finally:
        gc.enable()


def test_queued_samples_share_their_prompt():
    scheduler = bw.BatchScheduler(Table.counting())
    scheduler.submit([1, 2], bw.GenerateConfig(n=3, max_tokens=2))
    (request,) = scheduler._scheduler.waiting
    assert all(sample.tokens is request.prompt for sample in request.samples)
    results = drain(scheduler)[request.id]
    assert [(result.prompt_token_ids, result.token_ids) for result in results] == [([1, 2], [3, 4])] * 3
