"""The parts of a reply."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from budwood.chat.messages import Message


@dataclass(frozen=True)
class ToolCall:
    """A tool's name, and the arguments that the model gives it."""

    name: str
    arguments: dict[str, Any]


@dataclass(slots=True)
class Reply:
    """A whole reply, or what one piece of its text adds.

    Attributes:
        content: What the model says to the user; None if nothing.
        reasoning: The thought before that, without its marks; None if there is none.
        tool_calls: The complete calls, in order.
    """

    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)

    @classmethod
    def join(cls, pieces: Sequence["Reply"]) -> Self:
        """What these pieces say together."""
        return cls(
            "".join([piece.content or "" for piece in pieces]) or None,
            "".join([piece.reasoning or "" for piece in pieces]) or None,
            [call for piece in pieces for call in piece.tool_calls],
        )

    def to_message(self) -> Message:
        """The assistant's turn, to append to a conversation."""
        message: Message = {"role": "assistant", "content": self.content or ""}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"type": "function", "function": dict(vars(call))} for call in self.tool_calls
            ]
        return message
