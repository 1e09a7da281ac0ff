"""Letting any number of callers, on any threads, wait for their own requests on one scheduler."""

import threading
from collections import deque
from collections.abc import Generator, Iterable
from typing import TypeAlias

from budwood.errors import StateError
from budwood.generation.config import GenerateConfig
from budwood.generation.intake import Prompt
from budwood.generation.interrupts import DeferredInterrupt
from budwood.generation.results import RequestId, Update
from budwood.generation.scheduler import BatchScheduler

_Mailbox: TypeAlias = deque[Update | Exception]


class Call:
    """One caller's requests, and the news of them that it has yet to read."""

    def __init__(self, samples_each: int, streaming: bool) -> None:
        self.requests: list[RequestId] = []
        self.mailbox: _Mailbox = deque()
        self.samples_each = samples_each
        self.streaming = streaming


class SharedScheduler:
    """There is no engine thread: whichever caller is waiting runs the next step, for all of them."""

    def __init__(self, scheduler: BatchScheduler) -> None:
        self.scheduler = scheduler
        self._calls: dict[RequestId, Call] = {}
        self._turn = threading.Condition()  # guards the calls and `_stepper`
        self._stepper: int | None = None  # the thread that is running a step

    def run(
        self, prompts: Iterable[tuple[Prompt, str | None]], config: GenerateConfig, streaming: bool
    ) -> Generator[Update, None, None]:
        """Submit the (prompt, adapter) pairs now, and yield their updates: the last only, unless streaming.

        Closing or dropping the generator, or any exception inside it, cancels what is unfinished.
        """
        updates = self._run(prompts, config, Call(config.n or 1, streaming))
        next(updates)
        return updates  # type: ignore[return-value]  # its only None is behind it

    def _run(
        self, prompts: Iterable[tuple[Prompt, str | None]], config: GenerateConfig, call: Call
    ) -> Generator[Update | None, None, None]:
        try:
            for prompt, adapter in prompts:
                with DeferredInterrupt(), self._turn:
                    call.requests.append(self.scheduler.submit(prompt, config, adapter=adapter))
                    self._calls[call.requests[-1]] = call
            yield None
            unfinished = len(call.requests) * call.samples_each
            while unfinished:
                while not call.mailbox:
                    self._step_or_wait(call)
                news = call.mailbox.popleft()
                if isinstance(news, Exception):
                    raise news
                unfinished -= news.completion is not None
                yield news
        finally:
            with DeferredInterrupt():
                for request in call.requests:
                    self.scheduler.cancel(request)
                    self._calls.pop(request, None)

    def _step_or_wait(self, call: Call) -> None:
        if self._stepper == threading.get_ident():
            raise StateError("an LLM cannot be used from inside one of its own steps; make a second LLM")
        with self._turn:
            self._turn.wait_for(lambda: call.mailbox or self._stepper is None)
        with DeferredInterrupt():
            with self._turn:
                if call.mailbox or self._stepper is not None:
                    return
                self._stepper = threading.get_ident()
            updates: list[Update] = []
            try:
                updates = self.scheduler.step()
            finally:
                with self._turn:
                    self._stepper = None
                    self._turn.notify_all()
                    self._deliver(updates)

    def _deliver(self, updates: list[Update]) -> None:
        for update in updates:
            call = self._calls.get(update.request_id)
            if call and (call.streaming or update.completion):
                call.mailbox.append(update)
        for request, error in self.scheduler.take_failed().items():
            if call := self._calls.get(request):
                call.mailbox.append(error)
        self.scheduler.take_finished()  # their last updates have carried them
