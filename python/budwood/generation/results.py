"""What a scheduler returns."""

from dataclasses import dataclass, field
from typing import Literal, NewType, TypeAlias

from budwood.chat.messages import Message
from budwood.chat.replies.reply import Reply, ToolCall
from budwood.generation.config import Logits

RequestId = NewType("RequestId", int)
FinishReason: TypeAlias = Literal["stop", "length"]


@dataclass(slots=True)
class SpeculationStats:
    """How many tokens were proposed and how many accepted, over so many verifying passes."""

    proposed: int = 0
    accepted: int = 0
    rounds: int = 0

    @property
    def acceptance_rate(self) -> float:
        """Accepted over proposed; 0 if nothing was proposed."""
        return self.accepted / self.proposed if self.proposed else 0.0


@dataclass(slots=True)
class PromptScores:
    """The model's view of a prompt, with an entry for each token. What was not asked for is None.

    Attributes:
        logprobs: Each token's log-probability; None for the first, which nothing predicts.
        top_logprobs: The likeliest token ids at that place, likeliest first, with their log-probabilities.
        logits: [tokens, vocabulary]; row i predicts token i + 1.
    """

    logprobs: list[float | None] | None = None
    top_logprobs: list[dict[int, float] | None] | None = None
    logits: Logits | None = field(default=None, compare=False)


@dataclass(slots=True)
class Completion:
    """One finished sample. Two are equal if they say the same, however they were computed.

    Attributes:
        text: All the new text, without the stop string; empty without a tokenizer. Of the special tokens it
            has only a chat reply's marks for thoughts and calls.
        token_ids: The new tokens, with the end token or those that spell the stop string.
        finish_reason: "stop" for an end token, stop token or stop string, otherwise "length".
        logprobs: Each new token's log-probability, before temperature, penalties and filters.
        top_logprobs: For each new token, the likeliest ids, likeliest first, with their log-probabilities.
        prompt_scores: Present if `prompt_logprobs` or `prompt_logits` was set.
        index: Which of the request's `n` samples this is.
        seed: The seed that gives these tokens again.
        cached_tokens: Prompt tokens that came from the prefix cache.
        first_token_seconds: From submission to the first new token.
        seconds: From submission to the last.
        content, reasoning, tool_calls: The parts of a chat reply, as in a `Reply`. Any other text is content.
        reasoning_tokens: How many of the new tokens the thought took.
        stop_string: The one that ended the text, if one did.
    """

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None = field(repr=False)
    prompt_token_ids: list[int] = field(repr=False)
    prompt_scores: PromptScores | None = field(repr=False)
    index: int
    request_id: RequestId = field(compare=False, repr=False)
    seed: int = field(compare=False, repr=False)
    cached_tokens: int = field(compare=False, repr=False)
    speculation: SpeculationStats = field(compare=False, repr=False)
    first_token_seconds: float = field(compare=False, repr=False)
    seconds: float = field(compare=False, repr=False)
    content: str | None = field(default=None, compare=False, repr=False)
    reasoning: str | None = field(default=None, compare=False, repr=False)
    tool_calls: list[ToolCall] = field(default_factory=list, compare=False, repr=False)
    reasoning_tokens: int = field(default=0, compare=False, repr=False)
    stop_string: str | None = field(default=None, compare=False, repr=False)

    def to_message(self) -> Message:
        """The assistant's turn, to append to a conversation."""
        return Reply(self.content, self.reasoning, self.tool_calls).to_message()

    @property
    def prompt_logprobs(self) -> list[float | None] | None:
        """Each prompt token's log-probability, the first None, if they were asked for."""
        return self.prompt_scores.logprobs if self.prompt_scores else None


@dataclass(slots=True)
class Update:
    """What one step added to one sample. A sample's updates join to exactly its `Completion`.

    `text` lags behind `token_ids` while it ends inside a character or may be the start of a stop string.
    `prompt` comes with a sample's first update; `finish_reason` and `completion` come with its last.
    `content`, `reasoning` and `tool_calls` are what the step settled of those parts. A call comes whole.
    """

    request_id: RequestId
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    prompt: PromptScores | None = None
    finish_reason: FinishReason | None = None
    completion: Completion | None = None
    content: str | None = field(default=None, compare=False)
    reasoning: str | None = field(default=None, compare=False)
    tool_calls: list[ToolCall] = field(default_factory=list, compare=False)


@dataclass(slots=True)
class SchedulerStats:
    """A scheduler's totals since it was made, and the present state of its queue and its KV cache.

    Attributes:
        prompt_tokens: In the requests that have started.
        cached_tokens: The part of them that came from the prefix cache.
        kv_pages_used: Held by sequences; 0 when the scheduler is idle.
        kv_pages_cached: Held by the prefix cache alone, and given up when they are needed.
    """

    steps: int = 0
    finished: int = 0
    failed: int = 0
    cancelled: int = 0
    preemptions: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    speculation: SpeculationStats = field(default_factory=SpeculationStats)
    queued: int = 0
    active: int = 0
    kv_pages: int = 0
    kv_pages_used: int = 0
    kv_pages_cached: int = 0
