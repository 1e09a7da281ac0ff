"""A batch job. The first rank reads, deals rows to whichever ranks have room, and writes in order."""

import contextlib
import dataclasses
import hashlib
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from budwood.errors import InvalidArgumentError, StateError
from budwood.generation import LLM, BatchScheduler, GenerateConfig, SchedulerLimits
from budwood.generation.config import with_defaults
from budwood.io.atomic import protect_inputs
from budwood.io.hub import find_adapter
from budwood.io.paths import StrPath, as_path
from budwood.mpi import Ranks, join_ranks
from budwood.progress import Progress
from budwood.server.batch.output import Output, open_output
from budwood.server.batch.source import Row, open_rows
from budwood.server.batch.worker import Result, RowDefaults, Worker
from budwood.server.openai.protocol import ServedModel

_ROUND_SECONDS = 0.25  # between two exchanges among the ranks, and two writes
_WINDOW_BATCHES = 16  # how far work may run ahead of a slow row; a kill costs at most that much
_MODEL_FILES = (
    "*config.json",
    "tokenizer.json",
    "chat_template.*",
    "*.safetensors",
    "*model*.bin",
)
_UNWRITABLE_SETTINGS = ("logits_processors", "prompt_logprobs", "prompt_logits")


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


def run_batch(
    model: StrPath,
    input: StrPath,
    output: StrPath,
    config: GenerateConfig | None = None,
    *,
    adapters: Mapping[str, StrPath] | None = None,
    adapter: str | None = None,
    keep: Sequence[str] = (),
    overwrite: bool = False,
    weights: Literal["auto", "f32", "int8", "int4"] = "auto",
    kv: Literal["f16", "f32"] = "f16",
    draft: StrPath | None = None,
    threads: int | None = None,
    limits: SchedulerLimits | None = None,
    progress: bool = False,
) -> BatchSummary:
    """Answer each row of a JSON Lines file, in order, going on from whatever the output holds already.

    Under `mpiexec` every rank calls this, and the output is the same, byte for byte. Arguments that are not
    listed are those of `LLM`.

    Args:
        model: A Hugging Face model's name, or its folder.
        input: A row on each line: `prompt` or `messages`, and any settings of its own.
        output: Gets a line for each row: its answer, or its error.
        config: Settings for the rows that leave them out. Its seed is the source of the rows' seeds.
        adapters: PEFT folders, by the names that rows use.
        adapter: The name of the adapter for rows that name none.
        keep: Fields of the rows to copy to the output, under `kept`.
        overwrite: Discard what the output holds.
        progress: Report on stderr.
    """
    source, target, adapters = as_path(input), as_path(output), dict(adapters or {})
    defaults = RowDefaults(_checked(config), adapter, (keep,) if isinstance(keep, str) else tuple(keep))
    limits = dataclasses.replace(limits or SchedulerLimits(), max_queued=sys.maxsize)
    with join_ranks() as ranks, contextlib.ExitStack() as stack:
        if ranks.is_first:
            protect_inputs(target, [source])
            total, rows = open_rows(source)
        threads = ranks.threads(threads)
        llm = LLM(
            model, weights=weights, kv=kv, adapters=adapters, draft=draft, threads=threads, limits=limits
        )
        scheduler = llm.scheduler()
        _try_defaults(scheduler, defaults)
        served = ServedModel(llm, str(model), scheduler, defaults.config)

        digest, dealer = "", None
        if ranks.is_first:
            files = _files(llm, adapters)
            protect_inputs(target, files.values())
            digest = _digest(files, (weights, kv, served.max_length), defaults)
            written = stack.enter_context(open_output(target))
            if overwrite:
                written.clear()
            written.resume(digest, rows)
            dealer = _Dealer(rows, total, written, _WINDOW_BATCHES * limits.max_running * ranks.size)
        worker = Worker(served, scheduler, defaults, ranks.broadcast(digest))
        if dealer:
            return dealer.run(ranks, worker, Progress(progress))
        return _follow(ranks, worker)


