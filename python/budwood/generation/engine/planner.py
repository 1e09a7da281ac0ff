"""Deciding what each step computes: admission, chunked prefill and preemption."""

from collections import deque
from dataclasses import dataclass, field

from budwood.generation.engine.limits import SchedulerLimits
from budwood.generation.engine.request import Request, Sample
from budwood.generation.engine.runner import Chunk, Context, ModelRunner
from budwood.generation.results import SchedulerStats
from budwood.generation.speculation.drafters import Drafter

_STEP_LOGITS_BYTES = 32 << 20  # scoring a prompt takes a row of logits for each token


@dataclass(slots=True)
class Work:
    """One sample's share of a step: its tokens from `start` to `end`, then any that a draft proposes."""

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


class Planner:
    """Serves samples in the order of their arrival. When pages run out, the youngest gives way."""

    def __init__(
        self, runner: ModelRunner, drafter: Drafter | None, limits: SchedulerLimits, stats: SchedulerStats
    ) -> None:
        self.queue: deque[Request] = deque()
        self.active: set[Request] = set()
        self._running: list[Sample] = []
        self._paused: deque[Sample] = deque()  # active, but without a context; they go before the queue
        self._runner = runner
        self._drafter = drafter
        self._limits = limits
        self._stats = stats
        self._most_rows = max(1, _STEP_LOGITS_BYTES // (4 * runner.model.vocab_size))
        self._spare_tokens = 0  # these three describe the step being planned
        self._spare_rows = 0
        self._pages = 0

    def plan(self) -> list[Work]:
        """Spend one step's tokens: on running samples, then on waiting ones, then on guesses."""
        self._spare_tokens, self._spare_rows, self._pages = self._limits.max_step_tokens, self._most_rows, 0
        plan: list[Work] = []
        while self._spare_tokens and (len(plan) < len(self._running) or self._admit()):
            work = self._next_work(self._running[len(plan)])
            pages = work.context.pages_needed(work.end - work.start)
            if pages and not self._runner.make_room(self._pages + pages):
                self._preempt()
                continue
            self._pages += pages
            self._spare_tokens -= work.end - work.start
            self._spare_rows -= work.rows - 1 if work.rows else 0
            plan.append(work)
        if self._drafter:
            self._add_drafts(self._drafter, plan)
        return plan

    def start_followers(self, leader: Work) -> list[Sample]:
        """Share a computed prompt with its request's other samples. Those without a seat wait for one."""
        request = leader.sample.request
        followers, request.followers = request.followers, []
        seats = self._limits.max_running - len(self._running)
        for follower in followers[:seats]:
            follower.context = leader.context.fork()
        place = self._running.index(leader.sample) + 1
        self._running[place:place] = followers[:seats]
        self._paused.extendleft(reversed(followers[seats:]))
        return followers

    def next_waiting(self) -> Sample | None:
        """The sample that is admitted next."""
        if self._paused:
            return self._paused[0]
        return self.queue[0].samples[0] if self.queue else None

    def release(self, sample: Sample) -> None:
        """Take a sample off the lists, and free its pages."""
        if sample.context:
            self._running.remove(sample)
            self._runner.close(sample.context)
            sample.context = None
            if self._drafter:
                self._drafter.release(sample)
        elif sample in self._paused:
            self._paused.remove(sample)

    def remove(self, request: Request) -> None:
        """Forget a request, wherever it stands."""
        if request in self.active:
            self.active.remove(request)
            for sample in request.samples:
                self.release(sample)
        elif request in self.queue:
            self.queue.remove(request)
        request.samples.clear()  # they refer back to it, and a cycle would wait for the collector
        request.followers.clear()

    def _next_work(self, sample: Sample) -> Work:
        assert sample.context
        start, wanted = len(sample.context.tokens), sample.first_wanted
        # Every sample may have one row; further rows share what the step can spare.
        end = min(len(sample.tokens), start + self._spare_tokens, wanted + 1 + self._spare_rows)
        return Work(sample, sample.context, start, end, max(0, end - wanted))

    def _admit(self) -> bool:
        sample = self.next_waiting()
        if not sample or sum(1 + len(s.request.followers) for s in self._running) >= self._limits.max_running:
            return False
        request = sample.request
        context = self._runner.open(sample.tokens[: sample.first_wanted], request.adapter)
        # Room for all of its tokens, not just for a chunk, or it would soon be preempted.
        pages = context.pages_needed(len(sample.tokens) - len(context.tokens))
        if not self._runner.make_room(self._pages + pages):
            self._runner.close(context)
            return False
        sample.context = context
        self._running.append(sample)
        if self._paused:
            self._paused.popleft()
        else:
            self.active.add(self.queue.popleft())
            request.cached_tokens = len(context.tokens)
            self._stats.prompt_tokens += len(request.prompt)
            self._stats.cached_tokens += request.cached_tokens
        return True

    def _add_drafts(self, drafter: Drafter, plan: list[Work]) -> None:
        decoding = [work for work in plan if work.reaches_end and work.end > len(work.sample.request.prompt)]
        drafts = drafter.propose([work.sample for work in decoding], self._spare_tokens)
        for work, draft in zip(decoding, drafts, strict=True):
            if draft:
                count = work.end - work.start
                pages = work.context.pages_needed(count + len(draft)) - work.context.pages_needed(count)
                if not pages or self._runner.make_room(self._pages + pages):  # a guess preempts no one
                    self._pages += pages
                    work.draft = draft

    def _preempt(self) -> None:
        sample = self._running[-1]
        self.release(sample)
        self._paused.appendleft(sample)
        self._stats.preemptions += 1
