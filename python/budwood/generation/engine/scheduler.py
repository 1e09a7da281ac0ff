"""The one loop that all generation goes through."""

import dataclasses
import threading
from collections import deque
from collections.abc import Mapping
from typing import Literal

from budwood import _core
from budwood.checks import refusal, whole_number
from budwood.errors import OutOfMemoryError, QueueFullError, StateError
from budwood.generation.config import GenerateConfig, model_defaults
from budwood.generation.engine.intake import Intake, LengthLimit, Prompt
from budwood.generation.engine.interrupts import DeferredInterrupt
from budwood.generation.engine.limits import SchedulerLimits
from budwood.generation.engine.planner import Planner, Work
from budwood.generation.engine.prefix_cache import PAGE_TOKENS
from budwood.generation.engine.request import Request, Sample
from budwood.generation.engine.runner import (
    AutoregressiveModel,
    BoundAdapter,
    ModelRunner,
    check_model,
    count_pages,
)
from budwood.generation.results import Completion, RequestId, SchedulerStats, Update
from budwood.generation.sampling.sampler import choose_tokens, score_tokens
from budwood.generation.speculation.drafters import Drafter, LookupDrafter, ModelDrafter, SpeculativeConfig
from budwood.models.tokenizer import Tokenizer
from budwood.tensors import Tensor

