"""The scheduler on a thread of its own, and the hand-off of each step's results to the event loop.

The thread only steps. Tickets belong to the loop, so nothing here needs a lock, and since the thread never
waits for the loop, no client can hold up another.
"""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from budwood.errors import BudwoodError, QueueFullError
from budwood.generation import BatchScheduler, Completion, RequestId, Update
from budwood.server.http.metrics import Metrics
from budwood.server.openai.protocol import Order

_log = logging.getLogger("budwood.server")

_UPDATES_PER_TURN = 64  # a reader that has fallen behind catches up in turns with the others

_News = tuple[RequestId, Update | Exception]


class Ticket:
    """What has come of one order so far.

    Attributes:
        completions: The finished samples, by choice.
        error: Why the order failed, if it did.
        closed: Whether nothing more will come: it finished, failed or was cancelled.
    """

    def __init__(self, order: Order, ids: list[RequestId], arrived: float) -> None:
        self.order = order
        self.first_choices = {request_id: place * order.samples for place, request_id in enumerate(ids)}
        self.arrived = arrived
        self.begun = False
        self.completions: dict[int, Completion] = {}
        self.error: Exception | None = None
        self.closed = False
        self._updates: list[tuple[int, Update]] = []
        self._changed = asyncio.Event()

    def add(self, update: Update) -> None:
        """Take in an update. Only a stream is woken by it."""
        choice = self.first_choices[update.request_id] + update.index
        if update.completion:
            self.completions[choice] = update.completion
        if self.order.stream:
            self._updates.append((choice, update))
            self._changed.set()

    def close(self) -> None:
        """Wake the reader for the last time."""
        self.closed = True
        self._changed.set()

    async def updates(self) -> list[tuple[int, Update]]:
        """Wait for the next updates, each with its choice. An empty list means that it is closed."""
        if self._updates:
            await asyncio.sleep(0)
        elif not self.closed:
            self._changed.clear()
            await self._changed.wait()
        updates, self._updates = self._updates[:_UPDATES_PER_TURN], self._updates[_UPDATES_PER_TURN:]
        return updates


class Engine:
    """Runs orders on a scheduler. Its methods are for the event loop."""

    def __init__(self, scheduler: BatchScheduler, metrics: Metrics) -> None:
        self._scheduler = scheduler
        self._metrics = metrics
        self._tickets: dict[RequestId, Ticket] = {}
        # A request can be stepped before `submit` has heard its id, so each call under way keeps a backlog.
        self._backlogs: dict[object, list[_News]] = {}
        self._work = threading.Event()
        self._stopping = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Keep the thread stepping for the length of the block."""
        loop = asyncio.get_running_loop()
        thread = threading.Thread(target=self._run, args=(loop,), name="budwood-engine", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stopping = True
            self._work.set()
            thread.join()

    async def submit(self, read: Callable[[], Order]) -> Ticket:
        """Read an order and queue it, on a worker thread: tokenizing and compiling a schema take a while."""
        arrived, limits = time.perf_counter(), self._scheduler.limits
        if len(self._backlogs) >= limits.max_queued + limits.max_running:
            raise QueueFullError("too many requests are waiting to be read; send this one again shortly")
        call = object()
        self._backlogs[call] = []
        try:
            order, ids = await asyncio.to_thread(self._queue, read)
        finally:
            backlog = self._backlogs.pop(call)
        ticket = Ticket(order, ids, arrived)
        self._tickets.update(dict.fromkeys(ids, ticket))
        self._deliver([news for news in backlog if news[0] in ticket.first_choices])
        return ticket

    def close(self, ticket: Ticket) -> None:
        """End a ticket, and with it whatever work remains for it."""
        if not ticket.closed:
            for request_id in ticket.first_choices:
                self._scheduler.cancel(request_id)
                del self._tickets[request_id]
            ticket.close()

    def _queue(self, read: Callable[[], Order]) -> tuple[Order, list[RequestId]]:
        order = read()
        ids = order.submit(self._scheduler)
        self._work.set()
        return order, ids

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        scheduler = self._scheduler
        while not self._stopping:
            if scheduler.idle:
                self._work.wait()
                self._work.clear()
                continue
            try:
                news: list[_News] = [(update.request_id, update) for update in scheduler.step()]
            except Exception as error:  # not one request's failure, which the scheduler keeps to that request
                loop.call_soon_threadsafe(self._fail_all, error)
                time.sleep(0.1)  # for the loop to cancel them, or the same step would fail again and again
                continue
            scheduler.take_finished()  # the updates carry the same completions
            news += scheduler.take_failed().items()
            if news:
                loop.call_soon_threadsafe(self._deliver, news)

    def _deliver(self, news: list[_News]) -> None:
        for request_id, item in news:
            ticket = self._tickets.get(request_id)
            if ticket is None:
                for backlog in self._backlogs.values():
                    backlog.append((request_id, item))
            elif isinstance(item, Exception):
                self._fail(ticket, item)
            else:
                if not ticket.begun:
                    ticket.begun = True
                    self._metrics.first_token_seconds.observe(time.perf_counter() - ticket.arrived)
                ticket.add(item)
                if item.completion and len(ticket.completions) == ticket.order.choices:
                    self._metrics.request_seconds.observe(time.perf_counter() - ticket.arrived)
                    self.close(ticket)

    def _fail(self, ticket: Ticket, error: Exception) -> None:
        if not isinstance(error, BudwoodError):
            _log.error("a request failed", exc_info=error)
        ticket.error = error
        self.close(ticket)

    def _fail_all(self, error: Exception) -> None:
        for ticket in set(self._tickets.values()):
            self._fail(ticket, error)
