"""The scheduler as callers see it: the engine and a proposer, put together and safe for threads."""

import dataclasses
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal

from budwood.checks import instance_or_default, refusal, whole_number
from budwood.errors import QueueFullError, StateError
from budwood.generation.config import GenerateConfig, Prompt, with_defaults
from budwood.generation.defaults import ModelDefaults, model_defaults
from budwood.generation.engine.executor import Executor
from budwood.generation.engine.input_processor import InputProcessor, LengthLimit
from budwood.generation.engine.interrupts import DeferredInterrupt
from budwood.generation.engine.limits import SchedulerLimits
from budwood.generation.engine.request import Request
from budwood.generation.engine.runner import (
    AutoregressiveModel,
    BoundAdapter,
    KVFormat,
    ModelRunner,
    check_model,
    count_pages,
)
from budwood.generation.engine.scheduler import Scheduler
from budwood.generation.results import Completion, RequestId, SchedulerStats, Update
from budwood.generation.speculation.drafters import Drafter, LookupDrafter, ModelDrafter, SpeculativeConfig
from budwood.models.tokenizer import Tokenizer
from budwood.tensors.grad_mode import no_grad
from budwood.tensors.threads import thread_limit


class BatchScheduler:
    """Runs many requests together, a step at a time. Each gets the result that it would get alone.

    It owns no thread: call `step` until it is `idle`. Any thread may call `submit`, `cancel` and `stats`,
    also during a step, and none of them waits for it.

    Args:
        model: Gives the logits.
        limits: Bounds on work and memory.
        draft: A smaller model with the same tokens, or "lookup", to speculate with.
        speculation: How to speculate.
        kv: The precision of keys and values.
        prefix_cache: Keep the keys and values of past requests for those that begin alike.
        threads: Most threads that a step may use.
        tokenizer: Allows text prompts, stop strings and schemas, and supplies the end tokens.
        defaults: Values for the fields that a request's config leaves unset; by default a loaded model's.
        adapters: Filled in by `LLM.scheduler`.
    """

    def __init__(
        self,
        model: AutoregressiveModel,
        limits: SchedulerLimits | None = None,
        *,
        draft: AutoregressiveModel | Literal["lookup"] | None = None,
        speculation: SpeculativeConfig | None = None,
        kv: KVFormat = "f16",
        prefix_cache: bool = True,
        threads: int | None = None,
        tokenizer: Tokenizer | None = None,
        defaults: GenerateConfig | None = None,
        adapters: Mapping[str | None, BoundAdapter] | None = None,
    ) -> None:
        self.limits = limits = instance_or_default("limits", limits, SchedulerLimits)
        speculation = instance_or_default("speculation", speculation, SpeculativeConfig)
        self._threads = None if threads is None else whole_number("threads", threads, least=1)

        if isinstance(draft, str) and draft != "lookup":
            raise refusal("draft", 'a model or "lookup"', draft)
        models = [model] if draft is None or isinstance(draft, str) else [model, draft]
        for role, each in zip(("model", "draft"), models, strict=False):
            check_model(role, each)
        limit = _length_limit(model, limits, capacity=None)
        pages = count_pages(models, kv, limits.kv_bytes, limit.tokens if limit else 0, limits.max_step_tokens)
        self._runners = [ModelRunner(each, pages, kv, prefix_cache) for each in models]
        runner = self._runners[0]
        proposer: Drafter | None = None
        if draft == "lookup":
            proposer = LookupDrafter(speculation, model)
        elif draft is not None:
            proposer = ModelDrafter(speculation, self._runners[1], model, limits.max_step_tokens)

        limit = _length_limit(model, limits, runner.capacity(limits.max_step_tokens))
        own = (
            ModelDefaults(with_defaults(defaults, None))
            if defaults
            else model_defaults(model, bool(tokenizer))
        )
        adapters = {} if adapters is None else adapters
        self.inputs = InputProcessor(model.vocab_size, limit, tokenizer, own, adapters)
        self._scheduler = Scheduler(runner, proposer, limits)
        self._executor = Executor(self._scheduler, proposer.costs.time_target if proposer else None)

        self._cancelled: deque[Request] = deque()
        self._queue_lock = threading.Lock()
        self._step_lock = threading.Lock()  # guards the scheduler, the runners and the proposer
        self._stepping_thread: int | None = None

    @property
    def queued_count(self) -> int:
        """Requests that wait for their first step."""
        return len(self._scheduler.waiting)

    @property
    def active_count(self) -> int:
        """Requests that have started and not ended, preempted ones included."""
        return len(self._scheduler.active)

    @property
    def idle(self) -> bool:
        """Whether no request is queued or active."""
        return not self._executor.unfinished

    @property
    def max_sequence_length(self) -> int | None:
        """The most tokens, prompt included, that the model, the limits and the cache all allow."""
        return self.inputs.limit.tokens if self.inputs.limit else None

    def submit(
        self,
        prompt: Prompt,
        config: GenerateConfig | None = None,
        *,
        adapter: str | None = None,
        stream: bool = True,
    ) -> RequestId:
        """Check a request and queue it. Raises `QueueFullError` if `max_queued` are waiting already.

        Without `stream`, each sample gets a single update, at its end.
        """
        request = self.inputs.make_request(prompt, config, adapter, stream)
        self.add_requests([request])
        return request.id

    def add_requests(self, requests: Sequence[Request]) -> None:
        """Queue all of these requests from `inputs`, or none."""
        with self._queue_lock:
            if self.queued_count + len(requests) > self.limits.max_queued:
                raise QueueFullError(
                    f"the queue is full (max_queued is {self.limits.max_queued}); "
                    "submit again once some requests have started"
                )
            self._executor.unfinished.update((request.id, request) for request in requests)
            self._scheduler.waiting.extend(requests)

    def cancel(self, request_id: RequestId) -> bool:
        """Drop a request, which then reports nothing more. False if it had ended, or is unknown.

        Its pages are freed at once, or at the end of a step that is under way.
        """
        request = self._executor.unfinished.pop(request_id, None)
        if request:
            self._cancelled.append(request)
            self._drop_cancelled_if_free()
        return request is not None

    def step(self) -> list[Update]:
        """Run the model once, and return what that added to each sample. Ctrl-C takes effect at its end."""
        with DeferredInterrupt(), self._exclusive(), no_grad(), thread_limit(self._threads):
            self._executor.step()
        updates, self._executor.updates = self._executor.updates, []
        return updates

    def take_finished(self) -> list[Completion]:
        """Remove and return the results of the requests that have finished: all `n` of each, in order."""
        finished = self._executor.finished
        return [finished.popleft() for _ in range(len(finished))]

    def take_failed(self) -> dict[RequestId, Exception]:
        """Remove and return the errors of the requests that have failed."""
        failed = self._executor.failed
        return dict(failed.popleft() for _ in range(len(failed)))

    def stats(self) -> SchedulerStats:
        """A snapshot of the counters. A draft model's pages count too."""
        stats = dataclasses.replace(self._scheduler.stats, queued=self.queued_count, active=self.active_count)
        stats.speculation = dataclasses.replace(stats.speculation)
        counts = zip(*(runner.page_counts() for runner in self._runners), strict=True)
        stats.kv_pages, stats.kv_pages_used, stats.kv_pages_cached = map(sum, counts)
        return stats

    def clear_cache(self) -> None:
        """Forget all cached prefixes and return their memory. Do so after changing the model's weights."""
        with self._exclusive():
            for runner in self._runners:
                runner.clear()

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        if self._stepping_thread == threading.get_ident():
            raise StateError("a scheduler cannot be stepped or cleared from inside one of its own steps")
        try:
            with self._step_lock:
                self._stepping_thread = threading.get_ident()
                try:
                    self._drop_cancelled()
                    yield
                finally:
                    self._stepping_thread = None
        finally:
            self._drop_cancelled_if_free()

    def _drop_cancelled(self) -> None:
        while self._cancelled:
            self._scheduler.remove(self._cancelled.popleft())
            self._scheduler.stats.cancelled += 1

    def _drop_cancelled_if_free(self) -> None:
        while self._cancelled and self._step_lock.acquire(blocking=False):
            try:
                self._drop_cancelled()
            finally:
                self._step_lock.release()


def _length_limit(
    model: AutoregressiveModel, limits: SchedulerLimits, capacity: int | None
) -> LengthLimit | None:
    bounds = {
        "the model's context": getattr(model, "context_length", None),
        "max_sequence_length": limits.max_sequence_length,
        "the KV cache (kv_bytes)": capacity,
    }
    return min((LengthLimit(tokens, source) for source, tokens in bounds.items() if tokens), default=None)
