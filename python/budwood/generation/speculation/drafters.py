"""Proposing draft tokens for the model to verify.

A draft never decides a token. The model samples each one as it would have anyway, and a draft token that
turns out equal has merely computed the next row of logits in the same pass. A draft model samples with the
target's own noise, so the two agree under sampling about as often as their distributions overlap.
"""

import sys
import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from budwood import _core
from budwood.checks import real_number, whole_number
from budwood.generation.engine.request import Sample
from budwood.generation.engine.runner import AutoregressiveModel, Chunk, Context, ModelRunner
from budwood.generation.sampling.sampler import SamplingInput, sample_tokens
from budwood.generation.speculation.lookahead import Lookahead
from budwood.models.causal_lm import CausalLM
from budwood.tensors import Tensor

# What one more row adds to a pass of one row, measured up to eight rows. A pass of one mostly waits for the
# weights, so the faster the arithmetic, the cheaper a row. Timing it live would make the statistics vary.
_ROW_COSTS = {"avx512_vnni": 0.06, "avx2": 0.17, "portable": 0.5}
_OTHER_ROW_COST = 0.15
_INT4_ROW_FACTOR = 2  # half the wait, and the same arithmetic
_UNKNOWN_DRAFT_COST = 0.1
_DRAFT_PRIOR = 0.8
_PREFILL_SHARE = 0.04  # of the time that the target took over the prompt, which the draft may add to it

# The length of an earlier occurrence of the latest tokens, and how often the text goes on as it did there.
_LOOKUP_PRIORS = ((2, 0.3), (3, 0.45), (5, 0.7), (8, 0.9))


@dataclass(frozen=True)
class SpeculativeConfig:
    """How to speculate. It changes the speed, never the result.

    Attributes:
        k: Most draft tokens in one step.
        adaptive: Propose fewer, or none, while that does not pay. False always proposes `k`.
        draft_cost: The time of a pass of the draft model over that of the target; by default the ratio of
            their weights' bytes, or 0.1 for models of your own.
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


class Drafter(ABC):
    """Proposes how samples go on."""

    def __init__(self, config: SpeculativeConfig, target: AutoregressiveModel) -> None:
        self._config = config
        self._row_cost = _row_cost(target)
        self._states: dict[Sample, _DraftState] = {}

    def propose(self, samples: list[Sample], budget: int) -> list[list[int]]:
        """Draft tokens for each sample: at most `budget` in all, and none beyond its last token."""
        if not samples:
            return []
        # The fuller the batch, the less a plain token costs, and the more a wasted row weighs.
        row_cost = self._row_cost * len(samples) / (1 + self._row_cost * (len(samples) - 1))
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
    def _propose(self, samples: list[Sample], counts: list[int]) -> list[list[int]]: ...


class LookupDrafter(Drafter):
    """Finds the latest tokens earlier in the sequence, and proposes what followed them there."""

    def _count(self, sample: Sample, most: int, row_cost: float) -> int:
        state, chance = self._states[sample], 0.0
        state.text += "".join([chr(token % sys.maxunicode) for token in sample.tokens[len(state.text) :]])
        for length, prior in _LOOKUP_PRIORS:
            start = state.text.rfind(state.text[-length:], 0, -1)
            if start < 0:
                break
            state.source, chance = start + length, prior
        if not chance:
            return 0
        return state.lookahead.choose(most, chance, row_cost) if self._config.adaptive else most

    def _propose(self, samples: list[Sample], counts: list[int]) -> list[list[int]]:
        drafts = []
        for sample, count in zip(samples, counts, strict=True):
            source = self._states[sample].source
            period = len(sample.tokens) - source  # a match close to the end is a loop
            drafts.append([sample.tokens[source + offset % period] for offset in range(count)])
        return drafts


class ModelDrafter(Drafter):
    """Lets a smaller model run ahead, without adapters. Its vocabulary may be padded differently."""

    def __init__(
        self, config: SpeculativeConfig, runner: ModelRunner, target: AutoregressiveModel, step_tokens: int
    ) -> None:
        super().__init__(config, target)
        self._runner = runner
        self._vocab_size = target.vocab_size
        self._step_tokens = step_tokens
        self._cost = _relative_cost(runner.model, target) if config.draft_cost is None else config.draft_cost
        self._max_length = getattr(runner.model, "context_length", None) or sys.maxsize

    def release(self, sample: Sample) -> None:
        """Forget a sample, and free the draft's pages of it."""
        if (state := self._states.pop(sample, None)) and state.context:
            self._runner.close(state.context)

    def _count(self, sample: Sample, most: int, row_cost: float) -> int:
        state, most = self._states[sample], min(most, self._max_length - len(sample.tokens))
        if most <= 0 or state.failed or sample.request.params.vocab_size != self._vocab_size:
            return 0
        context = state.context = state.context or self._runner.open(self._readable(sample.tokens[:-1]), None)
        self._roll_back_rejected(context, sample)
        if not self._config.adaptive:
            return most
        # What the draft must read before it can propose, in rows of the target.
        rows = (len(sample.tokens) - 1 - max(len(context.tokens), state.paid)) * self._cost
        if not state.paid:
            request = sample.request
            rows -= _PREFILL_SHARE * (len(request.prompt) - request.cached_tokens) / len(request.samples)
        count = state.lookahead.choose(most, _DRAFT_PRIOR, row_cost + self._cost, max(rows, 0.0) * row_cost)
        if count:
            state.paid = len(sample.tokens) - 1
        return count

    def _propose(self, samples: list[Sample], counts: list[int]) -> list[list[int]]:
        ends = {s: len(s.tokens) + count for s, count in zip(samples, counts, strict=True) if count}
        drafted = {sample: sample.tokens[:] for sample in ends}
        going = list(ends)
        try:
            while going:
                going = [s for s in self._advance(going, drafted) if len(drafted[s]) < ends[s]]
        except Exception as error:
            for sample in going:
                self._states[sample].failed = True
            warnings.warn(
                f"the draft model failed, so generation goes on without it: {error!r}", stacklevel=1
            )
        return [drafted.get(sample, [])[len(sample.tokens) :] for sample in samples]

    def _advance(self, samples: list[Sample], drafted: dict[Sample, list[int]]) -> list[Sample]:
        """One pass of the draft. Returns the samples that gained a draft token."""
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
        for sample, token in zip(ready, sample_tokens(logits, inputs), strict=True):
            if isinstance(token, int):
                drafted[sample].append(token)
                advanced.append(sample)
        return advanced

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


def _relative_cost(draft: AutoregressiveModel, target: AutoregressiveModel) -> float:
    if isinstance(draft, CausalLM) and isinstance(target, CausalLM):
        return _weight_bytes(draft) / _weight_bytes(target)
    return _UNKNOWN_DRAFT_COST


def _row_cost(model: AutoregressiveModel) -> float:
    if not isinstance(model, CausalLM):
        return _OTHER_ROW_COST
    cost = _ROW_COSTS.get(_core.isa(), _OTHER_ROW_COST)
    weights = (layer.weight for layer in model.adaptable().values())
    is_int4 = any(isinstance(weight, _core.PackedWeight) and weight.format == "int4" for weight in weights)
    return cost * _INT4_ROW_FACTOR if is_int4 else cost


def _weight_bytes(model: CausalLM) -> int:
    weights = {id(layer.weight): layer.weight for layer in model.adaptable().values()}
    return sum(weight.nbytes for weight in weights.values())
