import queue

import pytest

import budwood as bw
from budwood.generation.loop import EngineLoop
from support.toy_models import Table

THREE = bw.GenerateConfig(max_tokens=3)


def counting_loop(**limits):
    return EngineLoop(bw.BatchScheduler(Table.counting(), bw.SchedulerLimits(**limits)))


def test_a_step_returns_the_handles_that_it_changed():
    loop = counting_loop()
    stream = loop.submit([([0], None), ([5], None)], bw.GenerateConfig(max_tokens=2, n=2), stream=True)
    whole = loop.submit([([1], None)], THREE, stream=False)
    assert loop.step() == [stream]
    assert [(choice, update.token_ids) for choice, update in stream.take(3)] == [(0, [1]), (2, [6]), (1, [1])]
    assert (loop.step(), stream.done, len(stream.take()), whole.first_update) == ([stream], True, 5, None)
    assert (loop.step(), whole.take()) == ([whole], [])
    assert [result.token_ids for result in stream.result()] == [[1, 2], [1, 2], [6, 7], [6, 7]]


def test_prompts_are_queued_together_or_not_at_all():
    loop = counting_loop(max_queued=2)
    for prompts in ([[0], [1], [2]], [[0], [99]]):
        with pytest.raises(bw.BudwoodError):
            loop.submit([(prompt, None) for prompt in prompts], THREE, stream=False)
        assert loop.scheduler.idle


def test_a_step_that_raises_fails_the_open_handles_and_not_the_background_thread():
    loop, changed = counting_loop(), queue.SimpleQueue()
    step, loop.scheduler.step = loop.scheduler.step, lambda: 1 / 0
    with loop.in_background(changed.put):
        failed = loop.submit([([0], None)], THREE, stream=False)
        assert changed.get(timeout=60) == [failed]
        assert failed.done and isinstance(failed.error, ZeroDivisionError)
        loop.scheduler.step = step
        later = loop.submit([([0], None)], THREE, stream=False)
        assert changed.get(timeout=60) == [later]
        assert later.completions[0].token_ids == [1, 2, 3]
