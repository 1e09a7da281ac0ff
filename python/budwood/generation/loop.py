"""The loop that steps a scheduler for `LLM`, `generate`, the server and batch jobs."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import cast

from budwood.errors import StateError
from budwood.generation.batch_scheduler import BatchScheduler
from budwood.generation.config import ChatPrompt, GenerateConfig, Prompt
from budwood.generation.engine.interrupts import DeferredInterrupt
from budwood.generation.engine.request import Request
from budwood.generation.engine.runner import BoundAdapter
from budwood.generation.results import Completion, RequestId, Update


class RequestHandle:
    """The results of one `EngineLoop.submit` so far. Sample s of prompt p is its choice p * n + s.

    Attributes:
        completions: The finished samples, by choice.
        error: Why it failed, if it did. One prompt's failure cancels the others.
        done: Whether nothing more will come: it finished, failed or was cancelled.
        submitted: The `time.perf_counter()` at which it was queued.
        first_update: That of its first update, if there has been one.
    """

    def __init__(self, loop: "EngineLoop", requests: Sequence[Request], stream: bool) -> None:
        self.completions: dict[int, Completion] = {}
        self.error: Exception | None = None
        self.done = not requests
        self.submitted = time.perf_counter()
        self.first_update: float | None = None
        self._loop = loop
        self._stream = stream
        self._first_choices = {r.id: place * len(r.samples) for place, r in enumerate(requests)}
        self._choices = sum(len(request.samples) for request in requests)
        self._updates: deque[tuple[int, Update]] = deque()

    def take(self, most: int | None = None) -> list[tuple[int, Update]]:
        """A stream's oldest unread updates, each with its choice. It does not wait."""
        count = len(self._updates) if most is None else min(most, len(self._updates))
        return [self._updates.popleft() for _ in range(count)]

    def cancel(self) -> None:
        """Stop whatever work remains."""
        with DeferredInterrupt():
            for request_id in self._first_choices:
                if self._loop._handles.pop(request_id, None):
                    self._loop.scheduler.cancel(request_id)
            self.done = True

    def result(self) -> list[Completion]:
        """Step the loop until every choice has finished, and return them in order."""
        deque(self._read(), maxlen=0)
        return [self.completions[choice] for choice in sorted(self.completions)]

    def updates(self) -> Generator[Update, None, None]:
        """Step the loop as a stream is read. Closing or dropping the generator cancels the work."""
        updates = self._read()
        next(updates)  # its only None; a generator that has not started would run no `finally`
        return cast("Generator[Update, None, None]", updates)

    def _read(self) -> Generator[Update | None, None, None]:
        try:
            yield None
            while not self.done or self._updates:
                if self._updates:
                    yield self._updates.popleft()[1]
                else:
                    self._loop.step(lambda: self.done or bool(self._updates))
        finally:
            self.cancel()
        if self.error:
            raise self.error

    def _add(self, update: Update) -> None:
        choice = self._first_choices[update.request_id] + update.index
        self.first_update = self.first_update or time.perf_counter()
        if self._stream:
            self._updates.append((choice, update))
        if update.completion:
            self.completions[choice] = update.completion
            if len(self.completions) == self._choices:
                self.cancel()


class EngineLoop:
    """Steps a scheduler, and routes what each step yields to request handles. Any thread may use it.

    It needs no thread of its own: whichever caller waits for a handle runs the next step, for all of them.
    """

    def __init__(self, scheduler: BatchScheduler) -> None:
        self.scheduler = scheduler
        self._handles: dict[RequestId, RequestHandle] = {}
        self._stepping_thread: int | None = None
        self._step_ended = threading.Condition()  # guards `_stepping_thread`
        self._submitted = threading.Event()

    def submit(
        self,
        prompts: Iterable[tuple[Prompt | ChatPrompt, str | BoundAdapter | None]],
        config: GenerateConfig | None,
        *,
        stream: bool,
    ) -> RequestHandle:
        """Check the prompts, each with its adapter or that one's name, and queue all of them or none."""
        make = self.scheduler.inputs.make_request
        return self.add([make(prompt, config, adapter, stream) for prompt, adapter in prompts], stream=stream)

    def add(self, requests: Sequence[Request], *, stream: bool) -> RequestHandle:
        """Queue all of these requests from the scheduler's `inputs`, or none."""
        handle = RequestHandle(self, requests, stream)
        try:
            with DeferredInterrupt():
                self._handles.update((request.id, handle) for request in requests)
                self.scheduler.add_requests(requests)
        except BaseException:
            handle.cancel()
            raise
        self._submitted.set()
        return handle

    @contextmanager
    def in_background(self, on_step: Callable[[list[RequestHandle]], None]) -> Iterator[None]:
        """Step on a new thread for the length of the block. It calls `on_step` with the changed handles."""
        stopping = threading.Event()

        def run() -> None:
            while not stopping.is_set():
                if self.scheduler.idle:
                    self._submitted.wait()
                    self._submitted.clear()
                elif changed := self.step():
                    on_step(changed)

        thread = threading.Thread(target=run, name="budwood-engine", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopping.set()
            self._submitted.set()
            thread.join()

    def step(self, ready: Callable[[], bool] = lambda: False) -> list[RequestHandle]:
        """Step once no other thread does, unless `ready` is true by then. Returns the changed handles."""
        thread = threading.get_ident()
        if self._stepping_thread == thread:
            raise StateError("an LLM cannot be used from inside one of its own steps; make a second LLM")
        if self._stepping_thread:
            with self._step_ended:
                self._step_ended.wait_for(lambda: not self._stepping_thread or ready())
        with DeferredInterrupt():
            with self._step_ended:
                if self._stepping_thread or ready():
                    return []
                self._stepping_thread = thread
            try:
                return self._step()
            finally:
                with self._step_ended:
                    self._stepping_thread = None
                    self._step_ended.notify_all()

    def _step(self) -> list[RequestHandle]:
        try:
            updates = self.scheduler.step()
            errors = self.scheduler.take_failed()
        except Exception as error:  # no one request's fault, so the next step would only fail again
            updates, errors = [], dict.fromkeys(list(self._handles), error)
        self.scheduler.take_finished()  # the last updates carry the same completions
        changed: dict[RequestHandle, None] = {}
        for update in updates:
            if handle := self._handles.get(update.request_id):
                handle._add(update)
                changed[handle] = None
        for request_id, failure in errors.items():
            if handle := self._handles.get(request_id):
                handle.error = failure
                handle.cancel()
                changed[handle] = None
        return list(changed)
