"""Turning what a caller submits into a checked request, so that no mistake surfaces inside a step."""

import functools
import itertools
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from budwood.chat.replies.plan import ReplyPlan
from budwood.checks import flag, refusal, token_ids, whole_number
from budwood.errors import InvalidArgumentError, OutOfMemoryError
from budwood.generation.config import (
    CONSTRAINTS,
    ChatPrompt,
    GenerateConfig,
    Prompt,
    with_defaults,
    with_settings,
)
from budwood.generation.defaults import ModelDefaults
from budwood.generation.engine.detokenizer import Detokenizer
from budwood.generation.engine.request import Request, Sample
from budwood.generation.engine.runner import BoundAdapter
from budwood.generation.results import PromptScores, RequestId
from budwood.generation.sampling.constraint import GrammarCompiler, TokenConstraint
from budwood.generation.sampling.reply_constraint import ReplyConstraint, mark_tokens
from budwood.generation.sampling.sampler import SamplingParams
from budwood.models.tokenizer import Tokenizer

_MAX_SAMPLES = 1 << 16
_UNBOUNDED_MAX_TOKENS = 4096  # the default for a model that states no context length


class LengthLimit(NamedTuple):
    """The most tokens that a sequence may have, and the words for what sets that."""

    tokens: int
    source: str


