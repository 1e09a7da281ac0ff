"""What happens around every route: the API key is checked, and the response is counted."""

import hmac

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from budwood.server.errors import ApiError
from budwood.server.http.metrics import Metrics
from budwood.server.http.transport import error_response


class AccessMiddleware:
    """Asks for the API key everywhere but at /health, and counts responses."""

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
        return await app(scope, receive, counting_send)

    def _admits(self, scope: Scope) -> bool:
        if self._key is None or scope["path"] == "/health":
            return True
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(key.strip(), self._key)
