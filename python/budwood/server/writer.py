"""What a dialect supplies to answer a request, whole or as server-sent events."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, TypeAlias

from budwood.generation import Completion, Update
from budwood.server.errors import ApiError
from budwood.server.model import GenerationRequest

Json: TypeAlias = dict[str, Any]
Completions: TypeAlias = Mapping[int, Completion]  # by choice

# ASCII only: some clients also split a stream's lines at U+0085 and U+2028.
encode_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def event(value: Any) -> str:
    """One server-sent event."""
    return f"data: {encode_json(value)}\n\n"


class ResponseWriter(ABC):
    """Writes the response to one request.

    Attributes:
        key: The unique part of the response's ids.
        created: When the request came, in seconds since 1970.
    """

    def __init__(self, request: GenerationRequest) -> None:
        self.request = request
        self.key = secrets.token_hex(12)
        self.created = int(time.time())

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
