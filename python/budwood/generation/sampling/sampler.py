"""From logits to tokens and log-probabilities. The passes over the vocabulary are the core's."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from budwood import _core
from budwood.checks import real_number, refusal, token_ids, whole_number
from budwood.errors import DTypeError, ShapeError, StateError
from budwood.generation.config import GenerateConfig, Logits, LogitsProcessor
from budwood.generation.sampling.constraint import TokenConstraint
from budwood.generation.sampling.token_rules import TokenRules
from budwood.tensors import Tensor

_MAX_COPIED_ROWS = 256  # at a time: all of a request's samples draw their first token in one step
_NO_TOKEN = (
    "no token can be chosen: the logits hold a NaN or +inf, or every token is ruled out; "
    "check the weights, the adapter, the penalties, logit_bias and any logits processor"
)


class SamplingParams:
    """A request's checked sampling settings. It keeps no state, so samples and drafts can share it."""

    def __init__(
        self, config: GenerateConfig, vocab_size: int, prompt_length: int, end_tokens: Collection[int] = ()
    ) -> None:
        def number(name: str, neutral: float, *bounds: float) -> float:
            value = getattr(config, name)
            return neutral if value is None else real_number(name, value, *bounds)

        top_k = min(whole_number("top_k", config.top_k or 0, least=0), vocab_size)
        self._filters = number("temperature", 0, 0), top_k, number("top_p", 1, 0, 1), number("min_p", 0, 0, 1)
        self._repetition = number("repetition_penalty", 1)
        if self._repetition <= 0:
            raise refusal("repetition_penalty", "above 0 (1 is no penalty)", config.repetition_penalty)
        self._presence, self._frequency = number("presence_penalty", 0), number("frequency_penalty", 0)
        self._biased, self._bias = _checked_bias(config.logit_bias, vocab_size)
        self._prompt_length = prompt_length
        self.vocab_size = vocab_size
        self.rules = TokenRules(config, vocab_size, prompt_length, end_tokens)
        penalties = self._repetition != 1 or self._presence or self._frequency
        self.penalizes = bool(penalties or self._biased.size or self.rules)
        processors = config.logits_processors or ()
        if not isinstance(processors, Sequence) or not all(map(callable, processors)):
            raise DTypeError("logits_processors must be a list of functions of (token_ids, logits)")
        self.processors = tuple(processors)

    def sampler(self, seed: int, index: int) -> _core.Sampler:
        """The filters, with the random stream of one sample."""
        return _core.Sampler(*self._filters, seed % 2**64, index)

    def penalize(self, logits: Logits, tokens: list[int]) -> None:
        """Apply the bias and the penalties in place, given the tokens so far."""
        with np.errstate(over="ignore", invalid="ignore"):  # sampling reports a row that overflows
            self.rules.bias(logits, tokens)
            if self._biased.size:
                logits[self._biased] += self._bias
            if self._repetition != 1:
                seen = np.array(tokens)
                values = logits[seen]
                logits[seen] = np.where(values < 0, values * self._repetition, values / self._repetition)
            if (self._presence or self._frequency) and len(tokens) > self._prompt_length:
                seen, counts = np.unique(tokens[self._prompt_length :], return_counts=True)
                logits[seen] -= (self._presence + self._frequency * counts).astype(np.float32)
            self.rules.ban(logits, tokens)


class SamplingInput(NamedTuple):
    """A row of logits, and all else that decides the token that follows `tokens`."""

    row: int
    tokens: list[int]
    params: SamplingParams
    sampler: _core.Sampler
    processors: Sequence[LogitsProcessor] = ()
    constraint: TokenConstraint | None = None


def sample_tokens(logits: Tensor, inputs: Sequence[SamplingInput]) -> list[int | Exception]:
    """Each input's token, or the error that it alone ran into. `logits` are left as they are."""
    if len(inputs) > _MAX_COPIED_ROWS:
        parts = (
            inputs[start : start + _MAX_COPIED_ROWS] for start in range(0, len(inputs), _MAX_COPIED_ROWS)
        )
        return [token for part in parts for token in sample_tokens(logits, part)]
    rows, errors = [item.row for item in inputs], {}
    if any(item.params.penalizes or item.processors or item.constraint for item in inputs):
        # Rows are changed in a copy: samples share them, and log-probabilities come from the originals.
        copies, rows = np.asarray(logits)[rows], list(range(len(rows)))
        for row, item in enumerate(inputs):
            try:
                _process(copies[row], item)
            except Exception as error:
                errors[row] = error
        logits = _core.from_buffer(copies, _core.DType.float32)
    draws = [(row, item.sampler, len(item.tokens)) for row, item in zip(rows, inputs, strict=True)]
    tokens = enumerate(_core.choose_tokens(logits, draws))
    return [errors.get(place, token if token >= 0 else StateError(_NO_TOKEN)) for place, token in tokens]


def token_logprobs(
    logits: Tensor, queries: Sequence[tuple[int, int, int]]
) -> list[tuple[float, dict[int, float]]]:
    """For each (row, token, count), the log-probabilities of the token and of the `count` likeliest."""
    values = np.asarray(logits)
    scores = []
    totals = _core.log_normalizers(logits, [row for row, _, _ in queries])
    for (row, token, count), total in zip(queries, totals, strict=True):
        likeliest = _core.top_tokens(logits, row, count) if count else ()
        others = {other: values.item(row, other) - total for other in likeliest}
        scores.append((values.item(row, token) - total, others))
    return scores


def _process(logits: Logits, item: SamplingInput) -> None:
    if item.params.penalizes:
        item.params.penalize(logits, item.tokens)
    for processor in item.processors:
        result = processor(item.tokens[:], logits)
        if result is not None:
            if np.shape(result) != logits.shape:
                raise ShapeError(
                    f"a logits processor returned the shape {list(np.shape(result))}; it must return "
                    f"[{len(logits)}], or None after changing the logits in place"
                )
            logits[:] = result
    if item.constraint:
        item.constraint.mask(logits)


def _checked_bias(bias: Mapping[int, float] | None, vocab_size: int) -> tuple[np.ndarray, Logits]:
    if not isinstance(bias, Mapping | None):
        raise refusal("logit_bias", "a mapping from token ids to numbers", bias)
    bias = bias or {}
    values = [value if value == -math.inf else real_number("a logit_bias", value) for value in bias.values()]
    return np.array(token_ids("logit_bias", list(bias), vocab_size), np.intp), np.array(values, np.float32)
