"""What a caller may ask of one request."""

import dataclasses
import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from budwood.chat.replies.plan import ReplyPlan
from budwood.errors import DTypeError, InvalidArgumentError

Prompt: TypeAlias = str | Sequence[int]
Logits: TypeAlias = NDArray[np.float32]

LogitsProcessor: TypeAlias = Callable[[list[int], Logits], Logits | None]
"""Takes the token ids so far, prompt included, and the next token's logits [vocabulary].

It returns new logits, or changes them in place. It is called once for each new token, in order.
"""


class ChatPrompt(NamedTuple):
    """The tokens of a rendered conversation, with the rules for its reply."""

    tokens: list[int]
    plan: ReplyPlan


@dataclass(frozen=True)
class SamplingStrategy:
    """A preset of `GenerateConfig`'s sampling fields. A field that is set itself wins over its preset."""

    settings: tuple[tuple[str, float], ...]

    @classmethod
    def greedy(cls) -> "SamplingStrategy":
        """Always take the likeliest token."""
        return cls.temperature(0.0)

    @classmethod
    def temperature(cls, temperature: float) -> "SamplingStrategy":
        """Sample from the softmax of logits / temperature."""
        return cls((("temperature", temperature),))

    @classmethod
    def top_k(cls, k: int, temperature: float = 1.0) -> "SamplingStrategy":
        """Sample among the `k` likeliest tokens."""
        return cls((("temperature", temperature), ("top_k", k)))

    @classmethod
    def top_p(cls, p: float, temperature: float = 1.0) -> "SamplingStrategy":
        """Sample among the fewest tokens whose probabilities add up to `p`."""
        return cls((("temperature", temperature), ("top_p", p)))

    @classmethod
    def min_p(cls, p: float, temperature: float = 1.0) -> "SamplingStrategy":
        """Sample among the tokens that are at least `p` times as likely as the likeliest."""
        return cls((("temperature", temperature), ("min_p", p)))


@dataclass(kw_only=True)
class GenerateConfig:
    """The settings of one request. They are checked, and copied, when the request is submitted.

    A field left at None takes its value from `strategy`, then from the model's `generation_config.json`,
    and otherwise has no effect. Logits pass through the biases, the penalties, the bans, the processors, the
    constraint, the temperature, top-k, top-p and min-p, in that order.

    Attributes:
        max_tokens: Most new tokens; by default the remaining context. 0 only scores the prompt.
        strategy: A preset of the next four fields.
        temperature: 0 is greedy, which is the default unless the model says `do_sample`.
        top_k: Keep the likeliest so many tokens; 0 keeps all.
        top_p: Keep the fewest tokens whose probabilities add up to this.
        min_p: Keep the tokens that are at least this times as likely as the likeliest.
        repetition_penalty: Divides the logit (multiplies a negative one) of each token so far.
        presence_penalty: Subtracted from the logit of each token generated so far.
        frequency_penalty: The same, once for each time that it was generated.
        logit_bias: Added to the logits of these token ids; -inf bans a token.
        logits_processors: Your own functions of the tokens and the logits.
        min_tokens: Nothing ends the text before so many new tokens.
        suppress_tokens, begin_suppress_tokens: Token ids that are banned everywhere, or as the first.
        bad_words_ids: Runs of token ids that are never completed.
        sequence_bias: Pairs of a run of token ids and what to add to the logit that would complete it.
        no_repeat_ngram_size: No run of so many tokens occurs twice.
        json_schema: Allow only JSON that fits this schema.
        choices: Allow only one of these texts.
        regex: Allow only a text that this regular expression matches as a whole.
        grammar: Allow only what this grammar, in Lark's notation or in GBNF, derives.
        seed: Fixes the tokens; by default a fresh one from the operating system.
        n: Samples, which share the work on the prompt.
        stop: Strings that end the text and are left out of it.
        stop_token_ids: Tokens that end it, besides the end tokens.
        eos_token_id: The end token or tokens, in place of the model's.
        ignore_eos: Go on past end tokens.
        logprobs: Report each new token's log-probability, and so many of the likeliest tokens'.
        prompt_logprobs: The same for the prompt's tokens.
        prompt_logits: Report the logits that follow each of the prompt's tokens.
    """

    max_tokens: int | None = None
    strategy: SamplingStrategy | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    logits_processors: Sequence[LogitsProcessor] | None = None
    json_schema: Mapping[str, Any] | None = None
    seed: int | None = None
    n: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    eos_token_id: int | Sequence[int] | None = None
    ignore_eos: bool | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    prompt_logits: bool | None = None
    choices: Sequence[str] | None = None
    regex: str | None = None
    grammar: str | None = None
    min_tokens: int | None = None
    suppress_tokens: Sequence[int] | None = None
    begin_suppress_tokens: Sequence[int] | None = None
    bad_words_ids: Sequence[Sequence[int]] | None = None
    sequence_bias: Sequence[tuple[Sequence[int], float]] | None = None
    no_repeat_ngram_size: int | None = None


CONSTRAINTS = ("json_schema", "choices", "regex", "grammar")
_FIELDS = [field.name for field in dataclasses.fields(GenerateConfig)]


def with_settings(config: GenerateConfig | None, settings: Mapping[str, Any]) -> GenerateConfig:
    """A copy of `config` with the given fields replaced."""
    if not isinstance(config, GenerateConfig | None):
        raise DTypeError(f"config must be a GenerateConfig, not {type(config).__name__}")
    for name in settings:
        if name not in _FIELDS:
            close = difflib.get_close_matches(name, _FIELDS, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(_FIELDS)}"
            raise InvalidArgumentError(f"there is no generation setting called {name}; {hint}")
    return dataclasses.replace(config or GenerateConfig(), **settings)


def with_defaults(config: GenerateConfig | None, defaults: GenerateConfig | None) -> GenerateConfig:
    """A copy of `config` whose unset fields come from its strategy, then from `defaults`."""
    own, inherited = _given(config), _given(defaults)
    if own.keys() & CONSTRAINTS:
        inherited = {name: value for name, value in inherited.items() if name not in CONSTRAINTS}
    return GenerateConfig(**inherited | own)


def single_sample(config: GenerateConfig | None, settings: Mapping[str, Any], hint: str) -> GenerateConfig:
    """`with_settings`, for a call that returns one result."""
    config = with_settings(config, settings)
    if config.n not in (None, 1):
        raise InvalidArgumentError(f"this call returns one result, so n cannot be {config.n!r}; {hint}")
    return config


def _given(config: GenerateConfig | None) -> dict[str, Any]:
    given = {name: value for name, value in vars(with_settings(config, {})).items() if value is not None}
    strategy = given.pop("strategy", SamplingStrategy(()))
    if not isinstance(strategy, SamplingStrategy):
        raise DTypeError(f"strategy must be a SamplingStrategy, such as top_k(40), not {strategy!r}")
    return dict(strategy.settings) | given
