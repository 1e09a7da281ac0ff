"""From a request's JSON to checked work for the scheduler. No web library is involved."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from budwood.errors import InvalidArgumentError
from budwood.generation import LLM, BatchScheduler, GenerateConfig, RequestId
from budwood.generation.config import model_defaults, with_defaults
from budwood.server.openai import limits
from budwood.server.openai.errors import ApiError
from budwood.server.openai.fields import Fields, shown, too_many, wrong
from budwood.server.openai.messages import read_messages, read_template_variables
from budwood.server.openai.settings import read_settings, token_ids

# OpenAI's defaults, where they differ from `GenerateConfig`'s.
_TEMPERATURE = 1.0
_COMPLETION_MAX_TOKENS = 16
_LONG_TOKEN = 16  # characters; a text with fewer than this for each token of the context is cheap to encode


@dataclass(frozen=True, slots=True)
class Prompt:
    """Token ids, and the text that they came from, if any."""

    tokens: list[int]
    text: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Order:
    """One checked request. Sample s of prompt p is its choice p * n + s."""

    prompts: list[Prompt]
    config: GenerateConfig
    adapter: str | None
    chat: bool = False
    echo: bool = False
    stream: bool = False
    include_usage: bool = False

    @property
    def samples(self) -> int:
        """How many each prompt gets."""
        return self.config.n or 1

    @property
    def choices(self) -> int:
        """How many the answer has."""
        return len(self.prompts) * self.samples

    def submit(self, scheduler: BatchScheduler) -> list[RequestId]:
        """Queue every prompt, or none."""
        ids: list[RequestId] = []
        try:
            for prompt in self.prompts:
                ids.append(scheduler.submit(prompt.tokens, self.config, adapter=self.adapter))
        except BaseException:
            for request_id in ids:
                scheduler.cancel(request_id)
            raise
        return ids


class ServedModel:
    """A model and its adapters under the names that requests use. Any thread may read requests with it.

    `defaults` fill in what a request leaves unset, ahead of the model's defaults and the API's.
    """

    def __init__(
        self, llm: LLM, name: str, scheduler: BatchScheduler, defaults: GenerateConfig | None = None
    ) -> None:
        if name in llm.adapters:
            raise InvalidArgumentError(f"the model and an adapter are both called {name!r}; rename one")
        assert scheduler.max_sequence_length  # every CausalLM states a context length
        self.name = name
        self.tokenizer = llm.tokenizer
        self.vocab_size = llm.model.vocab_size
        self.max_length = scheduler.max_sequence_length
        self._llm = llm
        self._max_prompts = min(scheduler.limits.max_queued, limits.MAX_CHOICES)
        own = model_defaults(llm.model, llm.tokenizer)
        self._defaults = with_defaults(defaults, with_defaults(own, GenerateConfig(temperature=_TEMPERATURE)))

    @property
    def names(self) -> tuple[str, ...]:
        """The model's name, then its adapters'."""
        return (self.name, *self._llm.adapters)

    def adapter(self, name: str | None, field: str = "model") -> str | None:
        """The adapter that a name stands for; None for the model itself. A name is never a path."""
        if name is not None and name not in self.names:
            message = f"the {field} {shown(name)} does not exist; choose from {', '.join(self.names)}"
            raise ApiError(message, field, "model_not_found", status=404)
        return None if name == self.name else name

    def read_chat(self, body: Any) -> Order:
        """The body of POST /v1/chat/completions."""
        fields = Fields(body)
        config, common = self._read_common(fields)
        wanted = fields.optional("logprobs", bool)
        top = fields.integer("top_logprobs", 0, limits.MAX_TOP_LOGPROBS)
        if top and not wanted:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs", "invalid_value")
        if config.max_tokens == 0:
            raise wrong("max_tokens", "a whole number of at least 1", 0)
        config.logprobs = (top or 0) if wanted else None
        text = self.render_chat(fields)
        fields.finish()
        return self.order([self.prompt(text, config, "messages")], config, chat=True, **common)

    def read_completion(self, body: Any) -> Order:
        """The body of POST /v1/completions."""
        fields = Fields(body)
        config, common = self._read_common(fields)
        echo = bool(fields.optional("echo", bool))
        config.logprobs = fields.integer("logprobs", 0, limits.MAX_TOP_LOGPROBS)
        config.prompt_logprobs = config.logprobs if echo else None
        if config.max_tokens is None:
            config.max_tokens = _COMPLETION_MAX_TOKENS
        given = fields.take("prompt", required=True)
        fields.finish()
        many = isinstance(given, list) and given and isinstance(given[0], str | list)
        prompts = given if many else [given]
        if len(prompts) > self._max_prompts:
            raise too_many("prompt", len(prompts), "prompts", self._max_prompts)
        if (choices := len(prompts) * (config.n or 1)) > limits.MAX_CHOICES:
            raise too_many("prompt", choices, "choices (prompts times n)", limits.MAX_CHOICES)
        return self.order([self.prompt(each, config) for each in prompts], config, echo=echo, **common)

    def order(
        self, prompts: list[Prompt], config: GenerateConfig, *, echo: bool = False, **options: Any
    ) -> Order:
        """An order whose response cannot outgrow the limit. An unset `max_tokens` becomes what fits it."""
        copies = (config.n or 1) * (1 + (config.logprobs or 0))
        echoed = sum(len(prompt.tokens) for prompt in prompts) if echo else 0
        max_tokens = config.max_tokens
        if max_tokens is None:
            max_tokens = max(1, (limits.MAX_RESPONSE_TOKENS // copies - echoed) // len(prompts))
        new = sum(min(max_tokens, self.max_length - len(prompt.tokens)) for prompt in prompts)
        if (size := copies * (echoed + new)) > limits.MAX_RESPONSE_TOKENS:
            message = (
                f"the response could hold {size:,} tokens, counting the likeliest ones of logprobs, and the "
                f"limit is {limits.MAX_RESPONSE_TOKENS:,}; ask for fewer tokens, choices or logprobs at once"
            )
            raise ApiError(message, "max_tokens", "limit_exceeded")
        return Order(prompts=prompts, config=replace(config, max_tokens=max_tokens), echo=echo, **options)

    def render_chat(self, fields: Fields, **variables: Any) -> str:
        """The text of `messages` under `chat_template_kwargs`."""
        messages = read_messages(fields)
        return self.tokenizer.render_chat(messages, **variables | read_template_variables(fields))

    def prompt(self, given: Any, config: GenerateConfig, field: str = "prompt") -> Prompt:
        """A text or an array of ids that fits the context. A template places its own special tokens."""
        room = self.max_length - (config.max_tokens != 0)
        if isinstance(given, str):
            if len(given) > _LONG_TOKEN * self.max_length:
                self._check_length(field, room, len(given) // self._longest_token, "at least ")
            prompt = Prompt(self.tokenizer.encode(given, special=field == "prompt"), given)
        elif isinstance(given, list):
            self._check_length(field, room, len(given))
            prompt = Prompt(token_ids(field, given, self.vocab_size))
        else:
            raise wrong(field, "a string or an array of token ids", given)
        if not prompt.tokens:
            raise ApiError("the prompt is empty; it needs at least one token", field, "invalid_value")
        self._check_length(field, room, len(prompt.tokens))
        return prompt

    def _read_common(self, fields: Fields) -> tuple[GenerateConfig, dict[str, Any]]:
        adapter = self.adapter(fields.optional("model", str))
        config = with_defaults(read_settings(fields, self.vocab_size), self._defaults)
        stream = bool(fields.optional("stream", bool))
        options = fields.child("stream_options")
        include_usage = bool(options.optional("include_usage", bool))
        options.unsupported({"include_obfuscation": ("padding of chunks", [False])})
        options.finish()
        if include_usage and not stream:
            raise ApiError("stream_options needs stream to be true", "stream_options", "invalid_value")
        # Labels for a provider's records, which ask nothing of the answer.
        for label in ("user", "safety_identifier", "prompt_cache_key"):
            fields.optional(label, str)
        fields.optional("metadata", dict)
        return config, {"adapter": adapter, "stream": stream, "include_usage": include_usage}

    def _check_length(self, field: str, room: int, count: int, qualifier: str = "") -> None:
        if count > room:
            message = (
                f"the prompt has {qualifier}{count} tokens, but the maximum context length is "
                f"{self.max_length}, new tokens included; shorten the prompt"
            )
            raise ApiError(message, field, "context_length_exceeded")

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(len(self.tokenizer.token_bytes(token)) for token in range(self.tokenizer.vocab_size))
