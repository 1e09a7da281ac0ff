"""Proposing draft tokens for the model to verify.

A draft never decides a token. The model samples each one as it would have anyway, and a draft token that
turns out equal has merely computed the next row of logits in the same pass. A draft model samples with the
target's own noise, so the two agree under sampling about as often as their distributions overlap.
"""

import math
import sys
import time
import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np

from budwood import _core
from budwood.checks import real_number, whole_number
from budwood.generation.engine.request import Sample
from budwood.generation.engine.runner import AutoregressiveModel, Chunk, Context, ModelRunner
from budwood.generation.engine.scheduler import Draft
from budwood.generation.sampling.sampler import SamplingInput, sample_tokens, token_logprobs
from budwood.generation.speculation.costs import PassCosts
from budwood.generation.speculation.lookahead import Calibration, Lookahead
from budwood.models.causal_lm import CausalLM
from budwood.tensors import Tensor

_DRAFT_PRIOR = 0.8
_RUNNER_UP_PRIOR = 0.4  # that the draft's second choice is right where its first is wrong
_BRANCH_ROWS = 2.5  # its token, the one before, and a copy of their page
_PREFILL_SHARE = 0.04  # of the time that the target took over the prompt, which the draft may add to it

# The length of an earlier occurrence of the latest tokens, and how often the text goes on as it did there.
_LOOKUP_PRIORS = ((2, 0.3), (3, 0.45), (5, 0.7), (8, 0.9))
_SURE_LOOKUP = 0.9  # after a shorter match, a draft model judges better whether the text is being copied


@dataclass(frozen=True)
class SpeculativeConfig:
    """How to speculate. It changes the speed, never the result.

    Attributes:
        k: Most draft tokens in one step.
        adaptive: Propose fewer, or none, while that does not pay. A draft that Budwood loaded also stops
            where it doubts, and gives way to lookup where the text repeats. False always proposes `k`.
        draft_cost: The time of a pass of the draft model over that of the target; by default it is
            measured, or 0.1 for models of your own.
    """

    k: int = 7
    adaptive: bool = True
    draft_cost: float | None = None

    def __post_init__(self) -> None:
        whole_number("k", self.k, least=1)
        if self.draft_cost is not None:
            real_number("draft_cost", self.draft_cost, least=0)


@dataclass(slots=True)
class _DraftState:
    """What a drafter remembers of one sample."""

    lookahead: Lookahead
    text: str = ""  # for lookup: a character a token, for the sake of `str.rfind`
    source: int = 0  # where the latest match ends
    context: Context | None = None  # the draft model's
    paid: int = 0  # tokens whose reading is paid for; it may take several steps
    failed: bool = False
    copies: bool = False  # in this step, by lookup
    probabilities: list[float] = field(default_factory=list)  # that the draft model gave this step's tokens
    runner_up: int | None = None  # for this step's first token
    least_branch: float = 0.0  # a second choice pays only if it is this likely to be accepted
    least_reach: float = 0.0  # one more token pays only if all so far are this likely to be accepted

    def look_up(self, tokens: list[int]) -> float:
        """Find the latest tokens earlier on. Returns the chance that the text goes on as there, or 0."""
        self.text += "".join([chr(token % sys.maxunicode) for token in tokens[len(self.text) :]])
        chance = 0.0
        for length, prior in _LOOKUP_PRIORS:
            start = self.text.rfind(self.text[-length:], 0, -1)
            if start < 0:
                break
            self.source, chance = start + length, prior
        return chance

    def copy(self, tokens: list[int], count: int) -> list[int]:
        """What followed the latest match."""
        period = len(tokens) - self.source  # a match close to the end is a loop
        return [tokens[self.source + offset % period] for offset in range(count)]


