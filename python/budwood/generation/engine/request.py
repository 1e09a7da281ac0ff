"""The state of a request, and of each of its samples."""

import time
from dataclasses import dataclass, field

import numpy as np

from budwood.chat.replies.plan import ReplyPlan
from budwood.chat.replies.reply import Reply
from budwood.generation.engine.detokenizer import Detokenizer
from budwood.generation.engine.runner import BoundAdapter, Context
from budwood.generation.results import (
    Completion,
    FinishReason,
    PromptScores,
    RequestId,
    SpeculationStats,
    Update,
)
from budwood.generation.sampling.constraint import TokenConstraint
from budwood.generation.sampling.sampler import SamplingInput, SamplingParams, token_logprobs
from budwood.tensors import Tensor


@dataclass(slots=True, eq=False, kw_only=True)
class Request:
    """A checked prompt with its settings. The first sample computes the prompt for all."""

    id: RequestId
    prompt: list[int]
    adapter: BoundAdapter | None
    params: SamplingParams
    seed: int
    max_length: int  # of prompt and new tokens together
    end_tokens: frozenset[int]
    logprobs: int | None
    prompt_logprobs: int | None
    scores: PromptScores | None
    stream: bool  # whether each step reports, or only a sample's last
    plan: ReplyPlan | None = None  # if it asks for a chat reply
    samples: list["Sample"] = field(default_factory=list)
    unforked: list["Sample"] = field(default_factory=list)  # the samples that wait for the prompt
    completions: list[Completion] = field(default_factory=list)
    scored: int = 0  # prompt tokens whose logits have been used for `scores`
    cached_tokens: int = 0
    submitted: float = field(default_factory=time.perf_counter)

    def score_prompt(self, logits: Tensor, row: int, start: int, end: int) -> None:
        """Take in the logits of prompt tokens `start` to `end`, which begin at `row`."""
        scores, first = self.scores, max(start, self.scored)
        if scores is None or first >= end:
            return
        rows = range(row + first - start, row + end - start)
        if scores.logits is not None:
            scores.logits[first:end] = np.asarray(logits)[rows.start : rows.stop]
        if scores.logprobs is not None and (targets := self.prompt[first + 1 : end + 1]):
            queries = [(rows[place], token, self.prompt_logprobs or 0) for place, token in enumerate(targets)]
            for logprob, likeliest in token_logprobs(logits, queries):
                scores.logprobs.append(logprob)
                if scores.top_logprobs is not None:
                    scores.top_logprobs.append(likeliest)
        self.scored = end


