"""Errors in the shape, and with the status codes, of the OpenAI API."""

import json
from typing import Any

from budwood.chat.messages import MessageError
from budwood.errors import BudwoodError, OutOfMemoryError, QueueFullError
from budwood.wording import shorten

_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_SHOWN_CHARACTERS = 80


class ApiError(BudwoodError, ValueError):
    """A refusal or failure, as a client sees it. `param` names the field at fault."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.status = status

    def to_dict(self) -> dict[str, Any]:
        """The value of a response's `error`."""
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"message": str(self), "type": kind, "param": self.param, "code": self.code}


def as_api_error(error: BaseException) -> ApiError:
    """What to tell a client. The text of an unforeseen error stays in the server's log."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, MessageError):
        return ApiError(str(error), error.path, "unsupported_value" if error.unsupported else "invalid_value")
    if isinstance(error, QueueFullError):
        return ApiError(str(error), code="rate_limit_exceeded", status=429)
    if isinstance(error, OutOfMemoryError):
        return ApiError(str(error), code="out_of_memory", status=503)
    if isinstance(error, BudwoodError):
        return ApiError(str(error), status=400 if isinstance(error, ValueError | TypeError) else 500)
    return ApiError("the server failed on this request; its log has the details", status=500)


def invalid(param: str, expected: str, value: Any) -> ApiError:
    """The error for a value that is not what its field holds."""
    message = f"{param or 'a request'} must be {expected}, not {shown(value)}"
    return ApiError(message, param or None, "invalid_value")


def too_many(param: str, count: int, things: str, limit: int) -> ApiError:
    """The error for a field that exceeds one of the limits."""
    return ApiError(f"{param} has {count:,} {things}, and the limit is {limit:,}", param, "limit_exceeded")


def shown(value: Any) -> str:
    """A client's value as JSON, cut short."""
    text = json.dumps(value[:_SHOWN_CHARACTERS] if isinstance(value, str | list) else value)
    return shorten(text, _SHOWN_CHARACTERS)
