"""Biases and bans that depend on the tokens so far, as transformers defines them."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from budwood.checks import real_number, refusal, token_ids, whole_number
from budwood.generation.config import GenerateConfig, Logits


class TokenRules:
    """One request's rules. They keep no state."""

    def __init__(
        self, config: GenerateConfig, vocab_size: int, prompt_length: int, end_tokens: Collection[int]
    ) -> None:
        def ids(name: str, given: Any) -> list[int]:
            return token_ids(name, () if given is None else given, vocab_size)

        self._prompt_length = prompt_length
        self._end_tokens = [token for token in end_tokens if token < vocab_size]
        self.min_tokens = whole_number("min_tokens", config.min_tokens or 0, least=0)
        self._ngram = whole_number("no_repeat_ngram_size", config.no_repeat_ngram_size or 0, least=0)
        self._never = ids("suppress_tokens", config.suppress_tokens)
        self._not_first = ids("begin_suppress_tokens", config.begin_suppress_tokens)
        pairs = _listed("sequence_bias", config.sequence_bias)
        if not all(isinstance(pair, Sequence) and len(pair) == 2 for pair in pairs):
            raise refusal("sequence_bias", "a list of [token ids, bias] pairs", config.sequence_bias)
        self._biases = [(ids("sequence_bias", run), real_number("a sequence_bias", x)) for run, x in pairs]
        runs = (ids("bad_words_ids", run) for run in _listed("bad_words_ids", config.bad_words_ids))
        self._bans = [(run, -math.inf) for run in runs if len(run) != 1 or run[0] not in end_tokens]

    def __bool__(self) -> bool:
        return any((self.min_tokens, self._ngram, self._never, self._not_first, self._biases, self._bans))

    def bias(self, logits: Logits, tokens: list[int]) -> None:
        """Apply in place what comes before the penalties."""
        _add_to_completions(self._biases, logits, tokens)

    def ban(self, logits: Logits, tokens: list[int]) -> None:
        """Apply in place what comes after them."""
        new, size = len(tokens) - self._prompt_length, self._ngram
        _add_to_completions(self._bans, logits, tokens)
        logits[self._never] = -np.inf
        if new == 0:
            logits[self._not_first] = -np.inf
        if new < self.min_tokens:
            logits[self._end_tokens] = -np.inf
        if 0 < size <= len(tokens):
            ngrams = np.lib.stride_tricks.sliding_window_view(np.array(tokens), size)
            logits[ngrams[(ngrams[:, :-1] == ngrams[-1, 1:]).all(axis=1), -1]] = -np.inf


def _add_to_completions(runs: list[tuple[list[int], float]], logits: Logits, tokens: list[int]) -> None:
    for run, bias in runs:
        if 0 < len(run) <= len(tokens) + 1 and tokens[len(tokens) + 1 - len(run) :] == run[:-1]:
            logits[run[-1]] += bias


def _listed(name: str, value: Any) -> list[Any]:
    if not isinstance(value, Iterable | None) or isinstance(value, str):
        raise refusal(name, "a list", value)
    return list(value or ())