_PAGES_HELD = "the KV cache is full although nothing is running; the model must take no pages for itself"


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
        kv: Literal["f16", "f32"] = "f16",
        prefix_cache: bool = True,
        threads: int | None = None,
        tokenizer: Tokenizer | None = None,
        defaults: GenerateConfig | None = None,
        adapters: Mapping[str, BoundAdapter] | None = None,
    ) -> None:
        _check_parts(model, limits, draft, speculation)
        self.limits = limits = limits or SchedulerLimits()
        self._threads = None if threads is None else whole_number("threads", threads, least=1)

        models = [model] if draft is None or isinstance(draft, str) else [model, draft]
        limit = _length_limit(model, limits, pages=0)
        pages = count_pages(models, kv, limits.kv_bytes, limit.tokens if limit else 0)
        self._runners = [ModelRunner(each, pages, kv, prefix_cache) for each in models]
        self._runner = self._runners[0]
        self._drafter: Drafter | None = None
        speculation = speculation or SpeculativeConfig()
        if draft == "lookup":
            self._drafter = LookupDrafter(speculation, model)
        elif draft is not None:
            self._drafter = ModelDrafter(speculation, self._runners[1], model, limits.max_step_tokens)

        self._limit = _length_limit(model, limits, self._runner.page_counts()[0])
        defaults = defaults or model_defaults(model, tokenizer)
        adapters = {} if adapters is None else adapters
        self._intake = Intake(model.vocab_size, self._limit, tokenizer, defaults, adapters)
        self._stats = SchedulerStats()
        self._planner = Planner(self._runner, self._drafter, limits, self._stats)

        self._live: dict[RequestId, Request] = {}  # whoever pops a request decides its fate
        self._cancelled: deque[Request] = deque()
        self._updates: list[Update] = []
        self._finished: deque[Completion] = deque()
        self._failed: deque[tuple[RequestId, Exception]] = deque()
        self._submitting = threading.Lock()
        self._working = threading.Lock()  # guards the planner, the runners and the drafter
        self._worker: int | None = None

    @property
    def queued_count(self) -> int:
        """Requests that wait for their first step."""
        return len(self._planner.queue)

    @property
    def active_count(self) -> int:
        """Requests that have started and not ended, preempted ones included."""
        return len(self._planner.active)

    @property
    def idle(self) -> bool:
        """Whether no request is queued or active."""
        return not self._live

    @property
    def max_sequence_length(self) -> int | None:
        """The most tokens, prompt included, that the model, the limits and the cache all allow."""
        return self._limit.tokens if self._limit else None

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
        request = self._intake.request(prompt, config, adapter, stream)
        with self._submitting:
            if self.queued_count >= self.limits.max_queued:
                raise QueueFullError(
                    f"the queue is full (max_queued is {self.limits.max_queued}); "
                    "submit again once some requests have started"
                )
            self._live[request.id] = request
            self._planner.queue.append(request)
        return request.id

    def cancel(self, request_id: RequestId) -> bool:
        """Drop a request, which then reports nothing more. False if it had ended, or is unknown.

        Its pages are freed at once, or at the end of a step that is under way.
        """
        request = self._live.pop(request_id, None)
        if request:
            self._cancelled.append(request)
            self._drop_cancelled_if_free()
        return request is not None

    def step(self) -> list[Update]:
        """Run the model once, and return what that added to each sample. Ctrl-C takes effect at its end."""
        if self._worker == threading.get_ident():
            raise StateError("a scheduler cannot be stepped from inside one of its own steps")
        with DeferredInterrupt():
            try:
                with self._working:
                    self._step()
            finally:
                self._drop_cancelled_if_free()
        updates, self._updates = self._updates, []
        return updates

    def take_finished(self) -> list[Completion]:
        """Hand over the results of the requests that have finished: all `n` of each, in order."""
        return [self._finished.popleft() for _ in range(len(self._finished))]

    def take_failed(self) -> dict[RequestId, Exception]:
        """Hand over the errors of the requests that have failed."""
        failures = {}
        while self._failed:
            request, error = self._failed.popleft()
            failures[request] = error
        return failures

    def stats(self) -> SchedulerStats:
        """A snapshot of the counters. A draft model's pages count too."""
        stats = dataclasses.replace(self._stats, queued=self.queued_count, active=self.active_count)
        stats.speculation = dataclasses.replace(stats.speculation)
        counts = zip(*(runner.page_counts() for runner in self._runners), strict=True)
        stats.kv_pages, stats.kv_pages_used, stats.kv_pages_cached = map(sum, counts)
        return stats

    def clear_cache(self) -> None:
        """Forget all cached prefixes and return their memory. Do so after changing the model's weights."""
        with self._working:
            for runner in self._runners:
                runner.clear()
        self._drop_cancelled_if_free()

    def _step(self) -> None:
        self._worker = threading.get_ident()
        gradients = _core.set_grad_enabled(False)
        threads = _core.set_thread_limit(self._threads) if self._threads else None
        try:
            self._drop_cancelled()
            self._advance()
        finally:
            self._worker = None
            _core.set_grad_enabled(gradients)
            if threads is not None:
                _core.set_thread_limit(threads)

    def _advance(self) -> None:
        first = self._planner.next_waiting()
        plan = self._planner.plan()
        if not plan:
            if first:  # with nothing running, it could wait for ever
                self._fail(first.request, OutOfMemoryError(_PAGES_HELD))
            return
        self._stats.steps += 1
        samples = [work.sample for work in plan]
        try:
            self._compute(plan, samples)
        finally:
            for sample in samples:
                self._settle(sample)

    def _compute(self, plan: list[Work], samples: list[Sample]) -> None:
        """Run the model. If it fails, run each sample alone, so that only the culprit's request fails."""
        try:
            logits = self._runner.forward([work.chunk() for work in plan])
        except Exception as error:
            if len(plan) == 1 and not plan[0].draft:
                self._fail(plan[0].sample.request, error)
                return
        else:
            self._use_logits(logits, plan, samples)
            return
        for work in plan:
            work.draft = []
            if work.sample.context:
                self._compute([work], samples)

    def _use_logits(self, logits: Tensor, plan: list[Work], samples: list[Sample]) -> None:
        drawing: list[tuple[Sample, int, list[int]]] = []  # each with its row, and the guesses from there on
        row = 0
        for work in plan:
            request = work.sample.request
            if request.scores:
                request.score_prompt(logits, row, work.end - work.rows, min(work.end, len(request.prompt)))
            row += work.rows
            if work.reaches_end:
                followers = self._planner.start_followers(work) if request.followers else []
                samples += followers
                for sample in (work.sample, *followers):
                    if sample.remaining:
                        drawing.append((sample, row - 1, work.draft))
                    else:
                        sample.finish("length")
            row += len(work.draft)

        # A row after a guess is used only once the guess has been drawn, just as in plain generation.
        while drawing:
            self._draw(logits, drawing)
            drawing = [
                (sample, row + 1, guesses[1:])
                for sample, row, guesses in drawing
                if guesses and sample.context and not sample.finish_reason and sample.tokens[-1] == guesses[0]
            ]
        for work in plan:
            if work.draft and work.sample.context:
                self._record_guesses(work)

    def _draw(self, logits: Tensor, drawing: list[tuple[Sample, int, list[int]]]) -> None:
        tokens = choose_tokens(logits, [sample.draw(row) for sample, row, _ in drawing])
        scored = []
        for (sample, row, _), token in zip(drawing, tokens, strict=True):
            try:
                if isinstance(token, Exception):
                    raise token
                sample.append(token)
            except Exception as error:
                self._fail(sample.request, error)
                continue
            self._stats.generated_tokens += 1
            if sample.request.logprobs is not None:
                scored.append((sample, (row, token, sample.request.logprobs)))
        if scored:
            for (sample, _), score in zip(scored, score_tokens(logits, [s for _, s in scored]), strict=True):
                sample.add_score(*score)

    def _record_guesses(self, work: Work) -> None:
        assert self._drafter
        drawn = work.sample.tokens[work.end :]
        accepted = sum(token == guess for token, guess in zip(drawn, work.draft, strict=False))
        self._drafter.record(work.sample, len(work.draft), accepted)
        for stats in (work.sample.speculation, self._stats.speculation):
            stats.proposed += len(work.draft)
            stats.accepted += accepted
            stats.rounds += 1

    def _settle(self, sample: Sample) -> None:
        """Bring a sample to rest after a step, even an interrupted one: all but its last token computed."""
        request = sample.request
        if sample.context:
            self._runner.settle(sample.context, len(sample.tokens) - 1)
        update = sample.take_update() if request.id in self._live else None
        if update is None:
            return
        self._updates.append(update)
        if update.completion:
            self._planner.release(sample)
            request.completions.append(update.completion)
            if len(request.completions) == len(request.samples):
                self._finish(request)

    def _finish(self, request: Request) -> None:
        if self._live.pop(request.id, None):
            self._finished.extend(sorted(request.completions, key=lambda completion: completion.index))
            self._stats.finished += 1
        self._planner.remove(request)

    def _fail(self, request: Request, error: Exception) -> None:
        if self._live.pop(request.id, None):
            self._failed.append((request.id, error))
            self._stats.failed += 1
        self._planner.remove(request)

    def _drop_cancelled(self) -> None:
        while self._cancelled:
            self._planner.remove(self._cancelled.popleft())
            self._stats.cancelled += 1

    def _drop_cancelled_if_free(self) -> None:
        while self._cancelled and self._working.acquire(blocking=False):
            try:
                self._drop_cancelled()
            finally:
                self._working.release()


def _check_parts(model: object, limits: object, draft: object, speculation: object) -> None:
    check_model("model", model)
    if not isinstance(limits, SchedulerLimits | None):
        raise refusal("limits", "a SchedulerLimits", limits)
    if not isinstance(speculation, SpeculativeConfig | None):
        raise refusal("speculation", "a SpeculativeConfig", speculation)
    if isinstance(draft, str) and draft != "lookup":
        raise refusal("draft", 'a model or "lookup"', draft)
    if not isinstance(draft, str | None):
        check_model("draft", draft)


def _length_limit(model: AutoregressiveModel, limits: SchedulerLimits, pages: int) -> LengthLimit | None:
    bounds = {
        "the model's context": getattr(model, "context_length", None),
        "max_sequence_length": limits.max_sequence_length,
        "the KV cache (kv_bytes)": pages * PAGE_TOKENS,
    }
    return min((LengthLimit(tokens, source) for source, tokens in bounds.items() if tokens), default=None)
