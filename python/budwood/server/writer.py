"""What a dialect supplies to answer a request, whole or as server-sent events."""

import hashlib
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol, Self, TypeAlias

from budwood.chat.replies.reply import ToolCall
from budwood.generation import Completion, Update
from budwood.server.errors import ApiError
from budwood.server.model import GenerationRequest, ServedModel

Json: TypeAlias = dict[str, Any]
Completions: TypeAlias = Mapping[int, Completion]  # by choice

# ASCII only: some clients also split a stream's lines at U+0085 and U+2028.
encode_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def event(value: Any) -> str:
    """One server-sent event."""
    return f"data: {encode_json(value)}\n\n"


def named_event(kind: str, **fields: Any) -> str:
    """A server-sent event with a name, which its data repeats as `type`."""
    return f"event: {kind}\n{event({'type': kind, **fields})}"


def arguments_text(call: ToolCall) -> str:
    """A call's arguments as the JSON text that OpenAI's APIs carry."""
    return json.dumps(call.arguments, ensure_ascii=False)


class GeneratingRequest(Protocol):
    """The body of a route that generates."""

    @classmethod
    def parse(cls, body: Any) -> Self:
        """Check parsed JSON."""

    def prepare(self, model: ServedModel) -> "ResponseWriter":
        """Render and tokenize the prompts, and return the writer that holds the request."""


class ResponseWriter(ABC):
    """Writes the response to one request.

    Attributes:
        key: The unique part of the response's ids.
        created: When the request came, in seconds since 1970.
        reports_cache: Whether usage tells of the prefix cache, whose hits depend on the schedule.
    """

    def __init__(self, request: GenerationRequest) -> None:
        self.request = request
        self.key = secrets.token_hex(12)
        self.created = int(time.time())
        self.reports_cache = True

    def make_repeatable(self, key: str) -> None:
        """Have the response depend on nothing but the request and this key."""
        self.key, self.created, self.reports_cache = key, 0, False

    def call_id(self, choice: int, index: int, prefix: str = "call") -> str:
        """The id of one of a choice's tool calls."""
        return f"{prefix}_{hashlib.sha256(f'{self.key} {choice} {index}'.encode()).hexdigest()[:24]}"

    def opening_events(self) -> str:
        """The start of a stream, before any token."""
        return ""

    @abstractmethod
    def whole(self, completions: Completions) -> Json:
        """The body of a response that is not streamed."""

    @abstractmethod
    def events(self, choice: int, update: Update) -> str:
        """What a stream says about one update; nothing while text is held back."""

    @abstractmethod
    def closing_events(self, completions: Completions) -> str:
        """The end of a stream."""

    @abstractmethod
    def error_event(self, error: ApiError) -> str:
        """The end of a stream that failed."""
