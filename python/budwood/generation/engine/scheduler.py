"""Deciding what each step computes: admission, chunked prefill and preemption."""

import itertools
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from budwood.generation.engine.budget import StepBudget
from budwood.generation.engine.limits import SchedulerLimits
from budwood.generation.engine.prefix_cache import PAGE_TOKENS
from budwood.generation.engine.request import Request, Sample
from budwood.generation.engine.runner import Chunk, Context, ModelRunner
from budwood.generation.results import SchedulerStats

_STEP_LOGITS_BYTES = 32 << 20  # scoring a prompt takes a row of logits for each token
_MAX_LONG_PROMPTS = 4  # prefilled by turns; further ones wait, and hold no pages
_LOOKAHEAD = 64  # waiting requests that are searched for one that can start


class Draft(NamedTuple):
    """A small tree of tokens to verify: a chain, and perhaps a second choice for its first token."""

    tokens: list[int]
    runner_up: int | None = None


class Proposer(Protocol):
    """A source of draft tokens."""

    def propose(self, samples: list[Sample], budget: int) -> list[Draft]:
        """Draft tokens for each sample: at most `budget` in all, and none beyond its last token."""

    def record(self, sample: Sample, proposed: int, accepted: int) -> None:
        """Learn how many of a sample's draft tokens were accepted."""

    def release(self, sample: Sample) -> None:
        """Forget a sample."""


@dataclass(slots=True)
class ScheduledSample:
    """One sample's share of a step: its tokens from `start` to `end`, then any draft tokens.

    A `branch` tries another first draft token, on a fork of the context. The step closes one of the two.
    """

    sample: Sample
    context: Context
    start: int
    end: int
    rows: int  # how many of those tokens, counted from the end, need logits
    draft: list[int] = field(default_factory=list)
    branch: Chunk | None = None

    @property
    def reaches_end(self) -> bool:
        """Whether the last row predicts a new token."""
        return self.end == len(self.sample.tokens)

    def chunks(self) -> list[Chunk]:
        """What the model is given."""
        tokens = self.sample.tokens[self.start : self.end] + self.draft
        chunk = Chunk(self.context, tokens, self.rows + len(self.draft), self.rollback(self.draft))
        return [chunk, self.branch] if self.branch else [chunk]

    def rollback(self, draft: list[int]) -> int:
        """How many of a draft's tokens may be rejected. Forced ones never are."""
        return len(draft) if self.sample.forced is None else 0