@dataclass
class InputProcessor:
    """Makes requests for one model. That can be slow, but takes no lock, and any thread may do it."""

    vocab_size: int
    limit: LengthLimit | None
    tokenizer: Tokenizer | None
    defaults: ModelDefaults
    adapters: Mapping[str | None, BoundAdapter]  # the one under None serves requests that name none
    _ids: Iterator[int] = field(default_factory=itertools.count)
    # Each compiler is megabytes, and the tokenizer and the end tokens rarely change.
    _compiler: Any = field(default_factory=lambda: functools.lru_cache(4)(GrammarCompiler))

    def make_request(
        self,
        prompt: Prompt | ChatPrompt,
        config: GenerateConfig | None,
        adapter: str | BoundAdapter | None,
        stream: bool,
        continuations: Sequence[Sequence[int]] | None = None,
    ) -> Request:
        """Check everything, and build the request with its samples, or with one for each continuation."""
        bound = adapter if isinstance(adapter, BoundAdapter) else self.bound_adapter(adapter)
        own = replace(self, vocab_size=bound.model.vocab_size, tokenizer=bound.tokenizer) if bound else self
        return own._request(prompt, with_settings(config, {}), bound, stream, continuations)

    def bound_adapter(self, name: str | None) -> BoundAdapter | None:
        """The weights that a request for this name would get now."""
        return self.adapters.get(None) if name is None else find_adapter(self.adapters, name)

    def _request(
        self,
        prompt: Prompt | ChatPrompt,
        config: GenerateConfig,
        adapter: BoundAdapter | None,
        stream: bool,
        continuations: Sequence[Sequence[int]] | None,
    ) -> Request:
        self.defaults.require_honoured(config)
        config = with_defaults(config, self.defaults.config)
        given, plan = prompt if isinstance(prompt, ChatPrompt) else (prompt, None)
        tokens = self._tokens(given)
        self.defaults.complete(config, len(tokens))
        stop = self._stop_strings(config.stop)
        ends = self._model_end_tokens(config) | self._stop_tokens(config, stop)
        prompt_logprobs = self._top_count("prompt_logprobs", config.prompt_logprobs)
        request = Request(
            id=RequestId(next(self._ids)),
            prompt=tokens,
            max_length=self._max_length(len(tokens), config.max_tokens),
            adapter=adapter,
            params=SamplingParams(config, self.vocab_size, len(tokens), ends),
            seed=int.from_bytes(os.urandom(7)) if config.seed is None else whole_number("seed", config.seed),
            end_tokens=ends,
            logprobs=self._top_count("logprobs", config.logprobs),
            prompt_logprobs=prompt_logprobs,
            stream=stream,
            plan=plan,
            scores=self._scores(len(tokens), prompt_logprobs, flag("prompt_logits", config.prompt_logits)),
        )
        if continuations is None:
            constraint, least = self._constraint(config, plan), request.params.rules.min_tokens
            shown = mark_tokens(self.tokenizer, plan.marks) if plan and self.tokenizer else ()
            for index in range(1 if config.n is None else whole_number("n", config.n, 1, _MAX_SAMPLES)):
                text = Detokenizer(self.tokenizer, tokens, stop, least, shown) if self.tokenizer else None
                request.samples.append(
                    Sample(request, index, text, constraint.copy() if constraint else None)
                )
        for index, given in enumerate(continuations or ()):
            forced = token_ids("a continuation", given, self.vocab_size)
            self._max_length(len(tokens) + len(forced), 0)
            request.samples.append(Sample(request, index, None, None, forced))
        request.unforked = request.samples[1:]
        return request

    def _tokens(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, bytes):
            raise refusal("a prompt", "a string or a list of token ids", prompt)
        if isinstance(prompt, str):
            prompt = self._tokenizer_for("a text prompt").encode(
                prompt, limit=self.limit and self.limit.tokens
            )
        tokens = token_ids("the prompt", prompt, self.vocab_size)
        if not tokens:
            raise InvalidArgumentError("the prompt is empty; it needs at least one token to continue from")
        return tokens

    def _max_length(self, length: int, max_tokens: int | None) -> int:
        if max_tokens is not None:
            max_tokens = whole_number("max_tokens", max_tokens, least=0)
        if self.limit is None:
            return length + (_UNBOUNDED_MAX_TOKENS if max_tokens is None else max_tokens)
        most, source = self.limit
        if length + (max_tokens != 0) > most:
            raise InvalidArgumentError(
                f"the prompt has {length} tokens{' or more' * (length == most + 1)}, but {source} "
                f"allows {most}, new tokens included; "
                "shorten the prompt"
            )
        return most if max_tokens is None else min(most, length + max_tokens)

    def _model_end_tokens(self, config: GenerateConfig) -> frozenset[int]:
        if flag("ignore_eos", config.ignore_eos):
            return frozenset()
        if config.eos_token_id is None and self.tokenizer:
            return self.tokenizer.stop_token_ids
        return self._ids_of("eos_token_id", config.eos_token_id)

    def _stop_tokens(self, config: GenerateConfig, stop: Sequence[str]) -> frozenset[int]:
        """Those asked for, and special tokens that are given as stop strings, since no text shows them."""
        tokens = self._ids_of("stop_token_ids", config.stop_token_ids)
        if not (stop and self.tokenizer):
            return tokens
        spelled = (self.tokenizer.token_id(text) for text in stop if text.isprintable())
        return tokens | self.tokenizer.special_token_ids.intersection(spelled)

    def _ids_of(self, name: str, ids: Any) -> frozenset[int]:
        if isinstance(ids, numbers.Integral):
            ids = [ids]
        return frozenset(() if ids is None else token_ids(name, ids, self.vocab_size))

    def _top_count(self, name: str, count: int | None) -> int | None:
        return None if count is None else min(whole_number(name, count, least=0), self.vocab_size)

    def _scores(self, length: int, logprobs: int | None, logits: bool) -> PromptScores | None:
        if logprobs is None and not logits:
            return None
        scores = PromptScores(None if logprobs is None else [None], [None] if logprobs else None)
        try:
            scores.logits = np.empty((length, self.vocab_size), np.float32) if logits else None
        except MemoryError as error:
            raise OutOfMemoryError(f"{error}; prompt_logprobs needs far less than all the logits") from None
        return scores

    def _stop_strings(self, stop: str | Sequence[str] | None) -> tuple[str, ...]:
        stop = () if stop is None else stop
        strings = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
        if not all(isinstance(string, str) and string for string in strings):
            raise refusal("stop", "a string or a list of strings, none of them empty", stop)
        if strings:
            self._tokenizer_for("a stop string")
        return strings

    def _constraint(self, config: GenerateConfig, plan: ReplyPlan | None) -> TokenConstraint | None:
        kinds = [kind for kind in CONSTRAINTS if getattr(config, kind) is not None]
        if len(kinds) > 1:
            raise InvalidArgumentError(
                f"an answer can follow one constraint, not both {' and '.join(kinds[:2])}"
            )
        calls, thought = (plan.format, plan.thought) if plan else (None, None)
        is_budgeted = plan and thought and plan.thought_budget is not None
        if not (kinds or calls or is_budgeted):
            return None
        purpose = kinds[0] if kinds else "a tool call" if calls else "a budget for thinking"
        tokenizer, end_tokens = self._tokenizer_for(purpose), self._model_end_tokens(config)
        if not end_tokens:
            raise InvalidArgumentError(f"{purpose} needs an end token to finish with; leave out ignore_eos")
        compiler: GrammarCompiler = self._compiler(tokenizer, self.vocab_size, end_tokens)
        answer = compiler.compile(kinds[0], getattr(config, kinds[0])) if kinds else None
        return ReplyConstraint.of(plan, answer, compiler) if plan and (calls or thought) else answer

    def _tokenizer_for(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidArgumentError(f"{purpose} needs a tokenizer; use LLM, or give the scheduler one")
        return self.tokenizer


def find_adapter(adapters: Mapping[str | None, BoundAdapter], name: str) -> BoundAdapter:
    """The adapter that is loaded under this name."""
    adapter = adapters.get(name) if isinstance(name, str) else None
    if adapter is None:
        loaded = ", ".join(map(repr, filter(None, list(adapters)))) or "none"
        raise InvalidArgumentError(
            f"no adapter is loaded as {name!r} (loaded: {loaded}); load it with load_adapter(name, path)"
        )
    return adapter
