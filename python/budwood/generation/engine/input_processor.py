"""Turning what a caller submits into a checked request, so that no mistake surfaces inside a step."""

import itertools
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from budwood.checks import flag, refusal, token_ids, whole_number
from budwood.errors import InvalidArgumentError, OutOfMemoryError
from budwood.generation.config import GenerateConfig, Prompt, with_defaults
from budwood.generation.engine.detokenizer import Detokenizer
from budwood.generation.engine.request import Request, Sample
from budwood.generation.engine.runner import BoundAdapter
from budwood.generation.results import PromptScores, RequestId
from budwood.generation.sampling.constraint import Constraint, SchemaCompiler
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
    defaults: GenerateConfig
    adapters: Mapping[str, BoundAdapter]
    _ids: Iterator[int] = field(default_factory=itertools.count)
    _compilers: dict[frozenset[int], SchemaCompiler] = field(default_factory=dict)

    def make_request(
        self, prompt: Prompt, config: GenerateConfig | None, adapter: str | None, stream: bool
    ) -> Request:
        """Check everything, and build the request with its samples."""
        config = with_defaults(config, self.defaults)
        tokens = self._tokens(prompt)
        prompt_logprobs = self._top_count("prompt_logprobs", config.prompt_logprobs)
        request = Request(
            id=RequestId(next(self._ids)),
            prompt=tokens,
            max_length=self._max_length(len(tokens), config.max_tokens),
            adapter=find_adapter(self.adapters, adapter) if adapter is not None else None,
            params=SamplingParams(config, self.vocab_size, len(tokens)),
            seed=int.from_bytes(os.urandom(7)) if config.seed is None else whole_number("seed", config.seed),
            end_tokens=self._model_end_tokens(config) | self._ids_of("stop_token_ids", config.stop_token_ids),
            logprobs=self._top_count("logprobs", config.logprobs),
            prompt_logprobs=prompt_logprobs,
            stream=stream,
            scores=self._scores(len(tokens), prompt_logprobs, flag("prompt_logits", config.prompt_logits)),
        )
        count = 1 if config.n is None else whole_number("n", config.n, 1, _MAX_SAMPLES)
        stop = self._stop_strings(config.stop)
        constraint = self._constraint(config)
        for index in range(count):
            text = Detokenizer(self.tokenizer, tokens, stop) if self.tokenizer else None
            request.samples.append(Sample(request, index, text, constraint.copy() if constraint else None))
        request.unforked = request.samples[1:]
        return request

    def _tokens(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, bytes):
            raise refusal("a prompt", "a string or a list of token ids", prompt)
        if isinstance(prompt, str):
            prompt = self._tokenizer_for("a text prompt").encode(prompt)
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
                f"the prompt has {length} tokens, but {source} allows {most}, new tokens included; "
                "shorten the prompt"
            )
        return most if max_tokens is None else min(most, length + max_tokens)

    def _model_end_tokens(self, config: GenerateConfig) -> frozenset[int]:
        if flag("ignore_eos", config.ignore_eos):
            return frozenset()
        if config.eos_token_id is None and self.tokenizer:
            return frozenset(self.tokenizer.end_token_ids)
        return self._ids_of("eos_token_id", config.eos_token_id)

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

    def _constraint(self, config: GenerateConfig) -> Constraint | None:
        if config.json_schema is None:
            return None
        if not isinstance(config.json_schema, Mapping):
            raise refusal("json_schema", "a JSON schema as a dict", config.json_schema)
        tokenizer, end_tokens = self._tokenizer_for("json_schema"), self._model_end_tokens(config)
        if not end_tokens:
            raise InvalidArgumentError("json_schema needs an end token to finish with; leave out ignore_eos")
        compiler = self._compilers.get(end_tokens)
        if compiler is None:
            compiler = SchemaCompiler(tokenizer, self.vocab_size, sorted(end_tokens))
            self._compilers = {end_tokens: compiler}  # each is megabytes, and the end tokens rarely change
        return compiler.compile(dict(config.json_schema))

    def _tokenizer_for(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidArgumentError(f"{purpose} needs a tokenizer; use LLM, or give the scheduler one")
        return self.tokenizer


def find_adapter(adapters: Mapping[str, BoundAdapter], name: str) -> BoundAdapter:
    """The adapter that is loaded under this name."""
    adapter = adapters.get(name) if isinstance(name, str) else None
    if adapter is None:
        loaded = ", ".join(map(repr, list(adapters))) or "none"
        raise InvalidArgumentError(
            f"no adapter is loaded as {name!r} (loaded: {loaded}); load it with load_adapter(name, path)"
        )
    return adapter
