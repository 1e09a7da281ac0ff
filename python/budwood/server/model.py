"""The served model, and the one kind of request that every dialect's bodies become."""

import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from budwood.chat.replies.plan import ReplyPlan
from budwood.errors import InvalidArgumentError
from budwood.generation import LLM, BatchScheduler, Completion, GenerateConfig
from budwood.generation.config import ChatPrompt, with_defaults
from budwood.generation.engine.runner import BoundAdapter
from budwood.generation.loop import EngineLoop, RequestHandle
from budwood.models import Tokenizer
from budwood.server import limits
from budwood.server.errors import ApiError, invalid, shown
from budwood.server.store import ResponseStore
from budwood.server.texts import in_turn, utf8_size

_API_DEFAULTS = GenerateConfig(temperature=1.0)  # where OpenAI's differ from `GenerateConfig`'s


@dataclass(frozen=True, slots=True)
class Prompt:
    """Token ids, and the text that they came from, if any. A conversation's has a plan for its reply."""

    tokens: list[int]
    text: str | None = None
    plan: ReplyPlan | None = None


@dataclass(slots=True)
class GenerationRequest:
    """One checked request. Sample s of prompt p is its choice p * n + s."""

    target: "Target"
    prompts: list[Prompt]
    config: GenerateConfig
    stream: bool = False
    echo: bool = False
    default_max_tokens: int | None = None  # the API's
    _configs: list[GenerateConfig] = field(init=False)  # each prompt's

    def __post_init__(self) -> None:
        """Bound the response. An unset `max_tokens` is the least of the model's, the API's and what fits."""
        config, lengths = self.config, [len(prompt.tokens) for prompt in self.prompts]
        copies, echoed = self.n * (1 + (config.logprobs or 0)), sum(lengths) if self.echo else 0
        fits = max(1, (limits.MAX_RESPONSE_TOKENS // copies - echoed) // len(lengths))
        model, new = self.target.model, 0
        self._configs = [replace(config) for _ in lengths]
        for own, length in zip(self._configs, lengths, strict=True):
            model.loop.scheduler.inputs.defaults.complete(own, length)
            most = config.max_tokens
            if most is None:
                most = min(own.max_tokens or sys.maxsize, self.default_max_tokens or fits)
            own.max_tokens = most
            new += min(most, model.max_length - length)
        if (size := copies * (echoed + new)) > limits.MAX_RESPONSE_TOKENS:
            message = (
                f"the response could hold {size:,} tokens, counting the likeliest ones of logprobs, and the "
                f"limit is {limits.MAX_RESPONSE_TOKENS:,}; ask for fewer tokens, choices or logprobs at once"
            )
            raise ApiError(message, "max_tokens", "limit_exceeded")

    @property
    def tokenizer(self) -> Tokenizer:
        """That of the model or the adapter which answers."""
        return self.target.tokenizer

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
        loop, stream = self.target.model.loop, self.stream
        given = (ChatPrompt(each.tokens, each.plan) if each.plan else each.tokens for each in self.prompts)
        requests = [
            loop.scheduler.inputs.make_request(prompt, config, self.target.weights, stream)
            for prompt, config in zip(given, self._configs, strict=True)
        ]
        return loop.add(requests, stream=stream)

    def usage(self, completions: Mapping[int, Completion]) -> dict[str, int]:
        """The tokens read and written. A prompt counts once, however many samples it has."""
        read = sum(len(prompt.tokens) for prompt in self.prompts)
        written = sum(len(completion.token_ids) for completion in completions.values())
        return token_usage(read, written)


def token_usage(read: int, written: int) -> dict[str, int]:
    """OpenAI's `usage`."""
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
        self.max_length = scheduler.max_sequence_length
        own = scheduler.inputs.defaults.config
        self.defaults = with_defaults(defaults, with_defaults(own, _API_DEFAULTS))
        self.llm = llm
        self.responses = ResponseStore()

    @property
    def names(self) -> tuple[str, ...]:
        """The model's name, then its adapters'."""
        return (self.name, *self.llm.adapters)

    def target(self, name: str | None, param: str = "model") -> "Target":
        """What a name stands for; None is the model itself. A name is never a path."""
        adapter = None if name == self.name else name
        bound = self.loop.scheduler.inputs.adapters.get(adapter)
        if adapter is not None and bound is None:
            message = f"the {param} {shown(name)} does not exist; choose from {', '.join(self.names)}"
            raise ApiError(message, param, "model_not_found", status=404)
        source = bound or self.llm
        return Target(self, adapter, source.tokenizer, source.model.vocab_size, bound)


@dataclass(frozen=True)
class Target:
    """The model, or one of its adapters, which may have a vocabulary and a prompt format of its own.

    It holds the adapter's `weights`, so a request keeps them whatever is loaded or unloaded meanwhile.
    """

    model: ServedModel
    adapter: str | None
    tokenizer: Tokenizer
    vocab_size: int
    weights: BoundAdapter | None

    @property
    def name(self) -> str:
        """What responses call it."""
        return self.adapter or self.model.name

    def tokenize(self, text: str, special: bool) -> list[int]:
        """All of a text's ids."""
        return in_turn(utf8_size(text), lambda: self.tokenizer.encode(text, special))

    def token_ids(self, param: str, ids: list[Any]) -> list[int]:
        """`ids`, which must all be in the vocabulary."""
        for token in ids:
            if type(token) is not int or not 0 <= token < self.vocab_size:
                raise invalid(param, f"made of token ids from 0 to {self.vocab_size - 1}", token)
        return ids

    def prompt(self, given: Any, config: GenerateConfig, plan: ReplyPlan | None = None) -> Prompt:
        """A text or ids that fit the context. With a `plan`, the text is a rendered conversation."""
        most, param = self.model.max_length, "messages" if plan else "prompt"
        if isinstance(given, str):
            encode = self.tokenizer.encode_prompt if plan else self.tokenizer.encode
            prompt = Prompt(in_turn(utf8_size(given), lambda: encode(given, limit=most)), given, plan)
        elif isinstance(given, list):
            prompt = Prompt(given if len(given) > most else self.token_ids(param, given))
        else:
            raise invalid(param, "a string or an array of token ids", given)
        if not prompt.tokens:
            raise ApiError("the prompt is empty; it needs at least one token", param, "invalid_value")
        if (count := len(prompt.tokens)) > most - (config.max_tokens != 0):
            message = (
                f"the prompt has {count} tokens{' or more' * (count == most + 1)}, but the maximum context "
                f"length is {most}, new tokens included; shorten the prompt"
            )
            raise ApiError(message, param, "context_length_exceeded")
        return prompt
