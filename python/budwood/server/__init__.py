"""Two front ends on the scheduler: an OpenAI-compatible server, and resumable batch jobs."""

from budwood.server.batch.job import BatchSummary, run_batch
from budwood.server.http.listener import serve

__all__ = ["BatchSummary", "run_batch", "serve"]
