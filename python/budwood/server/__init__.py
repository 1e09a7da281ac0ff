"""Two front ends on the engine loop: an HTTP server, and resumable batch jobs.

A dialect such as `openai` checks a body against its schema, turns it into the `GenerationRequest` of
`model.py`, and supplies the `ResponseWriter` for the answer. `http` and `batch` run those requests.
"""

from budwood.server.batch.coordinator import BatchSummary
from budwood.server.batch.job import run_batch
from budwood.server.http.listener import serve

__all__ = ["BatchSummary", "run_batch", "serve"]
