"""What this package needs of a tokenizer. `budwood.models.Tokenizer` provides it."""

from typing import Protocol

from budwood.chat.templates import ChatTemplates


class ChatTokenizer(Protocol):
    """Text to ids and back, with the model's chat templates."""

    templates: ChatTemplates
    eos_token_id: int | None

    @property
    def stop_token_ids(self) -> frozenset[int]:
        """The tokens at which generation ends."""

    def encode(self, text: str, special: bool = True, *, limit: int | None = None) -> list[int]:
        """The ids of `text`, or more than `limit` of them."""

    def encode_prompt(self, rendered: str, *, limit: int | None = None) -> list[int]:
        """The ids of a rendered conversation."""

    def encode_after(self, before: str, text: str, *, limit: int | None = None) -> list[int]:
        """The ids with which a model would write `text` after the ids of `before`."""

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds in the middle of a text."""