class Sample:
    """One growing sequence of a request. With `forced` tokens, it scores those in place of choosing any."""

    def __init__(
        self,
        request: Request,
        index: int,
        detokenizer: Detokenizer | None,
        constraint: TokenConstraint | None,
        forced: list[int] | None = None,
    ) -> None:
        self.request = request
        self.index = index
        self.forced = forced
        self._max_length = request.max_length if forced is None else len(request.prompt) + len(forced)
        self.tokens = request.prompt  # shared until the first new token, so a queued sample costs little
        self.sampler = request.params.sampler(request.seed, index)
        self.context: Context | None = None  # None unless it is running
        self.finish_reason: FinishReason | None = None
        self.speculation = SpeculationStats()
        self._detokenizer = detokenizer
        self._constraint = constraint
        self._pieces: list[str] = []  # one for each new token, and one at the end
        self._parser = request.plan.parser() if request.plan else None
        self._parsed: list[Reply] = []  # what each update has carried
        self._reasoning_tokens = 0
        self._logprobs: list[float] = []
        self._top_logprobs: list[dict[int, float]] = []
        self._reported = 0  # new tokens that an update has carried
        self._first_token_time = 0.0

    @property
    def remaining(self) -> int:
        """The most tokens that may still be added."""
        return self._max_length - len(self.tokens)

    @property
    def computed(self) -> int:
        """How many tokens the model has read."""
        return len(self.context.tokens) if self.context else 0

    @property
    def uncomputed(self) -> int:
        """How many it has still to read; 1 while decoding."""
        return len(self.tokens) - self.computed

    @property
    def first_wanted(self) -> int:
        """The first token whose logits are needed. All before it may come from the prefix cache."""
        request, last = self.request, len(self.tokens) - 1
        return min(request.scored, last) if request.scores and request.scored < len(request.prompt) else last

    def upcoming(self, most: int) -> list[int]:
        """The next of the forced tokens."""
        start = len(self.tokens) - len(self.request.prompt)
        return (self.forced or [])[start : start + most]

    def sampling_input(self, row: int) -> SamplingInput:
        """What the sampler needs to take the next token from this row of logits."""
        params = self.request.params
        return SamplingInput(row, self.tokens, params, self.sampler, params.processors, self._constraint)

    def append(self, token: int) -> None:
        """Add a new token, and finish if it is the last."""
        ends = token in self.request.end_tokens
        if self._constraint and not ends:
            self._constraint.accept(token)
        if self.tokens is self.request.prompt:
            self.tokens = self.tokens[:]
        self.tokens.append(token)
        self._first_token_time = self._first_token_time or time.perf_counter()
        if self._detokenizer and self._detokenizer.stop:
            self._decode()
        if ends or (self._detokenizer and self._detokenizer.stopped):
            self.finish("stop")
        elif not self.remaining:
            self.finish("length")

    def add_logprobs(self, logprob: float, likeliest: dict[int, float]) -> None:
        """Record the log-probabilities that belong to the latest token."""
        self._logprobs.append(logprob)
        if self.request.logprobs:
            self._top_logprobs.append(likeliest)

    def finish(self, reason: FinishReason) -> None:
        """Release the last of the text."""
        self._first_token_time = self._first_token_time or time.perf_counter()
        if self._detokenizer:
            self._decode()
            self._pieces.append(self._detokenizer.finish())
        self.finish_reason = "stop" if self._detokenizer and self._detokenizer.stopped else reason

    def take_update(self) -> Update | None:
        """All that is new since the last update, if anything is."""
        request, start = self.request, self._reported
        if not request.stream and not self.finish_reason:
            return None
        tokens = self.tokens[len(request.prompt) + start :]
        if not tokens and not self.finish_reason:
            return None
        self._reported += len(tokens)
        self._decode()
        update = Update(request.id, self.index, "".join(self._pieces[start:]), tokens)
        new = self._parse(start) if self._parser else Reply(update.text or None)
        update.content, update.reasoning, update.tool_calls = new.content, new.reasoning, new.tool_calls
        if request.logprobs is not None:
            update.logprobs = self._logprobs[start:]
            update.top_logprobs = self._top_logprobs[start:] if request.logprobs else None
        if not start:
            update.prompt = request.scores
        if self.finish_reason:
            update.finish_reason = self.finish_reason
            update.completion = self._completion(self.finish_reason)
        return update

    def _decode(self) -> None:
        """Bring the text up to date. It waits until needed, as each pass leaves the CPU's caches cold."""
        if self._detokenizer:
            for token in self.tokens[len(self.request.prompt) + len(self._pieces) :]:
                self._pieces.append("" if token in self.request.end_tokens else self._detokenizer.push(token))

    def _parse(self, start: int) -> Reply:
        """What the pieces of text from `start` on add to the reply."""
        assert self._parser
        new = []
        for piece in self._pieces[start : len(self.tokens) - len(self.request.prompt)]:
            was_thinking = self._parser.thinking
            new.append(self._parser.feed(piece))
            self._reasoning_tokens += was_thinking or self._parser.thinking
        if self.finish_reason:
            new.append(self._parser.feed(self._pieces[-1], last=True))
        self._parsed.append(Reply.join(new))
        return self._parsed[-1]

    def _completion(self, reason: FinishReason) -> Completion:
        request, text = self.request, "".join(self._pieces)
        reply = Reply.join(self._parsed) if self._parser else Reply(text or None)
        return Completion(
            text=text,
            token_ids=self.tokens[len(request.prompt) :],
            finish_reason=reason,
            logprobs=None if request.logprobs is None else self._logprobs,
            top_logprobs=self._top_logprobs if request.logprobs else None,
            prompt_token_ids=request.prompt,
            prompt_scores=request.scores,
            index=self.index,
            request_id=request.id,
            seed=request.seed,
            cached_tokens=request.cached_tokens,
            speculation=self.speculation,
            first_token_seconds=self._first_token_time - request.submitted,
            seconds=time.perf_counter() - request.submitted,
            content=reply.content,
            reasoning=reply.reasoning,
            tool_calls=reply.tool_calls,
            reasoning_tokens=self._reasoning_tokens,
            stop_string=self._detokenizer.stop_string if self._detokenizer else None,
        )
