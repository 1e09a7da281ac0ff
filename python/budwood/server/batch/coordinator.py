"""The exchange among a job's ranks. The first assigns rows to those that have room, and writes in order."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from budwood.mpi import Ranks
from budwood.progress import ProgressDisplay
from budwood.server.batch.output import Output
from budwood.server.batch.source import Row
from budwood.server.batch.worker import Result, Worker
from budwood.wording import counted

_ROUND_SECONDS = 0.25  # between two exchanges among the ranks, and two writes
_WINDOW_BATCHES = 16  # how far work may run ahead of a slow row; a kill costs at most that much


@dataclass(frozen=True)
class BatchSummary:
    """How a job ended.

    Attributes:
        rows: In the output.
        resumed: Those that an earlier run had written.
        errors: Those that hold an error instead of an answer.
        first_error: The message of the first of them.
    """

    rows: int
    resumed: int
    errors: int
    first_error: str | None


class Coordinator:
    """The first rank's part. `batch_rows` is how many rows all the ranks run at once."""

    def __init__(
        self, rows: Iterator[Row], total: int, output: Output, batch_rows: int, progress: ProgressDisplay
    ) -> None:
        self._rows = rows
        self._total = total
        self._output = output
        self._window = _WINDOW_BATCHES * batch_rows
        self._progress = progress
        self._resumed = self._assigned = output.rows
        self._waiting: dict[int, bytes] = {}  # answers that came before their turn
        if output.rows:
            progress.say(f"{output.rows} of {total} rows are in the output already")

    def reply(self, reports: list[tuple[list[Result], int]]) -> list[list[Row]] | BatchSummary:
        """Take each rank's results and room, and give each its next rows, or at last the summary."""
        output, results = self._output, [result for results, _ in reports for result in results]
        self._waiting.update((result.position, result.line) for result in results)
        ready = itertools.takewhile(self._waiting.__contains__, itertools.count(output.rows))
        output.append([self._waiting.pop(position) for position in ready])
        tokens = sum(result.tokens for result in results)
        self._progress("row", output.rows + len(self._waiting), self._total, tokens=tokens)
        if output.rows < self._total:
            return self._assign([room for _, room in reports])
        self._progress.say(f"{counted(output.rows, 'row')} written, {output.errors} of them with an error")
        if output.first_error:
            self._progress.say(f"the first error: {output.first_error}")
        return BatchSummary(output.rows, self._resumed, output.errors, output.first_error)

    def _assign(self, rooms: list[int]) -> list[list[Row]]:
        """Each rank's next rows, round-robin, so that even a short job is shared."""
        round_robin = [rank for turn in range(max(rooms)) for rank, room in enumerate(rooms) if turn < room]
        shards: list[list[Row]] = [[] for _ in rooms]
        for rank in round_robin[: min(self._total, self._output.rows + self._window) - self._assigned]:
            shards[rank].append(next(self._rows))
            self._assigned += 1
        return shards


def run_rounds(ranks: Ranks, worker: Worker, coordinator: Coordinator | None) -> BatchSummary:
    """Every rank's loop: work, report, and take more rows. Only the first has a coordinator."""
    while True:
        reports = ranks.all_gather((worker.work(_ROUND_SECONDS), worker.room))
        reply = ranks.broadcast(coordinator.reply(reports) if coordinator else [])
        if isinstance(reply, BatchSummary):
            return reply
        for row in reply[ranks.rank]:
            worker.add(row)
