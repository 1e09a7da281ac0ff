"""Running one step: the forward pass, sampling, verifying draft tokens, and each request's outcome."""

import time
from collections import deque
from collections.abc import Callable

from budwood.errors import OutOfMemoryError
from budwood.generation.engine.request import Request, Sample
from budwood.generation.engine.scheduler import ScheduledSample, Scheduler
from budwood.generation.results import Completion, RequestId, Update
from budwood.generation.sampling.sampler import sample_tokens, token_logprobs
from budwood.tensors import Tensor

_PAGES_HELD = "the KV cache is full although nothing is running; the model must take no pages for itself"


class Executor:
    """Computes what a scheduler chooses. One thread at a time may call `step`.

    Attributes:
        unfinished: The requests that have not ended. Any thread may pop one, and so decides its outcome.
        updates: What the steps have added to samples, until the caller takes it. So too `finished`, `failed`.
    """

    def __init__(
        self, scheduler: Scheduler, on_decode: Callable[[int, int, float], None] | None = None
    ) -> None:
        """`on_decode` is told the samples, rows and seconds of each pass that reads no prompt."""
        self.unfinished: dict[RequestId, Request] = {}
        self.updates: list[Update] = []
        self.finished: deque[Completion] = deque()
        self.failed: deque[tuple[RequestId, Exception]] = deque()
        self._scheduler = scheduler
        self._on_decode = on_decode

    def step(self) -> None:
        """Schedule a batch and run it."""
        first = self._scheduler.next_waiting()
        batch = self._scheduler.schedule()
        if not batch:
            if first:  # with nothing running, it could wait for ever
                self._fail(first.request, OutOfMemoryError(_PAGES_HELD))
            return
        self._scheduler.stats.steps += 1
        samples = [item.sample for item in batch]
        by_model: dict[int, list[ScheduledSample]] = {}
        for item in batch:
            by_model.setdefault(id(self._scheduler.runner.model_of(item.context)), []).append(item)
        try:
            for items in by_model.values():
                self._forward(items, samples)
        finally:
            for sample in samples:
                self._commit(sample)

    def _forward(self, batch: list[ScheduledSample], samples: list[Sample]) -> None:
        """Run the model. If it fails, run each sample alone, so that only the request at fault fails."""
        start = time.perf_counter()
        try:
            logits = self._scheduler.runner.forward([item.chunk() for item in batch])
        except Exception as error:
            if len(batch) == 1 and not batch[0].draft:
                self._fail(batch[0].sample.request, error)
                return
            for item in batch:
                item.draft = []
                if item.sample.context:
                    self._forward([item], samples)
        else:
            if self._on_decode and all(item.end - item.start == 1 for item in batch):
                self._on_decode(len(batch), len(logits), time.perf_counter() - start)
            self._process_logits(logits, batch, samples)

    def _process_logits(self, logits: Tensor, batch: list[ScheduledSample], samples: list[Sample]) -> None:
        pending: list[tuple[Sample, int, list[int]]] = []  # each with its row, and its draft from there on
        row = 0
        for item in batch:
            request = item.sample.request
            if request.scores:
                request.score_prompt(logits, row, item.end - item.rows, min(item.end, len(request.prompt)))
            row += item.rows
            if item.reaches_end:
                children = self._scheduler.fork_samples(item) if request.unforked else []
                samples += children
                for sample in (item.sample, *children):
                    if sample.remaining:
                        pending.append((sample, row - 1, item.draft))
                    else:
                        sample.finish("length")
            row += len(item.draft)

        # The row after a draft token is used only once that token has been sampled, as in plain generation.
        while pending:
            self._sample(logits, pending)
            pending = [
                (sample, row + 1, draft[1:])
                for sample, row, draft in pending
                if draft and sample.context and not sample.finish_reason and sample.tokens[-1] == draft[0]
            ]
        for item in batch:
            if item.draft and item.sample.context and item.sample.forced is None:
                self._scheduler.record_acceptance(item)

    def _sample(self, logits: Tensor, pending: list[tuple[Sample, int, list[int]]]) -> None:
        free = [sample.sampling_input(row) for sample, row, _ in pending if sample.forced is None]
        drawn = iter(sample_tokens(logits, free))
        tokens = [next(drawn) if sample.forced is None else sample.upcoming(1)[0] for sample, _, _ in pending]
        scored, queries = [], []
        for (sample, row, _), token in zip(pending, tokens, strict=True):
            try:
                if isinstance(token, Exception):
                    raise token
                sample.append(token)
            except Exception as error:
                self._fail(sample.request, error)
                continue
            self._scheduler.stats.generated_tokens += 1
            if sample.request.logprobs is not None:
                scored.append(sample)
                queries.append((row, token, sample.request.logprobs))
        if scored:
            for sample, logprobs in zip(scored, token_logprobs(logits, queries), strict=True):
                sample.add_logprobs(*logprobs)

    def _commit(self, sample: Sample) -> None:
        """After a step, even an interrupted one: keep all but a sample's last token computed, and report."""
        request = sample.request
        if sample.context:
            self._scheduler.runner.settle(sample.context, len(sample.tokens) - 1)
        update = sample.take_update() if request.id in self.unfinished else None
        if update is None:
            return
        self.updates.append(update)
        if update.completion:
            self._scheduler.release(sample)
            request.completions.append(update.completion)
            if len(request.completions) == len(request.samples):
                self._finish(request)

    def _finish(self, request: Request) -> None:
        if self.unfinished.pop(request.id, None):
            self.finished.extend(sorted(request.completions, key=lambda completion: completion.index))
            self._scheduler.stats.finished += 1
        self._scheduler.remove(request)

    def _fail(self, request: Request, error: Exception) -> None:
        if self.unfinished.pop(request.id, None):
            self.failed.append((request.id, error))
            self._scheduler.stats.failed += 1
        self._scheduler.remove(request)