class Drafter(ABC):
    """Proposes how samples go on."""

    def __init__(
        self, config: SpeculativeConfig, target: AutoregressiveModel, draft: AutoregressiveModel | None = None
    ) -> None:
        self._config = config
        self.costs = PassCosts(target, draft, config.draft_cost)
        self._states: dict[Sample, _DraftState] = {}

    def propose(self, samples: list[Sample], budget: int) -> list[Draft]:
        """Draft tokens for each sample: at most `budget` in all, and none beyond its last token."""
        if not samples:
            return []
        # The fuller the batch, the less a plain token costs, and the more a wasted row weighs.
        row_cost = self.costs.row * len(samples) / (1 + self.costs.row * (len(samples) - 1))
        counts = []
        for sample in samples:
            if sample not in self._states:
                self._states[sample] = _DraftState(Lookahead(sample.remaining))
            self._states[sample].lookahead.tick()
            most = min(self._config.k, sample.remaining - 1, budget)
            counts.append(self._count(sample, most, row_cost) if most > 0 else 0)
            budget -= counts[-1]
        return self._propose(samples, counts)

    def record(self, sample: Sample, proposed: int, accepted: int) -> None:
        """Learn how many of a sample's draft tokens were accepted."""
        self._states[sample].lookahead.record(proposed, accepted)

    def release(self, sample: Sample) -> None:
        """Forget a sample."""
        self._states.pop(sample, None)

    @abstractmethod
    def _count(self, sample: Sample, most: int, row_cost: float) -> int: ...

    @abstractmethod
    def _propose(self, samples: list[Sample], counts: list[int]) -> list[Draft]: ...


class LookupDrafter(Drafter):
    """Finds the latest tokens earlier in the sequence, and proposes what followed them there."""

    def _count(self, sample: Sample, most: int, row_cost: float) -> int:
        state = self._states[sample]
        if not (chance := state.look_up(sample.tokens)):
            return 0
        return state.lookahead.choose(most, chance, row_cost) if self._config.adaptive else most

    def _propose(self, samples: list[Sample], counts: list[int]) -> list[Draft]:
        return [
            Draft(self._states[s].copy(s.tokens, count)) for s, count in zip(samples, counts, strict=True)
        ]


