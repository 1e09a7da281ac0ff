"""Letting any number of callers, on any threads, wait for their own requests on one scheduler."""

import threading
from collections import deque
from collections.abc import Generator, Iterable
from typing import TypeAlias, cast

from budwood.errors import StateError
from budwood.generation.config import GenerateConfig
from budwood.generation.engine.intake import Prompt
from budwood.generation.engine.interrupts import DeferredInterrupt
from budwood.generation.engine.scheduler import BatchScheduler
from budwood.generation.results import RequestId, Update

_Mailbox: TypeAlias = deque[Update | Exception]
_Prompts: TypeAlias = Iterable[tuple[Prompt, str | None]]  # each with its adapter


class SharedScheduler:
    """There is no engine thread: whichever caller is waiting runs the next step, for all of them."""

    def __init__(self, scheduler: BatchScheduler) -> None:
        self.scheduler = scheduler
        self._mailboxes: dict[RequestId, _Mailbox] = {}
        self._stepper: int | None = None  # the thread that is running a step
        self._waiters = 0
        self._lock = threading.RLock()  # guards the three above
        self._step_ended = threading.Condition(self._lock)

    def run(self, prompts: _Prompts, config: GenerateConfig, stream: bool) -> Generator[Update, None, None]:
        """Submit the prompts now, and yield their updates.

        Closing or dropping the generator, or any exception inside it, cancels what is unfinished.
        """
        updates = self._run(prompts, config, stream)
        next(updates)  # its only None; a generator that has not started would run no `finally`
        return cast("Generator[Update, None, None]", updates)

    def _run(
        self, prompts: _Prompts, config: GenerateConfig, stream: bool
    ) -> Generator[Update | None, None, None]:
        requests: list[RequestId] = []
        mailbox: _Mailbox = deque()
        try:
            for prompt, adapter in prompts:
                with DeferredInterrupt(), self._lock:
                    requests.append(self.scheduler.submit(prompt, config, adapter=adapter, stream=stream))
                    self._mailboxes[requests[-1]] = mailbox
            yield None
            unfinished = len(requests) * (config.n or 1)
            while unfinished:
                while not mailbox:
                    if self._stepper:
                        self._wait(mailbox)
                    self._step(mailbox)
                news = mailbox.popleft()
                if isinstance(news, Exception):
                    raise news
                unfinished -= news.completion is not None
                yield news
        finally:
            with DeferredInterrupt():
                for request in requests:
                    self.scheduler.cancel(request)
                    self._mailboxes.pop(request, None)

    def _wait(self, mailbox: _Mailbox) -> None:
        if self._stepper == threading.get_ident():
            raise StateError("an LLM cannot be used from inside one of its own steps; make a second LLM")
        with self._lock:
            self._waiters += 1
            try:
                self._step_ended.wait_for(lambda: mailbox or not self._stepper)
            finally:
                self._waiters -= 1

    def _step(self, mailbox: _Mailbox) -> None:
        with DeferredInterrupt():
            with self._lock:
                if mailbox or self._stepper:
                    return
                self._stepper = threading.get_ident()
            updates: list[Update] = []
            try:
                updates = self.scheduler.step()
            finally:
                with self._lock:
                    self._stepper = None
                    if self._waiters:
                        self._step_ended.notify_all()
                    self._deliver(updates)

    def _deliver(self, updates: list[Update]) -> None:
        for update in updates:
            self._mailboxes.get(update.request_id, deque()).append(update)
        for request, error in self.scheduler.take_failed().items():
            self._mailboxes.get(request, deque()).append(error)
        if updates:
            self.scheduler.take_finished()  # their last updates have carried them
