"""Running one step: the forward pass, sampling, verifying draft tokens, and each request's outcome."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from budwood.errors import OutOfMemoryError
from budwood.generation.engine.request import Request, Sample
from budwood.generation.engine.runner import Chunk
from budwood.generation.engine.scheduler import ScheduledSample, Scheduler
from budwood.generation.results import Completion, RequestId, Update
from budwood.generation.sampling.sampler import sample_tokens, token_logprobs
from budwood.tensors import Tensor

_PAGES_HELD = "the KV cache is full although nothing is running; the model must take no pages for itself"


class _Pending(NamedTuple):
    """A sample that is to take a token from a row of logits, and what was drafted from there on."""

    sample: Sample
    row: int
    draft: list[int]
    branch: Chunk | None = None  # whose row follows the draft's

    def following(self) -> "_Pending | None":
        """Once it has: the row after that token, if it was drafted. On a branch, the sample moves there."""
        sample, row, draft, branch = self
        if not sample.context or sample.finish_reason:
            return None
        if draft and sample.tokens[-1] == draft[0]:
            return _Pending(sample, row + 1, draft[1:])
        if branch and sample.tokens[-1] == branch.tokens[-1]:
            sample.context = branch.context
            return _Pending(sample, row + len(draft) + 1, [])
        return None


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
            for item in batch:
                self._prune(item)
            for sample in samples:
                self._commit(sample)

    def _forward(self, batch: list[ScheduledSample], samples: list[Sample]) -> None:
        """Run the model. If it fails, run each sample alone, so that only the request at fault fails."""
        start = time.perf_counter()
        chunks = [chunk for item in batch for chunk in item.chunks()]
        try:
            logits = self._scheduler.runner.forward(chunks)
        except Exception as error:
            if len(batch) == 1 and not batch[0].draft:
                self._fail(batch[0].sample.request, error)
                return
            for item in batch:
                item.draft = []
                self._prune(item)
                if item.sample.context:
                    self._forward([item], samples)
        else:
            if self._on_decode and all(item.end - item.start == 1 for item in batch):
                rows = sum(len(chunk.tokens) for chunk in chunks)
                self._on_decode(len(batch), rows, time.perf_counter() - start)
            self._process_logits(logits, batch, samples)

    def _process_logits(self, logits: Tensor, batch: list[ScheduledSample], samples: list[Sample]) -> None:
        pending: list[_Pending] = []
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
                        pending.append(_Pending(sample, row - 1, item.draft, item.branch))
                    else:
                        sample.finish("length")
            row += len(item.draft) + (item.branch is not None)

        # The row after a draft token is used only once that token has been sampled, as in plain generation.
        while pending:
            self._sample(logits, pending)
            pending = [later for each in pending if (later := each.following())]
        for item in batch:
            if item.draft and item.sample.context and item.sample.forced is None:
                self._scheduler.record_acceptance(item)

    def _sample(self, logits: Tensor, pending: list[_Pending]) -> None:
        free = [sample.sampling_input(row) for sample, row, *_ in pending if sample.forced is None]
        drawn = iter(sample_tokens(logits, free))
        tokens = [next(drawn) if sample.forced is None else sample.upcoming(1)[0] for sample, *_ in pending]
        scored, queries = [], []
        for (sample, row, *_), token in zip(pending, tokens, strict=True):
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

    def _prune(self, item: ScheduledSample) -> None:
        """Of a context and its branch, close what the sample does not go on with."""
        if item.branch:
            for context in (item.context, item.branch.context):
                if context is not item.sample.context:
                    self._scheduler.runner.close(context)
            item.branch = None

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
