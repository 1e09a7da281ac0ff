"""Encoders as the event loop sees them: the texts of waiting requests share each pass."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from starlette.types import ASGIApp, Receive, Scope, Send

from budwood.encoding.pipeline import PASS_TOKENS, Rows
from budwood.errors import QueueFullError
from budwood.models.pooling import TextTokens
from budwood.server import limits
from budwood.server.encoders import EncodingRequest
from budwood.server.http.metrics import Metrics
from budwood.server.http.transport import disconnection, json_response


@dataclass(eq=False)
class _Job:
    request: EncodingRequest
    rows: Rows
    done: asyncio.Future[None] = field(default_factory=asyncio.Future)
    taken: int = 0  # of its texts


class EncoderQueue:
    """Runs one pass at a time, on a worker thread. Its methods are for the event loop.

    Requests give a text each in turn, so a short one never waits for the whole of a long one.
    """

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._jobs: deque[_Job] = deque()
        self._admitted = 0
        self._worker: asyncio.Task[None] | None = None

    @property
    def idle(self) -> bool:
        """Whether no request is being read or computed."""
        return not self._admitted

    def respond(self, prepare: Callable[[], EncodingRequest]) -> ASGIApp:
        """Prepare a request on a worker thread, and answer it. It is dropped if its client leaves."""

        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            if self._admitted >= limits.MAX_ENCODER_REQUESTS:
                raise QueueFullError("too many requests are waiting; send this one again shortly")
            self._admitted += 1
            try:
                request = await asyncio.to_thread(prepare)
                tokens = sum(len(text.ids) for text in request.texts)
                scope["summary"] = f"model={request.target.name} prompt_tokens={tokens}"
                if (rows := await self._compute(request, receive)) is None:
                    return
                response = await asyncio.to_thread(lambda: json_response(request.respond(rows)))
            finally:
                self._admitted -= 1
            await response(scope, receive, send)

        return answer

    async def _compute(self, request: EncodingRequest, receive: Receive) -> Rows | None:
        job = _Job(request, np.empty((len(request.texts), request.target.pipeline.width), np.float32))
        self._jobs.append(job)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        left = asyncio.ensure_future(disconnection(receive))
        try:
            await asyncio.wait([job.done, left], return_when=asyncio.FIRST_COMPLETED)
            if not job.done.done():
                return None
            job.done.result()
            return job.rows
        finally:
            left.cancel()
            job.done.cancel()

    async def _work(self) -> None:
        while places := self._next_pass():
            target, texts = places[0][0].request.target, [job.request.texts[index] for job, index in places]
            try:
                rows = await asyncio.to_thread(target.encoder._run, target.pipeline, texts)
            except Exception as error:
                for job, _ in places:
                    if not job.done.done():
                        job.done.set_exception(error)
                continue
            self._count(texts)
            for (job, index), row in zip(places, rows, strict=True):
                job.rows[index] = row
                if index == len(job.rows) - 1 and not job.done.done():
                    job.done.set_result(None)

    def _next_pass(self) -> list[tuple[_Job, int]]:
        """Texts for the model of the first job in line. Those who gave some go to the back."""
        live = [job for job in self._jobs if not job.done.done()]
        turns = deque(job for job in live if job.request.target is live[0].request.target)
        places: list[tuple[_Job, int]] = []
        tokens = 0
        while turns:
            tokens += len(turns[0].request.texts[turns[0].taken].ids)
            if places and tokens > PASS_TOKENS:
                break
            job = turns.popleft()
            places.append((job, job.taken))
            job.taken += 1
            if job.taken < len(job.rows):
                turns.append(job)
        served = {job for job, _ in places}
        self._jobs = deque(job for job in sorted(live, key=served.__contains__) if job.taken < len(job.rows))
        return places

    def _count(self, texts: list[TextTokens]) -> None:
        counters = self._metrics.encoder
        counters["passes"].inc()
        counters["texts"].inc(len(texts))
        counters["tokens"].inc(sum(len(text.ids) for text in texts))
        counters["truncated_texts"].inc(sum(text.cut for text in texts))
