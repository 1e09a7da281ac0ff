"""Deciding what each step computes: admission, chunked prefill and preemption."""

from collections import deque
from dataclasses import dataclass, field
from typing import Protocol

from budwood.generation.engine.limits import SchedulerLimits
from budwood.generation.engine.request import Request, Sample
from budwood.generation.engine.runner import Chunk, Context, ModelRunner
from budwood.generation.results import SchedulerStats

_STEP_LOGITS_BYTES = 32 << 20  # scoring a prompt takes a row of logits for each token


class Proposer(Protocol):
    """A source of draft tokens."""

    def propose(self, samples: list[Sample], budget: int) -> list[list[int]]:
        """Draft tokens for each sample: at most `budget` in all, and none beyond its last token."""

    def record(self, sample: Sample, proposed: int, accepted: int) -> None:
        """Learn how many of a sample's draft tokens were accepted."""

    def release(self, sample: Sample) -> None:
        """Forget a sample."""


@dataclass(slots=True)
class ScheduledSample:
    """One sample's share of a step: its tokens from `start` to `end`, then any draft tokens."""

    sample: Sample
    context: Context
    start: int
    end: int
    rows: int  # how many of those tokens, counted from the end, need logits
    draft: list[int] = field(default_factory=list)

    @property
    def reaches_end(self) -> bool:
        """Whether the last row predicts a new token."""
        return self.end == len(self.sample.tokens)

    def chunk(self) -> Chunk:
        """What the model is given."""
        tokens = self.sample.tokens[self.start : self.end]
        return Chunk(self.context, tokens + self.draft, self.rows + len(self.draft))


class Scheduler:
    """Serves samples in the order of their arrival. When pages run out, the youngest is preempted.

    Attributes:
        waiting: The requests that have not started.
        active: Those that have, with samples that are running or preempted.
    """

    def __init__(self, runner: ModelRunner, proposer: Proposer | None, limits: SchedulerLimits) -> None:
        self.waiting: deque[Request] = deque()
        self.active: set[Request] = set()
        self._running: list[Sample] = []
        self._preempted: deque[Sample] = deque()  # without a context; they go before `waiting`
        self.runner = runner
        self._proposer = proposer
        self._limits = limits
        self.stats = SchedulerStats()
        self._max_rows = max(1, _STEP_LOGITS_BYTES // (4 * runner.model.vocab_size))
        self._token_budget = self._row_budget = self._pages = 0  # of the step being scheduled

    def schedule(self) -> list[ScheduledSample]:
        """Spend one step's tokens: on running samples, then on waiting ones, then on draft tokens."""
        self._token_budget, self._row_budget, self._pages = self._limits.max_step_tokens, self._max_rows, 0
        batch: list[ScheduledSample] = []
        while self._token_budget and (len(batch) < len(self._running) or self._admit()):
            item = self._next_chunk(self._running[len(batch)])
            pages = item.context.pages_needed(item.end - item.start)
            if pages and not self.runner.make_room(self._pages + pages):
                self._preempt()
                continue
            self._pages += pages
            self._token_budget -= item.end - item.start
            self._row_budget -= item.rows - 1 if item.rows else 0
            batch.append(item)
        self._add_drafts(batch)
        return batch

    def fork_samples(self, parent: ScheduledSample) -> list[Sample]:
        """Share a computed prompt with its request's other samples. Those beyond `max_running` wait."""
        request = parent.sample.request
        children, request.unforked = request.unforked, []
        free = self._limits.max_running - len(self._running)
        for child in children[:free]:
            child.context = parent.context.fork()
        place = self._running.index(parent.sample) + 1
        self._running[place:place] = children[:free]
        self._preempted.extendleft(reversed(children[free:]))
        return children

    def record_acceptance(self, item: ScheduledSample) -> None:
        """Count the draft tokens that were then sampled."""
        assert self._proposer
        sampled = item.sample.tokens[item.end :]
        accepted = sum(token == drafted for token, drafted in zip(sampled, item.draft, strict=False))
        self._proposer.record(item.sample, len(item.draft), accepted)
        for stats in (item.sample.speculation, self.stats.speculation):
            stats.proposed += len(item.draft)
            stats.accepted += accepted
            stats.rounds += 1

    def next_waiting(self) -> Sample | None:
        """The sample that is admitted next."""
        if self._preempted:
            return self._preempted[0]
        return self.waiting[0].samples[0] if self.waiting else None

    def release(self, sample: Sample) -> None:
        """Take a sample off the lists, and free its pages."""
        if sample.context:
            self._running.remove(sample)
            self.runner.close(sample.context)
            sample.context = None
            if self._proposer:
                self._proposer.release(sample)
        elif sample in self._preempted:
            self._preempted.remove(sample)

    def remove(self, request: Request) -> None:
        """Forget a request, wherever it stands."""
        if request in self.active:
            self.active.remove(request)
            for sample in request.samples:
                self.release(sample)
        elif request in self.waiting:
            self.waiting.remove(request)
        request.samples.clear()  # they refer back to it, and a cycle would wait for the collector
        request.unforked.clear()

    def _next_chunk(self, sample: Sample) -> ScheduledSample:
        assert sample.context
        start, wanted = len(sample.context.tokens), sample.first_wanted
        # Every sample may have one row; further rows share the step's budget.
        end = min(len(sample.tokens), start + self._token_budget, wanted + 1 + self._row_budget)
        return ScheduledSample(sample, sample.context, start, end, max(0, end - wanted))

    def _admit(self) -> bool:
        sample = self.next_waiting()
        if not sample or sum(1 + len(s.request.unforked) for s in self._running) >= self._limits.max_running:
            return False
        request = sample.request
        context = self.runner.open(sample.tokens[: sample.first_wanted], request.adapter)
        # Room for all of its tokens, not just for a chunk, or it would soon be preempted.
        pages = context.pages_needed(len(sample.tokens) - len(context.tokens))
        if not self.runner.make_room(self._pages + pages):
            self.runner.close(context)
            return False
        sample.context = context
        self._running.append(sample)
        if self._preempted:
            self._preempted.popleft()
        else:
            self.active.add(self.waiting.popleft())
            request.cached_tokens = len(context.tokens)
            self.stats.prompt_tokens += len(request.prompt)
            self.stats.cached_tokens += request.cached_tokens
        return True

    def _add_drafts(self, batch: list[ScheduledSample]) -> None:
        decoding = [item for item in batch if item.reaches_end and item.end > len(item.sample.request.prompt)]
        drafts = []
        for item in decoding:  # tokens that are only scored are a draft that is sure to be accepted
            if item.sample.forced is not None:
                drafts.append((item, item.sample.upcoming[:-1][: min(self._token_budget, self._row_budget)]))
                self._token_budget -= len(drafts[-1][1])
                self._row_budget -= len(drafts[-1][1])
        if self._proposer:
            free = [item for item in decoding if item.sample.forced is None]
            drafts += zip(
                free, self._proposer.propose([item.sample for item in free], self._token_budget), strict=True
            )
        for item, draft in drafts:
            if draft:
                count = item.end - item.start
                pages = item.context.pages_needed(count + len(draft)) - item.context.pages_needed(count)
                if not pages or self.runner.make_room(self._pages + pages):  # a draft preempts no one
                    self._pages += pages
                    item.draft = draft

    def _preempt(self) -> None:
        sample = self._running[-1]
        self.release(sample)
        self._preempted.appendleft(sample)
        self.stats.preemptions += 1
