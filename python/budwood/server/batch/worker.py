"""Answering rows. An answer depends on the row, its position and the job alone, never on the schedule."""

import time
from collections.abc import Collection
from typing import NamedTuple

from budwood.errors import BudwoodError
from budwood.generation.loop import RequestHandle
from budwood.io.tables.cells import is_nan
from budwood.io.text import parse_json
from budwood.server.batch.output import encode_row
from budwood.server.batch.rows import LABELS, PreparedRow, RowDefaults, from_cells, prepare_row, split_labels
from budwood.server.batch.source import MAX_ROW_CHARACTERS, Row
from budwood.server.errors import ApiError, as_api_error, invalid
from budwood.server.model import ServedModel
from budwood.server.writer import Json


class Result(NamedTuple):
    """A row's line of the output, and the new tokens in it."""

    position: int
    line: bytes
    tokens: int


class Worker:
    """Runs the rows that it is given, many at a time."""

    def __init__(
        self, model: ServedModel, defaults: RowDefaults, digest: str, columns: Collection[str]
    ) -> None:
        """`columns` are those from which a user's message is made."""
        self._columns = columns
        self._model = model
        self._scheduler = model.loop.scheduler
        self._defaults = defaults
        self._digest = digest
        self._running: dict[RequestHandle, tuple[Row, Json, PreparedRow]] = {}  # with each row's labels
        self._results: list[Result] = []

    @property
    def room(self) -> int:
        """How many more rows would keep its batch full until it is next given some."""
        return max(0, self._scheduler.limits.max_running - self._scheduler.queued_count)

    def add(self, row: Row) -> None:
        """Queue a row, or answer it at once with its error."""
        labels: Json = {}
        try:
            value = _parse(row)
            labels, fields = split_labels(value, self._defaults.keep, self._columns)
            if row.written.format.name == "text":
                fields = {next(iter(self._columns), "prompt"): value["text"]}
            elif row.written.format.name == "csv":
                fields = from_cells(value, self._columns)
            prepared = prepare_row(fields, row.position, self._model, self._defaults)
            self._running[prepared.request.submit()] = row, labels, prepared
        except BudwoodError as error:
            self._fail(row, labels, error)

    def work(self, seconds: float) -> list[Result]:
        """Step for about so long, or until nothing is left, and return the rows that have ended."""
        deadline = time.monotonic() + seconds
        while self._running and time.monotonic() < deadline:
            for handle in self._model.loop.step():
                if handle.done:
                    self._finish(handle, *self._running.pop(handle))
        results, self._results = self._results, []
        return results

    def _finish(self, handle: RequestHandle, row: Row, labels: Json, prepared: PreparedRow) -> None:
        if handle.error:
            return self._fail(row, labels, handle.error)
        content = prepared.answer(handle.completions) | {"seed": prepared.request.config.seed, "error": None}
        tokens = prepared.request.usage(handle.completions)["completion_tokens"]
        return self._emit(row, labels | content, tokens)

    def _fail(self, row: Row, labels: Json, error: Exception) -> None:
        # What is no fault of the row stops the job, so that a later run answers the row after all.
        if not isinstance(error, BudwoodError) or isinstance(error, MemoryError | ImportError):
            raise error
        problem = as_api_error(error).to_dict()
        self._emit(row, labels | {"error": problem | {"message": f"line {row.line}: {error}"}}, 0)

    def _emit(self, row: Row, content: Json, tokens: int) -> None:
        self._results.append(Result(row.position, encode_row(self._digest, row, content), tokens))


def _parse(row: Row) -> Json:
    if len(row.text) > MAX_ROW_CHARACTERS:
        raise ApiError(f"the row is longer than {MAX_ROW_CHARACTERS:,} characters", code="limit_exceeded")
    try:
        row.text.encode()
    except UnicodeEncodeError as error:
        raise ApiError(f"the row is not UTF-8 at column {error.start + 1}; save the file as UTF-8") from None
    value = row.written.value() if row.written.format.name != "jsonl" else parse_json(row.text, "the row")
    if not isinstance(value, dict):
        raise invalid("", 'a JSON object on one line, such as {"prompt": "Hello"}', value)
    return {name: None if is_nan(cell) and name not in LABELS else cell for name, cell in value.items()}