class Scheduler:
    """Serves samples in the order of their arrival, except that a long prompt holds up no one.

    When pages run out, the youngest sample is preempted.

    Attributes:
        waiting: The requests that have not started.
        active: Those that have, with samples that are running or preempted.
    """

    def __init__(self, runner: ModelRunner, proposer: Proposer | None, limits: SchedulerLimits) -> None:
        self.waiting: deque[Request] = deque()
        self.active: set[Request] = set()
        self._running: list[Sample] = []
        # Samples without a context, which go before `waiting`. A request may have thousands.
        self._preempted: OrderedDict[Sample, None] = OrderedDict()
        self._long: list[Sample] = []  # the running samples that are prefilling a long prompt, oldest first
        self._budget = StepBudget.of(runner.model, limits.max_step_tokens)
        self.runner = runner
        self._proposer = proposer
        self._limits = limits
        self.stats = SchedulerStats()
        self._max_rows = max(1, _STEP_LOGITS_BYTES // (4 * runner.model.vocab_size))
        self._token_budget = self._row_budget = self._pages = 0  # of the step being scheduled

    def schedule(self) -> list[ScheduledSample]:
        """Spend one step: on decoding, then on short prompts, then on a long one, then on draft tokens."""
        counts = self._share_tokens()
        self._token_budget, self._row_budget, self._pages = self._limits.max_step_tokens, self._max_rows, 0
        batch: list[ScheduledSample] = []
        place = 0
        while place < len(self._running):
            if count := counts.get(sample := self._running[place]):
                item = self._next_chunk(sample, count)
                pages = item.context.pages_needed(item.end - item.start)
                if pages and not self.runner.make_room(self._pages + pages):
                    self._preempt()
                    continue
                self._pages += pages
                self._token_budget -= item.end - item.start
                self._row_budget -= item.rows - 1 if item.rows else 0
                batch.append(item)
            place += 1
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
        for child in reversed(children[free:]):
            self._wait_first(child)
        return children

    def record_acceptance(self, item: ScheduledSample) -> None:
        """Count the draft tokens that were then sampled."""
        assert self._proposer
        sampled = item.sample.tokens[item.end :]
        branched = item.sample.context is not item.context
        accepted = (
            0
            if branched
            else sum(token == drafted for token, drafted in zip(sampled, item.draft, strict=False))
        )
        self._proposer.record(item.sample, len(item.draft), accepted)
        for stats in (item.sample.speculation, self.stats.speculation):
            stats.proposed += len(item.draft) + (item.branch is not None)
            stats.accepted += accepted + branched
            stats.rounds += 1

    def next_waiting(self) -> Sample | None:
        """The sample that is admitted next."""
        if self._preempted:
            return next(iter(self._preempted))
        return self.waiting[0].samples[0] if self.waiting else None

    def release(self, sample: Sample) -> None:
        """Take a sample off the lists, and free its pages."""
        if sample.context:
            self._running.remove(sample)
            if sample in self._long:
                self._long.remove(sample)
            self.runner.close(sample.context)
            sample.context = None
            if self._proposer:
                self._proposer.release(sample)
        else:
            self._preempted.pop(sample, None)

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

    def _share_tokens(self) -> dict[Sample, int]:
        """How many tokens each sample may compute in this step. Waiting samples are admitted on the way."""
        budget, tokens, spent = self._budget, self._limits.max_step_tokens, 0.0
        self._long = [sample for sample in self._long if sample.uncomputed > 1]
        counts = dict.fromkeys([sample for sample in self._running if sample.uncomputed == 1][:tokens], 1)
        tokens -= len(counts)
        if len(counts) == len(self._running) and not self.next_waiting():
            return counts

        started = [sample for sample in self._running if sample not in counts and sample not in self._long]
        prompts = itertools.chain(started, self._admit())
        kept = tokens // 4 if self._long else 0  # from the short prompts, for a long one
        while tokens > kept and spent < budget.step and (sample := next(prompts, None)):
            if sample not in self._long:
                affordable = budget.tokens(sample.computed, budget.step - spent)
                counts[sample] = min(sample.uncomputed, tokens - kept, affordable)
                tokens -= counts[sample]
                spent += budget.cost(sample.computed, counts[sample])

        if self._long and tokens:
            # The oldest takes turns with the one that is nearest to its end.
            sample = self._long[0] if self.stats.steps % 2 else min(self._long, key=self._remaining_cost)
            others = sum(budget.cost(other.computed, count) for other, count in counts.items())
            share = budget.long_share(others, min((len(other.tokens) for other in counts), default=None))
            counts[sample] = min(tokens, budget.tokens(sample.computed, share))
        return counts

    def _remaining_cost(self, sample: Sample) -> float:
        return self._budget.cost(sample.computed, sample.uncomputed)

    def _next_chunk(self, sample: Sample, count: int) -> ScheduledSample:
        assert sample.context
        start, wanted = len(sample.context.tokens), sample.first_wanted
        # Every sample may have one row; further rows share the step's budget.
        end = min(len(sample.tokens), start + count, wanted + 1 + self._row_budget)
        return ScheduledSample(sample, sample.context, start, end, max(0, end - wanted))

    def _admit(self) -> Iterator[Sample]:
        """Start waiting samples in order, while there is room. Those that wait for long ones are passed."""
        # Other threads append to `waiting`, so it is indexed and not iterated.
        requests = [self.waiting[place] for place in range(min(_LOOKAHEAD, len(self.waiting)))]
        preempted = itertools.islice(self._preempted, self._limits.max_running + _LOOKAHEAD)
        for sample in [*preempted, *(request.samples[0] for request in requests)]:
            if sum(1 + len(other.request.unforked) for other in self._running) >= self._limits.max_running:
                return
            if any(_will_cache(leader, sample) for leader in self._long) and self.runner.caches_prefixes:
                continue
            cacheable = sample.tokens[: sample.first_wanted]
            context = self.runner.open(cacheable, sample.request.adapter, len(sample.tokens))
            count = len(sample.tokens) - len(context.tokens)
            is_long = self._budget.cost(len(context.tokens), count) > self._budget.step
            if is_long and len(self._long) == _MAX_LONG_PROMPTS:
                self.runner.close(context)
                continue
            # Room for everyone's tokens, not just for their chunks, or it would soon be preempted.
            step = self._limits.max_step_tokens
            promised = sum(s.context.pages_to_reach(len(s.tokens), step) for s in self._running if s.context)
            if not self.runner.make_room(promised + context.pages_to_reach(len(sample.tokens), step)):
                self.runner.close(context)
                return
            self._start(sample, context)
            if is_long:
                self._long.append(sample)
            yield sample

    def _start(self, sample: Sample, context: Context) -> None:
        request, sample.context = sample.request, context
        self._running.append(sample)
        if request in self.active:
            del self._preempted[sample]
        else:
            self.active.add(request)
            self.waiting.remove(request)
            request.cached_tokens = len(context.tokens)
            self.stats.prompt_tokens += len(request.prompt)
            self.stats.cached_tokens += request.cached_tokens

    def _add_drafts(self, batch: list[ScheduledSample]) -> None:
        decoding = [item for item in batch if item.reaches_end and item.end > len(item.sample.request.prompt)]
        for item in decoding:  # tokens that are only scored are a draft that is sure to be accepted
            if item.sample.forced is not None:
                self._attach(item, item.sample.upcoming(min(self._token_budget, self._row_budget) + 1)[:-1])
                self._row_budget -= len(item.draft)
        if not self._proposer:
            return
        free = [item for item in decoding if item.sample.forced is None]
        drafts = self._proposer.propose([item.sample for item in free], self._token_budget)
        for item, draft in zip(free, drafts, strict=True):
            self._attach(item, draft.tokens)
        for item, draft in zip(free, drafts, strict=True):
            if item.draft and draft.runner_up is not None and item.end - item.start == 1:
                self._branch(item, draft.runner_up)

    def _attach(self, item: ScheduledSample, draft: list[int]) -> None:
        context, count = item.context, item.end - item.start
        if draft := draft[: context.max_length - item.end]:
            pages = context.pages_needed(count + len(draft), item.rollback(draft))
            if self._take_spare(len(draft), pages - context.pages_needed(count)):
                item.draft = draft

    def _branch(self, item: ScheduledSample, token: int) -> None:
        fork = item.context.fork()
        if self._take_spare(2, fork.pages_needed(2, 1)):
            item.branch = Chunk(fork, [item.sample.tokens[-1], token], 1, 1)
        else:
            self.runner.close(fork)

    def _take_spare(self, tokens: int, pages: int) -> bool:
        """Whether the step has so much left, which is then spent. A draft preempts no one."""
        if tokens > self._token_budget or (pages and not self.runner.make_room(self._pages + pages)):
            return False
        self._token_budget -= tokens
        self._pages += pages
        return True

    def _preempt(self) -> None:
        sample = self._running[-1]
        self.release(sample)
        self._wait_first(sample)
        self.stats.preemptions += 1

    def _wait_first(self, sample: Sample) -> None:
        self._preempted[sample] = None
        self._preempted.move_to_end(sample, last=False)


def _will_cache(leader: Sample, sample: Sample) -> bool:
    """Whether the page that `leader` computes next is one that `sample` could take from the prefix cache."""
    end = (leader.computed // PAGE_TOKENS + 1) * PAGE_TOKENS
    return (
        end <= sample.first_wanted
        and leader.request.adapter is sample.request.adapter
        and leader.tokens[:end] == sample.tokens[:end]
    )
