"""The engine loop as the event loop sees it. A request is cancelled if its client leaves.

The engine's thread never waits for the event loop, so no client can hold up another.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from budwood.errors import BudwoodError, QueueFullError
from budwood.generation.loop import RequestHandle
from budwood.server.errors import as_api_error
from budwood.server.http.metrics import Metrics
from budwood.server.http.transport import disconnection, error_response, json_response
from budwood.server.model import ServedModel
from budwood.server.writer import ResponseWriter

_log = logging.getLogger("budwood.server")

_UPDATES_PER_TURN = 64  # a reader that has fallen behind catches up in turns with the others
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class AsyncEngine:
    """Submits requests, and sends their answers. Its methods are for the event loop."""

    def __init__(self, model: ServedModel, metrics: Metrics) -> None:
        self._loop = model.loop
        self._metrics = metrics
        self._waiting: dict[RequestHandle, asyncio.Event] = {}
        self._preparing = 0

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Keep a thread stepping for the length of the block."""
        call_soon: Callable[..., Any] = asyncio.get_running_loop().call_soon_threadsafe
        with self._loop.in_background(partial(call_soon, self._wake)):
            yield

    async def respond(self, prepare: Callable[[], ResponseWriter]) -> ASGIApp:
        """Prepare a request and queue it, on a worker thread: tokenizing and compiling take a while."""
        arrived, limits = time.perf_counter(), self._loop.scheduler.limits
        if self._preparing >= limits.max_queued + limits.max_running:
            raise QueueFullError("too many requests are waiting to be read; send this one again shortly")
        self._preparing += 1
        try:
            writer, handle = await asyncio.to_thread(lambda: (writer := prepare(), writer.request.submit()))
        finally:
            self._preparing -= 1

        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            watcher = asyncio.create_task(self._cancel_on_disconnect(handle, receive))
            try:
                if writer.request.stream:
                    await self._stream(handle, writer, send)
                elif response := await self._whole(handle, writer, scope["path"]):
                    await response(scope, receive, send)
            finally:
                watcher.cancel()
                handle.cancel()
                self._waiting.pop(handle, None)
                self._metrics.observe(handle, arrived)
                usage = writer.request.usage(handle.completions)
                scope["summary"] = (  # for the request log
                    f"model={writer.request.target.name} prompt_tokens={usage['prompt_tokens']} "
                    f"completion_tokens={usage['completion_tokens']}"
                )
                if handle.error and not isinstance(handle.error, BudwoodError):
                    _log.error("a request failed", exc_info=handle.error)

        return answer

    async def _changed(self, handle: RequestHandle) -> None:
        """Wait until a request has news, or has ended."""
        if not handle.done:
            await self._waiting.setdefault(handle, asyncio.Event()).wait()

    def _wake(self, handles: Iterable[RequestHandle]) -> None:
        for handle in handles:
            if event := self._waiting.pop(handle, None):
                event.set()

    async def _cancel_on_disconnect(self, handle: RequestHandle, receive: Receive) -> None:
        await disconnection(receive)
        handle.cancel()
        self._wake([handle])

    async def _whole(self, handle: RequestHandle, writer: ResponseWriter, path: str) -> Response | None:
        while not handle.done:
            await self._changed(handle)
        if handle.error:
            return error_response(handle.error, path)
        if len(handle.completions) < writer.request.choices:
            return None  # no one is listening
        if writer.request.config.logprobs is None:
            return json_response(writer.whole(handle.completions))
        # Long prompts with their likeliest tokens run to megabytes, and the streams must not wait for that.
        return await asyncio.to_thread(lambda: json_response(writer.whole(handle.completions)))

    async def _stream(self, handle: RequestHandle, writer: ResponseWriter, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        if opening := writer.opening_events():
            await send({"type": "http.response.body", "body": opening.encode(), "more_body": True})
        # While `send` waits for a slow reader, updates gather in the handle, and then go out together.
        while True:
            done, updates = handle.done, handle.take(_UPDATES_PER_TURN)
            if text := "".join([writer.events(choice, update) for choice, update in updates]):
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
            if len(updates) == _UPDATES_PER_TURN:
                await asyncio.sleep(0)
            elif done:
                break
            elif not updates:
                await self._changed(handle)
        ending = ""
        if handle.error:
            ending = writer.error_event(as_api_error(handle.error))
        elif len(handle.completions) == writer.request.choices:
            ending = writer.closing_events(handle.completions)
        await send({"type": "http.response.body", "body": ending.encode()})
