"""JSON over HTTP: bounded bodies, responses and errors."""

import asyncio
from collections.abc import Mapping
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive

from budwood.server import anthropic, limits
from budwood.server.errors import ApiError, as_api_error
from budwood.server.writer import encode_json

_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """A JSON body."""
    return Response(encode_json(value), status, headers, "application/json")


def error_response(cause: BaseException, path: str, headers: Mapping[str, str] | None = None) -> Response:
    """An error as the clients of the route at `path` expect it."""
    error = as_api_error(cause)
    headers = headers or _ERROR_HEADERS.get(error.status)
    body = anthropic.error_body(error) if path.startswith(anthropic.PATH) else {"error": error.to_dict()}
    return json_response(body, error.status, headers)


async def read_body(request: Request) -> bytes:
    """The body. One that is too large is refused as soon as that shows."""
    too_large = f"the body is larger than the limit of {limits.MAX_BODY_BYTES:,} bytes"
    if int(request.headers.get("content-length", 0)) > limits.MAX_BODY_BYTES:
        raise ApiError(too_large, code="limit_exceeded", status=413)
    body = bytearray()
    try:
        async with asyncio.timeout(limits.MAX_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limits.MAX_BODY_BYTES:
                    raise ApiError(too_large, code="limit_exceeded", status=413)
    except TimeoutError:
        raise ApiError(f"the body did not arrive in {limits.MAX_BODY_SECONDS} seconds", status=408) from None
    except ClientDisconnect:
        raise ApiError("the connection closed before the body ended") from None
    return bytes(body)


async def disconnection(receive: Receive) -> None:
    """Wait until the client leaves."""
    while (await receive())["type"] != "http.disconnect":
        pass