class ModelDrafter(Drafter):
    """Lets a smaller model run ahead, without adapters. Its vocabulary may be padded differently."""

    def __init__(
        self, config: SpeculativeConfig, runner: ModelRunner, target: AutoregressiveModel, step_tokens: int
    ) -> None:
        super().__init__(config, target, runner.model)
        self._runner = runner
        self._vocab_size = target.vocab_size
        self._step_tokens = step_tokens
        # A user's own draft may have logits that are no probabilities, or be meant as the only source.
        self._calibration = Calibration() if config.adaptive and isinstance(runner.model, CausalLM) else None
        self._max_length = getattr(runner.model, "context_length", None) or sys.maxsize

    def record(self, sample: Sample, proposed: int, accepted: int) -> None:
        """Learn how many of a sample's draft tokens were accepted."""
        super().record(sample, proposed, accepted)
        if self._calibration:
            self._calibration.record(self._states[sample].probabilities, accepted)

    def release(self, sample: Sample) -> None:
        """Forget a sample, and free the draft's pages of it."""
        if (state := self._states.pop(sample, None)) and state.context:
            self._runner.close(state.context)

    def _count(self, sample: Sample, most: int, row_cost: float) -> int:
        state, cost = self._states[sample], row_cost + self.costs.draft
        state.copies, state.probabilities, state.runner_up = False, [], None
        plan = state.lookahead.plan(most, _DRAFT_PRIOR, cost)
        chance = state.look_up(sample.tokens) if self._calibration else 0.0
        if chance >= _SURE_LOOKUP and state.lookahead.plan(most, chance, row_cost).speedup > plan.speedup:
            state.copies = True
            return state.lookahead.choose(most, chance, row_cost)
        state.least_branch = plan.speedup * row_cost * _BRANCH_ROWS
        state.least_reach = plan.speedup * cost / plan.chance
        return self._count_from_model(sample, min(most, self._max_length - len(sample.tokens)), row_cost)

    def _count_from_model(self, sample: Sample, most: int, row_cost: float) -> int:
        state = self._states[sample]
        if most <= 0 or state.failed or sample.request.params.vocab_size != self._vocab_size:
            return 0
        context = state.context = state.context or self._runner.open(self._readable(sample.tokens[:-1]), None)
        self._roll_back_rejected(context, sample)
        if not self._config.adaptive:
            return most
        # What the draft must read before it can propose, in rows of the target.
        rows = (len(sample.tokens) - 1 - max(len(context.tokens), state.paid)) * self.costs.draft
        if not state.paid:
            request = sample.request
            rows -= _PREFILL_SHARE * (len(request.prompt) - request.cached_tokens) / len(request.samples)
        count = state.lookahead.choose(
            most, _DRAFT_PRIOR, row_cost + self.costs.draft, max(rows, 0.0) * row_cost
        )
        if count:
            state.paid = len(sample.tokens) - 1
        return most if count and self._calibration else count  # then the draft's doubts end it

    def _propose(self, samples: list[Sample], counts: list[int]) -> list[Draft]:
        ends = {s: len(s.tokens) + count for s, count in zip(samples, counts, strict=True) if count}
        drafted = {sample: sample.tokens[:] for sample in ends}
        going = []
        for sample, end in ends.items():
            if (state := self._states[sample]).copies:
                drafted[sample] += state.copy(sample.tokens, end - len(sample.tokens))
            else:
                going.append(sample)
        try:
            while going:
                going = [s for s in self._advance(going, drafted) if len(drafted[s]) < ends[s]]
        except Exception as error:
            for sample in going:
                self._states[sample].failed = True
            warnings.warn(
                f"the draft model failed, so generation goes on without it: {error!r}", stacklevel=1
            )
        return [Draft(drafted.get(s, [])[len(s.tokens) :], self._states[s].runner_up) for s in samples]

    def _advance(self, samples: list[Sample], drafted: dict[Sample, list[int]]) -> list[Sample]:
        """One pass of the draft. Returns the samples that gained a draft token, and should go on."""
        start = time.perf_counter()
        chunks, ready = [], []
        budget, pages = self._step_tokens, 0
        for sample in samples:
            context, tokens = self._states[sample].context, drafted[sample]
            assert context
            new = self._readable(tokens[len(context.tokens) : len(context.tokens) + budget])
            needed = context.pages_needed(len(new))
            if new and self._runner.make_room(pages + needed):
                budget, pages = budget - len(new), pages + needed
                caught_up = len(context.tokens) + len(new) == len(tokens)
                chunks.append(Chunk(context, new, int(caught_up)))
                ready += [sample] * caught_up
        if not chunks:
            return []
        logits = self._fitted(self._runner.forward(chunks))
        # A user's processors and a schema keep state, so they see only real tokens.
        inputs = [SamplingInput(row, drafted[s], s.request.params, s.sampler) for row, s in enumerate(ready)]
        advanced = []
        for row, (sample, token) in enumerate(zip(ready, sample_tokens(logits, inputs), strict=True)):
            if isinstance(token, int):
                drafted[sample].append(token)
                if self._is_promising(self._states[sample], logits, row, token):
                    advanced.append(sample)
                if len(drafted[sample]) == len(sample.tokens) + 1:
                    self._states[sample].runner_up = self._runner_up(sample, logits, row, token)
        if all(len(chunk.tokens) <= 2 for chunk in chunks):
            self.costs.time_draft(len(chunks), time.perf_counter() - start)
        return advanced

    def _is_promising(self, state: _DraftState, logits: Tensor, row: int, token: int) -> bool:
        """Whether a draft that has just gained this token is likely enough to be accepted whole."""
        if not self._calibration:
            return True
        ((logprob, _),) = token_logprobs(logits, [(row, token, 0)])
        state.probabilities.append(math.exp(logprob) if logprob < 0 else 1.0)
        return math.prod(map(self._calibration.chance, state.probabilities)) > state.least_reach

    def _runner_up(self, sample: Sample, logits: Tensor, row: int, token: int) -> int | None:
        """What the draft would have begun with but for this token, if it doubts that enough."""
        state = self._states[sample]
        if not self._calibration:
            return None
        if (1 - self._calibration.chance(state.probabilities[0])) * _RUNNER_UP_PRIOR <= state.least_branch:
            return None
        others = logits[row : row + 1].clone()
        others[0, token] = -math.inf
        (second,) = sample_tokens(
            others, [SamplingInput(0, sample.tokens, sample.request.params, sample.sampler)]
        )
        return second if isinstance(second, int) else None

    def _roll_back_rejected(self, context: Context, sample: Sample) -> None:
        length = min(len(context.tokens), len(sample.tokens) - 1)
        start = max(0, len(context.tokens) - self._config.k)
        real = self._readable(sample.tokens[start:length])
        wrong = (place for place, token in enumerate(real, start) if context.tokens[place] != token)
        self._runner.settle(context, next(wrong, length))

    def _readable(self, tokens: list[int]) -> list[int]:
        """The tokens, with a stand-in for any that lies beyond the draft's vocabulary."""
        size = self._runner.model.vocab_size
        return tokens if size >= self._vocab_size else [token if token < size else 0 for token in tokens]

    def _fitted(self, logits: Tensor) -> Tensor:
        """The draft's logits over the target's vocabulary."""
        rows, size = logits.shape
        if size == self._vocab_size:
            return logits
        fitted = np.full((rows, self._vocab_size), -np.inf, np.float32)
        fitted[:, :size] = np.asarray(logits)[:, : self._vocab_size]
        return _core.from_buffer(fitted, _core.DType.float32)
