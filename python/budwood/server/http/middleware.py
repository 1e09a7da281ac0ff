"""What happens around every route: the API key is checked, and the response is counted and logged."""

import hmac
import sys
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from budwood.server.errors import ApiError
from budwood.server.http.metrics import Metrics
from budwood.server.http.settings import HttpSettings
from budwood.server.http.transport import error_response
from budwood.terminal import printable


class AccessMiddleware:
    """Asks for the API key everywhere but at /health, and counts responses."""

    def __init__(self, app: ASGIApp, settings: HttpSettings, metrics: Metrics) -> None:
        self._app = app
        self._key = None if settings.api_key is None else settings.api_key.encode()
        self._logs = settings.log_requests
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass a request on, or refuse it before its body is read."""
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        started, status = time.perf_counter(), "-"

        async def counting_send(message: Message) -> None:
            nonlocal status
            if "status" in message:
                status = message["status"]
                self._metrics.responses.labels(message["status"]).inc()
            await send(message)

        app = self._app
        if not self._admits(scope):
            problem = "the API key is missing or wrong; send it in the header `Authorization: Bearer KEY`"
            app = error_response(ApiError(problem, code="invalid_api_key", status=401), scope["path"])
        try:
            return await app(scope, receive, counting_send)
        finally:
            if self._logs:
                client, seconds = (scope.get("client") or "-")[0], time.perf_counter() - started
                line = (
                    f"{client} {scope['method']} {scope['path'][:200]} {status} {seconds:.3f}s "
                    f"{scope.get('summary', '')}"
                )
                print(
                    time.strftime("%Y-%m-%dT%H:%M:%S"), printable(line.rstrip()), file=sys.stderr, flush=True
                )

    def _admits(self, scope: Scope) -> bool:
        if self._key is None or scope["path"] == "/health":
            return True
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        keys = (token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
        return any(hmac.compare_digest(key.strip(), self._key) for key in keys)