class _Dealer:
    """The first rank's part."""

    def __init__(self, rows: Iterator[Row], total: int, output: Output, window: int) -> None:
        self._rows = itertools.islice(rows, total - output.rows)
        self._total = total
        self._output = output
        self._window = window
        self._dealt = output.rows
        self._waiting: dict[int, bytes] = {}  # answers that came before their turn

    def run(self, ranks: Ranks, worker: Worker, progress: Progress) -> BatchSummary:
        output, resumed = self._output, self._output.rows
        if resumed:
            progress.say(f"{resumed} of {self._total} rows are in the output already")
        with progress.task("row", self._total, resumed) as task:
            while True:
                reports = _report(ranks, worker)
                if results := [result for results, _ in reports for result in results]:
                    self._write(results)
                    task.update(output.rows + len(self._waiting), sum(result.tokens for result in results))
                if output.rows == self._total:
                    break
                for row in ranks.broadcast(self._deal([room for _, room in reports]))[ranks.rank]:
                    worker.add(row)
        summary = BatchSummary(output.rows, resumed, output.errors, output.first_error)
        progress.say(f"{summary.rows} rows written, {summary.errors} of them with an error")
        if summary.first_error:
            progress.say(f"the first error: {summary.first_error}")
        return ranks.broadcast(summary)

    def _write(self, results: list[Result]) -> None:
        self._waiting.update((result.place, result.line) for result in results)
        places = itertools.takewhile(self._waiting.__contains__, itertools.count(self._output.rows))
        self._output.append([self._waiting.pop(place) for place in places])

    def _deal(self, rooms: list[int]) -> list[list[Row]]:
        """One row to each rank in turn, so that even a short job is shared."""
        seats = [rank for turn in range(max(rooms)) for rank, room in enumerate(rooms) if turn < room]
        hands: list[list[Row]] = [[] for _ in rooms]
        for rank in seats[: min(self._total, self._output.rows + self._window) - self._dealt]:
            row = next(self._rows, None)
            if row is None:
                raise StateError(
                    "the input was cut short while the job ran; restore it, and run the job again"
                )
            hands[rank].append(row)
            self._dealt += 1
        return hands


def _follow(ranks: Ranks, worker: Worker) -> BatchSummary:
    """The other ranks' part: the first answers each report with more rows, or at last with the summary."""
    while True:
        _report(ranks, worker)
        reply: list[list[Row]] | BatchSummary = ranks.broadcast([])
        if isinstance(reply, BatchSummary):
            return reply
        for row in reply[ranks.rank]:
            worker.add(row)


def _report(ranks: Ranks, worker: Worker) -> list[tuple[list[Result], int]]:
    """Work for a round, and gather every rank's results and room."""
    return ranks.all_gather((worker.work(_ROUND_SECONDS), worker.room))


def _checked(config: GenerateConfig | None) -> GenerateConfig:
    config = with_defaults(config, None)
    for name in _UNWRITABLE_SETTINGS:
        if getattr(config, name) is not None:
            raise InvalidArgumentError(f"a batch job cannot use {name}; call LLM.generate instead")
    return config


def _try_defaults(scheduler: BatchScheduler, defaults: RowDefaults) -> None:
    """A mistake in the job's own settings is one error now, not an error in every row."""
    scheduler.cancel(scheduler.submit([0], defaults.config, adapter=defaults.adapter))


def _files(llm: LLM, adapters: Mapping[str, StrPath]) -> dict[str, Path]:
    """The files that decide the answers, by names that do not depend on where they lie."""
    folders = {"": llm.model.folder} | {name: find_adapter(path) for name, path in adapters.items()}
    files: dict[str, Path] = {}
    for name, folder in folders.items():
        found = (
            [folder] if folder.is_file() else [file for kind in _MODEL_FILES for file in folder.glob(kind)]
        )
        files |= {f"{name}/{file.name}": file for file in found}
    return files


def _digest(files: Mapping[str, Path], precision: object, defaults: RowDefaults) -> str:
    """The first half of a fingerprint. Threads, ranks, batch sizes and drafts change no answer."""
    settings = {name: value for name, value in vars(defaults.config).items() if value is not None}
    digest = hashlib.sha256(
        repr((precision, sorted(settings.items()), defaults.adapter, defaults.keep)).encode()
    )
    for name, path in sorted(files.items()):
        with path.open("rb") as file:
            digest.update(ascii(name).encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:12]
