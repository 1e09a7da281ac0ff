"""HTTP for the routes: the API key, bounded bodies, errors, and replies that notice a client leaving."""

import asyncio
import hmac
from collections.abc import Mapping
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from budwood.io.text import detect_encoding, parse_json
from budwood.server.http.engine import Engine, Ticket
from budwood.server.http.metrics import Metrics
from budwood.server.openai import limits
from budwood.server.openai.errors import ApiError, as_api_error
from budwood.server.openai.responses import Answer, encode_json, event

_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """A JSON body."""
    return Response(encode_json(value), status, headers, "application/json")


def error_response(cause: BaseException, headers: Mapping[str, str] | None = None) -> Response:
    """An error as OpenAI's clients expect it."""
    error = as_api_error(cause)
    return json_response(
        {"error": error.to_dict()}, error.status, headers or _ERROR_HEADERS.get(error.status)
    )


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


def parse_body(body: bytes) -> Any:
    """The JSON in a body, whatever its content type says: curl's default is a form."""
    encoding, mark_length = detect_encoding(body)
    try:
        return parse_json(body[mark_length:].decode(encoding), "the body")
    except UnicodeDecodeError as error:
        raise ApiError(f"the body is not {encoding.upper()} at byte {error.start}; send UTF-8") from None


class Gate:
    """Middleware that asks for the API key everywhere but at /health, and counts responses."""

    def __init__(self, app: ASGIApp, api_key: str | None, metrics: Metrics) -> None:
        self._app = app
        self._key = None if api_key is None else api_key.encode()
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass a request on, or refuse it before its body is read."""
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def counting_send(message: Message) -> None:
            if "status" in message:
                self._metrics.responses.labels(message["status"]).inc()
            await send(message)

        app = self._app
        if not self._admits(scope):
            problem = "the API key is missing or wrong; send it in the header `Authorization: Bearer KEY`"
            app = error_response(ApiError(problem, code="invalid_api_key", status=401))
        try:
            return await app(scope, receive, counting_send)
        except Exception:
            self._metrics.responses.labels(500).inc()  # which is sent from outside all middleware
            raise

    def _admits(self, scope: Scope) -> bool:
        if self._key is None or scope["path"] == "/health":
            return True
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(key.strip(), self._key)


class Reply(Response):
    """The response to an order that is under way. The order is cancelled if the client leaves."""

    def __init__(self, engine: Engine, ticket: Ticket, answer: Answer) -> None:
        super().__init__()
        self._engine = engine
        self._ticket = ticket
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Send the answer as it comes, or once it is whole."""
        watcher = asyncio.create_task(self._close_on_disconnect(receive))
        try:
            if self._ticket.order.stream:
                await self._stream(send)
            elif response := await self._whole():
                await response(scope, receive, send)
        finally:
            watcher.cancel()
            self._engine.close(self._ticket)

    async def _close_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._engine.close(self._ticket)

    async def _whole(self) -> Response | None:
        ticket = self._ticket
        await ticket.updates()
        if ticket.error:
            return error_response(ticket.error)
        if len(ticket.completions) < ticket.order.choices:
            return None  # no one is listening
        if ticket.order.config.logprobs is None:
            return json_response(self._answer.whole(ticket.completions))
        # Long prompts with their likeliest tokens run to megabytes, and the streams must not wait for that.
        return await asyncio.to_thread(lambda: json_response(self._answer.whole(ticket.completions)))

    async def _stream(self, send: Send) -> None:
        ticket, answer = self._ticket, self._answer
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        # While `send` waits for a slow reader, updates gather in the ticket, and then go out together.
        while updates := await ticket.updates():
            if text := "".join([answer.events(choice, update) for choice, update in updates]):
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
        if ticket.error:
            ending = event({"error": as_api_error(ticket.error).to_dict()})
        else:
            ending = answer.closing_events(ticket.completions)
        await send({"type": "http.response.body", "body": ending.encode()})
