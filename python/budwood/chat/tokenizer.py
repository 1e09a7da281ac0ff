"""What this package needs of a tokenizer. `budwood.models.Tokenizer` provides it."""

from typing import Protocol

from budwood.chat.templates import ChatTemplates, Span


class ChatTokenizer(Protocol):
    """Text to ids and back, with the model's chat templates."""

    templates: ChatTemplates
    eos_token_id: int | None
    end_token_ids: frozenset[int]

    @property
    def special_token_ids(self) -> frozenset[int]:
        """The tokens that are no part of a text."""

    def encode(self, text: str, special: bool = True) -> list[int]:
        """The ids of `text`. `special` adds the tokenizer's own tokens."""

    def encode_with_offsets(self, text: str, special: bool = True) -> tuple[list[int], list[Span]]:
        """The ids, and each one's span of characters."""

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds in the middle of a text."""
