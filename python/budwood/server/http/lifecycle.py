"""uvicorn, with a shutdown that lets every request finish and still cannot hang."""

import asyncio
import logging
import socket
import sys
import time
from collections.abc import Callable
from types import FrameType

import uvicorn

from budwood.server.encoders import ServedEncoders
from budwood.server.http.app import create_app
from budwood.server.http.settings import HttpSettings
from budwood.server.model import ServedModel

READER_GRACE_SECONDS = 10.0  # at shutdown, from the last token to dropping the clients that do not read

_KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep an idle connection


def _is_news(record: logging.LogRecord) -> bool:
    """Ignoring an offer of an upgrade is no fault."""
    return not str(record.msg).startswith(("Unsupported upgrade", "No supported WebSocket"))


class Server(uvicorn.Server):
    """The first signal stops new requests and finishes the others. A second drops them."""

    def __init__(
        self,
        model: ServedModel | None,
        settings: HttpSettings,
        on_ready: Callable[[], None],
        encoders: ServedEncoders | None = None,
    ) -> None:
        app, self._is_idle = create_app(model, encoders or ServedEncoders({}), settings)
        config = uvicorn.Config(
            app,
            http="h11",  # httptools refuses a request that offers an upgrade, as Java's client does
            lifespan="on",
            ws="none",
            log_level="warning",
            access_log=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        logging.getLogger("uvicorn.error").addFilter(_is_news)
        self._on_ready = on_ready
        self._impatient = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Begin to listen, and say so."""
        await super().startup(sockets)
        self._on_ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Note a signal. uvicorn would raise it again at the end, and so turn a clean stop into a failure."""
        self._impatient = self.should_exit
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Wait for the requests, then stop the engine."""
        if not self._is_idle():
            print("finishing the running requests; a second signal drops them", file=sys.stderr, flush=True)
        reaper = asyncio.create_task(self._drop_stragglers())
        try:
            await super().shutdown(sockets)
        finally:
            reaper.cancel()

    async def _drop_stragglers(self) -> None:
        busy_at = time.monotonic()
        while not self._impatient and time.monotonic() - busy_at < READER_GRACE_SECONDS:
            await asyncio.sleep(0.05)
            if not self._is_idle():
                busy_at = time.monotonic()
        for connection in list(self.server_state.connections):
            connection.transport.abort()
