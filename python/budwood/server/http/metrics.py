"""What GET /metrics reports. The scheduler's counters are read at each scrape, so a token costs nothing."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from budwood.generation import BatchScheduler
from budwood.generation.loop import RequestHandle

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    """One server's metrics, in a registry of their own."""

    def __init__(self, scheduler: BatchScheduler | None) -> None:
        self._scheduler = scheduler
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self.responses = Counter(
            "budwood_http_responses", "Responses, by status.", ["status"], registry=self._registry
        )
        self.encoder = {
            name: Counter(f"budwood_encoder_{name}", meaning, registry=self._registry)
            for name, meaning in (
                ("passes", "Passes through an encoder."),
                ("texts", "Texts and pairs that encoders have read."),
                ("tokens", "Their tokens."),
                ("truncated_texts", "Those that were cut to a model's limit."),
            )
        }
        self._first_token = self._histogram("time_to_first_token", "to its first token")
        self._duration = self._histogram("request_duration", "to its last token")

    def observe(self, handle: RequestHandle, arrived: float) -> None:
        """Record the times of a request that has ended, from the `time.perf_counter()` of its arrival."""
        preparing, completions = handle.submitted - arrived, list(handle.completions.values())
        if completions:
            self._first_token.observe(preparing + min(each.first_token_seconds for each in completions))
            self._duration.observe(preparing + max(each.seconds for each in completions))
        elif handle.first_update:
            self._first_token.observe(handle.first_update - arrived)

    def render(self) -> bytes:
        """Everything, in Prometheus's text format."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """The scheduler's part, which the registry asks for."""
        if self._scheduler is None:
            return
        stats = self._scheduler.stats()
        for name, value, meaning in (
            ("prompt_tokens", stats.prompt_tokens, "Tokens in the prompts that have started."),
            ("prefix_cache_hit_tokens", stats.cached_tokens, "Prompt tokens that the prefix cache held."),
            ("generated_tokens", stats.generated_tokens, "New tokens."),
            ("requests_finished", stats.finished, "Prompts that were answered."),
            ("requests_failed", stats.failed, "Prompts that failed after they were queued."),
            ("requests_cancelled", stats.cancelled, "Prompts that were dropped, as when a client leaves."),
            ("preemptions", stats.preemptions, "Sequences that gave up their pages, to be recomputed."),
            ("steps", stats.steps, "Passes through the model."),
            ("speculation_proposed_tokens", stats.speculation.proposed, "Draft tokens."),
            ("speculation_accepted_tokens", stats.speculation.accepted, "Draft tokens that were right."),
        ):
            yield CounterMetricFamily(f"budwood_{name}", meaning, value)
        for name, value, meaning in (
            ("requests_queued", stats.queued, "Prompts that wait for their first step."),
            ("requests_running", stats.active, "Prompts that have started and not ended."),
            ("kv_pages", stats.kv_pages, "Pages in the KV cache."),
            ("kv_pages_used", stats.kv_pages_used, "Pages that sequences hold."),
            ("kv_pages_cached", stats.kv_pages_cached, "Pages that only the prefix cache holds."),
        ):
            yield GaugeMetricFamily(f"budwood_{name}", meaning, value)

    def _histogram(self, name: str, span: str) -> Histogram:
        meaning = f"From a request's arrival {span}."
        return Histogram(f"budwood_{name}_seconds", meaning, buckets=_SECONDS, registry=self._registry)
