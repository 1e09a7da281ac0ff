"""An objective's losses, summed over micro-batches and ranks."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from budwood.errors import RewardError
from budwood.mpi import Ranks
from budwood.progress import ProgressDisplay
from budwood.tensors import no_grad
from budwood.training.data.corpus import Corpus
from budwood.training.data.steps import Shard, Steps
from budwood.training.loop.signals import StopRequests
from budwood.training.objectives.base import Metrics, Objective, Series

_STATISTICS: dict[str, Callable[[Sequence[float]], float]] = {
    "mean": statistics.fmean,
    "min": min,
    "max": max,
    "std": lambda values: statistics.stdev(values) if len(values) > 1 else 0.0,
}


@dataclass
class Totals:
    """The sums of a step, or of an evaluation."""

    loss: float = 0.0
    count: int = 0
    tokens: int = 0
    skipped: int = 0
    signal: int = 0  # if any rank was asked to stop, the work was abandoned
    metrics: dict[str, tuple[float, float]] = field(default_factory=dict)
    series: dict[str, Series] = field(default_factory=dict)
    samples: list[dict[str, Any]] = field(default_factory=list)
    failure: RewardError | None = None  # held until the ranks meet, so that all of them stop in step

    def add(self, objective: Objective[Any], shard: Shard[Any], step: int, stop: StopRequests | None) -> None:
        """Run a shard, and backpropagate what has a gradient. It leaves off when asked to stop."""
        self.skipped += shard.skipped
        try:
            for loss in objective.losses(shard, step):
                if loss.total.requires_grad:
                    loss.total.backward()
                self.loss += loss.total.item()
                self.count += loss.count
                self.tokens += loss.tokens
                self.samples += loss.samples
                self._add_metrics(loss.metrics, loss.series)
                if stop and stop.received:
                    break
        except RewardError as error:
            self.failure = error
        self.signal = stop.received if stop else 0

    def over(self, ranks: Ranks) -> "Totals":
        """Every rank's together."""
        each = ranks.all_gather(self)
        if failure := next(filter(None, (one.failure for one in (self, *each))), None):
            raise failure
        sums: dict[str, Any] = {
            name: sum(getattr(one, name) for one in each) for name in ("loss", "count", "tokens", "skipped")
        }
        totals = Totals(**sums, signal=max(one.signal for one in each))
        for one in each:
            totals._add_metrics(one.metrics, one.series)
            totals.samples += one.samples
        return totals

    @property
    def mean_loss(self) -> float | None:
        """None if no row had a loss."""
        return self.loss / self.count if self.count else None

    def means(self) -> dict[str, float]:
        """The objective's own metrics."""
        means = {name: total / count for name, (total, count) in self.metrics.items() if count}
        return {
            name: _STATISTICS[kind](values) for name, (kind, values) in self.series.items() if values
        } | means

    def _add_metrics(self, metrics: Metrics, series: Mapping[str, Series]) -> None:
        for name, (statistic, values) in series.items():
            self.series.setdefault(name, Series(statistic, [])).values.extend(values)
        for name, (total, count) in metrics.items():
            before = self.metrics.get(name, (0, 0))
            self.metrics[name] = before[0] + total, before[1] + count


def measure(
    objective: Objective[Any],
    corpus: Corpus[Any],
    progress: ProgressDisplay | None = None,
    *,
    max_rows: int | None = None,
    stop: StopRequests | None = None,
) -> Totals:
    """The totals of a corpus, with no gradients and no dropout."""
    ranks = objective.ranks
    steps = Steps(corpus, ranks, batch_size=objective.rows_measured_together * ranks.size, max_rows=max_rows)
    totals = Totals()
    objective.model.eval()
    with no_grad(), closing(steps.prefetch(range(steps.per_epoch), workers=1)) as shards:
        for done, shard in enumerate(shards, 1):
            before = totals.tokens
            totals.add(objective, shard, 0, stop)
            if totals.signal or totals.failure:
                break
            if progress:
                rows = min(done * steps.rows_per_step, steps.rows)
                progress("row", rows, steps.rows, tokens=(totals.tokens - before) * ranks.size)
    return totals.over(ranks)
