"""The bounds that a scheduler keeps to."""

from dataclasses import dataclass

from budwood.checks import whole_number


@dataclass(frozen=True, kw_only=True)
class SchedulerLimits:
    """Bounds on a scheduler's work and memory. Each is at least 1.

    Attributes:
        max_running: Sequences that are worked on together; each of a request's `n` samples is one.
        max_queued: Requests that wait for their first step. One more is a `QueueFullError`.
        max_sequence_length: Prompt and new tokens together; by default the model's context.
        max_step_tokens: Tokens computed in one step. A longer prompt is prefilled in chunks.
        kv_bytes: Memory for keys and values, a draft model's included, committed as it is used.
            By default 1 GiB, or one sequence of the greatest length if that is more.
    """

    max_running: int = 64
    max_queued: int = 1024
    max_sequence_length: int | None = None
    max_step_tokens: int = 512
    kv_bytes: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None or name not in ("max_sequence_length", "kv_bytes"):
                whole_number(name, value, least=1)
