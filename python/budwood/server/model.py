"""The served model, and the one kind of request that every dialect's bodies become."""

import functools
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from budwood.errors import InvalidArgumentError
from budwood.generation import LLM, BatchScheduler, Completion, GenerateConfig
from budwood.generation.config import model_defaults, with_defaults
from budwood.generation.loop import EngineLoop, RequestHandle
from budwood.server import limits
from budwood.server.errors import ApiError, invalid, shown

_API_DEFAULTS = GenerateConfig(temperature=1.0)  # where OpenAI's differ from `GenerateConfig`'s
_LONG_TOKEN = 16  # characters; a text with fewer than this for each token of the context is cheap to encode


@dataclass(frozen=True, slots=True)
class Prompt:
    """Token ids, and the text that they came from, if any."""

    tokens: list[int]
    text: str | None = None


@dataclass(slots=True)
class GenerationRequest:
    """One checked request. Sample s of prompt p is its choice p * n + s."""

    model: "ServedModel"
    adapter: str | None
    prompts: list[Prompt]
    config: GenerateConfig
    stream: bool = False
    echo: bool = False

    def __post_init__(self) -> None:
        """Keep the response within its limit. An unset `max_tokens` becomes what fits."""
        config, lengths = self.config, [len(prompt.tokens) for prompt in self.prompts]
        copies, echoed = self.n * (1 + (config.logprobs or 0)), sum(lengths) if self.echo else 0
        if config.max_tokens is None:
            config.max_tokens = max(1, (limits.MAX_RESPONSE_TOKENS // copies - echoed) // len(lengths))
        new = sum(min(config.max_tokens, self.model.max_length - length) for length in lengths)
        if (size := copies * (echoed + new)) > limits.MAX_RESPONSE_TOKENS:
            message = (
                f"the response could hold {size:,} tokens, counting the likeliest ones of logprobs, and the "
                f"limit is {limits.MAX_RESPONSE_TOKENS:,}; ask for fewer tokens, choices or logprobs at once"
            )
            raise ApiError(message, "max_tokens", "limit_exceeded")

    @property
    def n(self) -> int:
        """How many samples each prompt gets."""
        return self.config.n or 1

    @property
    def choices(self) -> int:
        """How many samples there are in all."""
        return len(self.prompts) * self.n

    def submit(self) -> RequestHandle:
        """Queue every prompt, or none."""
        prompts = [(prompt.tokens, self.adapter) for prompt in self.prompts]
        return self.model.loop.submit(prompts, self.config, stream=self.stream)

    def usage(self, completions: Mapping[int, Completion]) -> dict[str, int]:
        """The tokens read and written. A prompt counts once, however many samples it has."""
        read = sum(len(prompt.tokens) for prompt in self.prompts)
        written = sum(len(completion.token_ids) for completion in completions.values())
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


class ServedModel:
    """A model and its adapters under the names that requests use. Any thread may use it.

    `defaults` fill in what a request leaves unset, ahead of the model's defaults and the API's.
    """

    def __init__(
        self, llm: LLM, name: str, scheduler: BatchScheduler, defaults: GenerateConfig | None = None
    ) -> None:
        if name in llm.adapters:
            raise InvalidArgumentError(f"the model and an adapter are both called {name!r}; rename one")
        assert scheduler.max_sequence_length  # every CausalLM states a context length
        self.name = name
        self.created = int(time.time())
        self.loop = EngineLoop(scheduler)
        self.tokenizer = llm.tokenizer
        self.vocab_size = llm.model.vocab_size
        self.max_length = scheduler.max_sequence_length
        own = model_defaults(llm.model, llm.tokenizer)
        self.defaults = with_defaults(defaults, with_defaults(own, _API_DEFAULTS))
        self._llm = llm

    @property
    def names(self) -> tuple[str, ...]:
        """The model's name, then its adapters'."""
        return (self.name, *self._llm.adapters)

    def adapter(self, name: str | None, param: str = "model") -> str | None:
        """The adapter that a name stands for; None for the model itself. A name is never a path."""
        if name is not None and name not in self.names:
            message = f"the {param} {shown(name)} does not exist; choose from {', '.join(self.names)}"
            raise ApiError(message, param, "model_not_found", status=404)
        return None if name == self.name else name

    def token_ids(self, param: str, ids: list[Any]) -> list[int]:
        """`ids`, which must all be in the vocabulary."""
        for token in ids:
            if type(token) is not int or not 0 <= token < self.vocab_size:
                raise invalid(param, f"made of token ids from 0 to {self.vocab_size - 1}", token)
        return ids

    def prompt(self, given: Any, config: GenerateConfig, param: str = "prompt") -> Prompt:
        """A text or an array of ids that fits the context. A template places its own special tokens."""
        room = self.max_length - (config.max_tokens != 0)
        if isinstance(given, str):
            if len(given) > _LONG_TOKEN * self.max_length:
                self._check_length(param, room, len(given) // self._longest_token, "at least ")
            prompt = Prompt(self.tokenizer.encode(given, special=param == "prompt"), given)
        elif isinstance(given, list):
            self._check_length(param, room, len(given))
            prompt = Prompt(self.token_ids(param, given))
        else:
            raise invalid(param, "a string or an array of token ids", given)
        if not prompt.tokens:
            raise ApiError("the prompt is empty; it needs at least one token", param, "invalid_value")
        self._check_length(param, room, len(prompt.tokens))
        return prompt

    def _check_length(self, param: str, room: int, count: int, qualifier: str = "") -> None:
        if count > room:
            message = (
                f"the prompt has {qualifier}{count} tokens, but the maximum context length is "
                f"{self.max_length}, new tokens included; shorten the prompt"
            )
            raise ApiError(message, param, "context_length_exceeded")

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(len(self.tokenizer.token_bytes(token)) for token in range(self.tokenizer.vocab_size))
